"""torchao's granularity classes: checked, normalized, and turned into grids."""

import torch  # noqa: F401  # It comes first, so that torch's own warnings and filters are left as they are.

from .grid import WHOLE, Axis, Grid
from .quiet import quietly

with quietly():  # torchao warns about extensions that we do not use.
    from torchao.quantization.granularity import Granularity, PerBlock, PerGroup, PerRow, PerTensor

__all__ = [
    "Granularity",
    "PerBlock",
    "PerGroup",
    "PerRow",
    "PerTensor",
    "grid_for",
    "normalize_for_weight",
    "normalize_pair",
]

_PAIR_FORMS = (
    "None (PerTensor for both); PerTensor(), PerRow() or PerGroup(n) for both; PerBlock([128, 128]); or an "
    "(activation, weight) pair: one of the first three twice, or (PerBlock([1, 128]), PerBlock([128, 128]))"
)


def _normalized(granularity: object) -> Granularity | None:
    """The block becomes a list, so that equal granularities compare equal. Anything invalid gives None."""
    if isinstance(granularity, PerBlock):
        block = granularity.block_size
        is_valid = isinstance(block, list | tuple) and block and all(type(size) is int and size > 0 for size in block)
        return PerBlock(list(block)) if is_valid else None
    if isinstance(granularity, PerGroup):
        return granularity if type(granularity.group_size) is int and granularity.group_size > 0 else None
    return granularity if isinstance(granularity, PerTensor | PerRow) else None


def normalize_pair(granularity: object) -> tuple[Granularity, Granularity]:
    """Return the (activation, weight) pair that a dynamic config's `granularity` stands for."""
    pairs = [(PerTensor(), PerTensor()), (PerRow(), PerRow()), (PerBlock([1, 128]), PerBlock([128, 128]))]
    if granularity is None:
        return pairs[0]
    is_pair = isinstance(granularity, list | tuple)
    given = tuple(map(_normalized, granularity if isinstance(granularity, list | tuple) else [granularity]))
    if given == (PerGroup(128), pairs[2][1]):
        return pairs[2]
    for pair in pairs + [(group, group) for group in given if isinstance(group, PerGroup)]:
        if given == (pair if is_pair else pair[1:]):
            return pair
    raise ValueError(f"Invalid granularity {granularity!r}. The valid forms are: {_PAIR_FORMS}.")


def normalize_for_weight(granularity: object) -> Granularity:
    """A weight-only config may have any two-dimensional block."""
    normalized = PerRow() if granularity is None else _normalized(granularity)
    is_block = isinstance(normalized, PerBlock) and len(normalized.block_size) == 2
    if is_block or isinstance(normalized, PerGroup) or normalized in (PerTensor(), PerRow()):
        return normalized
    raise ValueError(
        f"Invalid granularity {granularity!r}. The valid forms are: PerTensor(), PerRow(), PerGroup(n) or "
        "PerBlock([rows, columns])."
    )


def grid_for(granularity: object, ndim: int) -> Grid:
    """A fresh tensor's K axis is the one that PerRow reduces, or else the last."""
    normalized = _normalized(granularity)
    if isinstance(normalized, PerGroup):
        normalized = PerBlock([normalized.group_size])
    if isinstance(normalized, PerTensor):
        return Grid((Axis(WHOLE),) * ndim).with_k(ndim - 1)
    if isinstance(normalized, PerRow) and -ndim <= normalized.dim < ndim:
        reduced = normalized.dim % ndim
        return Grid((Axis(1),) * ndim).with_axis(reduced, Axis(WHOLE, is_k=True))
    if isinstance(normalized, PerBlock) and len(normalized.block_size) <= ndim:
        blocks = [1] * (ndim - len(normalized.block_size)) + normalized.block_size
        return Grid(tuple(map(Axis, blocks))).with_k(ndim - 1)
    raise ValueError(
        f"Invalid granularity {granularity!r} for a tensor with {ndim} dimensions. Use PerTensor(), PerRow(dim) with "
        "one of its dimensions, PerGroup(n), or PerBlock with a positive size for each of its last dimensions."
    )
