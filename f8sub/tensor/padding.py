"""What DTensor uses to make uneven shards equal: zeros at the end, and empty tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..core.formats import movable
from ..core.grid import Axis, Grid
from . import static_scales
from .dispatch import aten, implements, unsupported
from .float8_tensor import Float8Tensor, fresh


def padded_to(tensor: Float8Tensor, shape: Sequence[int]) -> Float8Tensor:
    """The grid continues into the padding. Cells that hold only padding are unset."""
    codes = _grown(tensor.qdata.view(torch.uint8), shape).view(tensor.qdata.dtype)
    scale, static = _grown(movable(tensor.scale), tensor._grid.scale_shape(shape)), tensor._static
    if static is not None:
        carrier_shape = static_scales.carrier_shape(static, tensor._grid, shape)
        static = static_scales.of_carrier(padded_to(static_scales.carrier(tensor, static), carrier_shape))
    return tensor._owning(codes, scale, tensor._grid, static=static)


def _grown(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    widths = [width for dim in reversed(range(len(shape))) for width in (0, shape[dim] - tensor.shape[dim])]
    return F.pad(tensor, widths)


@implements(aten.constant_pad_nd.default)
def _pad(op: Any, tensor: Float8Tensor, widths: Sequence[int], value: float = 0) -> Float8Tensor:
    shape = op(torch.empty(tensor.shape, device="meta"), widths).shape
    if value != 0 or any(widths[::2]) or any(width < 0 for width in widths):
        raise unsupported("Padding with anything but zeros at the end")
    return padded_to(tensor, shape)


@implements(aten.new_zeros.default, aten.new_empty.default)
def _new_empty(op: Any, tensor: Float8Tensor, size: Sequence[int], **options: Any) -> torch.Tensor:
    """The result must have no elements: any other would quantize, or dequantize, behind its caller's back."""
    dense = op(movable(tensor.scale), size, **options | {"dtype": options.get("dtype") or tensor.dtype})
    if dense.numel() != 0:
        raise NotImplementedError(
            f"{op} has no float8 meaning; use torch.zeros for a dense tensor, or Float8Tensor.empty for a float8 one"
        )
    if dense.dim() != tensor.dim() or dense.dtype != tensor.dtype:
        return dense
    grid = Grid(tuple(Axis(axis.block, is_k=axis.is_k) for axis in tensor._grid.axes))
    scale = dense.new_zeros(grid.scale_shape(size), dtype=torch.float32).to(tensor.scale.dtype)
    settings = tensor.dtype, tensor.activation, tensor.mm_config
    return fresh(dense.to(tensor.qdata.dtype), scale, grid, *settings, mx_rule=tensor.mx_rule)
