"""Finding the region of a graph that can move into a cast: the row-by-row work that leads up to the cast's input."""

import operator
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch.fx import Node

from ..core.rows import RowProgram
from ..core.specs import ActivationSpec
from .nodes import CONVERSION, layout
from .steps import Reading, Steps, read, width_of

aten = torch.ops.aten

_MOST_NODES = 48  # A norm with its modulation and the residual before it has about 20.


class Region(NamedTuple):
    program: RowProgram
    inputs: list[Node]
    kept: list[Node]  # Those of its nodes that others read too.
    span: list[Node]  # The graph from its first node to its last.


def only_cast(x: Node, cast: ActivationSpec) -> Region:
    steps = Steps({})
    part = steps.of(x)
    return Region(RowProgram(tuple(steps.steps), (part,), (), cast), steps.inputs, [], [])


def region_before(root: Node, readers: Collection[Node], cast: ActivationSpec) -> Region | None:
    """`readers` are the nodes that will read the codes instead of `root`. None if no work is worth moving."""
    parts = _parts(root, readers)
    readings, kept, gone, span = _walk_back(root, parts, readers)
    if not readings and len(parts) == 1:
        return None
    leaves = dict.fromkeys(x for x in (*parts, *(x for r in readings.values() for x in r.nodes)) if x not in readings)
    large = [x for x in leaves if _has_all_rows(x, root)]
    if sum(_row_bytes(x) for x in large if _is_inductors(x) and gone.issuperset(x.users)) >= _row_bytes(root):
        return None  # Inductor would have to write out as much for our sake as it does now.
    steps = Steps(readings)
    for x in large:  # Their loads are the slow ones, so they start first.
        steps.of(x)
    part_steps, kept_steps = tuple(map(steps.of, parts)), tuple(map(steps.of, kept))
    if len(set(kept_steps)) < len(kept):
        return None  # Two results of an op may not share memory.
    return Region(RowProgram(tuple(steps.steps), part_steps, kept_steps, cast), steps.inputs, kept, span)


def _parts(root: Node, readers: Collection[Node]) -> list[Node]:
    """What lies side by side in a row, if nothing else needs it joined."""
    if root.target is not aten.cat.default or any(user not in readers for user in root.users):
        return [root]
    parts: list[Node] = list(root.args[0])  # type: ignore[arg-type]
    shape, dtype = layout(root)
    is_along_rows = root.args[1:] in ((-1,), (len(shape) - 1,))
    are_plain = all(_has_all_rows(part, root) and layout(part)[1] == dtype for part in parts)
    return parts if is_along_rows and are_plain else [root]


def _walk_back(
    root: Node, parts: list[Node], readers: Collection[Node]
) -> tuple[dict[Node, Reading], list[Node], set[Node], list[Node]]:
    """The readings of the region's nodes, those to keep, those that go, and the span."""
    readings: dict[Node, Reading] = {}
    kept, span = [], []
    wanted = set(filter(read, parts))
    gone = {*readers, *([] if root in parts else [root])}  # The fold leaves these without users.
    earlier: set[Node] = set()  # These stay, and the cast's inputs depend on them.
    node = root  # Going backwards, we meet a node after all of its users.
    while wanted and len(readings) < _MOST_NODES and not node.is_impure():
        others = [user for user in node.users if user not in gone]
        reading = read(node) if node in wanted else None
        wanted.discard(node)
        is_needed = node in parts or any(node in taken.nodes for taken in readings.values())
        is_repeated = bool(others) and _is_widening(node) and node is not root  # That is cheaper than storing it.
        can_keep = _has_all_rows(node, root) and node.meta["val"].is_contiguous() and earlier.isdisjoint(others)
        if reading and _is_worth_taking(node, reading, root) and (not others or is_repeated or can_keep):
            readings[node] = reading
            wanted.update(filter(read, reading.nodes))
            kept += [node] * (bool(others) and not is_repeated)
            is_needed, is_gone = False, not is_repeated
        else:
            is_gone = not is_needed and not others
        if is_gone:
            gone.add(node)
        elif is_needed or not earlier.isdisjoint(others):
            earlier.add(node)
        span.append(node)
        node = node.prev
    return readings, kept, gone, span[::-1]


def _is_worth_taking(node: Node, reading: Reading, root: Node) -> bool:
    """Work on a vector that rows share is repeated for each. That pays for little more than a modulation's 1 + x."""
    if any(width_of(x) > width_of(root) for x in reading.nodes):  # type: ignore[operator]
        return False  # The kernel's registers are counted for the row that it casts.
    is_cheap = reading.op in ("add", "convert") and len(reading.nodes) == 1
    return is_cheap or layout(node)[0][:-1] == layout(root)[0][:-1]


def _has_all_rows(node: Node, root: Node) -> bool:
    return (width_of(node) or 1) > 1 and layout(node)[0][:-1] == layout(root)[0][:-1]


def _row_bytes(node: Node) -> int:
    return (width_of(node) or 1) * layout(node)[1].itemsize


def _is_widening(node: Node) -> bool:
    return node.target is CONVERSION and _row_bytes(node) > _row_bytes(node.all_input_nodes[0])


def _is_inductors(node: Node) -> bool:
    """Whether Inductor could compute it inside another kernel, and never store it."""
    while node.target is operator.getitem or getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node.target in (CONVERSION, aten.cat.default) or torch.Tag.pointwise in getattr(node.target, "tags", ())
