"""Float8Tensor and its op tables. Importing a table registers its ops."""

import torch

from . import copies, eager, gathers, grouped, outputs, pickling, products, strided, transformer_layers, views, writes  # noqa: F401
from .float8_tensor import Float8Tensor

if torch.distributed.is_available():
    from . import collectives, compile_cache  # noqa: F401

__all__ = ["Float8Tensor"]
