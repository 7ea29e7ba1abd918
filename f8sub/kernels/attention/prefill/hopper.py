"""Float8 attention on Hopper: persistent programs, with one warp that loads and a few warp groups that compute.

A *tile* is 64 queries of one head for each warp group. All groups read the same blocks of keys and values from a ring.
A group asks the tensor core for a block's product with the values and for the next block's scores together. It adds
the first in float32 while the second runs, and then makes the next codes while another group has the tensor core.

Each group has one loop over its blocks. Given a second one for the diagonal, ptxas has read descriptors there that it
set up only ahead of the first.
"""

from typing import NamedTuple

import torch

from ....core.hardware import Gpu
from ...gemm.hopper.common import (
    allocate_barriers,
    await_previous_kernel,
    end_basic_block,
    mma_layout,
    multiply_add_now,
    one_each,
    place_in_ring,
)
from ...gemm.hopper.gluon_api import (
    TmaView,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    tma,
    tma_load,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from ...launch import Launch
from . import softmax
from .operands import CODES, KEY_BLOCK, Factors, Problem
from .registers import ONE_ROW_EACH, ROWS, causally_masked, eight_channels_each, in_thread_order, probabilities
from .sample import Heads, Strides, head_start, heads_of

_KEY_BLOCK = gl.constexpr(KEY_BLOCK)
_CODE_OF_ONE = gl.constexpr(0x38)
_CACHED_BYTES = 16 << 20  # Of keys and values that the running tiles may read, so that L2 keeps them.
# By a head's width: the warp groups that have room for their sums, and the stages that have room beside the queries.
_GROUPS_AND_STAGES = {64: (3, 4), 128: (2, 4), 256: (2, 2)}


class _Work(NamedTuple):
    heads: Heads
    all_heads: gl.tensor
    band: gl.tensor  # Heads whose tiles run side by side.
    queries: gl.tensor
    blocks: gl.tensor
    diagonal: gl.tuple  # Empty, or one number.


class _Shape(NamedTuple):
    groups: gl.constexpr
    stages: gl.constexpr
    piece: gl.constexpr  # Channels of the values in one MMA.
    pieces: gl.constexpr
    largest: gl.constexpr  # Of the output's dtype.


class _Rings(NamedTuple):
    query: gl.shared_memory_descriptor  # [2 × group]
    query_arrived: gl.shared_memory_descriptor
    query_freed: gl.shared_memory_descriptor
    key: gl.shared_memory_descriptor  # [stage]
    value: gl.shared_memory_descriptor  # [stage × piece]
    bias: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor  # [stage × 2, 1]
    arrived: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor
    ones: gl.shared_memory_descriptor


@gluon.jit
def _index_in(lap: gl.tensor) -> gl.tensor:
    """Causal tiles grow shorter, so programs take them in the opposite order on every other lap."""
    programs = gl.num_programs(0)
    return lap * programs + gl.where(lap % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))


@gluon.jit
def _laps(work: _Work, shape: _Shape) -> gl.tensor:
    count = work.all_heads * gl.cdiv(work.queries, shape.groups * ROWS)
    whole = count // gl.num_programs(0)
    return whole + (_index_in(whole) < count).to(gl.int32)


