"""The product in plain torch and float32. It runs anywhere, and the other backends are held to it."""

import functools
from typing import Any

import torch

from ...core import numerics
from ...core.formats import E8M0, Decoder
from ...core.grid import Axis
from ...core.specs import ActivationSpec
from ...kernels.operands import Epilogue
from ..plans import Plan
from .description import Gemm, GemmRecipe, MatrixAxes, Operands, rows_by_expert

# The weight is decoded this many elements at a time. On a CPU, a slice then stays in the cache.
_CPU_SLICE = 1 << 19
_GPU_SLICE = 1 << 24


def refusal(gemm: Gemm) -> str | None:
    return None


def plan(gemm: Gemm) -> Plan:
    recipe, out_axes = gemm.recipe, gemm.out_axes
    in_float32 = functools.partial(_by_expert if gemm.experts else _multiply, recipe, gemm.x_dtype)

    def run(operands: Operands) -> torch.Tensor:
        result, epilogue = in_float32(operands), operands.epilogue
        if recipe.output is not None and out_axes is not None:
            return _encoded(result, recipe.output, out_axes, epilogue)
        result = result.to(recipe.out_dtype)
        if epilogue.factor is not None:
            result = (result.float() * epilogue.factor).to(recipe.out_dtype)
        if epilogue.residual is not None:
            result += epilogue.residual.view(result.shape)
        return result if operands.out is None else operands.out.view(result.shape).copy_(result)

    return Plan("float32 product on slices of the weight", run)


def _encoded(out: torch.Tensor, spec: ActivationSpec, axes: MatrixAxes, epilogue: Epilogue) -> torch.Tensor:
    given = epilogue.given_scale
    codes, scale = numerics.quantize(out, axes, spec.dtype, spec.rule, given)
    epilogue.out_scale.copy_(scale)  # type: ignore[union-attr]
    if epilogue.seed is None:
        return codes
    each, uniform = numerics.spread(scale.float(), out.shape, axes), numerics.noise(epilogue.seed, *out.shape)
    rounded = numerics.rounded_stochastically(out * each.reciprocal(), uniform, spec.dtype) * each
    if given is None:
        return numerics.encode(rounded, scale, axes, spec.dtype, spec.rule)
    return numerics.quantize(torch.where(out.isfinite(), rounded, out), axes, spec.dtype, spec.rule, given)[0]


def _by_expert(recipe: GemmRecipe, x_dtype: torch.dtype, operands: Any) -> torch.Tensor:
    """Each expert's rows are a product of their own. Rows that follow the last expert's give zeros."""
    x, x_scale, weight, weight_scale = operands[:4]
    x, recipe = numerics.apply_prologue(x, recipe.prologue, *operands.prologue), recipe._replace(prologue=None)
    out = x.new_zeros(len(x), weight.shape[1], dtype=torch.float32)
    for expert, rows in rows_by_expert(operands.offsets, len(x)):
        own_recipe, own_scale = recipe, x_scale[expert] if recipe.is_static else None
        if recipe.cast is None and recipe.x_axes is not None:
            row_axis, cells = recipe.x_axes[0].cut(len(x), rows.start, rows.stop - rows.start, 1)
            own_recipe, own_scale = recipe._replace(x_axes=(row_axis, recipe.x_axes[1])), x_scale[cells]
        out[rows] = _multiply(own_recipe, x_dtype, Operands(x[rows], own_scale, weight[expert], weight_scale[expert]))
    return out


def _multiply(recipe: GemmRecipe, x_dtype: torch.dtype, operands: Operands) -> torch.Tensor:
    (x, x_scale, weight, weight_scale), bias = operands[:4], operands.epilogue.bias
    x = numerics.apply_prologue(x, recipe.prologue, *operands.prologue)
    if recipe.x_axes is not None:
        if recipe.cast is not None:
            x, x_scale = numerics.quantize(x, recipe.x_axes, x_dtype, recipe.cast.rule, x_scale)
        x = numerics.dequantize(x, x_scale, recipe.x_axes)  # type: ignore[arg-type]
    x = x.float()

    n, k = weight.shape
    row_axis, k_axis = recipe.weight_axes
    slice_rows = max(1, (_CPU_SLICE if weight.is_cpu else _GPU_SLICE) // max(k, 1))
    decode = Decoder(min(slice_rows, n), k, weight.dtype, weight.device)
    out = x.new_empty(x.shape[0], n)
    for start in range(0, n, slice_rows):
        values = decode(weight[start : start + slice_rows])
        slice_axis, cells = row_axis.cut(n, start, len(values), 1)
        if weight_scale.dtype == E8M0:  # The largest would overflow with the unit.
            _scale_in_place(values.mul_(decode.unit), weight_scale[cells].float(), slice_axis, k_axis)
        else:
            _scale_in_place(values, weight_scale[cells] * decode.unit, slice_axis, k_axis)
        torch.mm(x, values.t(), out=out[:, start : start + slice_rows])
    if bias is not None:
        out += bias
    return out


def _scale_in_place(values: torch.Tensor, scale: torch.Tensor, row_axis: Axis, k_axis: Axis) -> None:
    """Whole blocks along K broadcast their scale; only the elements of ragged ones look theirs up."""
    rows, k = values.shape
    scale = numerics.spread(scale, values.shape, (row_axis, Axis(1)))
    blocks = k // k_axis.block if not k_axis.is_whole and (k_axis.offset, k_axis.step) == (0, 1) else 0
    regular = blocks * k_axis.block
    if blocks:
        values[:, :regular].view(rows, blocks, k_axis.block).mul_(scale[:, :blocks, None])
    if regular < k:
        values[:, regular:].mul_(numerics.spread(scale[:, blocks:], (rows, k - regular), (Axis(1), k_axis)))
