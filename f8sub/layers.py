"""Finding a model's weights, and the reasons to leave one dense."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import nn

from .formats import DENSE_DTYPES
from .tensor import Float8Tensor

FilterFn = Callable[[nn.Module, str], bool]

ALREADY_QUANTIZED = "already quantized"

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_ROUTER_CLASS = re.compile("router|gating|moegate", re.IGNORECASE)
_EXPERTS = re.compile("expert", re.IGNORECASE)


class Slot(NamedTuple):
    """Where a weight lives. It does not hold the weight, which can therefore be freed once it is replaced."""

    module_name: str
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        """The layer's name, followed by the attribute unless that is `weight`."""
        if self.attribute == "weight":
            return self.module_name or type(self.module).__name__
        return f"{self.module_name}.{self.attribute}".removeprefix(".")

    @property
    def weight(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    @property
    def is_transposed(self) -> bool:
        return _is_conv1d(self.module)


def _is_conv1d(module: nn.Module) -> bool:
    """transformers' linear layer with a [K, N] weight, recognized without importing transformers."""
    return hasattr(module, "nf") and any(base.__name__ == "Conv1D" for base in type(module).__mro__)


def slots_of(module: nn.Module, name: str) -> list[Slot]:
    """The weights of this module, not of its children, that f8sub can quantize."""
    if isinstance(module, nn.MultiheadAttention):
        return [Slot(name, module, weight) for weight in _ATTENTION_WEIGHTS if getattr(module, weight) is not None]
    if isinstance(module, nn.Linear | nn.Embedding) or _is_conv1d(module):
        return [Slot(name, module, "weight")]
    return []


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def memory_key(tensor: torch.Tensor) -> Hashable:
    """Equal for tied weights, even where the tie is two parameters on one memory."""
    if type(tensor) is nn.Parameter and not tensor.is_meta and tensor.layout == torch.strided and tensor.numel():
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)


def why_impossible(slot: Slot) -> str | None:
    if not isinstance(slot.module._parameters.get(slot.attribute), nn.Parameter):
        return "its weight is computed, not a parameter"
    weight = local_part(slot.weight)
    if isinstance(weight, Float8Tensor):
        return ALREADY_QUANTIZED
    if type(weight) not in (torch.Tensor, nn.Parameter):
        return f"its weight is a {type(weight).__name__}"
    if weight.dtype not in DENSE_DTYPES or weight.dim() != 2 or weight.layout != torch.strided:
        return "its weight is not a dense floating-point matrix"
    if getattr(slot.module, "max_norm", None) is not None:
        return "max_norm rewrites its weight on every call"
    return None


def select(model: nn.Module, filter_fn: FilterFn | None) -> tuple[list[Slot], dict[str, str]]:
    """The slots to quantize, and the reason for each weight that is left."""
    modules = dict(model.named_modules())
    owners = defaultdict(list)
    for name, module in modules.items():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners[memory_key(parameter)].append(Slot(name, module, attribute).name)
    heads = _output_heads(model)

    def why_left_by_default(slot: Slot) -> str | None:
        if isinstance(slot.module, nn.Embedding):
            return "embedding"
        if slot.module in heads or slot.module_name.rpartition(".")[2] == "lm_head":
            return "output head"
        if others := [name for name in owners[memory_key(slot.weight)] if name != slot.name]:
            return f"tied to {others[0]}"
        return "mixture-of-experts router" if _is_router(slot.module_name, modules) else None

    chosen, skipped = [], {}
    for name, module in modules.items():
        slots = slots_of(module, name)
        is_refused = bool(slots) and filter_fn is not None and not filter_fn(module, name)
        for slot in slots:
            reason = why_impossible(slot) or ("refused by filter_fn" if is_refused else None)
            if reason is None and filter_fn is None:
                reason = why_left_by_default(slot)
            if reason is None:
                chosen.append(slot)
            else:
                skipped[slot.name] = reason
        if not slots:
            skipped |= _uncovered_weights(module, name, modules)
    return chosen, skipped


def _uncovered_weights(module: nn.Module, name: str, modules: dict[str, nn.Module]) -> dict[str, str]:
    """Routers and experts that are bare parameters: a user would wonder why the model hardly shrank."""
    reasons = {}
    for attribute, parameter in module.named_parameters(recurse=False):
        if isinstance(parameter, nn.UninitializedParameter):
            continue
        if parameter.dim() == 3 and _EXPERTS.search(name + type(module).__name__):
            reasons[Slot(name, module, attribute).name] = "three-dimensional expert weights are not covered"
        elif parameter.dim() == 2 and _is_router(name, modules):
            reasons[Slot(name, module, attribute).name] = "mixture-of-experts router"
    return reasons


def _output_heads(model: nn.Module) -> set[nn.Module]:
    """Asks every submodule, because the transformers model may sit inside a wrapper."""
    heads = set()
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings") or "get_output_embeddings" in vars(module):
            try:
                head = module.get_output_embeddings()  # type: ignore[operator]
            except (NotImplementedError, AttributeError):  # Models without a head answer in several ways.
                continue
            if isinstance(head, nn.Module):
                heads.update(head.modules())
    return heads


def _is_router(name: str, modules: dict[str, nn.Module]) -> bool:
    """A layer called `gate` is a router only beside experts: in a gated MLP it is an ordinary projection."""
    parent_name, _, leaf = name.rpartition(".")
    module, parent = modules[name], modules[parent_name]
    if "router" in (leaf, parent_name.rpartition(".")[2]) or _ROUTER_CLASS.search(type(module).__name__):
        return True
    beside = [type(parent).__name__, *parent._modules, *parent._parameters]
    if any(_EXPERTS.search(neighbour) for neighbour in beside[1:]) or "moe" in beside[0].lower():
        return leaf in ("gate", "wg") or leaf.endswith(("_gate", "_router"))
    return name != "" and _ROUTER_CLASS.search(beside[0]) is not None
