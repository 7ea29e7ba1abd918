"""The float8 product for many tokens, which is bound by the tensor cores. Tokens are the tall operand.

A tensor core keeps about 14 bits when it sums float8 products. For precise accumulation, each piece is summed there
for a *run* of one or two steps only, and then added to a float32 total; block scales ride on that addition for free.
While one warp group adds, the other has the tensor core.
"""

from typing import NamedTuple

import torch

from ....core.hardware import Gpu
from ...launch import Launch, View
from ...operands import Epilogue, Experts, GemmDesc, Kernel, ScaleRows
from ...tiles import STEP, PipelineTile
from ..epilogue import Encoding
from .common import end_basic_block, mma_layout, multiply_add_now, one_each
from .finish import Output, RowScales, finish_tile, first_token, request_finish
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
    wide_scales,
)
from .schedule import (
    GROUP_ROWS,
    GROUPS,
    Tile,
    Tiling,
    count_tiles,
    count_whole,
    extent_of,
    locate,
    locate_tail,
    program_count,
    shared_arguments,
    tiling_for,
    weight_view,
)

_LANES = gl.constexpr(32)


class _Method(NamedTuple):
    """See `tiles.PipelineTile`."""

    is_precise: gl.constexpr
    joins_pieces: gl.constexpr
    holds_scales: gl.constexpr


@gluon.jit
def _zeros(PIECES: gl.constexpr, tiling: Tiling) -> gl.tuple:
    zeros = ()
    for _ in gl.static_range(PIECES):
        zeros += (gl.zeros((GROUP_ROWS, tiling.piece), gl.float32, mma_layout(tiling.piece, gl.float8e4nv)),)
    return zeros


