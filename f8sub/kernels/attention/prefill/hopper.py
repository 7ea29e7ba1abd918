"""Float8 attention on Hopper: persistent programs, with one warp that loads and a few warp groups that compute.

A *tile* is 64 queries of one head for each warp group. All groups read the same blocks of keys and values from a ring.
A group does one thing at a time: scores, their codes, the product with the values, and its addition in float32. The
groups take turns at the tensor core, which so has work while the others make their codes.

The casts order the rows of k and v so that no score and no output has to leave its thread.
"""

from typing import NamedTuple

import torch

from ....core.hardware import Gpu
from ...gemm.hopper.common import allocate_barriers, await_previous_kernel, mma_layout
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
from . import operands, softmax
from .operands import CODES, KEY_BLOCK, Factors, Problem
from .sample import HIDDEN, Heads, Strides, head_start

_ROWS = gl.constexpr(64)
_KEY_BLOCK = gl.constexpr(KEY_BLOCK)
_PEAK_CODE = gl.constexpr(operands.PEAK_CODE)
_CACHED_BYTES = 16 << 20  # Of keys and values that the running tiles may read, so that L2 keeps them.
# Four threads share two rows of an accumulator. Each keeps the running softmax of only one, which saves registers.
_ONE_ROW_EACH = gl.constexpr(gl.DistributedLinearLayout([], [[8], [0], [1], [2], [4]], [[16], [32]], [], [64]))
VARIANT = {"groups": 3, "turns": False, "pack": 0, "stages": 4, "mode": 3}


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
    turns: gl.constexpr
    pack: gl.constexpr
    mode: gl.constexpr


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
    count = work.all_heads * gl.cdiv(work.queries, shape.groups * _ROWS)
    whole = count // gl.num_programs(0)
    return whole + (_index_in(whole) < count).to(gl.int32)


