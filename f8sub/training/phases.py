"""The three casts and three products of a training step, each under its own profiler label."""

import contextlib
import functools
from typing import Any

import torch

from .. import ops
from ..core import hardware
from ..core.grid import Axis, Grid
from ..core.specs import ActivationSpec, Float8MMConfig
from ..ops.gemm.choose import run_gemm
from ..ops.gemm.description import GemmRecipe, Operands
from ..tensor.float8_tensor import wrap
from .casts import QuantizedOperand, cast_both, is_traced, survey
from .recipe import SCALINGS, TrainingRecipe

_GRADIENT_GROUP = 16


def labelled(phase: str) -> contextlib.AbstractContextManager[Any]:
    """A label takes host time even when nobody listens, so there is none then."""
    if torch.compiler.is_compiling() or not torch.autograd._profiler_enabled():
        return contextlib.nullcontext()
    return torch.profiler.record_function(f"f8sub.{phase}")


def cast_input(x: torch.Tensor, recipe: TrainingRecipe, *, plain: bool = True, turned: bool) -> tuple[Any, Any]:
    with labelled("cast_input"):
        amax, _ = survey(x, recipe.scaling)
        return cast_both(x, amax, recipe.scaling, recipe.activation_dtype, plain=plain, turned=turned)


def cast_weight(weight: torch.Tensor, recipe: TrainingRecipe) -> tuple[QuantizedOperand, torch.Tensor]:
    """Also what `turn_weight` takes. Casting twice costs one more read, and no copy has to wait for backward."""
    with labelled("cast_weight"):
        amax, _ = survey(weight, recipe.scaling)
        return cast_both(weight, amax, recipe.scaling, recipe.weight_dtype, turned=False)[0], amax


def turn_weight(weight: torch.Tensor, amax: torch.Tensor, recipe: TrainingRecipe) -> QuantizedOperand:
    with labelled("cast_weight"):
        return cast_both(weight, amax, recipe.scaling, recipe.weight_dtype, plain=False)[1]


def cast_gradient(
    grad: torch.Tensor, recipe: TrainingRecipe, *, plain: bool, turned: bool, sums: bool = False
) -> tuple[Any, Any, torch.Tensor | None]:
    """Both copies, and the bias's gradient in float32."""
    with labelled("cast_gradient"):
        amax, totals = survey(grad, recipe.scaling, sums=sums)
        seed = _new_seed(grad.device, recipe)
        copies = cast_both(grad, amax, recipe.scaling, recipe.gradient_dtype, plain=plain, turned=turned, seed=seed)
        return copies[0], copies[1], totals if sums else None


def output(
    x: QuantizedOperand, weight: QuantizedOperand, bias: torch.Tensor | None, recipe: TrainingRecipe, dtype: torch.dtype
) -> Any:
    with labelled("output"):
        return _product(x, weight, bias, _settings(recipe, dtype, is_forward=True))


def input_gradient(
    grad: QuantizedOperand, turned_weight: QuantizedOperand, recipe: TrainingRecipe, dtype: torch.dtype
) -> torch.Tensor:
    with labelled("input_gradient"):
        return _product(grad, turned_weight, None, _settings(recipe, dtype))


def float8_input_gradient(
    grad: QuantizedOperand, turned_weight: QuantizedOperand, recipe: TrainingRecipe, dtype: torch.dtype
) -> torch.Tensor:
    with labelled("input_gradient"):
        device = grad.codes.device
        text = _text(*_settings(recipe, dtype), hardware.dtype_on(device, recipe.gradient_dtype))
        codes, scales = ops.linear_to_float8(*grad, *turned_weight, None, None, _new_seed(device, recipe), text)
        return wrap(codes, scales, Grid((Axis(1), Axis(_GRADIENT_GROUP, is_k=True))), dtype, None, recipe.mm_config)


def weight_gradient(
    turned_grad: QuantizedOperand, turned_x: QuantizedOperand, weight: torch.Tensor, recipe: TrainingRecipe
) -> Any:
    """None if it was added to `weight.main_grad`."""
    with labelled("weight_gradient"):
        if not recipe.use_main_grad:
            return _product(turned_grad, turned_x, None, _settings(recipe, weight.dtype))
        ops.add_linear_(main_grad_of(weight), *turned_grad, *turned_x, _text(*_settings(recipe, torch.float32)))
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
    """Drawn on the device, so that every replay of a CUDA graph has its own."""
    return torch.randint(1 << 62, (1,), device=device) if recipe.stochastic_rounding else None


def _product(
    left: QuantizedOperand, right: QuantizedOperand, bias: torch.Tensor | None, settings: tuple[Any, ...]
) -> torch.Tensor:
    if is_traced(left.codes):
        return ops.linear(*left, *right, bias, None, _text(*settings))
    return run_gemm(_product_recipe(*settings), Operands(left.codes, left.scales, right.codes, right.scales, bias))


def _settings(recipe: TrainingRecipe, dtype: torch.dtype, *, is_forward: bool = False) -> tuple[Any, ...]:
    """Plain values, on which Dynamo can guard."""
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
