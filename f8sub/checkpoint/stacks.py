"""Float8 experts that a file holds as one 3-D tensor, presented as a linear layer for each expert."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from ..core.formats import FORMATS
from ..models.tables import JOINED_WEIGHTS
from . import limits
from .budget import Budget
from .table import TensorTable
from .tensor_files import Stored

_STACKS = "gate_up_proj", "gate_proj", "up_proj", "down_proj"
# What follows a stack's name in that of its scale, and what a linear layer calls that scale.
_SCALES = {
    "_scale_inv": "weight_scale_inv",
    "_weight_scale_inv": "weight_scale_inv",
    "_weight_scale": "weight_scale",
    "_scale": "weight_scale",
    "_input_scale": "input_scale",
    "_activation_scale": "input_scale",
}


def unstacked_table(table: TensorTable, has_blocks: bool, budget: Budget) -> TensorTable:
    rows = np.flatnonzero(table.where(_may_be_stack))
    if not any(name.endswith(_STACKS) for name in table.names_at(rows)):
        return table
    budget.spend(len(table.names) * limits.PER_UNSTACKED, "its stacks of experts")
    tensors = table.by_name()
    for stack in _stacks_in(tensors):
        scales = [tensors[stack.name + end] for end in _SCALES if stack.name + end in tensors]
        count = stack.shape[0] * (1 + len(scales)) * len(_layer_names(stack, scales, not has_blocks))
        per_character = 2 * (limits.PER_BYTE if stack.name.isascii() else limits.PER_WIDE_BYTE)
        budget.spend(
            limits.PER_STACK + count * (limits.PER_UNSTACKED + len(stack.name) * per_character), "its stacks of experts"
        )
    return TensorTable.of(unstacked(tensors, has_blocks).values())


def _may_be_stack(dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and dtype in FORMATS


def _stacks_in(tensors: dict[str, Stored]) -> list[Stored]:
    stacks = [s for s in tensors.values() if _may_be_stack(s.dtype, s.shape) and s.name.endswith(_STACKS)]
    for_size = sum(stack.nbytes for stack in stacks) // limits.BYTES_PER_STACKED
    if sum(stack.shape[0] for stack in stacks) > (allowed := min(limits.MOST_STACKED, limits.MOST_EXPERTS + for_size)):
        stacks[0].fail(f"and the other stacks are past the limit of {allowed:,} matrices for their size")
    return stacks


def unstacked(tensors: dict[str, Stored], has_blocks: bool) -> dict[str, Stored]:
    """`experts.down_proj` becomes `experts.0.down_proj.weight` and so on, and its scales likewise."""
    if not (stacks := _stacks_in(tensors)):
        return tensors
    result = dict(tensors)
    for stack in stacks:
        del result[stack.name]
        scales = {leaf: result.pop(stack.name + end) for end, leaf in _SCALES.items() if stack.name + end in result}
        for part in _layers(stack, scales, _is_k_first(stack, tensors), has_blocks):
            if result.setdefault(part.name, part) is not part:
                stack.fail(f"holds every expert, but the files also have {part.name}")
    names = {stack.name for stack in stacks}
    for name, stored in tensors.items():
        owner, joint, suffix = name.rpartition("_proj_")
        if name in result and joint and f"{owner}_proj" in names and suffix != "bias":
            stored.fail("belongs to float8 experts, but has no place in its scheme")
    return result


def _is_k_first(stack: Stored, tensors: dict[str, Stored]) -> bool:
    """One stack may be square, but gate and up together are twice as wide as down's input in only one orientation.

    Experts without a joint gate are K-last in every tool that stacks them.
    """
    prefix = stack.name.rpartition(".")[0]
    gate_up, down = tensors.get(f"{prefix}.gate_up_proj"), tensors.get(f"{prefix}.down_proj")
    if gate_up is None:
        return False
    if down is not None and len(gate_up.shape) == len(down.shape) == 3:
        _, rows, columns = down.shape
        for is_k_first, shape in (False, (2 * columns, rows)), (True, (columns, 2 * rows)):
            if gate_up.shape[1:] == shape:
                return is_k_first
    gate_up.fail(f"has shape {list(gate_up.shape)}, and no {prefix}.down_proj fits it")


def _layer_names(stack: Stored, scales: Iterable[Stored], may_be_split: bool) -> Sequence[str]:
    """Without blocks, transformers keeps one scale for gate and one for up."""
    attribute = stack.name.rpartition(".")[2]
    has_two = may_be_split and any(scale.shape == (stack.shape[0], 2, 1) for scale in scales)
    return JOINED_WEIGHTS.get(attribute, [attribute]) if has_two else [attribute]


def _layers(stack: Stored, scales: dict[str, Stored], is_k_first: bool, has_blocks: bool) -> Iterator[Stored]:
    prefix, layers = stack.name.rpartition(".")[0], _layer_names(stack, scales.values(), not (is_k_first or has_blocks))
    experts, outputs = stack.shape[0], stack.shape[2 if is_k_first else 1]
    parts = {"weight": _matrix(stack, is_k_first)} | {
        leaf: _scale_of_one(scale, experts, outputs, is_k_first) for leaf, scale in scales.items()
    }
    for leaf, first in parts.items():
        is_shared = leaf != "weight" and math.prod(scales[leaf].shape) == 1
        is_split = len(layers) > 1 and leaf != "input_scale"
        section = first._replace(shape=(first.shape[0] // len(layers), *first.shape[1:])) if is_split else first
        file, _, dtype, shape, start, is_transposed = section
        to_expert, to_layer = 0 if is_shared else first.nbytes, is_split * section.nbytes
        for expert in range(experts):
            for index, layer in enumerate(layers):
                name, offset = f"{prefix}.{expert}.{layer}.{leaf}", expert * to_expert + index * to_layer
                yield Stored(file, name, dtype, shape, start + offset, is_transposed)


def _matrix(stack: Stored, is_transposed: bool) -> Stored:
    """The first of a stack, with K last."""
    return stack._replace(shape=stack.shape[:0:-1] if is_transposed else stack.shape[1:], is_transposed=is_transposed)


def _scale_of_one(scale: Stored, experts: int, outputs: int, is_k_first: bool) -> Stored:
    if math.prod(scale.shape) == 1:
        return scale._replace(shape=())
    if scale.shape[0] != experts:
        scale.fail(f"has shape {list(scale.shape)}, and must be one number or start with the {experts} experts")
    shape = scale.shape[1:]
    if len(shape) == 4 and shape[1::2] == (1, 1):  # ModelOpt's blocks.
        shape = shape[::2]
    if sorted(shape) == [1, outputs]:  # FBGEMM lays the scales of rows either way.
        return scale._replace(shape=(outputs, 1))
    return _matrix(scale._replace(shape=(experts, *shape)), is_k_first and len(shape) == 2)
