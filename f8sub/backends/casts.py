"""Quantizing on any device: by the Triton kernel where it applies, else in plain torch, with the same bits."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from .. import hardware, kernels, numerics
from ..grid import WHOLE, Axis, Grid
from ..kernels import tiles


class CastPlan(NamedTuple):
    kernel: str
    scale_strides: tuple[int, ...]
    run: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]  # Gives contiguous codes, and scales.


def plan_cast(
    x: torch.Tensor,
    axes: tuple[Axis, Axis],
    dtype: torch.dtype,
    amax_bounds: tuple[float, float],
    gpu: hardware.Gpu | None,
    *,
    rows: int | None = None,
    column_major_scales: bool = False,
) -> CastPlan:
    """A cast for matrices laid out like `x`. With `rows`, the results are that tall, and undefined past x's rows."""
    tokens, columns = x.shape
    shape = (rows or tokens, columns)
    scale_shape = Grid(axes).scale_shape(shape)
    scale_strides = (1, scale_shape[0]) if column_major_scales else (scale_shape[1], 1)
    device = x.device

    if kernels.refusal(gpu, dtype) is None and tiles.can_cast(tokens, columns, axes) and x.dtype != torch.float64:
        from ..kernels.cast import Cast

        name, fill = "Triton cast", Cast(x, axes, dtype, amax_bounds, scale_strides, gpu).__call__
    else:
        name = "cast in plain torch"

        def fill(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
            for whole, part in zip((codes, scales), numerics.quantize(x, axes, dtype, *amax_bounds), strict=True):
                whole[: len(part)] = part

    def run(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        codes = torch.empty(shape, dtype=dtype, device=device)
        scales = torch.empty_strided(scale_shape, scale_strides, dtype=torch.float32, device=device)
        fill(x, codes, scales)
        return codes, scales

    return CastPlan(name, scale_strides, run)


def cast(
    values: torch.Tensor, axes: tuple[Axis, ...], dtype: torch.dtype, lower: float = 0.0, upper: float = math.inf
) -> tuple[torch.Tensor, torch.Tensor]:
    """`numerics.quantize`, in one pass on a GPU if the leading dimensions flatten into rows."""
    gpu = hardware.describe(values.device)
    row_axes = {axis.geometry for axis in axes[:-1]}
    if gpu is None or values.numel() == 0 or row_axes not in ({Axis(1)}, {Axis(WHOLE)}):
        return numerics.quantize(values, axes, dtype, lower, upper)
    matrix = values.flatten(0, -2)
    codes, scales = plan_cast(matrix, (row_axes.pop(), axes[-1]), dtype, (lower, upper), gpu).run(matrix)
    return codes.view(values.shape), scales.view(Grid(axes).scale_shape(values.shape))
