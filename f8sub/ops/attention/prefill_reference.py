"""Attention for many queries with both products in float8, in plain torch. It defines the rounding for the kernels.

A score's error grows with the terms of its sum, and softmax turns that error into a factor. So q and k are first made
as small as they can be without changing the result:

1. The keys lose their mean, which moves all scores of a row alike.
2. The queries lose theirs. Its product with each key returns as a float32 bias.
3. Each channel is scaled up in one and down in the other, until it is equally large in both.
4. Both are rotated, which spreads a large channel over the others. Without step 3, this can make the error larger.

Any mean and any gain leave the result the same, so a sample of the tokens will do. Then q has a scale for each token,
and k and v one for each block of keys.

No exponential is taken of a score. Read as an integer, an e4m3 code is nearly the logarithm of its value, so a score
that is rounded to whole steps *is* its probability's code. The denominator sums those same rounded probabilities.

The errors of many keys average out, but that of a sink token, which takes most of a row, does not. So each head's
*sink*, the key with the highest bias, stays out of float8.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import numerics
from ...core.grid import WHOLE, Axis
from ...core.specs import ScaleRule
from ...kernels.attention.prefill.operands import (
    ABSORBING,
    CODES,
    HIGHEST_PEAK,
    KEY_BLOCK,
    LOWEST_PEAK,
    PEAK_CODE,
    PEAK_WEIGHT,
    QUIETEST_CHANNEL,
    SAMPLE,
    STEPS_PER_DOUBLING,
    STEPS_PER_UNIT,
    Problem,
)


class _Prepared(NamedTuple):
    """Each is float32, and [batch, key heads, heads of a group or 1, ...]. The first three have been through float8."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor
    sink: Tensor  # This one holds indices of keys.
    sink_scores: Tensor
    sink_value: Tensor


def attention(
    query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None, diagonal: int | None, scale: float
) -> Tensor:
    """The arguments are those of the op in `prefill.py`."""
    problem = Problem.of(query, key, diagonal, scale)
    queries, keys = problem.queries, problem.keys
    if not keys or not query.numel():
        return torch.zeros_like(query)
    query_at, key_at = torch.arange(queries, device=query.device), torch.arange(keys, device=query.device)
    last_seen = (torch.full_like(query_at, keys - 1) if diagonal is None else query_at + diagonal)[:, None]
    mask = _in_steps(key_mask, key)[:, :, None, None, :keys]
    is_kept = mask != -math.inf
    sees = is_kept.any(-1, keepdim=True) & (is_kept.int().argmax(-1, keepdim=True) <= last_seen)
    q, k, v, bias, sink, sink_scores, sink_value = _prepared(problem, query, key, value, mask, sees)

    peak = torch.where(sink <= last_seen, sink_scores, -math.inf)
    total = torch.full_like(peak, PEAK_WEIGHT)
    out = sink_value.double() * total  # The kernels keep a unit beside their sums, which gives them the same range.
    for start in range(0, keys, KEY_BLOCK):
        block = slice(start, start + KEY_BLOCK)
        scores = torch.where(key_at[block] <= last_seen, q @ k[..., block, :].mT + bias[..., block], -math.inf)
        # Under the row's running peak, one high score would round the probabilities of all later keys to zero.
        block_peak = scores.amax(-1, keepdim=True).clamp(min=LOWEST_PEAK).ceil()
        codes = (scores.double() + (PEAK_CODE - block_peak)).round().clamp(min=0).nan_to_num(PEAK_CODE + 1)
        probabilities = codes.to(torch.uint8).view(CODES).double()
        new_peak = torch.maximum(peak, block_peak)
        before, now = (((steps - new_peak) / STEPS_PER_DOUBLING).exp2() for steps in (peak, block_peak))
        # A kernel must add this in float32 too: a tensor core's own sum drifts over a long run of one sign.
        out = out * before + probabilities @ v[..., block, :].double() * now
        peak, total = new_peak, total * before + probabilities.sum(-1, keepdim=True).float() * now
    largest = torch.finfo(query.dtype).max
    out = torch.where(peak < HIGHEST_PEAK, out / total, math.nan).clamp(-largest, largest)
    return torch.where(sees, out, 0)[..., : problem.head_size].flatten(1, 2).to(query.dtype)


