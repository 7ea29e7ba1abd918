"""The weight-only product for many tokens. The weight is the tall operand, since only that may come from registers.

Each warp group decodes its 64 rows of codes to x's dtype, once for all the tile's tokens. While one group decodes,
the other has the tensor core.
"""

import torch

from ...hardware import Gpu
from ..launch import Launch
from ..operands import Matrix, ScaleRows
from ..tiles import STEP, PipelineTile
from .common import as_dtype, decoded_codes, first_scales, mma_layout
from .gluon_api import TmaView, gl, gluon, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from .pipeline import (
    GROUP_ROWS,
    Extent,
    Ring,
    Tiling,
    allocate_ring,
    await_stage,
    begin_computing,
    end_computing,
    load,
    own_rows,
    pass_turn,
    store_piece,
    take_turn,
    tile_corner,
    tile_count,
    tiling_for,
)

_BLOCK = gl.constexpr(STEP)


@gluon.jit
def _compute(
    scaling: gl.tuple,
    bias: gl.tuple,
    out: tma.tensor_descriptor,
    out_buffer: gl.shared_memory_descriptor,
    ring: Ring,
    extent: Extent,
    tiling: Tiling,
    HAS_BLOCKS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = ring.wide.dtype
    MMA: gl.constexpr = mma_layout(tiling.piece, DTYPE)
    features = extent.tall_rows
    weight_scales, weight_grid, last_block = scaling
    begin_computing(GROUP)
    turn = 0
    for tile in range(gl.program_id(0), tile_count(extent, tiling), gl.num_programs(0)):
        first_feature, first_token = tile_corner(tile, extent, tiling)
        first_feature += GROUP * GROUP_ROWS
        feature = first_feature + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, MMA))[:, None]
        scales = first_scales(weight_scales, weight_grid, first_feature if HAS_BLOCKS else feature, features)
        scale = gl.load(scales)
        if len(bias):
            feature_bias = gl.load(bias[0] + feature, feature < features)
        totals = ()
        for _ in gl.static_range(tiling.pieces):
            totals += (gl.zeros((GROUP_ROWS, tiling.piece), gl.float32, MMA),)

        for first_step in range(0, tiling.steps, tiling.unroll):
            stages, pending = (), totals
            for substep in gl.static_range(tiling.unroll):  # Each step is decoded while the one before is multiplied.
                step = first_step + substep
                stages += (await_stage(ring, turn + step, tiling),)
                values = decoded_codes(own_rows(ring.tall, stages[-1], GROUP), MMA)
                if HAS_BLOCKS:  # Rounded as `dequantize` rounds, which spares a second set of accumulators.
                    values = values.to(gl.float32) * scale
                    next_block = gl.minimum((step + 1) // (_BLOCK // tiling.step), last_block)
                    scale = gl.load(scales + next_block * weight_grid.k_stride)
                values = as_dtype(values, DTYPE)
                take_turn(GROUP)
                started = ()
                for piece in gl.static_range(tiling.pieces):
                    x = ring.wide.index(stages[-1] * tiling.pieces + piece).permute((1, 0))
                    started += (warpgroup_mma(values, x, pending[piece], is_async=True),)
                pass_turn(GROUP)
                pending = started
            totals = [warpgroup_mma_wait(0, (total,)) for total in pending]
            for substep in gl.static_range(tiling.unroll):
                mbarrier.arrive(ring.freed.index(stages[substep]))
        turn += tiling.steps

        for piece in gl.static_range(tiling.pieces):
            result = totals[piece] if HAS_BLOCKS else totals[piece] * scale
            if len(bias):
                result += feature_bias
            store_piece(out, out_buffer, result.permute((1, 0)), first_token + piece * tiling.piece, first_feature, 0)
    end_computing(GROUP)


@gluon.jit(do_not_specialize=["tokens", "last_block"])
def decoding(
    x: tma.tensor_descriptor,
    no_x_scales: None,
    weight: tma.tensor_descriptor,
    weight_scales: gl.tensor,
    bias: gl.tensor | None,
    out: tma.tensor_descriptor,
    tokens: gl.tensor,
    features: gl.tensor,
    weight_grid: ScaleRows,
    last_block: gl.tensor,
    tiling: Tiling,
    HAS_BLOCKS: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    ring = allocate_ring(weight, x, tiling)
    first_buffer = gl.allocate_shared_memory(out.dtype, [tiling.piece, GROUP_ROWS], out.layout)
    second_buffer = gl.allocate_shared_memory(out.dtype, [tiling.piece, GROUP_ROWS], out.layout)
    extent = Extent(features, tokens)
    scales, biases = (weight_scales, weight_grid, last_block), () if bias is None else (bias,)
    gl.warp_specialize(
        [
            (_compute, (scales, biases, out, first_buffer, ring, extent, tiling, HAS_BLOCKS, 0)),
            (_compute, (scales, biases, out, second_buffer, ring, extent, tiling, HAS_BLOCKS, 1)),
            (load, (weight, x, (), ring, extent, tiling, False)),
        ],
        [4, 1],
        [REGISTERS, 40],
    )


def plan_decoding(x: Matrix, weight: Matrix, out_dtype: torch.dtype, tile: PipelineTile, gpu: Gpu) -> Launch:
    """A launch that takes (x, None, weight, weight scales, contiguous bias, out)."""
    stages = tile.stages((128 + 2 * tile.width) * tile.step, 128 * tile.piece * out_dtype.itemsize, gpu)
    return Launch(
        decoding,
        min(gpu.processors, tile.needed_for(weight.rows, x.rows)),
        gpu,
        warps=4,
        registers=tile.mean_registers,
        views={
            "x": TmaView(x.dtype, [x.rows, x.columns], list(x.strides), [tile.piece, tile.step]),
            "weight": TmaView(weight.dtype, [weight.rows, x.columns], list(weight.strides), [128, tile.step]),
            "out": TmaView(out_dtype, [x.rows, weight.rows], [weight.rows, 1], [tile.piece, 64]),
        },
        tokens=x.rows,
        features=weight.rows,
        weight_grid=weight.scale_rows,
        last_block=(x.columns - 1) // STEP,
        tiling=tiling_for(tile, x.columns, stages),
        HAS_BLOCKS=not weight.k_axis.is_whole,
        REGISTERS=tile.registers,
    )
