"""Casting dense q, k and v for an attention kernel. Each is read once, in a launch of its own.

The values come first, and hide the time of sampling q and k. The queries come last, since they need to know the sink.
"""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._torch import allocator
from ....core.hardware import Gpu
from ....core.specs import ScaleRule
from ...launch import Launch, await_inputs
from ...scaling import Rule, kernel_rule, magnitude_bits, scale_for
from . import operands
from .operands import CODES, Codes, Factors, Problem
from .sample import (
    ABSORBING,
    HIDDEN,
    Heads,
    Moments,
    Strides,
    channels_of,
    head_start,
    heads_of,
    load_mask,
    load_tokens,
    sample_head,
    store_rotation,
)

_KEY_BLOCK = tl.constexpr(operands.KEY_BLOCK)
_STEPS_PER_DOUBLING = tl.constexpr(operands.STEPS_PER_DOUBLING)
_BIASES_AT_ONCE = tl.constexpr(4096)


@triton.jit
def _row_for(index: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The row of a tensor core's operand that leaves each thread RUN neighbours of the result, in place of two."""
    return index // (4 * RUN) * (4 * RUN) + index % RUN // 2 * 8 + index // RUN % 4 * 2 + index % 2


@triton.jit
def _load_rotation(moments: Moments, heads: Heads) -> tl.tensor:
    channel = tl.arange(0, heads.width)
    return tl.load(moments.rotation + channel[:, None] * heads.width + channel)


@triton.jit
def _own_tiles(tiles: tl.tensor, per_program: tl.tensor) -> tl.tuple:
    """This program's head, and the range of its tiles."""
    programs = tl.cdiv(tiles, per_program)
    first = tl.program_id(0) % programs * per_program
    return tl.program_id(0) // programs, first, tl.minimum(first + per_program, tiles)


@triton.jit(do_not_specialize=["key_heads", "queries", "keys", "diagonal"])
def cast_values(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor | None,
    moments: Moments,
    codes: Codes,
    factors: Factors,
    query_strides: Strides,
    key_strides: Strides,
    value_strides: Strides,
    mask_strides: Strides,
    heads: Heads,
    key_heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    diagonal: tl.tensor,
    value_rule: Rule,
    IN_THREAD_ORDER: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """The first programs sample a head each. Each of the others casts a block."""
    await_inputs(DEPENDENT_LAUNCH)
    store_rotation(moments.rotation, heads.width)
    index, blocks = tl.program_id(0) - key_heads, tl.cdiv(keys, _KEY_BLOCK)
    if index < 0:
        sample_head(
            tl.program_id(0),
            query,
            key,
            mask,
            moments,
            factors.first_seeing,
            query_strides,
            key_strides,
            mask_strides,
            heads,
            queries,
            keys,
            diagonal,
        )
    else:
        place, channel = tl.arange(0, _KEY_BLOCK), tl.arange(0, heads.width)
        key_head, token = index // blocks, index % blocks * _KEY_BLOCK + place
        is_kept = load_mask(mask, mask_strides, key_head, token, keys, heads) != HIDDEN
        start = head_start(value, value_strides, key_head, heads.per_sequence)
        v = load_tokens(start, value_strides, token, is_kept, heads)
        scale = scale_for(tl.max(magnitude_bits(v)), value_rule)
        row = _row_for(channel, 8) if IN_THREAD_ORDER else channel
        places = codes.value + index.to(tl.int64) * (_KEY_BLOCK * heads.width) + row * _KEY_BLOCK + place[:, None]
        tl.store(places, v * tl.div_rn(1.0, scale))
        doublings = (scale.to(tl.int32, bitcast=True) >> 23 & 255) - 127
        tl.store(factors.blocks + 2 * index + 1, (doublings * _STEPS_PER_DOUBLING).to(tl.float32))


@triton.jit(do_not_specialize=["keys", "per_program"])
def cast_keys(
    key: tl.tensor,
    mask: tl.tensor | None,
    moments: Moments,
    whole_bias: tl.tensor,
    codes: Codes,
    factors: Factors,
    key_strides: Strides,
    mask_strides: Strides,
    heads: Heads,
    keys: tl.tensor,
    per_program: tl.tensor,
    to_steps: tl.tensor,
    rule: Rule,
    MEMBERS: tl.constexpr,
    IN_THREAD_ORDER: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """`whole_bias` is a copy in which the queries' programs seek the sink, while one of them hides it in the bias."""
    await_inputs(DEPENDENT_LAUNCH)
    blocks, place, channel = tl.cdiv(keys, _KEY_BLOCK), tl.arange(0, _KEY_BLOCK), tl.arange(0, heads.width)
    key_head, first, end = _own_tiles(blocks, per_program)
    start, rotation = head_start(key, key_strides, key_head, heads.per_sequence), _load_rotation(moments, heads)
    mean = tl.load(channels_of(moments.key_mean, key_head, heads))
    gain = 1.0 / tl.load(channels_of(moments.gain, key_head, heads))
    # Queries' means are exact in the keys' dtype, so the tensor core gives a group's biases without rounding.
    member = tl.arange(0, MEMBERS)
    head, is_member = key_head * heads.group + member, member < heads.group
    query_means = tl.load(moments.query_mean + head.to(tl.int64) * heads.width + channel[:, None], is_member, other=0.0)
    mean_bias = tl.sum(query_means * mean[:, None], 0)
    query_means = query_means.to(key.dtype.element_ty)
    for block in tl.range(first, end, num_stages=STAGES):
        token, index = place + block * _KEY_BLOCK, key_head * blocks + block
        k = load_tokens(start, key_strides, token, token < keys, heads)
        steps = load_mask(mask, mask_strides, key_head, token, keys, heads)[:, None]
        bias = (tl.dot(k.to(key.dtype.element_ty), query_means) - mean_bias) * to_steps
        bias, places = tl.where(steps <= ABSORBING, 0.0, bias) + steps, head * blocks * _KEY_BLOCK + token[:, None]
        tl.store(codes.bias + places, bias, is_member)
        tl.store(whole_bias + places, bias, is_member)
        k = tl.where(steps <= ABSORBING, 0.0, k - mean)
        k = tl.dot((k * gain).to(tl.bfloat16), rotation)
        scale = scale_for(tl.max(magnitude_bits(k)), rule)
        row = index.to(tl.int64) * _KEY_BLOCK + (_row_for(place, 4) if IN_THREAD_ORDER else place)
        tl.store(codes.key + row[:, None] * heads.width + channel, k * tl.div_rn(1.0, scale))
        tl.store(factors.blocks + 2 * index, scale)


@triton.jit
def _find_sink(biases: tl.tensor, keys: tl.tensor) -> tl.tuple:
    """The highest of a head's biases, and its key. `keys` counts whole blocks."""
    highest, sink = HIDDEN, 0
    for first in range(0, keys, _BIASES_AT_ONCE):
        key = first + tl.arange(0, _BIASES_AT_ONCE)
        bias = tl.load(biases + key, key < keys, other=HIDDEN)
        bias, place = tl.max(tl.where(bias > HIDDEN, bias, HIDDEN), 0, return_indices=True)  # NaN leads nothing.
        highest, sink = tl.maximum(highest, bias), tl.where(bias > highest, first + place, sink)
    return highest, sink + tl.arange(0, 1)


@triton.jit(do_not_specialize=["queries", "keys", "diagonal", "per_program"])
def cast_queries(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    moments: Moments,
    whole_bias: tl.tensor,
    codes: Codes,
    factors: Factors,
    query_strides: Strides,
    key_strides: Strides,
    value_strides: Strides,
    heads: Heads,
    queries: tl.tensor,
    keys: tl.tensor,
    diagonal: tl.tensor,
    per_program: tl.tensor,
    to_steps: tl.tensor,
    rule: Rule,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """It also scores each query against the sink, which a head's first program takes out of the other keys."""
    await_inputs(DEPENDENT_LAUNCH)
    head, first, end = _own_tiles(tl.cdiv(queries, TILE), per_program)
    key_head, blocks, channel = head // heads.group, tl.cdiv(keys, _KEY_BLOCK), tl.arange(0, heads.width)
    rotation, mean = _load_rotation(moments, heads), tl.load(channels_of(moments.query_mean, head, heads))
    gain, key_mean = (
        tl.load(channels_of(moments.gain, key_head, heads)),
        tl.load(channels_of(moments.key_mean, key_head, heads)),
    )
    sink_bias, sink = _find_sink(whole_bias + head * blocks * _KEY_BLOCK, blocks * _KEY_BLOCK)
    k = load_tokens(head_start(key, key_strides, key_head, heads.per_sequence), key_strides, sink, sink >= 0, heads)
    k = tl.where(sink_bias <= ABSORBING, 0.0, (k - key_mean) * (1.0 / gain)).reshape(heads.width)
    sink_key = tl.where(tl.arange(0, 16) == 0, k[:, None], 0.0).to(tl.bfloat16)  # A product has at least 16 columns.
    if first == 0:
        tl.store(codes.bias + head * blocks * _KEY_BLOCK + sink, HIDDEN)
        v = load_tokens(
            head_start(value, value_strides, key_head, heads.per_sequence), value_strides, sink, sink >= 0, heads
        )
        tl.store(channels_of(factors.sink_value, head, heads)[None, :], v)

    start = head_start(query, query_strides, head, heads.per_sequence * heads.group)
    for tile in tl.range(first, end, num_stages=STAGES):
        token = tl.arange(0, TILE) + tile * TILE
        row, is_inside = head * queries + token, token < queries
        q = ((load_tokens(start, query_strides, token, is_inside, heads) - mean) * gain).to(tl.bfloat16)
        sink_score = tl.sum(tl.dot(q, sink_key), 1) * to_steps + sink_bias
        tl.store(factors.rows + 2 * row + 1, tl.where(sink - diagonal <= token, sink_score, HIDDEN), is_inside)
        q = tl.dot(q, rotation)
        scale = scale_for(tl.max(magnitude_bits(q), 1), rule)
        places = codes.query + row.to(tl.int64)[:, None] * heads.width + channel
        tl.store(places, q * tl.div_rn(1.0, scale)[:, None], is_inside[:, None])
        tl.store(factors.rows + 2 * row, scale * (to_steps / heads.width), is_inside)


def _strides(tensor: Tensor | None) -> Strides:
    """A mask's dimensions of size one broadcast."""
    if tensor is None:
        return Strides(0, 0, 0)
    return Strides(*(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)))


def _shared_out(heads: int, tiles: int, per_processor: int, gpu: Gpu | None) -> tuple[int, int]:
    """The programs and the tiles of each, for about one wave. A program then loads its next tile while it casts one."""
    per_program = triton.cdiv(tiles, max(1, per_processor * (gpu.processors if gpu else 1) // heads))
    return heads * triton.cdiv(tiles, per_program), per_program


def _allocators(device: torch.device, *parts: tuple[int, torch.dtype]) -> Callable[[], list[Tensor]]:
    makers = [allocator([size], dtype, device) for size, dtype in parts]
    return lambda: [make() for make in makers]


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
    queries, blocks, width = problem.queries, problem.blocks, problem.width
    is_wide, has_room = width > 128, gpu is not None and gpu.shared_memory >= 200 << 10
    launch = functools.partial(
        Launch,
        gpu=gpu,
        query_strides=_strides(query),
        key_strides=_strides(key),
        value_strides=_strides(value),
        mask_strides=_strides(mask),
        heads=heads_of(problem),
        key_heads=key_heads,
        queries=queries,
        keys=problem.keys,
        diagonal=problem.keys if problem.diagonal is None else problem.diagonal,
        to_steps=problem.scale * operands.STEPS_PER_UNIT,
        rule=kernel_rule(ScaleRule(), CODES),
        value_rule=kernel_rule(ScaleRule(rounds_up=True), CODES),
        MEMBERS=max(16, triton.next_power_of_2(problem.group)),
        IN_THREAD_ORDER=in_thread_order,
        STAGES=3 if has_room and not is_wide else 1,
    )
    of_values = launch(cast_values, key_heads * (blocks + 1), warps=8, registers=None if is_wide else 128)
    programs, per_program = _shared_out(key_heads, blocks, 1, gpu)
    of_keys = launch(cast_keys, programs, warps=8, per_program=per_program)
    tile = 128 if is_wide else 64
    programs, per_program = _shared_out(heads, triton.cdiv(queries, tile), 128 // tile, gpu)
    of_queries = launch(cast_queries, programs, warps=tile // 16, per_program=per_program, TILE=tile)

    real, padded = torch.float32, blocks * operands.KEY_BLOCK
    by_key_head, biases = (key_heads * width, real), (heads * padded, real)
    new = functools.partial(_allocators, query.device)
    new_moments = new((heads * width, real), by_key_head, by_key_head, (width * width, torch.bfloat16))
    new_codes = new((heads * queries * width, CODES), *[(key_heads * padded * width, CODES)] * 2, biases, biases)
    new_factors = new(
        (heads * queries * 2, real), (key_heads * blocks * 2, real), (heads * width, real), (key_heads, torch.int32)
    )

    def cast(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Codes, Factors]:
        *parts, whole_bias = new_codes()
        moments, codes, factors = Moments(*new_moments()), Codes(*parts), Factors(*new_factors())
        of_values.run(query, key, value, mask, moments, codes, factors)
        of_keys.run(key, mask, moments, whole_bias, codes, factors)
        of_queries.run(query, key, value, moments, whole_bias, codes, factors)
        return codes, factors

    return cast
