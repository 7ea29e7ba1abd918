"""Products that are caught before torch's dispatcher, to keep eager mode fast."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from ..kernels import Refused
from ..ops.gemm import choose
from ..ops.gemm.description import Operands
from .dispatch import intercepts
from .float8_tensor import Float8Tensor
from .matmul import recipe_for
from .views import alias

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _LastCall(NamedTuple):
    """A decoding loop repeats each layer's call, and one check in C++ then stands for thirty in Python."""

    fits: Callable[..., bool]  # Types, layouts, devices, and pending negations.
    settings: tuple[Any, ...]
    device: int
    run: choose.Run


@intercepts(F.linear)
def _linear(function: Any, input: Any, weight: Any, bias: Any = None, **out: Any) -> torch.Tensor:
    """Straight to the cached plan, where the dispatcher would add only time."""
    if out or type(weight) is not Float8Tensor or not _are_plain(input, bias) or _is_observed(input, weight, bias):
        return _product(function, input, weight, bias, **out)
    operands = Operands(input, weight.activation_scale, weight.qdata, weight.scale, bias)
    tensors = [tensor for tensor in operands if tensor is not None]
    settings = weight._grid, weight.activation, weight.mm_config, weight._activation_grid, len(tensors)
    last = choose.last_calls.get(id(weight))
    if (
        last is not None
        and last.settings == settings
        and last.fits(weight, *tensors)
        and (last.device < 0 or last.device == torch._C._cuda_getDevice())
        and _are_aligned(tensors)
    ):
        try:
            return last.run(operands)
        except Refused:
            pass
    if not _is_well_formed(input, weight, bias):
        return _product(function, input, weight, bias)
    recipe = recipe_for(None, weight, input.dtype)
    if recipe.cast is None and operands.x_scale is not None:
        return choose.run_gemm(recipe, operands._replace(x_scale=None))
    result = choose.run_gemm(recipe, operands)
    if _are_aligned(tensors) and (run := choose.known_plan(recipe, operands)):
        _remember(weight, tensors, settings, run)
    return result


def _are_aligned(tensors: list[torch.Tensor]) -> bool:
    addresses = 0
    for tensor in tensors:
        addresses |= tensor.data_ptr()
    return addresses & 15 == 0


def _remember(weight: Float8Tensor, tensors: list[torch.Tensor], settings: tuple[Any, ...], run: choose.Run) -> None:
    """It keeps no tensor. Another weight may come to have the same id, and must then pass the same checks."""
    if len(choose.last_calls) >= choose.MOST_PLANS:
        choose.last_calls.clear()
    guards = TensorGuards(weight, *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)  # type: ignore[misc,arg-type]
    device = weight.get_device() if weight.is_cuda else -1
    choose.last_calls[id(weight)] = _LastCall(guards.check, settings, device, run)


def _are_plain(x: Any, bias: Any) -> bool:
    """TensorGuards would crash on a tensor without sizes or strides."""
    if type(x) not in _PLAIN or x.is_nested or x.layout is not torch.strided:
        return False
    return bias is None or _are_plain(bias, None)


def _is_well_formed(x: torch.Tensor, weight: Float8Tensor, bias: torch.Tensor | None) -> bool:
    """If it is not, the complete route broadcasts, or says what is wrong."""
    if type(weight.qdata) is not torch.Tensor or x.is_meta or x.is_neg():  # Kernels would miss a pending negation.
        return False
    shape, x_shape, dtype = weight.shape, x.shape, weight.dtype
    if len(shape) != 2 or not x_shape or x_shape[-1] != shape[1] or x.dtype != dtype:
        return False
    return bias is None or (bias.shape == (shape[0],) and bias.dtype == dtype and not bias.is_neg())


def _is_observed(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Whether autograd, autocast, a tracer or a transform has to see the call."""
    return bool(
        (
            torch.is_grad_enabled()
            and (x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad))
        )
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


@intercepts(
    *(getattr(owner, name) for owner in (torch, torch.Tensor) for name in ("mm", "addmm", "bmm", "baddbmm", "matmul")),
    torch.Tensor.__matmul__,
    torch.Tensor.__rmatmul__,
    F.multi_head_attention_forward,
)
def _product(function: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("out") is None:
        args = tuple(map(_stand_in, args))
        kwargs = {name: _stand_in(value) for name, value in kwargs.items()}
    return function(*args, **kwargs)


def _stand_in(operand: Any) -> Any:
    """An alias of a frozen weight, with autocast's dtype if that is on.

    Autocast would copy the whole weight on every call, only to change its outer dtype. And autograd would hold on to
    the parameter itself, which Module.to could then not swap.
    """
    if not isinstance(operand, Float8Tensor) or operand.requires_grad or operand.is_meta:
        return operand
    device_type = operand.device.type
    if (
        operand.dtype != torch.float64
        and torch._C._is_any_autocast_enabled()
        and torch.is_autocast_enabled(device_type)
    ):
        return alias(operand, operand.qdata, operand.scale, operand._grid, torch.get_autocast_dtype(device_type))
    return operand.detach() if torch.is_grad_enabled() else operand
