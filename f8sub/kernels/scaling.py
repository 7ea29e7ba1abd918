"""The arithmetic of `numerics` and `stochastic`, element by element. It names no layout, so Gluon calls it too."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..core import numerics
from ..core.formats import FORMATS, SMALLEST_SCALE
from ..core.specs import ScaleRule

_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
_INFINITY_BITS = tl.constexpr(0x7F800000)
_MIX_FIRST, _MIX_SECOND = map(tl.constexpr, numerics.MULTIPLIERS)
_NOISE_BITS = tl.constexpr(numerics.NOISE_BITS)


class Rule(NamedTuple):
    """See `specs.ScaleRule`."""

    amax_lower: float
    amax_upper: float
    rounds_up: tl.constexpr
    mx_rule: tl.constexpr
    largest_code: tl.constexpr
    largest_bits: tl.constexpr
    last_finite: tl.constexpr


def kernel_rule(rule: ScaleRule, dtype: torch.dtype, dense: torch.dtype = torch.float32) -> Rule:
    largest = FORMATS[dtype].largest
    bits = torch.tensor(largest, dtype=torch.float32, device="cpu").view(torch.int32).item()
    last_finite = numerics.last_finite(dense) if rule.mx_rule == "ceil" else 0.0
    return Rule(*rule[:2], *map(tl.constexpr, (rule.rounds_up, rule.mx_rule or "", largest, bits, last_finite)))


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """As integers, magnitudes keep their order and NaN tops them all; a floating-point maximum would drop it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def widened(scale: tl.tensor) -> tl.tensor:
    """A float32 scale as it is, or what an E8M0 byte means. Shifted, byte 0 would be zero and 255 infinity."""
    if scale.dtype != tl.float32:
        byte = scale.to(tl.int32)
        scale = (byte << 23 | tl.where((byte == 0) | (byte == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def as_stored(scale: tl.tensor, rule: Rule) -> tl.tensor:
    return scale if rule.mx_rule == "" else (scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)


@triton.jit
def scale_for(amax_bits: tl.tensor, rule: Rule) -> tl.tensor:
    amax = tl.minimum(tl.maximum(amax_bits.to(tl.float32, bitcast=True), rule.amax_lower), rule.amax_upper)
    if rule.mx_rule == "floor":
        scale = widened(tl.maximum((amax.to(tl.int32, bitcast=True) >> 23) - (rule.largest_bits >> 23) + 127, 0))
    elif rule.mx_rule == "ceil":
        scale = widened(tl.maximum(((amax.to(tl.int32, bitcast=True) - rule.largest_bits + 0x7FFFFF) >> 23) + 127, 0))
    else:
        scale = tl.maximum(amax * (1.0 / rule.largest_code), _SMALLEST_SCALE)
        if rule.rounds_up:
            scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & _INFINITY_BITS).to(tl.float32, bitcast=True)
    return tl.where(amax_bits < _INFINITY_BITS, scale, float("nan"))


@triton.jit
def in_code_units(values: tl.tensor, scale: tl.tensor, rule: Rule, IS_GIVEN: tl.constexpr) -> tl.tensor:
    """Codes, before they are rounded. A given scale cannot turn NaN for a bad number, so the code does."""
    reciprocal = tl.div_rn(1.0, scale)
    if rule.mx_rule != "":
        reciprocal = tl.where(
            scale < _SMALLEST_SCALE, 1 / _SMALLEST_SCALE if rule.mx_rule == "floor" else 1.0, reciprocal
        )
    if rule.mx_rule == "ceil":
        largest = tl.minimum(rule.last_finite * reciprocal, rule.largest_code)
        scaled = tl.minimum(tl.maximum(values * reciprocal, -largest), largest)
    else:
        scaled = tl.clamp(values * reciprocal, -rule.largest_code, rule.largest_code)
    if IS_GIVEN:
        scaled = tl.where(magnitude_bits(values) < _INFINITY_BITS, scaled, float("nan"))
    return tl.where(scale > 0, scaled, float("nan") if IS_GIVEN else 0.0)


@triton.jit
def _mixed(word: tl.tensor) -> tl.tensor:
    word = (word ^ word >> 16) * _MIX_FIRST
    word = (word ^ word >> 13) * _MIX_SECOND
    return word ^ word >> 16


@triton.jit
def noise(seed: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    key = _mixed(_mixed(seed.to(tl.uint32) + _MIX_FIRST) ^ (seed >> 32).to(tl.uint32))
    word = _mixed(_mixed(_mixed(row.to(tl.uint32)) ^ key) ^ _mixed(column.to(tl.uint32) + _mixed(key + 1)))
    return ((word >> 32 - _NOISE_BITS << 23 - _NOISE_BITS) | 0x3F800000).to(tl.float32, bitcast=True) - 1.0


@triton.jit
def rounded_stochastically(scaled: tl.tensor, uniform: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    bits = scaled.to(tl.int32, bitcast=True)
    step_bits = tl.maximum(bits & _INFINITY_BITS, 128 - DTYPE.exponent_bias << 23) - (DTYPE.fp_mantissa_width << 23)
    steps = tl.floor(tl.abs(scaled) * ((254 << 23) - step_bits).to(tl.float32, bitcast=True) + uniform)
    return steps * (step_bits | bits >> 31 << 31).to(tl.float32, bitcast=True)
