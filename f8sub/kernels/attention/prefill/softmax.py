"""A row's running softmax, in steps. It names no layout, so both kernels call it.

A block's probabilities are codes under the block's own peak. The weighted values are summed in the *unit* of the last
block, so that the next block joins them with one multiply-add.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import operands

_PER_STEP = tl.constexpr(1 / operands.STEPS_PER_DOUBLING)
_PEAK_WEIGHT = tl.constexpr(operands.PEAK_WEIGHT)
_LOWEST_PEAK, _HIGHEST_PEAK = tl.constexpr(operands.LOWEST_PEAK), tl.constexpr(operands.HIGHEST_PEAK)
_LOWEST_UNIT = tl.constexpr(2 * operands.LOWEST_PEAK)
# A block that is further below the largest counts as this far below, which keeps the sums in float32's range.
_DEEPEST = tl.constexpr(32.0 * operands.STEPS_PER_DOUBLING)


class Rows(NamedTuple):
    peak: tl.tensor
    total: tl.tensor  # Of the probabilities, under `peak`.
    unit: tl.tensor
    largest_unit: tl.tensor


@triton.jit
def _power(steps: tl.tensor) -> tl.tensor:
    return tl.exp2(steps * _PER_STEP)


@triton.jit
def no_keys(zeros: tl.tensor) -> Rows:
    return Rows(zeros + _LOWEST_PEAK, zeros, zeros + _LOWEST_UNIT, zeros + _LOWEST_UNIT)


@triton.jit
def peak_of(scores: tl.tensor) -> tl.tensor:
    return tl.ceil(tl.maximum(tl.max(scores, 1), _LOWEST_PEAK))


@triton.jit
def with_unit(rows: Rows, peak: tl.tensor, value_scale: tl.tensor) -> tl.tuple:
    """Move to the unit of a block. Also returns the factor that takes the weighted values there."""
    largest = tl.maximum(rows.largest_unit, peak + value_scale)
    unit = tl.maximum(peak + value_scale, largest - _DEEPEST)
    return Rows(rows.peak, rows.total, unit, largest), _power(rows.unit - unit)


@triton.jit
def with_total(rows: Rows, peak: tl.tensor, total: tl.tensor) -> Rows:
    highest = tl.maximum(rows.peak, peak)
    total = rows.total * _power(rows.peak - highest) + total * _power(peak - highest)
    return Rows(highest, total, rows.unit, rows.largest_unit)


@triton.jit
def finished(
    sums: tl.tensor, rows: Rows, sink_score: tl.tensor, sink_value: tl.tensor, sees: tl.tensor, LARGEST: tl.constexpr
) -> tl.tensor:
    peak = tl.maximum(rows.peak, sink_score)
    sink_weight = _PEAK_WEIGHT * _power(sink_score - peak)
    total = rows.total * _power(rows.peak - peak) + sink_weight
    share = tl.where(peak < _HIGHEST_PEAK, 1.0 / total, float("nan"))
    # As one factor, these two could leave float32's range.
    sums = sums * (_power(rows.unit - rows.largest_unit) * share)[:, None] * _power(rows.largest_unit - peak)[:, None]
    out = sums + (sink_weight * share)[:, None] * sink_value[None, :]
    return tl.where(sees[:, None], tl.clamp(out, -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL), 0.0)
