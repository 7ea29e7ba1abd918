"""The product in plain torch and float32. It runs anywhere, and the other backends are held to it."""

import functools

import torch

from .. import numerics
from ..formats import Decoder
from ..grid import Axis
from .product import Operands, Plan, Product, Recipe

# The weight is decoded this many elements at a time. On a CPU, a slice then stays in the cache.
_CPU_SLICE = 1 << 19
_GPU_SLICE = 1 << 24


def refusal(product: Product) -> str | None:
    return None


def plan(product: Product) -> Plan:
    return Plan("float32 product on slices of the weight", functools.partial(_run, product.recipe, product.x_dtype))


def _run(recipe: Recipe, x_dtype: torch.dtype, operands: Operands) -> torch.Tensor:
    x, x_scale, weight, weight_scale, bias, norm_weight = operands
    x = numerics.apply_prologue(x, recipe.prologue, norm_weight)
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
        _scale_in_place(values, weight_scale[cells].float() * decode.unit, slice_axis, k_axis)
        torch.mm(x, values.t(), out=out[:, start : start + slice_rows])
    if bias is not None:
        out += bias
    return out.to(recipe.out_dtype)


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
