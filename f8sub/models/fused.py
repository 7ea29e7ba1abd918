"""The forward code that `fuse_` gives to layers, attention, MLPs and experts. Saved models name these classes.

Each call reads the module, and runs the blocks of `nn.decoder`. A block that cannot be read calls its own modules.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..kernels.attention.operands import RotaryInputs
from ..nn import decoder, joint
from ..nn.fused import FusedLinear, Projected
from ..nn.quantizer import bind_cache_scales
from ..ops.attention.rotary import ROTATE, split_heads
from . import families, grouped_attention, reading
from .reading import Unfusable
from .subclasses import Mixin

if TYPE_CHECKING:
    from transformers import Cache

Options = Mapping[str, Any]  # The keyword arguments that a model passes through its layers.


class FusedLayer(Mixin):
    def forward(self, hidden_states: Tensor, *args: object, **options: object) -> Tensor:
        try:
            row = read_layer(self, hidden_states)
        except Unfusable:
            row = None
        if row is None or args:
            return super().forward(hidden_states, *args, **options)
        return _feed_forward(self, row, _attention(self, row, hidden_states, options), options)

    def extra_repr(self) -> str:
        return "fused by f8sub"


class FusedAttention(Mixin):
    """In a layer that the table does not know, the projections can still share one product."""

    def forward(self, *args: object, **options: object) -> object:
        x = args[0] if args else options.get("hidden_states")
        if isinstance(x, Tensor):
            try:
                row = _own_row(families.ATTENTIONS, self)
                reading.check_call(x)
                x = _projected(self, row, reading.read_linears(self, row.projections, x.dtype), x, None)
            except Unfusable:
                return super().forward(*args, **options)
        return super().forward(x, *args[1:], **options) if args else super().forward(**options | {"hidden_states": x})


class FusedMLP(Mixin):
    def forward(self, *args: Tensor, **options: Tensor) -> Tensor:
        if len(args) != 1 or options:
            return super().forward(*args, **options)
        x = args[0]
        try:
            reading.check_call(x)
            reading.check_noiseless(self)
            mlp = reading.read_mlp(self, _own_row(families.MLPS, self), x.dtype)
        except Unfusable:
            return super().forward(x)
        return decoder.run_mlp(x, mlp)


class FusedExperts(Mixin):
    def forward(self, hidden_states: Tensor, *args: Tensor, **options: Tensor) -> Tensor:
        try:
            for tensor in (hidden_states, *args[1:]):
                reading.check_gradient(tensor)
            reading.check_call(hidden_states)
            experts = reading.read_experts(self, _own_row(families.EXPERTS, self), hidden_states.dtype)
        except Unfusable:
            experts = None
        if experts is None or len(args) != 2 or options or hidden_states.dim() != 2:
            return super().forward(hidden_states, *args, **options)
        return decoder.run_experts(hidden_states, experts, *args)


def _own_row(table: Mapping[str, families.Row], module: nn.Module) -> families.Row:
    """The module's own hooks have run by now, so they are no obstacle. FSDP may have given it a further subclass."""
    row = reading.row_of_class(table, getattr(module, "own_class", type(module)))
    if row is None:
        raise Unfusable(f"it is a {type(module).__name__}, {reading.UNKNOWN}")
    return row


def read_layer(layer: nn.Module, x: Tensor) -> families.Layer:
    row = _own_row(families.LAYERS, layer)
    reading.check_call(x)
    reading.check_noiseless(layer)
    for name in row.dropouts:
        reading.check_unhooked(reading.child(layer, name), name)
    return row


def _attention(layer: nn.Module, layer_row: families.Layer, x: Tensor, options: Options) -> Tensor:
    attention = reading.child(layer, "self_attn")
    try:
        row = reading.known(families.ATTENTIONS, attention, "self_attn")
        stream = reading.read_stream(layer, layer_row, layer_row.attention_norms, x.dtype)
        qkv = reading.read_linears(attention, row.projections, x.dtype)
    except Unfusable:
        return _own_block(layer, layer_row, layer_row.attention_norms, x, attention, options)
    if (usual := _usual_attention(attention, row, qkv, x, options)) is not None:
        return decoder.attention_block(x, stream, qkv, lambda y: _attend(attention, row, usual, y, options), usual.o)

    projected = _projected(attention, row, qkv, x, stream.before)
    if projected is x:
        return _own_block(layer, layer_row, layer_row.attention_norms, x, attention, options)
    branch = _call_attention(attention, projected, options)[0]
    if branch.requires_grad or branch.dtype != x.dtype:
        return _own_sum(layer, layer_row, layer_row.attention_norms[1], x, branch)
    return decoder.add(x, stream, branch)


