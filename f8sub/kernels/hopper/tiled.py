"""The float8 product for many tokens, which is bound by the tensor cores. Tokens are the tall operand.

A tensor core keeps about 14 bits when it sums float8 products. For precise accumulation, each piece is summed there
for one or two steps only, and then added to a float32 total; block scales ride on that addition for free. While one
warp group adds, the other has the tensor core.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton

from ...hardware import Gpu
from ..launch import Launch
from ..operands import Matrix, ScaleRows
from ..tiles import STEP, PipelineTile
from .common import await_previous_kernel, first_scales, mma_layout
from .gluon_api import TmaView, gl, gluon, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from .pipeline import (
    GROUP_ROWS,
    GROUPS,
    Extent,
    Ring,
    Tiling,
    allocate_ring,
    await_stage,
    load,
    store_piece,
    tile_corner,
    tile_count,
)


class _Summing(NamedTuple):
    has_blocks: gl.constexpr
    span: gl.constexpr  # Steps that are summed in the tensor core; 0 for all of them.
    in_flight: gl.constexpr  # Pieces that are being multiplied while one is added.
    x_in_registers: gl.constexpr  # Narrow pieces would otherwise wait for shared memory, reading x again for each.


@gluon.jit
def _x_tile(ring: Ring, stage: gl.tensor, GROUP: gl.constexpr, MMA: gl.constexpr, summing: _Summing) -> gl.tensor:
    if summing.x_in_registers:
        return ring.tall.index(stage * GROUPS + GROUP).load(gl.DotOperandLayout(0, MMA, 4))
    else:
        return ring.tall.index(stage * GROUPS + GROUP)


@gluon.jit
def _weight_piece(ring: Ring, stage: gl.tensor, PIECE: gl.constexpr, tiling: Tiling) -> gl.shared_memory_descriptor:
    return ring.wide.index(stage * tiling.pieces + PIECE).permute((1, 0))


@gluon.jit
def _add_now(total: gl.tensor, partial: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """total + partial × scale, pinned here. Put off until after the next MMA, it would need registers for both."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [partial, scale, total], gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def _sum_fast(
    totals: gl.tuple, ring: Ring, turn: gl.tensor, GROUP: gl.constexpr, tiling: Tiling, summing: _Summing
) -> gl.tuple:
    stage = await_stage(ring, turn, tiling)
    MMA: gl.constexpr = mma_layout(tiling.piece, ring.tall.dtype)
    x = _x_tile(ring, stage, GROUP, MMA, summing)
    pending = ()
    for piece in gl.static_range(tiling.pieces):
        pending += (warpgroup_mma(x, _weight_piece(ring, stage, piece, tiling), totals[piece], is_async=True),)
    totals = [warpgroup_mma_wait(0, (total,)) for total in pending]
    mbarrier.arrive(ring.freed.index(stage))
    return totals


@gluon.jit
def _sum_precisely(
    totals: gl.tuple,
    x_scale_ring: gl.tuple,
    weight_scales: gl.tuple,
    ring: Ring,
    turn: gl.tensor,
    GROUP: gl.constexpr,
    tiling: Tiling,
    summing: _Summing,
) -> gl.tuple:
    MMA: gl.constexpr = mma_layout(tiling.piece, ring.tall.dtype)
    stages, x_tiles, pending, added = (), (), (), ()
    for piece in gl.static_range(tiling.pieces + summing.in_flight):
        if piece < tiling.pieces:
            partial = gl.zeros(totals[0].shape, gl.float32, MMA)
            for step in gl.static_range(summing.span):
                if piece == 0:
                    stages += (await_stage(ring, turn + step, tiling),)
                    x_tiles += (_x_tile(ring, stages[step], GROUP, MMA, summing),)
                weight = _weight_piece(ring, stages[step], piece, tiling)
                partial = warpgroup_mma(x_tiles[step], weight, partial, use_acc=step > 0, is_async=True)
            pending += (partial,)
        if piece == 0 and summing.has_blocks:
            x_scale = x_scale_ring[1].index(stages[0] * GROUPS + GROUP).load(gl.SliceLayout(1, MMA))[:, None]
        if piece >= summing.in_flight:
            done = warpgroup_mma_wait((len(pending) - len(added) - 1) * summing.span, (pending[len(added)],))
            if len(added) == tiling.pieces - 1:
                for step in gl.static_range(summing.span):
                    mbarrier.arrive(ring.freed.index(stages[step]))
            scale = x_scale * weight_scales[len(added)] if summing.has_blocks else 1.0
            added += (_add_now(totals[len(added)], done, scale),)
            if summing.has_blocks and piece + 1 < tiling.pieces:
                await_stage(ring, turn, tiling)  # Returns at once, but ptxas moves no MMA up across its loop.
    return added


