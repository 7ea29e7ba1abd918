"""Matrix products in which either operand, or both, is a Float8Tensor."""

from typing import Any

import torch

from .. import folding, ops
from ..core import numerics
from ..core.grid import Axis
from ..core.specs import Prologue
from ..ops.gemm.description import GemmRecipe, as_rows, make_recipe
from . import static_scales, tracing
from .dispatch import decompose, implements, unsupported
from .float8_tensor import Float8Tensor

aten = torch.ops.aten


def recipe_for(
    x: torch.Tensor | None, weight: Float8Tensor, out_dtype: torch.dtype, prologue: Prologue | None = None
) -> GemmRecipe:
    x_axes = x._grid.axes if isinstance(x, Float8Tensor) else None
    settings = weight.activation, weight.mm_config, out_dtype, weight._activation_grid
    return make_recipe(weight._grid.axes, x_axes, *settings, prologue)


def static_scale(recipe: GemmRecipe, weight: Float8Tensor) -> torch.Tensor | None:
    return None if recipe.cast is None else weight.activation_scale


def codes_and_scale(operand: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The tensors that a backend takes. In a batch, each matrix gets scales of its own."""
    if not isinstance(operand, Float8Tensor):
        return operand, None
    axes = operand._grid.axes
    if len(axes) == 2:
        return operand.qdata, operand.scale
    return operand.qdata, numerics.regrid(operand.scale, operand.qdata.shape, axes, (Axis(1), *axes[1:]))


def project(
    x: torch.Tensor, weight: Float8Tensor, bias: torch.Tensor | None = None, out_dtype: torch.dtype | None = None
) -> torch.Tensor:
    """x[M, K] · weight[N, K]ᵀ + bias[N], or a batch of such products. No gradient flows through it."""
    is_repeated = x.dim() == 3 and len(x) > 0 and weight.qdata.stride(0) == 0 and weight.scale.stride(0) == 0
    if is_repeated and not static_scales.is_per_expert(weight._static):
        # matmul broadcasts one weight over the batch when x is not contiguous.
        return project(x.flatten(0, 1), weight[0], bias, out_dtype).unflatten(0, x.shape[:2])  # type: ignore[arg-type]
    recipe = recipe_for(x, weight, out_dtype or weight.dtype)
    x, x_scale = codes_and_scale(x)
    if (static := static_scale(recipe, weight)) is not None:
        x_scale = static.expand(*x.shape[:-2], -1)
    text = folding.marked(recipe, tracing.source_digest()) if folding.applies(x, recipe) else recipe.to_text()
    return ops.linear(x, x_scale, *codes_and_scale(weight), bias, None, text)


def check_dtypes(*operands: torch.Tensor | None) -> None:
    dtypes = [operand.dtype for operand in operands if operand is not None]
    if len(set(dtypes)) > 1:
        raise RuntimeError(
            f"A product's operands must have the same dtype; got {', '.join(map(str, dtypes))}. Convert them with "
            ".to(dtype), which leaves a Float8Tensor float8 inside, or use autocast."
        )


def _matmul(
    left: torch.Tensor,
    right: torch.Tensor,
    ndim: int,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    check_dtypes(left, right, bias)
    if (
        not left.dim() == right.dim() == ndim
        or left.shape[-1] != right.shape[-2]
        or left.shape[:-2] != right.shape[:-2]
    ):
        raise RuntimeError(f"Shapes {tuple(left.shape)} and {tuple(right.shape)} cannot be multiplied")
    if isinstance(right, Float8Tensor):
        return project(left, right.mT, bias, out_dtype)  # type: ignore[arg-type]
    return project(right.mT, left, None, out_dtype).mT.contiguous()  # type: ignore[arg-type]


def _delivered(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return result
    if isinstance(out, Float8Tensor):
        raise unsupported("A Float8Tensor as out=")
    check_dtypes(result, out)
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _check_roles(op: Any, left: torch.Tensor, right: torch.Tensor, addend: torch.Tensor | None = None) -> None:
    if isinstance(addend, Float8Tensor) or not (isinstance(left, Float8Tensor) or isinstance(right, Float8Tensor)):
        raise unsupported(f"A Float8Tensor as the addend or output of {op}")


@implements(aten.mm.default, aten.mm.out, aten.bmm.default, aten.bmm.out)
def _mm(op: Any, left: torch.Tensor, right: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    _check_roles(op, left, right)
    return _delivered(_matmul(left, right, 2 if op.overloadpacket is aten.mm else 3), out)


@implements(aten.addmm.default, aten.addmm.out, aten.baddbmm.default, aten.baddbmm.out)
def _addmm(
    op: Any,
    addend: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    is_update = op is aten.baddbmm.default and not any(isinstance(t, Float8Tensor) for t in (left, right))
    if is_update:  # How PEFT applies a LoRA adapter to experts.
        return op(addend.dequantize(), left, right, beta=beta, alpha=alpha)  # type: ignore[attr-defined]
    _check_roles(op, left, right, addend)
    ndim = 2 if op.overloadpacket is aten.addmm else 3
    if alpha == beta == 1 and isinstance(right, Float8Tensor) and addend.shape == right.shape[-1:]:
        return _delivered(_matmul(left, right, ndim, addend), out)
    check_dtypes(addend, left, right)
    result = _matmul(left, right, ndim, out_dtype=torch.float32) * alpha
    addend = addend.expand_as(result)
    if beta != 0:  # As in torch, NaN in the addend is then ignored.
        result = result.add(addend, alpha=beta)
    return _delivered(result.to(left.dtype), out)


@implements(aten.addmm_.default, aten.baddbmm_.default)
def _addmm_(op: Any, addend: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **factors: Any) -> torch.Tensor:
    out_of_place = aten.addmm.default if op is aten.addmm_.default else aten.baddbmm.default
    return addend.copy_(_addmm(out_of_place, addend, left, right, **factors))


@implements(aten.mv.default, aten.mv.out, aten.dot.default, aten.dot.out)
def _mv(op: Any, left: torch.Tensor, vector: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    _check_roles(op, left, vector)
    matrix = left if op.overloadpacket is aten.mv else left.unsqueeze(0)
    return _delivered(_matmul(matrix, vector.unsqueeze(1), 2).view(left.shape[:-1]), out)


@implements(aten.linear.default, aten.linear.out)
def _linear(
    op: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    if x.dim() == 0 or weight.dim() != 2 or (bias is not None and bias.dim() > 1):
        return _delivered(decompose(aten.linear.default, x, weight, bias), out)
    rows = as_rows(x)
    result = aten.mm.default(rows, weight.t()) if bias is None else aten.addmm.default(bias, rows, weight.t())
    return _delivered(result.view(*x.shape[:-1], weight.shape[0]), out)
