"""Finding the weights of a model that f8sub can quantize."""

import itertools
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar, cast

import torch
from torch import nn

from ..core.formats import DENSE_DTYPES
from ..tensor import Float8Tensor
from .tables import EXPERTS, JOINED_WEIGHTS, LAYOUTS, TRANSPOSED_EXPERTS, Layout

FilterFn = Callable[[nn.Module, str], bool]
_Tensor = TypeVar("_Tensor", bound=torch.Tensor)

ALREADY_QUANTIZED = "already quantized"

_UNKNOWN = Layout("linear", weights=())


class WeightSlot(NamedTuple):
    """Where a weight lives. It does not hold the weight, which can therefore be freed once it is replaced."""

    module_name: str
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        """The layer's name, followed by the attribute unless that is `weight`."""
        return (self.module_name or type(self.module).__name__) if self.attribute == "weight" else self.key

    @property
    def key(self) -> str:
        """The weight's key in the state dict."""
        return f"{self.module_name}.{self.attribute}".removeprefix(".")

    @property
    def weight(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    @property
    def shape(self) -> torch.Size:
        return getattr(self.module, "codes" if self.is_coded else self.attribute).shape

    @property
    def widths(self) -> tuple[int, int]:
        """The widths of the layer's input and output."""
        rows, columns = self.shape[-2:]
        return (rows, columns) if self.is_transposed or self.is_embedding else (columns, rows)

    @property
    def is_transposed(self) -> bool:
        return _layout_of(self.module).is_transposed

    @property
    def is_experts(self) -> bool:
        """Whether the weight is a stack of matrices, one for each expert."""
        return _layout_of(self.module).kind == "experts"

    @property
    def sections(self) -> int:
        """How many layers lie end to end along an expert's output."""
        count = len(JOINED_WEIGHTS.get(self.attribute, [self.attribute]))
        return count if getattr(self.module, "is_concatenated", True) and self.widths[1] % count == 0 else 1

    @property
    def is_embedding(self) -> bool:
        return _layout_of(self.module).kind == "embedding"

    @property
    def is_called(self) -> bool:
        """Whether the weight is used by calling its module."""
        return _layout_of(self.module).is_called

    @property
    def is_coded(self) -> bool:
        """Whether it has zero points or a column order, and so is no parameter."""
        return "weight_quantizer" in self.module._modules

    @property
    def is_quantized(self) -> bool:
        weight = self.module._parameters.get(self.attribute)
        return self.is_coded or (weight is not None and isinstance(local_part(weight), Float8Tensor))

    def k_last(self, tensor: _Tensor) -> _Tensor:
        """Transpose a weight between the slot's order of dimensions and the order with K last, either way."""
        return cast(_Tensor, tensor.mT) if self.is_transposed else tensor


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}; for a tensor, see Float8Tensor")


def device_of(module: nn.Module) -> torch.device:
    return next(itertools.chain(module.parameters(), module.buffers())).device


def _layout_of(module: nn.Module) -> Layout:
    """A shape cannot tell which dimension of an expert is K, so the module must say it, or else the table."""
    held = ((name, module._parameters.get(name)) for name in EXPERTS.weights)
    stacks = tuple(name for name, p in held if p is not None and not nn.parameter.is_lazy(p) and p.dim() == 3)
    if stacks and isinstance(said := getattr(module, "is_transposed", None), bool):
        return (TRANSPOSED_EXPERTS if said else EXPERTS)._replace(weights=stacks)
    for base in type(module).__mro__:
        row = LAYOUTS.get(base) or LAYOUTS.get(base.__name__)
        if row is not None and row.kind != "experts" and (row.marker is None or hasattr(module, row.marker)):
            return row
        if row is not None and row.kind == "experts" and stacks:
            return row._replace(weights=stacks)
    return _UNKNOWN


def slots_of(module: nn.Module, name: str) -> list[WeightSlot]:
    """The weights of this module, not of its children, that f8sub can quantize."""
    weights = _layout_of(module).weights  # A lone weight may be computed on access, so it is not read.
    return [WeightSlot(name, module, w) for w in weights if len(weights) == 1 or getattr(module, w) is not None]


def parameter_slots(module: nn.Module, name: str) -> list[WeightSlot]:
    return [WeightSlot(name, module, attribute) for attribute, value in module._parameters.items() if value is not None]


def expert_slots(model: nn.Module) -> list[WeightSlot]:
    return [slot for name, module in model.named_modules() for slot in slots_of(module, name) if slot.is_experts]


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def address_of(tensor: torch.Tensor) -> Hashable:
    """The result is equal for tied weights, even where the tie is two parameters on one memory, or a transpose."""
    if type(tensor) is nn.Parameter and not tensor.is_meta and tensor.layout == torch.strided and tensor.numel():
        return tensor.device, tensor.data_ptr()
    return id(tensor)


def memory_key(tensor: torch.Tensor) -> Hashable:
    """The key is equal for tied weights that also read their memory in the same way, and so are interchangeable."""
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
