"""What turns a product kernel into a grouped one, without the host ever seeing the offsets.

x's rows are sorted by expert. `route` cuts each expert's rows into tiles, and writes a table of *routes* with one entry
for each. The product then runs over the table's entries as it would over tiles of tokens.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...core.hardware import Gpu
from ...core.specs import ScaleRule
from ..launch import Launch, await_inputs
from ..scaling import Rule, kernel_rule, magnitude_bits, scale_for

_FIELDS = tl.constexpr(4)
_CHUNK = tl.constexpr(1024)


class Route(NamedTuple):
    expert: tl.tensor
    first: tl.tensor  # The tile's first row, which alignment may put before the expert's.
    start: tl.tensor  # The expert's rows.
    end: tl.tensor


@triton.jit
def route_count(routes: tl.tensor) -> tl.tensor:
    return tl.load(routes)


@triton.jit
def read_route(routes: tl.tensor, index: tl.tensor) -> Route:
    entry = routes + (index + 1) * _FIELDS
    return Route(tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3))


@triton.jit
def _rows_of(offsets: tl.tensor, expert: tl.tensor, experts: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """The rows that follow the last expert's count as one more expert."""
    start = tl.load(offsets + expert - 1, (expert > 0) & (expert <= experts), other=tl.where(expert > 0, tokens, 0))
    return start, tl.load(offsets + expert, expert < experts, other=tokens)


@triton.jit(do_not_specialize=["tokens", "experts"])
def route(
    offsets: tl.tensor,
    routes: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    features: tl.tensor,
    experts: tl.tensor,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program writes one route, or the zeros of one tile that no expert owns.

    Offsets that fall, or pass the end, cannot raise here. They make the whole output NaN.
    """
    await_inputs(DEPENDENT_LAUNCH)
    index, expert = tl.program_id(0), tl.arange(0, EXPERTS)
    start, end = _rows_of(offsets, expert, experts, tokens)
    is_valid = tl.min((start <= end).to(tl.int32)) == 1
    start = tl.where(is_valid, start, 0).to(tl.int32)
    end = tl.where(is_valid, end, tl.where(expert == experts, tokens, 0)).to(tl.int32)
    aligned = tl.where(expert < experts, start // ALIGNMENT * ALIGNMENT, start)
    tiles = tl.where(start < end, tl.cdiv(end - aligned, TILE), 0)
    place = index - (tl.cumsum(tiles, 0) - tiles)
    is_mine = (place >= 0) & (place < tiles)
    count, first = tl.sum(tl.where(expert < experts, tiles, 0)), aligned + place * TILE
    tl.store(routes, count, index == 0)
    if index < count:
        fields = expert, first, start, end
        for field in tl.static_range(_FIELDS):
            tl.store(routes + (index + 1) * _FIELDS + field + 0 * expert, fields[field], is_mine)
    elif index < tl.sum(tiles):
        row = tl.sum(tl.where(is_mine, first, 0)).to(tl.int64)
        size = tl.minimum(tokens - row, TILE) * features
        for chunk in range(0, size, _CHUNK):
            element = chunk + tl.arange(0, _CHUNK)
            tl.store(out + row * features + element, tl.where(is_valid, 0.0, float("nan")), element < size)


def most_routes(tokens: int, experts: int, tile: int, alignment: int) -> int:
    used = min(tokens, experts + 1)
    return used + (tokens + used * (alignment - 1)) // tile


def plan_routes(
    tokens: int, features: int, experts: int, tile: int, alignment: int, gpu: Gpu | None
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """From offsets and the output, the table."""
    programs = most_routes(tokens, experts, tile, alignment)
    sizes: dict[str, Any] = {"tokens": tokens, "features": features, "experts": experts}
    at_once = max(256, triton.next_power_of_2(experts + 1))
    launch = Launch(route, programs, gpu, warps=4, EXPERTS=at_once, TILE=tile, ALIGNMENT=alignment, **sizes)

    def run(offsets: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        routes = offsets.new_empty((programs + 1) * _FIELDS.value, dtype=torch.int32)
        launch.run(offsets.contiguous(), routes, out)
        return routes

    return run


@triton.jit(do_not_specialize=["tokens", "experts"])
def spread_expert_scales(
    offsets: tl.tensor,
    given: tl.tensor,
    row_scales: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    cells: tl.tensor,
    rule: Rule,
    IS_STATIC: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program gives one expert's rows its activation scale. `given` is [expert, cell], or else each row's amax."""
    await_inputs(DEPENDENT_LAUNCH)
    expert = tl.program_id(0)
    start, end = _rows_of(offsets, expert, experts, tokens)
    start, end = tl.maximum(start, 0).to(tl.int64), tl.minimum(end, tokens).to(tl.int64)
    if not IS_STATIC:
        amax_bits = tl.zeros((_CHUNK,), tl.int32)
        for chunk in range(start, end, _CHUNK):
            row = chunk + tl.arange(0, _CHUNK)
            amax_bits = tl.maximum(amax_bits, magnitude_bits(tl.load(given + row, row < end, other=0.0)))
        scale = scale_for(tl.max(amax_bits), rule)
    for chunk in range(start * cells, end * cells, _CHUNK):
        place = chunk + tl.arange(0, _CHUNK)
        if IS_STATIC:
            tl.store(
                row_scales + place,
                tl.load(given + tl.minimum(expert, experts - 1) * cells + place % cells),
                place < end * cells,
            )
        else:
            tl.store(row_scales + place, scale, place < end)


def plan_expert_scales(
    tokens: int, experts: int, static_cells: int, rule: ScaleRule, dtype: torch.dtype, gpu: Gpu | None
) -> Callable[[torch.Tensor, torch.Tensor | None, torch.Tensor], torch.Tensor]:
    """From x, any static scales and the offsets: a scale for each row, which is that of its expert."""
    cells = static_cells or 1
    settings: dict[str, Any] = {"tokens": tokens, "experts": experts, "cells": cells, "rule": kernel_rule(rule, dtype)}
    launch = Launch(spread_expert_scales, experts + 1, gpu, warps=4, IS_STATIC=static_cells > 0, **settings)

    def run(x: torch.Tensor, static: torch.Tensor | None, offsets: torch.Tensor) -> torch.Tensor:
        given = torch.linalg.vector_norm(x, torch.inf, -1, dtype=torch.float32) if static is None else static
        row_scales = given.new_empty(tokens, cells)
        launch.run(offsets.contiguous(), given.contiguous(), row_scales)
        return row_scales

    return run
