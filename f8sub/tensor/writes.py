"""Writes: exact or refused, and never changing a value outside their target.

A target may *share* a cell with elements outside it. Such a cell's scale can be set while it is still zero
(unset), and never changed.
"""

from typing import Any

import torch

from .. import formats, numerics
from ..grid import common_axis
from .dispatch import implements, unsupported
from .float8_tensor import Float8Tensor, has_values

aten = torch.ops.aten

# A value up to this factor above the largest code rounds to it in every format, so clamping it loses nothing.
_ROUNDING_HEADROOM = 1 + 2**-5


@implements(aten.copy_.default)
def _copy_(op: Any, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(target, Float8Tensor):
        return op(target, source.dequantize(), non_blocking)
    if isinstance(source, Float8Tensor):
        _write_codes(target, source.expand(target.shape), non_blocking)  # type: ignore[arg-type]
    else:
        _write_dense(target, torch.as_tensor(source).to(target.device).expand(target.shape))
    return target


@implements(aten.add_.Tensor, aten.sub_.Tensor, aten.add_.Scalar, aten.sub_.Scalar)
def _add_(op: Any, target: torch.Tensor, delta: Any, *args: Any, **alpha: Any) -> torch.Tensor:
    if not isinstance(target, Float8Tensor) or isinstance(delta, Float8Tensor):
        raise unsupported("Adding a Float8Tensor")
    _write_dense(target, op(target.dequantize(torch.float32), delta, *args, **alpha))
    return target


@implements(aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def _fill_(op: Any, target: Float8Tensor, value: Any = 0) -> Float8Tensor:
    if isinstance(value, Float8Tensor):
        return _copy_(aten.copy_.default, target, value)  # type: ignore[return-value]
    _write_dense(target, target.scale.new_empty(()).fill_(value).expand(target.shape))
    return target


def _write_codes(target: Float8Tensor, source: Float8Tensor, non_blocking: bool) -> None:
    if target.numel() == 0:
        return
    codes, source_scale = _in_format(source, target.qdata.dtype)
    shape, source_axes, target_axes = codes.shape, source._grid.axes, target._grid.axes
    scale = numerics.regrid(source_scale, shape, source_axes, target_axes)

    both = [common_axis(pair) for pair in zip(source_axes, target_axes, strict=True)]
    if both != [axis.geometry for axis in target_axes]:
        held, wanted = (
            numerics.regrid(scale, shape, target_axes, both),
            numerics.regrid(source_scale, shape, source_axes, both),
        )
        _require(
            _same(held, wanted),
            target,
            f"a source in blocks of {source.block_size} has several scales in one of its blocks",
        )
    if target._grid.shares:
        scale = scale.to(target.device)
        _require(~_fixed_cells(target) | _same(scale, target.scale), target, _SHARED + "the source's is different")
    if codes.device == target.device and torch._C._is_alias_of(codes, target.qdata):
        codes, scale = codes.clone(), scale.clone()
    _commit(target, codes, scale, non_blocking)


_SHARED = "it shares a scale with elements outside it, and "


def _write_dense(target: Float8Tensor, values: torch.Tensor) -> None:
    if values.is_complex():
        raise unsupported("Writing complex values")
    axes, dtype = target._grid.axes, target.qdata.dtype
    values = values if values.dtype in formats.DENSE_DTYPES else values.float()
    amax = numerics.cell_amax(values, axes)
    scale = numerics.scale_for(amax, dtype)
    if target._grid.shares:
        fixed = _fixed_cells(target)
        reach = target.scale.abs() * (formats.FORMATS[dtype].largest * _ROUNDING_HEADROOM)
        _require(~fixed | (amax <= reach), target, _SHARED + "the source's values lie beyond that scale's range")
        # Zeros fit any scale, so they leave the choice to a later write.
        scale = torch.where(fixed | (_shared_cells(target) & (amax == 0)), target.scale, scale)
    _commit(target, numerics.encode(values, scale, axes, dtype), scale)


def _commit(target: Float8Tensor, codes: torch.Tensor, scale: torch.Tensor, non_blocking: bool = False) -> None:
    if any(axis.step > axis.block > 0 for axis in target._grid.axes):
        scale = torch.where(_used_cells(target), scale.to(target.device), target.scale)
    target.qdata.copy_(codes, non_blocking)  # First: if torch refuses the target, nothing has changed.
    target.scale.copy_(scale, non_blocking)


def _in_format(source: Float8Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    if source.qdata.dtype == dtype:
        return source.qdata, source.scale
    if formats.FORMATS[source.qdata.dtype].twin == dtype and formats.fits_twin(source.qdata):
        return formats.to_twin(source.qdata, source.scale)
    raise ValueError(
        f"{dtype} cannot hold these {source.qdata.dtype} codes exactly, and refine() does not change formats. Give the "
        "target the source's format, or copy source.dequantize() to quantize it again."
    )


def _shared_cells(target: Float8Tensor) -> torch.Tensor:
    shared = torch.full_like(target.scale, target._grid.shares_all, dtype=torch.bool)
    for dim, axis in enumerate(target._grid.axes):
        if axis.shares_first:
            shared.movedim(dim, 0)[:1] = True
        if axis.shares_last:
            shared.movedim(dim, 0)[-1:] = True
    return shared


def _used_cells(target: Float8Tensor) -> torch.Tensor:
    """A step longer than a block passes over cells, which belong to the parent alone."""
    used = torch.ones_like(target.scale, dtype=torch.bool)
    for dim, (axis, size) in enumerate(zip(target._grid.axes, target.qdata.shape, strict=True)):
        reached = axis.cell(numerics.first_elements(axis, size, used.device))
        used.movedim(dim, -1).logical_and_(reached == torch.arange(len(reached), device=used.device))
    return used


def _fixed_cells(target: Float8Tensor) -> torch.Tensor:
    return _shared_cells(target) & _used_cells(target) & (target.scale != 0)


def _same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _require(holds: torch.Tensor, target: Float8Tensor, cause: str) -> None:
    if holds.is_meta and type(holds) is torch.Tensor:
        return
    way_out = "Use refine() to give the whole destination smaller blocks, or allocate it with Float8Tensor.empty"
    if not has_values(holds):
        raise ValueError(
            f"A write into {target!r} must compare scales, which a compiled or captured graph cannot do. Write "
            f"outside the graph. Or: {way_out}, so that the target shares none."
        )
    if not holds.all():
        raise ValueError(f"Cannot write exactly into {target!r}: {cause}. Nothing was changed. {way_out}.")
