"""Sequence-parallel training layers. Saved models name both classes, so they cannot move.

Each pass of either layer has one collective, from `f8sub.parallel`. The weight's gradient reuses the float8 codes that
the collective has gathered.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._torch import differentiable_collective
from ..core import numerics
from ..core.grid import Grid
from ..core.specs import ActivationSpec
from ..ops.gemm.description import as_rows
from ..parallel import _checked_group, all_gather_matmul, matmul_reduce_scatter
from ..tensor import Float8Tensor, ranks
from ..tensor.float8_tensor import wrap
from . import functional, phases
from .casts import QuantizedOperand, cast_both, find_amax, padded
from .linear import LinearWithRecipe, check_main_grad, stash, unstashed
from .recipe import SCALINGS, TrainingRecipe


def _operand(
    cast: QuantizedOperand, k: int, dtype: torch.dtype, recipe: TrainingRecipe, casts_to: torch.dtype | None = None
) -> Float8Tensor:
    """Wrap `cast` without its padding. For a weight, `casts_to` is the format of the GEMM's other operand."""
    axes, rule, _ = SCALINGS[recipe.scaling]
    spec = None if casts_to is None else ActivationSpec(casts_to, axes[0].block, axes[1].block, mx_rule=rule.mx_rule)
    return wrap(
        cast.codes[:, :k], cast.scales, Grid(axes).with_k(1), dtype, spec, recipe.mm_config, mx_rule=rule.mx_rule
    )


def _for_backward(recipe: TrainingRecipe) -> TrainingRecipe:
    return dataclasses.replace(recipe, mm_config=dataclasses.replace(recipe.mm_config, use_fast_accum=False))


def _codes_and_scales(gathered: Any) -> QuantizedOperand:
    rows: Any = as_rows(gathered)
    return QuantizedOperand(rows.qdata, rows.scale)


def _transposed(gathered: QuantizedOperand, scaling: str) -> QuantizedOperand:
    """Codes under one scale are only transposed. Others are scaled along the wrong axis, and are rounded again."""
    (codes, scales), axes = gathered, SCALINGS[scaling].axes
    if axes[0].is_whole:
        transposed = F.pad(codes.view(torch.uint8).t(), (0, padded(len(codes)) - len(codes)))
        return QuantizedOperand(transposed.contiguous().view(codes.dtype), scales)
    values = numerics.dequantize(codes, scales, axes)
    return cast_both(values, find_amax(values, scaling)[0], scaling, codes.dtype, plain=False)[1]


class _Column(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: TrainingRecipe, group: Any) -> Tensor:
        codes, amax = phases.cast_weight(weight, recipe)
        with phases.labelled("output"):
            operand = _operand(codes, weight.shape[1], weight.dtype, recipe, recipe.activation_dtype)
            out, gathered = all_gather_matmul(x, operand, bias, group)
        kept = _codes_and_scales(gathered) if ctx.needs_input_grad[1] else None
        stash(ctx, functional.saved_for(x, weight, bias, _for_backward(recipe), amax, kept))
        ctx.group = group
        return out.detach()  # Autograd would not let the next layer overwrite a view.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved: Any = unstashed(ctx)
        recipe, weight, (input_grad, weight_grad, bias_grad) = saved.recipe, saved.weight, ctx.needs_input_grad[:3]
        grad, transposed_grad, sums = phases.cast_gradient(
            as_rows(grad_output), recipe, plain=input_grad, transposed=weight_grad, sums=bias_grad
        )
        grad_x = grad_weight = None
        if input_grad:
            operands = grad, phases.cast_transposed_weight(weight, saved.weight_amax, recipe)
            with phases.labelled("input_gradient"):
                left, right = (_operand(cast, len(weight), saved.input_dtype, recipe) for cast in operands)
                grad_x = matmul_reduce_scatter(left, right, None, ctx.group).view(saved.input_shape)
            del grad, operands, left, right
        if weight_grad:
            with phases.labelled("cast_input"):
                transposed_x = _transposed(QuantizedOperand(saved.input_codes, saved.input_scales), recipe.scaling)
            grad_weight = phases.weight_gradient(transposed_grad, transposed_x, weight, recipe)
        return grad_x, grad_weight, None if sums is None else sums.to(saved.bias_dtype), None, None


