"""Every choice of size for the attention kernels."""

import math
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


def padded_rows(rows: int, gpu: Gpu | None) -> int:
    """Triton pads an MMA itself for NVIDIA, and does less work on the padding. For AMD it would use none."""
    return MOST_ROWS if gpu is not None and gpu.is_amd else 1 << (rows - 1).bit_length()


def for_combine(splits: int, head_size: int) -> tuple[int, int]:
    """A program's splits, padded, and columns. It reads them all at once."""
    height = max(16, 1 << (splits - 1).bit_length())
    return height, math.gcd(head_size, max(8, 2048 // height))


def for_append(rows: int, head_size: int) -> int:
    """How many of `rows` heads a program encodes. A decoding step has few, and spreads them over the card."""
    return 4 if rows <= 4096 else 16 if head_size > 128 else 32
