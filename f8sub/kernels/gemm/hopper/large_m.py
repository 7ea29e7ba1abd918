"""The float8 product for many tokens, which is bound by the tensor cores. Tokens are the tall operand.

A tensor core keeps about 14 bits when it sums float8 products. For precise accumulation, each piece is summed there
for a *run* of one or two steps only, and then added to a float32 total; block scales ride on that addition for free.
While one warp group adds, the other has the tensor core.
"""

from typing import NamedTuple

import torch

from ....core.hardware import Gpu
from ... import Refused
from ...launch import Launch, View
from ...operands import Epilogue, Experts, GemmDesc, Kernel, ScaleRows
from ...tiles import STEP, PipelineTile
from ..epilogue import Encoding
from .common import mma_layout, one_each, shared_vector, spread
from .finish import Output, RowScales, finish_piece, finish_tile, first_token, request_finish
from .gluon_api import HAS_MULTICAST, TmaView, barrier, gl, gluon, tma, warpgroup_mma, warpgroup_mma_wait
from .pipeline import (
    BOX_ROWS,
    BlockScales,
    Ring,
    allocate_ring,
    await_stage,
    begin_computing,
    end_computing,
    free_stage,
    load,
    own_rows,
    pass_turn,
    slot,
    stage_of,
    take_turn,
    wide_scales,
)
from .schedule import (
    GROUP_ROWS,
    Extent,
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


class Method(NamedTuple):
    """How a warp group sums. All but the first change only the speed of precise sums, and no bit of them."""

    is_precise: gl.constexpr
    defers_store: gl.constexpr  # A tile is stored while the tensor core has the first run of the next.
    frees_early: gl.constexpr  # A run's first stage goes back to the loader before its last is read.
    passes_early: gl.constexpr  # The other group may queue its MMAs from a run's last step on.
    awaits_early: gl.constexpr  # The next run's first stage is waited for while the tensor core ends this run.
    joins_pieces: gl.constexpr  # All pieces are summed in one turn, which takes registers for all their partial sums.
    holds_x: gl.constexpr  # x is read into registers once for all pieces.
    holds_scales: gl.constexpr  # Each lane keeps the weight's block scale of one step, and the loader reads none.


@gluon.jit
def _zeros(PIECES: gl.constexpr, tiling: Tiling) -> gl.tuple:
    MMA: gl.constexpr = mma_layout(tiling.piece, gl.float8e4nv, ctas=tiling.ctas)
    zeros = ()
    for _ in gl.static_range(PIECES):
        zeros += (gl.zeros((GROUP_ROWS * tiling.ctas, tiling.piece), gl.float32, MMA),)
    return zeros


@gluon.jit
def _multiply(
    x: gl.tensor, ring: Ring, stage: gl.tensor, FIRST: gl.constexpr, sums: gl.tuple, ADDS: gl.constexpr, tiling: Tiling
) -> gl.tuple:
    """Starts a step of one piece for each of the `sums`, from the FIRST on."""
    started = ()
    for place in gl.static_range(len(sums)):
        weight = slot(ring.wide, stage, FIRST + place, tiling).permute((1, 0))
        started += (warpgroup_mma(x, weight, sums[place], use_acc=ADDS, is_async=True),)
    return started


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
def _lanes() -> gl.tensor:
    return gl.arange(0, _LANES, one_each(4, gl.num_ctas()))


@gluon.jit
def _scale_at(held: gl.tensor, step: gl.tensor) -> gl.tensor:
    """A warp sums integers in one instruction."""
    bits = gl.where(_lanes() == step % _LANES, held.to(gl.int32, bitcast=True), 0)
    return gl.sum(bits, 0).to(gl.float32, bitcast=True)


@gluon.jit
def _await_sums(sums: gl.tuple, STILL_RUNNING: gl.constexpr) -> gl.tuple:
    return [warpgroup_mma_wait(STILL_RUNNING, (pending,)) for pending in sums]


@gluon.jit
def _sum_fast(totals: gl.tuple, ring: Ring, turn: gl.tensor, tiling: Tiling, GROUP: gl.constexpr) -> gl.tuple:
    """One step, summed in the tensor core onto all the steps before."""
    stage = await_stage(ring, turn, tiling)
    x = own_rows(ring.tall, stage, GROUP)
    take_turn(GROUP)
    pending = _multiply(x, ring, stage, 0, totals, True, tiling)
    pass_turn(GROUP)
    totals = _await_sums(pending, 0)
    free_stage(ring, stage)
    return totals


@gluon.jit
def _sum_precisely(
    totals: gl.tuple,
    unstored: gl.tuple,
    held: gl.tuple,
    first_step: gl.tensor,
    turn: gl.tensor,
    ring: Ring,
    blocks: gl.tuple,
    output: Output,
    tiling: Tiling,
    method: Method,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """A run, piece by piece: there are registers for the totals and for only one piece's partial sum.

    If `unstored` holds a Finish, the totals are still those of the tile before, and are stored and not added to.
    """
    MMA: gl.constexpr = totals[0].type.layout
    ROWS: gl.constexpr = gl.SliceLayout(1, MMA)
    LAST: gl.constexpr = tiling.unroll - 1
    TOGETHER: gl.constexpr = tiling.pieces if method.joins_pieces else 1
    SUMS: gl.constexpr = tiling.unroll if len(blocks) else 1  # Steps with their own scales cannot share one.
    turn += first_step
    stages, xs, x_scales, new_totals = (), (), (), ()
    for first in gl.static_range(0, tiling.pieces, TOGETHER):
        partials = ()
        for step in gl.static_range(tiling.unroll):
            if first == 0:
                if step == 0 and method.awaits_early:
                    barrier()  # Triton would put it after the turn is taken, while the tensor core waits.
                    stages += (stage_of(turn, tiling),)
                else:
                    stages += (await_stage(ring, turn + step, tiling),)
                if method.holds_x and tiling.pieces > 1:
                    xs += (own_rows(ring.tall, stages[step], GROUP).load(gl.DotOperandLayout(0, MMA, 4)),)
                else:
                    xs += (own_rows(ring.tall, stages[step], GROUP),)
            if step == 0:
                take_turn(GROUP)
            if step == LAST and method.passes_early:
                pass_turn(GROUP)
            if step < SUMS:
                partials += _multiply(xs[step], ring, stages[step], first, _zeros(TOGETHER, tiling), False, tiling)
            else:
                partials = _multiply(xs[step], ring, stages[step], first, partials, True, tiling)
        if not method.passes_early:
            pass_turn(GROUP)

        if len(unstored):
            for piece in gl.static_range(first, first + TOGETHER):
                finish_piece(totals[piece], unstored[0], output, piece, GROUP)
        scales = ()
        for step in gl.static_range(SUMS * len(blocks)):
            if first == 0:
                x_scales += (own_rows(blocks[0].tall_ring, stages[step], GROUP).load(ROWS),)
            for piece in gl.static_range(first, first + TOGETHER):
                if len(held):
                    scale = _scale_at(held[piece], first_step + step)
                else:
                    scale = slot(blocks[0].wide_ring[0], stages[step], piece, tiling).load(ROWS)
                scales += ((x_scales[step] * scale)[:, None],)

        if first + TOGETHER < tiling.pieces:
            partials = _await_sums(partials, 0)
        else:
            if method.awaits_early:
                await_stage(ring, turn + tiling.unroll, tiling, first_step + tiling.unroll < tiling.steps)
            for step in gl.static_range(tiling.unroll):
                if step == 0 or method.frees_early:
                    partials = _await_sums(partials, (LAST - step) * TOGETHER if method.frees_early else 0)
                free_stage(ring, stages[step])
        for place in gl.static_range(TOGETHER):
            total = _zeros(1, tiling)[0] if len(unstored) else totals[first + place]
            for index in gl.static_range(place, len(partials), TOGETHER):
                total = _add_now(total, partials[index], scales[index] if len(scales) else 1.0)
            new_totals += (total,)
        if first + TOGETHER < tiling.pieces:
            _end_basic_block(turn)
    return new_totals


@gluon.jit
def _sit_out(ring: Ring, turn: gl.tensor, tiling: Tiling, method: Method, GROUP: gl.constexpr) -> None:
    """A group whose rows lie past its expert's last leaves the tensor core to the other, but keeps in step."""
    for step in gl.static_range(tiling.unroll):
        free_stage(ring, await_stage(ring, turn + step, tiling))
    for _ in gl.static_range(tiling.pieces if method.is_precise and not method.joins_pieces else 1):
        take_turn(GROUP)
        pass_turn(GROUP)


@gluon.jit
def _hold_scales(
    tile: Tile, step: gl.tensor, blocks: gl.tuple, extent: Extent, tiling: Tiling, method: Method
) -> gl.tuple:
    if method.holds_scales:
        return wide_scales(blocks[0], tile, step + _lanes(), extent, tiling)
    else:
        return ()


@gluon.jit
def _sum_tile(
    totals: gl.tuple,
    unstored: gl.tuple,
    tile: Tile,
    turn: gl.tensor,
    ring: Ring,
    blocks: gl.tuple,
    output: Output,
    tiling: Tiling,
    method: Method,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """The tile's totals, and their Finish. `totals` are zeros, or those of the tile that is `unstored`."""
    extent = output.extent
    held = _hold_scales(tile, 0, blocks, extent, tiling, method)
    if method.awaits_early:
        await_stage(ring, turn, tiling)
    if len(unstored):
        totals = _sum_precisely(totals, unstored, held, 0, turn, ring, blocks, output, tiling, method, GROUP)
    finish = request_finish(tile, output, tiling, GROUP)
    busy_steps = tiling.steps
    if len(extent.routing):
        busy_steps = gl.where(first_token(tile, GROUP) < tile.end, tiling.steps, 0)
    for step in range(len(unstored) * tiling.unroll, busy_steps, tiling.unroll):
        if method.is_precise:
            totals = _sum_precisely(totals, (), held, step, turn, ring, blocks, output, tiling, method, GROUP)
        else:
            totals = _sum_fast(totals, ring, turn + step, tiling, GROUP)
        if method.holds_scales and (step + tiling.unroll) % _LANES == 0:
            held = _hold_scales(tile, step + tiling.unroll, blocks, extent, tiling, method)
    if len(extent.routing):
        for step in range(busy_steps, tiling.steps, tiling.unroll):
            _sit_out(ring, turn + step, tiling, method, GROUP)
    return totals, finish


@gluon.jit
def _compute(
    ring: Ring, blocks: gl.tuple, output: Output, tiling: Tiling, tail: gl.tuple, method: Method, GROUP: gl.constexpr
) -> None:
    extent = output.extent
    begin_computing(GROUP)
    turn, zeros = 0, _zeros(tiling.pieces, tiling)
    counts = count_tiles(extent, tiling)
    whole = count_whole(counts, tiling, tail)
    if method.defers_store:
        # The tile before the first lies past the last token, so its store writes nothing.
        zero = gl.to_tensor(0)
        nowhere = Tile(extent.tokens, zero, zero, zero, zero, extent.tokens)
        totals, finish = zeros, request_finish(nowhere, output, tiling, GROUP)
    for index in range(gl.program_id(0), whole, gl.num_programs(0)):
        tile = locate(index, counts, extent, tiling)
        if method.defers_store:
            totals, finish = _sum_tile(totals, (finish,), tile, turn, ring, blocks, output, tiling, method, GROUP)
        else:
            totals, finish = _sum_tile(zeros, (), tile, turn, ring, blocks, output, tiling, method, GROUP)
            finish_tile(totals, finish, output, GROUP)
        turn += tiling.steps
    if method.defers_store:
        finish_tile(totals, finish, output, GROUP)
    if len(tail):
        has_piece, piece = locate_tail(whole, counts, extent, tiling)
        if has_piece:
            total, last = _sum_tile(zeros[:1], (), piece, turn, ring, blocks, output, tail[0], method, GROUP)
            finish_tile(total, last, output, GROUP)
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
    tail: gl.tuple,
    method: Method,
    HAS_BLOCKS: gl.constexpr,
    OUT_BUFFERS: gl.constexpr,
    REGISTERS: gl.constexpr,
    LOADER_REGISTERS: gl.constexpr,
    FOLLOWS_CAST: gl.constexpr,
) -> None:
    """With blocks, `x_scales` is a descriptor."""
    ring = allocate_ring(x, weight, tiling)
    blocks = ()
    if HAS_BLOCKS:
        x_ring = gl.allocate_shared_memory(gl.float32, [tiling.stages * tiling.ctas, BOX_ROWS], x_scales.layout)
        weight_ring = ()
        if not method.holds_scales:
            PLAIN: gl.constexpr = shared_vector(tiling.ctas, 0)
            weight_ring = (gl.allocate_shared_memory(gl.float32, [tiling.stages * tiling.pieces, 1], PLAIN),)
        blocks = (BlockScales(x_scales, x_step_stride, x_ring, weight_scales, weight_grid, weight_ring, last_step),)
    BUFFERS: gl.constexpr = [OUT_BUFFERS, GROUP_ROWS * tiling.ctas, tiling.piece]
    extent = extent_of(tokens, features, routes, experts, out_address)
    scales = () if HAS_BLOCKS else (RowScales(x_scales, x_grid, weight_scales, weight_grid),)
    upper = gl.allocate_shared_memory(out.dtype, BUFFERS, out.layout)
    lower = gl.allocate_shared_memory(out.dtype, BUFFERS, out.layout)
    gl.warp_specialize(  # Triton 3.6 cannot assign a tuple that holds a string, as `encoding` does.
        [
            (_compute, (ring, blocks, Output(out, upper, scales, epilogue, encoding, extent), tiling, tail, method, 0)),
            (_compute, (ring, blocks, Output(out, lower, scales, epilogue, encoding, extent), tiling, tail, method, 1)),
            (load, (x, weight, blocks, ring, extent, tiling, tail, FOLLOWS_CAST)),
        ],
        [4, 1],
        [REGISTERS, LOADER_REGISTERS],
    )


def _method(tile: PipelineTile, desc: GemmDesc) -> Method:
    if tile.is_paired and not HAS_MULTICAST:
        raise Refused("this Triton's Gluon has no multicast")
    if desc.experts and (tile.is_paired or tile.defers_store):
        raise Refused("a grouped product's tiles cannot be paired or stored late")
    if not tile.is_precise and max(tile.unroll, tile.tail_unroll) > 1:
        raise Refused("fast sums take one step at a time")
    tile = tile._replace(holds_scales=tile.holds_scales and desc.weight.has_blocks)
    return Method(*(gl.constexpr(tile.is_precise and getattr(tile, name)) for name in Method._fields))


def plan_large_m(desc: GemmDesc, tile: PipelineTile, gpu: Gpu) -> Kernel:
    x, weight, out_dtype, has_blocks = desc.x, desc.weight, desc.out.dtype, desc.weight.has_blocks
    alignment = 4 if has_blocks else 1  # The copy engine starts x's scales on a 16-byte boundary.
    last_step, ctas = (weight.columns - 1) // STEP, tile.ctas
    views: dict[str, View] = {
        "x": TmaView(x.dtype, [x.rows, x.columns], list(x.strides), [128, STEP], spread(ctas, 1, 0)),
        "weight": weight_view(desc, [tile.piece, STEP], spread(ctas, 0, 0)),
        "out": TmaView(out_dtype, [x.rows, weight.rows], [weight.rows, 1], [64 * ctas, tile.piece], spread(ctas, 1, 0)),
    }
    if has_blocks:
        length = last_step * x.scale_strides[1] + x.rows
        views["x_scales"] = TmaView(torch.float32, [length], [1], [128], spread(ctas, 1))
    out_buffers = 2 if tile.piece < 128 and tile.pieces > 1 and not tile.has_one_buffer else 1
    stage_bytes = (128 + tile.width) * STEP + (128 * 4 if has_blocks else 0)
    stages = tile.stages(stage_bytes, out_buffers * 128 * tile.piece * out_dtype.itemsize, gpu)
    tails = [tile._replace(pieces=1, unroll=tile.tail_unroll)] if tile.tail_unroll else []
    launch = Launch(
        large_m_gemm,
        program_count(desc, 128 * ctas, tile.width, alignment, gpu, ctas),
        gpu,
        warps=4,
        ctas=ctas,
        registers=tile.mean_registers,
        views=views,
        **shared_arguments(desc),
        x_grid=x.scale_rows._replace(k_stride=0),
        x_step_stride=x.scale_strides[1],
        last_step=last_step,
        tiling=tiling_for(tile, desc, stages, tokens_are_tall=True),
        tail=tuple(tiling_for(tail, desc, stages, tokens_are_tall=True) for tail in tails),
        method=_method(tile, desc),
        HAS_BLOCKS=has_blocks,
        OUT_BUFFERS=out_buffers,
        REGISTERS=tile.registers,
        LOADER_REGISTERS=tile.loader_registers,
        FOLLOWS_CAST=desc.follows_cast and desc.experts is None,
    )
    description = f"warp-specialized kernel, 128×{tile.width} tiles" + " in pairs" * tile.is_paired
    return Kernel(description, lambda *tensors: launch.run(*tensors, tensors[4]), 128, alignment)
