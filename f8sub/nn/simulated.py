"""The classes that a layer takes when it has quantizers. Saved models name them.

Hooks would do as well, but torch.compile does not notice a new hook, and would run a graph that lacks it.
"""

import re
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .._torch import DisableTorchFunctionSubclass, is_alias_of, tree_map_only
from ..core.granularity import PerTensor
from ..tensor import Float8Tensor
from .base import ManagedLayer
from .quantizer import Float8Quantizer, cell_range, fit_range

_IN_PLACE = re.compile(r"[a-z].*_|__set(item)?__|__i(add|sub|mul|truediv)__")


def _through(layer: nn.Module, part: str, x: torch.Tensor) -> torch.Tensor:
    quantizer = layer._modules.get(f"{part}_quantizer")
    return x if quantizer is None else quantizer(x)


class SimulatedLinear(ManagedLayer, nn.Linear, replaceable=True):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _through(self, "output", self._linear(_through(self, "input", input)))

    def _linear(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight, self.bias)


class SimulatedEmbedding(ManagedLayer, nn.Embedding, replaceable=True):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _through(self, "output", super().forward(input))


class _ReadOnly(torch.Tensor):
    """A decoded copy of a weight. A write to it, such as merging an adapter, would be silently lost."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else next(iter(kwargs.values()), None)
        is_in_place = type(first) is cls and _IN_PLACE.fullmatch(func.__name__)
        if is_in_place or type(kwargs.get("out")) is cls:
            raise RuntimeError("A weight with zero points or a column order cannot be written; call dequantize_ first")

        def guarded(result: torch.Tensor) -> torch.Tensor:
            is_view = type(first) is cls and is_alias_of(result, first)
            return result.as_subclass(cls) if is_view else result

        with DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            return result if isinstance(result, torch.Size) else tree_map_only(torch.Tensor, guarded, result)


class _CodedWeight(ManagedLayer):
    """A weight with zero points or a column order, which `weight_quantizer` decodes on every call."""

    weight_quantizer: Float8Quantizer
    codes: Float8Tensor  # With a scale of one.
    pending: torch.Tensor  # The dense weight, until calibration has ordered its columns; then empty.

    def hold_(self, codes: torch.Tensor) -> None:
        one = torch.ones(1, 1, dtype=torch.float32, device=codes.device)
        self.codes = Float8Tensor(codes, one, codes.shape, self.pending.dtype)
        self.pending = self.pending.new_empty(0, device=codes.device)

    def encode_(self, importance: torch.Tensor | None = None) -> None:
        """With activation ordering, the columns of highest `importance` form the first group."""
        quantizer, ordered = self.weight_quantizer, self.pending
        if importance is not None:
            order = importance.argsort(descending=True, stable=True)
            quantizer.g_idx, ordered = (order.argsort() // (quantizer.spec.group_size or 1)).int(), ordered[:, order]
        quantizer.set_(*fit_range(*cell_range(ordered, quantizer.spec, "weight"), quantizer.spec))
        self.hold_(quantizer.encode(self.pending, quantizer.scale, quantizer.zero_point))

    def decoded(self) -> torch.Tensor:
        quantizer = self.weight_quantizer
        if quantizer.observe is not None and not quantizer.is_set:
            return self.pending
        quantizer.check_is_set()
        codes = self.codes.dequantize(torch.float32)
        return quantizer.decode(codes, quantizer.scale, quantizer.zero_point, self.pending.dtype)

    @property
    def weight(self) -> torch.Tensor:
        return self.decoded().as_subclass(_ReadOnly)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if (pending := state_dict.get(f"{prefix}pending")) is not None and pending.shape in (self.codes.shape, (0,)):
            self.pending = self.pending.new_empty(pending.shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class CodedLinear(_CodedWeight, SimulatedLinear, replaceable=True):  # type: ignore[override]
    def _linear(self, x: torch.Tensor) -> torch.Tensor:
        if self.weight_quantizer.observe is not None:
            self.weight_quantizer.observe(x.reshape(-1, x.shape[-1]))
        return F.linear(x, self.decoded(), self.bias)


class CodedEmbedding(_CodedWeight, nn.Embedding, replaceable=True):  # type: ignore[override]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _through(self, "output", F.embedding(input, self.decoded()))


_FAMILIES = (nn.Linear, SimulatedLinear, CodedLinear), (nn.Embedding, SimulatedEmbedding, CodedEmbedding)


def can_simulate(layer: nn.Module) -> bool:
    """A subclass may have behaviour of its own, which a change of class would lose."""
    is_plain = type(layer) in (nn.Linear, nn.Embedding) or (isinstance(layer, ManagedLayer) and layer.is_replaceable)
    return is_plain and ("forward" not in vars(layer) or bool(_stored_forwards(layer)))


def _stored_forwards(layer: nn.Module) -> list[str]:
    """accelerate's hooks keep the class's forward on the layer itself, even after they are removed."""
    stored = {name: getattr(vars(layer).get(name), "__func__", None) for name in ("forward", "_old_forward")}
    return [name for name, function in stored.items() if function is type(layer).forward]


def update_class_(layer: nn.Module) -> None:
    """Give the layer the plainest class that runs its quantizers."""
    has = {part: f"{part}_quantizer" in layer._modules for part in ("weight", "input", "output")}
    for plain, simulated, coded in _FAMILIES:
        if isinstance(layer, plain) and (any(has.values()) or type(layer) in (simulated, coded)):
            stored = _stored_forwards(layer)
            layer.__class__ = coded if has["weight"] else simulated if any(has.values()) else plain
            vars(layer).update(dict.fromkeys(stored, MethodType(type(layer).forward, layer)))


def code_weight_(layer: Any, quantizer: Float8Quantizer, codes: torch.Tensor | None) -> None:
    """Give a layer `codes`, or else its own weight under `quantizer`."""
    weight = layer._parameters.pop("weight").detach()
    layer.weight_quantizer = quantizer
    update_class_(layer)
    layer.register_buffer("pending", weight)
    layer.register_buffer("codes", None)
    if codes is not None:
        layer.hold_(codes)
    elif not quantizer.spec.actorder:
        layer.encode_()
    else:
        options = {"dtype": weight.dtype, "device": weight.device, "float8_dtype": quantizer.spec.dtype}
        layer.codes = Float8Tensor.empty(weight.shape, PerTensor(), **options)


def decode_weight_(layer: Any) -> None:
    """Undo `code_weight_`."""
    weight = layer.decoded() if layer.weight_quantizer.is_set else layer.pending
    del layer.weight_quantizer, layer.codes, layer.pending
    update_class_(layer)
    layer.weight = nn.Parameter(weight, requires_grad=False)
