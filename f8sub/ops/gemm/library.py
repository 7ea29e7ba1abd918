"""The torch.library ops. They hide from compilers the choice of kernel, and so the token count, and the arithmetic
of quantizing, which Inductor would round differently."""

from collections.abc import Sequence
from typing import Any

import torch

from ...core.grid import Axis, Grid
from ...core.specs import MxRule, ScaleRule
from ..casts import cast
from .choose import run_gemm
from .description import GemmRecipe, Operands, check_devices, recipe_from_text

_MOST_GROUPED = 1024  # Each program that finds a route reads all the offsets.

Parts = tuple[torch.Tensor, torch.Tensor]  # Codes and scales.

_library = torch.library.Library("f8sub", "DEF")
_library.define(
    "linear(Tensor x, Tensor? x_scale, Tensor weight, Tensor weight_scale, Tensor? bias, Tensor? norm_weight, "
    "str recipe) -> Tensor"
)
_library.define(
    "grouped_linear(Tensor x, Tensor? x_scale, Tensor weight, Tensor weight_scale, Tensor offsets, "
    "str recipe) -> Tensor"
)
_library.define(
    "linear_to_float8(Tensor x, Tensor? x_scale, Tensor weight, Tensor weight_scale, Tensor? bias, "
    "Tensor? given_scale, Tensor? seed, str recipe) -> (Tensor, Tensor)"
)
_library.define(
    "add_linear_(Tensor(a!) total, Tensor x, Tensor? x_scale, Tensor weight, Tensor weight_scale, str recipe) -> ()"
)
_library.define("quantize(Tensor values, int[] blocks, ScalarType dtype, str? mx_rule=None) -> (Tensor, Tensor)")


def _linear(*arguments: Any) -> torch.Tensor:
    """x[..., K] · weight[N, K]ᵀ + bias; or a batch of such products, with one more dimension on codes and scales."""
    operands, recipe = Operands(*arguments[:-1]), recipe_from_text(arguments[-1])
    if operands.weight.dim() == 2:
        return run_gemm(recipe, operands)
    if _is_like_experts(recipe, operands):
        batch, rows = operands.x.shape[:2]
        offsets = torch.arange(rows, (batch + 1) * rows, rows, dtype=torch.int32, device=operands.x.device)
        return run_gemm(recipe, operands._replace(x=operands.x.flatten(0, 1), offsets=offsets)).unflatten(
            0, (batch, rows)
        )
    out = _empty_output(*arguments)
    for i in range(len(out)):
        matrices = [part if part is None else part[i] for part in operands[:4]]
        out[i] = run_gemm(recipe, Operands._make([*matrices, *operands[4:]]))
    return out


def _is_like_experts(recipe: GemmRecipe, operands: Operands) -> bool:
    """Whether one grouped product can stand for a launch for each matrix of a batch."""
    x, is_dense = operands.x, recipe.cast is not None or recipe.x_axes is None
    is_free = recipe.mm_config.backend is None and operands.bias is None
    return is_dense and is_free and x.numel() > 0 and 1 < len(x) < _MOST_GROUPED


def _grouped_linear(*arguments: Any) -> torch.Tensor:
    """x[M, K] · weight[E, N, K]ᵀ, each expert on its own rows."""
    x, x_scale, weight, weight_scale, offsets, recipe = arguments
    return run_gemm(recipe_from_text(recipe), Operands(x, x_scale, weight, weight_scale, None, offsets=offsets))


def _add_linear_(total: torch.Tensor, *arguments: Any) -> None:
    """total[M, N] += x[M, K] · weight[N, K]ᵀ."""
    x, x_scale, weight, weight_scale, recipe = arguments
    if total.dtype != torch.float32 or total.shape != (len(x), len(weight)) or not total.is_contiguous():
        raise ValueError(
            f"A product can be added only to a contiguous float32 tensor of shape {(len(x), len(weight))}; got "
            f"{total.dtype} of shape {tuple(total.shape)} and strides {total.stride()}"
        )
    run_gemm(recipe_from_text(recipe), Operands(x, x_scale, weight, weight_scale, None, total=total))


