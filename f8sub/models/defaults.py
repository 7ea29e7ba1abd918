"""The layers that `quantize_` leaves dense unless it is told otherwise."""

from collections import defaultdict
from collections.abc import Callable

from torch import nn

from . import diffusion, tables
from .slots import WeightSlot, address_of, parameter_slots

_ROUTER = "mixture-of-experts router"
NO_LAYER = "it is no linear layer or embedding"


class Defaults:
    """The rules that need to see the whole model."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules())
        self._heads = _output_heads(model)
        self._of_denoisers = diffusion.dense_modules(model)
        self._owners = defaultdict(list)
        for name, module in self._modules.items():
            for slot in parameter_slots(module, name):
                self._owners[address_of(slot.weight)].append(slot.name)

    def why_left(self, slot: WeightSlot) -> str | None:
        if slot.is_embedding:
            return "embedding"
        if slot.module in self._heads or slot.module_name.rpartition(".")[2] == tables.OUTPUT_HEAD:
            return "output head"
        if others := [name for name in self._owners[address_of(slot.weight)] if name != slot.name]:
            return f"tied to {others[0]}"
        return _ROUTER if self._is_router(slot.module_name) else self._of_denoisers.get(slot.module)

    def uncovered_weights(self, module: nn.Module, name: str, is_chosen: Callable[[], bool]) -> dict[str, str]:
        """Bare parameters get a reason if the user chose them, or if they may be most of the model."""
        matrices = [
            slot.name
            for slot in parameter_slots(module, name)
            if not nn.parameter.is_lazy(slot.weight) and slot.weight.dim() > 1 and "bias" not in slot.attribute
        ]
        if self._is_router(name):
            reason = _ROUTER
        elif "expert" in (name + type(module).__name__).lower():
            reason = "experts whose layout f8sub does not know"
        elif matrices and is_chosen():
            reason = NO_LAYER
        else:
            return {}
        return dict.fromkeys(matrices, reason)

    def _is_router(self, name: str) -> bool:
        parent_name, _, leaf = name.rpartition(".")
        if any(self._is_called_router(candidate) for candidate in (name, parent_name)):
            return True
        parent = self._modules[parent_name]
        has_experts = any("expert" in neighbour.lower() for neighbour in (*parent._modules, *parent._parameters))
        return bool(tables.GATE.fullmatch(leaf)) and (has_experts or "moe" in type(parent).__name__.lower())

    def _is_called_router(self, name: str) -> bool:
        kind = type(self._modules[name]).__name__
        return name.rpartition(".")[2] == tables.ROUTER or bool(tables.ROUTER_CLASS.search(kind))


def _output_heads(model: nn.Module) -> set[nn.Module]:
    """Every submodule is asked, because the transformers model may sit inside a wrapper."""
    heads: set[nn.Module] = set()
    for module in model.modules():
        if hasattr(type(module), tables.OUTPUT_HEAD_GETTER) or tables.OUTPUT_HEAD_GETTER in vars(module):
            try:
                head = getattr(module, tables.OUTPUT_HEAD_GETTER)()
            except (NotImplementedError, AttributeError):  # Models without a head answer in several ways.
                continue
            if isinstance(head, nn.Module):
                heads.update(head.modules())
    return heads
