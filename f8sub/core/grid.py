"""Which scale each element uses, and how views change that. Arithmetic on plain ints.

A *cell* is the set of elements that share one scale. Sizes may be symbolic under torch.compile, so the
per-element and whole-axis cases, which token dimensions take, avoid comparing them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

WHOLE = 0
Index = Any  # An int, or a tensor of them.


class Axis(NamedTuple):
    """Along this axis, element i uses scale `(offset + i * step) // block`; with block WHOLE, scale 0."""

    block: int
    offset: int = 0
    step: int = 1
    shares_first: bool = False  # The first cell has elements outside this view.
    shares_last: bool = False
    is_k: bool = False  # A product that contracts this axis quantizes its other operand.

    @property
    def is_whole(self) -> bool:
        return self.block == WHOLE

    @property
    def is_per_element(self) -> bool:
        return self.block == 1

    @property
    def shares(self) -> bool:
        return self.shares_first or self.shares_last

    @property
    def geometry(self) -> "Axis":
        return Axis(self.block, self.offset, self.step)

    def cell(self, index: Index) -> Index:
        if self.is_whole:
            return index * 0
        return (index * self.step + self.offset) // self.block

    def cells(self, size: int) -> int:
        if self.is_whole:
            return 1
        if self.is_per_element:
            return size
        return self.cell(size - 1) + 1 if size else 0

    def cut(self, size: int, start: int, length: int, step: int) -> tuple["Axis", slice]:
        """Return the axis of `length` elements, `step` apart from `start` on, and the cells that they use."""
        last = start + (length - 1) * step
        if self.is_per_element:
            return self, slice(start, start + length * step, step)
        if self.is_whole:
            shares_first, shares_last = self.shares or bool(start > 0), self.shares or bool(last < size - 1)
            return self._replace(shares_first=shares_first, shares_last=shares_last), slice(None)
        if length == 0:
            return Axis(self.block, is_k=self.is_k), slice(0, 0)
        size, start, last = int(size), int(start), int(last)
        stride = self.step * int(step) if length > 1 else 1
        common = math.gcd(self.block, stride)
        block, offset = self.block // common, (self.offset + start * self.step) % self.block // common
        cells = slice(self.cell(start), self.cell(last) + 1, stride // common if block == 1 else 1)
        if block == 1:
            return Axis(1, is_k=self.is_k), cells
        shares = self._is_cut(size, start, start - 1), self._is_cut(size, last, last + 1)
        return Axis(block, offset, stride // common, *shares, self.is_k), cells

    def _is_cut(self, size: int, inside: int, outside: int) -> bool:
        """Tell whether the cell of element `inside` reaches its neighbour `outside`, or already left this view."""
        cell = self.cell(inside)
        return (
            (0 <= outside < size and self.cell(outside) == cell)
            or (self.shares_first and cell == 0)
            or (self.shares_last and cell == self.cell(size - 1))
        )

    def refined(self, size: int, block: int) -> "Axis | None":
        """Return this axis in smaller blocks, or None if such a block would span two of its cells."""
        if block == 1:
            return Axis(1, is_k=self.is_k)
        if block == WHOLE or (self.is_whole and block == size):
            return self
        if self.step == 1 and self.block % block == 0:
            return Axis(block, self.offset % block, is_k=self.is_k)
        return Axis(block, is_k=self.is_k) if self.cells(size) <= 1 else None


class Grid(NamedTuple):
    axes: tuple[Axis, ...]
    shares_all: bool = False  # Any cell may have elements outside this view.

    @staticmethod
    def from_plain(axes: Sequence[Sequence[Any]], shares_all: bool) -> "Grid":
        return Grid(tuple(Axis(*axis) for axis in axes), shares_all)

    @property
    def shares(self) -> bool:
        return self.shares_all or any(axis.shares for axis in self.axes)

    @property
    def k_dim(self) -> int | None:
        return next((dim for dim, axis in enumerate(self.axes) if axis.is_k), None)

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(axis.cells(size) for axis, size in zip(self.axes, shape, strict=True))

    def block_size(self, shape: Sequence[int]) -> tuple[int, ...]:
        """A step that does not divide its block leaves cells of uneven length, for which only 1 is true."""
        return tuple(
            size if axis.is_whole else axis.block if axis.step == 1 else 1
            for axis, size in zip(self.axes, shape, strict=True)
        )

    @property
    def block_offset(self) -> tuple[int, ...]:
        return tuple(axis.offset if axis.step == 1 else 0 for axis in self.axes)

    def unshared(self) -> "Grid":
        return Grid(tuple(axis._replace(shares_first=False, shares_last=False) for axis in self.axes))

    def with_axis(self, dim: int, axis: Axis) -> "Grid":
        return self._replace(axes=(*self.axes[:dim], axis, *self.axes[dim + 1 :]))

    def with_k(self, dim: int) -> "Grid":
        return self.with_axis(dim, self.axes[dim]._replace(is_k=True)) if self.axes else self

    def permute(self, dims: Sequence[int]) -> "Grid":
        return self._replace(axes=tuple(self.axes[dim] for dim in dims))

    def insert(self, dim: int) -> "Grid":
        return self._replace(axes=(*self.axes[:dim], Axis(1), *self.axes[dim:]))

    def drop(self, dim: int) -> "Grid":
        """The dropped axis must have size one."""
        return Grid(self.axes[:dim] + self.axes[dim + 1 :], self.shares_all or self.axes[dim].shares)

    def cut(self, dim: int, size: int, start: int, length: int, step: int = 1) -> tuple["Grid", slice]:
        axis, cells = self.axes[dim].cut(size, start, length, step)
        skips_elements = step != 1 and not self.axes[dim].is_per_element and length > 1
        return Grid(self.with_axis(dim, axis).axes, self.shares_all or bool(skips_elements)), cells

    def reshape(self, old_shape: Sequence[int], new_shape: Sequence[int]) -> "Grid | None":
        """Return the grid on which the same scales, reshaped, describe the reshaped elements; None if there is none."""
        if tuple(old_shape) == tuple(new_shape):
            return self
        axes = [Axis(1)] * len(new_shape)
        shares_all = self.shares_all
        for old_dims, new_dims in _matching_dims(old_shape, new_shape):
            old = [(self.axes[dim], old_shape[dim]) for dim in old_dims]
            if len(old_dims) == len(new_dims) == 1:
                axes[new_dims[0]] = old[0][0]
                continue
            shares_all = shares_all or any(axis.shares for axis, _ in old)
            if not new_dims:
                continue
            merged = _merge(old)
            pieces = None if merged is None else _split(merged, [new_shape[dim] for dim in new_dims])
            if pieces is None:
                return None
            pieces[-1] = pieces[-1]._replace(is_k=old[-1][0].is_k)
            for dim, piece in zip(new_dims, pieces, strict=True):
                axes[dim] = piece
        return Grid(tuple(axes), shares_all)


def _matching_dims(old_shape: Sequence[int], new_shape: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the shortest runs of old and new dimensions that hold the same elements. Size one matches nothing."""
    yield [dim for dim, size in enumerate(old_shape) if size == 1], []
    old_left = [dim for dim, size in enumerate(old_shape) if size != 1]
    new_left = [dim for dim, size in enumerate(new_shape) if size != 1]
    while old_left:
        old_run, new_run = [old_left.pop(0)], [new_left.pop(0)]
        while (old := math.prod(old_shape[d] for d in old_run)) != (new := math.prod(new_shape[d] for d in new_run)):
            run, left = (old_run, old_left) if old < new else (new_run, new_left)
            run.append(left.pop(0))
        yield old_run, new_run


