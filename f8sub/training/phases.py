"""The three casts and three products of a training step, each under its own profiler label."""

import contextlib
import functools
from typing import Any

import torch

from .. import ops
from .._torch import is_profiling, is_traced
from ..core import hardware
from ..core.grid import Axis, Grid
from ..core.specs import ActivationSpec, Float8MMConfig
from ..kernels.operands import Epilogue
from ..ops.gemm.choose import run_gemm
from ..ops.gemm.description import GemmRecipe, Operands
from ..tensor.float8_tensor import wrap
from .casts import QuantizedOperand, cast_both, find_amax
from .recipe import SCALINGS, TrainingRecipe

_GRADIENT_GROUP = 16

_Settings = tuple[str, torch.dtype, bool, bool, str | None]  # These are the first arguments of `_product_recipe`.


def labelled(phase: str) -> contextlib.AbstractContextManager[Any]:
    """A label takes host time, so it is made only while the profiler runs."""
    if torch.compiler.is_compiling() or not is_profiling():
        return contextlib.nullcontext()
    return torch.profiler.record_function(f"f8sub.{phase}")


def cast_input(x: torch.Tensor, recipe: TrainingRecipe, *, plain: bool = True, transposed: bool) -> tuple[Any, Any]:
    with labelled("cast_input"):
        amax, _ = find_amax(x, recipe.scaling)
        return cast_both(x, amax, recipe.scaling, recipe.activation_dtype, plain=plain, transposed=transposed)


def cast_weight(weight: torch.Tensor, recipe: TrainingRecipe) -> tuple[QuantizedOperand, torch.Tensor]:
    """Also return the amax. Backward casts the weight again from it, which costs a read and saves keeping a copy."""
    with labelled("cast_weight"):
        amax, _ = find_amax(weight, recipe.scaling)
        return cast_both(weight, amax, recipe.scaling, recipe.weight_dtype, transposed=False)[0], amax


def cast_transposed_weight(weight: torch.Tensor, amax: torch.Tensor, recipe: TrainingRecipe) -> QuantizedOperand:
    with labelled("cast_weight"):
        return cast_both(weight, amax, recipe.scaling, recipe.weight_dtype, plain=False)[1]


def cast_gradient(
    grad: torch.Tensor, recipe: TrainingRecipe, *, plain: bool, transposed: bool, sums: bool = False
) -> tuple[Any, Any, torch.Tensor | None]:
    """Return the gradient and its transpose in float8, and the bias's gradient in float32."""
    with labelled("cast_gradient"):
        amax, totals = find_amax(grad, recipe.scaling, sums=sums)
        seed = _new_seed(grad.device, recipe)
        dtype = recipe.gradient_dtype
        copies = cast_both(grad, amax, recipe.scaling, dtype, plain=plain, transposed=transposed, seed=seed)
        return copies[0], copies[1], totals if sums else None


def output(
    x: QuantizedOperand, weight: QuantizedOperand, bias: torch.Tensor | None, recipe: TrainingRecipe, dtype: torch.dtype
) -> torch.Tensor:
    with labelled("output"):
        return _product(x, weight, bias, _settings(recipe, dtype, is_forward=True))


def input_gradient(
    grad: QuantizedOperand, transposed_weight: QuantizedOperand, recipe: TrainingRecipe, dtype: torch.dtype
) -> torch.Tensor:
    with labelled("input_gradient"):
        return _product(grad, transposed_weight, None, _settings(recipe, dtype))


def float8_input_gradient(
    grad: QuantizedOperand, transposed_weight: QuantizedOperand, recipe: TrainingRecipe, dtype: torch.dtype
) -> torch.Tensor:
    with labelled("input_gradient"):
        device = grad.codes.device
        text = _text(*_settings(recipe, dtype), hardware.dtype_on(device, recipe.gradient_dtype))
        codes, scales = ops.linear_to_float8(*grad, *transposed_weight, None, None, _new_seed(device, recipe), text)
        return wrap(codes, scales, Grid((Axis(1), Axis(_GRADIENT_GROUP, is_k=True))), dtype, None, recipe.mm_config)


def weight_gradient(
    transposed_grad: QuantizedOperand, transposed_x: QuantizedOperand, weight: torch.Tensor, recipe: TrainingRecipe
) -> torch.Tensor | None:
    """Return the gradient, or None if it was added to `weight.main_grad`."""
    with labelled("weight_gradient"):
        if not recipe.use_main_grad:
            return _product(transposed_grad, transposed_x, None, _settings(recipe, weight.dtype))
        text = _text(*_settings(recipe, torch.float32))
        ops.add_linear_(main_grad_of(weight), *transposed_grad, *transposed_x, text)
        return None


def main_grad_of(weight: torch.Tensor) -> torch.Tensor:
    total = getattr(weight, "main_grad", None)
    wanted = (weight.shape, torch.float32, weight.device, True)
    if not isinstance(total, torch.Tensor) or (total.shape, total.dtype, total.device, total.is_contiguous()) != wanted:
        raise ValueError(
            f"use_main_grad needs weight.main_grad, a contiguous float32 tensor of shape {tuple(weight.shape)} on "
            f"{weight.device}; set it to torch.zeros(weight.shape, device=weight.device)"
        )
    return total


def _new_seed(device: torch.device, recipe: TrainingRecipe) -> torch.Tensor | None:
    """The seed is drawn on the device, so that every replay of a CUDA graph has its own."""
    return torch.randint(1 << 62, (1,), device=device) if recipe.stochastic_rounding else None


def _product(
    left: QuantizedOperand, right: QuantizedOperand, bias: torch.Tensor | None, settings: _Settings
) -> torch.Tensor:
    if is_traced(left.codes):
        return ops.linear(*left, *right, bias, None, _text(*settings))
    return run_gemm(
        _product_recipe(*settings), Operands(left.codes, left.scales, right.codes, right.scales, Epilogue(bias))
    )


def _settings(recipe: TrainingRecipe, dtype: torch.dtype, *, is_forward: bool = False) -> _Settings:
    """The settings are plain values, so that Dynamo can guard on them."""
    config = recipe.mm_config
    return recipe.scaling, dtype, config.emulate, config.use_fast_accum and is_forward, config.backend


@torch.compiler.assume_constant_result  # Dynamo cannot trace JSON.
def _text(*settings: Any) -> str:
    return _cached_text(_product_recipe(*settings))


_cached_text = functools.cache(GemmRecipe.to_text)


@functools.cache
def _product_recipe(
    scaling: str,
    dtype: torch.dtype,
    emulate: bool,
    is_fast: bool,
    backend: str | None,
    code_dtype: torch.dtype | None = None,
) -> GemmRecipe:
    axes, config = SCALINGS[scaling].axes, Float8MMConfig(emulate, is_fast, backend=backend)
    result = None if code_dtype is None else ActivationSpec(code_dtype, 1, _GRADIENT_GROUP)
    return GemmRecipe(axes, axes, None, config, dtype, output=result)
