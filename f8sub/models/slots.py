"""Finding the weights of a model that f8sub can quantize."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from ..core.formats import DENSE_DTYPES
from ..tensor import Float8Tensor

FilterFn = Callable[[nn.Module, str], bool]

ALREADY_QUANTIZED = "already quantized"

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")

EXPERT_WEIGHTS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj", "weight")
# Whether they are [experts, K, N], for those of transformers' classes that do not say so in `is_transposed`.
_IS_TRANSPOSED = {
    **dict.fromkeys(("AriaGroupedExpertsGemm", "Llama4TextExperts"), True),
    **dict.fromkeys(("InklingSharedExperts", "JetMoeParallelExperts", "LongcatFlashExperts", "Step3p7Experts"), False),
}


class WeightSlot(NamedTuple):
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
    def shape(self) -> torch.Size:
        return getattr(self.module, "codes" if self.is_coded else self.attribute).shape

    @property
    def widths(self) -> tuple[int, int]:
        """Of the layer's input and output."""
        rows, columns = self.shape[-2:]
        return (rows, columns) if self.is_transposed or self.is_embedding else (columns, rows)

    @property
    def is_transposed(self) -> bool:
        return _is_conv1d(self.module) or bool(_are_experts_transposed(self.module))

    @property
    def is_experts(self) -> bool:
        """Whether the weight is a stack of matrices, one for each expert."""
        return _are_experts_transposed(self.module) is not None

    @property
    def sections(self) -> int:
        """How many layers lie end to end along an expert's output."""
        is_joined = self.attribute == "gate_up_proj" and getattr(self.module, "is_concatenated", True)
        return 2 if is_joined and self.widths[1] % 2 == 0 else 1

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.module, nn.Embedding)

    @property
    def is_called(self) -> bool:
        """Whether the weight is used by calling its module."""
        return not isinstance(self.module, nn.MultiheadAttention | NonDynamicallyQuantizableLinear)

    @property
    def is_coded(self) -> bool:
        """Whether it has zero points or a column order, and so is no parameter."""
        return "weight_quantizer" in self.module._modules

    @property
    def is_quantized(self) -> bool:
        return self.is_coded or isinstance(local_part(self.module._parameters.get(self.attribute)), Float8Tensor)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}; for a tensor, see Float8Tensor")


def device_of(module: nn.Module) -> torch.device:
    return next(itertools.chain(module.parameters(), module.buffers())).device


def _is_conv1d(module: nn.Module) -> bool:
    """transformers' linear layer with a [K, N] weight, recognized without importing transformers."""
    return hasattr(module, "nf") and any(base.__name__ == "Conv1D" for base in type(module).__mro__)


def _are_experts_transposed(module: nn.Module) -> bool | None:
    """None unless it holds experts and their layout is known. A shape cannot tell which dimension is K."""
    if not _expert_weights(module):
        return None
    said = getattr(module, "is_transposed", None)
    known = (_IS_TRANSPOSED[base.__name__] for base in type(module).__mro__ if base.__name__ in _IS_TRANSPOSED)
    return said if isinstance(said, bool) else next(known, None)


def _expert_weights(module: nn.Module) -> list[str]:
    held = {name: module._parameters.get(name) for name in EXPERT_WEIGHTS}
    return [name for name, p in held.items() if p is not None and not nn.parameter.is_lazy(p) and p.dim() == 3]


def slots_of(module: nn.Module, name: str) -> list[WeightSlot]:
    """The weights of this module, not of its children, that f8sub can quantize."""
    if isinstance(module, nn.MultiheadAttention):
        return [
            WeightSlot(name, module, weight) for weight in _ATTENTION_WEIGHTS if getattr(module, weight) is not None
        ]
    if isinstance(module, nn.Linear | nn.Embedding) or _is_conv1d(module):
        return [WeightSlot(name, module, "weight")]
    return expert_slots_of(module, name)


def expert_slots_of(module: nn.Module, name: str) -> list[WeightSlot]:
    is_known = _are_experts_transposed(module) is not None
    return [WeightSlot(name, module, weight) for weight in _expert_weights(module)] if is_known else []


def expert_slots(model: nn.Module) -> list[WeightSlot]:
    return [slot for name, module in model.named_modules() for slot in expert_slots_of(module, name)]


def local_part(tensor: Any) -> torch.Tensor:
    """This rank's shard of a DTensor; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def address_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tied weights, even where the tie is two parameters on one memory, or a transpose."""
    if type(tensor) is nn.Parameter and not tensor.is_meta and tensor.layout == torch.strided and tensor.numel():
        return tensor.device, tensor.data_ptr()
    return id(tensor)


def memory_key(tensor: torch.Tensor) -> Hashable:
    """Equal for tied weights that also read their memory in the same way, so that one can stand for the other."""
    address = address_of(tensor)
    return address if address == id(tensor) else (address, tensor.dtype, tensor.shape, tensor.stride())


def why_impossible(slot: WeightSlot) -> str | None:
    if slot.is_quantized:
        return ALREADY_QUANTIZED
    if not isinstance(slot.module._parameters.get(slot.attribute), nn.Parameter):
        return "its weight is computed, not a parameter"
    weight = local_part(slot.weight)
    if type(weight) not in (torch.Tensor, nn.Parameter):
        return f"its weight is a {type(weight).__name__}"
    if weight.dtype not in DENSE_DTYPES or weight.dim() != 2 + slot.is_experts or weight.layout != torch.strided:
        return "its weight is not a dense floating-point matrix"
    if slot.is_experts and weight is not slot.weight:
        return "its experts are sharded; quantize before sharding"
    if getattr(slot.module, "max_norm", None) is not None:
        return "max_norm rewrites its weight on every call"
    return None
