"""A pass over Inductor's graph that folds vLLM's norms, residual adds and gated activations into our linears.

A norm or an activation becomes the prologue of the cast that alone reads it. A residual add becomes the epilogue of the
product before it. vLLM's norms are still single ops here, and its activations are pointwise ops of torch.
"""

import operator
from collections import Counter
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ... import _torch, ops
from ...core.formats import E8M0
from ...core.specs import Prologue, PrologueKind
from ...folding.nodes import CONVERSION, activation, call, formula, layout, replace
from ...ops.gemm.description import recipe_from_text

aten = torch.ops.aten

_NORM, _ADD_AND_NORM = "vllm_ir.rms_norm.default", "vllm_ir.fused_add_rms_norm.default"
_GATES: dict[str | None, PrologueKind] = {"silu": "silu_mul", "gelu_tanh": "gelu_mul"}


class _Folded(NamedTuple):
    x: Node
    prologue: Prologue
    norm_weight: Node | None = None


def fold_(graph: Graph) -> Counter[str]:
    """Returns how many of each kind were folded."""
    counts: Counter[str] = Counter()
    for linear in [node for node in graph.nodes if node.target is ops.linear]:
        x, *operands, _, text = linear.args
        recipe = recipe_from_text(text)
        if recipe.cast is None or recipe.prologue is not None or len(x.users) > 1:
            continue
        if folded := _norm(x) or _add_and_norm(x, counts) or _gated_activation(x):
            text = recipe._replace(prologue=folded.prologue).to_text()
            replace(linear, call(linear, ops.linear, folded.x, *operands, folded.norm_weight, text, like=linear))
            counts["activations" if folded.prologue.is_gate else "norms"] += 1
    graph.eliminate_dead_code()
    for both in [node for node in graph.nodes if _is_add_and_norm(node) and _adds_to_a_product(node)]:
        total = _take_out_sum(both, counts)  # Its norm leads to no cast, as the model's last one does not.
        for user in list(both.users):
            replace(user, call(both, torch.ops.vllm_ir.rms_norm.default, total, *both.args[2:], like=user))
    graph.eliminate_dead_code()
    for product in [node for node in graph.nodes if node.target is ops.residual_linear]:
        _add_in_place(product)
    return counts


def _add_in_place(product: Node) -> None:
    """An MLP's last product is the peak of memory, so it writes into the residual stream if nothing else needs that."""
    total = product.all_input_nodes[0]
    _, x, x_scale, weight, weight_scale, bias, norm_weight, recipe = product.args
    if total.target is not ops.residual_linear or bias or norm_weight or len(layout(product)[0]) != 2:
        return
    if layout(weight_scale)[1] == E8M0:  # type: ignore[arg-type]  # Inductor cannot lower a write that reads those.
        return
    if recipe_from_text(str(recipe)).mm_config.backend or any(user > product for user in total.users):
        return
    operands = {"x": x, "x_scale": x_scale, "weight": weight, "weight_scale": weight_scale, "recipe": recipe}
    written = call(product, _torch.auto_functionalized, ops.add_linear_, like=product)
    written.kwargs, written.meta["val"] = {"total": total, **operands}, (None, product.meta["val"])
    replace(product, call(product, operator.getitem, written, 1, like=product))


def _norm(node: Node) -> _Folded | None:
    return _as_prologue(*node.args) if str(node.target) == _NORM and not node.kwargs else None  # type: ignore[arg-type]


def _as_prologue(x: Node, weight: Node | None, eps: float, variance_size: int | None = None) -> _Folded | None:
    if weight is None or variance_size is not None or layout(weight)[0] != layout(x)[0][-1:]:
        return None
    # Gemma's norm adds one to its weight in float32, and vLLM multiplies in the weight's dtype.
    own = _unconverted(weight.args[0]) if weight.target is aten.add.Tensor else weight  # type: ignore[arg-type]
    if layout(own)[1] != layout(x)[1]:
        return None
    if own is weight:
        return _Folded(x, Prologue("rms_norm", eps), weight)
    is_gemma = formula(weight, own) == "add(x, 1)" and layout(weight)[1] == torch.float32
    return _Folded(x, Prologue("rms_norm_plus_one", eps), own) if is_gemma else None


def _is_add_and_norm(node: Node) -> bool:
    """The op gives the norm of a sum, and then that sum."""
    return str(node.target) == _ADD_AND_NORM and not node.kwargs and layout(node.args[0]) == layout(node.args[1])  # type: ignore[arg-type]


def _adds_to_a_product(both: Node) -> bool:
    branch = both.all_input_nodes[0]
    return branch.target is ops.linear and len(branch.users) == 1 and both.args[1] is not branch


def _take_out_sum(both: Node, counts: Counter[str]) -> Node:
    branch, residual = both.all_input_nodes[0], both.args[1]
    if _adds_to_a_product(both):
        total = call(both, ops.residual_linear, residual, *branch.args, like=branch)
        counts["residual adds"] += 1
    else:
        total = call(both, aten.add.Tensor, branch, residual, like=branch)
    for user in [user for user in both.users if user.args[1] == 1]:
        replace(user, total)
    return total


def _add_and_norm(node: Node, counts: Counter[str]) -> _Folded | None:
    both: Node = node.args[0] if node.target is operator.getitem and node.args[1] == 0 else node  # type: ignore[assignment]
    if not _is_add_and_norm(both) or not (folded := _as_prologue(both.args[0], *both.args[2:])):  # type: ignore[arg-type]
        return None
    return folded._replace(x=_take_out_sum(both, counts))


def _gated_activation(node: Node) -> _Folded | None:
    """This is f(x[..., :n]) * x[..., n:], for an x of 2n columns."""
    up = node.args[1] if node.target is aten.mul.Tensor else None
    if not isinstance(up, Node) or not (right := _columns(up)) or layout(up) != layout(node):
        return None
    x, half = up.all_input_nodes[0], len(right)
    if right != range(half, 2 * half) or layout(x)[0][-1] != str(2 * half):
        return None
    names = (activation(node.args[0], gate) for gate in x.users if _columns(gate) == range(half))
    return next((_Folded(x, Prologue(_GATES[name])) for name in names if name in _GATES), None)


def _columns(node: Node) -> range | None:
    """The columns that a node takes, if it is a slice of the last dimension with plain numbers."""
    if node.target is not aten.slice.Tensor or node.kwargs or len(node.args) < 4:
        return None
    shape, (dim, *bounds) = node.all_input_nodes[0].meta["val"].shape, node.args[1:]
    is_plain = dim in (-1, len(shape) - 1) and all(isinstance(n, int | None) for n in (shape[-1], *bounds))
    return range(shape[-1])[slice(*bounds)] if is_plain else None  # type: ignore[arg-type]


def _unconverted(node: Node) -> Node:
    return node.args[0] if node.target is CONVERSION else node  # type: ignore[return-value]
