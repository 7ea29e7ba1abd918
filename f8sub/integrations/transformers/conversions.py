"""Our two steps in transformers' loader: keeping tensors from it, and quantizing those that only it can read."""

import copy
import math
import re
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
)

from ...models.slots import WeightSlot
from ...quantization.config import Config
from .filling import quantize_alone_
from .load_plan import LoadPlan

# A name that no model has. transformers reads no tensor that is renamed to it.
NOWHERE = "read_by_f8sub"


class Withhold(WeightConverter):
    """Takes every tensor that f8sub reads itself, reads none, and gives the model stand-ins for those weights.

    transformers would cast the codes to the model's dtype, and keep each page of the files that it has mapped.
    """

    def __init__(self, plan: LoadPlan, rules: Sequence[WeightTransform], stand_ins: "StandIns") -> None:
        super().__init__(NOWHERE, NOWHERE, [stand_ins])
        renamings = copy.deepcopy([rule for rule in rules if isinstance(rule, WeightRenaming)])  # They come first.
        self.names = {rename_source_key(name, renamings, [])[0] for name in sorted(plan.withheld, key=dot_natural_key)}
        self.first_weight = next(iter(plan.weights), NOWHERE)

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.first_weight, NOWHERE) if source_key in self.names else (source_key, None)

    def add_tensor(self, *unread: object) -> None:
        """The tensor is dropped."""

    def convert(self, layer_name: str, model: PreTrainedModel, **context: object) -> dict[str, torch.Tensor]:
        return self.operations[0].convert({}, model=model)

    def __deepcopy__(self, memo: object) -> "Withhold":
        return self  # transformers copies a converter for each tensor.


class StandIns(ConversionOps):
    """One NaN, expanded, has a weight's shape, dtype and device, and takes no memory."""

    def __init__(self, keys: Sequence[str], dtype: torch.dtype, device_of: Callable[[str], torch.device]) -> None:
        self.keys, self.dtype, self.device_of = keys, dtype, device_of

    def convert(self, tensors: object, model: PreTrainedModel, **context: object) -> dict[str, torch.Tensor]:
        kept, stand_ins = model._get_dtype_plan(self.dtype), {}
        for key in self.keys:
            empty = model.get_parameter(key)
            dtype = next((kept[glob] for glob in kept if re.search(glob.replace("*", ".*"), key)), empty.dtype)
            stand_ins[key] = torch.full((), math.nan, dtype=dtype, device=self.device_of(key)).expand(empty.shape)
        return stand_ins


class Quantize(ConversionOps):
    """For weights that transformers splits or merges, or reads from files other than a folder's usual safetensors."""

    def __init__(self, slots: Mapping[str, WeightSlot], config: Config) -> None:
        self.slots, self.config = slots, config

    def convert(
        self, tensors: Mapping[str, torch.Tensor | list[torch.Tensor]], model: nn.Module, **context: object
    ) -> dict[str, torch.Tensor]:
        converted = {key: tensor[0] if isinstance(tensor, list) else tensor for key, tensor in tensors.items()}
        for key in converted.keys() & self.slots.keys():
            quantize_alone_(self.slots[key], converted[key], self.config)
            converted[key] = self.slots[key].weight
        return converted
