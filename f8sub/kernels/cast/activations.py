"""Casting a [tokens, K] matrix to float8, bit for bit as `numerics.quantize` does.

A *group* is the columns of a row that share a scale: all of them, or 2ⁿ. It stays in registers between finding its
amax and being encoded. The matrix is read as a sequence of *runs*, row after row, a few to a program. A run is one
group, except under RMSNorm, which needs the whole row.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...core.formats import MX_BLOCK
from ...core.hardware import Gpu
from ...core.specs import Prologue, ScaleRule
from ..launch import Launch, await_inputs, triton_dtype
from ..operands import Matrix, PrologueInputs, ScaleRows
from ..prologues import gated, normalized
from ..scaling import Rule, as_stored, in_code_units, kernel_rule, magnitude_bits, scale_for, widened
from ..tiles import CastTile

_MX_BLOCK = tl.constexpr(MX_BLOCK)
_DECODED_AT_ONCE = tl.constexpr(64)  # Blocks.


class _Runs(NamedTuple):
    columns: int
    per_row: int
    offset: int  # The first run of a row starts this far before column 0.
    row_stride: int
    column_stride: int
    eps: float
    per_program: tl.constexpr
    groups: tl.constexpr  # In a run.
    group_width: tl.constexpr
    prologue: tl.constexpr
    is_gate: tl.constexpr


def _runs_of(x: Matrix, columns: int, offset: int, tile: CastTile, prologue: Prologue | None) -> _Runs:
    per_row = triton.cdiv(offset + columns, tile.groups * tile.group_width)
    kind, eps, is_gate = (prologue.kind, prologue.eps, prologue.is_gate) if prologue else ("", 0.0, False)
    constants = map(tl.constexpr, (tile.runs, tile.groups, tile.group_width, kind, is_gate))
    return _Runs(columns, per_row, offset, *x.strides, eps, *constants)


@triton.jit
def _load_tile(x: tl.tensor, prologue: PrologueInputs, tokens: tl.tensor, runs: _Runs, tile: tl.tensor) -> tl.tuple:
    """A program's [run, group, column] in float32, after the prologue; with their rows, groups, columns and mask."""
    run = tile * runs.per_program + tl.arange(0, runs.per_program)[:, None, None]
    row = (run // runs.per_row).to(tl.int64)
    group = run % runs.per_row * runs.groups + tl.arange(0, runs.groups)[None, :, None]
    column = group * runs.group_width - runs.offset + tl.arange(0, runs.group_width)[None, None, :]
    has_column = (column >= 0) & (column < runs.columns)
    inside = (row < tokens) & has_column
    row_start = x + row * runs.row_stride
    values = tl.load(row_start + column.to(tl.int64) * runs.column_stride, inside, other=0.0).to(tl.float32)
    if runs.is_gate:
        up = tl.load(row_start + (column + runs.columns).to(tl.int64) * runs.column_stride, inside, other=0.0)
        values = gated(values, up, runs.prologue, x.dtype.element_ty)
    elif runs.prologue != "":  # A run is a whole row.
        weight = tl.load(prologue.norm_weight + column, has_column, other=0.0)
        mean_square = tl.sum(tl.sum(values * values, 2, keep_dims=True), 1, keep_dims=True) / runs.columns
        values = normalized(values, weight, mean_square + runs.eps, runs.prologue, x.dtype.element_ty)
        values = tl.where(inside, values, 0.0)
    return values, row, group, column, inside


@triton.jit
def _amax_of_tiles(
    x: tl.tensor, prologue: PrologueInputs, tokens: tl.tensor, runs: _Runs, first: tl.tensor, step: tl.tensor
) -> tl.tensor:
    amax_bits = tl.zeros((runs.per_program, runs.groups, runs.group_width), tl.int32)
    for tile in range(first, tl.cdiv(tokens * runs.per_row, runs.per_program), step):
        amax_bits = tl.maximum(amax_bits, magnitude_bits(_load_tile(x, prologue, tokens, runs, tile)[0]))
    return tl.max(amax_bits)


@triton.jit(do_not_specialize=["tokens"])
def find_amax(
    x: tl.tensor,
    prologue: PrologueInputs,
    partial_amax: tl.tensor,
    tokens: tl.tensor,
    runs: _Runs,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Each program's share of a large tensor's amax. `cast` combines them, so no atomics are needed."""
    await_inputs(DEPENDENT_LAUNCH)
    amax_bits = _amax_of_tiles(x, prologue, tokens, runs, tl.program_id(0), tl.num_programs(0))
    tl.store(partial_amax + tl.program_id(0), amax_bits)


@triton.jit(do_not_specialize=["tokens", "scale_row_stride", "scale_group_stride"])
def cast(
    x: tl.tensor,
    prologue: PrologueInputs,
    static_scales: tl.tensor | None,
    codes: tl.tensor,
    scales: tl.tensor | None,
    partial_amax: tl.tensor | None,
    tokens: tl.tensor,
    runs: _Runs,
    scale_row_stride: tl.tensor,
    scale_group_stride: tl.tensor,
    static_row_stride: tl.tensor,
    rule: Rule,
    CODE: tl.constexpr,
    ONE_SCALE: tl.constexpr,
    PARTIALS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """With ONE_SCALE, the amax comes from `partial_amax`; or, if there are none, every program scans the small tensor.

    Without `scales`, it stores each code times its scale. For MX, bfloat16 holds that exactly.
    """
    await_inputs(DEPENDENT_LAUNCH, FOLLOWS_OURS=PARTIALS > 0)
    values, row, group, column, inside = _load_tile(x, prologue, tokens, runs, tl.program_id(0))
    has_group = (row < tokens) & (group * runs.group_width - runs.offset < runs.columns)
    if static_scales is not None:
        own_scales = static_scales + row * static_row_stride + group
        scale = tl.load(static_scales) if ONE_SCALE else tl.load(own_scales, has_group, other=1.0)
    elif not ONE_SCALE:
        scale = scale_for(tl.max(magnitude_bits(values), 2, keep_dims=True), rule)
    elif PARTIALS:
        scale = scale_for(tl.max(tl.load(partial_amax + tl.arange(0, PARTIALS))), rule)
    else:
        scale = scale_for(_amax_of_tiles(x, prologue, tokens, runs, 0, 1), rule)

    encoded = in_code_units(values, scale, rule, static_scales is not None).to(CODE)
    if scales is None:
        tl.store(codes + row * runs.columns + column, encoded.to(tl.float32) * scale, inside)
    else:
        tl.store(codes + row * runs.columns + column, encoded, inside)
        if ONE_SCALE:
            tl.store(scales, as_stored(scale, rule), tl.program_id(0) == 0)
        else:
            place = row * scale_row_stride + group.to(tl.int64) * scale_group_stride
            tl.store(scales + place, as_stored(scale, rule), has_group)


class Cast:
    """Casts matrices laid out like `x`, which is twice as wide as the codes under a gated activation."""

    def __init__(
        self,
        x: Matrix,
        codes: Matrix,
        tile: CastTile,
        rule: ScaleRule,
        prologue: Prologue | None,
        gpu: Gpu | None,
        static_row_stride: int,
    ) -> None:
        offset = 0 if codes.axes is None else codes.axes[1].offset
        runs = _runs_of(x, codes.columns, offset, tile, prologue)
        shared: dict[str, Any] = {"warps": tile.warps, "tokens": x.rows, "runs": runs}
        self._partials = tile.partial_amax
        self._find_amax = Launch(find_amax, tile.partial_amax, gpu, **shared)
        self._cast = Launch(
            cast,
            triton.cdiv(x.rows * runs.per_row, tile.runs),
            gpu,
            **shared,
            scale_row_stride=codes.scale_strides[0],
            scale_group_stride=codes.scale_strides[1],
            static_row_stride=static_row_stride,
            rule=kernel_rule(rule, codes.dtype, x.dtype),
            CODE=triton_dtype(codes.dtype),
            ONE_SCALE=tile.has_one_scale,
            PARTIALS=tile.partial_amax,
        )

    def fill(
        self,
        x: torch.Tensor,
        prologue: PrologueInputs,
        static_scale: torch.Tensor | None,
        codes: torch.Tensor,
        scales: torch.Tensor | None,
    ) -> None:
        partial_amax = None
        if prologue.norm_weight is not None and not prologue.norm_weight.is_contiguous():
            prologue = PrologueInputs(prologue.norm_weight.contiguous())
        static_scale = static_scale if static_scale is None else static_scale.contiguous()
        if self._partials:
            partial_amax = codes.new_empty(self._partials, dtype=torch.int32)
            self._find_amax.run(x, prologue, partial_amax)
        self._cast.run(x, prologue, static_scale, codes, scales, partial_amax)


@triton.jit(do_not_specialize=["tokens"])
def apply_prologue(
    x: tl.tensor,
    prologue: PrologueInputs,
    residual: tl.tensor | None,
    out: tl.tensor,
    tokens: tl.tensor,
    runs: _Runs,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A prologue that has no cast to be part of."""
    await_inputs(DEPENDENT_LAUNCH)
    values, row, _, column, inside = _load_tile(x, prologue, tokens, runs, tl.program_id(0))
    if residual is not None:
        values += tl.load(residual + row * runs.columns + column, inside).to(tl.float32)
    tl.store(out + row * runs.columns + column, values, inside)


def plan_prologue(x: Matrix, columns: int, tile: CastTile, prologue: Prologue, gpu: Gpu | None) -> Launch:
    """A launch that takes (x, the prologue's inputs, residual, out). All but x are contiguous."""
    runs = _runs_of(x, columns, 0, tile, prologue)
    programs = triton.cdiv(x.rows * runs.per_row, tile.runs)
    return Launch(apply_prologue, programs, gpu, warps=tile.warps, keeps_roundings=True, tokens=x.rows, runs=runs)


@triton.jit(do_not_specialize=["tokens"])
def decode_mx(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    grid: ScaleRows,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """What `cast` stores without `scales`, for an x that arrives as codes."""
    await_inputs(DEPENDENT_LAUNCH)
    index = tl.program_id(0) * _DECODED_AT_ONCE + tl.arange(0, _DECODED_AT_ONCE)[:, None]
    row, block = (index // tl.cdiv(columns, _MX_BLOCK)).to(tl.int64), index % tl.cdiv(columns, _MX_BLOCK)
    column = block * _MX_BLOCK + tl.arange(0, _MX_BLOCK)[None, :]
    inside = (row < tokens) & (column < columns)
    scale = widened(tl.load(scales + row * grid.stride + block * grid.k_stride, row < tokens))
    values = tl.load(codes + row * row_stride + column, inside).to(tl.float32) * scale
    tl.store(out + row * columns + column, values, inside)


def plan_decode_mx(x: Matrix, gpu: Gpu | None) -> Launch:
    """A launch that takes (codes with contiguous rows, scales, contiguous out)."""
    programs = triton.cdiv(x.rows * triton.cdiv(x.columns, MX_BLOCK), _DECODED_AT_ONCE.value)
    sizes: dict[str, Any] = {"tokens": x.rows, "columns": x.columns, "row_stride": x.strides[0]}
    return Launch(decode_mx, programs, gpu, warps=4, grid=x.scale_rows, **sizes)
