"""The classes that `fuse_` gives to a decoder layer's modules. Saved models name them, so they cannot move.

The layer and its attention keep their own forward code. The norm returns all of the next block's projections, side by
side, and each projection takes its columns. On any call where that would skip something, such as a hook, an adapter or
a gradient, the norm returns what a norm does, and the others tell by the width.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd import forward_ad

from .. import _torch
from ..core import numerics
from ..core.specs import Prologue
from ..tensor import Float8Tensor
from . import joint, packing
from .base import OWN_HOOK_ID, ManagedLayer
from .parent import WeakModule
from .quantizer import bind_cache_scales, upgrade_old_pickles

_OUTPUT_RECORDER = "transformers.utils.output_capturing"  # Its hooks stay for good, and never read an input.


class Site(NamedTuple):
    """The names of a norm and a block in a decoder layer, and of the block's projections that read the norm."""

    norm: str
    block: str
    projections: tuple[str, ...]


ATTENTION = Site("input_layernorm", "self_attn", ("q_proj", "k_proj", "v_proj"))
MLP = Site("post_attention_layernorm", "mlp", ("gate_proj", "up_proj"))


class DirectLinear(ManagedLayer, nn.Linear, replaceable=True):
    """An nn.Linear that gives a compiled graph its codes and scales, which cost less to pass in than their wrapper."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            weights, biases = parameters_of([self])
            if _can_bypass(input, weights, biases) and input.size(-1) == weights[0].shape[1]:
                return joint.project(input, weights, biases)
        return super().forward(input)


class FusedLinear(ManagedLayer, nn.Linear, replaceable=True):
    """Takes its columns from the output of a FusedRMSNorm. On any other input it is an nn.Linear."""

    columns: tuple[int, int]
    joint_width: int
    site: Site
    block: WeakModule

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.size(-1) == self.joint_width:
            return input[..., self.columns[0] : self.columns[1]]
        return super().forward(input)

    def _apply(self, *args: Any, **kwargs: Any) -> "FusedLinear":
        super()._apply(*args, **kwargs)
        self._pack_if_last()
        return self

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        packing.make_room_for_(self.weight, state_dict.get(f"{prefix}weight"))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._pack_if_last()

    def after_calibrate_(self) -> None:
        self._pack_if_last()

    def _pack_if_last(self) -> None:
        """`to` and `load_state_dict(assign=True)` give each projection memory of its own, one after the other."""
        siblings = [module for name, module in self.block.children().items() if name in self.site.projections]
        if len(siblings) != len(self.site.projections) or siblings[-1] is not self:
            return
        if all(type(module) is FusedLinear and type(module.weight) is Float8Tensor for module in siblings):
            weights, biases = parameters_of(sorted(siblings, key=lambda module: module.columns))
            if packing.why_apart(weights, biases) is None:
                packing.pack_(weights, biases)


class FusedRMSNorm(nn.Module):
    """RMSNorm, the cast, and the next block's projections, in one product."""

    weight: torch.Tensor
    variance_epsilon: float
    site: Site
    layer: WeakModule
    block: WeakModule
    probed_types: tuple[type, type]  # Of the layer and the block, whose forward code takes the wider output.

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        weight, projections = self.weight, self._projections()
        if projections and hidden_states.shape[-1:] == weight.shape:
            weights, biases = parameters_of(projections)
            if _can_bypass(hidden_states, weights, [weight, *biases]) and _fill_columns(projections, weights, weight):
                return joint.project(hidden_states, weights, biases, "rms_norm", weight, self.variance_epsilon)
        return numerics.apply_prologue(hidden_states, Prologue("rms_norm", self.variance_epsilon), weight)

    def _projections(self) -> list[FusedLinear]:
        """Empty unless they are still in place, and all that will see this module's output."""
        norm_name, block_name, names = self.site
        layer, block = self.layer.get(), self.block.get()
        if (type(layer), type(block)) != self.probed_types or "forward" in layer.__dict__:
            return []
        is_in_place = layer._modules.get(norm_name) is self and layer._modules.get(block_name) is block
        if not is_in_place or is_hooked(self) or is_hooked(block):
            return []
        projections: list[Any] = [block._modules.get(name) for name in names]
        for projection in projections:
            if type(projection) is not FusedLinear or is_hooked(projection):
                return []
        return projections

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, eps={self.variance_epsilon}, with {', '.join(self.site.projections)}"


class FusedMLP(nn.Module):
    """down(SiLU(gate) · up), with SiLU·mul inside the cast of down's input."""

    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear
    act_fn: nn.Module
    silu_type: type

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, down, activation = self.gate_proj, self.down_proj, self.act_fn
        is_joint = type(gate) is FusedLinear and x.size(-1) == gate.joint_width
        is_plain = type(down) is nn.Linear and type(activation) is self.silu_type
        if is_joint and is_plain and not is_hooked(down) and not is_hooked(activation):
            weights, biases = parameters_of([down])
            if _can_bypass(x, weights, biases) and gate.joint_width == 2 * weights[0].shape[1]:
                return joint.project(x, weights, biases, "silu_mul")
        return down(activation(gate(x)) * self.up_proj(x))


def parameters_of(linears: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    return [linear.weight for linear in linears], [linear.bias for linear in linears]


def is_hooked(module: nn.Module) -> bool:
    before, hooks = module._forward_pre_hooks, module._forward_hooks
    if "forward" in module.__dict__ or (before and any(hook is not bind_cache_scales for hook in before.values())):
        return True
    return bool(hooks) and any(getattr(hook, "__module__", None) != _OUTPUT_RECORDER for hook in hooks.values())


def _can_bypass(x: torch.Tensor, weights: Sequence[torch.Tensor], vectors: Sequence[torch.Tensor | None]) -> bool:
    """Whether the modules' own calls would be plain float8 products, which nothing converts, records or hooks."""
    dtype, records_gradients = x.dtype, torch.is_grad_enabled()
    for weight in weights:
        if type(weight) is not Float8Tensor:
            return False
    for tensor in (x, *weights, *vectors):
        if tensor is not None and (tensor.dtype != dtype or (records_gradients and tensor.requires_grad)):
            return False
    if torch._C._is_any_autocast_enabled() and torch.get_autocast_dtype(x.device.type) != dtype:
        return False
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    for hooks in _torch.global_hooks, _torch.global_pre_hooks:
        if hooks and any(key != OWN_HOOK_ID and hook is not upgrade_old_pickles for key, hook in hooks.items()):
            return False
    return not (is_transformed or x.is_nested)


def _fill_columns(projections: Sequence[FusedLinear], weights: Sequence[torch.Tensor], norm_weight: Any) -> bool:
    """Whether the weights still have the shapes, and the projections the order, that they were fused with."""
    start = 0
    for projection, weight in zip(projections, weights, strict=True):
        rows, k = weight.shape
        if projection.columns != (start, start + rows) or k != norm_weight.shape[0]:
            return False
        start += rows
    return start == projections[0].joint_width