@gluon.jit
def _multiply(
    sums: gl.tuple,
    ring: Ring,
    stage: gl.tensor,
    tiling: Tiling,
    FIRST: gl.constexpr,
    ADDS: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """Starts a step of one piece for each of the `sums`, from the FIRST on."""
    x, started = own_rows(ring.tall, stage, GROUP), ()
    for place in gl.static_range(len(sums)):
        weight = ring.wide.index(stage * tiling.pieces + FIRST + place).permute((1, 0))
        started += (warpgroup_mma(x, weight, sums[place], use_acc=ADDS, is_async=True),)
    return started


@gluon.jit
def _await_sums(sums: gl.tuple, STILL_RUNNING: gl.constexpr) -> gl.tuple:
    return [warpgroup_mma_wait(STILL_RUNNING, (pending,)) for pending in sums]


@gluon.jit
def _lanes() -> gl.tensor:
    return gl.arange(0, _LANES, one_each(4))


@gluon.jit
def _scale_at(held: gl.tensor, step: gl.tensor) -> gl.tensor:
    """Each lane holds the scale of one step, and a warp sums integers in one instruction."""
    bits = gl.where(_lanes() == step % _LANES, held.to(gl.int32, bitcast=True), 0)
    return gl.sum(bits, 0).to(gl.float32, bitcast=True)


@gluon.jit
def _sum_fast(totals: gl.tuple, ring: Ring, turn: gl.tensor, tiling: Tiling, GROUP: gl.constexpr) -> gl.tuple:
    """One step, summed in the tensor core onto all the steps before."""
    stage = await_stage(ring, turn, tiling)
    take_turn(GROUP)
    pending = _multiply(totals, ring, stage, tiling, 0, True, GROUP)
    pass_turn(GROUP)
    totals = _await_sums(pending, 0)
    mbarrier.arrive(ring.freed.index(stage))
    return totals


@gluon.jit
def _sum_precisely(
    totals: gl.tuple,
    held: gl.tuple,
    first_step: gl.tensor,
    turn: gl.tensor,
    ring: Ring,
    blocks: gl.tuple,
    tiling: Tiling,
    method: _Method,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """A run, piece by piece: beside wide totals, there are registers for only one piece's partial sum."""
    ROWS: gl.constexpr = gl.SliceLayout(1, totals[0].type.layout)
    TOGETHER: gl.constexpr = len(totals) if method.joins_pieces else 1
    SUMS: gl.constexpr = tiling.unroll if len(blocks) else 1  # Steps with their own scales cannot share one.
    stages, x_scales, new_totals = (), (), ()
    for first in gl.static_range(0, len(totals), TOGETHER):
        partials = ()
        for step in gl.static_range(tiling.unroll):
            if first == 0:
                stages += (await_stage(ring, turn + step, tiling),)
            if step == 0:
                take_turn(GROUP)
            if step < SUMS:
                partials += _multiply(_zeros(TOGETHER, tiling), ring, stages[step], tiling, first, False, GROUP)
            else:
                partials = _multiply(partials, ring, stages[step], tiling, first, True, GROUP)
        pass_turn(GROUP)

        scales = ()
        for step in gl.static_range(SUMS * len(blocks)):
            if first == 0:
                x_scales += (own_rows(blocks[0].tall_ring, stages[step], GROUP).load(ROWS),)
            for piece in gl.static_range(first, first + TOGETHER):
                if method.holds_scales:
                    scale = _scale_at(held[piece], first_step + step)
                else:
                    scale = blocks[0].wide_ring[0].index(stages[step] * tiling.pieces + piece).load(ROWS)
                scales += ((x_scales[step] * scale)[:, None],)

        if first + TOGETHER < len(totals):
            partials = _await_sums(partials, 0)
        else:
            for step in gl.static_range(tiling.unroll):  # Each stage goes back to the loader as soon as it is read.
                partials = _await_sums(partials, (tiling.unroll - 1 - step) * TOGETHER)
                mbarrier.arrive(ring.freed.index(stages[step]))
        for place in gl.static_range(TOGETHER):
            total = totals[first + place]
            for index in gl.static_range(place, len(partials), TOGETHER):
                total = multiply_add_now(partials[index], scales[index] if len(scales) else 1.0, total)
            new_totals += (total,)
        if first + TOGETHER < len(totals):
            end_basic_block(turn)
    return new_totals


@gluon.jit
def _sit_out(ring: Ring, turn: gl.tensor, tiling: Tiling, method: _Method, GROUP: gl.constexpr) -> None:
    """A group whose rows lie past its expert's last leaves the tensor core to the other, but keeps in step."""
    for step in gl.static_range(tiling.unroll):
        mbarrier.arrive(ring.freed.index(await_stage(ring, turn + step, tiling)))
    for _ in gl.static_range(tiling.pieces if method.is_precise and not method.joins_pieces else 1):
        take_turn(GROUP)
        pass_turn(GROUP)


@gluon.jit
def _compute_tile(
    tile: Tile,
    turn: gl.tensor,
    ring: Ring,
    blocks: gl.tuple,
    output: Output,
    tiling: Tiling,
    method: _Method,
    PIECES: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    extent, totals = output.extent, _zeros(PIECES, tiling)
    held = wide_scales(blocks[0], tile, _lanes(), extent, tiling, PIECES) if method.holds_scales else ()
    finish = request_finish(tile, output, tiling, PIECES, GROUP)
    busy_steps = gl.where(first_token(tile, GROUP) < tile.end, tiling.steps, 0) if len(extent.routing) else tiling.steps
    for step in range(0, busy_steps, tiling.unroll):
        if method.is_precise:
            totals = _sum_precisely(totals, held, step, turn + step, ring, blocks, tiling, method, GROUP)
        else:
            totals = _sum_fast(totals, ring, turn + step, tiling, GROUP)
        if method.holds_scales and (step + tiling.unroll) % _LANES == 0:
            held = wide_scales(blocks[0], tile, step + tiling.unroll + _lanes(), extent, tiling, PIECES)
    if len(extent.routing):
        for step in range(busy_steps, tiling.steps, tiling.unroll):
            _sit_out(ring, turn + step, tiling, method, GROUP)
    finish_tile(totals, finish, output, GROUP)


@gluon.jit
def _compute(
    ring: Ring, blocks: gl.tuple, output: Output, tiling: Tiling, method: _Method, GROUP: gl.constexpr
) -> None:
    begin_computing(GROUP)
    turn = 0
    counts = count_tiles(output.extent, tiling)
    for index in range(gl.program_id(0), count_whole(counts, tiling), gl.num_programs(0)):
        tile = locate(index, counts, output.extent, tiling)
        _compute_tile(tile, turn, ring, blocks, output, tiling, method, tiling.pieces, GROUP)
        turn += tiling.steps
    if tiling.has_tail:
        has_piece, piece = locate_tail(counts, output.extent, tiling)
        if has_piece:
            _compute_tile(piece, turn, ring, blocks, output, tiling, method, 1, GROUP)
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
    method: _Method,
    HAS_BLOCKS: gl.constexpr,
    REGISTERS: gl.constexpr,
    FOLLOWS_CAST: gl.constexpr,
) -> None:
    """With blocks, `x_scales` is a descriptor."""
    ring = allocate_ring(x, weight, tiling)
    blocks = ()
    if HAS_BLOCKS:
        x_ring = gl.allocate_shared_memory(gl.float32, [tiling.stages, GROUPS * GROUP_ROWS], x_scales.layout)
        weight_ring = ()
        if not method.holds_scales:
            PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
            weight_ring = (gl.allocate_shared_memory(gl.float32, [tiling.stages * tiling.pieces, 1], PLAIN),)
        blocks = (BlockScales(x_scales, x_step_stride, x_ring, weight_scales, weight_grid, weight_ring, last_step),)
    extent = extent_of(tokens, features, routes, experts, out_address)
    scales = () if HAS_BLOCKS else (RowScales(x_scales, x_grid, weight_scales, weight_grid),)
    upper = gl.allocate_shared_memory(out.dtype, [GROUP_ROWS, tiling.piece], out.layout)
    lower = gl.allocate_shared_memory(out.dtype, [GROUP_ROWS, tiling.piece], out.layout)
    gl.warp_specialize(  # Triton 3.6 cannot assign a tuple that holds a string, as `encoding` does.
        [
            (_compute, (ring, blocks, Output(out, upper, scales, epilogue, encoding, extent), tiling, method, 0)),
            (_compute, (ring, blocks, Output(out, lower, scales, epilogue, encoding, extent), tiling, method, 1)),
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
    stage_bytes = (128 + tile.width) * STEP + (128 * 4 if has_blocks else 0)
    stages = tile.stages(stage_bytes, 128 * tile.piece * out_dtype.itemsize, gpu)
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
        method=_Method(*(gl.constexpr(getattr(tile, name)) for name in _Method._fields)),
        HAS_BLOCKS=has_blocks,
        REGISTERS=tile.registers,
        FOLLOWS_CAST=desc.follows_cast and desc.experts is None,
    )
    description = f"warp-specialized kernel, 128×{tile.width} tiles" + " and a tail" * tile.has_tail
    return Kernel(description, lambda *tensors: launch.run(*tensors, tensors[4]), 128, alignment)
