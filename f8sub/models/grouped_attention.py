"""Attention without a copy of the keys and values for each query head.

Under a mask, which a static cache or a padded batch always has, transformers' SDPA first repeats the whole cache for
each query head of a group. At batch 32 that takes longer than the layer's four float8 products.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from .. import _torch
from . import attention_interface
from .reading import config_of


@functools.cache
def _masked_grouped_backend(device: torch.device, dtype: torch.dtype, width: int, *switches: bool) -> int:
    """`switches` are the settings that torch's choice depends on, and so part of the cache's key."""
    with _torch.disable_current_modes():  # Tensors that are being traced have no backend.
        query, key = (torch.empty(1, heads, 64, width, device=device, dtype=dtype) for heads in (4, 2))
        return _torch.fused_sdp_choice(query, key, key, query.new_empty(1, 1, 64, 64), enable_gqa=True)


@torch.compiler.assume_constant_result
def _kernel_takes_groups(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """cuDNN's does, on the cards where torch prefers it. Elsewhere `enable_gqa` with a mask means unfused attention."""
    cuda = torch.backends.cuda
    if device.type not in ("cpu", "cuda") or not cuda.math_sdp_enabled():  # Without that fallback, SDPA may raise.
        return False
    switches = cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
    backend = _masked_grouped_backend(device, dtype, width, *switches, torch.are_deterministic_algorithms_enabled())
    return backend != SDPBackend.MATH.value


def uses_stock_sdpa(attention: nn.Module) -> bool:
    is_chosen = attention_interface.plain_name(config_of(attention)._attn_implementation) == "sdpa"
    return is_chosen and attention_interface.is_sdpa_stock()


def attend(attention: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """What transformers' SDPA gives, as [batch, tokens, heads × size]."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    (batch, _, tokens, width), scale = query.shape, attention.__dict__["scaling"]
    if (out := attention_interface.attend(attention, query, key, value, mask, scale)) is not None:
        return out.flatten(2)
    if mask is not None and isinstance(key, Tensor):
        if _kernel_takes_groups(query.device, query.dtype, width):
            out = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
            return out.transpose(1, 2).reshape(batch, tokens, -1)
        if tokens == 1 and mask.shape[1:3] == (1, 1):  # A group's heads can pass for one head's tokens.
            groups = query.reshape(batch, key.shape[1], -1, width)
            return F.scaled_dot_product_attention(groups, key, value, mask, scale=scale).reshape(batch, 1, -1)
    return sdpa_attention_forward(attention, query, key, value, mask, scaling=scale)[0].reshape(batch, tokens, -1)
