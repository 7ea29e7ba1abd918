"""Float8 inference for PyTorch. The names in `__all__` are public; every other name and module is private."""

from typing import Any

from . import _moved, parallel  # noqa: F401  # Importing _moved lets old pickles load.
from .checkpoint.any_module import load_model, save_model
from .checkpoint.reader import open_checkpoint
from .core.granularity import PerBlock, PerGroup, PerRow, PerTensor
from .core.scheme import Float8Spec
from .core.specs import Float8MMConfig
from .functional import explain, linear
from .generation import explain_generate
from .integrations import torchao as _torchao  # noqa: F401  # It registers our configs with torchao.
from .integrations.pretrained import load_pretrained, save_pretrained
from .integrations.transformers.registration import register_with_transformers
from .quantization.attention import quantize_attention_
from .quantization.calibrate import calibrate_
from .quantization.config import (
    Float8DynamicConfig,
    Float8SchemeConfig,
    Float8StaticConfig,
    Float8WeightOnlyConfig,
    MXFP8Config,
)
from .quantization.fuse import fuse_
from .quantization.quantize import dequantize_, quantize_
from .sdpa import float8_attention
from .tensor import Float8Tensor
from .verification import verify

__version__ = "0.1.0"

__all__ = [
    "F8subConfig",
    "Float8DynamicConfig",
    "Float8KVCache",
    "Float8MMConfig",
    "Float8SchemeConfig",
    "Float8Spec",
    "Float8StaticConfig",
    "Float8Tensor",
    "Float8WeightOnlyConfig",
    "MXFP8Config",
    "PerBlock",
    "PerGroup",
    "PerRow",
    "PerTensor",
    "calibrate_",
    "dequantize_",
    "explain",
    "explain_generate",
    "float8_attention",
    "fuse_",
    "linear",
    "load_model",
    "load_pretrained",
    "open_checkpoint",
    "parallel",
    "quantize_",
    "quantize_attention_",
    "register_with_transformers",
    "save_model",
    "save_pretrained",
    "verify",
]


def __getattr__(name: str) -> Any:
    """A subclass of one of transformers' classes cannot be defined without importing transformers."""
    if name == "F8subConfig":
        from .integrations.transformers.registration import config_class

        return config_class()
    if name != "Float8KVCache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .integrations.transformers.cache import Float8KVCache

    return Float8KVCache
