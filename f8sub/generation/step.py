"""One decoding step of a whole model, from tokens to logits."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ..kernels.attention.operands import RotaryInputs, Slots, StaticScales
from ..nn import decoder
from ..nn.quantizer import cache_scale
from ..ops.attention.rotary import split_and_rotate
from ..ops.attention.step import STEP, StepCache
from ..tensor import Float8Tensor
from .angles import Angles
from .model import Layer, Model


class Memory(NamedTuple):
    """The cache's tensors. A CUDA graph holds none of them, since the step kernel finds them through the table."""

    slots: Sequence[Slots]
    mask: Tensor | None


def run_step(model: Model, memory: Memory, angles: Angles, tokens: Tensor, rotations: Tensor, table: Tensor) -> Tensor:
    """`rotations` is one step of `angles`, and `table` has the header and then a row for each layer."""
    x = model.embedding.forward(tokens[:, None])
    x = x if model.embedding_factor is None else x * model.embedding_factor
    header, *addresses = table.unbind()
    for layer, address, slots in zip(model.layers, addresses, memory.slots, strict=True):
        cache = StepCache(header, address, slots, memory.mask)
        attend = functools.partial(_attend, layer, _rotary_inputs(layer, angles, rotations), cache)
        x = decoder.attention_block(x, layer.attention_stream, layer.qkv, attend, layer.attention.o)
        x = decoder.mlp_block(x, layer.mlp_stream, layer.mlp)
    logits = decoder.project(x, model.head, *model.norm)[:, 0]
    if model.soft_cap is not None:
        logits = torch.tanh(logits / model.soft_cap) * model.soft_cap
    return logits if model.divisor is None else logits / model.divisor


def _rotary_inputs(layer: Layer, angles: Angles, rotations: Tensor) -> RotaryInputs:
    cos, sin = angles.cos_and_sin(rotations, layer.rope) if layer.attention.has_rope else (None, None)
    factor = angles.query_factor(rotations) if layer.scales_queries else None
    return RotaryInputs(cos, sin, factor, layer.attention.query_weight, layer.attention.key_weight)


def _attend(layer: Layer, inputs: RotaryInputs, cache: StepCache, qkv: Tensor) -> Tensor:
    static, heads, o = StaticScales(), layer.settings.heads, layer.attention.o.weights[0]
    if cache.slots.key_scales is not None:
        counts = zip("qkv", (heads.queries, heads.keys, heads.keys), strict=True)
        static = StaticScales(*(cache_scale(layer.quantizers.get(p), n, cache.slots.keys.dtype) for p, n in counts))
    return STEP(layer.settings, qkv, inputs, static, cache, o.qdata if type(o) is Float8Tensor else o)


def compile_ahead(model: Model, angles: Angles, prompt: torch.Size, batch: int, stored: torch.dtype) -> None:
    """Compile the kernels of a prompt of [batch, tokens], and of a step, side by side. Each would take a second or two."""
    kinds = {(type(layer.mlp), layer.attention.has_rope): layer for layer in model.layers}
    model, weight = model._replace(layers=list(kinds.values())), model.embedding.weight
    zeros = functools.partial(torch.zeros, dtype=weight.dtype, device=weight.device)
    rotations, scales = angles.peek(batch), zeros(0, dtype=torch.float32) if stored.itemsize == 1 else None
    with kernels.compiling_ahead():
        for layer in model.layers:
            inputs = _rotary_inputs(layer, angles, rotations[:1].expand(prompt.numel(), -1))
            inputs = RotaryInputs(*(part if part is None else part.contiguous() for part in inputs))
            x = zeros(*prompt, weight.shape[1])
            attend = functools.partial(_attend_to_prompt, layer, inputs)
            decoder.mlp_block(x, layer.mlp_stream, layer.mlp)
            decoder.attention_block(x, layer.attention_stream, layer.qkv, attend, layer.attention.o)
        memory = Memory([Slots(zeros(0, dtype=stored), zeros(0, dtype=stored), scales, scales)] * len(kinds), None)
        tokens, table = zeros(batch, dtype=torch.int64), zeros(1 + len(kinds), 6, dtype=torch.int64)
        run_step(model, memory, angles, tokens, rotations, table)
        heads = model.layers[0].settings.heads  # cuDNN loads while the kernels compile.
        query, key = (zeros(1, count, 64, heads.size) for count in (heads.queries, heads.keys))
        F.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)


def _attend_to_prompt(layer: Layer, inputs: RotaryInputs, qkv: Tensor) -> Tensor:
    return split_and_rotate(qkv, layer.settings.heads, inputs)[0].transpose(1, 2).flatten(2).contiguous()
