"""Ops whose result aliases both the codes and the scales. None of them touches an element.

Each applies the op to the codes first, so that torch checks the arguments and raises its usual errors.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .._torch import functionalize_unsafe_set
from ..core.grid import Axis, Grid
from . import static_scales
from .dispatch import aten, implements
from .float8_tensor import Float8Tensor, StaticScale


def alias(
    parent: Float8Tensor,
    qdata: torch.Tensor,
    scale: torch.Tensor,
    grid: Grid,
    dtype: torch.dtype | None = None,
    static: StaticScale | None = None,
) -> Float8Tensor:
    """Return a view of `parent`, from views of its codes and scales."""
    if parent.is_inference() == torch.is_inference_mode_enabled():
        view = parent._like(qdata, scale, grid, dtype, static)
    else:  # A view shares its parent's version counter, which only normal tensors have.
        with torch.inference_mode(parent.is_inference()):
            view = parent._like(qdata, scale, grid, dtype, static)
    if parent.mx_rule is not None and grid.shares:
        view._whole = parent._whole if parent._grid.shares else (parent.qdata, parent.scale, parent._grid)
    functionalize_unsafe_set(view, parent)  # One storage tells torch.compile that the two alias.
    return view


def _part_of(op: Any, codes: torch.Tensor, *args: Any) -> torch.Tensor:
    """A traced write into a part becomes a scatter, which Inductor compiles for a CPU only as bytes."""
    if type(codes) is torch.Tensor or not codes.is_cpu:
        return op(codes, *args)
    return op(codes.view(torch.uint8), *args).view(codes.dtype)


@implements(aten.detach.default, aten.alias.default)
def _same(op: Any, tensor: Float8Tensor) -> Float8Tensor:
    return alias(tensor, op(tensor.qdata), op(tensor.scale), tensor._grid)


@implements(aten.slice.Tensor)
def _slice(
    op: Any, tensor: Float8Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Float8Tensor:
    codes = _part_of(op, tensor.qdata, dim, start, end, step)
    dim %= codes.dim()
    size = tensor.qdata.shape[dim]
    start = 0 if start is None else start
    start = torch.sym_max(start + size, 0) if start < 0 else torch.sym_min(start, size)
    grid, cells = tensor._grid.cut(dim, size, start, codes.shape[dim], step)
    static = static_scales.cut(tensor, dim, start, codes.shape[dim], step)
    return alias(tensor, codes, tensor.scale[(slice(None),) * dim + (cells,)], grid, static=static)


@implements(aten.select.int)
def _select(op: Any, tensor: Float8Tensor, dim: int, index: int) -> Float8Tensor:
    codes = _part_of(op, tensor.qdata, dim, index)
    dim %= tensor.qdata.dim()
    size = tensor.qdata.shape[dim]
    index = index + size if index < 0 else index
    grid, _ = tensor._grid.cut(dim, size, index, 1)
    scale = op(tensor.scale, dim, tensor._grid.axes[dim].cell(index))
    return alias(tensor, codes, scale, grid.drop(dim), static=static_scales.selected(tensor, dim, index))


@implements(aten.split.Tensor, aten.split_with_sizes.default)
def _split(op: Any, tensor: Float8Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Float8Tensor]:
    pieces, start = [], 0
    for codes in op(tensor.qdata, sizes, dim):
        pieces.append(_slice(aten.slice.Tensor, tensor, dim, start, start + codes.shape[dim]))
        start += codes.shape[dim]
    return pieces


@implements(aten.unbind.int)
def _unbind(op: Any, tensor: Float8Tensor, dim: int = 0) -> list[Float8Tensor]:
    return [_select(aten.select.int, tensor, dim, index) for index in range(tensor.qdata.size(dim))]


@implements(aten.permute.default)
def _permute(op: Any, tensor: Float8Tensor, dims: Sequence[int]) -> Float8Tensor:
    codes = op(tensor.qdata, dims)
    static = static_scales.carried(tensor, codes.shape, bool(dims) and dims[0] % len(dims) == 0)
    return alias(tensor, codes, op(tensor.scale, dims), tensor._grid.permute(dims), static=static)


@implements(aten.transpose.int, aten.t.default)
def _transpose(op: Any, tensor: Float8Tensor, *swapped: int) -> Float8Tensor:
    codes = op(tensor.qdata, *swapped)
    dims = list(range(codes.dim()))
    if dims:
        first, second = swapped or (0, -1)
        dims[first], dims[second] = dims[second], dims[first]
    static = static_scales.carried(tensor, codes.shape, dims[:1] == [0])
    return alias(tensor, codes, op(tensor.scale, *swapped), tensor._grid.permute(dims), static=static)


@implements(aten.unsqueeze.default)
def _unsqueeze(op: Any, tensor: Float8Tensor, dim: int) -> Float8Tensor:
    codes = op(tensor.qdata, dim)
    grid = tensor._grid.insert(dim % codes.dim())
    return alias(tensor, codes, op(tensor.scale, dim), grid, static=static_scales.carried(tensor, codes.shape))


@implements(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(op: Any, tensor: Float8Tensor, *named: int | Sequence[int]) -> Float8Tensor:
    codes = op(tensor.qdata, *named)
    ndim = tensor.qdata.dim()
    dims = named[0] if named else range(ndim)
    dims = dims if isinstance(dims, Sequence) else [dims]
    scale, grid = tensor.scale, tensor._grid
    for dim in reversed(range(ndim)):
        if (dim in dims or dim - ndim in dims) and tensor.qdata.shape[dim] == 1:
            scale, grid = scale.squeeze(dim), grid.drop(dim)
    return alias(tensor, codes, scale, grid, static=static_scales.carried(tensor, codes.shape))


@implements(aten.expand.default)
def _expand(op: Any, tensor: Float8Tensor, size: Sequence[int], *, implicit: bool = False) -> Float8Tensor:
    codes = op(tensor.qdata, size)
    grid = tensor._grid
    for dim, old_size in enumerate(tensor.qdata.shape):
        if old_size == 1 and codes.shape[dim - tensor.qdata.dim()] != 1:
            grid = grid.drop(dim).insert(dim)
    for _ in range(codes.dim() - tensor.qdata.dim()):
        grid = grid.insert(0)
    scale = tensor.scale.expand(grid.scale_shape(codes.shape))
    return alias(tensor, codes, scale, grid, static=static_scales.carried(tensor, codes.shape))


@implements(aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
def _view(op: Any, tensor: Float8Tensor, size: Sequence[int], *strides: Sequence[int]) -> Float8Tensor:
    codes = tensor.qdata.view(size)
    if codes.numel() == 0 and codes.shape != tensor.qdata.shape:
        return empty_view(tensor, codes)
    grid = tensor._grid.reshape(tensor.qdata.shape, codes.shape)
    scale = None if grid is None else viewed(tensor.scale, grid.scale_shape(codes.shape))
    if grid is None or scale is None:
        raise ValueError(
            f"Cannot view {tensor!r} as {tuple(codes.shape)}: its scales do not form a grid of that shape. Call "
            "refine() with blocks of 1 on the dimensions that change, or call dequantize()."
        )
    static_scales.check_groups_survive(tensor, grid, codes.shape)
    return alias(tensor, codes, scale, grid, static=static_scales.carried(tensor, codes.shape))


def empty_view(tensor: Float8Tensor, codes: torch.Tensor) -> Float8Tensor:
    scale, grid = tensor.scale.new_empty(codes.shape), Grid((Axis(1),) * codes.dim())
    return alias(tensor, codes, scale, grid, static=static_scales.carried(tensor, codes.shape))


def viewed(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor | None:
    try:
        return tensor.view(shape)
    except (RuntimeError, ValueError):  # Fake tensors and grids raise the latter.
        return None
