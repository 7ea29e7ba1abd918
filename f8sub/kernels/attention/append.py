"""Encoding new keys and values into their slots of a cache, bit for bit as `numerics.quantize` does.

A *row* is one head of one token, and has one scale. A program takes a few rows of the keys, and the same of the values.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...core.hardware import Gpu
from ...core.specs import ScaleRule
from ..launch import Launch, await_inputs
from ..scaling import Rule, in_code_units, kernel_rule, magnitude_bits, scale_for
from . import tiles


class _Source(NamedTuple):
    batch_stride: int
    head_stride: int
    token_stride: int
    element_stride: int
    static_scale_stride: int
    head_size: tl.constexpr
    width: tl.constexpr  # The head size, rounded up to a power of two.


@triton.jit
def _encode(
    states: tl.tensor,
    static_scales: tl.tensor | None,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tuple,
    source: _Source,
    rule: Rule,
) -> None:
    batch, head, token, place, has_row = rows
    element = tl.arange(0, source.width)[None, :]
    inside = has_row & (element < source.head_size)
    states += batch * source.batch_stride + head * source.head_stride + token * source.token_stride
    values = tl.load(states + element * source.element_stride, inside, other=0.0).to(tl.float32)
    if static_scales is None:
        scale = scale_for(tl.max(magnitude_bits(values), 1, keep_dims=True), rule)
    else:
        scale = tl.load(static_scales + head * source.static_scale_stride)
    scaled = in_code_units(values, scale, rule, static_scales is not None)
    tl.store(codes + place * source.head_size + element, scaled.to(codes.dtype.element_ty), inside)
    tl.store(scales + place, scale, has_row)


@triton.jit(do_not_specialize=["rows", "heads", "tokens", "capacity"])
def append(
    keys: tl.tensor,
    values: tl.tensor,
    static_key_scales: tl.tensor | None,
    static_value_scales: tl.tensor | None,
    slots: tl.tensor,
    key_codes: tl.tensor,
    key_scales: tl.tensor,
    value_codes: tl.tensor,
    value_scales: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    key_source: _Source,
    value_source: _Source,
    rule: Rule,
    ROWS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A token whose slot lies outside the cache is dropped."""
    await_inputs(DEPENDENT_LAUNCH)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    batch, head = (row // tokens // heads).to(tl.int64), (row // tokens % heads).to(tl.int64)
    token = (row % tokens).to(tl.int64)
    slot = tl.load(slots + token)
    place = (batch * heads + head) * capacity + slot
    where = (batch, head, token, place, (row < rows) & (slot >= 0) & (slot < capacity))
    _encode(keys, static_key_scales, key_codes, key_scales, where, key_source, rule)
    _encode(values, static_value_scales, value_codes, value_scales, where, value_source, rule)


def plan_append(
    states: tuple[torch.Tensor, ...], static: tuple[torch.Tensor | None, ...], codes: torch.Tensor, gpu: Gpu | None
) -> Launch:
    """A launch that takes (*states, *static, slots, *cache). All but the keys and values, `states`, are contiguous."""
    batch, heads, tokens, head_size = states[0].shape
    rows = batch * heads * tokens
    per_program = tiles.for_append(rows, head_size)

    def source(part: torch.Tensor, scales: torch.Tensor | None) -> _Source:
        sizes = part.shape[3], triton.next_power_of_2(part.shape[3])
        is_per_head = scales is not None and scales.numel() > 1
        return _Source._make([*part.stride(), int(is_per_head), *map(tl.constexpr, sizes)])

    return Launch(
        append,
        triton.cdiv(rows, per_program),
        gpu,
        warps=4,
        rows=rows,
        heads=heads,
        tokens=tokens,
        capacity=codes.shape[2],
        key_source=source(states[0], static[0]),
        value_source=source(states[1], static[1]),
        rule=kernel_rule(ScaleRule(), codes.dtype),
        ROWS=per_program,
    )
