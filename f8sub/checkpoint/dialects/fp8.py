"""`quant_method: fp8`, as DeepSeek, Qwen, transformers and AutoFP8 write it; mxfp8; and fbgemm_fp8."""

import math
from dataclasses import replace

from ...core.formats import MX_BLOCK
from ...quantization.selection import Identity
from ..documents import shortened
from .base import CHANNEL, MX, TENSOR, TOKEN, Dialect, Specs, StoredLayer


class Fp8(Dialect):
    name = "fp8"

    def parse(self) -> None:
        settings = self.settings
        for key, allowed in {
            "activation_scheme": ("dynamic", "static"),
            "scale_fmt": ("float", "ue8m0"),
            "fmt": ("e4m3", "e5m2"),
            "expert_dtype": ("fp8",),
            "store_dtype": ("fp8",),
        }.items():
            if (value := settings.get(key, str, allowed[0]).lower()) not in allowed:
                settings.fail(f"{key} {shortened(value)} is not supported; f8sub reads {' and '.join(allowed)}")
        self.is_static = settings.get("activation_scheme", str, "").lower() == "static"
        self.rounds_up = settings.get("scale_fmt", str, "").lower() == "ue8m0"
        self.needs_attention_scales = bool(settings.get("kv_cache_scheme", (str, dict), None))
        self.block = settings.get("weight_block_size", list, None)
        is_named_mx = settings.get("quant_method", str, "").lower() == "mxfp8"
        if is_named_mx and self.block not in (None, [1, MX_BLOCK]):
            settings.fail(f"mxfp8 has blocks of [1, {MX_BLOCK}]; got weight_block_size {shortened(self.block)}")
        self.is_mx = is_named_mx or (self.block == [1, MX_BLOCK] and self.rounds_up)
        if self.block is not None:
            self.spec("block", block_structure=self.block)

    def float8_layer(self, layer: StoredLayer) -> Specs:
        if self.is_mx:
            return MX | {"input": TENSOR} if self.is_static else MX
        block, scale = self.block, layer.scale
        is_one_scale = scale is None or math.prod(scale.shape) == 1
        # Without the key, transformers' spelling of the scale means its default blocks, and AutoFP8's means none.
        is_spelled_as_blocks = scale is not None and len(scale.shape) == 2 and not scale.name.endswith("weight_scale")
        if "weight_block_size" not in self.settings.fields and is_spelled_as_blocks:
            block = [128, 128]
        if block is not None:
            weight = self.spec("block", block_structure=block)
            dynamic = self.spec("group", dynamic=True, group_size=block[1])
        else:
            weight, dynamic = (TENSOR, replace(TENSOR, dynamic=True)) if is_one_scale else (CHANNEL, TOKEN)
        dynamic = replace(dynamic, rounds_up=self.rounds_up)
        return {"weight": weight, "input": TENSOR if self.is_static else dynamic}

    def attention(self, module: Identity) -> Specs:
        return {"k": TENSOR, "v": TENSOR}


class Fbgemm(Dialect):
    name = "fbgemm_fp8"

    def parse(self) -> None:
        bound = self.settings.get("activation_scale_ub", (int, float), 1200)
        self.input = self.spec("token", dynamic=True, amax_upper=bound)

    def float8_layer(self, layer: StoredLayer) -> Specs:
        return {"weight": CHANNEL, "input": self.input}
