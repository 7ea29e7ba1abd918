"""Attention for many queries with both products in float8, in plain torch. It defines the rounding for a kernel.

A score's error grows with the terms of its sum, and softmax turns that error into a factor. So q and k are first made
as small as they can be without changing the result:

1. The keys lose their mean, which moves all scores of a row alike.
2. The queries lose theirs. Its product with each key returns as a float32 bias.
3. Each channel is scaled up in one and down in the other, until it is equally large in both.
4. Both are rotated, which spreads a large channel over the others. Without step 3, this can make the error larger.

Then q has a scale for each token, k for each block of keys, and v for each channel.

The errors of many keys average out, but that of a sink token, which takes most of a row, does not. So each head's
*sink*, the key with the highest bias, stays in float32 and starts the sums.
"""

import math
from typing import NamedTuple

import torch

from ...core import numerics
from ...core.grid import WHOLE, Axis

KEY_BLOCK = 128
_CODES = torch.float8_e4m3fn
_LARGEST_PROBABILITY = 256.0  # This is the code of a block's peak: the last power of two in e4m3.
_QUIETEST_CHANNEL = 1e-6  # No channel counts as having less than this part of the mean power.


class _Prepared(NamedTuple):
    """Each is float32, and [batch, key heads, heads of a group or 1, ...]. The first three have been through float8."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    bias: torch.Tensor
    sink: torch.Tensor  # This one holds indices of keys.
    sink_scores: torch.Tensor
    sink_value: torch.Tensor


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    kept: torch.Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> torch.Tensor:
    """q, k and v are [batch, heads, tokens, head size], and `kept` is [batch, keys], false where a key is padding.

    As in SDPA, a causal query sees the keys up to its own index, and one that sees no key gives zeros.
    """
    batch, heads, queries, head_size = query.shape
    keys = key.shape[2]
    if not keys:
        return query.new_zeros(batch, heads, queries, value.shape[-1])
    query_at, key_at = torch.arange(queries, device=query.device), torch.arange(keys, device=query.device)
    last_seen = (query_at if is_causal else torch.full_like(query_at, keys - 1))[:, None]
    is_seen = (key_at < (queries if is_causal else keys)).expand(batch, -1)
    is_seen = (is_seen if kept is None else is_seen & kept)[:, None, None, None]
    sees = is_seen.any(-1, keepdim=True) & (is_seen.int().argmax(-1, keepdim=True) <= last_seen)
    scale = head_size**-0.5 if scale is None else scale
    q, k, v, bias, sink, sink_scores, sink_value = _prepared(query.float() * scale, key, value, sees, is_seen.mT)

    lowest = torch.finfo(torch.float32).min  # With -inf as its peak, a row that is all hidden would give NaN.
    sees_sink = sees & (sink <= last_seen)
    peak, total = torch.where(sees_sink, sink_scores, lowest), sees_sink * _LARGEST_PROBABILITY
    out = total * sink_value
    for start in range(0, keys, KEY_BLOCK):
        block = slice(start, start + KEY_BLOCK)
        is_visible = is_seen[..., block] & (key_at[block] <= last_seen) & (key_at[block] != sink)
        scores = torch.where(is_visible, q @ k[..., block, :].mT + bias[..., block], -math.inf)
        # Under the row's running peak, one sink token would round the probabilities of all later keys to zero.
        block_peak = scores.amax(-1, keepdim=True).clamp(min=lowest)
        probabilities = (scores - block_peak).exp() * _LARGEST_PROBABILITY
        new_peak = torch.maximum(peak, block_peak)
        before, now = (peak - new_peak).exp(), (block_peak - new_peak).exp()
        # A kernel must add this in float32 too: a tensor core's own sum drifts over a long run of one sign.
        out = out * before + probabilities.to(_CODES).float() @ v[..., block, :] * now
        peak, total = new_peak, total * before + probabilities.sum(-1, keepdim=True) * now
    return torch.where(sees, numerics.saturated(out / total, query.dtype), 0).flatten(1, 2)


def _prepared(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sees: torch.Tensor, is_seen: torch.Tensor
) -> _Prepared:
    """Padding may hold anything, so a query that sees no key and a key that no query sees move no mean or scale."""
    q, query_mean, query_power = _centred(query.unflatten(1, (key.shape[1], -1)), sees)
    k, _, key_power = _centred(key.float()[:, :, None], is_seen)
    v = torch.where(is_seen, value.float()[:, :, None], 0)
    bias = query_mean @ k.mT
    sink = torch.where(is_seen.mT, bias, -math.inf).argmax(-1, keepdim=True)
    gain = (_floored(key_power) / _floored(query_power.mean(2, keepdim=True))) ** 0.25
    gain = torch.where(gain.isfinite() & (gain > 0), gain, 1)  # A lone query or key has no power left.
    return _Prepared(
        _rounded(_rotated(q * gain), Axis(1), Axis(WHOLE)),
        _rounded(_rotated(k / gain), Axis(KEY_BLOCK), Axis(WHOLE)),
        _rounded(v, Axis(WHOLE), Axis(1)),
        bias,
        sink,
        (q + query_mean) @ k.take_along_dim(sink, -2).mT,
        v.take_along_dim(sink, -2),
    )


def _centred(tokens: torch.Tensor, is_used: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the tokens without their mean, that mean, and the power that each channel has left.

    A token that is not finite counts toward neither, so that it does not spoil the others.
    """
    counts = is_used & tokens.isfinite().all(-1, keepdim=True)
    count = counts.sum(-2, keepdim=True).clamp(min=1)
    mean = torch.where(counts, tokens / count, 0).sum(-2, keepdim=True)
    centred = torch.where(is_used, tokens - mean, 0)
    return centred, mean, torch.where(counts, centred.square() / count, 0).sum(-2, keepdim=True)


def _floored(power: torch.Tensor) -> torch.Tensor:
    return power + _QUIETEST_CHANNEL * power.mean(-1, keepdim=True)


def _rotated(tokens: torch.Tensor) -> torch.Tensor:
    """Apply Hadamard's rotation to runs of channels, as long as the largest power of two in the head size."""
    run = tokens.shape[-1] & -tokens.shape[-1]
    signs = tokens.new_ones(1, 1)
    while len(signs) < run:
        signs = torch.kron(tokens.new_tensor([[1, 1], [1, -1]]), signs)
    return (tokens.unflatten(-1, (-1, run)) @ (signs * run**-0.5)).flatten(-2)


def _rounded(values: torch.Tensor, tokens: Axis, channels: Axis) -> torch.Tensor:
    axes = Axis(1), Axis(1), Axis(1), tokens, channels
    return numerics.dequantize(*numerics.quantize(values, axes, _CODES), axes)
