"""Casting a [tokens, K] matrix to float8, bit for bit as `numerics.quantize` does.

A *group* is the columns of a row that share a scale: all of them, or 128. It stays in registers between finding its
amax and being encoded. The matrix is read as a sequence of *runs*, row after row, a few to a program. A run is one
group, except under RMSNorm, which needs the whole row.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..formats import FORMATS, SMALLEST_SCALE
from ..hardware import Gpu
from ..specs import Prologue, ScaleRule
from .launch import Launch, await_inputs
from .operands import Matrix
from .tiles import CastTile

_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
_INFINITY_BITS = tl.constexpr(0x7F800000)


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


@triton.jit
def _load_tile(
    x: tl.tensor, norm_weight: tl.tensor | None, tokens: tl.tensor, runs: _Runs, tile: tl.tensor
) -> tl.tuple:
    """A program's [run, group, column] in float32, after the prologue; with their rows, groups, columns and mask."""
    run = tile * runs.per_program + tl.arange(0, runs.per_program)[:, None, None]
    row = (run // runs.per_row).to(tl.int64)
    group = run % runs.per_row * runs.groups + tl.arange(0, runs.groups)[None, :, None]
    column = group * runs.group_width - runs.offset + tl.arange(0, runs.group_width)[None, None, :]
    has_column = (column >= 0) & (column < runs.columns)
    inside = (row < tokens) & has_column
    row_start = x + row * runs.row_stride
    values = tl.load(row_start + column.to(tl.int64) * runs.column_stride, inside, other=0.0).to(tl.float32)
    if runs.prologue == "silu_mul":
        up = tl.load(row_start + (column + runs.columns).to(tl.int64) * runs.column_stride, inside, other=0.0)
        values = _rounded(_rounded(values / (1.0 + tl.exp(-values)), x) * up.to(tl.float32), x)
    elif runs.prologue == "rms_norm":  # A run is a whole row.
        weight = tl.load(norm_weight + column, has_column, other=0.0).to(tl.float32)
        mean_square = tl.sum(tl.sum(values * values, 2, keep_dims=True), 1, keep_dims=True) / runs.columns
        values = tl.where(inside, _rounded(_rounded(values * tl.rsqrt(mean_square + runs.eps), x) * weight, x), 0.0)
    return values, row, group, column, inside


@triton.jit
def _rounded(values: tl.tensor, x: tl.tensor) -> tl.tensor:
    return values.to(x.dtype.element_ty).to(tl.float32)


@triton.jit
def _magnitude_bits(values: tl.tensor) -> tl.tensor:
    """As integers, magnitudes keep their order and NaN tops them all; a floating-point maximum would drop it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _peak_of_tiles(
    x: tl.tensor, norm_weight: tl.tensor | None, tokens: tl.tensor, runs: _Runs, first: tl.tensor, step: tl.tensor
) -> tl.tensor:
    peak = tl.zeros((runs.per_program, runs.groups, runs.group_width), tl.int32)
    for tile in range(first, tl.cdiv(tokens * runs.per_row, runs.per_program), step):
        peak = tl.maximum(peak, _magnitude_bits(_load_tile(x, norm_weight, tokens, runs, tile)[0]))
    return tl.max(peak)


@triton.jit(do_not_specialize=["tokens"])
def find_peaks(
    x: tl.tensor,
    norm_weight: tl.tensor | None,
    peaks: tl.tensor,
    tokens: tl.tensor,
    runs: _Runs,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Each program's share of a large tensor's amax. `cast` combines them, so no atomics are needed."""
    await_inputs(DEPENDENT_LAUNCH)
    peak = _peak_of_tiles(x, norm_weight, tokens, runs, tl.program_id(0), tl.num_programs(0))
    tl.store(peaks + tl.program_id(0), peak)


class _Rule(NamedTuple):
    """See `specs.ScaleRule`."""

    amax_lower: float
    amax_upper: float
    rounds_up: tl.constexpr
    largest_code: tl.constexpr


@triton.jit
def _scale_for(peak: tl.tensor, rule: _Rule) -> tl.tensor:
    amax = tl.minimum(tl.maximum(peak.to(tl.float32, bitcast=True), rule.amax_lower), rule.amax_upper)
    scale = tl.maximum(amax * (1.0 / rule.largest_code), _SMALLEST_SCALE)
    if rule.rounds_up:
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & _INFINITY_BITS).to(tl.float32, bitcast=True)
    return tl.where(peak < _INFINITY_BITS, scale, float("nan"))


