"""The codes and scales that a write leaves in its target, or why it is refused. Nothing here changes a tensor.

A target may *share* a cell with elements outside it. Such a cell's scale can be set while it is still zero (unset),
and never changed. E8M0 has no zero, so there a cell is unset if it has byte 0 and all its codes, in the target and
outside it, are zero. This module computes on float32 scales, which hold every E8M0 one.
"""

import json
from typing import cast

import torch
from torch import Tensor

from ..core import formats, numerics
from ..core.grid import Axis, Grid, common_axis
from ..core.library import define
from ..core.specs import MxRule, ScaleRule
from .float8_tensor import Float8Tensor, has_values

CodesAndScales = tuple[Tensor, Tensor]

# A value up to this factor above the largest code rounds to it in every format, so clamping it loses nothing.
_ROUNDING_HEADROOM = 1 + 2**-5
_COARSEST_ROUNDING = 2**-3  # Half a step between e5m2's codes.
_SHARED = "the target shares a scale with elements outside it, and "
_WAY_OUT = "give the whole destination smaller blocks, with refine() or Float8Tensor.empty"
_ROOM = f"To make room, {_WAY_OUT}. To load a checkpoint piece by piece, call to_empty() first."
_MX_WAY_OUT = "They are powers of two, which refine() does not change. Copy source.dequantize() to quantize it again."


def fit(target: Float8Tensor, source: Tensor) -> CodesAndScales:
    """`source`, dense or float8 and of the target's shape, is put on the target's grid. The result may alias it."""
    elements, scale, grid = source, None, target._grid
    if isinstance(source, Float8Tensor):
        elements, scale, grid = source.qdata, source.scale, source._grid
    dtype, rule = target.qdata.dtype, target.mx_rule
    if has_values(target.scale):
        return _fit(_held_scales(target), target._grid, dtype, elements, scale, grid, rule)
    return _fit_op(target.scale, json.dumps(target._grid), dtype, elements, scale, json.dumps(grid), rule)


def _held_scales(target: Float8Tensor) -> Tensor:
    """An unset scale reads as zero. A view that cannot see the codes outside it counts E8M0's byte 0 as set."""
    held = target.scale.float()
    if target._whole is None or not (is_byte_0 := held < formats.SMALLEST_SCALE).any():
        return held
    codes, scale, grid = target._whole
    is_used = numerics.cell_amax(codes.view(torch.uint8) & 0x7F, grid.axes) != 0
    places = torch.arange(scale.untyped_storage().nbytes(), device=scale.device)
    theirs, ours = (
        places.as_strided(part.shape, part.stride(), part.storage_offset()) for part in (scale, target.scale)
    )
    is_place_used = torch.zeros_like(places, dtype=torch.bool).index_put_((theirs,), is_used)
    return held.masked_fill_(is_byte_0 & ~is_place_used[ours], 0)


