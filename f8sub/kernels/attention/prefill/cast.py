"""Casting dense q, k and v for an attention kernel. Each is read once, after a sample of q and k.

The keys and values come first, since the queries need to know the sink.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._torch import allocator
from ....core.hardware import Gpu
from ....core.specs import ScaleRule
from ...launch import Launch, await_inputs
from ...scaling import Rule, in_code_units, kernel_rule, magnitude_bits, scale_for
from . import operands
from .operands import CODES, Codes, Factors, Problem
from .sample import (
    ABSORBING,
    HIDDEN,
    Heads,
    Moments,
    Strides,
    head_start,
    load_gain,
    load_mask,
    load_mean,
    load_tokens,
    sample_heads,
)

_KEY_BLOCK = tl.constexpr(operands.KEY_BLOCK)
_QUERY_BLOCK = tl.constexpr(64)
_STEPS_PER_DOUBLING = tl.constexpr(operands.STEPS_PER_DOUBLING)
_BLOCKS_AT_ONCE = tl.constexpr(512)


class _Leaders(NamedTuple):
    """For each head of queries and each block, the key with the highest bias."""

    bias: tl.tensor
    key: tl.tensor


@triton.jit
def _row_for(index: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The row of a tensor core's operand that leaves each thread RUN neighbours of the result, in place of two."""
    return index // (4 * RUN) * (4 * RUN) + index % RUN // 2 * 8 + index // RUN % 4 * 2 + index % 2


@triton.jit
def _rotated(tokens: tl.tensor, moments: Moments) -> tl.tensor:
    channel = tl.arange(0, tokens.shape[1])
    return tl.dot(tokens.to(tl.bfloat16), tl.load(moments.rotation + channel[:, None] * tokens.shape[1] + channel))


@triton.jit
def _leader(bias: tl.tensor, key: tl.tensor) -> tl.tuple:
    bias = tl.where(bias > HIDDEN, bias, HIDDEN)  # NaN leads nothing.
    highest = tl.max(bias)
    return highest, tl.min(tl.where(bias == highest, key, 1 << 30))


@triton.jit(do_not_specialize=["keys"])
def cast_keys_and_values(
    key: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor | None,
    moments: Moments,
    leaders: _Leaders,
    codes: Codes,
    factors: Factors,
    key_strides: Strides,
    value_strides: Strides,
    mask_strides: Strides,
    heads: Heads,
    keys: tl.tensor,
    to_steps: tl.tensor,
    rule: Rule,
    value_rule: Rule,
    IN_THREAD_ORDER: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A block has one program for its keys, and one for its values."""
    await_inputs(DEPENDENT_LAUNCH)
    blocks, index = tl.cdiv(keys, _KEY_BLOCK), (tl.program_id(0) // 2).to(tl.int64)
    key_head, block = tl.program_id(0) // 2 // blocks, tl.program_id(0) // 2 % blocks
    place, channel = tl.arange(0, _KEY_BLOCK), tl.arange(0, heads.width)
    token, first_code = block * _KEY_BLOCK + place, index * (_KEY_BLOCK * heads.width)
    steps = load_mask(mask, mask_strides, key_head, token, keys, heads)
    if tl.program_id(0) % 2 == 0:
        is_used = ~(steps <= ABSORBING)
        k = load_tokens(head_start(key, key_strides, key_head, heads.per_sequence), key_strides, token, is_used, heads)
        k = tl.where(is_used[:, None], k - load_mean(moments.key, key_head, heads)[None, :], 0.0)
        for head in range(key_head * heads.group, (key_head + 1) * heads.group):
            bias = tl.sum(k * load_mean(moments.query, head, heads)[None, :], 1) * to_steps + steps
            entry = head * blocks + block
            tl.store(codes.bias + entry * _KEY_BLOCK + place, bias)
            highest, leader = _leader(bias, token)
            tl.store(leaders.bias + entry, highest)
            tl.store(leaders.key + entry, leader)
        k = _rotated(k * (1.0 / load_gain(moments, key_head, heads))[None, :], moments)
        scale = scale_for(tl.max(magnitude_bits(k)), rule)
        key_row = _row_for(place, 4) if IN_THREAD_ORDER else place
        tl.store(codes.key + first_code + key_row[:, None] * heads.width + channel, in_code_units(k, scale, rule, False))
        tl.store(factors.blocks + 2 * index, scale)
    else:
        start = head_start(value, value_strides, key_head, heads.per_sequence)
        v = load_tokens(start, value_strides, token, steps != HIDDEN, heads)
        scale = scale_for(tl.max(magnitude_bits(v)), value_rule)
        v = tl.where(scale > 0, v * tl.div_rn(1.0, scale), float("nan"))
        row = _row_for(channel, 8) if IN_THREAD_ORDER else channel
        tl.store(codes.value + first_code + row[None, :] * _KEY_BLOCK + place[:, None], v)
        doublings = (scale.to(tl.int32, bitcast=True) >> 23 & 255) - 127
        tl.store(factors.blocks + 2 * index + 1, (doublings * _STEPS_PER_DOUBLING).to(tl.float32))


@triton.jit
def _find_sink(leaders: _Leaders, head: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    highest, sink = HIDDEN, 0
    for first in range(0, blocks, _BLOCKS_AT_ONCE):
        entry = head * blocks + tl.minimum(first + tl.arange(0, _BLOCKS_AT_ONCE), blocks - 1)
        bias, leader = _leader(tl.load(leaders.bias + entry), tl.load(leaders.key + entry))
        highest, sink = tl.maximum(highest, bias), tl.where(bias > highest, leader, sink)
    return sink


@triton.jit(do_not_specialize=["queries", "keys", "diagonal"])
def cast_queries(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor | None,
    moments: Moments,
    leaders: _Leaders,
    codes: Codes,
    factors: Factors,
    query_strides: Strides,
    key_strides: Strides,
    value_strides: Strides,
    mask_strides: Strides,
    heads: Heads,
    queries: tl.tensor,
    keys: tl.tensor,
    diagonal: tl.tensor,
    to_steps: tl.tensor,
    rule: Rule,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """It also scores each query against the sink, which a head's first program takes out of the other keys."""
    await_inputs(DEPENDENT_LAUNCH)
    tiles, blocks = tl.cdiv(queries, _QUERY_BLOCK), tl.cdiv(keys, _KEY_BLOCK)
    head, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    key_head, channel = head // heads.group, tl.arange(0, heads.width)
    token = tile * _QUERY_BLOCK + tl.arange(0, _QUERY_BLOCK)
    start, is_inside = head_start(query, query_strides, head, heads.per_sequence * heads.group), token < queries
    q = load_tokens(start, query_strides, token, is_inside, heads)

    sink = _find_sink(leaders, head, blocks) + tl.arange(0, 1)
    steps = load_mask(mask, mask_strides, key_head, sink, keys, heads)
    k = load_tokens(head_start(key, key_strides, key_head, heads.per_sequence), key_strides, sink, sink >= 0, heads)
    k = tl.where(steps[:, None] <= ABSORBING, 0.0, k - load_mean(moments.key, key_head, heads)[None, :])
    row = head * queries + token
    sink_score = tl.where(sink - diagonal <= token, tl.sum(q * k, 1) * to_steps + steps, HIDDEN)
    tl.store(factors.rows + 2 * row + 1, sink_score, is_inside)

    q = _rotated((q - load_mean(moments.query, head, heads)[None, :]) * load_gain(moments, key_head, heads), moments)
    scale = scale_for(tl.max(magnitude_bits(q), 1), rule)
    places = codes.query + row.to(tl.int64)[:, None] * heads.width + channel
    tl.store(places, in_code_units(q, scale[:, None], rule, False), is_inside[:, None])
    tl.store(factors.rows + 2 * row, scale * (to_steps / heads.width), is_inside)
    if tile == 0:
        tl.store(codes.bias + head * blocks * _KEY_BLOCK + sink, HIDDEN)
        start = head_start(value, value_strides, key_head, heads.per_sequence)
        v = load_tokens(start, value_strides, sink, sink >= 0, heads)
        tl.store(factors.sink_value + head.to(tl.int64) * heads.width + channel[None, :], v)


def _strides(tensor: Tensor | None) -> Strides:
    """A mask's dimensions of size one broadcast."""
    if tensor is None:
        return Strides(0, 0, 0)
    return Strides(*(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)))


