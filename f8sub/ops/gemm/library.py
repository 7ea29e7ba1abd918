"""The registered ops of GEMMs and casts.

They hide from compilers the choice of kernel, and so the token count, and the arithmetic of quantizing, which Inductor
would round differently.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.formats import dtype_name
from ...core.grid import Axis, Grid
from ...core.library import define
from ...core.specs import MxRule, ScaleRule
from ...kernels.operands import Epilogue, PrologueInputs
from ..casts import cast
from ..plans import check_devices
from .choose import run_gemm
from .description import GemmRecipe, Operands, recipe_from_text

_MOST_GROUPED = 1024  # Each program that finds a route reads all the offsets.


def _linear(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    recipe: str,
) -> Tensor:
    """Compute x[..., K] · weight[N, K]ᵀ + bias; or a batch of those, with one more dimension on codes and scales."""
    operands = Operands(x, x_scale, weight, weight_scale, Epilogue(bias), PrologueInputs(norm_weight))
    parsed = recipe_from_text(recipe)
    if weight.dim() == 2:
        return run_gemm(parsed, operands)
    if _is_like_experts(parsed, operands):
        batch, rows = x.shape[:2]
        offsets = torch.arange(rows, (batch + 1) * rows, rows, dtype=torch.int32, device=x.device)
        return run_gemm(parsed, operands._replace(x=x.flatten(0, 1), offsets=offsets)).unflatten(0, (batch, rows))
    out = _empty_output(x, x_scale, weight, recipe)
    for i in range(len(out)):
        matrices = [part if part is None else part[i] for part in operands[:4]]
        out[i] = run_gemm(parsed, Operands._make([*matrices, *operands[4:]]))
    return out


def _residual_linear(
    residual: Tensor,
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    recipe: str,
) -> Tensor:
    """Compute residual + `_linear`, for one weight. No gradient flows through it."""
    epilogue, prologue = Epilogue(bias, residual.contiguous()), PrologueInputs(norm_weight)
    return run_gemm(recipe_from_text(recipe), Operands(x, x_scale, weight, weight_scale, epilogue, prologue))


def _is_like_experts(recipe: GemmRecipe, operands: Operands) -> bool:
    """Whether one grouped GEMM can stand for a launch for each matrix of a batch."""
    x, is_dense = operands.x, recipe.cast is not None or recipe.x_axes is None
    is_free = recipe.mm_config.backend is None and operands.epilogue.bias is None
    return is_dense and is_free and x.numel() > 0 and 1 < len(x) < _MOST_GROUPED


def _grouped_linear(
    x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor, offsets: Tensor, recipe: str
) -> Tensor:
    """Compute x[M, K] · weight[E, N, K]ᵀ, each expert on its own rows."""
    return run_gemm(recipe_from_text(recipe), Operands(x, x_scale, weight, weight_scale, offsets=offsets))


def _add_linear_(
    total: Tensor, x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor, recipe: str
) -> None:
    """Add x[M, K] · weight[N, K]ᵀ to total[M, N]."""
    parsed = recipe_from_text(recipe)
    if total.dtype != parsed.out_dtype or total.shape != (len(x), len(weight)) or not total.is_contiguous():
        raise ValueError(
            f"A product can be added only to a contiguous {dtype_name(parsed.out_dtype)} tensor of shape "
            f"{(len(x), len(weight))}; got {total.dtype} of shape {tuple(total.shape)} and strides {total.stride()}"
        )
    run_gemm(parsed, Operands(x, x_scale, weight, weight_scale, Epilogue(residual=total), out=total))


def _linear_to_float8(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    given_scale: Tensor | None,
    seed: Tensor | None,
    recipe: str,
) -> tuple[Tensor, Tensor]:
    scales = _empty_scales(x, x_scale, weight, recipe)
    epilogue = Epilogue(bias, None, scales, given_scale, seed)
    return run_gemm(recipe_from_text(recipe), Operands(x, x_scale, weight, weight_scale, epilogue)), scales


def _empty_scales(x: Tensor, x_scale: Tensor | None, weight: Tensor, *others: Any) -> Tensor:
    spec: Any = recipe_from_text(others[-1]).output
    shape = Grid((Axis(spec.token_block), Axis(spec.k_block))).scale_shape((x.shape[0], weight.shape[0]))
    return x.new_empty(shape, dtype=spec.rule.scale_dtype)


def _empty_output(x: Tensor, x_scale: Tensor | None, weight: Tensor, *others: Any) -> Tensor:
    check_devices([x, weight])  # Else a meta weight would give a real x uninitialized memory.
    recipe = recipe_from_text(others[-1])
    dtype = recipe.output.dtype if recipe.output else recipe.out_dtype
    return x.new_empty((*x.shape[:-1], weight.shape[-2]), dtype=dtype)


def _save_for_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.recipe = inputs[-1]
    ctx.save_for_backward(*inputs[2:5])  # The weight, its scales, and the bias or the offsets.


def _transposed(text: str) -> str:
    """Exported programs use this recipe for x's gradient. Elsewhere, autograd sees Float8Tensor's ops instead."""
    recipe = recipe_from_text(text)
    if recipe.prologue is not None:
        raise RuntimeError(
            "No gradient flows through a fused layer that was exported; export it with gradients enabled"
        )
    return recipe._replace(weight_axes=recipe.weight_axes[::-1], x_axes=None, cast=None).to_text()


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, weight_scale, _ = ctx.saved_tensors
    grad_x = linear(grad, None, weight.mT, weight_scale.mT, None, None, _transposed(ctx.recipe))
    wants_x, _, _, _, wants_bias, _, _ = ctx.needs_input_grad
    return grad_x if wants_x else None, None, None, None, grad.flatten(0, -2).sum(0) if wants_bias else None, None, None


def _grouped_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, weight_scale, offsets = ctx.saved_tensors
    return grouped_linear(grad, None, weight.mT, weight_scale.mT, offsets, _transposed(ctx.recipe)), *[None] * 5


def _quantize(
    values: Tensor, blocks: Sequence[int], dtype: torch.dtype, mx_rule: MxRule | None = None
) -> tuple[Tensor, Tensor]:
    """Contiguous codes and scales, with one `Axis.block` for each dimension."""
    return cast(values, tuple(map(Axis, blocks)), dtype, ScaleRule(mx_rule=mx_rule))


def _empty_parts(
    values: Tensor, blocks: Sequence[int], dtype: torch.dtype, mx_rule: MxRule | None = None
) -> tuple[Tensor, Tensor]:
    scale_shape = Grid(tuple(map(Axis, blocks))).scale_shape(values.shape)
    scale_dtype = ScaleRule(mx_rule=mx_rule).scale_dtype
    return values.new_empty(values.shape, dtype=dtype), values.new_empty(scale_shape, dtype=scale_dtype)


_OPERANDS = "Tensor x, Tensor? x_scale, Tensor weight, Tensor weight_scale"
linear = define(
    f"linear({_OPERANDS}, Tensor? bias, Tensor? norm_weight, str recipe) -> Tensor",
    _linear,
    _empty_output,
    (_save_for_gradient, _gradient),
)
residual_linear = define(
    f"residual_linear(Tensor residual, {_OPERANDS}, Tensor? bias, Tensor? norm_weight, str recipe) -> Tensor",
    _residual_linear,
    lambda residual, *arguments: _empty_output(*arguments),
)
grouped_linear = define(
    f"grouped_linear({_OPERANDS}, Tensor offsets, str recipe) -> Tensor",
    _grouped_linear,
    _empty_output,
    (_save_for_gradient, _grouped_gradient),
)
linear_to_float8 = define(
    f"linear_to_float8({_OPERANDS}, Tensor? bias, Tensor? given_scale, Tensor? seed, str recipe) -> (Tensor, Tensor)",
    _linear_to_float8,
    lambda *arguments: (_empty_output(*arguments), _empty_scales(*arguments)),
)
add_linear_ = define(f"add_linear_(Tensor(a!) total, {_OPERANDS}, str recipe) -> ()", _add_linear_)
quantize = define(
    "quantize(Tensor values, int[] blocks, ScalarType dtype, str? mx_rule=None) -> (Tensor, Tensor)",
    _quantize,
    _empty_parts,
)
