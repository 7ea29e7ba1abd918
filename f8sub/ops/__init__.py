"""Operations on plain tensors, each of which picks a kernel for its operands. Importing this registers them."""

from .attention.library import append, decode, resized
from .attention.prefill import attention
from .gemm.library import add_linear_, grouped_linear, linear, linear_to_float8, quantize, residual_linear
from .rows import cast_rows

__all__ = [
    "add_linear_",
    "append",
    "attention",
    "cast_rows",
    "decode",
    "grouped_linear",
    "linear",
    "linear_to_float8",
    "quantize",
    "residual_linear",
    "resized",
]
