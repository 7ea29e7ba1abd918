"""The norms and RoPE of queries and keys, rounded where transformers rounds."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ...core.hardware import Gpu
from ..launch import Launch, await_inputs
from ..prologues import normalized, rounded
from .operands import Heads, RotaryInputs

_ROWS = tl.constexpr(8)  # Heads in a program.


class Rotary(NamedTuple):
    """`Heads` as a kernel argument."""

    eps: float
    angle_stride: int  # Between tokens.
    factor_stride: int
    queries: tl.constexpr
    keys: tl.constexpr
    size: tl.constexpr
    width: tl.constexpr  # The head size, padded.
    rotated: tl.constexpr
    run: tl.constexpr  # So many neighbouring elements have neighbouring partners.
    norm: tl.constexpr
    is_norm_over_heads: tl.constexpr
    is_interleaved: tl.constexpr


def rotary_of(heads: Heads, inputs: RotaryInputs) -> Rotary:
    rotated = 0 if inputs.cos is None else inputs.cos.shape[1]
    strides = [0 if part is None else part.stride(0) for part in (inputs.cos, inputs.query_factor)]
    kind, eps = (heads.norm.kind, heads.norm.eps) if heads.norm else ("", 0.0)
    run = 1 if heads.is_interleaved else math.gcd(rotated // 2, heads.size, 8)
    constants = *heads[:3], max(16, triton.next_power_of_2(heads.size)), rotated, run, kind, *heads[4:]
    return Rotary._make([eps, *strides, *map(tl.constexpr, constants)])


@triton.jit
def _mean_square(row: tl.tensor, ELEMENTS: tl.constexpr) -> tl.tensor:
    squares = tl.zeros((2048,), tl.float32)
    for start in tl.static_range(0, ELEMENTS, 2048):
        column = start + tl.arange(0, 2048)
        values = tl.load(row + column, column < ELEMENTS, other=0.0).to(tl.float32)
        squares += values * values
    return tl.sum(squares) / ELEMENTS


@triton.jit
def rotated_heads(
    qkv: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    has_head: tl.tensor,
    inputs: RotaryInputs,
    rotary: Rotary,
    IS_QUERY: tl.constexpr,
) -> tl.tensor:
    """Some heads of one token's queries or keys, as float32 [head, element] with zeros for padding."""
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    HALF: tl.constexpr = rotary.rotated // 2
    row = qkv + token * ((rotary.queries + 2 * rotary.keys) * rotary.size)
    if not IS_QUERY:
        row += rotary.queries * rotary.size
    element = tl.arange(0, rotary.width)
    if rotary.is_interleaved:
        is_first, partner, angle = element % 2 == 0, element ^ 1, element // 2
    else:
        is_first, partner, angle = element < HALF, tl.where(element < HALF, element + HALF, element - HALF), element
        partner = tl.max_contiguous(tl.multiple_of(partner, rotary.run), rotary.run)
    has_element, is_rotated = (element < rotary.size)[None, :], (element < rotary.rotated)[None, :]
    element, partner, angle = element[None, :], partner[None, :], token * rotary.angle_stride + angle[None, :]

    values = tl.load(row + head * rotary.size + element, has_head & has_element, other=0.0).to(tl.float32)
    partners = tl.load(row + head * rotary.size + partner, has_head & is_rotated, other=0.0).to(tl.float32)
    if rotary.norm != "":
        weights = inputs.query_weight if IS_QUERY else inputs.key_weight
        if rotary.is_norm_over_heads:
            variance = _mean_square(row, (rotary.queries if IS_QUERY else rotary.keys) * rotary.size) + rotary.eps
            weights += tl.where(has_head, head, 0) * rotary.size
        else:
            variance = tl.sum(values * values, 1, keep_dims=True) / rotary.size + rotary.eps
        values = normalized(values, tl.load(weights + element, has_element, other=0.0), variance, rotary.norm, DTYPE)
        partners = normalized(partners, tl.load(weights + partner, is_rotated, other=0.0), variance, rotary.norm, DTYPE)
    if inputs.cos is not None:
        ANGLE: tl.constexpr = inputs.cos.dtype.element_ty
        cos = tl.load(inputs.cos + angle, is_rotated, other=1.0).to(tl.float32)
        sin = tl.load(inputs.sin + angle, is_rotated, other=0.0).to(tl.float32)
        turned = partners * tl.where(is_first[None, :], -sin, sin)
        values = rounded(rounded(values * cos, ANGLE) + rounded(turned, ANGLE), DTYPE)
    if IS_QUERY and inputs.query_factor is not None:
        values = rounded(values * tl.load(inputs.query_factor + token * rotary.factor_stride).to(tl.float32), DTYPE)
    return values


@triton.jit(do_not_specialize=["tokens", "room", "capacity"])
def rotate(
    qkv: tl.tensor,
    inputs: RotaryInputs,
    out: tl.tensor,
    keys: tl.tensor | None,
    values: tl.tensor | None,
    tokens: tl.tensor,
    room: tl.tensor,
    capacity: tl.tensor,
    rotary: Rotary,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """`out` is like `qkv`, with `room` tokens in each sequence. An empty cache may get the keys and values too."""
    QUERY_PARTS: tl.constexpr = (rotary.queries + _ROWS - 1) // _ROWS
    PARTS: tl.constexpr = QUERY_PARTS + (rotary.keys + _ROWS - 1) // _ROWS
    WIDTH: tl.constexpr = (rotary.queries + 2 * rotary.keys) * rotary.size
    await_inputs(DEPENDENT_LAUNCH)
    token, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    sequence, position = tl.program_id(0) // PARTS // tokens, tl.program_id(0) // PARTS % tokens
    element = tl.arange(0, rotary.width)[None, :]
    out += (sequence.to(tl.int64) * room + position) * WIDTH
    if part < QUERY_PARTS:
        head = part * _ROWS + tl.arange(0, _ROWS)[:, None]
        query = rotated_heads(qkv, token, head, head < rotary.queries, inputs, rotary, True)
        tl.store(out + head * rotary.size + element, query, (head < rotary.queries) & (element < rotary.size))
    else:
        head = (part - QUERY_PARTS) * _ROWS + tl.arange(0, _ROWS)[:, None]
        inside = (head < rotary.keys) & (element < rotary.size)
        key_place = (rotary.queries + head) * rotary.size + element
        value = tl.load(qkv + token * WIDTH + key_place + rotary.keys * rotary.size, inside)
        key = rotated_heads(qkv, token, head, head < rotary.keys, inputs, rotary, False)
        tl.store(out + key_place, key, inside)
        tl.store(out + key_place + rotary.keys * rotary.size, value, inside)
        if keys is not None:
            slot = (sequence.to(tl.int64) * rotary.keys + head) * capacity + position
            tl.store(keys + slot * rotary.size + element, key, inside)
            tl.store(values + slot * rotary.size + element, value, inside)


def plan_rotate(
    batch: int, tokens: int, room: int, capacity: int, heads: Heads, inputs: RotaryInputs, gpu: Gpu | None
) -> Launch:
    """A launch that takes (qkv, inputs, out, keys, values), of which all but the inputs are contiguous."""
    programs = batch * tokens * (triton.cdiv(heads.queries, _ROWS.value) + triton.cdiv(heads.keys, _ROWS.value))
    rotary = rotary_of(heads, inputs)
    return Launch(rotate, programs, gpu, warps=2, tokens=tokens, room=room, capacity=capacity, rotary=rotary)
