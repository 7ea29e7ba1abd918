"""Float8 attention in plain Triton. A program takes a tile of one head's queries through all the keys that it sees."""

import torch
import triton
import triton.language as tl

from ....core.hardware import Gpu
from ...launch import Launch, await_inputs
from . import operands, softmax
from .operands import Factors, Problem
from .sample import HIDDEN, Heads, Strides, head_start, heads_of

_KEY_BLOCK = tl.constexpr(operands.KEY_BLOCK)
_PEAK_CODE = tl.constexpr(operands.PEAK_CODE)
_TILE = tl.constexpr(64)


@triton.jit
def _probabilities(scores: tl.tensor, peak: tl.tensor) -> tl.tensor:
    steps = tl.maximum(scores + (0.5 - peak + _PEAK_CODE)[:, None], 0.0, propagate_nan=tl.PropagateNan.ALL)
    return tl.where(steps < _PEAK_CODE + 1, steps, _PEAK_CODE + 1).to(tl.uint8).to(tl.float8e4nv, bitcast=True)


@triton.jit(do_not_specialize=["queries", "blocks", "diagonal"])
def portable_attention(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    bias: tl.tensor,
    factors: Factors,
    out: tl.tensor,
    out_strides: Strides,
    heads: Heads,
    queries: tl.tensor,
    blocks: tl.tensor,
    diagonal: tl.tensor | None,
    LARGEST: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT_LAUNCH)
    tiles = tl.cdiv(queries, _TILE)
    head, first = tl.program_id(0) // tiles, (tiles - 1 - tl.program_id(0) % tiles) * _TILE  # The longest come first.
    key_head, token = head // heads.group, first + tl.arange(0, _TILE)
    place, channel = tl.arange(0, _KEY_BLOCK), tl.arange(0, heads.width)
    row = head * queries + tl.minimum(token, queries - 1)
    q, q_scale = tl.load(query + row.to(tl.int64)[:, None] * heads.width + channel), tl.load(factors.rows + 2 * row)
    seen = blocks
    if diagonal is not None:
        seen = tl.minimum(blocks, tl.cdiv(tl.maximum(first + _TILE + diagonal, 0), _KEY_BLOCK))

    rows, sums = softmax.no_keys(tl.zeros((_TILE,), tl.float32)), tl.zeros((_TILE, heads.width), tl.float32)
    for block in range(seen):
        index = key_head * blocks + block
        first_code = index.to(tl.int64) * (_KEY_BLOCK * heads.width)
        scores = tl.dot(q, tl.load(key + first_code + place[None, :] * heads.width + channel[:, None]))
        scores *= (q_scale * tl.load(factors.blocks + 2 * index))[:, None]
        scores += tl.load(bias + (head * blocks + block) * _KEY_BLOCK + place)[None, :]
        if diagonal is not None:
            scores = tl.where((place + block * _KEY_BLOCK - diagonal)[None, :] <= token[:, None], scores, HIDDEN)
        peak = softmax.peak_of(scores)
        p = _probabilities(scores, peak)
        rows = softmax.with_total(rows, peak, tl.sum(p.to(tl.float32), 1))
        rows, factor = softmax.with_unit(rows, peak, tl.load(factors.blocks + 2 * index + 1))
        v = tl.load(value + first_code + channel[None, :] * _KEY_BLOCK + place[:, None])
        # Triton would move a plain addition into the tensor core, whose sum drifts.
        sums = tl.fma(sums, factor[:, None], tl.dot(p, v))

    sink = tl.load(factors.rows + 2 * row + 1), tl.load(factors.sink_value + head.to(tl.int64) * heads.width + channel)
    result = softmax.finished(sums, rows, sink[0], sink[1], token >= tl.load(factors.first_seeing + key_head), LARGEST)
    start = head_start(out, out_strides, head, heads.per_sequence * heads.group)
    is_inside = (token < queries)[:, None] & (channel < heads.size)[None, :]
    tl.store(start + token.to(tl.int64)[:, None] * out_strides.token + channel, result, is_inside)


def plan_attention(problem: Problem, out: torch.Tensor, gpu: Gpu | None) -> tuple[str, Launch]:
    """A launch that takes the four codes, the factors, and an output like `out`."""
    launch = Launch(
        portable_attention,
        problem.batch * problem.heads * triton.cdiv(problem.queries, _TILE.value),
        gpu,
        warps=4 if problem.width <= 128 else 8,
        stages=2 if problem.width <= 128 else 1,
        out_strides=Strides(*out.stride()),
        heads=heads_of(problem),
        queries=problem.queries,
        blocks=problem.blocks,
        diagonal=problem.diagonal,
        LARGEST=torch.finfo(out.dtype).max,
    )
    return "portable attention on float8 tensor cores", launch
