"""Every choice of size for the attention kernels."""

from typing import NamedTuple

from ...hardware import Gpu

LARGEST_HEAD = 256
MOST_ROWS = 16  # The height of an MMA.


class DecodeTile(NamedTuple):
    warps: int
    step: int  # Keys that a warp takes at a time.
    stages: int
    splits: int  # Programs that share one head's keys.
    variant: int = 2


def for_decode(groups: int, keys: int, head_size: int, gpu: Gpu | None) -> DecodeTile:
    """For so many groups of query heads, over the whole batch, that each read `keys` keys."""
    warps, step = 4, 16 if head_size > 128 else 32
    programs = 2 * (gpu.processors if gpu else 4)
    return DecodeTile(
        warps,
        step,
        3,
        max(1, min(programs // groups, keys // (2 * warps * step))),
        2 if gpu and gpu.capability >= 89 else 1,
    )


def for_append(rows: int, head_size: int) -> int:
    """How many of `rows` heads a program encodes. A decoding step has few, and spreads them over the card."""
    return 4 if rows <= 4096 else 16 if head_size > 128 else 32
