"""Attention for one new token, which takes as long as reading the codes does.

A program serves one *group*: the query heads that share a head of keys, which are the rows of its MMAs. The keys are
cut into *tiles*, and dealt in turn to the group's programs, its *splits*. However little of a cache is filled, the
splits so get equal shares of it. Each first scans its share of the mask, and reads only the keys that are visible.

Within a tile every warp has its own keys, and keeps its own softmax, so that no warp needs another's results until
the end. Tensors are [warp, row, ...] throughout. Warps are merged, and `combine` merges splits, in a fixed order.

Codes become float16, which holds them exactly and takes one instruction a pair. Scales never touch the codes: those
of the keys multiply the scores, and those of the values the probabilities.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...core.hardware import Gpu
from ..gemm.portable import _decoded_e4m3
from ..launch import Launch, await_inputs
from . import tiles
from .merge import LOWEST, inverse, shares_of, with_combine

_LOG2_E = tl.constexpr(1.4426950408889634)
_FAR = tl.constexpr(2**30)  # Past every key.


class _Heads(NamedTuple):
    """The strides that lead to one head of a tensor."""

    batch: int
    head: int


class _Layout(NamedTuple):
    query_step: int  # Between elements. The other steps are between keys.
    key_step: int
    key_scale_step: int
    value_step: int
    value_scale_step: int
    mask_step: int
    hidden_bias: float  # An additive mask hides a key with this, or less.
    heads: int
    heads_per_key: int
    rows: int  # Query heads in a group.


class _Shape(NamedTuple):
    warps: tl.constexpr
    rows: tl.constexpr  # Padded.
    step: tl.constexpr
    head_size: tl.constexpr
    width: tl.constexpr  # The head size, rounded up to a power of two.
    stages: tl.constexpr
    scanned: tl.constexpr
    has_ptx: tl.constexpr


@triton.jit
def _exponent(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _decoded(codes: tl.tensor) -> tl.tensor:
    return _decoded_e4m3(codes) if codes.dtype == tl.uint8 else codes.to(tl.float16)


@triton.jit
def _decoded_pairs(pairs: tl.tensor, CODE: tl.constexpr, HAS_PTX: tl.constexpr) -> tl.tuple:
    """The even and the odd columns. Shared memory can be read transposed in 16-bit units, but not in bytes."""
    if HAS_PTX and tl.float8e4nv == CODE:  # A quarter fewer instructions in the whole loop.
        return tl.inline_asm_elementwise(
            "{ .reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted; "
            "cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }",
            "=r,=r,r",
            [pairs],
            (tl.float16, tl.float16),
            is_pure=True,
            pack=2,
        )
    else:
        even, odd = pairs.to(tl.uint8), (pairs >> 8).to(tl.uint8)
        return _decoded(even.to(CODE, bitcast=True)), _decoded(odd.to(CODE, bitcast=True))


@triton.jit
def _bias_at(mask: tl.tensor, key: tl.tensor, inside: tl.tensor, layout: _Layout) -> tl.tensor:
    """What the mask adds to these keys' scores: -inf for those that it hides, and for those not `inside`."""
    entry = tl.load(mask + key.to(tl.int64) * layout.mask_step, inside, other=0)
    if entry.dtype.is_int():
        return tl.where(entry != 0, 0.0, -float("inf"))
    else:
        bias = entry.to(tl.float32)
        return tl.where(~inside | (bias <= layout.hidden_bias), -float("inf"), bias)


