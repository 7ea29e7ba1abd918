"""Reading a stored module's numbers, checked; and quantizing a stored dense weight a few rows at a time."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from .. import numerics
from ..formats import FORMATS
from ..grid import Axis, Grid
from ..quantizer import Float8Quantizer, cell_range, fit_range
from ..scheme import Float8Spec, Part, axes_of, stored_shape
from .layout import StoredModule, StoredPart
from .tensor_files import Stored

_ELEMENTS_AT_ONCE = 1 << 22
_NOT_FINITE = "holds NaN or infinity; repair it, or leave the layer out with ignore"


def read_parts(module: StoredModule) -> dict[str, Part]:
    parts = {name: _read_part(name, stored) for name, stored in module.parts.items()}
    if module.weight is not None and "weight" in parts and parts["weight"].scale is None:
        spec = replace(parts["weight"].spec, dynamic=False)  # A weight does not change.
        extremes = cell_range(module.weight.read(), spec, "weight")
        if not all(extreme.isfinite().all() for extreme in extremes):
            module.weight.fail(_NOT_FINITE)
        shape = stored_shape(spec, "weight", module.weight.shape)
        parts["weight"] = Part(spec, *(t if t is None else t.reshape(shape) for t in fit_range(*extremes, spec)))
    return parts


def read_codes(weight: Stored, part: Part) -> torch.Tensor:
    """A dense weight is encoded under the part's scales, which an uncompressed checkpoint stores beside it."""
    if weight.dtype in FORMATS:
        return weight.read()
    quantizer = Float8Quantizer("weight", part, weight.shape, torch.device("cpu"))
    return quantizer.encode(weight.read(), quantizer.scale, quantizer.zero_point)


def _read_part(name: str, stored: StoredPart) -> Part:
    spec = stored.spec
    if stored.scale is None:
        return Part(spec)
    scale = _read_scale(stored.scale, may_be_zero=name == "weight").reshape(stored.shape)
    if stored.global_scale is not None:
        scale = scale / _read_scale(stored.global_scale, may_be_zero=False).reshape(())
        if not scale.isfinite().all():
            stored.global_scale.fail("is so small that the scales overflow")
    zero_point = None if stored.zero_point is None else stored.zero_point.read().float().reshape(stored.shape)
    if stored.zero_point is not None and zero_point is not None and not zero_point.isfinite().all():
        stored.zero_point.fail("holds NaN or infinity")
    zero_point = zero_point if zero_point is not None and zero_point.any() else None
    g_idx = None if stored.g_idx is None else _read_order(stored.g_idx, spec.group_size or 1, stored.shape[-1])
    return Part(replace(spec, symmetric=zero_point is None, actorder=g_idx is not None), scale, zero_point, g_idx)


def _read_scale(stored: Stored, may_be_zero: bool) -> torch.Tensor:
    raw = stored.read()
    scale = (raw.view(torch.float8_e8m0fnu) if raw.dtype == torch.uint8 else raw).float()
    is_valid = scale.isfinite() & (scale >= 0 if may_be_zero else scale > 0)
    if not is_valid.all():
        bad = scale[~is_valid][0].item()
        fault = "non-finite" if not math.isfinite(bad) else "negative" if bad else "zero"
        stored.fail(f"holds a {fault} scale, {bad}; the checkpoint is damaged or was never calibrated")
    return scale


def _read_order(stored: Stored, group_size: int, groups: int) -> torch.Tensor | None:
    """None where the columns are in their plain order, for which older releases wrote -1."""
    g_idx = stored.read().flatten()
    if (g_idx == -1).all() or (g_idx == torch.arange(len(g_idx), device="cpu") // group_size).all():
        return None
    if g_idx.min() < 0 or g_idx.max() >= groups:
        stored.fail(f"must name groups from 0 to {groups - 1}; it reaches from {g_idx.min()} to {g_idx.max()}")
    return g_idx.int()


def row_pieces(stored: Stored) -> Iterator[tuple[int, torch.Tensor]]:
    """Each piece, with its first row."""
    if not stored.shape:
        yield 0, stored.read()
        return
    step = max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(stored.shape[1:])))
    for start in range(0, stored.shape[0], step):
        yield start, stored.read_span(0, start, min(step, stored.shape[0] - start))


class QuantizedWeight:
    """The codes and scales that `quantize_` would give a stored weight. It is read twice, and never held whole."""

    def __init__(self, weight: Stored, spec: Float8Spec) -> None:
        self.weight, self.spec, self._axes = weight, spec, axes_of(spec, "weight")

    def _pieces(self) -> Iterator[tuple[torch.Tensor, tuple[Axis, Axis], slice]]:
        rows, columns = self._axes
        for start, values in row_pieces(self.weight):
            axis, cells = rows.cut(self.weight.shape[0], start, len(values), 1)
            yield values, (axis, columns), cells

    @functools.cached_property
    def scale(self) -> torch.Tensor:
        amax = torch.zeros(Grid(self._axes).scale_shape(self.weight.shape), dtype=torch.float32, device="cpu")
        for values, axes, cells in self._pieces():
            amax[cells] = torch.maximum(amax[cells], numerics.cell_amax(values, axes))
        if not amax.isfinite().all():
            self.weight.fail(_NOT_FINITE)
        return numerics.scale_for(amax, self.spec.dtype).reshape(stored_shape(self.spec, "weight", self.weight.shape))

    def codes(self) -> Iterator[torch.Tensor]:
        scale = self.scale.reshape(Grid(self._axes).scale_shape(self.weight.shape))
        for values, axes, cells in self._pieces():
            yield numerics.encode(values, scale[cells], axes, self.spec.dtype)

    def take_scale(self) -> torch.Tensor:
        """`scale`, which is then forgotten: a large model's add up."""
        scale = self.scale
        del self.scale
        return scale
