"""Float8 inference for PyTorch. The names in `__all__` are public; every other name and module is private."""

from . import parallel
from .calibrate import calibrate_
from .checkpoint.reader import open_checkpoint
from .config import Float8DynamicConfig, Float8SchemeConfig, Float8StaticConfig, Float8WeightOnlyConfig
from .from_torchao import PerBlock, PerRow, PerTensor
from .functional import explain, linear
from .fuse import fuse_
from .integrations.loading import load_pretrained
from .integrations.saving import save_pretrained
from .quantize import dequantize_, quantize_
from .scheme import Float8Spec
from .specs import Float8MMConfig
from .tensor import Float8Tensor

__version__ = "0.1.0"

__all__ = [
    "Float8DynamicConfig",
    "Float8MMConfig",
    "Float8SchemeConfig",
    "Float8Spec",
    "Float8StaticConfig",
    "Float8Tensor",
    "Float8WeightOnlyConfig",
    "PerBlock",
    "PerRow",
    "PerTensor",
    "calibrate_",
    "dequantize_",
    "explain",
    "fuse_",
    "linear",
    "load_pretrained",
    "open_checkpoint",
    "parallel",
    "quantize_",
    "save_pretrained",
]
