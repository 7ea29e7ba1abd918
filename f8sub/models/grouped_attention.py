"""Attention without a copy of the keys and values for each query head.

Under a mask, which a static cache or a padded batch always has, transformers' SDPA first repeats the whole cache for
each query head of a group. At batch 32 that takes longer than the layer's four float8 products.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _disable_current_modes

_NAME = "f8sub_grouped_sdpa"
# In some releases these compare their implementation's name with "sdpa", so they must see the real one.
READS_IMPLEMENTATION = ("MiniMaxM3VLAttention",)


class GroupingConfig:
    """Stands for the model's config in one attention module. Saved models name it, so it cannot move.

    While the config asks for transformers' own SDPA, this asks for `_attend`. All else passes through.
    """

    _config: Any

    def __init__(self, config: Any) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_NAME, _attend)
        vars(self)["_config"] = config

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Else pickle and copy would treat this as the config.
            raise AttributeError(name)
        value = getattr(self._config, name)
        return _NAME if name == "_attn_implementation" and value == "sdpa" else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupingConfig, (self._config,)


def group_heads_(attention: Any) -> bool:
    """Whether the module has groups of query heads. Only transformers' own classes are known to take a stand-in."""
    is_stock = type(attention).__module__.startswith("transformers.models.") and hasattr(attention, "config")
    has_groups = getattr(attention, "num_key_value_groups", 1) != 1
    if not (is_stock and has_groups) or type(attention).__name__ in READS_IMPLEMENTATION:
        return False
    if type(attention.config) is not GroupingConfig:
        attention.config = GroupingConfig(attention.config)
    return True


@functools.cache
def _masked_grouped_backend(device: torch.device, dtype: torch.dtype, width: int, *switches: bool) -> int:
    """`switches` are the settings that torch's choice depends on, and so part of the cache's key."""
    with _disable_current_modes():  # Tensors that are being traced have no backend.
        query, key = (torch.empty(1, heads, 64, width, device=device, dtype=dtype) for heads in (4, 2))
        return torch._fused_sdp_choice(query, key, key, query.new_empty(1, 1, 64, 64), enable_gqa=True)


@torch.compiler.assume_constant_result
def _kernel_takes_groups(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """cuDNN's does, on the cards where torch prefers it. Elsewhere `enable_gqa` with a mask means unfused attention."""
    cuda = torch.backends.cuda
    if device.type not in ("cpu", "cuda") or not cuda.math_sdp_enabled():  # Without that fallback, SDPA may raise.
        return False
    switches = cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
    backend = _masked_grouped_backend(device, dtype, width, *switches, torch.are_deterministic_algorithms_enabled())
    return backend != SDPBackend.MATH.value


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, Any]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    sdpa, scale = ALL_ATTENTION_FUNCTIONS["sdpa"], options.get("scaling")
    batch, _, tokens, width = query.shape
    is_plain = options.get("position_bias") is None and not options.get("dropout") and value.shape[-1] == width
    is_copied = isinstance(attention_mask, torch.Tensor) and isinstance(key, torch.Tensor)
    if is_copied and is_plain and sdpa is sdpa_attention_forward:
        if _kernel_takes_groups(query.device, query.dtype, width):
            out = F.scaled_dot_product_attention(query, key, value, attention_mask, scale=scale, enable_gqa=True)
            return out.transpose(1, 2).contiguous(), None
        if tokens == 1 and attention_mask.shape[1:3] == (1, 1):  # A group's heads can pass for one head's tokens.
            groups = query.reshape(batch, key.shape[1], -1, width)
            out = F.scaled_dot_product_attention(groups, key, value, attention_mask, scale=scale)
            return out.reshape(batch, 1, -1, width), None
    return sdpa(module, query, key, value, attention_mask, **options)
