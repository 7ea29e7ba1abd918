"""Which nodes of Inductor's graph a row program can compute, and the steps that it takes for them."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from .._torch import traced_size
from ..core.rows import Step
from .nodes import CONVERSION, DTYPES, activation, layout

aten = torch.ops.aten

_POINTWISE: dict[object, str] = {
    **{getattr(aten, op).Tensor: op for op in ("add", "sub", "mul", "div")},
    **{getattr(aten, op).Scalar: op for op in ("add", "sub", "mul", "div")},
    **{getattr(aten, op).default: op for op in ("rsqrt", "relu", "sigmoid")},
}


class Reading(NamedTuple):
    op: str  # One of `rows.OPS`, or "variance".
    operands: Sequence[object]  # Nodes and numbers.

    @property
    def nodes(self) -> list[Node]:
        return [operand for operand in self.operands if isinstance(operand, Node)]


def width_of(node: Node) -> int | None:
    """The width in the traced call. None unless it is a float tensor whose rows can be loaded without gaps."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.dtype not in DTYPES:
        return None
    size = traced_size(value.shape[-1]) if value.dim() else 1
    return size if size == 1 or (size and traced_size(value.stride(-1)) == 1) else None


def read(node: Node) -> Reading | None:
    reading = width_of(node) and (_activation(node) or _pointwise(node) or _statistic(node))
    if not reading or not all(isinstance(operand, Node | int | float) for operand in reading.operands):
        return None
    is_loadable = (width_of(x) and x.meta["val"].device == node.meta["val"].device for x in reading.nodes)
    return reading if all(is_loadable) else None


def _activation(node: Node) -> Reading | None:
    """Each spelling starts with x, or with x times a number."""
    if node.target not in (aten.mul.Tensor, aten.div.Tensor) or not isinstance(first := node.args[0], Node):
        return None
    names = ((activation(node, x), x) for x in (first, *first.all_input_nodes[:1]))
    return next((Reading(name, [x]) for name, x in names if name), None)


def _pointwise(node: Node) -> Reading | None:
    if node.target in (CONVERSION, aten.clone.default):
        return Reading("convert", node.args[:1])
    if node.target is aten.pow.Tensor_Scalar and node.args[1] == 2:
        return Reading("mul", node.args[:1] * 2)
    is_plain = node.target in _POINTWISE and len(node.args) <= 2 and not node.kwargs  # An add may have an alpha.
    return Reading(_POINTWISE[node.target], node.args) if is_plain else None


def _statistic(node: Node) -> Reading | None:
    if node.target is aten.mean.dim and node.args[2:] == (True,) and not node.kwargs:
        op, reduction = "mean", node
    elif node.target is operator.getitem and (both := node.all_input_nodes[0]).target is aten.var_mean.correction:
        if both.kwargs != {"correction": 0, "keepdim": True} or len(both.args) != 2:
            return None
        op, reduction = "mean" if node.args[1] else "variance", both
    else:
        return None
    x, dims = reduction.all_input_nodes[0], reduction.args[1]
    is_along_rows = dims in ([-1], [len(layout(x)[0]) - 1]) and width_of(x) != 1
    return Reading(op, [x]) if is_along_rows else None


class Steps:
    """A program as it is written down. A step that is asked for twice is taken once."""

    def __init__(self, readings: dict[Node, Reading]) -> None:
        self.inputs: list[Node] = []
        self.steps: list[Step] = []
        self._readings = readings
        self._places: dict[Node, int] = {}

    def of(self, value: object) -> int:
        """The step that gives this node or number. A node without a reading becomes an input."""
        if not isinstance(value, Node):
            return self._take(Step("constant", torch.float32, 1, number=float(value)))  # type: ignore[arg-type]
        if value not in self._places:
            self._places[value] = self._take(self._step(value))
        return self._places[value]

    def _step(self, node: Node) -> Step:
        dtype, width = layout(node)[1], width_of(node) or 1
        if (reading := self._readings.get(node)) is None:
            self.inputs.append(node)
            return Step("input", dtype, width, number=len(self.inputs) - 1)
        operands = tuple(map(self.of, reading.operands))
        if reading.op != "variance":
            return Step(reading.op, dtype, width, operands)
        columns, mean = self.steps[operands[0]].width, self._take(Step("mean", torch.float32, 1, operands))
        centred = self._take(Step("sub", torch.float32, columns, (*operands, mean)))
        return Step("mean", dtype, 1, (self._take(Step("mul", torch.float32, columns, (centred, centred))),))

    def _take(self, step: Step) -> int:
        if step not in self.steps:
            self.steps.append(step)
        return self.steps.index(step)
