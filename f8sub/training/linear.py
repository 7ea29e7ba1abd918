"""The trainable layer. Saved models name `Float8Linear`, so it cannot move."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .._torch import is_reduced_by_ddp
from ..nn.base import ManagedLayer
from ..tensor import Float8Tensor
from . import functional, phases
from .functional import Saved
from .recipe import TrainingRecipe, checked_recipe


def stash(ctx: Any, saved: Saved) -> None:
    """Tensors go through `save_for_backward`, where checkpointing and offloading find them."""
    ctx.recipe, ctx.input_shape, ctx.input_dtype = saved.recipe, saved.input_shape, saved.input_dtype
    ctx.bias_dtype = saved.bias_dtype if ctx.needs_input_grad[2] else None
    ctx.save_for_backward(saved.weight, saved.weight_amax, saved.input_codes, saved.input_scales)
    if saved.recipe.use_main_grad:
        ctx.parameter = saved.weight  # What a hook for saved tensors gives back has lost its attributes.


def unstashed(ctx: Any) -> Saved:
    weight, amax, codes, scales = ctx.saved_tensors
    weight = ctx.parameter if ctx.recipe.use_main_grad else weight
    return Saved(ctx.recipe, ctx.input_shape, ctx.input_dtype, ctx.bias_dtype, weight, amax, codes, scales)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: TrainingRecipe) -> Tensor:
        out, saved = functional.forward(x, weight, bias, recipe, ctx.needs_input_grad[1])
        stash(ctx, saved)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_weight, grad_bias = functional.backward(grad_output, unstashed(ctx), ctx.needs_input_grad[0])
        return grad_x, grad_weight, grad_bias, None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: TrainingRecipe) -> Tensor:
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias, recipe)
    return functional.forward(x, weight, bias, recipe, False)[0]


def check_main_grad(weight: Tensor) -> None:
    """DDP can be detected only in its forward, which reentrant checkpointing runs without gradients."""
    if torch.is_grad_enabled():
        phases.main_grad_of(weight)
    if is_reduced_by_ddp(weight):
        raise RuntimeError(
            "DistributedDataParallel averages weight.grad and would miss main_grad; drop use_main_grad, or all-reduce "
            "the gradients yourself"
        )


@torch.compiler.disable  # A compiled backward cannot write to an attribute of a parameter.
def _with_main_grad(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: TrainingRecipe) -> Tensor:
    check_main_grad(weight)
    return _linear(x, weight, bias, recipe)


class LinearWithRecipe(nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | TrainingRecipe = "tensorwise",
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = checked_recipe(recipe)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.scaling}"


class Float8Linear(ManagedLayer, LinearWithRecipe, replaceable=True):
    """An nn.Linear whose three products run in float8 while it is in training mode. Its parameters stay dense."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias, recipe = self.weight, self.bias, self.recipe
        if not self.training or isinstance(weight, Float8Tensor):
            return F.linear(input, weight, bias)
        functional.check_operands(input, weight, bias)
        if recipe.use_main_grad and weight.requires_grad:
            return _with_main_grad(input, weight, bias, recipe)
        return _linear(input, weight, bias, recipe)

    def before_quantize_(self) -> None:
        """The layer becomes a plain nn.Linear, unless it has a forward of the user's own."""
        if type(self) is Float8Linear and "forward" not in vars(self):
            del self.recipe
            self.__class__ = nn.Linear  # type: ignore[assignment]
