"""The cache's two ops in plain torch, for devices and layouts that the kernels do not serve."""

import math
from collections.abc import Sequence

import torch

from ...core import numerics
from ...core.grid import WHOLE, Axis

_KEYS_AT_ONCE = 1024  # So that the cache is never dense as a whole.
_ROWS = (Axis(1), Axis(1), Axis(1), Axis(WHOLE))


def hides(mask: torch.Tensor) -> torch.Tensor:
    return ~mask if mask.dtype == torch.bool else mask <= torch.finfo(mask.dtype).min


def decode(
    query: torch.Tensor,
    cache: Sequence[torch.Tensor],
    mask: torch.Tensor | None,
    scale: float,
    soft_cap: float | None = None,
) -> torch.Tensor:
    batch, heads, _, head_size = query.shape
    _, key_heads, length, value_size = cache[2].shape
    dtype = torch.promote_types(query.dtype, torch.float32)
    groups = query.to(dtype).reshape(batch, key_heads, -1, head_size) * scale
    mask = query.new_ones((), dtype=torch.bool) if mask is None else mask
    mask = mask.expand(batch, heads, 1, length).reshape(batch, key_heads, -1, length)
    hidden = hides(mask)
    parts = [slice(start, start + _KEYS_AT_ONCE) for start in range(0, length, _KEYS_AT_ONCE)]
    if query.is_cpu:  # Elsewhere, looking would wait for the device.
        parts = [part for part in parts if not hidden[..., part].all()]
    key_codes, key_scales, value_codes, value_scales = (tensor.expand(-1, -1, length, -1) for tensor in cache)

    scores = groups.new_zeros(hidden.shape) if mask.dtype == torch.bool else mask.to(dtype, copy=True)
    for part in parts:
        products = groups @ (key_codes[:, :, part].to(dtype) * key_scales[:, :, part]).mT
        scores[..., part] += products if soft_cap is None else torch.tanh(products / soft_cap) * soft_cap
    probabilities = scores.masked_fill_(hidden, -math.inf).softmax(-1).masked_fill_(hidden, 0)
    out = groups.new_zeros(*groups.shape[:3], value_size)
    for part in parts:
        values = value_codes[:, :, part].to(dtype) * value_scales[:, :, part]
        out += probabilities[..., part] @ values.masked_fill_(hidden[..., part].all(2)[..., None], 0)
    return out.view(batch, heads, 1, value_size).to(query.dtype)


def encoded(states: torch.Tensor, static: torch.Tensor | None, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and a scale for each token and head. `static` holds one scale, or one for each head."""
    return numerics.quantize(states, _ROWS, dtype, static_scale=None if static is None else static.view(-1, 1, 1))


def append(*tensors: torch.Tensor) -> None:
    keys, values, static_keys, static_values, slots, *cache = tensors
    if not len(slots):
        return
    # Selecting the tokens that fit would wait for the device, which a CUDA graph cannot. So the others repeat the write
    # of one that does; and if none does, they rewrite what a slot holds.
    fits = (slots >= 0) & (slots < cache[0].shape[2])
    tokens = torch.where(fits, torch.arange(len(slots), device=slots.device), fits.int().argmax())
    slots, any_fits = slots[tokens].clamp(0, cache[0].shape[2] - 1), fits.any()
    new = *encoded(keys, static_keys, cache[0].dtype), *encoded(values, static_values, cache[2].dtype)
    for stored, part in zip(cache, new, strict=True):
        stored, part = stored.view(torch.uint8), part.view(torch.uint8)
        stored[:, :, slots] = torch.where(any_fits, part[:, :, tokens], stored[:, :, slots])
