"""Quantizing a tile of a product while it is still in registers, for Triton and Gluon kernels alike."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...core.specs import ScaleRule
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


class Encoding(NamedTuple):
    rule: Rule
    group: tl.constexpr  # Features that share a scale; 0 if the scale is given.
    is_ragged: tl.constexpr


def encoding_of(out: Matrix, rule: ScaleRule) -> Encoding | tuple[()]:
    if out.axes is None:
        return ()
    group = out.axes[1].block
    return Encoding(kernel_rule(rule, out.dtype), tl.constexpr(group), tl.constexpr(out.columns % (group or 1) != 0))


@triton.jit
def float8_output(scales: tl.tensor | None, given: tl.tensor | None, seed: tl.tensor | None) -> tl.tuple:
    """What `encoded` takes, or nothing for a dense output. None cannot be passed to another warp group."""
    if scales is None:
        return ()
    else:
        return scales, () if given is None else (given,), () if seed is None else (seed,)


@triton.jit
def encoded(
    values: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    first_feature: tl.tensor,
    column: tl.tensor,
    features: tl.tensor,
    output: tl.tuple,
    encoding: Encoding,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The codes of `values` [token, column], which has whole groups. Stores their scales."""
    scales, given, seed = output
    HEIGHT: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    if len(seed):  # Here a row's and a column's share of the work is done once.
        uniform = noise(tl.load(seed[0]), token, first_feature + column)
    if len(given):
        scale = tl.load(given[0])
        tl.store(scales + 0 * token, scale, (token == 0) & (first_feature == 0))
        scaled = in_code_units(values, scale, encoding.rule, True)
    else:
        GROUP: tl.constexpr = encoding.group
        token, column = [_in_groups(index, values, GROUP) for index in (token, column)]
        values = _in_groups(values, values, GROUP)
        if encoding.is_ragged:
            values = tl.where(first_feature + column < features, values, 0.0)
        scale = scale_for(tl.max(magnitude_bits(values), 2, keep_dims=True), encoding.rule)
        place = token.to(tl.int64) * tl.cdiv(features, GROUP) + first_feature // GROUP + column // GROUP
        leads_group = (column % GROUP == 0) & (token < tokens) & (first_feature + column < features)
        tl.store(scales + place, as_stored(scale, encoding.rule), leads_group)
        scaled = in_code_units(values, scale, encoding.rule, False)
    if len(seed):
        scaled = rounded_stochastically(scaled, uniform if len(given) else _in_groups(uniform, uniform, GROUP), DTYPE)
    return scaled.to(DTYPE).reshape(HEIGHT, WIDTH)


@triton.jit
def _in_groups(tile: tl.tensor, values: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    return tl.broadcast(tile, values)[0].reshape(values.shape[0], values.shape[1] // GROUP, GROUP)
