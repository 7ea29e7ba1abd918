"""The layers that `quantize_` leaves dense unless it is told otherwise."""

import re
from collections import defaultdict

from torch import nn

from .slots import WeightSlot, address_of

_ROUTER_CLASS = re.compile("Router|(Gating|Mo[eE]Gate)$")  # Not a GatingMLP, or a MoeGatedDeltaNet.
_ROUTER = "mixture-of-experts router"


def _parameter_slots(module: nn.Module, name: str) -> list[WeightSlot]:
    return [WeightSlot(name, module, attribute) for attribute, value in module._parameters.items() if value is not None]


class Defaults:
    """The rules that need to see the whole model."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules())
        self._heads = _output_heads(model)
        self._owners = defaultdict(list)
        for name, module in self._modules.items():
            for slot in _parameter_slots(module, name):
                self._owners[address_of(slot.weight)].append(slot.name)

    def why_left(self, slot: WeightSlot) -> str | None:
        if slot.is_embedding:
            return "embedding"
        if slot.module in self._heads or slot.module_name.rpartition(".")[2] == "lm_head":
            return "output head"
        if others := [name for name in self._owners[address_of(slot.weight)] if name != slot.name]:
            return f"tied to {others[0]}"
        return _ROUTER if self._is_router(slot.module_name) else None

    def uncovered_weights(self, module: nn.Module, name: str) -> dict[str, str]:
        """Routers and unknown experts that are bare parameters: a user would wonder why the model hardly shrank."""
        if self._is_router(name):
            reason = _ROUTER
        elif "expert" in (name + type(module).__name__).lower():
            reason = "experts whose layout f8sub does not know"
        else:
            return {}
        return {
            slot.name: reason
            for slot in _parameter_slots(module, name)
            if not nn.parameter.is_lazy(slot.weight) and slot.weight.dim() > 1 and "bias" not in slot.attribute
        }

    def _is_router(self, name: str) -> bool:
        parent_name, _, leaf = name.rpartition(".")
        if any(self._is_called_router(candidate) for candidate in (name, parent_name)):
            return True
        # A layer called `gate` is a router only beside experts: in a gated MLP it is an ordinary projection.
        parent = self._modules[parent_name]
        has_experts = any("expert" in neighbour.lower() for neighbour in (*parent._modules, *parent._parameters))
        is_gate = leaf in ("gate", "wg") or leaf.endswith(("_gate", "_router"))
        return is_gate and (has_experts or "moe" in type(parent).__name__.lower())

    def _is_called_router(self, name: str) -> bool:
        return name.rpartition(".")[2] == "router" or bool(_ROUTER_CLASS.search(type(self._modules[name]).__name__))


def _output_heads(model: nn.Module) -> set[nn.Module]:
    """Asks every submodule, because the transformers model may sit inside a wrapper."""
    heads: set[nn.Module] = set()
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings") or "get_output_embeddings" in vars(module):
            try:
                head = module.get_output_embeddings()  # type: ignore[operator]
            except (NotImplementedError, AttributeError):  # Models without a head answer in several ways.
                continue
            if isinstance(head, nn.Module):
                heads.update(head.modules())
    return heads
