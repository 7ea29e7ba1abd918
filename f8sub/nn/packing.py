"""Laying weights that share an input end to end in one allocation, so that one product can serve them."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..core import numerics
from ..core.grid import Axis, Grid
from ..tensor.float8_tensor import Float8Tensor, StaticScale

Biases = Sequence[torch.Tensor | None]


def as_one(parts: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """What `torch.cat(parts)` holds, as a view, if the parts lie end to end in one allocation."""
    first = parts[0]
    end, rows, row_shape = first.data_ptr(), 0, first.shape[1:]
    for part in parts:
        if part.data_ptr() != end or part.dtype != first.dtype or not part.is_contiguous():
            return None
        if part.shape[1:] != row_shape:
            return None
        end += part.nbytes
        rows += part.shape[0]
    storage = first.untyped_storage()
    if end > storage.data_ptr() + storage.nbytes():  # Separate allocations can be neighbours by chance.
        return None
    return first.as_strided((rows, *row_shape), (*row_shape, 1))


def why_apart(weights: Sequence[Float8Tensor], biases: Biases) -> str | None:
    """Why one product cannot serve these weights, or None."""
    facts: dict[str, list[object]] = {
        "device": [weight.device for weight in weights],
        "dtype": [weight.dtype for weight in weights],
        "input width": [weight.shape[1] for weight in weights],
        "config": [(w.qdata.dtype, w.activation, w.mm_config, w._grid.unshared().axes[1]) for w in weights],
        "bias": [bias is None or (bias.dtype, bias.device) for bias in biases],
        "static activation scale": [_static_values(weight) for weight in weights],
    }
    return next((f"the projections differ in {fact}" for fact, values in facts.items() if len(set(values)) > 1), None)


def _static_values(weight: Float8Tensor) -> Hashable:
    static = weight._static
    return static and (static.grid.unshared(), static.scale.is_meta or tuple(static.scale.tolist()))


def pack_(weights: Sequence[Float8Tensor], biases: Biases) -> None:
    """Move weights that one product can serve into one allocation, and their biases into another. No value changes."""
    if weights[0].is_meta:
        return
    with torch.inference_mode(weights[0].is_inference()), torch.no_grad():
        grid = Grid((_common_rows(weights), weights[0]._grid.axes[1])).unshared()
        codes = [weight.qdata for weight in weights]
        is_on_grid = all(weight._grid == grid for weight in weights)
        if not is_on_grid or as_one(codes) is None or as_one([weight.scale for weight in weights]) is None:
            scales = [numerics.regrid(w.scale, w.shape, w._grid.axes, grid.axes) for w in weights]
            raw = _end_to_end([part.view(torch.uint8) for part in codes])  # torch has few kernels for float8 itself.
            for weight, part, scale in zip(weights, raw, _end_to_end(scales), strict=True):
                weight.data = weight._like(part.view(weight.qdata.dtype), scale, grid)
        _share_static(weights)
        present = [bias for bias in biases if bias is not None]
        if present and as_one(present) is None:
            for bias, part in zip(present, _end_to_end(present), strict=True):
                bias.data = part


def make_room_for_(weight: Any, source: object) -> None:
    """Give a packed weight a static scale of its own, if `source` would bring another."""
    static = weight._static if type(weight) is Float8Tensor else None
    if static is not None and isinstance(source, Float8Tensor) and _static_values(weight) != _static_values(source):
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            _set_static(weight, static.scale.clone(), static.grid.unshared())


def _share_static(weights: Sequence[Float8Tensor]) -> None:
    """One cast needs one scale. It is marked as shared, so that no write to one weight changes it for the others."""
    statics = [static for weight in weights if (static := weight._static) is not None]
    if len({static.scale.data_ptr() for static in statics}) > 1:
        scale = statics[0].scale.clone()
        for weight in weights:
            _set_static(weight, scale.detach(), Grid(statics[0].grid.axes, shares_all=True))


def _set_static(weight: Float8Tensor, scale: torch.Tensor, grid: Grid) -> None:
    weight.data = weight._like(weight.qdata, weight.scale, weight._grid, static=StaticScale(scale, grid))


def _common_rows(weights: Sequence[Float8Tensor]) -> Axis:
    """A row axis on which no two weights share a scale, so that each can still be written."""
    axes = [weight._grid.axes[0] for weight in weights]
    if any(axis.is_whole or axis.step != 1 for axis in axes):
        return Axis(1)
    edges = itertools.accumulate(weight.shape[0] for weight in weights[:-1])
    return Axis(math.gcd(*edges, *(axis.block for axis in axes), *(axis.offset for axis in axes)))


def _end_to_end(parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [copy.detach() for copy in torch.cat(list(parts)).contiguous().split([len(part) for part in parts])]
