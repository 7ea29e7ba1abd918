"""Every choice of size for the attention kernels."""

import math
from typing import NamedTuple

from ...core.hardware import Gpu

LARGEST_HEAD = 256
MOST_ROWS = 16  # The height of an MMA.


class DecodeTile(NamedTuple):
    warps: int  # 4 or 8.
    step: int  # Keys that a warp takes at a time.
    stages: int
    splits: int  # Programs that share one head's keys.
    scanned: int  # Entries of the mask that a program looks at in one go.


def for_decode(groups: int, keys: int, head_size: int, gpu: Gpu | None) -> DecodeTile:
    """For so many groups of query heads, over the whole batch, that each read `keys` keys. Fitted on an H100.

    An SM needs eight warps to keep up under a mask. Over a short split, merging them costs more than that gains.
    """
    processors, step = gpu.processors if gpu else 8, 32 if head_size <= 64 else 16
    splits = max(1, min(_splits(groups, keys, processors), keys // (4 * step)))
    has_room = head_size <= 128 and not (gpu and gpu.is_amd)  # In shared memory.
    warps = 8 if has_room and groups * splits <= processors and keys >= 2048 * splits else 4
    return DecodeTile(warps, step, 3, splits, 8192 if keys >= 4096 * splits else 2048)


def _splits(groups: int, keys: int, processors: int) -> int:
    """One program on each SM reads at full speed, and two fit."""
    if keys <= 256:  # A second launch would cost more than it saves.
        return 1
    if groups > 2 * processors:  # The last wave may be nearly empty, so waves should be short.
        return max(1, min(-(-8 * processors // groups), keys // 1024))
    one_each = processors // groups
    return max(1, one_each) if one_each * groups > 0.85 * processors or keys < 2048 else 2 * processors // groups


class StepTile(NamedTuple):
    step: int  # Keys at a time.
    stages: int
    splits: int
    warmed_keys: int  # Of a split, which go to L2 while the product before ends.


def for_step(groups: int, row_bytes: int, gpu: Gpu | None) -> StepTile:
    """It does not depend on the cache's length, so that one CUDA graph serves every length. Fitted on an H100."""
    processors = gpu.processors if gpu else 8
    splits = max(1, min(processors // groups, 32))
    stages = 3 if gpu is None or gpu.shared_memory > 128 << 10 else 2
    warmed_keys = (8 << 20) // (groups * splits * row_bytes)
    return StepTile(max(16, min(64, (16 << 10) // row_bytes)), stages, splits, warmed_keys)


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
