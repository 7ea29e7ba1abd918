"""One small reader for each tool's quantization config. All answer in `Float8Spec`s; `layout` finds the tensors."""

from pathlib import Path

from ..budget import Budget
from ..documents import JsonObject, shortened
from ..folders import MODELOPT_FILE
from .base import Dense, Dialect
from .compressed_tensors import CompressedTensors
from .fp8 import Fbgemm, Fp8, W8a8
from .modelopt import ModelOpt
from .quark import Quark
from .torchao import Torchao

CONFIG_KEYS = ("quantization_config", "compression_config")

_BY_METHOD: dict[str, type[Dialect]] = {
    "compressed-tensors": CompressedTensors,
    "compressed_tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp8": Fp8,
    "fbgemm_fp8": Fbgemm,
    "deepseek_v4_fp8": Fp8,
    "w8a8_fp8": W8a8,
    **dict.fromkeys(["modelopt", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed"], ModelOpt),
    "quark": Quark,
    "torchao": Torchao,
}


def dialect_of(folder: Path, config: JsonObject, metadata: dict[str, str], budget: Budget) -> Dialect:
    places = [(owner, key) for owner in (config, config.child("text_config")) for key in CONFIG_KEYS]
    settings = next((owner.child(key) for owner, key in places if owner.child(key).fields), None)
    method = settings and settings.get("quant_method", str, None)
    if (method is None or method.startswith("modelopt")) and (folder / MODELOPT_FILE).exists():
        return ModelOpt(budget.read_settings(folder / MODELOPT_FILE).child("quantization"), metadata, budget)
    if settings is None:
        return Dense(config, metadata, budget)
    method = method or ("modelopt" if "quant_algo" in settings.fields else "compressed-tensors")
    if method.lower() not in _BY_METHOD:
        settings.fail(f"quant_method {shortened(method)} is not supported; f8sub reads {', '.join(_BY_METHOD)}")
    return _BY_METHOD[method.lower()](settings, metadata, budget)
