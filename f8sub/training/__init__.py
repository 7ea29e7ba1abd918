"""A linear layer whose three products run in float8. Inference never imports this package."""

from .convert import convert_
from .functional import linear_backward, linear_forward
from .linear import Float8Linear
from .parallel import ColumnParallelLinear, RowParallelLinear
from .recipe import TrainingRecipe

__all__ = [
    "ColumnParallelLinear",
    "Float8Linear",
    "RowParallelLinear",
    "TrainingRecipe",
    "convert_",
    "linear_backward",
    "linear_forward",
]