def plan_casts(
    problem: Problem,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    gpu: Gpu | None,
    in_thread_order: bool,
) -> Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Codes, Factors]]:
    """With `in_thread_order`, the rows of k's and v's codes lie as `_row_for` says."""
    heads, key_heads = problem.batch * problem.heads, problem.batch * problem.key_heads
    queries, blocks, width, device = problem.queries, problem.blocks, problem.width, query.device
    shared = {
        "query_strides": _strides(query),
        "key_strides": _strides(key),
        "value_strides": _strides(value),
        "mask_strides": _strides(mask),
        "heads": Heads(problem.key_heads, problem.group, tl.constexpr(problem.head_size), tl.constexpr(width)),
        "queries": queries,
        "keys": problem.keys,
        "diagonal": problem.keys if problem.diagonal is None else problem.diagonal,
        "to_steps": problem.scale * operands.STEPS_PER_UNIT,
        "rule": kernel_rule(ScaleRule(), CODES),
        "value_rule": kernel_rule(ScaleRule(rounds_up=True), CODES),
        "IN_THREAD_ORDER": in_thread_order,
    }
    warps = width // 16
    sample = Launch(sample_heads, heads + key_heads, gpu, warps=warps, **shared)
    keys_and_values = Launch(cast_keys_and_values, 2 * key_heads * blocks, gpu, warps=warps, **shared)
    of_queries = Launch(cast_queries, heads * triton.cdiv(queries, _QUERY_BLOCK.value), gpu, warps=max(4, warps // 2), **shared)

    def allocators(*parts: tuple[int, torch.dtype]) -> list[Callable[[], Tensor]]:
        return [allocator([size], dtype, device) for size, dtype in parts]

    real, whole, padded = torch.float32, torch.int32, blocks * operands.KEY_BLOCK
    new_moments = allocators((heads * 2 * width, real), (key_heads * 2 * width, real), (width * width, torch.bfloat16))
    new_leaders = allocators((heads * blocks, real), (heads * blocks, whole))
    new_codes = allocators(
        (heads * queries * width, CODES), *[(key_heads * padded * width, CODES)] * 2, (heads * padded, real)
    )
    new_factors = allocators(
        (heads * queries * 2, real), (key_heads * blocks * 2, real), (heads * width, real), (key_heads, whole)
    )

    def cast(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Codes, Factors]:
        moments, leaders = Moments(*[new() for new in new_moments]), _Leaders(*[new() for new in new_leaders])
        codes, factors = Codes(*[new() for new in new_codes]), Factors(*[new() for new in new_factors])
        sample.run(query, key, mask, moments, factors.first_seeing)
        keys_and_values.run(key, value, mask, moments, leaders, codes, factors)
        of_queries.run(query, key, value, mask, moments, leaders, codes, factors)
        return codes, factors

    return cast
