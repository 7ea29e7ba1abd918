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


@triton.jit
def rotate(
    qkv: tl.tensor, inputs: RotaryInputs, out: tl.tensor, rotary: Rotary, DEPENDENT_LAUNCH: tl.constexpr
) -> None:
    """`out` has a token's queries and then its keys."""
    QUERY_PARTS: tl.constexpr = (rotary.queries + _ROWS - 1) // _ROWS
    PARTS: tl.constexpr = QUERY_PARTS + (rotary.keys + _ROWS - 1) // _ROWS
    await_inputs(DEPENDENT_LAUNCH)
    token, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    element = tl.arange(0, rotary.width)[None, :]
    out += token * ((rotary.queries + rotary.keys) * rotary.size)
    if part < QUERY_PARTS:
        head = part * _ROWS + tl.arange(0, _ROWS)[:, None]
        values = rotated_heads(qkv, token, head, head < rotary.queries, inputs, rotary, True)
        tl.store(out + head * rotary.size + element, values, (head < rotary.queries) & (element < rotary.size))
    else:
        head = (part - QUERY_PARTS) * _ROWS + tl.arange(0, _ROWS)[:, None]
        values = rotated_heads(qkv, token, head, head < rotary.keys, inputs, rotary, False)
        place = (rotary.queries + head) * rotary.size + element
        tl.store(out + place, values, (head < rotary.keys) & (element < rotary.size))


def plan_rotate(tokens: int, heads: Heads, inputs: RotaryInputs, gpu: Gpu | None) -> Launch:
    """A launch that takes (contiguous qkv, inputs, contiguous out)."""
    parts = triton.cdiv(heads.queries, _ROWS.value) + triton.cdiv(heads.keys, _ROWS.value)
    return Launch(rotate, tokens * parts, gpu, warps=2, rotary=rotary_of(heads, inputs))
