"""torchao's safetensors, whose headers describe each tensor. Its own loader would build its own tensors."""

import math
from collections.abc import Hashable
from dataclasses import replace

import torch

from ...core.formats import FORMATS, MX_BLOCK, dtype_name
from ...core.grid import WHOLE
from ...core.scheme import Float8Spec, spec_of_blocks
from ...core.specs import MxRule
from ..documents import JsonObject, shortened
from ..limits import LARGEST_DESCRIPTIONS, MOST_COMPARISONS, PER_COMPARISON
from .base import MX, MX_WEIGHT, Dialect, Specs, StoredLayer

_FLOAT8_DTYPES = {dtype_name(dtype): dtype for dtype in FORMATS}
_MX_RULES: dict[str, MxRule] = {"RCEIL": "ceil", "FLOOR": "floor"}


class Torchao(Dialect):
    name = "torchao"

    def parse(self) -> None:
        """Most tensors have the same few descriptions, so each is read once."""
        texts = {text: name for name, text in reversed(self.metadata.items()) if text.startswith("{")}
        if sum(map(len, texts)) > LARGEST_DESCRIPTIONS:
            self.settings.fail(f"the tensors' descriptions are past the limit of {LARGEST_DESCRIPTIONS >> 20} MiB")
        self.described: dict[str, JsonObject] = {}  # By the text.
        self._answers: dict[Hashable, tuple[Specs, bool]] = {}
        self._comparisons = 0
        for text, name in texts.items():
            where = f"{self.settings.where}, the safetensors metadata of {name}"
            tensor = self.budget.parse_settings(text.encode(), where)
            if (kind := tensor.get("_type", str, "Tensor")) in ("Float8Tensor", "MXTensor"):
                self.described[text] = tensor.child("_data")
            elif kind != "Tensor":
                tensor.fail(f"it is a {shortened(kind)}, not a Float8Tensor or an MXTensor")
            if kind == "MXTensor":
                _mx_dtype(self.described[text])

    def float8_layer(self, layer: StoredLayer) -> Specs:
        return self._specs_and_swizzle(layer)[0]

    def is_swizzled(self, layer: StoredLayer) -> bool:
        return self._specs_and_swizzle(layer)[1]

    def float8_choice(self, name: str) -> Hashable:
        return text if (text := self.metadata.get(f"{name}.weight")) in self.described else None

    def _specs_and_swizzle(self, layer: StoredLayer) -> tuple[Specs, bool]:
        texts = (self.metadata.get(f"{name}.weight") for name in layer.identity.names)
        own, scale = next((text for text in texts if text in self.described), None), layer.scale
        if (key := (own, layer.weight.shape, scale and (scale.dtype, scale.shape))) not in self._answers:
            self._answers[key] = self._agreed([self.described[own]] if own else self._fitting(layer), layer)
        return self._answers[key]

    def _fitting(self, layer: StoredLayer) -> list[JsonObject]:
        """transformers renames some tensors, but not their entries. If all that could be its own agree, one will do."""
        self._comparisons += len(self.described)
        if self._comparisons > MOST_COMPARISONS:
            layer.weight.fail(
                f"has no entry in the metadata, and is past the limit of {MOST_COMPARISONS:,} comparisons"
            )
        self.budget.spend(len(self.described) * PER_COMPARISON, "its layers that have no entry in the metadata")
        return [data for data in self.described.values() if _gives_its_scales(data, layer)]

    def _agreed(self, entries: list[JsonObject], layer: StoredLayer) -> tuple[Specs, bool]:
        answers = [(self._specs(data, layer), data.get("is_swizzled_scales", bool, False)) for data in entries]
        if not answers or answers.count(answers[0]) < len(answers):
            layer.weight.fail("has no entry in the file's metadata")
        return answers[0]

    def _specs(self, data: JsonObject, layer: StoredLayer) -> Specs:
        if _is_mx(data):
            return _mx_specs(data)
        block = self.spec("block", block_structure=data.get("block_size", list)).block_structure or ()
        is_whole = [size == length for size, length in zip(block, layer.weight.shape, strict=True)]
        blocks = [WHOLE if whole and is_whole[1] else size for size, whole in zip(block, is_whole, strict=True)]
        specs = {"weight": spec_of_blocks(blocks, layer.weight.shape, torch.float8_e4m3fn)}
        activation = data.child("act_quant_kwargs")
        return specs | {"input": self._input(activation.child("_data"))} if activation.fields else specs

    def _input(self, cast: JsonObject) -> Float8Spec:
        granularity, dtype = cast.child("granularity"), cast.child("float8_dtype").get("_data", str)
        kind, options = granularity.get("_type", str), granularity.child("_data")
        block = options.get("block_size", list, [])
        if dtype not in _FLOAT8_DTYPES:
            cast.fail(f"activations in {shortened(dtype)} are not supported")
        if kind == "PerBlock" and len(block) == 2 and block[0] == 1:
            strategy, group_size = "group", block[1]
        elif kind == "PerTensor" or (kind == "PerRow" and options.get("dim", int, -1) == -1):
            strategy, group_size = "tensor" if kind == "PerTensor" else "token", None
        else:
            granularity.fail(f"activations scaled {shortened(granularity.fields)} are not supported")
        return self.spec(
            strategy,
            dynamic=True,
            group_size=group_size,
            dtype=_FLOAT8_DTYPES[dtype],
            amax_lower=cast.get("hp_value_lb", (int, float), 0.0),
            amax_upper=cast.get("hp_value_ub", (int, float), math.inf),
        )


def _is_mx(data: JsonObject) -> bool:
    return "elem_dtype" in data.fields


def _mx_dtype(data: JsonObject) -> torch.dtype:
    name, block = data.fields.get("elem_dtype"), data.get("block_size", int)
    name = data.child("elem_dtype").get("_data", str) if isinstance(name, dict) else str(name)
    if name not in _FLOAT8_DTYPES or block != MX_BLOCK:
        data.fail(f"MX in {shortened(name)} with blocks of {block} is not supported; f8sub reads float8 in {MX_BLOCK}s")
    return _FLOAT8_DTYPES[name]


def _mx_specs(data: JsonObject) -> Specs:
    if not (activation := data.child("act_quant_kwargs")).fields:
        return {"weight": MX_WEIGHT}
    cast = activation.child("_data")
    if (mode := cast.child("scaling_mode").get("_data", str)) not in _MX_RULES:
        cast.fail(f"the scaling_mode {shortened(mode)} is not supported; f8sub reads {' and '.join(_MX_RULES)}")
    return MX | {"input": replace(MX["input"], dtype=_mx_dtype(cast), mx_rule=_MX_RULES[mode])}


def _gives_its_scales(data: JsonObject, layer: StoredLayer) -> bool:
    """torchao has no ragged blocks."""
    is_mx = layer.scale is not None and layer.scale.dtype.itemsize == 1
    if is_mx or _is_mx(data):
        return is_mx and _is_mx(data)
    cells = () if layer.scale is None else layer.scale.shape
    block = [size // max(count, 1) for size, count in zip(layer.weight.shape, cells, strict=False)]
    return data.get("block_size", list) == block
