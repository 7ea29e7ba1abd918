"""Ops that rearrange elements into a new tensor. Codes are copied as they are, on a finer grid where they must be."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ..core import numerics
from ..core.formats import movable
from ..core.grid import Axis, Grid, common_axis, concatenated_axis, may_continue
from . import static_scales
from .dispatch import aten, implements, unsupported
from .float8_tensor import Float8Tensor, StaticScale, has_values


def _bytes(tensor: Float8Tensor) -> torch.Tensor:
    """torch has few kernels for float8 itself."""
    return tensor.qdata.view(torch.uint8)


def _gathered(
    like: Float8Tensor, raw: torch.Tensor, scale: torch.Tensor, axes: Sequence[Axis], static: StaticScale | None = None
) -> Float8Tensor:
    return like._owning(raw.view(like.qdata.dtype), scale, Grid(tuple(axes)), static=static)


def _check_indexed(op: Any, tensor: object, *indices: object) -> None:
    if not isinstance(tensor, Float8Tensor) or any(isinstance(index, Float8Tensor) for index in indices):
        raise unsupported(f"A Float8Tensor as the index of {op}")


@implements(aten.index_select.default)
def _index_select(op: Any, tensor: Float8Tensor, dim: int, index: torch.Tensor) -> Float8Tensor:
    _check_indexed(op, tensor, index)
    raw = op(_bytes(tensor), dim, index)
    axes = list(tensor._grid.axes)
    static = static_scales.rearranged(tensor, dim, lambda carrier, along: op(carrier, along, index))
    if not axes or axes[dim].is_whole:
        return _gathered(tensor, raw, movable(tensor.scale).clone(), axes, static)
    scale = op(movable(tensor.scale), dim, numerics.cells_at(axes[dim], index.long()))
    axes[dim] = Axis(1, is_k=axes[dim].is_k)
    return _gathered(tensor, raw, scale, axes, static)


@implements(aten.index.Tensor)
def _index(op: Any, tensor: Float8Tensor, indices: Sequence[torch.Tensor | None]) -> Float8Tensor:
    _check_indexed(op, tensor, *indices)
    axes, shape = tensor._grid.axes, tensor.qdata.shape
    positions = _without_masks(indices, shape)
    raw = op(_bytes(tensor), positions)
    indexed = {dim: index for dim, index in enumerate(positions) if index is not None}
    kept = [axis for dim, axis in enumerate(axes) if dim not in indexed]
    new_ndim = raw.dim() - len(kept)

    cells: list[torch.Tensor | None] = [None] * len(positions)
    stays_whole = all(axes[dim].is_whole for dim in indexed)
    for dim, index in indexed.items():
        wrapped = index.new_zeros([1] * new_ndim) if stays_whole else torch.where(index < 0, index + shape[dim], index)
        cells[dim] = numerics.cells_at(axes[dim], wrapped.long())
    first = min(indexed)
    is_k = len(indexed) == new_ndim == 1 and axes[first].is_k
    new_axes = [Axis(axes[first].block if stays_whole else 1, is_k=is_k)] * new_ndim
    # As in NumPy, the indices' dimensions replace neighbouring indexed ones, and otherwise come first.
    place = first if max(indexed) - first + 1 == len(indexed) else 0
    gathered_axes = kept[:place] + new_axes + kept[place:]
    if is_k or (list(indexed) == [0] and new_ndim <= 1 and static_scales.is_per_expert(tensor._static)):
        picks = indexed[first]
        static = static_scales.rearranged(tensor, first, lambda carrier, along: op(carrier, [None] * along + [picks]))
    else:
        static_scales.check_groups_survive(tensor, Grid(tuple(gathered_axes)), raw.shape)
        static = static_scales.carried(tensor, raw.shape, place > 0)
    return _gathered(tensor, raw, op(movable(tensor.scale), cells), gathered_axes, static)


def _without_masks(indices: Sequence[torch.Tensor | None], shape: torch.Size) -> list[torch.Tensor | None]:
    """Return one index of positions, or None, for each leading dimension."""
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            positions.append(index)
        elif index.shape == shape[len(positions) : len(positions) + index.dim()]:
            positions += index.nonzero().unbind(1)
        else:
            raise IndexError(f"A mask of shape {tuple(index.shape)} does not fit {tuple(shape)} at {len(positions)}")
    return positions


@implements(aten.embedding.default)
def _embedding(op: Any, weight: Float8Tensor, indices: torch.Tensor, *gradient_options: Any) -> torch.Tensor:
    """The result is dense, because no GEMM follows an embedding. Only the chosen rows are dequantized."""
    _check_indexed(op, weight, indices)
    if weight.dim() != 2:
        raise RuntimeError(f"An embedding's weight must have 2 dimensions, not {weight.dim()}")
    rows = _index_select(aten.index_select.default, weight, 0, indices.reshape(-1))
    return rows.dequantize().contiguous().view(*indices.shape, weight.shape[1])


@implements(aten.stack.default)
def _stack(op: Any, tensors: Sequence[Float8Tensor], dim: int = 0) -> Float8Tensor:
    _check_alike("stack", tensors)
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        raise RuntimeError(f"stack needs tensors of one shape; got {[tuple(tensor.shape) for tensor in tensors]}")
    return _cat(aten.cat.default, [tensor.unsqueeze(dim) for tensor in tensors], dim)  # type: ignore[misc]


@implements(aten.cat.default)
def _cat(op: Any, tensors: Sequence[Float8Tensor], dim: int = 0) -> Float8Tensor:
    _check_alike("cat", tensors)
    raw = op([_bytes(tensor) for tensor in tensors], dim)
    dim %= raw.dim()
    parts = [tensor for tensor in tensors if tensor.numel() != 0]
    if not parts:
        return _gathered(tensors[0], raw, raw.new_zeros(raw.shape, dtype=torch.float32), [Axis(1)] * raw.dim())

    axes = [common_axis([part._grid.axes[other] for part in parts]) for other in range(raw.dim())]
    spans = [(part._grid.axes[dim], part.qdata.shape[dim]) for part in parts]

    def scale_on(part: Float8Tensor, along: Axis) -> torch.Tensor:
        new_axes = [*axes[:dim], along, *axes[dim + 1 :]]
        return numerics.regrid(movable(part.scale), part.qdata.shape, part._grid.axes, new_axes)

    def continues(left: Float8Tensor, right: Float8Tensor) -> bool:
        """Shards that were cut inside a block go back onto their parent's grid, if their scales still agree."""
        left_axis, right_axis = left._grid.axes[dim], right._grid.axes[dim]
        if not may_continue(left_axis, left.qdata.shape[dim], right_axis) or not has_values(left.scale):
            return False
        return torch.equal(scale_on(left, left_axis).select(dim, -1), scale_on(right, right_axis).select(dim, 0))

    joined = concatenated_axis(spans, [False, *map(continues, parts, parts[1:])])
    scales, start = [], 0
    for part, (_, size) in zip(parts, spans, strict=True):
        scale = scale_on(part, joined.cut(raw.shape[dim], start, size, 1)[0])
        is_first_cell_taken = not joined.is_per_element and start > 0 and joined.cell(start) == joined.cell(start - 1)
        scales.append(scale.narrow(dim, 1, scale.shape[dim] - 1) if is_first_cell_taken else scale)
        start += size
    axes[dim] = joined
    axes = [axis._replace(is_k=old.is_k) for axis, old in zip(axes, parts[0]._grid.axes, strict=True)]
    return _gathered(parts[0], raw, op(scales, dim), axes, static_scales.joined(parts, dim))


def _check_alike(name: str, tensors: Sequence[Float8Tensor]) -> None:
    if not all(isinstance(tensor, Float8Tensor) for tensor in tensors):
        raise unsupported(f"{name} of float8 and dense tensors")
    settings = [_settings(tensor) for tensor in tensors if tensor.numel() != 0]
    for first, other in itertools.pairwise(settings):
        for setting, value in first.items():
            if other[setting] != value:
                raise ValueError(
                    f"Cannot {name} Float8Tensors that differ in {setting}: {value} and {other[setting]}. Quantize "
                    "them with one config, copy_ them into a Float8Tensor.empty, or call dequantize()."
                )


def _settings(tensor: Float8Tensor) -> dict[str, object]:
    return {
        "float8 format": tensor.qdata.dtype,
        "mx_rule": tensor.mx_rule,
        "dtype": tensor.dtype,
        "activation spec": tensor.activation,
        "mm_config": tensor.mm_config,
        "K axis": tensor.activation and [dim for dim, axis in enumerate(tensor._grid.axes) if axis.is_k],
    }