@triton.jit(do_not_specialize=["tokens", "scale_row_stride", "scale_group_stride"])
def cast(
    x: tl.tensor,
    norm_weight: tl.tensor | None,
    static_scales: tl.tensor | None,
    codes: tl.tensor,
    scales: tl.tensor,
    peaks: tl.tensor | None,
    tokens: tl.tensor,
    runs: _Runs,
    scale_row_stride: tl.tensor,
    scale_group_stride: tl.tensor,
    rule: _Rule,
    ONE_SCALE: tl.constexpr,
    PEAKS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """With ONE_SCALE, the amax comes from `peaks`; or, if there are none, every program scans the small tensor."""
    await_inputs(DEPENDENT_LAUNCH, FOLLOWS_OURS=PEAKS > 0)
    values, row, group, column, inside = _load_tile(x, norm_weight, tokens, runs, tl.program_id(0))
    has_group = (row < tokens) & (group * runs.group_width - runs.offset < runs.columns)
    if static_scales is not None:
        scale = tl.load(static_scales) if ONE_SCALE else tl.load(static_scales + group, has_group, other=1.0)
    elif not ONE_SCALE:
        scale = _scale_for(tl.max(_magnitude_bits(values), 2, keep_dims=True), rule)
    elif PEAKS:
        scale = _scale_for(tl.max(tl.load(peaks + tl.arange(0, PEAKS))), rule)
    else:
        scale = _scale_for(_peak_of_tiles(x, norm_weight, tokens, runs, 0, 1), rule)

    scaled = tl.clamp(values * tl.div_rn(1.0, scale), -rule.largest_code, rule.largest_code)
    if static_scales is None:
        scaled = tl.where(scale > 0, scaled, 0.0)
    else:
        scaled = tl.where(_magnitude_bits(values) < _INFINITY_BITS, scaled, float("nan"))
        scaled = tl.where(scale > 0, scaled, float("nan"))
    tl.store(codes + row * runs.columns + column, scaled.to(codes.dtype.element_ty), inside)
    if ONE_SCALE:
        tl.store(scales, scale, tl.program_id(0) == 0)
    else:
        tl.store(scales + row * scale_row_stride + group.to(tl.int64) * scale_group_stride, scale, has_group)


class Cast:
    """Casts matrices laid out like `x`, which is twice as wide as the codes under a silu_mul prologue."""

    def __init__(
        self,
        x: Matrix,
        codes: Matrix,
        tile: CastTile,
        rule: ScaleRule,
        prologue: Prologue | None,
        gpu: Gpu | None,
    ) -> None:
        offset = 0 if codes.axes is None else codes.axes[1].offset
        per_row = triton.cdiv(offset + codes.columns, tile.groups * tile.group_width)
        kind, eps = (prologue.kind, prologue.eps) if prologue else ("", 0.0)
        constants = map(tl.constexpr, (tile.runs, tile.groups, tile.group_width, kind))
        runs = _Runs(codes.columns, per_row, offset, *x.strides, eps, *constants)
        shared: dict[str, Any] = {"warps": tile.warps, "tokens": x.rows, "runs": runs}
        self._peaks = tile.peaks
        self._find_peaks = Launch(find_peaks, tile.peaks, gpu, **shared)
        self._cast = Launch(
            cast,
            triton.cdiv(x.rows * per_row, tile.runs),
            gpu,
            **shared,
            scale_row_stride=codes.scale_strides[0],
            scale_group_stride=codes.scale_strides[1],
            rule=_Rule(*rule[:2], tl.constexpr(rule.rounds_up), tl.constexpr(FORMATS[codes.dtype].largest)),
            ONE_SCALE=tile.has_one_scale,
            PEAKS=tile.peaks,
        )

    def fill(
        self,
        x: torch.Tensor,
        norm_weight: torch.Tensor | None,
        static_scale: torch.Tensor | None,
        codes: torch.Tensor,
        scales: torch.Tensor,
    ) -> None:
        peaks = None
        norm_weight = norm_weight if norm_weight is None else norm_weight.contiguous()
        static_scale = static_scale if static_scale is None else static_scale.contiguous()
        if self._peaks:
            peaks = scales.new_empty(self._peaks, dtype=torch.int32)
            self._find_peaks.run(x, norm_weight, peaks)
        self._cast.run(x, norm_weight, static_scale, codes, scales, peaks)
