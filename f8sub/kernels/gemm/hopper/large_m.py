"""The float8 product for many tokens, which is bound by the tensor cores. Tokens are the tall operand.

A tensor core keeps about 14 bits when it sums float8 products. For precise accumulation, each piece is summed there
for one or two steps only, and then added to a float32 total; block scales ride on that addition for free. While one
warp group adds, the other has the tensor core.
"""

from typing import NamedTuple

import torch

from ....core.hardware import Gpu
from ...launch import Launch, View
from ...operands import Epilogue, Experts, GemmDesc, Kernel, ScaleRows
from ...tiles import STEP, PipelineTile
from ..epilogue import Encoding
from .common import first_scales, mma_layout
from .gluon_api import TmaView, gl, gluon, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from .pipeline import (
    BlockScales,
    Ring,
    allocate_ring,
    await_stage,
    begin_computing,
    end_computing,
    load,
    own_rows,
    pass_turn,
    take_turn,
)
from .schedule import (
    GROUP_ROWS,
    GROUPS,
    Extent,
    Tiling,
    count_tiles,
    extent_of,
    locate,
    program_count,
    shared_arguments,
    tiling_for,
    weight_view,
)
from .store import store_piece


class _Scales(NamedTuple):
    x: gl.tensor
    x_grid: ScaleRows
    weight: gl.tensor
    weight_grid: ScaleRows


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
def _end_basic_block(never_negative: gl.tensor) -> None:
    """A loop that never runs. ptxas schedules no MMA across it, ahead of the additions that free its registers."""
    LOOP: gl.constexpr = "{ .reg .pred p; setp.lt.s32 p, $1, 0; again: @p nanosleep.u32 0; @p bra.uni again; } // $0"
    gl.inline_asm_elementwise(LOOP, "=r,r", [never_negative], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _sum_fast(totals: gl.tuple, ring: Ring, turn: gl.tensor, tiling: Tiling, GROUP: gl.constexpr) -> gl.tuple:
    """One step, summed in the tensor core onto all the steps before."""
    stage = await_stage(ring, turn, tiling)
    x = own_rows(ring.tall, stage, GROUP)
    take_turn(GROUP)
    pending = ()
    for piece in gl.static_range(tiling.pieces):
        pending += (warpgroup_mma(x, _weight_piece(ring, stage, piece, tiling), totals[piece], is_async=True),)
    pass_turn(GROUP)
    totals = [warpgroup_mma_wait(0, (total,)) for total in pending]
    mbarrier.arrive(ring.freed.index(stage))
    return totals


@gluon.jit
def _sum_precisely(
    totals: gl.tuple, block_scales: gl.tuple, ring: Ring, turn: gl.tensor, tiling: Tiling, GROUP: gl.constexpr
) -> gl.tuple:
    """A few steps, piece by piece: there are registers for the totals and for only one piece's partial sum."""
    MMA: gl.constexpr = mma_layout(tiling.piece, ring.tall.dtype)
    stages, new_totals = (), ()
    for piece in gl.static_range(tiling.pieces):
        partial = gl.zeros((GROUP_ROWS, tiling.piece), gl.float32, MMA)
        for step in gl.static_range(tiling.unroll):
            if piece == 0:
                stages += (await_stage(ring, turn + step, tiling),)
            if step == 0:
                take_turn(GROUP)
            x, weight = own_rows(ring.tall, stages[step], GROUP), _weight_piece(ring, stages[step], piece, tiling)
            partial = warpgroup_mma(x, weight, partial, use_acc=step > 0, is_async=True)
        pass_turn(GROUP)

        scale = 1.0
        if len(block_scales):
            if piece == 0:
                x_scale = own_rows(block_scales[0].tall_ring, stages[0], GROUP).load(gl.SliceLayout(1, MMA))
            weight_scale = block_scales[0].wide_ring.index(stages[0] * tiling.pieces + piece)
            scale = (x_scale * weight_scale.load(gl.SliceLayout(1, MMA)))[:, None]
        partial = warpgroup_mma_wait(0, (partial,))
        if piece == tiling.pieces - 1:
            for step in gl.static_range(tiling.unroll):
                mbarrier.arrive(ring.freed.index(stages[step]))
        new_totals += (_add_now(totals[piece], partial, scale),)
        if piece < tiling.pieces - 1:
            _end_basic_block(turn)
    return new_totals


@gluon.jit
def _sit_out(ring: Ring, turn: gl.tensor, tiling: Tiling, TURNS: gl.constexpr, GROUP: gl.constexpr) -> None:
    """A group whose rows lie past its expert's last leaves the tensor core to the other, but keeps in step."""
    for step in gl.static_range(tiling.unroll):
        mbarrier.arrive(ring.freed.index(await_stage(ring, turn + step, tiling)))
    for _ in gl.static_range(TURNS):
        take_turn(GROUP)
        pass_turn(GROUP)


@gluon.jit
def _compute(
    encoding: Encoding,
    ring: Ring,
    block_scales: gl.tuple,
    operand_scales: _Scales,
    out: tma.tensor_descriptor,
    epilogue: Epilogue,
    out_buffers: gl.shared_memory_descriptor,
    extent: Extent,
    tiling: Tiling,
    IS_PRECISE: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    MMA: gl.constexpr = mma_layout(tiling.piece, ring.tall.dtype)
    ONE_EACH: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    BUFFERS: gl.constexpr = out_buffers.shape[0]
    tokens, features = extent.tokens, extent.features
    x_scales, x_grid, weight_scales, weight_grid = operand_scales
    begin_computing(GROUP)
    turn = 0
    counts = count_tiles(extent, tiling)
    for index in range(gl.program_id(0), counts[0] * counts[1], gl.num_programs(0)):
        tile = locate(index, counts, extent, tiling)
        first_token, first_feature = tile.token + GROUP * GROUP_ROWS, tile.feature

        # What the epilogue needs is requested now, one value a thread, and spread over the threads only then.
        totals, scales, biases = (), (), ()
        for piece in gl.static_range(tiling.pieces):
            totals += (gl.zeros((GROUP_ROWS, tiling.piece), gl.float32, MMA),)
            feature = first_feature + piece * tiling.piece + gl.arange(0, tiling.piece, ONE_EACH)
            if not len(block_scales):
                scales += (gl.load(first_scales(weight_scales + tile.scale_offset, weight_grid, feature, features)),)
            if epilogue.bias is not None:
                biases += (gl.load(epilogue.bias + feature, feature < features),)
        if len(scales):
            token = first_token + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, MMA))
            x_scale = gl.load(first_scales(x_scales, x_grid, token, tokens))[:, None]

        busy_steps = gl.where(first_token < tile.end, tiling.steps, 0) if len(extent.routing) else tiling.steps
        for step in range(0, busy_steps, tiling.unroll):
            if IS_PRECISE:
                totals = _sum_precisely(totals, block_scales, ring, turn + step, tiling, GROUP)
            else:
                totals = _sum_fast(totals, ring, turn + step, tiling, GROUP)
        if len(extent.routing):
            for step in range(busy_steps, tiling.steps, tiling.unroll):
                _sit_out(ring, turn + step, tiling, tiling.pieces if IS_PRECISE else 1, GROUP)
        turn += tiling.steps

        for piece in gl.static_range(tiling.pieces):
            result = totals[piece]
            if len(scales):
                result = result * gl.convert_layout(scales[piece], gl.SliceLayout(0, MMA))[None, :] * x_scale
            if epilogue.bias is not None:
                result += gl.convert_layout(biases[piece], gl.SliceLayout(0, MMA))[None, :]
            buffer, start = out_buffers.index(piece % BUFFERS), first_feature + piece * tiling.piece
            store_piece(
                out, buffer, result, first_token, start, tile, extent, epilogue, encoding, BUFFERS - 1 if piece else 0
            )
    end_computing(GROUP)


