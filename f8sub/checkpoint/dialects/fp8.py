"""`quant_method: fp8`, as DeepSeek, Qwen, transformers and AutoFP8 write it; mxfp8; w8a8_fp8; and fbgemm_fp8."""

import math
import re
from dataclasses import replace

from ...core.formats import MX_BLOCK
from ...core.scheme import Float8Spec
from ...quantization.selection import Identity
from ..documents import shortened
from .base import CHANNEL, MX, TENSOR, TOKEN, Dialect, Specs, StoredLayer

# The tensors' own dtype says which float8 they are, so any spelling of one will do.
_FLOAT8 = r"(torch\.)?(?=.)(float8|fp8|f8)?[_-]?(e4m3|e5m2)?(fn)?(uz)?", "e4m3 and e5m2"
_SPELLINGS = {
    "activation_scheme": ("dynamic|static", "dynamic and static"),
    "scale_fmt": ("float|float32|fp32|u?e8m0|float8_e8m0fnu", "float and ue8m0"),
    **dict.fromkeys(["fmt", "expert_dtype", "store_dtype"], _FLOAT8),
}


class Fp8(Dialect):
    name = "fp8"
    is_uniform = True

    def parse(self) -> None:
        settings = self.settings
        for key, (spellings, advice) in _SPELLINGS.items():
            if (value := settings.get(key, str, None)) is not None and not re.fullmatch(spellings, value.lower()):
                settings.fail(f"{key} {shortened(value)} is not supported; f8sub reads {advice}")
        self.is_static = settings.get("activation_scheme", str, "").lower() == "static"
        self.rounds_up = "e8m0" in settings.get("scale_fmt", str, "").lower()
        self.needs_attention_scales = bool(settings.get("kv_cache_scheme", (str, dict), None))
        self.block = settings.get("weight_block_size", list, None)
        is_named_mx = settings.get("quant_method", str, "").lower() == "mxfp8"
        if is_named_mx and self.block not in (None, [1, MX_BLOCK]):
            settings.fail(f"mxfp8 has blocks of [1, {MX_BLOCK}]; got weight_block_size {shortened(self.block)}")
        self.is_mx = is_named_mx or (self.block == [1, MX_BLOCK] and self.rounds_up)
        self.has_blocks = self.block is not None or "weight_block_size" not in settings.fields
        block = [128, 128] if self.block is None else self.block
        in_blocks = self.spec("block", block_structure=block)
        self.blocks = self._with_input(in_blocks, self.spec("group", dynamic=True, group_size=block[1]))
        self.tensor, self.rows = (
            self._with_input(TENSOR, replace(TENSOR, dynamic=True)),
            self._with_input(CHANNEL, TOKEN),
        )

    def _with_input(self, weight: Float8Spec, dynamic: Float8Spec) -> Specs:
        return {"weight": weight, "input": TENSOR if self.is_static else replace(dynamic, rounds_up=self.rounds_up)}

    def float8_layer(self, layer: StoredLayer) -> Specs:
        if self.is_mx:
            return MX | {"input": TENSOR} if self.is_static else MX
        scale = layer.scale
        # Without the key, transformers' spelling of the scale means its default blocks, and AutoFP8's means none.
        is_spelled_as_blocks = scale is not None and len(scale.shape) == 2 and not scale.name.endswith("weight_scale")
        if self.block is not None or (self.has_blocks and is_spelled_as_blocks):
            return self.blocks
        return self.tensor if scale is None or math.prod(scale.shape) == 1 else self.rows

    def attention(self, module: Identity) -> Specs:
        return {"k": TENSOR, "v": TENSOR}


class W8a8(Dialect):
    """SGLang's name for rows and tokens."""

    name = "w8a8_fp8"
    is_uniform = True

    def float8_layer(self, layer: StoredLayer) -> Specs:
        return {"weight": CHANNEL, "input": TOKEN}


class Fbgemm(Dialect):
    name = "fbgemm_fp8"
    is_uniform = True

    def parse(self) -> None:
        bound = self.settings.get("activation_scale_ub", (int, float), 1200)
        self.input = self.spec("token", dynamic=True, amax_upper=bound)

    def float8_layer(self, layer: StoredLayer) -> Specs:
        return {"weight": CHANNEL, "input": self.input}