def _linear_to_float8(*arguments: Any) -> Parts:
    x, x_scale, weight, weight_scale, bias, given, seed, recipe = arguments
    scales = _empty_scales(*arguments)
    operands = Operands(x, x_scale, weight, weight_scale, bias, out_scale=scales, given_scale=given, seed=seed)
    return run_gemm(recipe_from_text(recipe), operands), scales


def _empty_scales(x: torch.Tensor, x_scale: torch.Tensor | None, weight: torch.Tensor, *others: Any) -> torch.Tensor:
    spec: Any = recipe_from_text(others[-1]).output
    shape = Grid((Axis(spec.token_block), Axis(spec.k_block))).scale_shape((x.shape[0], weight.shape[0]))
    return x.new_empty(shape, dtype=spec.rule.scale_dtype)


def _empty_output(x: torch.Tensor, x_scale: torch.Tensor | None, weight: torch.Tensor, *others: Any) -> torch.Tensor:
    check_devices([x, weight])  # Else a meta weight would give a real x uninitialized memory.
    recipe = recipe_from_text(others[-1])
    return x.new_empty(
        (*x.shape[:-1], weight.shape[-2]), dtype=recipe.output.dtype if recipe.output else recipe.out_dtype
    )


def _save_for_gradient(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.recipe = inputs[-1]
    ctx.save_for_backward(*inputs[2:5])  # The weight, its scales, and the bias or the offsets.


def _transposed(text: str) -> str:
    """The recipe for x's gradient, in exported programs. Elsewhere, autograd sees Float8Tensor's ops and not these."""
    recipe = recipe_from_text(text)
    if recipe.prologue is not None:
        raise RuntimeError(
            "No gradient flows through a fused layer that was exported; export it with gradients enabled"
        )
    return recipe._replace(weight_axes=recipe.weight_axes[::-1], x_axes=None, cast=None).to_text()


def _gradient(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    weight, weight_scale, _ = ctx.saved_tensors
    grad_x = linear(grad, None, weight.mT, weight_scale.mT, None, None, _transposed(ctx.recipe))
    wants_x, _, _, _, wants_bias, _, _ = ctx.needs_input_grad
    return grad_x if wants_x else None, None, None, None, grad.flatten(0, -2).sum(0) if wants_bias else None, None, None


def _grouped_gradient(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    weight, weight_scale, offsets = ctx.saved_tensors
    return grouped_linear(grad, None, weight.mT, weight_scale.mT, offsets, _transposed(ctx.recipe)), *[None] * 5


def _quantize(values: torch.Tensor, blocks: Sequence[int], dtype: torch.dtype, mx_rule: MxRule | None = None) -> Parts:
    """Contiguous codes and scales, with one `Axis.block` for each dimension."""
    return cast(values, tuple(map(Axis, blocks)), dtype, ScaleRule(mx_rule=mx_rule))


def _empty_parts(
    values: torch.Tensor, blocks: Sequence[int], dtype: torch.dtype, mx_rule: MxRule | None = None
) -> Parts:
    scale_shape = Grid(tuple(map(Axis, blocks))).scale_shape(values.shape)
    scale_dtype = ScaleRule(mx_rule=mx_rule).scale_dtype
    return values.new_empty(values.shape, dtype=dtype), values.new_empty(scale_shape, dtype=scale_dtype)


for _name, _run, _fake in (
    ("linear", _linear, _empty_output),
    ("grouped_linear", _grouped_linear, _empty_output),
    ("linear_to_float8", _linear_to_float8, lambda *arguments: (_empty_output(*arguments), _empty_scales(*arguments))),
    ("add_linear_", _add_linear_, lambda *arguments: None),
    ("quantize", _quantize, _empty_parts),
):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"f8sub::{_name}", _fake, lib=_library)
for _name, _backward in ("linear", _gradient), ("grouped_linear", _grouped_gradient):
    torch.library.register_autograd(f"f8sub::{_name}", _backward, setup_context=_save_for_gradient, lib=_library)

linear = torch.ops.f8sub.linear.default
grouped_linear = torch.ops.f8sub.grouped_linear.default
linear_to_float8 = torch.ops.f8sub.linear_to_float8.default
add_linear_ = torch.ops.f8sub.add_linear_.default
quantize = torch.ops.f8sub.quantize.default
