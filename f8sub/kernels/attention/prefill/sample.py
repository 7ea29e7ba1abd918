"""Reading dense heads and their mask, and estimating each head's means and gains from a sample of its tokens."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import operands

_SAMPLE = tl.constexpr(operands.SAMPLE)
_QUIETEST_CHANNEL = tl.constexpr(operands.QUIETEST_CHANNEL)
_STEPS_PER_UNIT = tl.constexpr(operands.STEPS_PER_UNIT)
ABSORBING = tl.constexpr(operands.ABSORBING)
HIDDEN = tl.constexpr(float("-inf"))
_MASK_AT_ONCE = tl.constexpr(4096)


class Strides(NamedTuple):
    batch: int
    head: int
    token: int
    channel: int = 0


class Heads(NamedTuple):
    per_sequence: int  # Of keys.
    group: int
    size: tl.constexpr
    width: tl.constexpr


def heads_of(problem: operands.Problem) -> Heads:
    return Heads(problem.key_heads, problem.group, tl.constexpr(problem.head_size), tl.constexpr(problem.width))


class Moments(NamedTuple):
    query_mean: tl.tensor  # [head, width]
    key_mean: tl.tensor
    gain: tl.tensor  # [key head, width]: the queries' factor. The keys take its reciprocal.
    rotation: tl.tensor  # [width, width]. Reading it is cheaper for a cast than computing it.


@triton.jit
def head_start(states: tl.tensor, strides: Strides, head: tl.tensor, per_sequence: tl.tensor) -> tl.tensor:
    return (
        states + (head // per_sequence).to(tl.int64) * strides.batch + (head % per_sequence).to(tl.int64) * strides.head
    )


@triton.jit
def load_tokens(start: tl.tensor, strides: Strides, token: tl.tensor, wanted: tl.tensor, heads: Heads) -> tl.tensor:
    """[token, width] in float32, with zeros for the rest."""
    channel = tl.arange(0, heads.width)[None, :]
    places = start + token.to(tl.int64)[:, None] * strides.token + channel.to(tl.int64) * strides.channel
    return tl.load(places, wanted[:, None] & (channel < heads.size), other=0.0).to(tl.float32)


@triton.jit
def load_mask(
    mask: tl.tensor | None, strides: Strides, key_head: tl.tensor, key: tl.tensor, keys: tl.tensor, heads: Heads
) -> tl.tensor:
    """What is added to these keys' scores, in steps."""
    steps = 0.0
    if mask is not None:
        start = head_start(mask, strides, key_head, heads.per_sequence)
        given = tl.load(start + key.to(tl.int64) * strides.token, key < keys, other=0)
        if given.dtype.is_floating():
            steps = given.to(tl.float32) * _STEPS_PER_UNIT
            steps = tl.where((steps < ABSORBING) & (given.to(tl.float32) != HIDDEN), ABSORBING, steps)
        else:
            steps = tl.where(given, 0.0, HIDDEN)
    return tl.where(key < keys, steps, HIDDEN)


@triton.jit
def _extent(mask: tl.tensor | None, strides: Strides, key_head: tl.tensor, keys: tl.tensor, heads: Heads) -> tl.tuple:
    """The first key that is not hidden, and the first and last that are not absorbed either."""
    if mask is None:
        return 0, 0, keys - 1
    else:
        first_kept, first, last = keys, keys, -1
        for start in range(0, keys, _MASK_AT_ONCE):
            key = start + tl.arange(0, _MASK_AT_ONCE)
            steps = load_mask(mask, strides, key_head, key, keys, heads)
            first_kept = tl.minimum(first_kept, tl.min(tl.where(steps == HIDDEN, keys, key)))
            first = tl.minimum(first, tl.min(tl.where(steps <= ABSORBING, keys, key)))
            last = tl.maximum(last, tl.max(tl.where(steps <= ABSORBING, -1, key)))
        return first_kept, first, last


@triton.jit
def _draw(first: tl.tensor, last: tl.tensor) -> tl.tuple:
    draw, span = tl.arange(0, _SAMPLE), last + 1 - first
    return tl.maximum(last - (draw.to(tl.int64) * tl.maximum(span, _SAMPLE) // _SAMPLE).to(tl.int32), 0), draw < span


@triton.jit
def _mean_and_power(
    start: tl.tensor, strides: Strides, token: tl.tensor, is_drawn: tl.tensor, heads: Heads
) -> tl.tuple:
    tokens = load_tokens(start, strides, token, is_drawn, heads)
    counts = is_drawn[:, None] & (tl.abs(tokens) < float("inf"))
    share = tl.div_rn(1.0, tl.maximum(tl.sum(counts.to(tl.float32), 0), 1.0))
    mean = tl.sum(tl.where(counts, tokens * share[None, :], 0.0), 0).to(start.dtype.element_ty).to(tl.float32)
    rest = tl.where(counts, tokens - mean[None, :], 0.0)
    return mean, tl.sum(rest * rest, 0) * share


@triton.jit
def _relative(power: tl.tensor) -> tl.tensor:
    return power / (tl.sum(power) / power.shape[0]) + _QUIETEST_CHANNEL


@triton.jit
def channels_of(table: tl.tensor, head: tl.tensor, heads: Heads) -> tl.tensor:
    return table + head.to(tl.int64) * heads.width + tl.arange(0, heads.width)


@triton.jit
def store_rotation(rotation: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Hadamard's sign is the parity of the bits that a row and a column share."""
    column = tl.arange(0, WIDTH)[None, :]
    for first in range(tl.program_id(0) * 16, WIDTH, tl.num_programs(0) * 16):
        row = first + tl.arange(0, 16)[:, None]
        bits = row & column
        for halving in tl.static_range(3):
            bits ^= bits >> (4 >> halving)
        tl.store(rotation + row * WIDTH + column, tl.where(bits & 1 == 1, -1.0, 1.0))


@triton.jit
def sample_head(
    key_head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    mask: tl.tensor | None,
    moments: Moments,
    first_seeing: tl.tensor,
    query_strides: Strides,
    key_strides: Strides,
    mask_strides: Strides,
    heads: Heads,
    queries: tl.tensor,
    keys: tl.tensor,
    diagonal: tl.tensor,
) -> None:
    """Fill in the moments of a head of keys, and of the heads of queries in its group."""
    first_kept, first_key, last_key = _extent(mask, mask_strides, key_head, keys, heads)
    first_query = tl.where(first_kept < keys, tl.maximum(first_kept - diagonal, 0), queries)
    tl.store(first_seeing + key_head, first_query)
    token, is_drawn = _draw(first_query, queries - 1)
    query_power = tl.zeros((heads.width,), tl.float32)
    for head in range(key_head * heads.group, (key_head + 1) * heads.group):
        start = head_start(query, query_strides, tl.cast(head, tl.int32), heads.per_sequence * heads.group)
        mean, power = _mean_and_power(start, query_strides, token, is_drawn, heads)
        tl.store(channels_of(moments.query_mean, tl.cast(head, tl.int32), heads), mean)
        query_power += power

    token, is_drawn = _draw(first_key, last_key)
    is_drawn &= ~(load_mask(mask, mask_strides, key_head, token, keys, heads) <= ABSORBING)
    start = head_start(key, key_strides, key_head, heads.per_sequence)
    mean, power = _mean_and_power(start, key_strides, token, is_drawn, heads)
    gain = tl.sqrt(tl.sqrt(_relative(power) / _relative(query_power)))
    tl.store(channels_of(moments.key_mean, key_head, heads), mean)
    tl.store(channels_of(moments.gain, key_head, heads), tl.where(gain > 0, gain, 1.0))
