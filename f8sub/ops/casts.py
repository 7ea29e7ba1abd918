"""Quantizing on any device: by the Triton kernel where it applies, else in plain torch, with the same bits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import kernels
from .._torch import allocator
from ..core import hardware, numerics
from ..core.grid import WHOLE, Axis, Grid
from ..core.numerics import PLAIN_RULE
from ..core.specs import Prologue, ScaleRule
from ..kernels import tiles
from ..kernels.operands import NO_PROLOGUE, Matrix, PrologueInputs
from . import plans
from .plans import Candidate, Plan


class CastPlan(NamedTuple):
    """What x goes through before a product kernel."""

    name: str
    is_triton: bool
    codes: Matrix
    run: Callable[..., tuple[torch.Tensor, Any]]  # From x, the prologue's inputs, and x's static or given scale.

    def then(self, kernel: str) -> str:
        return f"{self.name}, then {kernel}"


def plan_cast(
    x: torch.Tensor,
    axes: tuple[Axis, Axis],
    dtype: torch.dtype,
    gpu: hardware.Gpu | None,
    rule: ScaleRule = PLAIN_RULE,
    prologue: Prologue | None = None,
    *,
    is_static: bool = False,
    is_static_by_row: bool = False,
    is_for_blocks: bool = False,
    decodes: bool = False,
) -> CastPlan:
    """A cast for matrices laid out like `x`, to contiguous codes.

    `is_for_blocks` gives what block products read best: column-major scales, and undefined rows up to a multiple of
    four, which align each column of scales. `decodes` gives the codes times their MX scales, in bfloat16, and None.
    """
    tokens, columns = len(x), x.shape[1] // (2 if prologue and prologue.is_gate else 1)
    shape = (tokens + -tokens % 4 if is_for_blocks else tokens, columns)
    scale_shape = Grid(axes).scale_shape(shape)
    scale_strides = (1, scale_shape[0]) if is_for_blocks else (scale_shape[1], 1)
    result = Matrix(tokens, columns, dtype, (columns, 1), axes, scale_strides, rule.scale_dtype)
    new_codes = allocator(shape, torch.bfloat16 if decodes else dtype, x.device)
    new_scales = type(None) if decodes else allocator(scale_shape, rule.scale_dtype, x.device, scale_strides)

    def fill_in_torch(x: torch.Tensor, inputs: PrologueInputs, static_scale: Any, *outputs: torch.Tensor) -> None:
        values = numerics.apply_prologue(x, prologue, *inputs).reshape(tokens, columns)
        parts = numerics.quantize(values, axes, dtype, rule, static_scale)
        for output, part in zip(outputs, [numerics.dequantize(*parts, axes)] if decodes else parts, strict=False):
            output[: len(part)] = part

    fill: Callable[..., None] = fill_in_torch
    tile = tiles.for_cast(tokens, columns, axes, prologue is not None and not prologue.is_gate, is_static)
    is_refused = kernels.refusal(gpu, dtype) or kernels.has_failed("cast", "find_amax")
    if tile is not None and not is_refused and x.dtype != torch.float64:
        from ..kernels.cast.activations import Cast

        fill = Cast(Matrix.of(x), result, tile, rule, prologue, gpu, scale_shape[1] if is_static_by_row else 0).fill

    def run_cast(
        x: torch.Tensor, inputs: PrologueInputs = NO_PROLOGUE, static_scale: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, Any]:
        codes, scales = new_codes(), new_scales()
        fill(x, inputs, static_scale, codes, scales)
        return codes, scales

    is_triton = fill is not fill_in_torch
    return CastPlan(
        "Triton cast" if is_triton else "cast in plain torch",
        is_triton,
        result.dense(torch.bfloat16) if decodes else result,
        run_cast,
    )


def cast(
    values: torch.Tensor,
    axes: tuple[Axis, ...],
    dtype: torch.dtype,
    rule: ScaleRule = PLAIN_RULE,
    static_scale: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """This is `numerics.quantize`, in one pass on a GPU if the leading dimensions flatten into rows."""
    row_axes = {axis.geometry for axis in axes[:-1]}
    if not values.is_cuda or values.numel() == 0 or row_axes not in ({Axis(1)}, {Axis(WHOLE)}):
        return numerics.quantize(values, axes, dtype, rule, static_scale)
    settings = (row_axes.pop(), axes[-1]), dtype, rule
    codes, scales = plans.run(CAST, settings, (values.flatten(0, -2), NO_PROLOGUE, static_scale))
    return codes.view(values.shape), scales.view(Grid(axes).scale_shape(values.shape))


def _candidates(settings: tuple[tuple[Axis, Axis], torch.dtype, ScaleRule], tensors: plans.Tensors) -> list[Candidate]:
    (axes, dtype, rule), (x, _, static_scale) = settings, tensors

    def plan() -> Plan:
        planned = plan_cast(x, axes, dtype, hardware.describe(x.device), rule, is_static=static_scale is not None)
        return Plan(planned.name, lambda tensors: planned.run(*tensors), planned.is_triton)

    return [Candidate("triton", None, plan)]  # That plan has its own way to plain torch.


CAST = plans.Operation(_candidates, lambda tensors: f"cast a matrix of shape {tuple(tensors[0].shape)}")
