"""Reading and rewriting the nodes of Inductor's graph, for our own pass and for the one in vLLM."""

import re
from collections.abc import Callable, Iterable

import torch
from torch.fx import Node

CONVERSION = torch.ops.prims.convert_element_type.default
DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # Those of a row program.

# How Inductor spells each activation, in the terms of `formula`. The last is transformers' "gelu_new".
_ACTIVATIONS = {
    "mul(x, sigmoid(x))": "silu",
    "div(x, add(exp(neg(x)), 1))": "silu",
    "mul(mul(x, 0.5), add(erf(mul(x, 0.707107)), 1))": "gelu",
    "mul(mul(x, 0.5), add(tanh(mul(add(x, mul(mul(mul(x, x), x), 0.044715)), 0.797885)), 1))": "gelu_tanh",
    "mul(mul(x, 0.5), add(tanh(mul(add(x, mul(pow(x, 3), 0.044715)), 0.797885)), 1))": "gelu_tanh",
}
_SPELLED = set(re.findall(r"\w+(?=\()", " ".join(_ACTIVATIONS)))
_DEEPEST_FORMULA = 12


def call(before: Node, target: Callable[..., object], *arguments: object, like: Node) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)  # type: ignore[arg-type]
    node.meta["val"] = like.meta["val"].new_empty(like.meta["val"].shape)
    return node


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erase those without users, and in turn what only they used. The rest of the graph is not ours to tidy."""
    waiting = set(nodes)
    while waiting:
        if not (node := waiting.pop()).users and not node.is_impure():
            waiting.update(node.all_input_nodes)
            node.graph.erase_node(node)


def layout(node: Node) -> tuple[tuple[str, ...], torch.dtype]:
    """Sizes are compared as text, since comparing symbolic ones would add a guard."""
    value = node.meta["val"]
    return tuple(map(str, value.shape)), value.dtype


def activation(value: object, x: Node) -> str | None:
    """The name in `rows.OPS` of the activation that makes x into this value."""
    return _ACTIVATIONS.get(formula(value, x))


def formula(value: object, x: Node, depth: int = 0) -> str:
    """Write a value as a function of x, without its changes between `DTYPES`."""
    if isinstance(value, int | float):
        return f"{value:g}"
    if value is x:
        return "x"
    if not isinstance(value, Node) or value.op != "call_function" or value.kwargs or depth > _DEEPEST_FORMULA:
        return "?"
    if value.target is CONVERSION and value.args[1] in DTYPES:
        return formula(value.args[0], x, depth + 1)
    name = str(value.target).removeprefix("aten.").partition(".")[0]
    return f"{name}({', '.join(formula(part, x, depth + 1) for part in value.args)})" if name in _SPELLED else "?"