def _merge(parts: Sequence[tuple[Axis, int]]) -> Axis | None:
    """Neighbouring axes are flattened into one, or None if their cells do not allow it."""
    merged, merged_size = None, 1
    for axis, size in parts:
        axis = Axis(WHOLE) if not axis.is_per_element and axis.cells(size) == 1 else axis.geometry
        if merged is None:
            merged = axis
        elif axis.is_whole and merged.step == 1:
            merged = Axis(int(merged.block * size), int(merged.offset * size))
        elif merged.cells(merged_size) == merged_size and _tiles_evenly(axis, size):
            merged = axis
        else:
            return None
        merged_size *= size
    return merged


def _split(axis: Axis, sizes: Sequence[int]) -> list[Axis] | None:
    """One axis is unflattened to `sizes`, or None if its cells do not allow it."""
    if len(sizes) == 1:
        return [axis]
    *outer_sizes, size = sizes
    if axis.is_whole:
        outer, inner = axis, axis
    elif axis.is_per_element or axis.step != 1 or axis.block % size or axis.offset % size:
        if not _tiles_evenly(axis, size):
            return None
        outer, inner = Axis(1), axis
    else:
        outer, inner = Axis(int(axis.block // size), int(axis.offset // size)), Axis(WHOLE)
    outer_axes = _split(outer, outer_sizes)
    return None if outer_axes is None else [*outer_axes, inner]


def _tiles_evenly(axis: Axis, size: int) -> bool:
    return axis.is_per_element or (not axis.is_whole and (axis.offset, axis.step) == (0, 1) and size % axis.block == 0)


def common_axis(axes: Sequence[Axis]) -> Axis:
    """Return the coarsest axis whose cells each lie inside one cell of every given axis."""
    distinct = list({axis.geometry for axis in axes if not axis.is_whole})
    if len(distinct) <= 1:
        return distinct[0] if distinct else Axis(WHOLE)
    if any(axis.step != 1 for axis in distinct):
        return Axis(1)
    offset = distinct[0].offset
    block = math.gcd(*(axis.block for axis in distinct), *(axis.offset - offset for axis in distinct))
    return Axis(block, offset % block)


def may_continue(left: Axis, left_size: int, right: Axis) -> bool:
    """Tell whether `right` begins inside the cell that `left` ends in, as neighbouring shards of one tensor do."""
    if left.block != right.block or left.step != 1 or right.step != 1:
        return False
    return left.is_whole or (right.offset != 0 and right.offset == (left.offset + left_size) % left.block)


def concatenated_axis(parts: Sequence[tuple[Axis, int]], continued: Sequence[bool]) -> Axis:
    """An axis for `parts` laid end to end. `continued[i]` says that part i begins in the previous part's last cell."""
    if any(axis.is_per_element or axis.step != 1 for axis, _ in parts):
        return Axis(1)
    edges, position = [], 0
    for (axis, size), continues in zip(parts, continued, strict=True):
        if position and not continues:
            edges.append(position)
        if axis.cells(size) > 1:
            edges.append(position + axis.block - axis.offset)
        position += int(size)
    if not edges:
        return parts[0][0].geometry
    blocks = [axis.block for axis, _ in parts if not axis.is_whole]
    block = math.gcd(*blocks, *(edge - edges[0] for edge in edges)) if blocks else math.gcd(*edges)
    return Axis(block, -edges[0] % block)