@gluon.jit
def _locate(lap: gl.tensor, work: _Work, shape: _Shape) -> gl.tuple:
    """A tile's head, first query and number of blocks. It has a block even if it sees no key."""
    HEIGHT: gl.constexpr = shape.groups * ROWS
    index, tiles = _index_in(lap), gl.cdiv(work.queries, HEIGHT)
    first_head, place = index // (work.band * tiles) * work.band, index % (work.band * tiles)
    band = gl.minimum(work.band, work.all_heads - first_head)
    first, blocks = (tiles - 1 - place // band) * HEIGHT, work.blocks
    if len(work.diagonal):
        blocks = gl.minimum(blocks, gl.maximum(first + HEIGHT - 1 + work.diagonal[0], 0) // _KEY_BLOCK + 1)
    return first_head + place % band, first, blocks


@gluon.jit
def _load(
    query: tma.tensor_descriptor,
    key: tma.tensor_descriptor,
    value: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    block_scales: gl.tensor,
    rings: _Rings,
    work: _Work,
    shape: _Shape,
) -> None:
    await_previous_kernel()
    turn = 0
    for lap in range(_laps(work, shape)):
        head, first, blocks = _locate(lap, work, shape)
        arrived = rings.query_arrived.index(lap % 2)
        mbarrier.wait(rings.query_freed.index(lap % 2), (lap // 2 & 1) ^ 1)
        mbarrier.expect(arrived, shape.groups * query.block_type.nbytes)
        for group in gl.static_range(shape.groups):
            corner = [head * work.queries + first + group * ROWS, 0]
            tma_load(query, corner, arrived, rings.query.index(lap % 2 * shape.groups + group))
        first_block, first_bias = head // work.heads.group * work.blocks, head * work.blocks
        for block in range(blocks):
            stage, phase = place_in_ring(turn, shape.stages)
            arrived = rings.arrived.index(stage)
            scales = block_scales + 2 * (first_block + block) + gl.arange(0, 1, one_each(1))
            key_scale, value_scale = gl.load(scales), gl.load(scales + 1)
            mbarrier.wait(rings.freed.index(stage), phase ^ 1)
            tma_load(key, [(first_block + block) * _KEY_BLOCK, 0], arrived, rings.key.index(stage))
            tma_load(bias, [(first_bias + block) * _KEY_BLOCK], arrived, rings.bias.index(stage))
            for piece in gl.static_range(shape.pieces):
                corner = [((first_block + block) * shape.pieces + piece) * shape.piece, 0]
                tma_load(value, corner, arrived, rings.value.index(stage * shape.pieces + piece))
            rings.scales.index(2 * stage).store(key_scale)
            rings.scales.index(2 * stage + 1).store(value_scale)
            # This comes last, since it is also the arrival that publishes those stores.
            mbarrier.expect(arrived, 2 * key.block_type.nbytes + bias.block_type.nbytes)
            turn += 1


@gluon.jit
def _await_stage(rings: _Rings, turn: gl.tensor, shape: _Shape) -> gl.tensor:
    stage, phase = place_in_ring(turn, shape.stages)
    mbarrier.wait(rings.arrived.index(stage), phase)
    return stage


@gluon.jit
def _start_product(left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    """left · rightᵀ, onto nothing."""
    WIDTH: gl.constexpr = right.shape[0]
    unused = gl.zeros((ROWS, WIDTH), gl.float32, mma_layout(WIDTH, gl.float8e4nv))
    return warpgroup_mma(left, right.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _either(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    return first


@gluon.jit
def _attend(
    q: gl.shared_memory_descriptor,
    q_scale: gl.tensor,
    reach: gl.tuple,
    blocks: gl.tensor,
    turn: gl.tensor,
    rings: _Rings,
    shape: _Shape,
) -> gl.tuple:
    """A group's softmax and weighted values. `reach` is empty, or the last key that its first query sees."""
    OUT: gl.constexpr = mma_layout(shape.piece, gl.float8e4nv)
    P: gl.constexpr = gl.DotOperandLayout(0, OUT, 4)
    TO_SUM: gl.constexpr = gl.DotOperandLayout(0, mma_layout(8, gl.float8e4nv), 4)
    OVERLAPS: gl.constexpr = shape.pieces == 1  # Wider sums leave no registers for the next scores.
    rows, sums = softmax.no_keys(gl.zeros((ROWS,), gl.float32, ONE_ROW_EACH)), ()
    for _ in gl.static_range(shape.pieces):
        sums += (gl.zeros((ROWS, shape.piece), gl.float32, OUT),)
    stage = _await_stage(rings, turn, shape)
    products = warpgroup_mma_wait(0, (_start_product(q, rings.key.index(stage)),))
    for block in range(blocks):
        scale = q_scale * rings.scales.index(2 * stage).load(q_scale.type.layout)
        bias = rings.bias.index(stage).load(gl.SliceLayout(0, P))
        scores = in_thread_order(products, P, 4) * scale[:, None] + bias[None, :]
        if len(reach):
            scores = causally_masked(scores, reach[0] - block * _KEY_BLOCK)
        peak = softmax.peak_of(scores)
        p, peak = probabilities(scores, peak), gl.convert_layout(peak, ONE_ROW_EACH)
        rows, factor = softmax.with_unit(rows, peak, rings.scales.index(2 * stage + 1).load(ONE_ROW_EACH))
        factor = gl.convert_layout(factor, gl.SliceLayout(1, OUT))[:, None]

        # After the last block come its own scores again, which nothing reads.
        next_stage, new_sums = _await_stage(rings, turn + gl.minimum(block + 1, blocks - 1), shape), ()
        for piece in gl.static_range(shape.pieces):
            part = _start_product(p, rings.value.index(stage * shape.pieces + piece))
            if piece == 0:  # The tensor core also sums each row, which saves an addition for each score.
                totals = _start_product(gl.convert_layout(p, TO_SUM, assert_trivial=True), rings.ones)
                if OVERLAPS:
                    pending = _start_product(q, rings.key.index(next_stage))
                part, totals = warpgroup_mma_wait(1 if OVERLAPS else 0, (part, totals))
                total = gl.convert_layout(gl.reduce(totals, 1, _either), ONE_ROW_EACH)
            else:
                part = warpgroup_mma_wait(0, (part,))
            if piece == shape.pieces - 1:
                mbarrier.arrive(rings.freed.index(stage))
                rows = softmax.with_total(rows, peak, total)
            new_sums += (multiply_add_now(sums[piece], factor, part),)
            end_basic_block(block)
        if not OVERLAPS:
            pending = _start_product(q, rings.key.index(next_stage))
        products, stage, sums = warpgroup_mma_wait(0, (pending,)), next_stage, new_sums
    return rows, sums


@gluon.jit
def _store(
    sums: gl.tensor,
    rows: softmax.Rows,
    head: gl.tensor,
    first: gl.tensor,
    factors: Factors,
    out: gl.tensor,
    out_strides: Strides,
    work: _Work,
    shape: _Shape,
    PIECE: gl.constexpr,
) -> None:
    sums, heads = in_thread_order(sums, eight_channels_each(shape.piece), 8), work.heads
    BY_ROW: gl.constexpr = gl.SliceLayout(1, sums.type.layout)
    token = first + gl.arange(0, ROWS, BY_ROW)
    channel = PIECE * shape.piece + gl.arange(0, shape.piece, gl.SliceLayout(0, sums.type.layout))
    sink_score = gl.load(factors.rows + 2 * (head * work.queries + gl.minimum(token, work.queries - 1)) + 1)
    sink_value = gl.load(factors.sink_value + head.to(gl.int64) * heads.width + channel)
    sees = token >= gl.load(factors.first_seeing + head // heads.group)
    rows = softmax.Rows(*[gl.convert_layout(part, BY_ROW) for part in rows])
    result = softmax.finished(sums, rows, sink_score, sink_value, sees, shape.largest)
    start = head_start(out, out_strides, head, heads.per_sequence * heads.group)
    is_inside = (token < work.queries)[:, None] & (channel < heads.size)[None, :]
    gl.store(start + token.to(gl.int64)[:, None] * out_strides.token + channel[None, :], result, is_inside)


@gluon.jit
def _compute(
    factors: Factors,
    out: gl.tensor,
    out_strides: Strides,
    rings: _Rings,
    work: _Work,
    shape: _Shape,
    GROUP: gl.constexpr,
) -> None:
    BY_ROW: gl.constexpr = gl.SliceLayout(1, gl.DotOperandLayout(0, mma_layout(shape.piece, gl.float8e4nv), 4))
    await_previous_kernel()
    turn = 0
    for lap in range(_laps(work, shape)):
        head, first, blocks = _locate(lap, work, shape)
        first += GROUP * ROWS
        token = gl.minimum(first + gl.arange(0, ROWS, BY_ROW), work.queries - 1)
        q_scale = gl.load(factors.rows + 2 * (head * work.queries + token))
        mbarrier.wait(rings.query_arrived.index(lap % 2), lap // 2 & 1)
        q, reach = rings.query.index(lap % 2 * shape.groups + GROUP), [first + diagonal for diagonal in work.diagonal]
        rows, sums = _attend(q, q_scale, reach, blocks, turn, rings, shape)
        mbarrier.arrive(rings.query_freed.index(lap % 2))
        for piece in gl.static_range(shape.pieces):
            _store(sums[piece], rows, head, first, factors, out, out_strides, work, shape, piece)
        turn += blocks


@gluon.jit(do_not_specialize=["all_heads", "band", "queries", "blocks", "diagonal"])
def hopper_attention(
    query: tma.tensor_descriptor,
    key: tma.tensor_descriptor,
    value: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    factors: Factors,
    out: gl.tensor,
    out_strides: Strides,
    heads: Heads,
    all_heads: gl.tensor,
    band: gl.tensor,
    queries: gl.tensor,
    blocks: gl.tensor,
    diagonal: gl.tensor | None,
    shape: _Shape,
) -> None:
    # These are bytes, since ptxas drops half of the conversions of a constant.
    ones = gl.full((8, _KEY_BLOCK), _CODE_OF_ONE, gl.uint8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    rings = _Rings(
        gl.allocate_shared_memory(query.dtype, [2 * shape.groups, ROWS, heads.width], query.layout),
        allocate_barriers(2, 1),
        allocate_barriers(2, shape.groups),
        gl.allocate_shared_memory(key.dtype, [shape.stages, _KEY_BLOCK, heads.width], key.layout),
        gl.allocate_shared_memory(value.dtype, [shape.stages * shape.pieces, shape.piece, _KEY_BLOCK], value.layout),
        gl.allocate_shared_memory(gl.float32, [shape.stages, _KEY_BLOCK], bias.layout),
        gl.allocate_shared_memory(gl.float32, [shape.stages * 2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        allocate_barriers(shape.stages, 1),
        allocate_barriers(shape.stages, shape.groups),
        gl.allocate_shared_memory(value.dtype, [8, _KEY_BLOCK], value.layout, ones.to(value.dtype, bitcast=True)),
    )
    fence_async_shared()
    work = _Work(heads, all_heads, band, queries, blocks, () if diagonal is None else (diagonal,))
    if shape.groups == 2:
        gl.warp_specialize(
            [
                (_compute, (factors, out, out_strides, rings, work, shape, 0)),
                (_compute, (factors, out, out_strides, rings, work, shape, 1)),
                (_load, (query, key, value, bias, factors.blocks, rings, work, shape)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (factors, out, out_strides, rings, work, shape, 0)),
                (_compute, (factors, out, out_strides, rings, work, shape, 1)),
                (_compute, (factors, out, out_strides, rings, work, shape, 2)),
                (_load, (query, key, value, bias, factors.blocks, rings, work, shape)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


def plan_attention(problem: Problem, out: torch.Tensor, gpu: Gpu) -> tuple[str, Launch]:
    """A launch that takes the four codes, the factors, and an output like `out`."""
    width, heads, blocks = problem.width, problem.batch * problem.heads, problem.blocks
    all_blocks, piece = heads // problem.group * blocks, min(width, 128)
    groups, stages = _GROUPS_AND_STAGES[width]
    launch = Launch(
        hopper_attention,
        min(gpu.processors, heads * -(-problem.queries // (groups * ROWS.value))),
        gpu,
        warps=4,
        registers=168 if groups == 2 else 128,
        views={
            "query": TmaView(CODES, [heads * problem.queries, width], [width, 1], [ROWS.value, width]),
            "key": TmaView(CODES, [all_blocks * KEY_BLOCK, width], [width, 1], [KEY_BLOCK, width]),
            "value": TmaView(CODES, [all_blocks * width, KEY_BLOCK], [KEY_BLOCK, 1], [piece, KEY_BLOCK]),
            "bias": TmaView(torch.float32, [heads * blocks * KEY_BLOCK], [1], [KEY_BLOCK]),
        },
        out_strides=Strides(*out.stride()),
        heads=heads_of(problem),
        all_heads=heads,
        band=min(heads, max(1, _CACHED_BYTES // (2 * blocks * KEY_BLOCK * width)) * problem.group),
        queries=problem.queries,
        blocks=blocks,
        diagonal=problem.diagonal,
        shape=_Shape(*map(gl.constexpr, (groups, stages, piece, width // piece, torch.finfo(out.dtype).max))),
    )
    return f"warp-specialized attention, {groups * ROWS.value} queries a tile, float8 tensor cores", launch