def _in_steps(key_mask: Tensor | None, key: Tensor) -> Tensor:
    if key_mask is None:
        return key.new_zeros(key.shape[:3], dtype=torch.float32)
    if key_mask.dtype == torch.bool:
        return torch.where(key_mask, 0.0, -math.inf).float().expand(key.shape[:3])
    steps = (key_mask.float() * STEPS_PER_UNIT).clamp(min=ABSORBING)
    return torch.where(key_mask == -math.inf, -math.inf, steps).expand(key.shape[:3])


def _prepared(problem: Problem, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, sees: Tensor) -> _Prepared:
    """Padding may hold anything, so a query that sees no key and a key that no query sees move no mean or scale."""
    padding = 0, problem.width - problem.head_size
    q = F.pad(query.float(), padding).unflatten(1, (problem.key_heads, -1))
    k, v = (F.pad(states[:, :, None, : problem.keys].float(), padding) for states in (key, value))
    q, query_mean, query_power = _centred(q, sees, query.dtype)
    k, _, key_power = _centred(k, ~(mask.mT <= ABSORBING), key.dtype)
    v = torch.where(mask.mT == -math.inf, 0, v)
    to_steps = problem.scale * STEPS_PER_UNIT
    bias = query_mean @ k.mT * to_steps + mask
    sink = bias.nan_to_num(-math.inf, math.inf, -math.inf).argmax(-1, keepdim=True)
    gain = (_relative(key_power) / _relative(query_power.sum(2, keepdim=True))).sqrt().sqrt()
    gain = torch.where(gain > 0, gain, 1)  # A lone query or key has no power left.
    q, k = (q * gain).bfloat16().float(), (k * (1 / gain)).bfloat16().float()
    return _Prepared(
        _rounded(_rotated(q), 1) * (to_steps / problem.width),
        _rounded(_rotated(k), KEY_BLOCK),
        _rounded(v, KEY_BLOCK, ScaleRule(rounds_up=True)),
        bias.scatter(-1, sink, -math.inf),
        sink,
        q @ k.take_along_dim(sink, -2).mT * to_steps + bias.take_along_dim(sink, -1),
        v.take_along_dim(sink, -2),
    )


def _centred(tokens: Tensor, is_used: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens without their mean, that mean as `dtype` holds it, and the power that each channel has left.

    The sample is spread evenly from the last token in use to the first. A number that is not finite stays out of it.
    """
    last = is_used.shape[-2] - 1 - is_used.flip(-2).int().argmax(-2, keepdim=True)
    span = last + 1 - is_used.int().argmax(-2, keepdim=True)
    draw = torch.arange(SAMPLE, device=tokens.device)[:, None]
    places = (last - draw * span.clamp(min=SAMPLE) // SAMPLE).clamp(min=0)
    sample = tokens.take_along_dim(places, -2)
    counts = (draw < span) & is_used.take_along_dim(places, -2) & sample.isfinite()
    share = 1 / counts.sum(-2, keepdim=True).clamp(min=1).float()
    mean = torch.where(counts, sample * share, 0).sum(-2, keepdim=True).to(dtype).float()
    power = torch.where(counts, sample - mean, 0).square().sum(-2, keepdim=True) * share
    return torch.where(is_used, tokens - mean, 0), mean, power


def _relative(power: Tensor) -> Tensor:
    return power / power.mean(-1, keepdim=True) + QUIETEST_CHANNEL


def _rotated(tokens: Tensor) -> Tensor:
    """Hadamard's rotation without its factor, so that bfloat16 holds it exactly."""
    signs = tokens.new_ones(1, 1)
    while len(signs) < tokens.shape[-1]:
        signs = torch.kron(tokens.new_tensor([[1, 1], [1, -1]]), signs)
    return tokens @ signs


def _rounded(values: Tensor, tokens: int, rule: ScaleRule = numerics.PLAIN_RULE) -> Tensor:
    axes = Axis(1), Axis(1), Axis(1), Axis(tokens), Axis(WHOLE)
    return numerics.dequantize(*numerics.quantize(values, axes, CODES, rule), axes)