@gluon.jit(do_not_specialize=["tokens", "x_step_stride", "last_step"])
def large_m_gemm(
    x: tma.tensor_descriptor,
    x_scales: gl.tensor,
    weight: tma.tensor_descriptor,
    weight_scales: gl.tensor,
    out: tma.tensor_descriptor,
    routes: gl.tensor | None,
    epilogue: Epilogue,
    out_address: gl.tensor,
    tokens: gl.tensor,
    features: gl.tensor,
    experts: Experts,
    encoding: Encoding,
    x_grid: ScaleRows,
    x_step_stride: gl.tensor,
    last_step: gl.tensor,
    weight_grid: ScaleRows,
    tiling: Tiling,
    IS_PRECISE: gl.constexpr,
    HAS_BLOCKS: gl.constexpr,
    OUT_BUFFERS: gl.constexpr,
    REGISTERS: gl.constexpr,
    FOLLOWS_CAST: gl.constexpr,
) -> None:
    """With blocks, `x_scales` is a descriptor."""
    ring = allocate_ring(x, weight, tiling)
    blocks = ()
    if HAS_BLOCKS:
        x_ring = gl.allocate_shared_memory(gl.float32, [tiling.stages, GROUPS * GROUP_ROWS], x_scales.layout)
        weight_ring = gl.allocate_shared_memory(
            gl.float32, [tiling.stages * tiling.pieces, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])
        )
        blocks = (BlockScales(x_scales, x_step_stride, x_ring, weight_scales, weight_grid, weight_ring, last_step),)
    first_buffers = gl.allocate_shared_memory(out.dtype, [OUT_BUFFERS, GROUP_ROWS, tiling.piece], out.layout)
    second_buffers = gl.allocate_shared_memory(out.dtype, [OUT_BUFFERS, GROUP_ROWS, tiling.piece], out.layout)
    extent = extent_of(tokens, features, routes, experts, out_address)
    scales = _Scales(x_scales, x_grid, weight_scales, weight_grid)
    gl.warp_specialize(
        [
            (_compute, (encoding, ring, blocks, scales, out, epilogue, first_buffers, extent, tiling, IS_PRECISE, 0)),
            (_compute, (encoding, ring, blocks, scales, out, epilogue, second_buffers, extent, tiling, IS_PRECISE, 1)),
            (load, (x, weight, blocks, ring, extent, tiling, FOLLOWS_CAST)),
        ],
        [4, 1],
        [REGISTERS, 40],
    )


