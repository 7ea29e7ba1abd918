"""One decoding step of a whole model, from tokens to logits."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.attention.operands import RotaryInputs, Slots, StaticScales
from ..nn import decoder
from ..nn.quantizer import cache_scale
from ..ops.attention.step import STEP, StepCache
from .angles import Angles, Rotations
from .model import Layer, Model


class Memory(NamedTuple):
    """The cache's tensors. A CUDA graph holds none of them, since the step kernel finds them through the table."""

    slots: Sequence[Slots]
    mask: Tensor | None


def run_step(model: Model, memory: Memory, angles: Angles, tokens: Tensor, joined: Tensor, table: Tensor) -> Tensor:
    """`joined` is one step of `angles`, and `table` has the header and then a row for each layer."""
    x, rotations = embedded(model, tokens[:, None]), angles.split(joined)
    header, *addresses = table.unbind()
    for layer, address, slots in zip(model.layers, addresses, memory.slots, strict=True):
        cache = StepCache(header, address, slots, memory.mask)
        attend = functools.partial(_attend, layer, rotary_inputs(layer, rotations), cache)
        x = decoder.attention_block(x, layer.attention_stream, layer.qkv, attend, layer.attention.o)
        x = decoder.mlp_block(x, layer.mlp_stream, layer.mlp)
    return logits_of(model, x)


def embedded(model: Model, ids: Tensor) -> Tensor:
    x = model.embedding.forward(ids)
    return x if model.embedding_factor is None else x * model.embedding_factor


def logits_of(model: Model, x: Tensor) -> Tensor:
    """x is [batch, 1, width]."""
    logits = decoder.project(x, model.head, *model.norm)[:, 0]
    if model.soft_cap is not None:
        logits = torch.tanh(logits / model.soft_cap) * model.soft_cap
    return logits if model.divisor is None else logits / model.divisor


def rotary_inputs(layer: Layer, rotations: Rotations) -> RotaryInputs:
    cos, sin = rotations.cos_and_sin[layer.rope] if layer.attention.has_rope else (None, None)
    factor = rotations.query_factor if layer.scales_queries else None
    return RotaryInputs(cos, sin, factor, layer.attention.query_weight, layer.attention.key_weight)


def _attend(layer: Layer, inputs: RotaryInputs, cache: StepCache, qkv: Tensor) -> Tensor:
    static, heads = StaticScales(), layer.settings.heads
    if cache.slots.key_scales is not None:
        counts = zip("qkv", (heads.queries, heads.keys, heads.keys), strict=True)
        static = StaticScales(*(cache_scale(layer.quantizers.get(p), n, cache.slots.keys.dtype) for p, n in counts))
    return STEP(layer.settings, qkv, inputs, static, cache)
