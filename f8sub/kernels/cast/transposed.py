"""Casting a matrix and its transpose to float8 in one pass, bit for bit as `training.reference` does.

A product contracts the contiguous axis of both operands, and training contracts each matrix along both of its axes.
`cast_both` loads a tile once and stores it twice, each copy scaled along its own rows and padded with zeros.

An MX block lies inside a tile. Other scales need an amax first: `amax_of_tiles` reduces each tile to partial results,
for rows and columns at once, and `reduce_amax` combines them. Nothing is atomic, so the column sums have the same bits
in every run.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from ..._torch import allocator
from ...core.formats import MX_BLOCK
from ...core.grid import WHOLE
from ...core.hardware import Gpu
from ...core.specs import ScaleRule
from ..launch import Launch, await_inputs, triton_dtype
from ..operands import Matrix
from ..scaling import (
    Rule,
    as_stored,
    in_code_units,
    kernel_rule,
    magnitude_bits,
    noise,
    rounded_stochastically,
    scale_for,
)

_MX_BLOCK = tl.constexpr(MX_BLOCK)
_REDUCED_AT_ONCE = tl.constexpr(2048)  # A program of `reduce_amax` loads this many partial results at a time.
_REDUCED_WIDTH = tl.constexpr(32)


class Tile(NamedTuple):
    height: int
    width: int
    warps: int
    steps: int = 1  # A program of `amax_of_tiles` takes this many tiles, one below the other.


def amax_tile(has_one_scale: bool) -> Tile:
    """Both rules were fitted on an H100. The amax of rows and columns is found sooner by fewer warps."""
    return Tile(32, 256, 8, 4) if has_one_scale else Tile(32, 256, 4, 2)


def cast_tile(is_mx: bool, is_stochastic: bool) -> Tile:
    """An MX block's amax should not cross warps, and noise takes a register for each element."""
    return Tile(32, 32 if is_stochastic else 64, 1) if is_mx else Tile(64, 64, 4)


class _Source(NamedTuple):
    columns: int
    row_stride: int
    column_stride: int
    height: tl.constexpr
    width: tl.constexpr


def _source(x: Matrix, tile: Tile) -> _Source:
    return _Source(x.columns, *x.strides, tl.constexpr(tile.height), tl.constexpr(tile.width))