class _Row(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: TrainingRecipe, group: Any) -> Tensor:
        rows, transposed = phases.cast_input(as_rows(x), recipe, transposed=ctx.needs_input_grad[1])
        codes, amax = phases.cast_weight(weight, recipe)
        with phases.labelled("output"):
            left = _operand(rows, x.shape[-1], x.dtype, recipe).view(x.shape)
            out = matmul_reduce_scatter(left, _operand(codes, weight.shape[1], weight.dtype, recipe), bias, group)
        stash(ctx, functional.saved_for(x, weight, bias, _for_backward(recipe), amax, transposed))
        ctx.group = group
        return out.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved: Any = unstashed(ctx)
        recipe, weight, (input_grad, weight_grad, bias_grad) = saved.recipe, saved.weight, ctx.needs_input_grad[:3]
        if recipe.stochastic_rounding or not input_grad:  # The collective rounds to nearest, and always multiplies.
            whole = ranks.gather_stacked(grad_output, ctx.group).flatten(0, 1)
            return *functional.backward(whole, saved, input_grad), None, None

        transposed_weight = phases.cast_transposed_weight(weight, saved.weight_amax, recipe)
        with phases.labelled("input_gradient"):
            operand = _operand(transposed_weight, len(weight), grad_output.dtype, recipe, recipe.gradient_dtype)
            grad_x, gathered = all_gather_matmul(grad_output, operand, None, ctx.group)
        del transposed_weight, operand
        grad_weight = grad_bias = None
        if weight_grad:
            with phases.labelled("cast_gradient"):
                transposed_grad, gathered = _transposed(_codes_and_scales(gathered), recipe.scaling), None
            transposed_x = QuantizedOperand(saved.input_codes, saved.input_scales)
            grad_weight = phases.weight_gradient(transposed_grad, transposed_x, weight, recipe)
        if bias_grad:
            sums = as_rows(grad_output).sum(0, dtype=torch.float32)
            dist.all_reduce(sums, group=ctx.group)
            grad_bias = sums.to(saved.bias_dtype)
        return grad_x, grad_weight, grad_bias, None, None


class _ParallelLinear(LinearWithRecipe):
    _function: Any
    _dense: Callable[..., Tensor]  # It runs in eval mode.
    _quantized: Callable[..., Tensor]  # It runs after `quantize_`.

    def __init__(self, *sizes: Any, group: "dist.ProcessGroup | None" = None, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ParallelLinear":
        """The copy shares the group, which cannot be copied."""
        memo[id(self.group)] = self.group
        memo[id(self)] = twin = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        group = _checked_group(self.group)
        if isinstance(self.weight, Float8Tensor):
            return self._quantized(input, self.weight, group)
        if not self.training:
            return self._dense(input, group)
        if self.recipe.use_main_grad and self.weight.requires_grad:
            check_main_grad(self.weight)
        return self._function.apply(input, self.weight, self.bias, self.recipe, group)


class ColumnParallelLinear(_ParallelLinear):
    """The layer maps this rank's tokens [M / ranks, ..., K] to its features of all tokens, [M, ..., N on this rank].

    It takes Float8Linear's arguments, with this rank's `out_features`, and `group`.
    """

    _function = _Column

    def _dense(self, x: Tensor, group: "dist.ProcessGroup") -> Tensor:
        return F.linear(differentiable_collective("all_gather")(x.contiguous(), 0, group), self.weight, self.bias)

    def _quantized(self, x: Tensor, weight: Float8Tensor, group: "dist.ProcessGroup") -> Tensor:
        return all_gather_matmul(x, weight, self.bias, group)[0]


class RowParallelLinear(_ParallelLinear):
    """The layer maps this rank's features of all tokens [M, ..., K on this rank] to its tokens, [M / ranks, ..., N].

    It takes Float8Linear's arguments, with this rank's `in_features`, and `group`. Every rank holds the whole bias,
    and gets the whole of its gradient.
    """

    _function = _Row

    def reset_parameters(self) -> None:
        """Ranks draw different weights, and must still agree on the bias."""
        super().reset_parameters()
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def _dense(self, x: Tensor, group: "dist.ProcessGroup") -> Tensor:
        bias: Any = self.bias
        if bias is not None and group.rank() > 0:
            bias = bias - bias.detach()  # It is added once, and still has its gradient on every rank.
        return differentiable_collective("reduce_scatter")(F.linear(x, self.weight, bias), "sum", 0, group)

    def _quantized(self, x: Tensor, weight: Float8Tensor, group: "dist.ProcessGroup") -> Tensor:
        return matmul_reduce_scatter(x, weight, self.bias, group)
