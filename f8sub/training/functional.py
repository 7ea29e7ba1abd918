"""The two passes of a float8 linear, as functions that autograd does not see."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.formats import DENSE_DTYPES
from ..ops.gemm.description import as_rows
from ..ops.plans import check_devices
from ..quantization.sharded import is_dtensor
from ..tensor import Float8Tensor
from . import phases
from .casts import QuantizedOperand
from .recipe import TrainingRecipe, checked_recipe


class Saved(NamedTuple):
    """Forward keeps this for backward. The weight is the caller's own tensor, not a copy."""

    recipe: TrainingRecipe
    input_shape: tuple[int, ...]
    input_dtype: torch.dtype
    bias_dtype: torch.dtype | None
    weight: Tensor
    weight_amax: Tensor
    input_codes: Tensor | None  # They are transposed, or None if the weight needs no gradient.
    input_scales: Tensor | None
    weight_version: int | None = None  # `linear_forward` sets it, since autograd does not watch the weight there.


class Gradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def linear_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    recipe: str | TrainingRecipe = "tensorwise",
    *,
    weight_grad: bool = True,
) -> tuple[Tensor, Saved]:
    """Return `x @ weight.T + bias`, computed in float8, and what `linear_backward` takes. Autograd records nothing.

    Args:
        weight_grad: Whether backward will compute the weight's gradient. If not, nothing of `x` is kept.
    """
    recipe = checked_recipe(recipe)
    check_operands(x, weight, bias)
    with torch.no_grad():
        out, saved = forward(x, weight, bias, recipe, weight_grad)
    return out, saved._replace(weight_version=_version_of(weight))


def linear_backward(
    grad_output: Tensor, saved: Saved, *, input_grad: bool = True, float8_input_grad: bool = False
) -> Gradients:
    """Return the gradients of `linear_forward`'s input, weight and bias, with None for those that are not wanted.

    Args:
        saved: From `linear_forward`. The weight must not have changed since.
        input_grad: Whether to compute the input's gradient.
        float8_input_grad: Return it as a Float8Tensor in 1×16 groups, which the product's kernel quantizes.
    """
    if not isinstance(saved, Saved):
        raise TypeError(f"saved must be the second result of linear_forward, not a {type(saved).__name__}")
    _check_dense("grad_output", grad_output)
    if tuple(grad_output.shape) != (shape := (*saved.input_shape[:-1], len(saved.weight))):
        raise ValueError(f"grad_output must have the output's shape, {shape}; got {tuple(grad_output.shape)}")
    check_devices([grad_output, saved.weight])
    if input_grad and len({saved.weight_version, _version_of(saved.weight)} - {None}) > 1:
        raise RuntimeError("The weight has changed since linear_forward; call linear_backward before updating it")
    with torch.no_grad():
        return backward(grad_output, saved, input_grad, float8_input_grad)


def _version_of(weight: Tensor) -> int | None:
    return None if torch.compiler.is_compiling() or weight.is_inference() else weight._version


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: TrainingRecipe, weight_grad: bool
) -> tuple[Tensor, Saved]:
    dtype = output_dtype(x)
    rows, transposed = phases.cast_input(as_rows(x), recipe, transposed=weight_grad)
    codes, amax = phases.cast_weight(weight, recipe)
    out = phases.output(rows, codes, None if bias is None else bias.to(dtype), recipe, dtype)
    if x.dim() != 2:  # Autograd would not let the next layer overwrite a view, and nothing else holds this memory.
        out = torch.ops.aten._unsafe_view.default(out, (*x.shape[:-1], len(weight)))
    return out, saved_for(x, weight, bias, recipe, amax, transposed)


def saved_for(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: TrainingRecipe, amax: Tensor, kept: QuantizedOperand | None
) -> Saved:
    codes, scales = (None, None) if kept is None else kept
    return Saved(recipe, tuple(x.shape), x.dtype, None if bias is None else bias.dtype, weight, amax, codes, scales)


def backward(grad_output: Tensor, saved: Saved, input_grad: bool, as_float8: bool = False) -> Gradients:
    """The weight's gradient comes last, so that the saved input is freed right after its product."""
    recipe, weight, weight_grad = saved.recipe, saved.weight, saved.input_codes is not None
    grad, transposed_grad, sums = phases.cast_gradient(
        as_rows(grad_output), recipe, plain=input_grad, transposed=weight_grad, sums=saved.bias_dtype is not None
    )
    grad_x = grad_weight = None
    if input_grad:
        gemm = phases.float8_input_gradient if as_float8 else phases.input_gradient
        grad_x = gemm(grad, phases.cast_transposed_weight(weight, saved.weight_amax, recipe), recipe, saved.input_dtype)
        grad_x, grad = grad_x if len(saved.input_shape) == 2 else grad_x.view(saved.input_shape), None
    if saved.input_codes is not None and saved.input_scales is not None:
        transposed_x = QuantizedOperand(saved.input_codes, saved.input_scales)
        grad_weight = phases.weight_gradient(transposed_grad, transposed_x, weight, recipe)
    return Gradients(grad_x, grad_weight, None if sums is None else sums.to(saved.bias_dtype))


def output_dtype(x: Tensor) -> torch.dtype:
    """Under autocast, operands go to float8 from the dtypes that they have, so they are rounded only once."""
    return torch.get_autocast_dtype(x.device.type) if _autocasts(x) else x.dtype


def _autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64


def check_operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    operands = {"x": x, "weight": weight} if bias is None else {"x": x, "weight": weight, "bias": bias}
    for name, operand in operands.items():
        _check_dense(name, operand)
    fits_bias = bias is None or bias.shape == weight.shape[:1]
    if x.dim() == 0 or weight.dim() != 2 or x.shape[-1] != weight.shape[1] or not fits_bias:
        shapes = ", ".join(f"{name} {tuple(operand.shape)}" for name, operand in operands.items())
        raise ValueError(f"A linear needs x[..., K], weight[N, K] and bias[N]; got {shapes}")
    if any(operand.device != x.device for operand in operands.values()):
        check_devices(operands.values())
    if any(operand.dtype != x.dtype for operand in operands.values()) and not _autocasts(x):
        dtypes = ", ".join(f"{name} {operand.dtype}" for name, operand in operands.items())
        raise ValueError(f"The dtypes differ: {dtypes}; convert them with .to(dtype), or use autocast")


def _check_dense(name: str, operand: object) -> None:
    if not isinstance(operand, Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(operand).__name__}")
    if isinstance(operand, Float8Tensor):
        raise TypeError(f"{name} is a Float8Tensor, and training makes its own casts; call dequantize() on it first")
    if is_dtensor(operand):
        raise TypeError(f"{name} is a DTensor; for tensor parallelism, use ColumnParallelLinear and RowParallelLinear")
    if operand.dtype not in DENSE_DTYPES or operand.is_nested or operand.layout != torch.strided:
        raise TypeError(f"{name} must be a floating-point tensor, neither sparse nor nested; got {operand.dtype}")
