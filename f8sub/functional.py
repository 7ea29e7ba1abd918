"""The product as a function, and its explanation."""

import torch
import torch.nn.functional as F

from . import hardware
from .backends.choose import Explanation, explain_product
from .backends.product import Operands, Product, as_rows, check_devices, why_x_stays_dense
from .formats import dtype_name
from .grid import Grid
from .tensor import Float8Tensor
from .tensor.products import check_dtypes, codes_and_scale, recipe_for, static_scale


def linear(x: torch.Tensor, weight: Float8Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`x @ weight.T + bias` for a float8 weight. `x` is dense or a Float8Tensor."""
    _check_weight(weight)
    return F.linear(x, weight, bias)


def explain(x: torch.Tensor, weight: Float8Tensor, bias: torch.Tensor | None = None) -> Explanation:
    """Which backend and kernel would run `linear(x, weight, bias)`, and why the others would not. Runs nothing."""
    _check_weight(weight)
    if not isinstance(x, torch.Tensor) or not isinstance(bias, torch.Tensor | None):
        raise TypeError(f"x and bias must be tensors; got {type(x).__name__} and {type(bias).__name__}")
    shapes = [tuple(tensor.shape) for tensor in (x, weight, bias) if tensor is not None]
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or shapes[2:] not in ([], [weight.shape[:1]]):
        raise ValueError(f"explain needs x[..., K], weight[N, K] and bias[N]; got {', '.join(map(str, shapes))}")
    check_dtypes(x, weight, bias)
    rows = as_rows(x)
    recipe = recipe_for(rows, weight, x.dtype)
    operands = Operands(*codes_and_scale(rows), weight.qdata, weight.scale, bias)
    if recipe.is_static:
        operands = operands._replace(x_scale=static_scale(recipe, weight))
    check_devices(operands)
    product = Product(recipe, operands, hardware.describe(weight.device))
    if recipe.x_axes is None:
        activations = f"left dense (weight-only), because {why_x_stays_dense(weight._grid.axes[1], weight.activation)}"
    else:
        how = "already" if recipe.cast is None else "cast to"
        activations = f"{how} {dtype_name(product.x_dtype)} in blocks of {Grid(recipe.x_axes).block_size(rows.shape)}"
        activations += ", with a static scale" if recipe.is_static else ""
    return explain_product(product, activations)


def _check_weight(weight: object) -> None:
    if not isinstance(weight, Float8Tensor):
        raise TypeError(f"weight must be a Float8Tensor, not {type(weight).__name__}; see Float8Tensor.from_hp")
