"""Products that are caught before torch's dispatcher, to keep eager mode fast."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from ..backends.choose import multiply
from ..backends.product import Operands, make_recipe
from .dispatch import intercepts
from .float8_tensor import Float8Tensor
from .products import as_rows
from .views import alias

_PLAIN = (torch.Tensor, torch.nn.Parameter)


@intercepts(F.linear)
def _linear(function: Any, input: Any, weight: Any, bias: Any = None, **out: Any) -> torch.Tensor:
    """Straight to the cached plan, where the dispatcher would add only time."""
    if out or not _is_plain_linear(input, weight, bias) or _is_observed(input, weight, bias):
        return _product(function, input, weight, bias, **out)
    recipe = make_recipe(weight._grid.axes, None, weight.activation, weight.mm_config, input.dtype)
    shape = input.shape
    if len(shape) == 2:
        return multiply(recipe, Operands(input, None, weight.qdata, weight.scale, bias))
    result = multiply(recipe, Operands(as_rows(input), None, weight.qdata, weight.scale, bias))
    return result.view(*shape[:-1], result.shape[1])


def _is_plain_linear(x: Any, weight: Any, bias: Any) -> bool:
    """Whether the call is well formed. If it is not, the complete route broadcasts, or says what is wrong."""
    if type(x) not in _PLAIN or type(weight) is not Float8Tensor or type(weight.qdata) is not torch.Tensor:
        return False
    if x.is_nested or x.is_sparse or x.is_meta or x.is_neg():  # Kernels would miss a pending negation.
        return False
    shape, x_shape, dtype = weight.shape, x.shape, weight.dtype
    if len(shape) != 2 or not x_shape or x_shape[-1] != shape[1] or x.dtype != dtype:
        return False
    if bias is None:
        return True
    return type(bias) in _PLAIN and bias.shape == (shape[0],) and bias.dtype == dtype and not bias.is_neg()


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
