"""A decoding step from the joint q, k and v product to attention's output, with its append to the cache."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._torch import allocator
from ...core import hardware
from ...kernels.attention import tiles
from ...kernels.attention.operands import RotaryInputs, Slots, StaticScales, StepSettings
from .. import plans
from . import reference
from .rotary import rotate_in_torch, split_heads


class StepCache(NamedTuple):
    """One layer's cache at one step. The kernel reads the first two, which say where the others lie."""

    header: Tensor
    address: Tensor
    slots: Slots
    mask: Tensor | None


def _in_torch(
    settings: StepSettings, qkv: Tensor, inputs: RotaryInputs, static: StaticScales, cache: StepCache
) -> Tensor:
    """It reads the table on the host, so no CUDA graph can hold it."""
    heads, slots, origin = settings.heads, cache.slots, cache.address[5].item()
    length, batch = cache.header[:2].tolist()
    query, key, value = split_heads(rotate_in_torch(heads, qkv, inputs, None)[:batch], heads)
    tokens = torch.arange(max(0, length + 1 - (settings.window or length + 1)), length + 1, device=qkv.device)
    places, mask = (tokens - origin) % slots.keys.shape[2], None
    if cache.mask is not None:
        mask = F.pad(cache.mask, (0, length + 1 - cache.mask.shape[1]), value=1)[:, None, None, tokens] != 0

    if slots.key_scales is None or slots.value_scales is None:
        slots.keys[:, :, places[-1:]], slots.values[:, :, places[-1:]] = key, value
        out = _dense_attention(settings, query, slots.keys[:, :, places], slots.values[:, :, places], mask)
    else:
        parts = slots.keys, slots.key_scales, slots.values, slots.value_scales
        reference.append(key, value, static.key, static.value, places[-1:], *parts)  # type: ignore[arg-type]
        if static.query is not None:
            codes, scales = reference.encoded(query, static.query, slots.keys.dtype)
            query = (codes.float() * scales).to(query.dtype)
        seen = [part.view(torch.uint8)[:, :, places].view(part.dtype) for part in parts]
        out = reference.decode(query, seen, mask, settings.scale, settings.soft_cap)
    return out.reshape(batch, 1, -1)[torch.arange(len(qkv), device=qkv.device).clamp(max=batch - 1)]


def _dense_attention(
    settings: StepSettings, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> Tensor:
    if not settings.is_eager and settings.soft_cap is None:
        return F.scaled_dot_product_attention(query, keys, values, mask, scale=settings.scale, enable_gqa=True)
    keys, values = (part.repeat_interleave(query.shape[1] // keys.shape[1], 1) for part in (keys, values))
    scores = query @ keys.mT * settings.scale
    if settings.soft_cap is not None:
        scores = torch.tanh(scores / settings.soft_cap) * settings.soft_cap
    scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1, dtype=torch.float32).to(query.dtype) @ values


def kernel_refusal(head_size: int, dense: Tensor, stored: torch.dtype) -> str | None:
    if head_size > tiles.LARGEST_HEAD or head_size * stored.itemsize % 16:
        return f"it needs heads of whole 16-byte vectors, and of at most {tiles.LARGEST_HEAD} elements"
    return plans.kernel_refusal(dense, *[stored] * (stored.itemsize == 1))


def _plan(
    settings: StepSettings, qkv: Tensor, inputs: RotaryInputs, static: StaticScales, cache: StepCache
) -> Callable[..., Tensor]:
    from ...kernels.attention.step import plan_step

    gpu, heads = hardware.describe(qkv.device), settings.heads
    launch = plan_step(qkv, settings, inputs, static, cache.slots.keys.dtype, gpu)
    new_output = allocator((len(qkv), 1, heads.queries * heads.size), qkv.dtype, qkv.device)

    def run(qkv: Tensor, inputs: RotaryInputs, static: StaticScales, cache: StepCache) -> Tensor:
        launch(qkv, inputs, static, cache.header, cache.address, out := new_output())
        return out

    return run


# It takes contiguous [batch, 1, q + k + v].
STEP = plans.kernel_or_torch(
    "append a token to a cache and attend to it",
    _plan,
    _in_torch,
    lambda settings, qkv, inputs, static, cache: kernel_refusal(settings.heads.size, qkv, cache.slots.keys.dtype),
)
