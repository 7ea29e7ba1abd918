"""Finishing a tile of a GEMM while it is still in registers, for Triton and Gluon kernels alike."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...core.specs import ScaleRule
from ..operands import Epilogue, Matrix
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
def load_residual(
    epilogue: Epilogue, token: tl.tensor, tokens: tl.tensor, feature: tl.tensor, features: tl.tensor
) -> tl.tensor:
    if epilogue.residual is None:
        return 0.0
    else:
        inside = (token < tokens) & (feature < features)
        return tl.load(epilogue.residual + token.to(tl.int64) * features + feature, inside)


@triton.jit
def finished(
    values: tl.tensor,
    residual: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    first_feature: tl.tensor,
    column: tl.tensor,
    features: tl.tensor,
    epilogue: Epilogue,
    encoding: Encoding,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The epilogue from after the bias, which each kernel loads early in its own way, up to the store."""
    if epilogue.factor is not None:
        values = values.to(DTYPE).to(tl.float32) * tl.load(epilogue.factor)
    if epilogue.residual is not None:
        values = values.to(DTYPE).to(tl.float32) + residual.to(tl.float32)
    if epilogue.out_scale is not None:
        values = _encoded(values, token, tokens, first_feature, column, features, epilogue, encoding, DTYPE)
    return values.to(DTYPE)


@triton.jit
def _encoded(
    values: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    first_feature: tl.tensor,
    column: tl.tensor,
    features: tl.tensor,
    epilogue: Epilogue,
    encoding: Encoding,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The codes of `values` [token, column], which has whole groups. Stores their scales."""
    IS_GIVEN: tl.constexpr = epilogue.given_scale is not None
    HEIGHT: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    if epilogue.seed is not None:  # Here a row's and a column's share of the work is done once.
        uniform = noise(tl.load(epilogue.seed), token, first_feature + column)
    if IS_GIVEN:
        scale = tl.load(epilogue.given_scale)
        tl.store(epilogue.out_scale + 0 * token, scale, (token == 0) & (first_feature == 0))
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
        tl.store(epilogue.out_scale + place, as_stored(scale, encoding.rule), leads_group)
        scaled = in_code_units(values, scale, encoding.rule, False)
    if epilogue.seed is not None:
        scaled = rounded_stochastically(scaled, uniform if IS_GIVEN else _in_groups(uniform, uniform, GROUP), DTYPE)
    return scaled.to(DTYPE).reshape(HEIGHT, WIDTH)


@triton.jit
def _in_groups(tile: tl.tensor, values: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    return tl.broadcast(tile, values)[0].reshape(values.shape[0], values.shape[1] // GROUP, GROUP)