@gluon.jit
def _locate(lap: gl.tensor, work: _Work, shape: _Shape) -> gl.tuple:
    """A tile's head and first query."""
    index, tiles = _index_in(lap), gl.cdiv(work.queries, shape.groups * _ROWS)
    first_head, place = index // (work.band * tiles) * work.band, index % (work.band * tiles)
    band = gl.minimum(work.band, work.all_heads - first_head)
    return first_head + place % band, (tiles - 1 - place // band) * (shape.groups * _ROWS)


@gluon.jit
def _blocks_of(tile: gl.tensor, work: _Work, shape: _Shape) -> gl.tensor:
    """At least one, also for a tile that sees no key."""
    if len(work.diagonal):
        last_seen = gl.maximum(tile + shape.groups * _ROWS - 1 + work.diagonal[0], 0)
        return gl.minimum(work.blocks, (last_seen // _KEY_BLOCK | (1 if shape.mode >= 4 else 0)) + 1)
    else:
        return work.blocks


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
    turn = gl.to_tensor(0).to(gl.uint32)
    for lap in range(_laps(work, shape)):
        head, first = _locate(lap, work, shape)
        arrived = rings.query_arrived.index(lap % 2)
        mbarrier.wait(rings.query_freed.index(lap % 2), (lap // 2 & 1) ^ 1)
        mbarrier.expect(arrived, shape.groups * query.block_type.nbytes)
        for group in gl.static_range(shape.groups):
            corner = [head * work.queries + first + group * _ROWS, 0]
            tma_load(query, corner, arrived, rings.query.index(lap % 2 * shape.groups + group))
        first_block, first_bias = head // work.heads.group * work.blocks, head * work.blocks
        for block in range(_blocks_of(first, work, shape)):
            stage = (turn % shape.stages).to(gl.int32)
            arrived = rings.arrived.index(stage)
            scales = block_scales + 2 * (first_block + block) + gl.arange(0, 1, gl.BlockedLayout([1], [32], [1], [0]))
            key_scale, value_scale = gl.load(scales), gl.load(scales + 1)
            mbarrier.wait(rings.freed.index(stage), ((turn // shape.stages & 1).to(gl.int32)) ^ 1)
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
def _named_barrier(INSTRUCTION: gl.constexpr, GROUP: gl.constexpr) -> None:
    number = gl.to_tensor(8 + GROUP)
    gl.inline_asm_elementwise(INSTRUCTION, "=r,n", [number], gl.int32, is_pure=False, pack=1)


@gluon.jit
def take_turn(shape: _Shape, GROUP: gl.constexpr) -> None:
    if shape.turns:
        _named_barrier("bar.sync $1, 256; // $0", GROUP)


@gluon.jit
def pass_turn(shape: _Shape, GROUP: gl.constexpr) -> None:
    if shape.turns:
        _named_barrier("bar.arrive $1, 256; // $0", (GROUP + 1) % shape.groups)


@gluon.jit
def _in_thread_order(result: gl.tensor, LAYOUT: gl.constexpr, RUN: gl.constexpr) -> gl.tensor:
    """Undo the casts' order of rows, by renaming registers."""
    WIDTH: gl.constexpr = result.shape[1]
    result = result.reshape(_ROWS, WIDTH // (4 * RUN), RUN // 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(_ROWS, WIDTH)
    return gl.convert_layout(result, LAYOUT, assert_trivial=True)


@gluon.constexpr_function
def _eight_channels_each(width: int) -> gl.DistributedLinearLayout:
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], *([0, far] for far in (32, 64) if far < width)]
    return gl.DistributedLinearLayout(registers, [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def _probabilities(scores: gl.tensor, peak: gl.tensor, PACKING: gl.constexpr) -> gl.tensor:
    """Times float32's least number, a value rounds to an integer in its own bits. Packing those clamps them at zero."""
    TO_BITS: gl.constexpr = "fma.rn.f32 $0, $1, 0f00000001, $2;"
    PACK: gl.constexpr = (
        "{ .reg .b32 high; cvt.pack.sat.u8.s32.b32 high, $7, $6, 0; cvt.pack.sat.u8.s32.b32 $0, $5, $4, high; }"
    )
    offset = gl.inline_asm_elementwise(
        "mul.rn.f32 $0, $1, 0f00000001;", "=f,f", [_PEAK_CODE - peak], gl.float32, is_pure=True, pack=1
    )
    if PACKING:
        OTHER: gl.constexpr = """{ .reg .b32 a, b, c, d; fma.rn.sat.f32 a, $4, 0f00000001, $8; fma.rn.sat.f32 b, $5, 0f00000001, $9;
        fma.rn.sat.f32 c, $6, 0f00000001, $10; fma.rn.sat.f32 d, $7, 0f00000001, $11;
        fma.rn.f32 a, b, 0f43800000, a; fma.rn.f32 c, d, 0f43800000, c; prmt.b32 $0, a, c, 0x5410; }"""
        return gl.inline_asm_elementwise(OTHER, "=r,=r,=r,=r,f,f,f,f,f,f,f,f", [scores, offset[:, None]], gl.int32, is_pure=True, pack=4)
    steps = gl.inline_asm_elementwise(TO_BITS, "=f,f,f", [scores, offset[:, None]], gl.float32, is_pure=True, pack=1)
    bits = steps.to(gl.int32, bitcast=True)
    return gl.inline_asm_elementwise(PACK, "=r,=r,=r,=r,r,r,r,r", [bits], gl.int32, is_pure=True, pack=4)


@gluon.jit
def _as_codes(words: gl.tensor, ASM: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(ASM, "=r,r,r,r,r", [words], gl.float8e4nv, is_pure=False, pack=4)


@gluon.jit
def _add_now(sums: gl.tensor, factor: gl.tensor, part: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [sums, factor, part], gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def _end_basic_block(never_negative: gl.tensor) -> None:
    LOOP: gl.constexpr = "{ .reg .pred p; setp.lt.s32 p, $1, 0; again: @p nanosleep.u32 0; @p bra.uni again; } // $0"
    gl.inline_asm_elementwise(LOOP, "=r,r", [never_negative], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _await_stage(rings: _Rings, turn: gl.tensor, shape: _Shape) -> gl.tensor:
    stage = (turn % shape.stages).to(gl.int32)
    mbarrier.wait(rings.arrived.index(stage), (turn // shape.stages & 1).to(gl.int32))
    return stage


@gluon.jit
def _ask_for_scores(q: gl.shared_memory_descriptor, rings: _Rings, stage: gl.tensor) -> gl.tensor:
    unused = gl.zeros((_ROWS, _KEY_BLOCK), gl.float32, mma_layout(_KEY_BLOCK, gl.float8e4nv))
    return warpgroup_mma(q, rings.key.index(stage).permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _scores(
    products: gl.tensor, q_scale: gl.tensor, reach: gl.tuple, block: gl.tensor, rings: _Rings, stage: gl.tensor, shape: _Shape
) -> gl.tuple:
    """A block's probabilities and their peak. `reach` is empty, or the last key that the group's first query sees."""
    P: gl.constexpr = gl.DotOperandLayout(0, mma_layout(shape.piece, gl.float8e4nv), 4)
    scale = q_scale * rings.scales.index(2 * stage).load(q_scale.type.layout)
    bias = rings.bias.index(stage).load(gl.SliceLayout(0, P))
    scores = _in_thread_order(products, P, 4) * scale[:, None] + bias[None, :]
    if len(reach):  # noqa: SIM102
        if reach[0] < (block + 1) * _KEY_BLOCK - 1:
            last_seen = reach[0] - block * _KEY_BLOCK + gl.arange(0, _ROWS, gl.SliceLayout(1, P))
            key = gl.arange(0, _KEY_BLOCK, gl.SliceLayout(0, P))[None, :]
            # Only two bits of a key depend on the thread. Apart from them, each comparison is with a constant.
            scores = gl.where(key & ~12 <= last_seen[:, None] - (key & 12), scores, HIDDEN)
    return scores


@gluon.jit
def _softmax(products, q_scale, reach, block, rings, stage, shape):
    scores = _scores(products, q_scale, reach, block, rings, stage, shape)
    peak = softmax.peak_of(scores)
    return _probabilities(scores, peak, shape.pack), gl.convert_layout(peak, _ONE_ROW_EACH)


@gluon.jit
def _ask_for_values(p: gl.tensor, rings: _Rings, stage: gl.tensor, shape: _Shape, PIECE: gl.constexpr) -> gl.tensor:
    values = rings.value.index(stage * shape.pieces + PIECE).permute((1, 0))
    unused = gl.zeros((_ROWS, shape.piece), gl.float32, mma_layout(shape.piece, gl.float8e4nv))
    return warpgroup_mma(p, values, unused, use_acc=False, is_async=True)


@gluon.jit
def _ask_for_total(p: gl.tensor, rings: _Rings) -> gl.tensor:
    """The tensor core sums each row, which saves an addition for each score."""
    TOTAL: gl.constexpr = mma_layout(8, gl.float8e4nv)
    p = gl.convert_layout(p, gl.DotOperandLayout(0, TOTAL, 4), assert_trivial=True)
    unused = gl.zeros((_ROWS, 8), gl.float32, TOTAL)
    return warpgroup_mma(p, rings.ones.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _with_unit(rows: softmax.Rows, peak: gl.tensor, rings: _Rings, stage: gl.tensor, shape: _Shape) -> gl.tuple:
    rows, factor = softmax.with_unit(rows, peak, rings.scales.index(2 * stage + 1).load(_ONE_ROW_EACH))
    return rows, gl.convert_layout(factor, gl.SliceLayout(1, mma_layout(shape.piece, gl.float8e4nv)))[:, None]


@gluon.jit
def _with_total(rows: softmax.Rows, peak: gl.tensor, totals: gl.tensor) -> softmax.Rows:
    return softmax.with_total(rows, peak, gl.convert_layout(gl.reduce(totals, 1, _first), _ONE_ROW_EACH))


@gluon.jit
def _attend(
    rows: softmax.Rows,
    sums: gl.tuple,
    q: gl.shared_memory_descriptor,
    q_scale: gl.tensor,
    reach: gl.tuple,
    blocks: gl.tensor,
    turn: gl.tensor,
    rings: _Rings,
    shape: _Shape,
    GROUP: gl.constexpr,
) -> gl.tuple:
    if shape.mode == 0 or shape.mode == 3:
        for block in range(blocks):
            stage = _await_stage(rings, turn + block, shape)
            if shape.mode == 0:
                take_turn(shape, GROUP)
            products = _ask_for_scores(q, rings, stage)
            if shape.mode == 0:
                pass_turn(shape, GROUP)
            p, peak = _softmax(warpgroup_mma_wait(0, (products,)), q_scale, reach, block, rings, stage, shape)
            new_sums, p = (), _as_codes(p, "mov.b32 $0, $1;")
            for piece in gl.static_range(shape.pieces):
                part = _ask_for_values(p, rings, stage, shape, piece)
                if piece == 0:
                    totals = _ask_for_total(p, rings)
                    rows, factor = _with_unit(rows, peak, rings, stage, shape)
                    if shape.mode == 3:
                        _end_basic_block(block)
                    part, totals = warpgroup_mma_wait(0, (part, totals))
                    rows = _with_total(rows, peak, totals)
                else:
                    part = warpgroup_mma_wait(0, (part,))
                if piece == shape.pieces - 1:
                    mbarrier.arrive(rings.freed.index(stage))
                new_sums += (_add_now(sums[piece], factor, part),)
                if piece < shape.pieces - 1:
                    _end_basic_block(block)
            sums = new_sums
    elif shape.mode >= 4:
        TOTAL: gl.constexpr = mma_layout(8, gl.float8e4nv)
        for block in range(0, blocks, 2):
            stage, other = _await_stage(rings, turn + block, shape), _await_stage(rings, turn + block + 1, shape)
            take_turn(shape, GROUP)
            first, second = _ask_for_scores(q, rings, stage), _ask_for_scores(q, rings, other)
            pass_turn(shape, GROUP)
            first = _scores(warpgroup_mma_wait(1, (first,)), q_scale, reach, block, rings, stage, shape)
            peak = gl.max(first, 1) if shape.mode % 2 == 1 else 0
            if shape.mode % 2 == 1:
                _end_basic_block(block)
            second = _scores(warpgroup_mma_wait(0, (second,)), q_scale, reach, block + 1, rings, other, shape)
            peak = softmax.peak_of(gl.maximum(peak[:, None], gl.max(second, 1)[:, None]) if shape.mode % 2 == 1 else gl.maximum(first, second))
            p = _as_codes(_probabilities(first, peak, shape.pack), "mov.b32 $0, $1;")
            more = _as_codes(_probabilities(second, peak, shape.pack), "mov.b32 $0, $1;")
            peak = gl.convert_layout(peak, _ONE_ROW_EACH)
            if shape.mode >= 6:
                _end_basic_block(block)
            take_turn(shape, GROUP)
            part = warpgroup_mma(more, rings.value.index(other).permute((1, 0)), _ask_for_values(p, rings, stage, shape, 0), is_async=True)
            totals = warpgroup_mma(gl.convert_layout(more, gl.DotOperandLayout(0, TOTAL, 4)), rings.ones.permute((1, 0)), _ask_for_total(p, rings), is_async=True)
            pass_turn(shape, GROUP)
            rows, factor = _with_unit(rows, peak, rings, stage, shape)
            _end_basic_block(block)
            part, totals = warpgroup_mma_wait(0, (part, totals))
            mbarrier.arrive(rings.freed.index(stage))
            mbarrier.arrive(rings.freed.index(other))
            rows, sums = _with_total(rows, peak, totals), (_add_now(sums[0], factor, part),)
    elif shape.mode == 1:
        stage = _await_stage(rings, turn, shape)
        products = warpgroup_mma_wait(0, (_ask_for_scores(q, rings, stage),))
        for block in range(blocks):
            p, peak = _softmax(products, q_scale, reach, block, rings, stage, shape)
            p = _as_codes(p, "mov.b32 $0, $1;")
            rows, factor = _with_unit(rows, peak, rings, stage, shape)
            next_stage = _await_stage(rings, turn + gl.minimum(block + 1, blocks - 1), shape)
            take_turn(shape, GROUP)
            part, totals = _ask_for_values(p, rings, stage, shape, 0), _ask_for_total(p, rings)
            pending = _ask_for_scores(q, rings, next_stage)
            pass_turn(shape, GROUP)
            part, totals = warpgroup_mma_wait(1, (part, totals))
            mbarrier.arrive(rings.freed.index(stage))
            rows, sums = _with_total(rows, peak, totals), (_add_now(sums[0], factor, part),)
            _end_basic_block(block)
            products, stage = warpgroup_mma_wait(0, (pending,)), next_stage
    else:
        stage = _await_stage(rings, turn, shape)
        p, peak = _softmax(warpgroup_mma_wait(0, (_ask_for_scores(q, rings, stage),)), q_scale, reach, 0, rings, stage, shape)
        for block in range(1, blocks):
            codes = _as_codes(p, "and.b32 $0, $1, 0x7f7f7f7f;")
            next_stage = _await_stage(rings, turn + block, shape)
            take_turn(shape, GROUP)
            products = _ask_for_scores(q, rings, next_stage)
            part, totals = _ask_for_values(codes, rings, stage, shape, 0), _ask_for_total(codes, rings)
            pass_turn(shape, GROUP)
            rows, factor = _with_unit(rows, peak, rings, stage, shape)
            p, next_peak = _softmax(warpgroup_mma_wait(2, (products,)), q_scale, reach, block, rings, next_stage, shape)
            _end_basic_block(block)
            part, totals = warpgroup_mma_wait(0, (part, totals))
            mbarrier.arrive(rings.freed.index(stage))
            rows, sums = _with_total(rows, peak, totals), (_add_now(sums[0], factor, part),)
            stage, peak = next_stage, next_peak
        codes = _as_codes(p, "mov.b32 $0, $1;")
        part, totals = _ask_for_values(codes, rings, stage, shape, 0), _ask_for_total(codes, rings)
        rows, factor = _with_unit(rows, peak, rings, stage, shape)
        part, totals = warpgroup_mma_wait(0, (part, totals))
        mbarrier.arrive(rings.freed.index(stage))
        rows, sums = _with_total(rows, peak, totals), (_add_now(sums[0], factor, part),)
    return rows, sums


@gluon.jit
def _first(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a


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
    sums, heads = _in_thread_order(sums, _eight_channels_each(shape.piece), 8), work.heads
    BY_ROW: gl.constexpr = gl.SliceLayout(1, sums.type.layout)
    token = first + gl.arange(0, _ROWS, BY_ROW)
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
    OUT: gl.constexpr = mma_layout(shape.piece, gl.float8e4nv)
    await_previous_kernel()
    if GROUP == shape.groups - 1:
        pass_turn(shape, GROUP)
    turn = gl.to_tensor(0).to(gl.uint32)
    for lap in range(_laps(work, shape)):
        head, tile = _locate(lap, work, shape)
        first = tile + GROUP * _ROWS
        token = first + gl.arange(0, _ROWS, gl.SliceLayout(1, gl.DotOperandLayout(0, OUT, 4)))
        q_scale = gl.load(factors.rows + 2 * (head * work.queries + gl.minimum(token, work.queries - 1)))
        sums = ()
        for _ in gl.static_range(shape.pieces):
            sums += (gl.zeros((_ROWS, shape.piece), gl.float32, OUT),)
        rows = softmax.no_keys(gl.zeros((_ROWS,), gl.float32, _ONE_ROW_EACH))
        mbarrier.wait(rings.query_arrived.index(lap % 2), lap // 2 & 1)
        q, blocks = rings.query.index(lap % 2 * shape.groups + GROUP), _blocks_of(tile, work, shape)
        reach = [first + diagonal for diagonal in work.diagonal]
        rows, sums = _attend(rows, sums, q, q_scale, reach, blocks, turn, rings, shape, GROUP)
        turn += blocks
        mbarrier.arrive(rings.query_freed.index(lap % 2))
        for piece in gl.static_range(shape.pieces):
            _store(sums[piece], rows, head, first, factors, out, out_strides, work, shape, piece)
    if GROUP == 0:
        take_turn(shape, GROUP)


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
    ones = gl.full((8, _KEY_BLOCK), 0x38, gl.uint8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    rings = _Rings(
        gl.allocate_shared_memory(query.dtype, [2 * shape.groups, _ROWS, heads.width], query.layout),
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
    groups, stages = (2, 2) if width > 128 else (VARIANT["groups"], VARIANT["stages"])
    constants = groups, stages, piece, width // piece, torch.finfo(out.dtype).max, VARIANT["turns"], VARIANT["pack"], VARIANT["mode"] if piece == width else 0
    launch = Launch(
        hopper_attention,
        min(gpu.processors, heads * -(-problem.queries // (groups * _ROWS.value))),
        gpu,
        warps=4,
        registers=168 if groups == 2 else 128,
        views={
            "query": TmaView(CODES, [heads * problem.queries, width], [width, 1], [_ROWS.value, width]),
            "key": TmaView(CODES, [all_blocks * KEY_BLOCK, width], [width, 1], [KEY_BLOCK, width]),
            "value": TmaView(CODES, [all_blocks * width, KEY_BLOCK], [KEY_BLOCK, 1], [piece, KEY_BLOCK]),
            "bias": TmaView(torch.float32, [heads * blocks * KEY_BLOCK], [1], [KEY_BLOCK]),
        },
        out_strides=Strides(*out.stride()),
        heads=Heads(problem.key_heads, problem.group, gl.constexpr(problem.head_size), gl.constexpr(width)),
        all_heads=heads,
        band=min(heads, max(1, _CACHED_BYTES // (2 * blocks * KEY_BLOCK * width)) * problem.group),
        queries=problem.queries,
        blocks=blocks,
        diagonal=problem.diagonal,
        shape=_Shape(*map(gl.constexpr, constants)),
    )
    return f"warp-specialized attention, {groups * _ROWS.value} queries a tile, float8 tensor cores", launch
