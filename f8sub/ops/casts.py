"""Quantizing on any device: by the Triton kernel where it applies, else in plain torch, with the same bits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import kernels
from ..core import hardware, numerics
from ..core.grid import WHOLE, Axis, Grid
from ..core.numerics import PLAIN_RULE
from ..core.specs import Prologue, ScaleRule
from ..kernels import tiles
from ..kernels.operands import Matrix
from .allocation import allocator
from .gemm.description import Gemm


class CastPlan(NamedTuple):
    """What x goes through before a product kernel."""

    name: str
    is_triton: bool
    codes: Matrix
    run: Callable[..., tuple[torch.Tensor, Any]]  # From x, a norm's weight, and x's static or given scale.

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
    tokens, columns = len(x), x.shape[1] // (2 if prologue and prologue.kind == "silu_mul" else 1)
    shape = (tokens + -tokens % 4 if is_for_blocks else tokens, columns)
    scale_shape = Grid(axes).scale_shape(shape)
    scale_strides = (1, scale_shape[0]) if is_for_blocks else (scale_shape[1], 1)
    result = Matrix(tokens, columns, dtype, (columns, 1), axes, scale_strides, rule.scale_dtype)
    new_codes = allocator(shape, result.strides, torch.bfloat16 if decodes else dtype, x.device)
    new_scales = type(None) if decodes else allocator(scale_shape, scale_strides, rule.scale_dtype, x.device)

    def fill_in_torch(x: torch.Tensor, norm_weight: Any, static_scale: Any, *outputs: torch.Tensor) -> None:
        values = numerics.apply_prologue(x, prologue, norm_weight).reshape(tokens, columns)
        parts = numerics.quantize(values, axes, dtype, rule, static_scale)
        for output, part in zip(outputs, [numerics.dequantize(*parts, axes)] if decodes else parts, strict=False):
            output[: len(part)] = part

    fill: Callable[..., None] = fill_in_torch
    tile = tiles.for_cast(tokens, columns, axes, prologue is not None and prologue.kind == "rms_norm", is_static)
    if tile is not None and kernels.refusal(gpu, dtype) is None and x.dtype != torch.float64:
        from ..kernels.cast.activations import Cast

        fill = Cast(Matrix.of(x), result, tile, rule, prologue, gpu, scale_shape[1] if is_static_by_row else 0).fill

    def run(x: torch.Tensor, norm_weight: Any = None, static_scale: Any = None) -> tuple[torch.Tensor, Any]:
        codes, scales = new_codes(), new_scales()
        fill(x, norm_weight, static_scale, codes, scales)
        return codes, scales

    is_triton = fill is not fill_in_torch
    return CastPlan(
        "Triton cast" if is_triton else "cast in plain torch", is_triton, _dense(result) if decodes else result, run
    )


def _dense(codes: Matrix) -> Matrix:
    return Matrix(codes.rows, codes.columns, torch.bfloat16, (codes.columns, 1))


def plan_cast_of(gemm: Gemm, *, is_for_blocks: bool = False, decodes: bool = False) -> CastPlan | None:
    """The cast of a product's x, if it has one. One by expert is given a scale for each row."""
    recipe, by_expert = gemm.recipe, gemm.casts_by_expert
    if recipe.cast is None or recipe.x_axes is None:
        return None
    return plan_cast(
        gemm.operands.x,
        (Axis(1), recipe.x_axes[1]) if by_expert else recipe.x_axes,
        gemm.x_dtype,
        gemm.gpu,
        recipe.cast.rule,
        recipe.prologue,
        is_static=recipe.is_static or by_expert,
        is_static_by_row=by_expert,
        is_for_blocks=is_for_blocks,
        decodes=decodes,
    )


def plan_decoding_of(gemm: Gemm) -> CastPlan:
    """For an x that arrives as MX codes, what `decodes` gives."""
    from ..kernels.cast.activations import plan_decode_mx

    x = gemm.x_matrix
    dense, launch = _dense(x), plan_decode_mx(x, gemm.gpu)
    new_values = allocator(dense[:2], dense.strides, dense.dtype, gemm.operands.x.device)

    def run(codes: torch.Tensor, no_norm_weight: None, scales: torch.Tensor) -> tuple[torch.Tensor, None]:
        launch.run(codes, scales, values := new_values())
        return values, None

    return CastPlan("Triton decoding of x", True, dense, run)


def plan_transposing_of(gemm: Gemm) -> CastPlan:
    """For an x that arrives as codes, scales as `is_for_blocks` gives them."""
    x = gemm.x_matrix
    shape, strides = (x.rows + -x.rows % 4, x.k_axis.cells(x.columns)), (1, x.rows + -x.rows % 4)
    new_scales = allocator(shape, strides, torch.float32, gemm.operands.x.device)

    def run(codes: torch.Tensor, no_norm_weight: None, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return codes, new_scales()[: x.rows].copy_(scales)

    return CastPlan("a copy of x's scales", False, x._replace(scale_strides=strides), run)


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
