"""Reading a stored module's numbers, checked; and quantizing a stored dense weight a few rows at a time."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ..core import numerics
from ..core.formats import E8M0, FORMATS
from ..core.grid import Axis, Grid
from ..core.scheme import Float8Spec, QuantParams, axes_of, rule_of, stored_shape
from ..core.specs import MxRule, ScaleRule
from ..nn.quantizer import Float8Quantizer, cell_range, fit_range
from .layout import StoredModule, StoredPart
from .matrices import StoredMatrix
from .tensor_files import Stored

_ELEMENTS_AT_ONCE = 1 << 22


def check_finite(weight: StoredMatrix, values: torch.Tensor) -> torch.Tensor:
    """`values` are the weight's, or its extremes."""
    if not values.isfinite().all():
        weight.fail("holds NaN or infinity; repair it, or leave the layer out with ignore")
    return values


def read_parts(module: StoredModule) -> dict[str, QuantParams]:
    parts = {name: _read_part(name, stored) for name, stored in module.parts.items()}
    if module.weight is not None and "weight" in parts and parts["weight"].scale is None:
        spec = replace(parts["weight"].spec, dynamic=False)  # A weight does not change.
        below, above = (check_finite(module.weight, t) for t in cell_range(module.weight.read(), spec, "weight"))
        shape = stored_shape(spec, "weight", module.weight.shape)
        scale, zero_point = (t if t is None else t.reshape(shape) for t in fit_range(below, above, spec))
        parts["weight"] = QuantParams(spec, scale, zero_point)
    return parts


def read_codes(weight: Stored, part: QuantParams) -> torch.Tensor:
    """A dense weight is encoded under the part's scales, which an uncompressed checkpoint stores beside it."""
    if weight.dtype in FORMATS:
        return weight.read()
    if part.spec.mx_rule is not None and part.scale is not None:
        spec, values = part.spec, check_finite(weight, weight.read())
        return numerics.encode(values, part.scale, axes_of(spec, "weight"), spec.dtype, rule_of(spec))
    quantizer = Float8Quantizer("weight", part, weight.shape, torch.device("cpu"))
    return quantizer.encode(weight.read(), quantizer.scale, quantizer.zero_point)


def _read_part(name: str, stored: StoredPart) -> QuantParams:
    spec = stored.spec
    if stored.scale is None:
        return QuantParams(spec)
    scale = _read_scale(stored.scale, may_be_zero=name == "weight")
    scale = _unswizzled(scale, *stored.shape) if stored.is_swizzled else scale.reshape(stored.shape)
    if stored.global_scale is not None:
        scale = scale / _read_scale(stored.global_scale, may_be_zero=False).reshape(())
        if not scale.isfinite().all():
            stored.global_scale.fail("is so small that the scales overflow")
    if spec.mx_rule is not None:
        scale, given = scale.to(E8M0), scale
        if not torch.equal(scale.float(), given):
            stored.scale.fail("holds a scale that is no power of two, which an MX scale must be")
    zero_point = None if stored.zero_point is None else _read_zero_point(stored.zero_point, stored.shape)
    g_idx = None if stored.g_idx is None else _read_order(stored.g_idx, spec.group_size or 1, stored.shape[-1])
    spec = replace(spec, symmetric=zero_point is None, actorder=g_idx is not None)
    return QuantParams(spec, scale, zero_point, g_idx)


def _read_zero_point(stored: Stored, shape: tuple[int, ...]) -> torch.Tensor | None:
    zero_point = stored.read().float().reshape(shape)
    if not zero_point.isfinite().all():
        stored.fail("holds NaN or infinity")
    return zero_point if zero_point.any() else None


def _read_scale(stored: Stored, may_be_zero: bool) -> torch.Tensor:
    raw = stored.read()
    scale = (raw.view(E8M0) if raw.dtype == torch.uint8 else raw).float()
    is_valid = scale.isfinite() & (scale >= 0 if may_be_zero else scale > 0)
    if not is_valid.all():
        bad = scale[~is_valid][0].item()
        fault = "non-finite" if not math.isfinite(bad) else "negative" if bad else "zero"
        stored.fail(f"holds a {fault} scale, {bad}; the checkpoint is damaged or was never calibrated")
    return scale


def _unswizzled(scale: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """cuBLAS keeps scales in tiles of 128 × 4, within which rows that are 32 apart are neighbours."""
    tiles = scale.view(-1, math.ceil(columns / 4), 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)[:rows, :columns].contiguous()


def _read_order(stored: Stored, group_size: int, groups: int) -> torch.Tensor | None:
    """The plain order of columns gives None. Older releases of compressed-tensors wrote it as -1."""
    g_idx = stored.read().flatten()
    if (g_idx == -1).all() or (g_idx == torch.arange(len(g_idx), device="cpu") // group_size).all():
        return None
    if g_idx.min() < 0 or g_idx.max() >= groups:
        stored.fail(f"must name groups from 0 to {groups - 1}; it reaches from {g_idx.min()} to {g_idx.max()}")
    return g_idx.int()


def row_pieces(stored: StoredMatrix) -> Iterator[tuple[int, torch.Tensor]]:
    """Each piece comes with the index of its first row."""
    if not stored.shape:
        yield 0, stored.read()
        return
    step = max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(stored.shape[1:])))
    for start in range(0, stored.shape[0], step):
        yield start, stored.read_span(0, start, min(step, stored.shape[0] - start))


class QuantizedWeight:
    """The codes and scales that `quantize_` would give a stored weight. It is read twice, and never held whole.

    Args:
        weight: Dense.
        spec: As it is to be stored.
        mx_rule: For its scales, even where `spec` cannot say so and they are stored as floats.
        sharing: All the weights that share one scale, if others do.
    """

    def __init__(
        self, weight: StoredMatrix, spec: Float8Spec, mx_rule: MxRule | None, sharing: Sequence[StoredMatrix] = ()
    ) -> None:
        self.weight, self.spec, self._axes = weight, spec, axes_of(spec, "weight")
        self._rule, self._sharing = ScaleRule(mx_rule=mx_rule), sharing or [weight]

    def _pieces(self, weight: StoredMatrix) -> Iterator[tuple[torch.Tensor, tuple[Axis, Axis], slice]]:
        rows, columns = self._axes
        for start, values in row_pieces(weight):
            axis, cells = rows.cut(weight.shape[0], start, len(values), 1)
            yield values, (axis, columns), cells

    @functools.cached_property
    def _scale(self) -> torch.Tensor:
        amax = torch.zeros(Grid(self._axes).scale_shape(self.weight.shape), dtype=torch.float32, device="cpu")
        for weight in self._sharing:
            for values, axes, cells in self._pieces(weight):
                amax[cells] = torch.maximum(amax[cells], numerics.cell_amax(values, axes))
            check_finite(weight, amax)
        return numerics.scale_for(amax, self.spec.dtype, self._rule)

    def codes(self) -> Iterator[torch.Tensor]:
        for values, axes, cells in self._pieces(self.weight):
            yield numerics.encode(values, self._scale[cells], axes, self.spec.dtype, self._rule)

    def take_scale(self) -> torch.Tensor:
        """The scales are handed over and forgotten, since a large model's add up."""
        scale = self._scale
        del self._scale
        return scale if self.spec.mx_rule else scale.float()