@gluon.jit
def _compute(
    x_scales: gl.tensor,
    x_grid: ScaleRows,
    x_scale_ring: gl.tuple,
    weight_scales: gl.tensor,
    weight_grid: ScaleRows,
    bias: gl.tuple,
    out: tma.tensor_descriptor,
    out_buffers: gl.shared_memory_descriptor,
    ring: Ring,
    extent: Extent,
    tiling: Tiling,
    summing: _Summing,
    GROUP: gl.constexpr,
) -> None:
    MMA: gl.constexpr = mma_layout(tiling.piece, ring.tall.dtype)
    ONE_EACH: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    BUFFERS: gl.constexpr = out_buffers.shape[0]
    tokens, features = extent
    await_previous_kernel()
    turn = 0
    for tile in range(gl.program_id(0), tile_count(extent, tiling), gl.num_programs(0)):
        first_token, first_feature = tile_corner(tile, extent, tiling)
        first_token += GROUP * GROUP_ROWS

        # What the epilogue needs is requested now, one value a thread, and spread over the threads only then.
        totals, scale_rows, scales, biases = (), (), (), ()
        for piece in gl.static_range(tiling.pieces):
            totals += (gl.zeros((GROUP_ROWS, tiling.piece), gl.float32, MMA),)
            start = first_feature + piece * tiling.piece
            feature = start + gl.arange(0, tiling.piece, ONE_EACH)
            scale_rows += (
                first_scales(weight_scales, weight_grid, start if summing.has_blocks else feature, features),
            )
            scales += (gl.load(scale_rows[piece]),)
            if len(bias):
                biases += (gl.load(bias[0] + feature, feature < features),)
        if not summing.has_blocks:
            token = first_token + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, MMA))
            x_scale = gl.load(first_scales(x_scales, x_grid, token, tokens))[:, None]

        for step in range(0, tiling.steps, max(summing.span, 1)):
            step_scales = scales
            if summing.has_blocks:  # One step ahead, to hide the load.
                ahead = gl.minimum(step + 1, tiling.steps - 1) * weight_grid.k_stride
                scales = [gl.load(row + ahead) for row in scale_rows]
            if summing.span:
                totals = _sum_precisely(totals, x_scale_ring, step_scales, ring, turn + step, GROUP, tiling, summing)
            else:
                totals = _sum_fast(totals, ring, turn + step, GROUP, tiling, summing)
        turn += tiling.steps

        for piece in gl.static_range(tiling.pieces):
            result = totals[piece]
            if not summing.has_blocks:
                result = result * gl.convert_layout(scales[piece], gl.SliceLayout(0, MMA))[None, :] * x_scale
            if len(bias):
                result += gl.convert_layout(biases[piece], gl.SliceLayout(0, MMA))[None, :]
            buffer, start = out_buffers.index(piece % BUFFERS), first_feature + piece * tiling.piece
            store_piece(out, buffer, result, first_token, start, BUFFERS - 1 if piece else 0)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tokens", "x_step_stride"])
