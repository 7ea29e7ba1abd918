"""A prompt that starts a conversation and has no padding, from tokens to logits.

The model's own forward serves any prompt, through the same blocks. This takes a third of its host time, and writes
keys and values where the steps will read them.
"""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch
from ..kernels.attention.operands import RotaryInputs, Slots
from ..models.attention_switch import why_too_short
from ..nn import decoder
from ..ops.attention.rotary import ROTATE, Destination, split_heads
from ..sdpa import float8_attention, note_dense
from ..tensor import Float8Tensor
from .angles import Rotations
from .model import Layer, Model
from .step import embedded, logits_of, rotary_inputs

if TYPE_CHECKING:
    from transformers import Cache

_PLAIN_OPTIONS = {"attention_mask", "position_ids", "cache", "past_key_values", "use_cache", "logits_to_keep"}
# cuDNN's attention is the fastest on Hopper, but each new shape takes it 80 ms to plan. So short prompts take
# FlashAttention, and long ones are padded at their end, which causal attention does not see.
_LONGEST_FOR_FLASH, _PADDED_TO = 1536, 512


def is_plain(model: Model, ids: Tensor, cache: "Cache", options: Mapping[str, Any]) -> bool:
    if not model.is_text_only or any(options[name] is not None for name in options.keys() - _PLAIN_OPTIONS):
        return False
    if type(cache).__name__ != "DynamicCache" or len(cache.layers) != len(model.layers) or cache.get_seq_length():
        return False
    tokens, mask = ids.shape[1], options.get("attention_mask")
    for _, _, soft_cap, window, is_eager in {layer.settings for layer in model.layers}:
        if is_eager or soft_cap is not None or (window is not None and window <= tokens):
            return False
    return tokens > 0 and (mask is None or bool(mask.all()))


def run_prompt(
    model: Model, ids: Tensor, rotations: Rotations, capacity: int, is_tuned: bool
) -> tuple[Tensor, list[Slots]]:
    """The last token's logits, and each layer's cache. Unless it `is_tuned`, it sums in transformers' own order."""
    x, (batch, tokens), slots = embedded(model, ids), ids.shape, []
    in_float8 = {least: _is_in_float8(tokens, least) for least in {layer.min_tokens for layer in model.layers}}
    is_padded = is_tuned and tokens > _LONGEST_FOR_FLASH and not any(in_float8.values())  # Zeros would move its means.
    room = tokens + -tokens % _PADDED_TO if is_padded else tokens
    scratch = functools.cache(lambda width: (x.new_empty if room == tokens else x.new_zeros)(batch, room, width))

    def attend(layer: Layer, inputs: RotaryInputs, qkv: Tensor) -> Tensor:
        heads = layer.settings.heads
        slots.append(Slots(*(x.new_empty(batch, heads.keys, capacity, heads.size) for _ in "kv")))
        qkv = ROTATE(heads, qkv, inputs, Destination(scratch(qkv.shape[2]), *slots[-1][:2]))
        (query, key, value), scale = split_heads(qkv, heads), layer.settings.scale
        if in_float8[layer.min_tokens]:
            out = float8_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
        else:
            out = _causal_attention(query, key, value, scale=scale, is_tuned=is_tuned)
        return out.transpose(1, 2).flatten(2)

    for layer in model.layers:
        qkv = decoder.project(x, layer.qkv, *layer.attention_stream.before or ())
        hidden = attend(layer, rotary_inputs(layer, rotations), qkv)
        del qkv
        if is_tuned and layer is model.layers[-1] and _keeps_tokens_apart(layer):  # Only the last token counts.
            x, hidden = x[:, -1:].contiguous(), hidden[:, tokens - 1 : tokens].contiguous()
        elif room > tokens:
            hidden = hidden[:, :tokens].contiguous()
        x = decoder.add_projection(x, layer.attention_stream, hidden, layer.attention.o)
        x = decoder.mlp_block(x, layer.mlp_stream, layer.mlp)
    return logits_of(model, x[:, -1:].contiguous()), slots


def _is_in_float8(tokens: int, min_tokens: int | None) -> bool:
    if min_tokens is not None and (reason := why_too_short(tokens, tokens, min_tokens)) is not None:
        note_dense(reason)
        return False
    return min_tokens is not None


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, *, scale: float, is_tuned: bool) -> Tensor:
    if is_tuned and query.is_cuda and query.shape[2] <= _LONGEST_FOR_FLASH:
        call = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, True, True)
        if torch.backends.cuda.can_use_flash_attention(call):
            return _torch.flash_attention(query, key, value, is_causal=True, scale=scale)[0]
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)


def _keeps_tokens_apart(layer: Layer) -> bool:
    """Whether no scale after attention is found from several tokens."""
    mlp = layer.mlp
    if isinstance(mlp, decoder.Mixture):
        weights: list[Tensor] = [mlp.experts.gate_up, mlp.experts.down]
    else:
        weights = [*mlp.gate_up.weights, *mlp.down.weights]
    casts = (weight.activation for weight in (*layer.attention.o.weights, *weights) if type(weight) is Float8Tensor)
    return all(cast is None or cast.is_static or cast.token_block == 1 for cast in casts)