def plan_large_m(desc: GemmDesc, tile: PipelineTile, gpu: Gpu) -> Kernel:
    x, weight, out_dtype, has_blocks = desc.x, desc.weight, desc.out.dtype, desc.weight.has_blocks
    alignment = 4 if has_blocks else 1  # The copy engine starts x's scales on a 16-byte boundary.
    last_step = (weight.columns - 1) // STEP
    views: dict[str, View] = {
        "x": TmaView(x.dtype, [x.rows, x.columns], list(x.strides), [128, STEP]),
        "weight": weight_view(desc, [tile.piece, STEP]),
        "out": TmaView(out_dtype, [x.rows, weight.rows], [weight.rows, 1], [64, tile.piece]),
    }
    if has_blocks:
        views["x_scales"] = TmaView(torch.float32, [last_step * x.scale_strides[1] + x.rows], [1], [128])
    out_buffers = 2 if tile.piece < 128 and tile.pieces > 1 else 1
    stage_bytes = (128 + tile.width) * STEP + (128 * 4 if has_blocks else 0)
    stages = tile.stages(stage_bytes, out_buffers * 128 * tile.piece * out_dtype.itemsize, gpu)
    launch = Launch(
        large_m_gemm,
        program_count(desc, 128, tile.width, alignment, gpu),
        gpu,
        warps=4,
        registers=tile.mean_registers,
        views=views,
        **shared_arguments(desc),
        x_grid=x.scale_rows._replace(k_stride=0),
        x_step_stride=x.scale_strides[1],
        last_step=last_step,
        tiling=tiling_for(tile, desc, stages, tokens_are_tall=True),
        IS_PRECISE=tile.is_precise,
        HAS_BLOCKS=has_blocks,
        OUT_BUFFERS=out_buffers,
        REGISTERS=tile.registers,
        FOLLOWS_CAST=desc.follows_cast and desc.experts is None,
    )
    description = f"warp-specialized kernel, 128×{tile.width} tiles"
    return Kernel(description, lambda *tensors: launch.run(*tensors, tensors[4]), 128, alignment)