def tiled(
    x: tma.tensor_descriptor,
    x_scales: gl.tensor,
    weight: tma.tensor_descriptor,
    weight_scales: gl.tensor,
    bias: gl.tensor | None,
    out: tma.tensor_descriptor,
    tokens: gl.tensor,
    features: gl.tensor,
    x_grid: ScaleRows,
    x_step_stride: gl.tensor,
    weight_grid: ScaleRows,
    tiling: Tiling,
    summing: _Summing,
    OUT_BUFFERS: gl.constexpr,
    REGISTERS: gl.constexpr,
    FOLLOWS_CAST: gl.constexpr,
) -> None:
    """With blocks, `x_scales` is a descriptor of the flat, column-major scales, which then travel with the ring."""
    ring = allocate_ring(x, weight, tiling)
    x_scale_ring = ()
    if summing.has_blocks:
        slots = gl.allocate_shared_memory(gl.float32, [tiling.stages * GROUPS, GROUP_ROWS], x_scales.layout)
        x_scale_ring = (x_scales, slots, x_step_stride)
    first_buffers = gl.allocate_shared_memory(out.dtype, [OUT_BUFFERS, GROUP_ROWS, tiling.piece], out.layout)
    second_buffers = gl.allocate_shared_memory(out.dtype, [OUT_BUFFERS, GROUP_ROWS, tiling.piece], out.layout)
    extent = Extent(tokens, features)
    biases = () if bias is None else (bias,)
    gl.warp_specialize(
        [
            (
                _compute,
                (
                    x_scales,
                    x_grid,
                    x_scale_ring,
                    weight_scales,
                    weight_grid,
                    biases,
                    out,
                    first_buffers,
                    ring,
                    extent,
                    tiling,
                    summing,
                    0,
                ),
            ),
            (
                _compute,
                (
                    x_scales,
                    x_grid,
                    x_scale_ring,
                    weight_scales,
                    weight_grid,
                    biases,
                    out,
                    second_buffers,
                    ring,
                    extent,
                    tiling,
                    summing,
                    1,
                ),
            ),
            (load, (x, weight, x_scale_ring, ring, extent, tiling, FOLLOWS_CAST)),
        ],
        [4, 1],
        [REGISTERS, 40],
    )


def plan_tiled(
    x: Matrix, weight: Matrix, out_dtype: torch.dtype, tile: PipelineTile, follows_cast: bool, gpu: Gpu
) -> Callable[..., None]:
    """A launch that takes (x, x scales, weight, weight scales, contiguous bias, out)."""
    has_blocks = not weight.k_axis.is_whole
    span = max(tile.span, 1)
    steps = triton.cdiv(weight.columns, STEP * span) * span
    x_view = TmaView(x.dtype, [x.rows, x.columns], list(x.strides), [64, STEP])
    weight_view = TmaView(weight.dtype, [weight.rows, weight.columns], list(weight.strides), [tile.piece, STEP])
    out_view = TmaView(out_dtype, [x.rows, weight.rows], [weight.rows, 1], [64, tile.piece])
    scale_view = TmaView(torch.float32, [(steps - 1) * x.scale_strides[1] + x.rows], [1], [64]) if has_blocks else None
    out_buffers = 2 if tile.piece < 128 and tile.pieces > 1 else 1
    stage_bytes = (128 + tile.width) * STEP + (128 * 4 if has_blocks else 0)
    stages = tile.stages(stage_bytes, out_buffers * 128 * tile.piece * out_dtype.itemsize, gpu)
    launch = Launch(
        tiled,
        min(gpu.processors, tile.count(x.rows, weight.rows)),
        gpu,
        warps=4,
        registers=tile.mean_registers,
        tokens=x.rows,
        features=weight.rows,
        x_grid=x.scale_rows._replace(k_stride=0),
        x_step_stride=x.scale_strides[1],
        weight_grid=weight.scale_rows,
        tiling=Tiling(steps, *map(gl.constexpr, (STEP, tile.piece, tile.pieces, stages, tile.band))),
        summing=_Summing(*map(gl.constexpr, (has_blocks, tile.span, tile.in_flight, tile.tall_in_registers))),
        OUT_BUFFERS=out_buffers,
        REGISTERS=tile.registers,
        FOLLOWS_CAST=follows_cast,
    )

    def run(
        x: torch.Tensor,
        x_scales: torch.Tensor,
        weight: torch.Tensor,
        weight_scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        scales = x_scales if scale_view is None else scale_view(x_scales)
        launch(x.get_device(), x_view(x), scales, weight_view(weight), weight_scales, bias, out_view(out))

    return run
