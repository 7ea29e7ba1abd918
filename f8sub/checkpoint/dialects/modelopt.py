"""NVIDIA's ModelOpt, from hf_quant_config.json or from config.json."""

from collections.abc import Hashable

from ...core.scheme import Float8Spec
from ...quantization.selection import Identity
from ..documents import JsonObject, shortened
from ..limits import PER_PATTERN
from ..patterns import names_an_expert
from .base import CHANNEL, MX, TENSOR, TOKEN, Dialect, Specs, StoredLayer

_BLOCKS = Float8Spec("block", block_structure=(128, 128))
_ALGORITHMS: dict[str, Specs] = {
    "FP8": {"weight": TENSOR, "input": TENSOR},
    "FP8_PER_CHANNEL_PER_TOKEN": {"weight": CHANNEL, "input": TOKEN},
    "FP8_PB_WO": {"weight": _BLOCKS},  # ModelOpt means dense activations, though servers cast them.
    "FP8_BLOCK_SCALES": {"weight": _BLOCKS, "input": Float8Spec("group", dynamic=True, group_size=128)},
    "MXFP8": MX,
}


class ModelOpt(Dialect):
    name = "modelopt"

    def parse(self) -> None:
        settings = self.settings.child("quantization") if "quantization" in self.settings.fields else self.settings
        layers = settings.child("quantized_layers")
        is_mixed = settings.get("quant_algo", str, "").upper() == "MIXED_PRECISION"
        self.default = {} if is_mixed else _specs(settings)
        self.budget.spend(len(layers.fields) * PER_PATTERN, "its patterns")
        self.by_name = {name: _specs(layers.child(name)) for name in layers.fields}
        self.is_uniform, self.tells_experts_apart = not self.by_name, names_an_expert(self.by_name)
        cache = settings.get("kv_cache_quant_algo", str, None) or settings.get("kv_cache_scheme", (str, dict), "FP8")
        is_float8 = (cache.get("num_bits"), cache.get("type")) == (8, "float") if isinstance(cache, dict) else None
        if not is_float8 and str(cache).upper() != "FP8":
            settings.fail(f"a KV cache in {shortened(cache)} is not supported; f8sub reads FP8")

    def float8_layer(self, layer: StoredLayer) -> Specs:
        names = *layer.identity.names, layer.name.rsplit(".", 2)[0]  # One entry serves all of a layer's experts.
        return next((self.by_name[name] for name in names if name in self.by_name), self.default)

    def float8_choice(self, name: str) -> Hashable:
        return id(self.by_name[name] if name in self.by_name else self.by_name.get(name.rsplit(".", 2)[0]))

    def attention(self, module: Identity) -> Specs:
        return {"k": TENSOR, "v": TENSOR}


def _specs(settings: JsonObject) -> Specs:
    algorithm = settings.get("quant_algo", str, "").upper()
    if algorithm and algorithm not in _ALGORITHMS:
        cause = f"f8sub reads {', '.join(_ALGORITHMS)} and MIXED_PRECISION"
        settings.fail(f"quant_algo {shortened(algorithm)} is not supported; {cause}")
    return _ALGORITHMS.get(algorithm, {})
