"""One product for several weights that share an input.

No fused weight is kept anywhere. `packing` lays the weights end to end in one allocation, and each call looks at where
they lie now. So nothing can go stale, not even in a compiled graph: weights that have moved apart get a product each.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .. import ops
from .._torch import is_traced
from ..core import numerics
from ..core.grid import Axis
from ..core.library import define
from ..core.specs import Prologue
from ..kernels.operands import Epilogue, PrologueInputs
from ..ops.gemm.choose import run_gemm
from ..ops.gemm.description import GemmRecipe, Operands, recipe_from_text
from ..ops.plans import check_devices
from ..tensor import Float8Tensor
from ..tensor.dispatch import implements
from ..tensor.matmul import recipe_for
from .packing import Biases, as_one

PrologueKind = Literal["rms_norm", "silu_mul"] | None

# A tracer records `project`, which Float8Tensor's dispatch turns into `joint_linear` on codes and scales.
_project = define(
    "project(Tensor x, Tensor[] weights, Tensor?[] biases, Tensor? norm_weight, str? prologue, float eps) -> Tensor"
)


def project(
    x: torch.Tensor,
    weights: Sequence[Float8Tensor],
    biases: Biases,
    kind: PrologueKind = None,
    norm_weight: torch.Tensor | None = None,
    eps: float = 0.0,
) -> torch.Tensor:
    """The prologue of x, times each weight, side by side along the last dimension. No gradient flows through it."""
    if torch.compiler.is_dynamo_compiling() and (texts := _recipes_for_dynamo(kind, guard_scalar(eps), *weights)):
        return _in_graph(x, weights, biases, norm_weight, texts.split("\n"))
    if is_traced(x):
        return _project(x, weights, biases, norm_weight, kind, eps)
    x, norm_weight, recipes = _prepared(x, weights, norm_weight, kind and Prologue(kind, eps))
    codes, scales = [weight.qdata for weight in weights], [weight.scale for weight in weights]
    return _multiply(x, codes, scales, biases, norm_weight, recipes, _static_scales(weights, recipes))


def _static_scales(weights: Sequence[Any], recipes: Sequence[GemmRecipe]) -> list[torch.Tensor]:
    """One for each static recipe."""
    return [weight.activation_scale for weight, recipe in zip(weights, recipes, strict=True) if recipe.is_static]


@implements(_project)
def _project_in_graph(
    op: Any,
    x: torch.Tensor,
    weights: Sequence[Float8Tensor],
    biases: Biases,
    norm_weight: torch.Tensor | None,
    kind: PrologueKind,
    eps: float,
) -> torch.Tensor:
    x, norm_weight, recipes = _prepared(x, weights, norm_weight, kind and Prologue(kind, eps))
    return _in_graph(x, weights, biases, norm_weight, [recipe.to_text() for recipe in recipes])


def _in_graph(
    x: torch.Tensor, weights: Sequence[Any], biases: Biases, norm_weight: torch.Tensor | None, texts: list[str]
) -> torch.Tensor:
    codes, scales = [weight.qdata for weight in weights], [weight.scale for weight in weights]
    static = [weight.activation_scale for weight, text in zip(weights, texts, strict=True) if _is_static(text)]
    # x is not flattened: Inductor would store the flat copy, and sum the residuals again for each later layer.
    if len(weights) == 1:
        return ops.linear(x, static[0] if static else None, codes[0], scales[0], biases[0], norm_weight, texts[0])
    return _joint_op(x, codes, scales + static, biases, norm_weight, texts)


@torch.compiler.assume_constant_result
def _is_static(recipe: str) -> bool:
    return recipe_from_text(recipe).is_static


@torch.compiler.assume_constant_result  # Dynamo guards all that a recipe depends on, as the weight's metadata.
def _recipes_for_dynamo(kind: PrologueKind, eps: float, *weights: Float8Tensor) -> str:
    """One line for each weight, if the graph may take their codes and scales in their place; else nothing.

    A compiled call unwraps each Float8Tensor input in Python, which for a whole model takes longer than a GPU's step.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator  # Slow to import.

    # torch does not know that a wrapper aliases its parts, so it would miss a write that the graph has made through it.
    inputs = InstructionTranslator.current_tx().output.graph.find_nodes(op="placeholder")
    untouched = {id(node.meta["grapharg"].example) for node in inputs if "grapharg" in node.meta and not node.users}
    if torch.compiler.is_exporting() or any(id(weight) not in untouched for weight in weights):
        return ""
    recipes = [recipe_for(None, weight, weight.dtype, kind and Prologue(kind, eps)) for weight in weights]
    if kind and any(recipe.cast is None for recipe in recipes):
        return ""
    return "\n".join(recipe.to_text() for recipe in recipes)


