"""Reading a whole language model, once for each call of `generate`."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from .._torch import DisableTorchFunctionSubclass
from ..core.specs import Prologue
from ..kernels.attention.operands import Heads, StepSettings
from ..models import attention_interface, families, reading
from ..models.fused import FusedLayer, read_layer
from ..models.reading import Unfusable
from ..nn import decoder
from ..nn.quantizer import Quantizers, static_qkv_quantizers
from ..ops.experts import Routing
from ..tensor import Float8Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class Layer(NamedTuple):
    attention_stream: decoder.Residual
    qkv: decoder.Linears
    attention: reading.UsualAttention
    settings: StepSettings
    rope: str | None  # The layer's type, where each type has angles of its own.
    scales_queries: bool
    quantizers: Quantizers
    mlp_stream: decoder.Residual
    mlp: decoder.Mlp | decoder.Mixture
    min_tokens: int | None  # From this length on, a prompt's attention is in float8.


class Model(NamedTuple):
    """All that a decoding step computes with."""

    embedding: nn.Embedding
    embedding_factor: float | None
    layers: list[Layer]
    norm: decoder.Norm
    head: decoder.Linears
    soft_cap: float | None
    divisor: float | None
    is_text_only: bool  # Whether the model's forward is this and no more, for a prompt too.


def read_model(model: "PreTrainedModel") -> Model:
    """Raise `Unfusable` unless a step may skip the calls of all the model's modules."""
    with torch.no_grad(), DisableTorchFunctionSubclass():  # Each weight's dtype and shape would pass through Python.
        return _read_model(model)


def _read_model(model: "PreTrainedModel") -> Model:
    head_row = reading.known(families.HEADS, model, "the model")
    stack = model.get_decoder()
    stack_row = reading.known(families.STACKS, stack, "its decoder")
    reading.check_unhooked(model.get_submodule("model"), "model")
    reading.known(families.EMBEDDINGS, embedding := stack.embed_tokens, "embed_tokens")
    reading.check_unhooked(stack.rotary_emb, "rotary_emb")
    weight, config = reading.parameter(embedding, "weight", "embed_tokens", embedding.weight.dtype), stack.config
    if embedding.max_norm is not None:
        raise Unfusable("embed_tokens has a max_norm")
    _check_attention(attention_interface.plain_name(config._attn_implementation))
    if len(stack.layers) < config.num_hidden_layers:
        raise Unfusable("it has fewer layers than its config says")
    x, layers = torch.empty(0, dtype=weight.dtype, device=weight.device), []
    for index, (module, window) in enumerate(zip(stack.layers, _windows(config, stack_row), strict=False)):
        try:
            rope = config.layer_types[index] if stack_row.has_rope_by_layer_type else None
            layers.append(_read_layer(module, x, index, window, rope))
        except Unfusable as reason:
            raise Unfusable(f"in layer {index}, {reason}") from None
    head = reading.read_linears(model, ["lm_head"], x.dtype)
    if x.is_meta or any(part.weights[0].device != x.device for part in (head, *(layer.qkv for layer in layers))):
        raise Unfusable("its weights are not all on one device")
    soft_cap, divisor = (
        getattr(model.config, name) if name else None for name in (head_row.soft_cap, head_row.divisor)
    )
    return Model(
        embedding,
        getattr(stack, stack_row.embedding_factor) if stack_row.embedding_factor else None,
        layers,
        reading.read_norm(stack, "norm", x.dtype),
        head,
        soft_cap,
        divisor,
        is_text_only=stack is model.model and not stack_row.has_three_axes,
    )


def is_from_transformers(function: object) -> bool:
    return str(getattr(function, "__module__", None)).startswith("transformers.")


