"""Float8Tensor and its op tables. Importing a table registers its ops."""

from . import copies, eager, gathers, products, transformer_layers, views, writes  # noqa: F401
from .float8_tensor import Float8Tensor

__all__ = ["Float8Tensor"]
