"""Keeps a compiled write in order with the other uses of its memory.

torch does not know that a wrapper aliases its parts, or another wrapper over them. A graph that writes to one such
input would read stale values from the other, so it is left uncompiled.
"""

import itertools
import weakref
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch

_written: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # Those of fake tensors.
_checked: weakref.WeakSet[object] = weakref.WeakSet()  # Compilations.


def note_write(part: Tensor) -> None:
    if _torch.is_fake(part):
        _written.add(part.untyped_storage())


def check_graph() -> None:
    """A Float8Tensor calls this once Dynamo has handed its graph to a backend."""
    if (compilation := _torch.current_compilation()) is None or compilation in _checked:
        return
    by_storage = defaultdict(list)
    for value, is_changed in _torch.graph_inputs():
        is_wrapper = _torch.is_traceable_wrapper_subclass_type(type(value))
        for part in _parts(value):
            is_written = part.untyped_storage() in _written or (is_changed and not is_wrapper)
            by_storage[part.untyped_storage()].append((part, is_wrapper, is_written))
    for holders in (holders for holders in by_storage.values() if any(is_written for *_, is_written in holders)):
        for (first, in_first, _), (second, in_second, _) in itertools.combinations(holders, 2):
            if (in_first or in_second) and _overlap(first, second):  # torch itself orders two plain inputs.
                _torch.leave_uncompiled(
                    "This function writes to memory that a Float8Tensor shares with another input, such as a view, or "
                    "its own qdata or scale. Write outside it, or pass one Float8Tensor and take views of that inside."
                )
    _checked.add(compilation)


def _parts(value: Tensor) -> list[Tensor]:
    if _torch.is_traceable_wrapper_subclass_type(type(value)):
        inner = (getattr(value, name) for name in value.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        return [part for tensor in inner if isinstance(tensor, Tensor) for part in _parts(tensor)]
    return [value] if value.layout == torch.strided and not value.is_nested else []


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Both lie in one storage. Columns of one matrix interleave, so only a map of the bytes can tell them apart."""
    ours, theirs = _bytes_of(first), _bytes_of(second)
    starts, ends = zip(ours.span, theirs.span, strict=True)
    if 0 in (*ours.shape, *theirs.shape) or max(starts) >= min(ends):
        return False
    with _torch.disable_current_modes():
        is_used = torch.zeros(max(ends) - min(starts), dtype=torch.bool, device="cpu")
        is_used.as_strided(ours.shape, ours.strides, ours.start - min(starts)).fill_(True)
        return bool(is_used.as_strided(theirs.shape, theirs.strides, theirs.start - min(starts)).any())


class _Bytes(NamedTuple):
    shape: list[int]
    strides: list[int]
    start: int

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.start + 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))


def _bytes_of(tensor: Tensor) -> _Bytes:
    size, strides = tensor.itemsize, [int(stride) * tensor.itemsize for stride in tensor.stride()]
    return _Bytes([*map(int, tensor.shape), size], [*strides, 1], int(tensor.storage_offset()) * size)
