"""Every choice of tile size. The rules were fitted on an H100 with `bench/tune.py`; nothing is tuned at run time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..core.grid import Axis
from ..core.hardware import Gpu
from .operands import GemmDesc

MMA_DEPTH = 32  # One float8 tensor-core instruction sums this many terms, which must share a scale.
STEP = 128  # The usual step along K: one scale block, and one 128-byte swizzled row of codes.
FEW_TOKENS = 64

_SPARE_SHARED_MEMORY = 1024  # For barriers and changes of layout.
_LONGEST_STREAMED_BLOCKS = 1 << 15  # The streaming kernel keeps all of a tile's scales in shared memory.
_LONGEST_RUN = 1 << 16  # What one program can hold in registers.
_LARGEST_SCANNED_TENSOR = 1 << 14  # Up to here, reading a tensor once per program is quicker than a second launch.


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class CastTile(NamedTuple):
    runs: int
    groups: int
    group_width: int
    warps: int
    has_one_scale: bool = False
    partial_amax: int = 0


def for_cast(tokens: int, columns: int, axes: tuple[Axis, Axis], needs_rows: bool, is_static: bool) -> CastTile | None:
    """None unless the kernel takes this grid: one scale, one a row, or one for each 2ⁿ columns of a row."""
    rows, along_k = axes
    row_width = _next_power_of_two(along_k.offset + columns)
    has_one_scale = rows.is_whole and (tokens > 1 or is_static)
    group_width = row_width if along_k.is_whole else along_k.block
    if has_one_scale and not needs_rows:
        group_width = min(group_width, 512)
    width = max(row_width, group_width) if needs_rows else group_width
    is_regular = along_k.is_whole or (rows.is_per_element and along_k.step == 1 and group_width % 16 == 0)
    if not is_regular or rows.block > 1 or width > _LONGEST_RUN or group_width != _next_power_of_two(group_width):
        return None
    if not 0 < tokens * columns < 1 << 35 or max(tokens, columns) >= 1 << 27:  # Runs are counted in 32 bits.
        return None

    # With few tokens the cast is pure latency, so each thread gets less to do.
    per_thread = 32 if tokens > FEW_TOKENS else 8 if tokens <= 16 or along_k.is_whole else 16
    seeks_amax = has_one_scale and not is_static
    is_scanned = seeks_amax and tokens * columns <= _LARGEST_SCANNED_TENSOR
    elements = max(width, 8192 if is_scanned else 128 * per_thread)
    partial_amax = (
        min(_next_power_of_two(-(-tokens * columns // elements)), 1024) if seeks_amax and not is_scanned else 0
    )
    warps = min(16, elements // (32 * per_thread))
    return CastTile(elements // width, width // group_width, group_width, warps, has_one_scale, partial_amax)


class RowTile(NamedTuple):
    warps: int

    @property
    def chunk(self) -> int:
        """A chunk has eight columns for each thread."""
        return 256 * self.warps


def for_rows(part_widths: Sequence[int], group: int) -> RowTile | None:
    """None unless a row of these parts fits in registers, and its groups (0 for none) lie inside chunks. Not fitted."""
    columns = sum(part_widths)
    # Several rows must fit on an SM, so that one is loaded while another is computed.
    warps = 16 if columns > 1 << 14 else min(8, _next_power_of_two(-(-columns // 1024)))
    has_whole_groups = group == 0 or (256 % group == 0 and not any(width % group for width in part_widths[:-1]))
    return RowTile(warps) if has_whole_groups and columns <= 1 << 15 else None


class PortableTile(NamedTuple):
    tokens: int
    features: int
    step: int
    unroll: int
    warps: int
    stages: int
    weight_is_tall: bool


NATIVE_MX = PortableTile(128, 128, STEP, 1, 8, 3, False)  # The scaled MMA is 128 rows tall. Not fitted.


def longest_step(k_axes: Sequence[Axis]) -> int | None:
    """The longest step along K that stays inside a block of each axis; None if the tensor cores need a longer one."""
    if any(axis.step != 1 for axis in k_axes):
        return None
    step = math.gcd(STEP, *(axis.block for axis in k_axes), *(axis.offset - k_axes[0].offset for axis in k_axes))
    return step if step >= MMA_DEPTH else None


def _token_tiles(desc: GemmDesc, height: int) -> int:
    """For a grouped product, an estimate: each expert with tokens leaves half a tile empty."""
    return max(desc.experts_used, -(-desc.x.rows // height) + desc.experts_used // 2)


def for_portable(
    desc: GemmDesc, step_limit: int | None, decode_to: torch.dtype | None, gpu: Gpu | None
) -> PortableTile:
    """For the portable kernel. Without a `step_limit`, scales are applied to each element."""
    processors, shared_memory = (gpu.processors, gpu.shared_memory) if gpu else (1, 1 << 18)
    used = desc.experts_used
    tokens, features, k = desc.x.rows // used, desc.weight.rows * used, desc.weight.columns
    itemsize = 1 if decode_to is None else decode_to.itemsize
    step = max(MMA_DEPTH, min(_next_power_of_two(step_limit or 1), STEP // itemsize))
    if tokens <= FEW_TOKENS:
        height = 32 if decode_to and features < 64 * processors else 64
        unroll = 2 if k > step and step_limit is not None else 1  # A float32 scale for each element fills the room.
        tile = PortableTile(max(16, _next_power_of_two(tokens)), height, step, unroll, 4, 5, True)
    elif itemsize == 4 or step_limit is None or tokens * features < 128 * 128 * processors // 2:
        tile = PortableTile(64, 64, step, 1, 4, 5, decode_to is not None)
    else:
        tile = PortableTile(128, 128, step, 1, 8, 4, decode_to is not None)
    tile = tile._replace(features=max(tile.features, desc.out_group))
    stage_bytes = (tile.tokens + tile.features) * tile.step * tile.unroll * itemsize
    return tile._replace(stages=2 if gpu and gpu.is_amd else max(2, min(tile.stages, shared_memory // stage_bytes - 1)))


class SmallMTile(NamedTuple):
    tokens: int
    fold: int
    unroll: int
    stages: int
    height: int
    warmed: int  # Bytes of each row that go to L2 while the previous kernel ends.


def streams(tokens: int, features: int, k: int, has_blocks: bool, gpu: Gpu) -> bool:
    """Whether the streaming kernel is faster than the pipeline, whose large tiles would leave SMs idle."""
    if has_blocks and k > _LONGEST_STREAMED_BLOCKS:
        return False
    return tokens <= FEW_TOKENS or -(-tokens // 64) * -(-features // 64) <= gpu.processors


def for_small_m(desc: GemmDesc, gpu: Gpu) -> SmallMTile:
    x, weight, k = desc.x, desc.weight, desc.weight.columns
    is_packed = weight.strides[0] == k and (x.strides[0] == k or x.rows == 1)

    def can_fold(fold: int) -> bool:
        return is_packed and fold <= min(8, 64 // desc.out_group) and k % (fold * STEP) == 0 and k >= 2 * fold * STEP

    def programs(tokens: int, fold: int) -> int:
        return -(-x.rows // tokens) * -(-weight.rows * fold // max(64, desc.out_group))

    # Up to 32 columns cost no time, and more programs share out the weight more evenly.
    tokens, fold = min(64, _next_power_of_two(x.rows)), 1
    while fold < 4 and 2 * fold * tokens <= 32 and can_fold(2 * fold):
        fold *= 2
    while 2 * programs(tokens, fold) <= gpu.processors:
        if 2 * fold * tokens <= 64 and can_fold(2 * fold):
            fold *= 2
        elif tokens > 16:
            tokens //= 2
        else:
            break

    # Taller tiles let all of a wide weight's programs run at once, and read x half as often. With codes for x, that
    # pays only where it saves a nearly empty wave.
    waves = programs(tokens, fold) / gpu.processors
    height = 128 if tokens >= 32 and waves > 2 and (waves <= 3 or x.axes is None) else 64
    height = max(height, desc.out_group)
    unroll = 1 if height == 128 and tokens * x.dtype.itemsize >= 64 else 2

    # A program alone on its SM needs a deep ring. Where there are more, a shallow one lets two run side by side.
    is_alone = waves <= 1
    if is_alone and height == 128 and tokens * x.dtype.itemsize <= 16:
        unroll = 4  # Wide output groups leave few programs, and each must then spend little time between its loads.
    stage_bytes = unroll * STEP * (height + max(8, tokens * fold) * x.dtype.itemsize)
    table_bytes = 4 * max(8, tokens * fold) * _next_power_of_two(-(-k // fold // STEP)) if weight.has_blocks else 0
    room = gpu.shared_memory // (1 if is_alone else 2) - table_bytes - _SPARE_SHARED_MEMORY
    stages = max(2, min(5 if is_alone else 3, room // stage_bytes))
    return SmallMTile(tokens, fold, unroll, stages, height, warmed=512 if x.rows <= 16 else 256)


class PipelineTile(NamedTuple):
    """See `hopper.pipeline.Tiling`."""

    piece: int
    pieces: int
    unroll: int = 1
    is_precise: bool = False  # A partial sum is kept beside the totals.
    step: int = STEP
    band: int = 16
    has_long_epilogue: bool = False  # It quantizes the output, or adds to it.
    has_tail: bool = False  # A short last wave is shared out piece by piece.
    joins_pieces: bool = False  # All pieces are summed in one turn, which takes registers for all their partial sums.
    holds_scales: bool = False  # The computing warps read the weight's block scales, since the loader would lag.

    @property
    def width(self) -> int:
        return self.piece * self.pieces

    @property
    def registers(self) -> int:
        """For a computing thread. Taking no more than it needs leaves room on the SM for the cast beside it."""
        partial = (self.width if self.joins_pieces else self.piece) * (self.unroll if self.holds_scales else 1)
        working = partial // 2 if self.is_precise else self.step // 4 * self.unroll
        return min(232, self.width // 2 + working + (96 if self.has_long_epilogue else 56))

    @property
    def mean_registers(self) -> int:
        """What each thread is launched with, before the loading warp group hands most of its own to the others."""
        return -(-(2 * self.registers + 40) // 24) * 8

    def stages(self, stage_bytes: int, out_bytes: int, gpu: Gpu) -> int:
        return min(8, (gpu.shared_memory - out_bytes - _SPARE_SHARED_MEMORY) // stage_bytes)


# Each tile, and the µs that it takes at K = 4096 when every SM has one.
_PRECISE_TILES = {
    PipelineTile(128, 2, 2, is_precise=True): 26.0,
    PipelineTile(64, 3, 2, is_precise=True, joins_pieces=True): 21.0,
    PipelineTile(128, 1, 2, is_precise=True): 14.0,
    PipelineTile(64, 1, 1, is_precise=True): 9.5,
}
_FAST_TILES = {
    PipelineTile(128, 2): 24.3,
    PipelineTile(64, 3): 19.7,
    PipelineTile(128, 1): 15.0,
    PipelineTile(64, 1): 9.5,
}
_BLOCK_TILES = {
    PipelineTile(128, 2, is_precise=True): 28.0,
    PipelineTile(128, 1, is_precise=True): 15.3,
    PipelineTile(64, 1, is_precise=True): 11.0,
}
# Experts do without this one, since their short K would be padded to whole runs.
_NARROW_BLOCK_TILE = {PipelineTile(64, 1, 4, is_precise=True, holds_scales=True): 10.2}
_TAIL = 0.62  # Of a whole wave's time.
_WEIGHT_ONLY_TILES = {
    PipelineTile(128, 2, step=64): 42.0,
    PipelineTile(64, 3): 33.5,
    PipelineTile(128, 1, 2): 25.0,
    PipelineTile(64, 1, 2): 19.0,
}


def for_pipeline(desc: GemmDesc, gpu: Gpu) -> PipelineTile:
    """Wide tiles are the most efficient, but a last wave that fills few SMs takes as long as a full one."""
    decodes = desc.x.axes is None
    if decodes:
        costs = _WEIGHT_ONLY_TILES
    elif desc.weight.has_blocks:
        costs = _BLOCK_TILES if desc.experts else _BLOCK_TILES | _NARROW_BLOCK_TILE
    else:
        costs = _PRECISE_TILES if desc.is_precise else _FAST_TILES

    def scheduled(tile: PipelineTile) -> tuple[float, PipelineTile]:
        tokens, features = (tile.width, 128) if decodes else (128, tile.width)
        waves, left = divmod(_token_tiles(desc, tokens) * -(-desc.weight.rows // features), gpu.processors)
        has_tail = not (decodes or desc.experts) and tile.pieces == 2 and waves > 0 and 0 < 2 * left <= gpu.processors
        return (waves + (_TAIL if has_tail else left > 0)) * costs[tile], tile._replace(has_tail=has_tail)

    choices = (scheduled(tile) for tile in costs if decodes or tile.piece >= desc.out_group)
    best = min(choices, key=lambda choice: choice[0])[1]
    return best._replace(has_long_epilogue=desc.out.axes is not None or desc.has_residual)
