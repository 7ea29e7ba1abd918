"""GEMMs that are caught before torch's dispatcher, to keep eager mode fast."""

from typing import Any

import torch
import torch.nn.functional as F

from .. import _torch
from ..kernels import Refused
from ..kernels.operands import NO_EPILOGUE, NO_PROLOGUE, Epilogue
from ..ops import plans
from ..ops.gemm.choose import GEMM, run_gemm
from ..ops.gemm.description import Operands
from .dispatch import intercepts
from .float8_tensor import Float8Tensor
from .matmul import recipe_for
from .views import alias

_PLAIN, _STRIDED, _new_tuple = (torch.Tensor, torch.nn.Parameter), torch.strided, tuple.__new__

# By a weight's id: its settings and device at its last call, and the entry of the plan cache that served it. A decoding
# loop repeats each call, and one check in C++ then stands for the key. A weight that inherits the id is checked too.
_last_calls: dict[int, tuple[tuple[object, ...], int, plans.Entry]] = {}


@intercepts(F.linear)
def _linear(function: Any, input: Any, weight: Any, bias: Any = None, **out: Any) -> torch.Tensor:
    """Go straight to the cached plan, where the dispatcher would add only time."""
    if out or type(weight) is not Float8Tensor or not _are_plain(input, bias) or _is_observed(input, weight, bias):
        return _product(function, input, weight, bias, **out)
    codes, scale, static = weight.qdata, weight.scale, weight.activation_scale
    epilogue = NO_EPILOGUE if bias is None else Epilogue(bias)
    # A named tuple's own constructor is written in Python, and slower.
    operands = _new_tuple(Operands, (input, static, codes, scale, epilogue, NO_PROLOGUE, None, None))
    tensors = [input, codes, scale] if static is None else [input, static, codes, scale]
    if bias is not None:
        tensors.append(bias)
    settings = weight._grid, weight.activation, weight.mm_config, weight._activation_grid, len(tensors)
    if last := _last_calls.get(id(weight)):
        last_settings, device, entry = last
        is_same = last_settings == settings and (device < 0 or device == _torch.current_device())
        if is_same and (run := entry.run) and entry.fits and entry.fits(weight, *tensors) and _are_aligned(tensors):
            try:
                return run(operands)
            except Refused:
                pass
    if not _is_well_formed(input, weight, bias):
        return _product(function, input, weight, bias)
    recipe = recipe_for(None, weight, input.dtype)
    if recipe.cast is None and operands.x_scale is not None:
        return run_gemm(recipe, operands._replace(x_scale=None))
    result, entry = plans.run_entry(GEMM, recipe, operands)
    if _are_aligned(tensors):
        if not (entry.fits and entry.fits(weight, *tensors)):  # All weights of one shape share the check.
            entry.fits = _torch.layout_guard(weight, *tensors)
        if len(_last_calls) >= plans.MOST_PLANS:
            _last_calls.popitem()
        _last_calls[id(weight)] = settings, input.get_device(), entry
    return result


def _are_aligned(tensors: list[torch.Tensor]) -> bool:
    excess = 0
    for tensor in tensors:
        excess |= tensor.data_ptr() & 15  # Python makes no object for a small integer.
    return not excess


def _are_plain(x: Any, bias: Any) -> bool:
    """TensorGuards would crash on a tensor without sizes or strides."""
    if type(x) not in _PLAIN or x.is_nested or x.layout is not _STRIDED:
        return False
    return bias is None or _are_plain(bias, None)


def _is_well_formed(x: torch.Tensor, weight: Float8Tensor, bias: torch.Tensor | None) -> bool:
    """Other calls take the complete route, which broadcasts or says what is wrong."""
    if type(weight.qdata) is not torch.Tensor or x.is_meta or x.is_neg():  # Kernels would miss a pending negation.
        return False
    shape, x_shape, dtype = weight.shape, x.shape, weight.dtype
    if len(shape) != 2 or not x_shape or x_shape[-1] != shape[1] or x.dtype != dtype:
        return False
    return bias is None or (bias.shape == (shape[0],) and bias.dtype == dtype and not bias.is_neg())


def _is_observed(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Whether autograd, autocast, a tracer or a transform has to see the call."""
    needs_gradient = torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )
    return needs_gradient or _torch.is_any_autocast_enabled() or _torch.is_recorded() or _torch.is_transformed()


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
    if (dtype := _torch.autocast_dtype(operand)) != operand.dtype:
        return alias(operand, operand.qdata, operand.scale, operand._grid, dtype)
    return operand.detach() if torch.is_grad_enabled() else operand