@triton.jit
def _visible_range(
    mask: tl.tensor, length: tl.tensor, split: tl.tensor, splits: tl.tensor, layout: _Layout, shape: _Shape
) -> tl.tuple:
    """The first and last visible keys of a split, and whether the mask leaves all its keys between them alone."""
    TILE: tl.constexpr = shape.warps * shape.step
    TILES: tl.constexpr = shape.scanned // TILE
    place = tl.arange(0, TILES)[:, None] * TILE + tl.arange(0, TILE)[None, :]  # Counts only this split's keys.
    key = (tl.arange(0, TILES)[:, None] * splits + split) * TILE + tl.arange(0, TILE)[None, :]
    first, last, unbiased = _FAR, -1, 0
    for start in range(0, tl.cdiv(tl.cdiv(length, TILE) - split, splits) * TILE, shape.scanned):
        bias = _bias_at(mask, key + start * splits, key + start * splits < length, layout)
        is_hidden = bias == -float("inf")
        first = tl.minimum(first, start + tl.min(tl.where(is_hidden, _FAR, place)))
        last = tl.maximum(last, start + tl.max(tl.where(is_hidden, -_FAR, place)))
        unbiased += tl.sum((bias == 0).to(tl.int32))
    first = tl.minimum(first, last + 1)
    first_key = (first // TILE * splits + split) * TILE + first % TILE
    last_key = tl.where(last < 0, -1, (last // TILE * splits + split) * TILE + last % TILE)
    return first_key, last_key, unbiased == last + 1 - first


@triton.jit
def _is_between(key: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """In one comparison, since below `first` the difference wraps."""
    return (key - first).to(tl.uint32) < tl.cast(last + 1 - first, tl.uint32)


@triton.jit
def _attend(
    query: tl.tensor,
    query_scale: tl.tensor,
    cache: tl.tuple,
    mask: tl.tensor | None,
    walk: tl.tuple,
    layout: _Layout,
    shape: _Shape,
) -> tl.tuple:
    """Attention over a split's keys from `first` to `last`, and the log₂ of its mass.

    Probabilities times the values' scales must fit float16, whatever those scales are. So the running maximum is that
    of score + log₂(scale), which puts the largest such weight near 2¹³.
    """
    keys, key_scales, values, value_scales = cache
    start, first, last, stride = walk
    in_tile = tl.arange(0, shape.warps)[:, None, None] * shape.step
    across = in_tile + tl.arange(0, shape.step)[None, None, :]
    down = in_tile + tl.arange(0, shape.step)[None, :, None]
    element, pair = tl.arange(0, shape.width)[None, :, None], tl.arange(0, shape.width // 2)[None, None, :]
    keys += across * layout.key_step + element
    key_scales += across * layout.key_scale_step
    value_scales += across * layout.value_scale_step
    pairs = (values + down * layout.value_step).to(tl.pointer_type(tl.uint16)) + pair

    peak = tl.full((shape.warps, shape.rows, 1), LOWEST, tl.float32)
    mass = tl.zeros((shape.warps, shape.rows, shape.step), tl.float32)
    even = tl.zeros((shape.warps, shape.rows, shape.width // 2), tl.float32)
    odd = even
    for tile_start in tl.range(start, last + 1, stride, num_stages=shape.stages):
        key, value = tile_start + across, tile_start + down
        has_key, has_value = _is_between(key, first, last), _is_between(value, first, last)
        if mask is not None:  # A hidden value may be NaN, which a weight of zero would not remove.
            bias = _bias_at(mask, key, has_key, layout)
            has_key = bias != -float("inf")
            has_value = _bias_at(mask, value, has_value, layout) != -float("inf")
        far = tl.cast(tile_start, tl.int64)
        key_codes = tl.load(keys + far * layout.key_step, has_key & (element < shape.head_size), other=0.0)
        has_value &= pair < shape.head_size // 2
        value_pairs = tl.load(pairs + far * (layout.value_step // 2), has_value, other=0)
        key_scale = tl.load(key_scales + far * layout.key_scale_step, has_key, other=0.0)
        value_scale = tl.load(value_scales + far * layout.value_scale_step, has_key, other=0.0)

        scores = tl.dot(query, _decoded(key_codes)) * (key_scale * query_scale)
        if mask is not None:
            scores += bias * _LOG2_E
        scores = tl.where(has_key, scores, -float("inf"))
        lift = tl.maximum(_exponent(value_scale), -80) - 13  # The bound keeps `mass` finite.
        new_peak = tl.maximum(peak, tl.max(scores + lift.to(tl.float32), 2, keep_dims=True))
        scores -= new_peak
        if mask is not None:  # Beside a bias like -1e8 the lift was rounded, and this bound would not hold.
            scores = tl.minimum(scores, -lift.to(tl.float32), propagate_nan=tl.PropagateNan.ALL)
        fade, probabilities = tl.exp2(peak - new_peak), tl.exp2(scores)
        peak, mass = new_peak, mass * fade + probabilities
        weights = (probabilities * value_scale).to(tl.float16)
        even_values, odd_values = _decoded_pairs(value_pairs, values.dtype.element_ty, shape.has_ptx)
        even, odd = tl.dot(weights, even_values, even * fade), tl.dot(weights, odd_values, odd * fade)
    total = tl.sum(mass, 2, keep_dims=True)
    shares, log_mass = shares_of(peak + tl.log2(total))
    shares *= inverse(total)
    return tl.interleave(_sum_over_warps(even * shares), _sum_over_warps(odd * shares)), log_mass


@triton.jit
def _sum_over_warps(parts: tl.tensor) -> tl.tensor:
    """`tl.sum` takes microseconds over this layout, in bank conflicts. `tl.split` brings the warps into one thread."""
    ROWS: tl.constexpr = parts.shape[1]
    COLUMNS: tl.constexpr = parts.shape[2]
    if parts.shape[0] == 8:
        left, right = parts.permute(1, 2, 0).reshape(ROWS, COLUMNS, 2, 2, 2).split()
        quarters = left + right
    else:
        quarters = parts.permute(1, 2, 0).reshape(ROWS, COLUMNS, 2, 2)
    left_half, right_half = quarters.split()
    first, second = (left_half + right_half).split()
    return first + second


@triton.jit(do_not_specialize=["splits"])
def decode(
    queries: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    mask: tl.tensor | None,
    out: tl.tensor,
    length: tl.tensor,
    splits: tl.tensor,
    query_strides: _Heads,
    key_strides: _Heads,
    key_scale_strides: _Heads,
    value_strides: _Heads,
    value_scale_strides: _Heads,
    mask_batch_stride: tl.tensor,
    mask_head_stride: tl.tensor,
    softmax_scale: tl.tensor,
    layout: _Layout,
    shape: _Shape,
    IS_SPLIT: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """With IS_SPLIT, `out` takes [head, split, head size] results in float32, and after them their log masses."""
    await_inputs(DEPENDENT_LAUNCH)
    TILE: tl.constexpr = shape.warps * shape.step
    split, first_row = tl.program_id(0) % splits, tl.program_id(0) // splits * layout.rows
    batch, head = (first_row // layout.heads).to(tl.int64), (first_row % layout.heads).to(tl.int64)
    key_head = (first_row % layout.heads // layout.heads_per_key).to(tl.int64)
    row, column = tl.arange(0, shape.rows)[:, None], tl.arange(0, shape.width)[None, :]
    cache = (
        keys + batch * key_strides.batch + key_head * key_strides.head,
        key_scales + batch * key_scale_strides.batch + key_head * key_scale_strides.head,
        values + batch * value_strides.batch + key_head * value_strides.head,
        value_scales + batch * value_scale_strides.batch + key_head * value_scale_strides.head,
    )

    queries += batch * query_strides.batch + (head + row) * query_strides.head + column * layout.query_step
    inside = (row < layout.rows) & (column < shape.head_size)
    query = tl.load(queries, inside, other=0.0)
    if mask is not None:
        mask += batch * mask_batch_stride + head * mask_head_stride
        first, last, is_unbroken = _visible_range(mask, length, split, splits, layout, shape)
    query = query.to(tl.float32)
    exponent = tl.minimum(tl.maximum(_exponent(tl.max(tl.abs(query), 1, keep_dims=True)), -126), 126)
    query = (query * _power_of_two(-exponent)).to(tl.float16)  # Its largest element is now between 1 and 2.
    query = tl.broadcast_to(query[None, :, :], (shape.warps, shape.rows, shape.width))
    query_scale = (_power_of_two(exponent) * (softmax_scale * _LOG2_E))[None, :, :]

    if mask is None:
        walk = (split * TILE, 0, length - 1, splits * TILE)
        result, log_mass = _attend(query, query_scale, cache, None, walk, layout, shape)
    else:
        walk = (first // TILE * TILE, first, last, splits * TILE)
        if is_unbroken:  # As under padding or a window. The loads then need not wait for the mask.
            result, log_mass = _attend(query, query_scale, cache, None, walk, layout, shape)
        else:
            result, log_mass = _attend(query, query_scale, cache, mask, walk, layout, shape)

    place = (first_row + row).to(tl.int64) * splits + split
    tl.store(out + place * shape.head_size + column, result.to(out.dtype.element_ty), inside)
    if IS_SPLIT:
        places = tl.num_programs(0).to(tl.int64) * layout.rows
        tl.store(out + places * shape.head_size + place, log_mass, row < layout.rows)


def plan_decode(
    query: torch.Tensor, cache: tuple[torch.Tensor, ...], mask: torch.Tensor | None, scale: float, gpu: Gpu | None
) -> Callable[..., None]:
    """A launch for tensors laid out like these, that takes (query, *cache, mask, contiguous out).

    `cache` is the keys' codes and scales, then the values'. Scales and mask may have dimensions of 1 that broadcast.
    """
    batch, heads, _, head_size = query.shape
    _, key_heads, length, _ = cache[0].shape
    mask_batch, mask_head, _, mask_step = (0, 0, 0, 0) if mask is None else _broadcast_strides(mask)
    heads_per_key = heads // key_heads
    rows = 1 if mask_head else max(n for n in range(1, tiles.MOST_ROWS + 1) if heads_per_key % n == 0)
    groups = batch * heads // rows
    tile = tiles.for_decode(groups, length, head_size, gpu)
    steps = query.stride(3), *(_broadcast_strides(part)[2] for part in cache), mask_step
    hidden_bias = torch.finfo(mask.dtype).min if mask is not None and mask.is_floating_point() else 0.0
    layout = _Layout._make([*steps, hidden_bias, heads, heads_per_key, rows])
    width = max(32, triton.next_power_of_2(head_size))
    constants = tile.warps, tiles.padded_rows(rows, gpu), tile.step, head_size, width, tile.stages, tile.scanned
    names = "query", "key", "key_scale", "value", "value_scale"
    head_strides: dict[str, Any] = {
        f"{name}_strides": _Heads(*_broadcast_strides(part)[:2])
        for name, part in zip(names, (query, *cache), strict=True)
    }
    attend = Launch(
        decode,
        groups * tile.splits,
        gpu,
        warps=tile.warps,
        length=length,
        splits=tile.splits,
        **head_strides,
        mask_batch_stride=mask_batch,
        mask_head_stride=mask_head,
        softmax_scale=scale,
        layout=layout,
        shape=_Shape._make(map(tl.constexpr, (*constants, gpu is not None and not gpu.is_amd))),
        IS_SPLIT=tile.splits > 1,
    )
    return with_combine(attend, batch * heads, head_size, tile.splits, gpu)


def _broadcast_strides(tensor: torch.Tensor) -> list[int]:
    return [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
