"""The fused ops of torch's own attention and encoder layers, as their separate products.

In eager mode those layers see a tensor subclass and avoid the fused ops. Under torch.compile they do not see it.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .dispatch import aten, implements

_KEY_PADDING_MASK = 1  # torch's other mask types are [L, L] and [batch, heads, L, L].


@implements(aten._native_multi_head_attention.default)
def _attention(
    op: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    padding, mask = (mask, None) if mask_type == _KEY_PADDING_MASK else (None, mask)
    if mask is not None and mask.dim() == 4:
        mask = mask.flatten(0, 1)
    tokens_first = query.transpose(0, 1)
    key, value = (tokens_first if given is query else given.transpose(0, 1) for given in (key, value))
    out, weights = F.multi_head_attention_forward(
        *(tokens_first, key, value, width, heads, qkv_weight, qkv_bias, None, None, False, 0.0, out_weight, out_bias),
        training=False,
        key_padding_mask=padding,
        need_weights=need_weights,
        attn_mask=mask,
        average_attn_weights=average_weights,
    )
    return out.transpose(0, 1).contiguous(), weights


@implements(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(
    op: Any,
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm1_weight: Tensor,
    norm1_bias: Tensor,
    norm2_weight: Tensor,
    norm2_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = qkv_weight, qkv_bias, out_weight, out_bias
        return _attention(op, x, x, x, width, heads, *projections, mask, need_weights=False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), down_weight, down_bias)

    for block, weight, bias in (attend, norm1_weight, norm1_bias), (feed_forward, norm2_weight, norm2_bias):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x
