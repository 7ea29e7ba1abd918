"""How a weight's static activation scale follows it through ops.

It is one number, or one for each group along K: the scales of a vector as long as K. So an op that rearranges K does
the same to such a vector, and every other op carries the scale along.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..backends.static import check_again
from ..grid import Grid
from .fitting import fit
from .float8_tensor import Float8Tensor, StaticScale, has_values, wrap


def as_vector(tensor: Float8Tensor, static: StaticScale) -> Float8Tensor:
    """Zeros along `tensor`'s K, with `static` as their scales."""
    dim = tensor._grid.k_dim
    codes = tensor.qdata.new_zeros(1 if dim is None else tensor.qdata.shape[dim])
    return wrap(codes, static.scale, static.grid, tensor.dtype, None, tensor.mm_config)


def of_vector(vector: Any) -> StaticScale:
    return StaticScale(vector.scale, vector._grid)


def rearranged(tensor: Float8Tensor, dim: int, along_k: Callable[[Float8Tensor], torch.Tensor]) -> StaticScale | None:
    """The scale after an op on `dim`, which `along_k` repeats on a vector."""
    static = tensor._static
    if static is None or not tensor._grid.axes or not tensor._grid.axes[dim].is_k:
        return static
    return of_vector(along_k(as_vector(tensor, static)))


def cut(tensor: Float8Tensor, dim: int, start: int, length: int, step: int = 1) -> StaticScale | None:
    static, size = tensor._static, tensor.qdata.shape[dim]
    if static is None:
        return None
    if not tensor._grid.axes[dim].is_k:
        return StaticScale(static.scale[:], Grid(static.grid.axes, static.grid.shares_all or bool(length != size)))
    grid, cells = static.grid.cut(0, size, start, length, step)
    return StaticScale(static.scale[cells], grid)


def check_groups_survive(tensor: Float8Tensor, grid: Grid, shape: Sequence[int]) -> None:
    """For ops that give K's elements other places without saying which."""
    static, old, new = tensor._static, tensor._grid.k_dim, grid.k_dim
    if static is None or static.grid.axes[0].is_whole or old is None:
        return
    if new is None or shape[new] != tensor.qdata.shape[old]:
        raise ValueError(
            f"{tensor!r} has a static activation scale for each group along K, so K must stay one dimension. Call "
            "dequantize() first."
        )


def joined(parts: Sequence[Float8Tensor], dim: int) -> StaticScale | None:
    """Parts that lie side by side meet one input, so they must agree on its scale."""
    vectors = [as_vector(part, static) for part in parts if (static := part._static) is not None]
    if not vectors:
        return None
    if parts[0]._grid.axes[dim].is_k:
        return of_vector(torch.cat(list(vectors)))
    scale, grid = vectors[0].scale, vectors[0]._grid
    for other in vectors[1:]:
        scale = _fitted(other._like(other.qdata, scale, Grid(grid.axes, shares_all=True)), other)
    return StaticScale(scale, grid)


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
    return _fitted(as_vector(target, held), as_vector(source, given))


def _fitted(target: Float8Tensor, source: Float8Tensor) -> torch.Tensor:
    try:
        return fit(target, source)[1]
    except ValueError as error:
        raise ValueError(
            "These Float8Tensors differ in their static activation scale, and one weight can have only one. Nothing "
            "was changed. Give them the same activation_scale, such as the largest, or keep them apart."
        ) from error
