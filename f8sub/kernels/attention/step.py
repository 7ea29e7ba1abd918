"""All of a decoding step between a layer's two attention products: norms, RoPE, the append, and attention.

The kernel finds the cache, its length and its mask through a table in device memory. One CUDA graph therefore serves
caches of every length, wherever they lie. Sequences beyond the table's batch size repeat the last one.

A program serves the query heads that share a head of keys, over one *split* of the cached tokens. The first split also
appends the new token, and attends to it from its registers.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...core.hardware import Gpu
from ...core.specs import ScaleRule
from ..launch import Launch, await_inputs, prefetch, triton_dtype
from ..prologues import rounded
from ..scaling import Rule, in_code_units, kernel_rule, magnitude_bits, scale_for
from . import tiles
from .merge import LOWEST, inverse, with_combine
from .operands import RotaryInputs, StaticScales, StepSettings
from .rotary import Rotary, rotary_of, rotated_heads

_LOG2_E = tl.constexpr(1.4426950408889634)


class _Scores(NamedTuple):
    scale: float
    soft_cap: float
    is_capped: tl.constexpr


class _Shape(NamedTuple):
    rows: tl.constexpr  # The query heads of a program, padded.
    step: tl.constexpr  # Keys.
    stages: tl.constexpr
    stored_bytes: tl.constexpr  # Of an element of the cache.
    query_scale_stride: tl.constexpr  # Of the static scales.
    key_scale_stride: tl.constexpr
    value_scale_stride: tl.constexpr


@triton.jit
def _pointer(table: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(table).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def _in_log2_units(products: tl.tensor, scores: _Scores) -> tl.tensor:
    scaled = products * scores.scale
    if scores.is_capped:
        scaled = scores.soft_cap * (1.0 - 2.0 / (1.0 + tl.exp(2.0 * scaled / scores.soft_cap)))
    return scaled * _LOG2_E


@triton.jit
def _encoded(values: tl.tensor, static: tl.tensor | None, index: tl.tensor, rule: Rule, CODE: tl.constexpr) -> tl.tuple:
    """The codes of [head, element] and a scale for each head, as in `append`."""
    if static is None:
        scale = scale_for(tl.max(magnitude_bits(values), 1, keep_dims=True), rule)
    else:
        scale = tl.load(static + index)
    return in_code_units(values, scale, rule, static is not None).to(CODE), scale


@triton.jit(do_not_specialize=["splits", "window"])
def attend_step(
    qkv: tl.tensor,
    inputs: RotaryInputs,
    static: StaticScales,
    header: tl.tensor,
    address: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    window: tl.tensor,
    warmed_keys: tl.tensor,
    rotary: Rotary,
    scores: _Scores,
    rule: Rule,
    shape: _Shape,
    STORED: tl.constexpr,
    IS_SPLIT: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """With IS_SPLIT, `out` takes what `combine` reads. The kernel just before must not write the table."""
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    SIZE: tl.constexpr = rotary.size
    GROUP: tl.constexpr = rotary.queries // rotary.keys
    IS_FLOAT8: tl.constexpr = shape.stored_bytes == 1
    split, group = tl.program_id(0) % splits, tl.program_id(0) // splits
    sequence, key_head = (group // rotary.keys).to(tl.int64), group % rotary.keys

    length, source = tl.load(header).to(tl.int32), tl.minimum(sequence, tl.load(header + 1) - 1)
    masked = tl.load(header + 3).to(tl.int32)
    mask = tl.load(header + 2).to(tl.pointer_type(tl.int32)) + source * masked
    capacity, origin = tl.load(address + 4).to(tl.int32), tl.load(address + 5).to(tl.int32)
    first_slot = (source * rotary.keys + key_head) * capacity
    keys = _pointer(address, STORED) + first_slot * SIZE
    values = _pointer(address + 1, STORED) + first_slot * SIZE
    key_scales = _pointer(address + 2, tl.float32) + first_slot
    value_scales = _pointer(address + 3, tl.float32) + first_slot
    oldest = tl.maximum(length + 1 - window, 0)
    share = tl.cdiv(tl.cdiv(length - oldest, splits), 16) * 16
    start = tl.minimum(oldest + split * share, length)
    end, start_slot = tl.minimum(start + share, length), (start - origin) % capacity
    if DEPENDENT_LAUNCH:  # The cached tokens do not depend on the product before, so they come while it ends.
        warmed = tl.minimum(tl.minimum(end - start, capacity - start_slot), warmed_keys)
        prefetch(keys + start_slot * SIZE, warmed * (SIZE * shape.stored_bytes))
        prefetch(values + start_slot * SIZE, warmed * (SIZE * shape.stored_bytes))
    await_inputs(DEPENDENT_LAUNCH)

    row, element = tl.arange(0, shape.rows)[:, None], tl.arange(0, rotary.width)[None, :]
    head, one, has_element = key_head * GROUP + row, key_head + tl.zeros((1, 1), tl.int32), element < SIZE
    query = rotated_heads(qkv, sequence, head, row < GROUP, inputs, rotary, True)
    key = rotated_heads(qkv, sequence, one, one >= 0, inputs, rotary, False)
    value_head = sequence * (rotary.queries + 2 * rotary.keys) + rotary.queries + rotary.keys + one
    value = tl.load(qkv + value_head * SIZE + element, has_element, other=0.0).to(tl.float32)

    slot, appends = (length - origin) % capacity + 0 * one, (split == 0) & (sequence == source)
    if IS_FLOAT8:
        if static.query is not None:
            own_head = tl.where(row < GROUP, head, 0) * shape.query_scale_stride
            query_codes, query_scale = _encoded(query, static.query, own_head, rule, STORED)
            query = rounded(query_codes.to(tl.float32) * query_scale, DTYPE)
        key_codes, key_scale = _encoded(key, static.key, one * shape.key_scale_stride, rule, STORED)
        value_codes, value_scale = _encoded(value, static.value, one * shape.value_scale_stride, rule, STORED)
        tl.store(key_scales + slot, key_scale, appends)
        tl.store(value_scales + slot, value_scale, appends)
        key, value = key_codes.to(tl.float32) * key_scale, value_codes.to(tl.float32) * value_scale
    else:
        key_codes, value_codes = key.to(DTYPE), value.to(DTYPE)
    tl.store(keys + slot * SIZE + element, key_codes, appends & has_element)
    tl.store(values + slot * SIZE + element, value_codes, appends & has_element)

    peak = tl.where(split == 0, _in_log2_units(tl.sum(query * key, 1, keep_dims=True), scores), LOWEST)
    mass = tl.where(split == 0, 1.0, tl.zeros((shape.rows, 1), tl.float32))
    total = tl.where(split == 0, value, tl.zeros((shape.rows, rotary.width), tl.float32))
    query = query.to(DTYPE)
    WEIGHT: tl.constexpr = tl.bfloat16 if IS_FLOAT8 and tl.float16 == DTYPE else DTYPE  # Scales need its range.
    for first in tl.range(start, end, shape.step, num_stages=shape.stages):
        token = first + tl.arange(0, shape.step)
        place, is_cached = token - start + start_slot, token < end
        place = tl.where(place < capacity, place, place - capacity).to(tl.int64)
        inside = is_cached[:, None] & has_element
        old_keys = tl.load(keys + place[:, None] * SIZE + element, inside, other=0.0).to(DTYPE)
        old_values = tl.load(values + place[:, None] * SIZE + element, inside, other=0.0).to(WEIGHT)
        is_shown = tl.load(mask + token, is_cached & (token < masked), other=0) != 0
        products = tl.dot(query, tl.trans(old_keys), input_precision="ieee")
        if IS_FLOAT8:
            products *= tl.load(key_scales + place, is_cached, other=0.0)[None, :]
        is_visible = is_cached & (is_shown | (token >= masked))
        logits = tl.where(is_visible[None, :], _in_log2_units(products, scores), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        fade, weights = tl.exp2(peak - new_peak), tl.exp2(logits - new_peak)
        peak, mass = new_peak, mass * fade + tl.sum(weights, 1, keep_dims=True)
        if IS_FLOAT8:
            weights *= tl.load(value_scales + place, is_cached, other=0.0)[None, :]
        total = tl.dot(weights.to(WEIGHT), old_values, total * fade, input_precision="ieee")

    result = (sequence * rotary.queries + head) * splits + split
    tl.store(out + result * SIZE + element, total * inverse(mass), (row < GROUP) & has_element)
    if IS_SPLIT:
        results = tl.num_programs(0).to(tl.int64) * GROUP
        tl.store(out + results * SIZE + result, peak + tl.log2(mass), row < GROUP)


def plan_step(
    qkv: torch.Tensor,
    settings: StepSettings,
    inputs: RotaryInputs,
    static: StaticScales,
    stored: torch.dtype,
    gpu: Gpu | None,
) -> Callable[..., None]:
    """A launch that takes (contiguous qkv, inputs, static, header, address, contiguous out)."""
    heads, rotary = settings.heads, rotary_of(settings.heads, inputs)
    groups, row_bytes = len(qkv) * heads.keys, rotary.width.value * qkv.element_size()
    tile = tiles.for_step(groups, row_bytes, gpu)
    rows = max(16, triton.next_power_of_2(heads.queries // heads.keys))
    is_by_head = tuple(int(scales is not None and scales.numel() > 1) for scales in static)
    attend = Launch(
        attend_step,
        groups * tile.splits,
        gpu,
        warps=4,
        splits=tile.splits,
        window=settings.window or 2**31 - 1,
        warmed_keys=tile.warmed_keys,
        rotary=rotary,
        scores=_Scores(settings.scale, settings.soft_cap or 0.0, tl.constexpr(settings.soft_cap is not None)),
        rule=kernel_rule(ScaleRule(), stored if stored.itemsize == 1 else torch.float8_e4m3fn),
        shape=_Shape._make(map(tl.constexpr, (rows, tile.step, tile.stages, stored.itemsize, *is_by_head))),
        STORED=triton_dtype(stored),
        IS_SPLIT=tile.splits > 1,
    )
    return with_combine(attend, len(qkv) * heads.queries, heads.size, tile.splits, gpu)