def _prepared(
    x: torch.Tensor, weights: Sequence[Float8Tensor], norm_weight: torch.Tensor | None, prologue: Prologue | None
) -> tuple[torch.Tensor, torch.Tensor | None, list[GemmRecipe]]:
    """A prologue is part of a cast. Where there is no cast, it runs here."""
    recipes = [recipe_for(x, weight, x.dtype, prologue) for weight in weights]
    if prologue is None or all(recipe.cast is not None for recipe in recipes):
        return x, norm_weight, recipes
    return _prepared(numerics.apply_prologue(x, prologue, norm_weight), weights, None, None)


def _multiply(
    x: torch.Tensor,
    codes: Sequence[torch.Tensor],
    scales: Sequence[torch.Tensor],
    biases: Biases,
    norm_weight: torch.Tensor | None,
    recipes: Sequence[GemmRecipe],
    static_scales: Sequence[torch.Tensor],
) -> torch.Tensor:
    static = static_scales[0] if static_scales else None
    if len(codes) == 1:
        return run_gemm(
            recipes[0], Operands(x, static, codes[0], scales[0], Epilogue(biases[0]), PrologueInputs(norm_weight))
        )
    present = [bias for bias in biases if bias is not None]
    is_one_cast = recipes.count(recipes[0]) == len(recipes) and len({s.data_ptr() for s in static_scales}) <= 1
    is_one_grid = is_one_cast and _cells_line_up(recipes[0].weight_axes[0], codes)
    if is_one_grid and len(present) in (0, len(biases)) and (all_codes := as_one(codes)) is not None:
        bias = _joined(present) if present else None
        return run_gemm(
            recipes[0], Operands(x, static, all_codes, _joined(scales), Epilogue(bias), PrologueInputs(norm_weight))
        )
    statics = iter(static_scales)
    products = [
        run_gemm(
            recipe,
            Operands(
                x, next(statics) if recipe.is_static else None, part, scale, Epilogue(bias), PrologueInputs(norm_weight)
            ),
        )
        for recipe, part, scale, bias in zip(recipes, codes, scales, biases, strict=True)
    ]
    return torch.cat(products, -1)


def _joint_linear(
    x: torch.Tensor, codes: Any, scales: Any, biases: Biases, norm_weight: Any, texts: list[str]
) -> torch.Tensor:
    """`scales` has each weight's, and then the static activation scales."""
    recipes = [recipe_from_text(text) for text in texts]
    return _multiply(x, codes, scales[: len(codes)], biases, norm_weight, recipes, scales[len(codes) :])


def _empty_output(x: torch.Tensor, codes: Sequence[torch.Tensor], *others: Any) -> torch.Tensor:
    check_devices([x, *codes])
    return x.new_empty((*x.shape[:-1], sum(part.shape[0] for part in codes)))


_joint_op = define(
    "joint_linear(Tensor x, Tensor[] codes, Tensor[] scales, Tensor?[] biases, Tensor? norm_weight, str[] recipes) "
    "-> Tensor",
    _joint_linear,
    _empty_output,
)


def _cells_line_up(rows: Axis, codes: Sequence[torch.Tensor]) -> bool:
    """Whether `rows`, the row axis of each part, also describes the parts laid end to end."""
    if rows.is_whole or (rows.offset, rows.step) != (0, 1):
        return False
    return rows.is_per_element or all(part.shape[0] % rows.block == 0 for part in codes[:-1])


def _joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """For scales and biases, which are small enough to copy."""
    span = as_one(parts)
    return torch.cat(list(parts)) if span is None else span
