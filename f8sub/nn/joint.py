"""One product for several weights that share an input, with a prologue and a residual.

No fused weight is kept anywhere. `packing` lays the weights end to end in one allocation, and each call looks at where
they lie now. So nothing can go stale, not even in a compiled graph: weights that have moved apart get a product each.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .. import ops
from .._torch import OpOverload, is_traced
from ..core.grid import Axis
from ..core.library import define
from ..core.specs import Prologue, PrologueKind
from ..kernels.operands import Epilogue, PrologueInputs
from ..ops.gemm.choose import run_gemm
from ..ops.gemm.description import GemmRecipe, Operands, recipe_from_text
from ..ops.plans import check_devices
from ..ops.prologues import apply_prologue
from ..tensor import Float8Tensor, unwrapped
from ..tensor.dispatch import implements
from ..tensor.matmul import codes_and_scale, recipe_for, static_scale
from .packing import Biases, as_one

# A tracer that must see wrappers records `project`, which their dispatch turns into ops on codes and scales.
_project = define(
    "project(Tensor x, Tensor[] weights, Tensor?[] biases, Tensor? norm_weight, str? prologue, float eps) -> Tensor"
)


def project(
    x: Tensor,
    weights: Sequence[Float8Tensor],
    biases: Biases,
    prologue: Prologue | None = None,
    norm_weight: Tensor | None = None,
    residual: Tensor | None = None,
    factor: float = 1.0,
) -> Tensor:
    """The prologue of x, times each weight, side by side along the last dimension. No gradient flows through it.

    With a residual, which needs a single weight, the result is residual + factor × that.
    """
    if is_traced(x):
        kind, eps = (prologue.kind, guard_scalar(prologue.eps)) if prologue else (None, 0.0)
        return added(residual, _traced(x, weights, biases, norm_weight, kind, eps), factor)
    x, norm_weight, recipes = _prepared(x, weights, norm_weight, prologue)
    codes, scales = [weight.qdata for weight in weights], [weight.scale for weight in weights]
    epilogue = Epilogue()
    if residual is not None:
        epilogue = Epilogue(residual=residual.contiguous(), factor=None if factor == 1 else _scalar(factor, x.device))
    return _multiply(x, codes, scales, biases, norm_weight, recipes, _static_scales(weights, recipes), epilogue)


def project_by_expert(x: Tensor, weight: Float8Tensor, offsets: Tensor, prologue: Prologue | None = None) -> Tensor:
    """The prologue of x[M, K], times weight[E, N, K]. Each expert takes the rows up to its offset."""
    cast = None if is_traced(x) else weight.activation
    if prologue is not None and (cast is None or cast.is_static or cast.token_block != 1):
        x, prologue = apply_prologue(x, prologue), None  # A scale for each expert is found before the cast.
    if is_traced(x):
        return _traced_by_expert(x, weight, offsets)
    x, _, (recipe,) = _prepared(x, [weight], None, prologue)
    return run_gemm(recipe, Operands(x, *_expert_operands(recipe, weight), offsets=offsets))


def _expert_operands(recipe: GemmRecipe, weight: Float8Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    static = static_scale(recipe, weight)
    return static if static is None else static.expand(len(weight.qdata), -1), *codes_and_scale(weight)  # type: ignore[return-value]


_project_by_expert = define("project_by_expert(Tensor x, Tensor weight, Tensor offsets) -> Tensor")


def _traced_by_expert(x: Tensor, weight: Float8Tensor, offsets: Tensor) -> Tensor:
    texts = [] if unwrapped.needs_gradient(x) else unwrapped.recipes(x, [weight])
    if not texts or len(weight.scale) != len(weight.qdata):  # Only the wrapper knows which experts share a scale.
        return _project_by_expert(x, weight, offsets)
    static = [scale.expand(len(weight.qdata), -1) for scale in _traced_static_scales([weight], texts)]
    return ops.grouped_linear(x, static[0] if static else None, weight.qdata, weight.scale, offsets, texts[0])


@implements(_project_by_expert)
def _project_by_expert_in_graph(op: OpOverload, x: Tensor, weight: Float8Tensor, offsets: Tensor) -> Tensor:
    recipe = recipe_for(x, weight, x.dtype)
    return ops.grouped_linear(x, *_expert_operands(recipe, weight), offsets, recipe.to_text())


def added(residual: Tensor | None, branch: Tensor, factor: float) -> Tensor:
    return branch if residual is None else residual + (branch if factor == 1 else branch * factor)


@functools.cache  # CUDA graphs read these, so none is ever freed.
def _scalar(value: float, device: torch.device) -> Tensor:
    return torch.tensor([value], dtype=torch.float32, device=device)


def _static_scales(weights: Sequence[Float8Tensor], recipes: Sequence[GemmRecipe]) -> list[Tensor]:
    """One for each static recipe."""
    scales = (static_scale(recipe, weight) for weight, recipe in zip(weights, recipes, strict=True))
    return [scale for scale in scales if scale is not None]


def _traced_static_scales(weights: Sequence[Float8Tensor], texts: Sequence[str]) -> list[Tensor]:
    scales = [weight.activation_scale for weight, text in zip(weights, texts, strict=True) if unwrapped.is_static(text)]
    return [scale for scale in scales if scale is not None]


def _traced(
    x: Tensor,
    weights: Sequence[Float8Tensor],
    biases: Biases,
    norm_weight: Tensor | None,
    kind: PrologueKind | None,
    eps: float,
) -> Tensor:
    if unwrapped.needs_gradient(x, norm_weight, *biases) or not (texts := unwrapped.recipes(x, weights, kind, eps)):
        return _project(x, weights, biases, norm_weight, kind, eps)
    if kind is not None and not all(unwrapped.has_cast(text) for text in texts):
        return _traced(apply_prologue(x, Prologue(kind, eps), norm_weight), weights, biases, None, None, 0.0)
    return _on_parts(x, weights, biases, norm_weight, _traced_static_scales(weights, texts), texts)


@implements(_project)
def _project_in_graph(
    op: OpOverload,
    x: Tensor,
    weights: Sequence[Float8Tensor],
    biases: Biases,
    norm_weight: Tensor | None,
    kind: PrologueKind | None,
    eps: float,
) -> Tensor:
    x, norm_weight, recipes = _prepared(x, weights, norm_weight, kind and Prologue(kind, eps))
    static, texts = _static_scales(weights, recipes), [recipe.to_text() for recipe in recipes]
    return _on_parts(x, weights, biases, norm_weight, static, texts)


def _on_parts(
    x: Tensor,
    weights: Sequence[Float8Tensor],
    biases: Biases,
    norm_weight: Tensor | None,
    static: list[Tensor],
    texts: list[str],
) -> Tensor:
    codes, scales = [weight.qdata for weight in weights], [weight.scale for weight in weights]
    # x is not flattened: Inductor would store the flat copy, and sum the residuals again for each later layer.
    if len(weights) == 1:
        return ops.linear(x, static[0] if static else None, codes[0], scales[0], biases[0], norm_weight, texts[0])
    return _joint_op(x, codes, scales + static, biases, norm_weight, texts)


def _prepared(
    x: Tensor, weights: Sequence[Float8Tensor], norm_weight: Tensor | None, prologue: Prologue | None
) -> tuple[Tensor, Tensor | None, list[GemmRecipe]]:
    """A prologue is part of a cast. Where there is no cast, it runs here."""
    recipes = [recipe_for(x, weight, x.dtype, prologue) for weight in weights]
    if prologue is None or all(recipe.cast is not None for recipe in recipes):
        return x, norm_weight, recipes
    return _prepared(apply_prologue(x, prologue, norm_weight), weights, None, None)


def _multiply(
    x: Tensor,
    codes: Sequence[Tensor],
    scales: Sequence[Tensor],
    biases: Biases,
    norm_weight: Tensor | None,
    recipes: Sequence[GemmRecipe],
    static_scales: Sequence[Tensor],
    epilogue: Epilogue = Epilogue(),  # noqa: B008
) -> Tensor:
    def product(recipe: GemmRecipe, static: Tensor | None, part: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        return run_gemm(
            recipe, Operands(x, static, part, scale, Epilogue(bias, *epilogue[1:]), PrologueInputs(norm_weight))
        )

    static = static_scales[0] if static_scales else None
    if len(codes) == 1:
        return product(recipes[0], static, codes[0], scales[0], biases[0])
    present = [bias for bias in biases if bias is not None]
    is_one_cast = recipes.count(recipes[0]) == len(recipes) and len({s.data_ptr() for s in static_scales}) <= 1
    is_one_grid = is_one_cast and _cells_line_up(recipes[0].weight_axes[0], codes)
    if is_one_grid and len(present) in (0, len(biases)) and (all_codes := as_one(codes)) is not None:
        return product(recipes[0], static, all_codes, _joined(scales), _joined(present) if present else None)
    statics = iter(static_scales)
    products = [
        product(recipe, next(statics) if recipe.is_static else None, own_codes, scale, bias)
        for recipe, own_codes, scale, bias in zip(recipes, codes, scales, biases, strict=True)
    ]
    return torch.cat(products, -1)


def _joint_linear(
    x: Tensor, codes: list[Tensor], scales: list[Tensor], biases: Biases, norm_weight: Tensor | None, texts: list[str]
) -> Tensor:
    """`scales` has each weight's, and then the static activation scales."""
    recipes = [recipe_from_text(text) for text in texts]
    return _multiply(x, codes, scales[: len(codes)], biases, norm_weight, recipes, scales[len(codes) :])


def _empty_output(x: Tensor, codes: Sequence[Tensor], *others: object) -> Tensor:
    check_devices([x, *codes])
    return x.new_empty((*x.shape[:-1], sum(part.shape[0] for part in codes)))


_joint_op = define(
    "joint_linear(Tensor x, Tensor[] codes, Tensor[] scales, Tensor?[] biases, Tensor? norm_weight, str[] recipes) "
    "-> Tensor",
    _joint_linear,
    _empty_output,
)


def _cells_line_up(rows: Axis, codes: Sequence[Tensor]) -> bool:
    """Whether `rows`, the row axis of each part, also describes the parts laid end to end."""
    if rows.is_whole or (rows.offset, rows.step) != (0, 1):
        return False
    return rows.is_per_element or all(part.shape[0] % rows.block == 0 for part in codes[:-1])


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """For scales and biases, which are small enough to copy."""
    span = as_one(parts)
    return torch.cat(list(parts)) if span is None else span
