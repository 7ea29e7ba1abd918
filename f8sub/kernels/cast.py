"""Casting a [tokens, K] matrix to float8, bit for bit as `numerics.quantize` does.

The matrix is read as a sequence of *groups*: runs of WIDTH columns, row after row. A program takes GROUPS of them.
Rows and 1×128 blocks are each one group, which stays in registers between finding its amax and being encoded.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..formats import FORMATS, SMALLEST_SCALE
from ..grid import Axis
from ..hardware import Gpu
from . import tiles
from .launch import Launch, await_inputs

_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
_INFINITY_BITS = tl.constexpr(0x7F800000)


class _Groups(NamedTuple):
    columns: int
    per_row: int
    offset: int  # The first group of a row starts this far before column 0.
    row_stride: int
    column_stride: int
    width: tl.constexpr
    per_program: tl.constexpr


@triton.jit
def _load_tile(x: tl.tensor, tokens: tl.tensor, groups: _Groups, tile: tl.tensor) -> tl.tuple:
    """A program's groups in float32, with each one's row, place in the row, columns and mask."""
    group = tile * groups.per_program + tl.arange(0, groups.per_program)[:, None]
    row, place = (group // groups.per_row).to(tl.int64), group % groups.per_row
    column = place * groups.width - groups.offset + tl.arange(0, groups.width)[None, :]
    inside = (row < tokens) & (column >= 0) & (column < groups.columns)
    values = tl.load(x + row * groups.row_stride + column.to(tl.int64) * groups.column_stride, inside, other=0.0)
    return values.to(tl.float32), row, place, column, inside


@triton.jit
def _magnitude_bits(values: tl.tensor) -> tl.tensor:
    """As integers, magnitudes keep their order and NaN tops them all; a floating-point maximum would drop it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _peak_of_tiles(x: tl.tensor, tokens: tl.tensor, groups: _Groups, first: tl.tensor, step: tl.tensor) -> tl.tensor:
    peak = tl.zeros((groups.per_program, groups.width), tl.int32)
    for tile in range(first, tl.cdiv(tokens * groups.per_row, groups.per_program), step):
        peak = tl.maximum(peak, _magnitude_bits(_load_tile(x, tokens, groups, tile)[0]))
    return tl.max(peak)


@triton.jit(do_not_specialize=["tokens"])
def find_peaks(
    x: tl.tensor, peaks: tl.tensor, tokens: tl.tensor, groups: _Groups, DEPENDENT_LAUNCH: tl.constexpr
) -> None:
    """Each program's share of a large tensor's amax. `cast_groups` combines them, so no atomics are needed."""
    await_inputs(DEPENDENT_LAUNCH)
    tl.store(peaks + tl.program_id(0), _peak_of_tiles(x, tokens, groups, tl.program_id(0), tl.num_programs(0)))


@triton.jit(do_not_specialize=["tokens", "scale_row_stride", "scale_group_stride"])
def cast_groups(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    peaks: tl.tensor | None,
    tokens: tl.tensor,
    groups: _Groups,
    scale_row_stride: tl.tensor,
    scale_group_stride: tl.tensor,
    amax_lower: tl.tensor,
    amax_upper: tl.tensor,
    LARGEST_CODE: tl.constexpr,
    ONE_SCALE: tl.constexpr,
    PEAKS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """With ONE_SCALE, the amax comes from `peaks`; or, if there are none, every program scans the small tensor."""
    await_inputs(DEPENDENT_LAUNCH)
    values, row, place, column, inside = _load_tile(x, tokens, groups, tl.program_id(0))
    if not ONE_SCALE:
        peak = tl.max(_magnitude_bits(values), 1, keep_dims=True)
    elif PEAKS:
        peak = tl.max(tl.load(peaks + tl.arange(0, PEAKS)))
    else:
        peak = _peak_of_tiles(x, tokens, groups, 0, 1)

    is_finite = peak < _INFINITY_BITS
    amax = tl.minimum(tl.maximum(peak.to(tl.float32, bitcast=True), amax_lower), amax_upper)
    scale = tl.maximum(amax * (1.0 / LARGEST_CODE), _SMALLEST_SCALE)
    scaled = tl.clamp(values * tl.div_rn(1.0, scale), -LARGEST_CODE, LARGEST_CODE)
    tl.store(codes + row * groups.columns + column, tl.where(is_finite, scaled, 0.0).to(codes.dtype.element_ty), inside)

    scale = tl.where(is_finite, scale, float("nan"))
    if ONE_SCALE:
        tl.store(scales, scale, tl.program_id(0) == 0)
    else:
        tl.store(scales + row * scale_row_stride + place.to(tl.int64) * scale_group_stride, scale, row < tokens)


class Cast:
    """Casts matrices laid out like `x`. See `tiles.can_cast` for the grids that it takes."""

    def __init__(
        self,
        x: torch.Tensor,
        axes: tuple[Axis, Axis],
        dtype: torch.dtype,
        amax_bounds: tuple[float, float],
        scale_strides: tuple[int, ...],
        gpu: Gpu | None,
    ) -> None:
        tokens, columns = x.shape
        tile = tiles.for_cast(tokens, columns, axes)
        per_row = triton.cdiv(axes[1].offset + columns, tile.width)
        groups = _Groups(
            columns, per_row, axes[1].offset, *x.stride(), tl.constexpr(tile.width), tl.constexpr(tile.groups)
        )
        shared = {"warps": tile.warps, "tokens": tokens, "groups": groups}
        self._peaks = tile.peaks
        self._find_peaks = Launch(find_peaks, tile.peaks, gpu, **shared)
        self._cast = Launch(
            cast_groups,
            triton.cdiv(tokens * per_row, tile.groups),
            gpu,
            **shared,
            scale_row_stride=scale_strides[0],
            scale_group_stride=scale_strides[1],
            amax_lower=amax_bounds[0],
            amax_upper=amax_bounds[1],
            LARGEST_CODE=FORMATS[dtype].largest,
            ONE_SCALE=tile.has_one_scale,
            PEAKS=tile.peaks,
        )

    def __call__(self, x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
        """Fill contiguous `codes` and `scales`."""
        peaks = None
        if self._peaks:
            peaks = scales.new_empty(self._peaks, dtype=torch.int32)
            self._find_peaks(x, peaks)
        self._cast(x, codes, scales, peaks)