def _check_attention(name: str) -> None:
    """A user can register another function under one of transformers' own names."""
    from transformers import masking_utils, modeling_utils

    if name not in families.PLAIN_ATTENTION:
        raise Unfusable(f"its attention implementation is {name!r}")
    tables = modeling_utils.ALL_ATTENTION_FUNCTIONS, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    if not all(is_from_transformers(table[name]) for table in tables if name in table):
        raise Unfusable(f"the attention implementation {name!r} was replaced")


def _windows(config: "PreTrainedConfig", row: families.Stack) -> list[int | None]:
    settings = vars(config)
    count, window = config.num_hidden_layers, settings.get("sliding_window")
    kinds = settings.get("layer_types") or ["sliding_attention" if window else "full_attention"] * count
    windows = [window if kind == "sliding_attention" else None for kind in kinds[:count]]
    # transformers builds a cache from these settings, and a mask from what the model's own code says.
    masked = windows if row.windows == "by layer type" else [window if row.windows == "all layers" else None] * count
    if (
        windows != masked
        or set(kinds) - {"full_attention", "sliding_attention"}
        or settings.get("attention_chunk_size")
    ):
        raise Unfusable("its config has windows or layer types that its masks do not follow")
    if settings.get("is_causal") is False:
        raise Unfusable("its attention is not causal")
    return windows


def _read_layer(module: nn.Module, x: Tensor, index: int, window: int | None, rope: str | None) -> Layer:
    reading.known(families.LAYERS, module, "the layer")
    if not isinstance(module, FusedLayer):
        raise Unfusable("the layer is not fused; call fuse_(model)")
    if module.training and module.gradient_checkpointing:
        raise Unfusable("gradient checkpointing keeps no cache; call model.eval()")
    layer_row, attention = read_layer(module, x), reading.child(module, "self_attn")
    row = reading.known(families.ATTENTIONS, attention, "self_attn")
    state = vars(attention)
    qkv = reading.read_linears(attention, row.projections, x.dtype)
    usual = reading.read_usual_attention(attention, row, qkv, x.dtype)
    if not state["is_causal"] or state["layer_idx"] != index:
        raise Unfusable("attention is not causal, or its layer_idx is not its place")
    implementation = attention_interface.plain_name(state["config"]._attn_implementation)
    soft_cap = None if implementation == "sdpa" else usual.soft_cap  # transformers' SDPA has none.
    return Layer(
        reading.read_stream(module, layer_row, layer_row.attention_norms, x.dtype),
        qkv,
        usual,
        StepSettings(usual.heads, state["scaling"], soft_cap, window, implementation == "eager"),
        rope,
        row.scales_queries,
        static_qkv_quantizers(attention) if state["_forward_pre_hooks"] else {},
        reading.read_stream(module, layer_row, layer_row.mlp_norms, x.dtype),
        reading.read_feed_forward(reading.child(module, "mlp"), x.dtype),
        attention_interface.min_tokens_of(attention),
    )


# These hold no tensor. Not looking into them saves a millisecond of each call.
_SETTINGS = {type(None), bool, int, float, str, Prologue, Heads, StepSettings, Routing}


def _place(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def fingerprint(part: object, tensors: list[Tensor]) -> Hashable:
    """All of a `Model` that a CUDA graph takes for granted. It holds no tensor, and adds those it met to `tensors`.

    Values are left out, since a graph reads them anew.
    """
    if isinstance(part, (tuple, list)):
        return tuple([item if type(item) in _SETTINGS else fingerprint(item, tensors) for item in part])
    if type(part) is Float8Tensor:
        tensors += (part, *(inner := part._inner_tensors))
        return part._grid, part.activation, part.mm_config, part._activation_grid, *map(_place, inner)
    if isinstance(part, Tensor):
        tensors.append(part)
        return _place(part)
    if isinstance(part, dict):
        return tuple(part), fingerprint([*part.values()], tensors)
    if isinstance(part, nn.Module):
        scalars = tuple(value for value in vars(part).values() if isinstance(value, int | float | str))
        return id(type(part)), scalars, fingerprint([part._parameters, part._buffers], tensors)
    return part