@triton.jit
def _load(x: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, source: _Source) -> tl.tensor:
    place = row.to(tl.int64)[:, None] * source.row_stride + column.to(tl.int64)[None, :] * source.column_stride
    return tl.load(x + place, (row < rows)[:, None] & (column < source.columns)[None, :], other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def amax_of_tiles(
    x: tl.tensor,
    partial_amax: tl.tensor,
    sums: tl.tensor | None,
    rows: tl.tensor,
    source: _Source,
    STEPS: tl.constexpr,
    ONE_SCALE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """`partial_amax` gets one value for each program, or [across, rows] values followed by [down, columns].

    `sums` gets [down, columns] values.
    """
    await_inputs(DEPENDENT_LAUNCH)
    across = tl.cdiv(source.columns, source.width)
    down, right = tl.program_id(0) // across, tl.program_id(0) % across
    column = right * source.width + tl.arange(0, source.width)
    amax = tl.zeros((source.height, source.width), tl.int32)
    total = tl.zeros((source.height, source.width), tl.float32)
    for step in tl.static_range(STEPS):
        row = (down * STEPS + step) * source.height + tl.arange(0, source.height)
        values = _load(x, row, column, rows, source)
        amax = tl.maximum(amax, magnitude_bits(values))
        total += values
        if not ONE_SCALE:
            tl.store(partial_amax + right * rows + row, tl.max(magnitude_bits(values), 1), row < rows)
    if ONE_SCALE:
        tl.store(partial_amax + tl.program_id(0), tl.max(amax))
    else:
        tl.store(
            partial_amax + across * rows + down * source.columns + column, tl.max(amax, 0), column < source.columns
        )
    if sums is not None:
        tl.store(sums + down * source.columns + column, tl.sum(total, 0), column < source.columns)


@triton.jit
def _fold(partials: tl.tensor, out: tl.tensor, parts: tl.tensor, length: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Reduce this program's share of [parts, length] to [length]. Floats are summed, and amax bits give a maximum."""
    DEPTH: tl.constexpr = _REDUCED_AT_ONCE // WIDTH
    ADDS: tl.constexpr = partials.dtype.element_ty == tl.float32
    if tl.program_id(0) * WIDTH < length:
        index = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
        folded = tl.zeros((DEPTH, WIDTH), partials.dtype.element_ty)
        for first in range(0, parts, DEPTH):
            part = first + tl.arange(0, DEPTH)[:, None]
            loaded = tl.load(partials + part * length + index[None, :], (part < parts) & (index < length)[None, :], 0)
            folded = folded + loaded if ADDS else tl.maximum(folded, loaded)
        result = tl.sum(folded, 0) if ADDS else tl.max(folded, 0).to(tl.float32, bitcast=True)
        tl.store(out + index, result, index < length)


@triton.jit(do_not_specialize=["rows", "columns", "down", "across"])
def reduce_amax(
    partial_amax: tl.tensor,
    partial_sums: tl.tensor | None,
    amax: tl.tensor,
    sums: tl.tensor | None,
    rows: tl.tensor,
    columns: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    ONE_SCALE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT_LAUNCH)
    if ONE_SCALE:
        _fold(partial_amax, amax, down * across, 1, 1)
    else:
        _fold(partial_amax, amax, across, rows, _REDUCED_WIDTH)
        _fold(partial_amax + across * rows, amax + rows, down, columns, _REDUCED_WIDTH)
    if sums is not None:
        _fold(partial_sums, sums, down, columns, _REDUCED_WIDTH)


def plan_amax(
    x: Matrix, device: torch.device, has_one_scale: bool, has_sums: bool, gpu: Gpu | None
) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]:
    """The result takes (x, amax, sums). It writes the one amax, or those of the rows and then those of the columns."""
    tile = amax_tile(has_one_scale)
    down, across = triton.cdiv(x.rows, tile.height * tile.steps), triton.cdiv(x.columns, tile.width)
    count = down * across if has_one_scale else across * x.rows + down * x.columns
    new_partial_amax = allocator((count,), torch.int32, device)
    new_partial_sums = allocator((down * x.columns,), torch.float32, device)
    shared: dict[str, Any] = {"rows": x.rows, "ONE_SCALE": has_one_scale}
    first = Launch(
        amax_of_tiles, down * across, gpu, warps=tile.warps, source=_source(x, tile), STEPS=tile.steps, **shared
    )
    longest = max(x.rows, x.columns) if not has_one_scale else x.columns if has_sums else 1
    programs = triton.cdiv(longest, _REDUCED_WIDTH.value)
    second = Launch(reduce_amax, programs, gpu, warps=4, columns=x.columns, down=down, across=across, **shared)

    def fill(x: torch.Tensor, amax: torch.Tensor, sums: torch.Tensor) -> None:
        partial_amax, partial_sums = new_partial_amax(), new_partial_sums() if has_sums else None
        first.run(x, partial_amax, partial_sums)
        second.run(partial_amax, partial_sums, amax, sums if has_sums else None)

    return fill


@triton.jit
def _codes(values: tl.tensor, scale: tl.tensor, uniform: tl.tensor | None, rule: Rule, CODE: tl.constexpr) -> tl.tensor:
    scaled = in_code_units(values, scale, rule, False)
    if uniform is not None:
        scaled = rounded_stochastically(scaled, uniform.reshape(scaled.shape), CODE)
    return scaled.to(CODE)


@triton.jit
def _by_lines(
    values: tl.tensor,
    uniform: tl.tensor | None,
    amax: tl.tensor,
    scales: tl.tensor,
    line: tl.tensor,
    lines: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    rule: Rule,
    CODE: tl.constexpr,
    ONE_SCALE: tl.constexpr,
) -> tl.tensor:
    """Return the codes of `values` [line, first + i], scaled along each line, and store their scales."""
    if ONE_SCALE:
        scale = scale_for(magnitude_bits(tl.load(amax)), rule)
        tl.store(scales, scale, tl.program_id(0) == 0)
        return _codes(values, scale, uniform, rule, CODE)
    elif rule.mx_rule == "":
        scale = scale_for(magnitude_bits(tl.load(amax + line, line < lines, other=0.0)), rule)
        tl.store(scales + line, scale, (line < lines) & (first == 0))
        return _codes(values, scale[:, None], uniform, rule, CODE)
    else:
        BLOCKS: tl.constexpr = values.shape[1] // _MX_BLOCK
        blocks = values.reshape(values.shape[0], BLOCKS, _MX_BLOCK)
        scale = scale_for(tl.max(magnitude_bits(blocks), 2), rule)
        block, per_line = first // _MX_BLOCK + tl.arange(0, BLOCKS)[None, :], tl.cdiv(length, _MX_BLOCK)
        inside = (line < lines)[:, None] & (block < per_line)
        tl.store(scales + line.to(tl.int64)[:, None] * per_line + block, as_stored(scale, rule), inside)
        return _codes(blocks, scale[:, :, None], uniform, rule, CODE).reshape(values.shape)


@triton.jit
def _store(
    out: tl.tensor, codes: tl.tensor, line: tl.tensor, lines: tl.tensor, index: tl.tensor, length: tl.tensor
) -> None:
    inside = (line < lines)[:, None] & (index < length)[None, :]
    tl.store(out + line.to(tl.int64)[:, None] * length + index[None, :], codes, inside)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["amax", "seed"])
def cast_both(
    x: tl.tensor,
    amax: tl.tensor,
    seed: tl.tensor | None,
    codes: tl.tensor | None,
    scales: tl.tensor | None,
    transposed_codes: tl.tensor | None,
    transposed_scales: tl.tensor | None,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    padded_columns: tl.tensor,
    source: _Source,
    rule: Rule,
    CODE: tl.constexpr,
    ONE_SCALE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """It starts with the last tile, which `amax_of_tiles` has left in the cache."""
    if DEPENDENT_LAUNCH:
        gdc_wait()  # It releases no kernel early, since a product would read these codes, as its weight, at once.
    tile, across = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(source.columns, source.width)
    top, left = tile // across * source.height, tile % across * source.width
    row, column = top + tl.arange(0, source.height), left + tl.arange(0, source.width)
    values = _load(x, row, column, rows, source)
    uniform = None if seed is None else noise(tl.load(seed), row[:, None], column[None, :])
    # Under one scale the codes could be made once and stored twice, but ptxas 12.8 then stores undefined bytes.
    if codes is not None:
        encoded = _by_lines(values, uniform, amax, scales, row, rows, left, padded_columns, rule, CODE, ONE_SCALE)
        _store(codes, encoded, row, rows, column, padded_columns)
    if transposed_codes is not None:
        values, uniform = values.T, None if seed is None else uniform.T  # type: ignore[union-attr]
        amax, columns = amax if ONE_SCALE else amax + rows, source.columns
        encoded = _by_lines(
            values, uniform, amax, transposed_scales, column, columns, top, padded_rows, rule, CODE, ONE_SCALE
        )
        _store(transposed_codes, encoded, column, columns, row, padded_rows)


def plan_cast_both(
    x: Matrix,
    padded: tuple[int, int],
    row_block: int,
    dtype: torch.dtype,
    rule: ScaleRule,
    gpu: Gpu | None,
    is_stochastic: bool = False,
) -> Launch:
    """The launch takes (x, amax, seed, codes, scales, transposed codes, transposed scales). Either pair may be None."""
    tile = cast_tile(rule.mx_rule is not None, is_stochastic)
    return Launch(
        cast_both,
        triton.cdiv(x.rows, tile.height) * triton.cdiv(x.columns, tile.width),
        gpu,
        warps=tile.warps,
        rows=x.rows,
        padded_rows=padded[0],
        padded_columns=padded[1],
        source=_source(x, tile),
        rule=kernel_rule(rule, dtype, x.dtype),
        CODE=triton_dtype(dtype),
        ONE_SCALE=row_block == WHOLE,
    )
