"""Every choice of tile size. The rules were fitted on an H100 with `bench/tune.py`; nothing is tuned at run time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..grid import Axis
from ..hardware import Gpu

MMA_DEPTH = 32  # One float8 tensor-core instruction sums this many terms, which must share a scale.
FEW_TOKENS = 64

_LONGEST_GROUP = 1 << 16  # What one program can hold in registers.
_LARGEST_SCANNED_TENSOR = 1 << 15  # Up to here, reading a tensor once per program is quicker than a second launch.


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class CastTile(NamedTuple):
    width: int
    groups: int
    warps: int
    has_one_scale: bool = False
    peaks: int = 0


def can_cast(tokens: int, columns: int, axes: tuple[Axis, Axis]) -> bool:
    """Whether the cast kernel takes this grid: one scale, one a row, or one for each 2ⁿ columns of a row."""
    rows, along_k = axes
    if not 0 < tokens * columns < 1 << 35 or max(tokens, columns) >= 1 << 27:  # Groups are counted in 32 bits.
        return False
    if rows.is_whole:
        return along_k.is_whole
    width = _next_power_of_two(columns) if along_k.is_whole else along_k.block
    is_regular = along_k.is_whole or (along_k.step == 1 and width >= 32 and width == _next_power_of_two(width))
    return rows.is_per_element and is_regular and width <= _LONGEST_GROUP


def for_cast(tokens: int, columns: int, axes: tuple[Axis, Axis]) -> CastTile:
    rows, along_k = axes
    if rows.is_whole:
        width = min(_next_power_of_two(columns), 512)
        if tokens * columns <= _LARGEST_SCANNED_TENSOR:
            return CastTile(width, 16384 // width, 16, has_one_scale=True)
        peaks = 64 if tokens <= FEW_TOKENS else 1024
        return CastTile(width, 4096 // width, 4, has_one_scale=True, peaks=peaks)
    width = _next_power_of_two(columns) if along_k.is_whole else along_k.block
    # With few tokens the cast is pure latency, so each thread gets less to do.
    per_thread = 8 if tokens <= FEW_TOKENS else 32
    elements = max(width, 128 * per_thread)
    return CastTile(width, elements // width, min(16, elements // (32 * per_thread)))


class MatmulTile(NamedTuple):
    tokens: int
    features: int
    step: int
    unroll: int
    warps: int
    stages: int
    has_few_tokens: bool


def longest_step(k_axes: Sequence[Axis]) -> int | None:
    """The longest step along K that stays inside a block of each axis; None if the tensor cores need a longer one."""
    if any(axis.step != 1 for axis in k_axes):
        return None
    step = math.gcd(128, *(axis.block for axis in k_axes), *(axis.offset - k_axes[0].offset for axis in k_axes))
    return step if step >= MMA_DEPTH else None


def for_matmul(
    tokens: int,
    features: int,
    k: int,
    step_limit: int | None,
    decode_to: torch.dtype | None,
    dequantizes: bool,
    gpu: Gpu | None,
) -> MatmulTile:
    processors, shared_memory = (gpu.processors, gpu.shared_memory) if gpu else (1, 1 << 18)
    width = 1 if decode_to is None else decode_to.itemsize
    step = min(step_limit or 128, 32 if dequantizes else 128 // width)
    if tokens <= FEW_TOKENS:
        tile_features = 64 if features >= 64 * processors else 32
        tile = MatmulTile(max(16, _next_power_of_two(tokens)), tile_features, step, 2 if k > step else 1, 4, 5, True)
    elif width == 4 or dequantizes or tokens * features < 128 * 128 * processors // 2:
        tile = MatmulTile(64, 64, step, 1, 4, 4, False)
    else:
        tile = MatmulTile(128, 128, step, 1, 8, 4, False)
    stage_bytes = (tile.tokens + tile.features) * tile.step * tile.unroll * width
    stages = 2 if gpu and gpu.is_amd else min(tile.stages, shared_memory // stage_bytes - 1)
    return tile._replace(stages=stages)
