"""torchao's safetensors, whose headers describe each tensor. Its own loader would build its own tensors."""

import math
from dataclasses import replace

import torch

from ...formats import FORMATS, dtype_name
from ...grid import WHOLE
from ...scheme import Float8Spec, spec_of_blocks
from ..documents import Section, parse_json, shortened
from .base import NO_MX, Dialect, Layer, Specs

_FLOAT8_DTYPES = {dtype_name(dtype): dtype for dtype in FORMATS}


class Torchao(Dialect):
    name = "torchao"

    def parse(self) -> None:
        self.described = {}
        for name, text in self.metadata.items():
            if isinstance(text, str) and text.startswith("{"):
                tensor = parse_json(text, f"{self.settings.where}, the safetensors metadata of {name}")
                if (kind := tensor.get("_type", str, "Tensor")) == "Float8Tensor":
                    self.described[name] = tensor.section("_data")
                elif kind != "Tensor":
                    tensor.fail(NO_MX if kind == "MXTensor" else f"it is a {shortened(kind)}, not a Float8Tensor")

    def float8_layer(self, layer: Layer) -> Specs:
        data = self.described.get(f"{layer.name}.weight") or layer.weight.fail("has no entry in the file's metadata")
        block = self.spec("block", block_structure=data.get("block_size", list)).block_structure or ()
        is_whole = [size == length for size, length in zip(block, layer.weight.shape, strict=True)]
        blocks = [WHOLE if whole and is_whole[1] else size for size, whole in zip(block, is_whole, strict=True)]
        specs = {"weight": spec_of_blocks(blocks, layer.weight.shape, torch.float8_e4m3fn)}
        cast = data.section("act_quant_kwargs").section("_data")
        return specs | {"input": self._input(cast)} if data.section("act_quant_kwargs").fields else specs

    def _input(self, cast: Section) -> Float8Spec:
        granularity, dtype = cast.section("granularity"), cast.section("float8_dtype").get("_data", str)
        kind, options = granularity.get("_type", str), granularity.section("_data")
        block = options.get("block_size", list, [])
        if dtype not in _FLOAT8_DTYPES:
            cast.fail(f"activations in {shortened(dtype)} are not supported")
        if kind == "PerBlock" and len(block) == 2 and block[0] == 1:
            spec = self.spec("group", dynamic=True, group_size=block[1])
        elif kind == "PerTensor" or (kind == "PerRow" and options.get("dim", int, -1) == -1):
            spec = self.spec("tensor" if kind == "PerTensor" else "token", dynamic=True)
        else:
            granularity.fail(f"activations scaled {shortened(granularity.fields)} are not supported")
        lower, upper = cast.get("hp_value_lb", (int, float), 0.0), cast.get("hp_value_ub", (int, float), math.inf)
        return self.spec(
            **vars(replace(spec, dtype=_FLOAT8_DTYPES[dtype])) | {"amax_lower": lower, "amax_upper": upper}
        )