def _fit_plain(
    held: Tensor,
    grid: str,
    dtype: torch.dtype,
    source: Tensor,
    source_scale: Tensor | None,
    source_grid: str,
    mx_rule: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Compilers cannot see into an op, so a compiled write rounds as an eager one does, and is checked when it runs."""
    grids = [Grid.from_plain(*json.loads(text)) for text in (grid, source_grid)]
    parts = _fit(held.float(), grids[0], dtype, source, source_scale, grids[1], cast(MxRule | None, mx_rule))
    codes, scale = (part.to(held.device, memory_format=torch.contiguous_format, copy=True) for part in parts)
    return codes, scale.to(held.dtype)


def _fit_fake(held: Tensor, grid: str, dtype: torch.dtype, source: Tensor, *_: object) -> CodesAndScales:
    return held.new_empty(source.shape, dtype=dtype), held.new_empty(held.shape)


_fit_op = define(
    "fit(Tensor held, str grid, ScalarType dtype, Tensor source, Tensor? source_scale, str source_grid, "
    "str? mx_rule=None) -> (Tensor, Tensor)",
    _fit_plain,
    _fit_fake,
)


def _fit(
    held: Tensor,
    grid: Grid,
    dtype: torch.dtype,
    source: Tensor,
    source_scale: Tensor | None,
    source_grid: Grid,
    mx_rule: MxRule | None,
) -> CodesAndScales:
    """`held`, `grid`, `dtype` and `mx_rule` are the target's."""
    if source_scale is None:
        return _fit_values(held, grid, dtype, ScaleRule(mx_rule=mx_rule), source)
    codes, source_scale = _in_format(source, source_scale.float(), dtype)
    scale = _regridded_exactly(source_scale, codes.shape, source_grid, grid)
    if mx_rule is not None:
        is_power = _same(scale.to(formats.E8M0).float(), scale) | (scale == 0)
        _require(is_power, "the target's MX scales cannot hold the source's", _MX_WAY_OUT)
    if not grid.shares:
        return codes, scale
    scale = scale.to(held.device)
    shared, used = _shared_cells(held, grid), _used_cells(held, grid, codes.shape)
    may_set = (held == 0) & scale.isfinite()  # NaN would reach the zeros outside.
    _require(~(shared & used) | may_set | _same(scale, held), _SHARED + "the source's scale is different")
    return codes, torch.where(used, scale, held)


def _fit_values(held: Tensor, grid: Grid, dtype: torch.dtype, rule: ScaleRule, values: Tensor) -> CodesAndScales:
    amax = numerics.cell_amax(values, grid.axes)
    scale = numerics.scale_for(amax, dtype, rule).float().masked_fill_(amax == 0, 0)  # Zeros leave it to a later write.
    if grid.shares:
        shared = _shared_cells(held, grid)
        is_kept = shared & (held != 0)
        is_in_range = torch.where(is_kept, _can_hold(held, amax, dtype, rule), amax.isfinite())
        is_in_range |= ~shared | ~_used_cells(held, grid, values.shape)
        _require(is_in_range, _SHARED + "the source's values are too large or too small for that scale")
        scale = torch.where(is_kept, held, scale)
    return numerics.encode(values, scale.to(rule.scale_dtype), grid.axes, dtype, rule), scale


def _can_hold(scale: Tensor, amax: Tensor, dtype: torch.dtype, rule: ScaleRule) -> Tensor:
    """Tell whether each cell's largest value would be neither clamped nor lost among the smallest codes."""
    each = [Axis(1)] * amax.dim()
    rounded = numerics.dequantize(numerics.encode(amax, scale.to(rule.scale_dtype), each, dtype, rule), scale, each)
    reach = scale.abs() * (formats.FORMATS[dtype].largest * _ROUNDING_HEADROOM)
    return (amax <= reach) & ((rounded - amax).abs() <= amax * _COARSEST_ROUNDING)


def _in_format(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> CodesAndScales:
    if codes.dtype == dtype:
        return codes, scale
    if formats.FORMATS[codes.dtype].twin == dtype and formats.fits_twin(codes):
        return formats.to_twin(codes, scale)
    raise ValueError(
        f"{dtype} cannot hold these {codes.dtype} codes exactly, and refine() does not change formats. Give the "
        "target the source's format, or copy source.dequantize() to quantize it again."
    )


def _regridded_exactly(scale: Tensor, shape: torch.Size, old: Grid, new: Grid) -> Tensor:
    regridded = numerics.regrid(scale, shape, old.axes, new.axes)
    common = [common_axis(pair) for pair in zip(old.axes, new.axes, strict=True)]
    if common != [axis.geometry for axis in new.axes]:
        before = numerics.regrid(scale, shape, old.axes, common)
        after = numerics.regrid(regridded, shape, new.axes, common)
        _require(
            _same(before, after),
            f"the source, in blocks of {old.block_size(shape)} at offset {old.block_offset}, has several scales in "
            f"one of the target's blocks of {new.block_size(shape)} at offset {new.block_offset}",
        )
    return regridded


def _shared_cells(scale: Tensor, grid: Grid) -> Tensor:
    shared = torch.full_like(scale, grid.shares_all, dtype=torch.bool)
    for dim, axis in enumerate(grid.axes):
        if axis.shares_first:
            shared.select(dim, 0).fill_(True)
        if axis.shares_last:
            shared.select(dim, -1).fill_(True)
    return shared


def _used_cells(scale: Tensor, grid: Grid, shape: torch.Size) -> Tensor:
    """A step longer than a block passes over cells, which belong to the parent alone."""
    used = torch.ones_like(scale, dtype=torch.bool)
    for dim, (axis, size) in enumerate(zip(grid.axes, shape, strict=True)):
        if axis.step != 1:
            reached = axis.cell(numerics.first_elements(axis, size, used.device))
            used.movedim(dim, -1).logical_and_(reached == torch.arange(len(reached), device=used.device))
    return used


def _same(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _require(holds: Tensor, cause: str, way_out: str = _ROOM) -> None:
    if holds.is_meta:  # torch itself refuses to copy out of a meta tensor.
        return
    if not has_values(holds):
        raise ValueError(
            f"This write must compare scales, which a CUDA graph cannot do. Write outside the graph, or {_WAY_OUT}."
        )
    if not holds.all():
        raise ValueError(f"Cannot write exactly: {cause}. Nothing was changed. {way_out}")