def _projected(
    attention: nn.Module, row: families.Attention, qkv: decoder.Linears, x: Tensor, norm: decoder.Norm | None
) -> Projected | Tensor:
    """What the attention module takes in place of norm(x). It is x itself if a projection could not take that."""
    linears = [reading.child(attention, name) for name in row.projections]
    if any(type(linear) is not FusedLinear for linear in linears):
        return x
    outputs = decoder.project(x, qkv, *norm or ()).split([weight.shape[0] for weight in qkv.weights], -1)
    return Projected(linears, outputs, x.shape, x.dtype, x.device)


def _usual_attention(
    attention: nn.Module, row: families.Attention, qkv: decoder.Linears, x: Tensor, options: Options
) -> reading.UsualAttention | None:
    """None unless this call is SDPA with no extras, over a cache whose `update` needs none."""
    cache = _cache_in(options)
    is_known_cache = cache is None or reading.cache_layers_of(cache) is not None
    if not (row.is_usual and is_known_cache and x.dim() == 3 and grouped_attention.uses_stock_sdpa(attention)):
        return None
    if options.get("output_attentions", reading.config_of(attention).output_attentions):
        return None
    if options.get("is_causal") is not None or options.get("position_bias") is not None:
        return None
    try:
        usual = reading.read_usual_attention(attention, row, qkv, x.dtype)
        for angles in options.get("position_embeddings") or ():
            reading.check_gradient(angles)
    except Unfusable:
        return None
    mask = options.get("attention_mask")
    return usual if usual.soft_cap is None and (mask is None or not mask.requires_grad) else None


def _cache_in(options: Options) -> "Cache | None":
    """Later releases of transformers use the second name."""
    cache = options.get("past_key_values")
    return options.get("cache") if cache is None else cache


def _attend(
    attention: nn.Module, row: families.Attention, usual: reading.UsualAttention, qkv: Tensor, options: Options
) -> Tensor:
    def by_token(part: Tensor) -> Tensor:
        return part.expand(*qkv.shape[:2], -1).reshape(-1, part.shape[-1]).contiguous()

    cos, sin = map(by_token, options["position_embeddings"]) if usual.has_rope else (None, None)
    factor = (
        by_token(reading.query_factor(attention, options["position_ids"])[..., None]) if row.scales_queries else None
    )
    inputs = RotaryInputs(
        cos, sin, factor if factor is None else factor.to(qkv.dtype), usual.query_weight, usual.key_weight
    )
    query, key, value = split_heads(ROTATE(usual.heads, qkv.contiguous(), inputs, None), usual.heads)
    if (cache := _cache_in(options)) is not None:
        if attention._forward_pre_hooks:
            (cache,), _ = bind_cache_scales(attention, (cache,), {})
        key, value = cache.update(key, value, attention.layer_idx)
    return grouped_attention.attend(attention, query, key, value, options.get("attention_mask"))


def _feed_forward(layer: nn.Module, row: families.Layer, x: Tensor, options: Options) -> Tensor:
    mlp = reading.child(layer, "mlp")
    try:
        reading.check_gradient(x)
        stream = reading.read_stream(layer, row, row.mlp_norms, x.dtype)
        block = reading.read_feed_forward(mlp, x.dtype)
    except Unfusable:
        return _own_block(layer, row, row.mlp_norms, x, mlp, None)
    if isinstance(block, decoder.Mixture):
        config = reading.config_of(reading.child(mlp, "experts"))
        if options.get("output_router_logits", getattr(config, "output_router_logits", False)):
            return _own_block(layer, row, row.mlp_norms, x, mlp, None)
    return decoder.mlp_block(x, stream, block)


def _own_block(
    layer: nn.Module,
    row: families.Layer,
    norms: tuple[str | None, str | None],
    x: Tensor,
    block: nn.Module,
    options: Options | None,
) -> Tensor:
    """Attention gets the options, and an MLP none. Either may return more than its result."""
    normalized = x if norms[0] is None else layer.get_submodule(norms[0])(x)
    branch = block(normalized) if options is None else _call_attention(block, normalized, options)
    return _own_sum(layer, row, norms[1], x, branch[0] if isinstance(branch, tuple) else branch)


def _call_attention(attention: nn.Module, x: Tensor | Projected, options: Options) -> tuple[Tensor, ...]:
    """A layer's mask is optional, and that of some attention modules is not."""
    return attention(**{"hidden_states": x, "attention_mask": None, **options})


def _own_sum(layer: nn.Module, row: families.Layer, norm: str | None, x: Tensor, branch: Tensor) -> Tensor:
    branch = branch if norm is None else layer.get_submodule(norm)(branch)
    return joint.added(x, branch, 1.0 if row.factor is None else getattr(layer, row.factor))
