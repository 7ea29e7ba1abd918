"""Float8 inference for PyTorch. The names in `__all__` are public; every other name and module is private."""

from . import parallel
from .config import Float8DynamicConfig, Float8WeightOnlyConfig
from .from_torchao import PerBlock, PerRow, PerTensor
from .functional import explain, linear
from .fuse import fuse_
from .quantize import dequantize_, quantize_
from .specs import Float8MMConfig
from .tensor import Float8Tensor

__version__ = "0.1.0"

__all__ = [
    "Float8DynamicConfig",
    "Float8MMConfig",
    "Float8Tensor",
    "Float8WeightOnlyConfig",
    "PerBlock",
    "PerRow",
    "PerTensor",
    "dequantize_",
    "explain",
    "fuse_",
    "linear",
    "parallel",
    "quantize_",
]
