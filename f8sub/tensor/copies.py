"""Copies, moves and allocations, and the rest of what torch asks of a parameter."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils import dlpack

from .. import _torch
from ..core import hardware
from ..core.formats import DENSE_DTYPES, movable, stored
from .dispatch import aten, implements, intercepts, unsupported
from .float8_tensor import FIELDS, Float8Tensor, native_codes
from .writes import check_values

_REGISTRATION = _torch.forbid_shallow_copies(Float8Tensor)


def _dense_dtype(tensor: Float8Tensor, dtype: torch.dtype | None) -> torch.dtype:
    if dtype is not None and dtype not in DENSE_DTYPES:
        raise unsupported(f"Converting to {dtype}")
    return dtype or tensor.dtype


def _for_scale(options: dict[str, Any]) -> dict[str, Any]:
    """Scales follow the layout that the codes get."""
    return options | {"memory_format": torch.preserve_format}


@implements(aten.clone.default, aten._to_copy.default)
def _copy(op: Any, tensor: Float8Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> Float8Tensor:
    """A new dtype changes only what the tensor stands for; it stays float8 inside."""
    dtype = _dense_dtype(tensor, dtype)
    codes, scale = op(tensor.qdata, **options), op(movable(tensor.scale), **_for_scale(options))
    if codes.device != tensor.device:
        codes, scale = native_codes(codes, stored(scale, tensor.scale.dtype))
    return tensor._owning(codes, scale, tensor._grid, dtype)


@implements(aten.empty_like.default, aten.zeros_like.default)
def _unset_like(op: Any, tensor: Float8Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> Float8Tensor:
    """Zero scales mean unset. Codes are zero too, so that setting a scale reveals no leftover bytes."""
    dtype = _dense_dtype(tensor, dtype)
    scale = aten.zeros_like.default(movable(tensor.scale), **_for_scale(options))
    code_dtype = tensor.qdata.dtype
    if scale.device != tensor.device:
        code_dtype = hardware.dtype_on(scale.device, code_dtype)
    codes = aten.zeros_like.default(tensor.qdata, dtype=code_dtype, **options)
    static = tensor._static_through(lambda old: scale.new_zeros(old.shape, dtype=old.dtype))
    return tensor._owning(codes, scale, tensor._grid, dtype, static)


@implements(aten._pin_memory.default)
def _pin_memory(op: Any, tensor: Float8Tensor, *device: Any) -> Float8Tensor:
    static = tensor._static_through(lambda scale: op(scale, *device))
    return tensor._like(op(tensor.qdata, *device), op(tensor.scale, *device), tensor._grid.unshared(), None, static)


@implements(aten.is_pinned.default)
def _is_pinned(op: Any, tensor: Float8Tensor, *device: Any) -> bool:
    return all(op(inner, *device) for inner in tensor._inner_tensors)


@implements(aten.record_stream.default)
def _record_stream(op: Any, tensor: Float8Tensor, stream: torch.Stream) -> None:
    for inner in tensor._inner_tensors:
        op(inner, stream)


@implements(aten.dequantize.self)
def _dequantize(op: Any, tensor: Float8Tensor) -> torch.Tensor:
    return tensor.dequantize()


@intercepts(torch.isfinite, torch.Tensor.isfinite)
def _isfinite(function: Any, input: Float8Tensor) -> torch.Tensor:
    """PEFT checks a merged weight with it."""
    return input.dequantize().isfinite()


@implements(aten.is_same_size.default)
def _is_same_size(op: Any, first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape


@intercepts(torch.Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(function: Any, tensor: Float8Tensor, other: torch.Tensor) -> None:
    """torch replaces only the wrapper's metadata. A dense tensor is quantized onto the present grid."""
    if not isinstance(other, Float8Tensor):
        if type(other) not in (torch.Tensor, torch.nn.Parameter) or other.shape != tensor.shape:
            raise ValueError(
                f"The data of {tensor!r} can be replaced by a Float8Tensor, or by a dense tensor of the same shape. "
                "For anything else, assign a new nn.Parameter to the module."
            )
        check_values(other)
        filled: Any = torch.empty_like(tensor, dtype=other.dtype, device=other.device).copy_(other.detach())
        if tensor.activation_scale is not None and not tensor.is_meta:
            filled.activation_scale.copy_(tensor.activation_scale)
        other = filled
    function(tensor, other)
    for field in FIELDS:
        setattr(tensor, field, getattr(other, field))


@intercepts(torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__)
@intercepts(torch.Tensor.apply_, torch.Tensor.map_, torch.Tensor.map2_)
def _export_memory(function: Any, *args: Any, **kwargs: Any) -> NoReturn:
    """These read dense memory without asking the dispatcher."""
    raise unsupported(f"{function.__name__}()")


def _to_dlpack(data: torch.Tensor, *args: object, **kwargs: object) -> object:
    """torch's function asks no hook. It refuses a Float8Tensor by itself, but speaks of fake tensors."""
    if isinstance(data, Float8Tensor):
        raise unsupported("to_dlpack()")
    return _torch_to_dlpack(data, *args, **kwargs)


_torch_to_dlpack: Callable[..., object] = dlpack.to_dlpack
torch.to_dlpack = dlpack.to_dlpack = _to_dlpack  # type: ignore[assignment]


@intercepts(torch.Tensor.share_memory_)
def _share_memory_(function: Any, tensor: Float8Tensor) -> Float8Tensor:
    for inner in tensor._inner_tensors:
        function(inner)
    return tensor


@intercepts(torch.Tensor.is_shared)
def _is_shared(function: Any, tensor: Float8Tensor) -> bool:
    return all(map(function, tensor._inner_tensors))
