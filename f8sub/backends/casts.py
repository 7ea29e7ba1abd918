"""Quantizing on any device: by the Triton kernel where it applies, else in plain torch, with the same bits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import hardware, kernels, numerics
from ..grid import WHOLE, Axis, Grid
from ..kernels import tiles
from ..kernels.operands import Matrix
from ..numerics import PLAIN_RULE
from ..specs import Prologue, ScaleRule
from .allocation import allocator
from .product import Product


class CastPlan(NamedTuple):
    is_triton: bool
    codes: Matrix
    run: Callable[..., tuple[torch.Tensor, torch.Tensor]]  # From x, a norm's weight and a static scale.

    def then(self, kernel: str) -> str:
        return f"{'Triton cast' if self.is_triton else 'cast in plain torch'}, then {kernel}"


def plan_cast(
    x: torch.Tensor,
    axes: tuple[Axis, Axis],
    dtype: torch.dtype,
    gpu: hardware.Gpu | None,
    rule: ScaleRule = PLAIN_RULE,
    prologue: Prologue | None = None,
    *,
    is_static: bool = False,
    is_for_blocks: bool = False,
) -> CastPlan:
    """A cast for matrices laid out like `x`, to contiguous codes.

    `is_for_blocks` gives what block products read best: column-major scales, and undefined rows up to a multiple of
    four, which align each column of scales.
    """
    tokens, columns = len(x), x.shape[1] // (2 if prologue and prologue.kind == "silu_mul" else 1)
    shape = (tokens + -tokens % 4 if is_for_blocks else tokens, columns)
    scale_shape = Grid(axes).scale_shape(shape)
    scale_strides = (1, scale_shape[0]) if is_for_blocks else (scale_shape[1], 1)
    result = Matrix(tokens, columns, dtype, (columns, 1), axes, scale_strides)
    new_codes = allocator(shape, result.strides, dtype, x.device)
    new_scales = allocator(scale_shape, scale_strides, torch.float32, x.device)

    def fill_in_torch(x: torch.Tensor, norm_weight: Any, static_scale: Any, *outputs: torch.Tensor) -> None:
        values = numerics.apply_prologue(x, prologue, norm_weight).reshape(tokens, columns)
        for output, part in zip(outputs, numerics.quantize(values, axes, dtype, rule, static_scale), strict=True):
            output[: len(part)] = part

    fill: Callable[..., None] = fill_in_torch
    tile = tiles.for_cast(tokens, columns, axes, prologue is not None and prologue.kind == "rms_norm", is_static)
    if tile is not None and kernels.refusal(gpu, dtype) is None and x.dtype != torch.float64:
        from ..kernels.cast import Cast

        fill = Cast(Matrix.of(x), result, tile, rule, prologue, gpu).fill

    def run(x: torch.Tensor, norm_weight: Any = None, static_scale: Any = None) -> tuple[torch.Tensor, torch.Tensor]:
        codes, scales = new_codes(), new_scales()
        fill(x, norm_weight, static_scale, codes, scales)
        return codes, scales

    return CastPlan(fill is not fill_in_torch, result, run)


def plan_cast_of(product: Product, *, is_for_blocks: bool = False) -> CastPlan | None:
    """The cast of a product's x, if it has one."""
    recipe = product.recipe
    if recipe.cast is None or recipe.x_axes is None:
        return None
    settings = recipe.x_axes, product.x_dtype, product.gpu, recipe.cast.rule, recipe.prologue
    return plan_cast(product.operands.x, *settings, is_static=recipe.is_static, is_for_blocks=is_for_blocks)


def cast(
    values: torch.Tensor,
    axes: tuple[Axis, ...],
    dtype: torch.dtype,
    rule: ScaleRule = PLAIN_RULE,
    static_scale: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`numerics.quantize`, in one pass on a GPU if the leading dimensions flatten into rows."""
    gpu = hardware.describe(values.device)
    row_axes = {axis.geometry for axis in axes[:-1]}
    if gpu is None or values.numel() == 0 or row_axes not in ({Axis(1)}, {Axis(WHOLE)}):
        return numerics.quantize(values, axes, dtype, rule, static_scale)
    matrix = values.flatten(0, -2)
    with torch.cuda.device(values.get_device()):
        plan = plan_cast(matrix, (row_axes.pop(), axes[-1]), dtype, gpu, rule, is_static=static_scale is not None)
        codes, scales = plan.run(matrix, None, static_scale)
    return codes.view(values.shape), scales.view(Grid(axes).scale_shape(values.shape))
