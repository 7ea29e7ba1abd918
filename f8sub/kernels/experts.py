"""Taking tokens to their experts and back. A *choice* is one of a token's `top_k` experts.

Choices are sorted by expert, and keep their order within one. A choice's *place* is its row in that order.
"""

import triton
import triton.language as tl

from ..core.hardware import Gpu
from .launch import Launch, await_inputs
from .prologues import rounded
from .scaling import magnitude_bits

_COLUMNS = tl.constexpr(1024)


@triton.jit
def choose_experts(
    logits: tl.tensor,
    weights: tl.tensor,
    choices: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    NORMALIZES: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program takes the largest of one token's softmax. Of equals it takes the first, and NaN counts as largest."""
    await_inputs(DEPENDENT_LAUNCH)
    token = tl.program_id(0).to(tl.int64)
    expert, rank = tl.arange(0, PADDED_EXPERTS), tl.arange(0, PADDED_TOP_K)
    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, other=-float("inf")).to(tl.float32)
    masses = tl.exp(scores - tl.max(scores))
    left = tl.where(expert < EXPERTS, magnitude_bits(masses / tl.sum(masses)), -1)
    chosen_bits, chosen = tl.zeros_like(rank), tl.zeros_like(rank)
    for index in tl.static_range(TOP_K):
        largest, best = tl.max(left, 0, return_indices=True)
        chosen_bits, chosen = tl.where(rank == index, largest, chosen_bits), tl.where(rank == index, best, chosen)
        left = tl.where(expert == best, -1, left)
    shares = chosen_bits.to(tl.float32, bitcast=True)
    tl.store(weights + token * TOP_K + rank, shares / tl.sum(shares) if NORMALIZES else shares, rank < TOP_K)
    tl.store(choices + token * TOP_K + rank, chosen, rank < TOP_K)


@triton.jit
def _experts_at(choices: tl.tensor, index: tl.tensor, count: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """A choice of no expert, which transformers uses under expert parallelism, counts as one more expert."""
    chosen = tl.load(choices + index, index < count)
    return tl.where(index < count, tl.where((chosen >= 0) & (chosen < experts), chosen, experts), experts + 1)


@triton.jit(do_not_specialize=["count", "experts"])
def sort_choices(
    choices: tl.tensor,
    places: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    CHUNK: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A counting sort, in which a program places the choices of one expert."""
    await_inputs(DEPENDENT_LAUNCH)
    expert, in_chunk = tl.program_id(0), tl.arange(0, CHUNK)
    earlier = tl.zeros((CHUNK,), tl.int32)
    for first in range(0, count, CHUNK):
        earlier += (_experts_at(choices, first + in_chunk, count, experts) < expert).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, count, CHUNK):
        is_mine = (_experts_at(choices, first + in_chunk, count, experts) == expert).to(tl.int32)
        tl.store(places + first + in_chunk, end + tl.cumsum(is_mine, 0) - 1, is_mine != 0)
        end += tl.sum(is_mine)
    tl.store(offsets + expert, end, expert < experts)


@triton.jit
def _own_columns(width: tl.tensor) -> tl.tuple:
    parts = tl.cdiv(width, _COLUMNS)
    return (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * _COLUMNS + tl.arange(0, _COLUMNS)


@triton.jit
def spread_tokens(
    x: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT_LAUNCH)
    token, column = _own_columns(width)
    values = tl.load(x + token * width + column, column < width)
    for rank in tl.static_range(TOP_K):
        tl.store(out + tl.load(places + token * TOP_K + rank).to(tl.int64) * width + column, values, column < width)


@triton.jit
def sum_experts(
    rows: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor | None,
    out: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Each term is rounded to the weights' dtype, as in transformers, and the sum is taken in a fixed order."""
    await_inputs(DEPENDENT_LAUNCH)
    token, column = _own_columns(width)
    total = tl.zeros((_COLUMNS,), tl.float32)
    for rank in tl.static_range(TOP_K):
        place, weight = tl.load(places + token * TOP_K + rank), tl.load(weights + token * TOP_K + rank)
        row = tl.load(rows + place.to(tl.int64) * width + column, column < width)
        total += rounded(row.to(tl.float32) * weight.to(tl.float32), weight.dtype)
    if residual is not None:
        total = rounded(total, out.dtype.element_ty) + tl.load(residual + token * width + column, column < width)
    tl.store(out + token * width + column, total, column < width)


def plan_choose(tokens: int, experts: int, top_k: int, normalizes: bool, gpu: Gpu | None) -> Launch:
    """A launch that takes (logits, weights, choices), all contiguous, as are those of the launches below."""
    padded = {"PADDED_EXPERTS": triton.next_power_of_2(experts), "PADDED_TOP_K": triton.next_power_of_2(top_k)}
    return Launch(choose_experts, tokens, gpu, warps=1, EXPERTS=experts, TOP_K=top_k, NORMALIZES=normalizes, **padded)


def plan_sort(count: int, experts: int, gpu: Gpu | None) -> Launch:
    """A launch that takes (choices, places, offsets)."""
    warps, chunk = (1, 256) if count <= 256 else (8, 4096)
    return Launch(sort_choices, experts + 1, gpu, warps=warps, count=count, experts=experts, CHUNK=chunk)


def plan_spread(tokens: int, width: int, top_k: int, gpu: Gpu | None) -> Launch:
    """A launch that takes (x, places, out)."""
    return Launch(spread_tokens, tokens * triton.cdiv(width, _COLUMNS.value), gpu, warps=4, width=width, TOP_K=top_k)


def plan_sum(tokens: int, width: int, top_k: int, gpu: Gpu | None) -> Launch:
    """A launch that takes (rows, places, weights, residual, out)."""
    programs = tokens * triton.cdiv(width, _COLUMNS.value)
    return Launch(sum_experts, programs, gpu, warps=4, keeps_roundings=True, width=width, TOP_K=top_k)
