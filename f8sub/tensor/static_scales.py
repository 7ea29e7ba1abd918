"""How a weight's static activation scale follows it through ops.

It is one number, or one for each group along K: the scales of a vector as long as K, its *carrier*. So an op that
rearranges K does the same to the carrier, and every other op carries the scale along. A 3-D weight may have a scale for
each expert, along its first dimension. Its carrier then has a row for each.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.grid import WHOLE, Axis, Grid
from ..ops.static_scale import check_again
from .fitting import fit
from .float8_tensor import Float8Tensor, StaticScale, has_values, wrap


def is_per_expert(static: StaticScale | None) -> bool:
    return static is not None and static.scale.dim() == 2


def carrier_shape(static: StaticScale, grid: Grid, shape: Sequence[int]) -> list[int]:
    """`grid` and `shape` are the weight's."""
    return [*shape[: static.scale.dim() - 1], 1 if grid.k_dim is None else shape[grid.k_dim]]


def carrier(tensor: Float8Tensor, static: StaticScale) -> Float8Tensor:
    """The carrier has zero codes along `tensor`'s K, and `static` as their scales."""
    codes = tensor.qdata.new_zeros(carrier_shape(static, tensor._grid, tensor.qdata.shape))
    grid = static.grid.insert(0) if is_per_expert(static) else static.grid
    return wrap(codes, static.scale, grid, tensor.dtype, None, tensor.mm_config)


def of_carrier(zeros: Any) -> StaticScale:
    return StaticScale(zeros.scale, Grid(zeros._grid.axes[-1:], zeros._grid.shares_all))


def _for_each_expert(tensor: Float8Tensor, static: StaticScale) -> StaticScale:
    return StaticScale(static.scale.expand(len(tensor.qdata), -1), static.grid)


def carried(tensor: Float8Tensor, shape: Sequence[int], keeps_first_dim: bool = True) -> StaticScale | None:
    """Return the scale for a result of this shape that has all of K and all experts. None stands for `tensor`'s own."""
    static = tensor._static
    if static is None or not is_per_expert(static):
        return None
    if keeps_first_dim and len(shape) == 3 and shape[0] == len(static.scale):
        return None
    if len(static.scale) == 1:
        return StaticScale(static.scale[0], static.grid)
    raise ValueError(
        f"{tensor!r} has a static activation scale for each expert, so the experts must stay the first of three "
        "dimensions. Take one expert, or call dequantize() first."
    )


def rearranged(
    tensor: Float8Tensor, dim: int, along: Callable[[Float8Tensor, int], torch.Tensor]
) -> StaticScale | None:
    """Return the scale after an op on `dim`, which `along` repeats on a dimension of the carrier."""
    static = tensor._static
    if static is None or not tensor._grid.axes:
        return static
    if tensor._grid.axes[dim].is_k:
        return of_carrier(along(carrier(tensor, static), static.scale.dim() - 1))
    return of_carrier(along(carrier(tensor, static), 0)) if is_per_expert(static) and dim % 3 == 0 else static


def cut(tensor: Float8Tensor, dim: int, start: int, length: int, step: int = 1) -> StaticScale | None:
    static, size = tensor._static, tensor.qdata.shape[dim]
    if static is None:
        return None
    if is_per_expert(static) and dim == 0:
        return StaticScale(static.scale[start : start + length * step : step], static.grid)
    if not tensor._grid.axes[dim].is_k:
        return StaticScale(static.scale[:], Grid(static.grid.axes, static.grid.shares_all or bool(length != size)))
    grid, cells = static.grid.cut(0, size, start, length, step)
    return StaticScale(static.scale[..., cells], grid)


def selected(tensor: Float8Tensor, dim: int, index: int) -> StaticScale | None:
    static = tensor._static
    if static is None or not is_per_expert(static):
        return cut(tensor, dim, index, 1)
    if dim == 0:
        return StaticScale(static.scale[index], static.grid)
    return cut(tensor._like(tensor.qdata, tensor.scale, tensor._grid, static=carried(tensor, ())), dim, index, 1)


def check_groups_survive(tensor: Float8Tensor, grid: Grid, shape: Sequence[int]) -> None:
    """An op that moves K's elements without saying where cannot keep a scale for each group."""
    static, old, new = tensor._static, tensor._grid.k_dim, grid.k_dim
    if static is None or static.grid.axes[0].is_whole or old is None:
        return
    if new is None or shape[new] != tensor.qdata.shape[old]:
        raise ValueError(
            f"{tensor!r} has a static activation scale for each group along K, so K must stay one dimension. Call "
            "dequantize() first."
        )


def joined(parts: Sequence[Float8Tensor], dim: int) -> StaticScale | None:
    """Parts that lie side by side meet one input, so they must agree on its scale. Experts need not."""
    statics = [(part, static) for part in parts if (static := part._static) is not None]
    if not statics:
        return None
    is_k = parts[0]._grid.axes[dim].is_k
    joins_experts = dim == 0 and parts[0].dim() == 3 and parts[0]._grid.k_dim in (1, 2)
    if not any(is_per_expert(static) for _, static in statics):
        try:
            return _merged([carrier(*pair) for pair in statics], 0 if is_k else None)
        except ValueError:
            if not joins_experts:
                raise
    carriers = [carrier(part, _for_each_expert(part, static)) for part, static in statics]
    return _merged(carriers, 1 if is_k else 0 if dim == 0 else None)


def _merged(carriers: list[Float8Tensor], dim: int | None) -> StaticScale:
    """The carriers are joined along `dim`. Without one they cover the same input, and must agree."""
    if dim is not None:
        return of_carrier(torch.cat(list(carriers), dim))
    scale, grid = carriers[0].scale, carriers[0]._grid
    for other in carriers[1:]:
        scale = _fitted(other._like(other.qdata, scale, Grid(grid.axes, shares_all=True)), other)
    return StaticScale(scale, of_carrier(carriers[0]).grid)


def after_write(target: Float8Tensor, source: torch.Tensor) -> torch.Tensor | None:
    """`target`'s scale once `source` is written to it, or None if it stays."""
    held, given = target._static, source._static if isinstance(source, Float8Tensor) else None
    if held is None or given is None or not isinstance(source, Float8Tensor):
        return None
    ours, theirs = ((t.activation and t.activation.dtype, t._grid.k_dim) for t in (target, source))
    if ours != theirs:
        raise ValueError(
            f"The source's static activation scale is for {theirs[0]} along dimension {theirs[1]}, and the target's "
            f"for {ours[0]} along dimension {ours[1]}. Quantize both with one config. Nothing was changed."
        )
    if has_values(held.scale):
        check_again(held.scale)  # The source's may be unset.
    destination = carrier(target, held)
    if is_per_expert(held):
        given = _for_each_expert(source, given)
    elif is_per_expert(given):  # They must all agree.
        codes, grid = destination.qdata.expand(len(source), -1), destination._grid.insert(0).with_axis(0, Axis(WHOLE))
        destination = destination._like(codes, held.scale[None], grid)
    return _fitted(destination, carrier(source, given)).view(held.scale.shape)


def _fitted(target: Float8Tensor, source: Float8Tensor) -> torch.Tensor:
    try:
        return fit(target, source)[1]
    except ValueError as error:
        raise ValueError(
            "These Float8Tensors differ in their static activation scale, and one weight can have only one. Nothing "
            "was changed. Give them the same activation_scale, such as the largest, or keep them apart."
        ) from error
