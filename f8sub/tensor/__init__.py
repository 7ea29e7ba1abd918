"""Float8Tensor and its op tables. Importing a table registers its ops."""

import torch

from . import (  # noqa: F401
    copies,
    eager,
    gathers,
    grouped,
    matmul,
    outputs,
    pickling,
    sdpa,
    strided,
    transformer_layers,
    views,
    writes,
)
from .float8_tensor import Float8Tensor

if torch.distributed.is_available():
    from . import collectives, compile_cache  # noqa: F401

__all__ = ["Float8Tensor"]
