"""Describing transformers' modules to the blocks of `nn.decoder`, as they stand at this moment.

Every call of a fused module reads it anew, so a hook, an adapter or a replaced weight is noticed at once.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeGuard, cast

import torch
from torch import Tensor, nn

from .. import _torch
from ..core.specs import Prologue
from ..kernels.attention.operands import Heads
from ..nn import decoder
from ..nn.base import OWN_HOOK_ID
from ..nn.fused import FusedLinear
from ..nn.quantizer import bind_cache_scales, upgrade_old_pickles
from ..ops.experts import Routing
from ..tensor import Float8Tensor
from . import families
from .families import Row

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

UNKNOWN = "which f8sub's table of families does not know"
_OUTPUT_RECORDER = "transformers.utils.output_capturing"  # Its hooks stay for good, and act only when they are asked.


class Unfusable(Exception):
    """A module must run its own forward. The argument says why."""


def row_of(table: Mapping[str, Row], module: nn.Module | None) -> Row | None:
    return row_of_class(table, type(module))


def row_of_class(table: Mapping[str, Row], cls: type) -> Row | None:
    """A subclass has no row, and neither has a class whose forward was replaced."""
    if cls.__name__ not in table or not cls.__module__.startswith(("transformers.", "torch.nn.", "f8sub.")):
        return None
    own: type[nn.Module] = getattr(cls, "own_class", cls)
    return table[cls.__name__] if own.forward.__module__ == own.__module__ else None


def known(table: Mapping[str, Row], module: nn.Module | None, name: str) -> Row:
    """The row of a module whose call may be skipped."""
    row = row_of(table, module)
    if row is None or module is None:
        raise Unfusable(f"{name} is a {type(module).__name__}, {UNKNOWN}")
    check_unhooked(module, name)
    return row


def child(parent: nn.Module, name: str) -> nn.Module:
    module = parent._modules.get(name)
    if module is None:
        raise Unfusable(f"it has no {name}")
    return module


def config_of(module: nn.Module) -> "PreTrainedConfig":
    return module.__dict__["config"]


def are_float8(weights: Sequence[Tensor]) -> TypeGuard[Sequence[Float8Tensor]]:
    return all(type(weight) is Float8Tensor for weight in weights)


def cache_layers_of(cache: object) -> tuple[str, ...] | None:
    """None unless the cache is one of `families.CACHES`."""
    cls = type(cache)
    return families.CACHES.get(cls.__name__) if cls.__module__.startswith(("transformers.", "f8sub.")) else None


def check_unhooked(module: nn.Module, name: str) -> None:
    before, after = module._forward_pre_hooks, module._forward_hooks
    is_hooked = before and any(hook is not bind_cache_scales for hook in before.values())
    is_hooked = is_hooked or (after and any(getattr(h, "__module__", None) != _OUTPUT_RECORDER for h in after.values()))
    if is_hooked or "forward" in module.__dict__:
        raise Unfusable(f"{name} has a hook, or its forward was replaced")


def check_call(x: Tensor) -> None:
    """Raise if something converts, transforms or hooks the calls of all modules."""
    if _torch.autocast_dtype(x) != x.dtype:
        raise Unfusable("autocast asks for another dtype")
    if _torch.is_transformed() or x.is_nested:
        raise Unfusable("its input is nested, or under a transform")
    check_gradient(x)
    for hooks in _torch.global_hooks, _torch.global_pre_hooks:
        if hooks and any(key != OWN_HOOK_ID and hook is not upgrade_old_pickles for key, hook in hooks.items()):
            raise Unfusable("all modules have a hook")


def check_gradient(tensor: Tensor, name: str = "its input") -> None:
    if torch.is_grad_enabled() and tensor.requires_grad:
        raise Unfusable(f"{name} needs a gradient")


def check_noiseless(module: nn.Module) -> None:
    if module.training and any(part.__dict__.get(name) for part in module.modules() for name in families.NOISE):
        raise Unfusable("it is in training mode, and has dropout; call model.eval()")


def parameter(module: nn.Module, key: str, name: str, dtype: torch.dtype) -> Tensor:
    tensor = module._parameters.get(key)
    if tensor is None:
        raise Unfusable(f"{name} has no parameter named {key}")
    if type(tensor) is not Float8Tensor and hasattr(type(tensor), "__tensor_flatten__"):
        raise Unfusable(f"{name} is sharded, or another library's kind of tensor")
    if tensor.dtype != dtype:
        raise Unfusable(f"{name} is {tensor.dtype}, and its input {dtype}")
    check_gradient(tensor, name)
    return tensor


def _bias(module: nn.Module, key: str, name: str, dtype: torch.dtype) -> Tensor | None:
    return None if module._parameters.get(key) is None else parameter(module, key, name, dtype)


def read_linears(block: nn.Module, names: Sequence[str], dtype: torch.dtype) -> decoder.Linears:
    weights, biases = [], []
    for name in names:
        linear = block._modules.get(name)
        if linear is None or (type(linear) is not nn.Linear and type(linear) is not FusedLinear):
            raise Unfusable(f"{name} is a {type(linear).__module__}.{type(linear).__name__}, not a plain nn.Linear")
        check_unhooked(linear, name)
        weights.append(parameter(linear, "weight", name, dtype))
        biases.append(_bias(linear, "bias", name, dtype))
    return decoder.Linears(weights, biases)


def read_norm(parent: nn.Module, name: str, dtype: torch.dtype) -> decoder.Norm:
    norm = child(parent, name)
    row = known(families.NORMS, norm, name)
    weight = parameter(norm, "weight", name, dtype)
    return decoder.Norm(Prologue(row.kind, getattr(norm, row.eps)), weight)


def _optional_norm(parent: nn.Module, name: str | None, dtype: torch.dtype) -> decoder.Norm | None:
    if name is None:
        return None
    if type(module := child(parent, name)) is not nn.Identity:
        return read_norm(parent, name, dtype)
    check_unhooked(module, name)
    return None


def read_stream(
    layer: nn.Module, row: families.Layer, norms: Sequence[str | None], dtype: torch.dtype
) -> decoder.Residual:
    before, after = _optional_norm(layer, norms[0], dtype), _optional_norm(layer, norms[1], dtype)
    return decoder.Residual(before, after, 1.0 if row.factor is None else getattr(layer, row.factor))


class UsualAttention(NamedTuple):
    heads: Heads
    query_weight: Tensor | None
    key_weight: Tensor | None
    o: decoder.Linears
    has_rope: bool
    soft_cap: float | None


def read_usual_attention(
    attention: nn.Module, row: families.Attention, qkv: decoder.Linears, dtype: torch.dtype
) -> UsualAttention:
    """All that follows the projections of q, k and v."""
    if not row.is_usual:
        raise Unfusable(f"{type(attention).__name__} is attention of another kind")
    settings = attention.__dict__
    if row.clip is not None and getattr(settings["config"], row.clip) is not None:
        raise Unfusable(f"its config sets {row.clip}")
    size, group = settings["head_dim"], settings["num_key_value_groups"]
    keys, remainder = divmod(sum(weight.shape[0] for weight in qkv.weights), size * (group + 2))
    if remainder:
        raise Unfusable("its projections do not hold whole groups of heads")
    norm = query_weight = key_weight = None
    if row.norm is not None and (row.norm_switch is None or settings[row.norm_switch]):
        (norm, query_weight), (key_norm, key_weight) = (read_norm(attention, f"{part}_norm", dtype) for part in "qk")
        if (norm.kind, norm.eps) != (key_norm.kind, key_norm.eps):
            raise Unfusable("q_norm and k_norm differ in kind or epsilon")
    return UsualAttention(
        Heads(group * keys, keys, size, norm, row.norm == "all heads", row.is_interleaved),
        query_weight,
        key_weight,
        read_linears(attention, ["o_proj"], dtype),
        row.rope_switch is None or bool(settings[row.rope_switch]),
        None if row.soft_cap is None else settings[row.soft_cap],
    )


def query_factor(attention: nn.Module, positions: Tensor) -> Tensor:
    """What `Attention.scales_queries` multiplies by, in float32."""
    rope = config_of(attention).rope_parameters
    spans = torch.floor(positions / rope["original_max_position_embeddings"])
    return 1 + rope["llama_4_scaling_beta"] * torch.log(1 + spans)


class Gate(NamedTuple):
    """A gated activation that no cast has."""

    activation: nn.Module
    norm: decoder.Norm | None = None

    def __call__(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return decoder.normalize(self.activation(gate) * up, self.norm)


def _read_gate(block: nn.Module, name: str, norm: decoder.Norm | None = None) -> decoder.Gate:
    activation = block._modules.get(name)
    if activation is None or not type(activation).__module__.startswith(("transformers.activations", "torch.nn.")):
        raise Unfusable(f"{name} is a {type(activation).__name__}, not an activation of torch or transformers")
    if activation._parameters or activation._modules:
        raise Unfusable(f"{name} has parameters or modules of its own")
    check_unhooked(activation, name)
    kind = row_of(families.ACTIVATIONS, activation)
    return Gate(activation, norm) if kind is None or norm is not None else Prologue(kind)


def read_mlp(mlp: nn.Module, row: families.Mlp, dtype: torch.dtype) -> decoder.Mlp:
    gate_up, down = read_linears(mlp, row.projections, dtype), read_linears(mlp, ["down_proj"], dtype)
    return decoder.Mlp(gate_up, _read_gate(mlp, row.activation, _optional_norm(mlp, row.norm, dtype)), down)


def read_experts(experts: nn.Module, has_usual_gate: bool, dtype: torch.dtype) -> decoder.Experts:
    names = "gate_up_proj", "down_proj"
    weights = [parameter(experts, name, name, dtype) for name in names]
    weights = [weight.transpose(1, 2) for weight in weights] if experts.is_transposed else weights
    if not are_float8(weights):
        raise Unfusable("the experts are not quantized")
    gate = _read_gate(experts, "act_fn") if has_usual_gate else cast(decoder.Gate, experts._apply_gate)
    return decoder.Experts(weights[0], gate, weights[1], *(_bias(experts, f"{n}_bias", n, dtype) for n in names))


def read_feed_forward(mlp: nn.Module, dtype: torch.dtype) -> decoder.Mlp | decoder.Mixture:
    """A layer's `mlp`, which may be a mixture of experts."""
    if row_of(families.MIXTURES, mlp) is None:
        return read_mlp(mlp, known(families.MLPS, mlp, "mlp"), dtype)
    check_unhooked(mlp, "mlp")
    gate, experts = child(mlp, "gate"), child(mlp, "experts")
    row, settings = known(families.ROUTERS, gate, "gate"), gate.__dict__
    normalizes = row.normalizes is None or bool(settings[row.normalizes])
    return decoder.Mixture(
        parameter(gate, "weight", "gate", dtype),
        Routing(settings["top_k"], normalizes, torch.float32 if row.gives_float32 else dtype),
        read_experts(experts, known(families.EXPERTS, experts, "experts"), dtype),
    )
