"""One product for several weights that share an input.

No fused weight is kept anywhere. `pack_` lays the weights end to end in one allocation, and each call looks at where
they lie now. So nothing can go stale, not even in a compiled graph: weights that have moved apart get a product each.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .. import numerics
from ..backends import ops
from ..backends.choose import multiply
from ..backends.product import Operands, Recipe, check_devices, recipe_from_text
from ..grid import Axis, Grid
from ..specs import Prologue
from ..tensor import Float8Tensor
from ..tensor.dispatch import implements
from ..tensor.float8_tensor import StaticScale
from ..tensor.products import recipe_for

Biases = Sequence[torch.Tensor | None]
PrologueKind = Literal["rms_norm", "silu_mul"] | None

# A tracer records `project`, which Float8Tensor's dispatch turns into `joint_linear` on codes and scales.
_library = torch.library.Library("f8sub", "FRAGMENT")
_library.define(
    "project(Tensor x, Tensor[] weights, Tensor?[] biases, Tensor? norm_weight, str? prologue, float eps) -> Tensor"
)
_library.define(
    "joint_linear(Tensor x, Tensor[] codes, Tensor[] scales, Tensor?[] biases, Tensor? norm_weight, str[] recipes) "
    "-> Tensor"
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
    if torch.compiler.is_compiling() or type(x) is not torch.Tensor or x.is_meta or x.is_neg() or _is_traced():
        return torch.ops.f8sub.project.default(x, weights, biases, norm_weight, kind, eps)
    x, norm_weight, recipes = _prepared(x, weights, norm_weight, kind and Prologue(kind, eps))
    codes, scales = [weight.qdata for weight in weights], [weight.scale for weight in weights]
    return _multiply(x, codes, scales, biases, norm_weight, recipes, _static_scales(weights, recipes))


def _static_scales(weights: Sequence[Any], recipes: Sequence[Recipe]) -> list[torch.Tensor]:
    """One for each static recipe."""
    return [weight.activation_scale for weight, recipe in zip(weights, recipes, strict=True) if recipe.is_static]


def _is_traced() -> bool:
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


@implements(torch.ops.f8sub.project.default)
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
    return torch.ops.f8sub.joint_linear.default(x, codes, scales + static, biases, norm_weight, texts)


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
) -> tuple[torch.Tensor, torch.Tensor | None, list[Recipe]]:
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
    recipes: Sequence[Recipe],
    static_scales: Sequence[torch.Tensor],
) -> torch.Tensor:
    static = static_scales[0] if static_scales else None
    if len(codes) == 1:
        return multiply(recipes[0], Operands(x, static, codes[0], scales[0], biases[0], norm_weight))
    present = [bias for bias in biases if bias is not None]
    is_one_cast = recipes.count(recipes[0]) == len(recipes) and len({s.data_ptr() for s in static_scales}) <= 1
    is_one_grid = is_one_cast and _cells_line_up(recipes[0].weight_axes[0], codes)
    if is_one_grid and len(present) in (0, len(biases)) and (all_codes := _span(codes)) is not None:
        bias = _joined(present) if present else None
        return multiply(recipes[0], Operands(x, static, all_codes, _joined(scales), bias, norm_weight))
    statics = iter(static_scales)
    products = [
        multiply(recipe, Operands(x, next(statics) if recipe.is_static else None, part, scale, bias, norm_weight))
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


_library.impl("joint_linear", _joint_linear, "CompositeExplicitAutograd")
torch.library.register_fake("f8sub::joint_linear", _empty_output, lib=_library)


def _cells_line_up(rows: Axis, codes: Sequence[torch.Tensor]) -> bool:
    """Whether `rows`, the row axis of each part, also describes the parts laid end to end."""
    if rows.is_whole or (rows.offset, rows.step) != (0, 1):
        return False
    return rows.is_per_element or all(part.shape[0] % rows.block == 0 for part in codes[:-1])


def _span(parts: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """What `torch.cat(parts)` holds, as a view, if the parts lie end to end in one allocation."""
    first = parts[0]
    end, rows, row_shape = first.data_ptr(), 0, first.shape[1:]
    for part in parts:
        if part.data_ptr() != end or part.dtype != first.dtype or not part.is_contiguous():
            return None
        if part.shape[1:] != row_shape:
            return None
        end += part.nbytes
        rows += part.shape[0]
    storage = first.untyped_storage()
    if end > storage.data_ptr() + storage.nbytes():  # Separate allocations can be neighbours by chance.
        return None
    return first.as_strided((rows, *row_shape), (*row_shape, 1))


def _joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """For scales and biases, which are small enough to copy."""
    span = _span(parts)
    return torch.cat(list(parts)) if span is None else span


def why_apart(weights: Sequence[Float8Tensor], biases: Biases) -> str | None:
    """Why one product cannot serve these weights, or None."""
    facts: dict[str, list[object]] = {
        "device": [weight.device for weight in weights],
        "dtype": [weight.dtype for weight in weights],
        "input width": [weight.shape[1] for weight in weights],
        "config": [(w.qdata.dtype, w.activation, w.mm_config, w._grid.unshared().axes[1]) for w in weights],
        "bias": [bias is None or (bias.dtype, bias.device) for bias in biases],
        "static activation scale": [_static_values(weight) for weight in weights],
    }
    return next((f"the projections differ in {fact}" for fact, values in facts.items() if len(set(values)) > 1), None)


def _static_values(weight: Float8Tensor) -> Hashable:
    static = weight._static
    return static and (static.grid.unshared(), static.scale.is_meta or tuple(static.scale.tolist()))


def pack_(weights: Sequence[Float8Tensor], biases: Biases) -> None:
    """Move weights that one product can serve into one allocation, and their biases into another. No value changes."""
    if weights[0].is_meta:
        return
    with torch.inference_mode(weights[0].is_inference()), torch.no_grad():
        grid = Grid((_common_rows(weights), weights[0]._grid.axes[1])).unshared()
        codes = [weight.qdata for weight in weights]
        is_on_grid = all(weight._grid == grid for weight in weights)
        if not is_on_grid or _span(codes) is None or _span([weight.scale for weight in weights]) is None:
            scales = [numerics.regrid(w.scale, w.shape, w._grid.axes, grid.axes) for w in weights]
            raw = _end_to_end([part.view(torch.uint8) for part in codes])  # torch has few kernels for float8 itself.
            for weight, part, scale in zip(weights, raw, _end_to_end(scales), strict=True):
                weight.data = weight._like(part.view(weight.qdata.dtype), scale, grid)
        _share_static(weights)
        present = [bias for bias in biases if bias is not None]
        if present and _span(present) is None:
            for bias, part in zip(present, _end_to_end(present), strict=True):
                bias.data = part


def make_room_for_(weight: Any, source: object) -> None:
    """Give a packed weight a static scale of its own, if `source` would bring another."""
    static = weight._static if type(weight) is Float8Tensor else None
    if static is not None and isinstance(source, Float8Tensor) and _static_values(weight) != _static_values(source):
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            _set_static(weight, static.scale.clone(), static.grid.unshared())


def _share_static(weights: Sequence[Float8Tensor]) -> None:
    """One cast needs one scale. It is marked as shared, so that no write to one weight changes it for the others."""
    statics = [static for weight in weights if (static := weight._static) is not None]
    if len({static.scale.data_ptr() for static in statics}) > 1:
        scale = statics[0].scale.clone()
        for weight in weights:
            _set_static(weight, scale.detach(), Grid(statics[0].grid.axes, shares_all=True))


def _set_static(weight: Float8Tensor, scale: torch.Tensor, grid: Grid) -> None:
    weight.data = weight._like(weight.qdata, weight.scale, weight._grid, static=StaticScale(scale, grid))


def _common_rows(weights: Sequence[Float8Tensor]) -> Axis:
    """A row axis on which no two weights share a scale, so that each can still be written."""
    axes = [weight._grid.axes[0] for weight in weights]
    if any(axis.is_whole or axis.step != 1 for axis in axes):
        return Axis(1)
    edges = itertools.accumulate(weight.shape[0] for weight in weights[:-1])
    return Axis(math.gcd(*edges, *(axis.block for axis in axes), *(axis.offset for axis in axes)))


def _end_to_end(parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [copy.detach() for copy in torch.cat(list(parts)).contiguous().split([len(part) for part in parts])]
