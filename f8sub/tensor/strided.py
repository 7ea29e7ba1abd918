"""as_strided, which is how torch.compile rebuilds a view that a compiled function returns.

Strides say nothing about scales, so this looks for ordinary views that arrive at the same elements, and takes theirs.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .dispatch import aten, implements
from .float8_tensor import Float8Tensor
from .views import alias, empty_view, viewed

_WAY_OUT = "If a compiled function returns this view, take it outside or return its clone(); else call dequantize()."


@implements(aten.as_strided.default)
def _as_strided(
    op: Any, tensor: Float8Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Float8Tensor:
    if tensor.storage_offset() != 0:
        # torch.compile counts the offset from this tensor, from its storage, or from both, by release and alignment.
        raise NotImplementedError(f"as_strided is ambiguous for a shard that starts inside its storage. {_WAY_OUT}")
    codes = op(tensor.qdata, size, stride, storage_offset)
    if codes.numel() == 0:
        return empty_view(tensor, codes)
    wanted = _in_memory_order(codes)
    for box in _boxes(_in_memory_order(tensor), wanted):
        view = viewed(box, wanted.shape)
        if view is not None and (view.storage_offset(), view.stride()) == (wanted.storage_offset(), wanted.stride()):
            view = _in_order_of(codes, view)
            return alias(tensor, codes, view.scale, view._grid, static=view._static)
    raise NotImplementedError(
        f"No slice or reshape of {tensor!r} was found with size {tuple(size)} and strides {tuple(stride)}. {_WAY_OUT}"
    )


def _moving_dims(tensor: torch.Tensor) -> list[int]:
    """Return the dimensions that lead to other elements, outermost first."""
    moving = (dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1 and tensor.stride(dim) > 0)
    return sorted(moving, key=lambda dim: tensor.stride()[dim], reverse=True)


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """The view holds each element once, with falling strides."""
    moving = _moving_dims(tensor)
    still = [dim for dim in range(tensor.dim()) if dim not in moving]
    return tensor.permute(still + moving)[(0,) * len(still)]


def _in_order_of(codes: torch.Tensor, view: torch.Tensor) -> Any:
    """Undo `_in_memory_order(codes)`."""
    moving = _moving_dims(codes)
    still = codes.dim() - len(moving)
    return view[(None,) * still].movedim(list(range(still, codes.dim())), moving).expand(codes.shape)


def _boxes(source: torch.Tensor, wanted: torch.Tensor) -> Iterator[torch.Tensor]:
    """Slices that reach from the first wanted element to the last: of `source`, or of a reshape of it."""
    first = int(wanted.storage_offset())
    last = first + sum((length - 1) * stride for length, stride in zip(wanted.shape, wanted.stride(), strict=True))
    for shape in _shapes_to_try(source, wanted.stride()):
        if (parent := viewed(source, shape)) is not None:
            yield parent[_slices(parent.stride(), first, last, ())]
            yield parent[_slices(parent.stride(), first, last, wanted.stride())]


def _shapes_to_try(source: torch.Tensor, wanted_strides: Sequence[int]) -> Iterator[list[int]]:
    """The shapes are its own, then ever flatter ones, then one with a dimension for each wanted stride."""
    for dim in range(source.dim()):
        yield [-1, *source.shape[dim + 1 :]]
    strides = (*wanted_strides, *source.stride()[-1:])
    yield [-1, *(outer // inner for outer, inner in itertools.pairwise(strides) if outer != inner)]


def _slices(strides: Sequence[int], first: int, last: int, wanted_strides: Sequence[int]) -> tuple[slice, ...]:
    """The slices reach from offset `first` to offset `last`, in the smallest steps that give a wanted stride."""
    slices = []
    for stride in strides:
        (start, first), (end, last) = divmod(first, stride), divmod(last, stride)
        steps = [wanted // stride for wanted in wanted_strides if wanted % stride == 0]
        slices.append(slice(start, end + 1, min(steps, default=1)))
    return tuple(slices)
