"""The product for few tokens, which takes as long as reading the weight does.

A program is one or two warp groups. Its tile has the weight on the tensor core's tall side, 64 rows a group, and the
tokens on the side that may be narrow. It keeps a ring of TMA loads in flight, and starts those of the weight while the
cast that precedes it is still running.

A weight with few rows would leave most SMs idle. So both operands are *folded*: [rows, K] is read as
[rows × FOLD, K / FOLD], which is the same memory. A tile then covers only 64 / FOLD features, and an output is the
sum of the FOLD accumulator entries in which the two operands' parts of K match. The other entries are wasted, on
tensor cores that have nothing else to do. Unlike split-K, this needs no workspace and no atomics.
"""

from typing import NamedTuple

import triton

from ....core.hardware import Gpu
from ...launch import Launch
from ...operands import Epilogue, GemmDesc, Kernel, Matrix, ScaleRows
from ...tiles import STEP, SmallMTile
from ..epilogue import Encoding, encoding_of, finished, load_residual
from .common import (
    MxRows,
    allocate_barriers,
    as_dtype,
    await_previous_kernel,
    decoded_codes,
    first_scales,
    load_mx_word,
    mma_layout,
    mx_rows,
    scaled_by_mx,
)
from .gluon_api import TmaView, barrier, gl, gluon, mbarrier, rows_of, tma, tma_load, warpgroup_mma, warpgroup_mma_wait

_STEP = gl.constexpr(STEP)


class _Shape(NamedTuple):
    steps: int  # Along the folded K.
    height: gl.constexpr  # Features in a tile, times `fold`.
    columns: gl.constexpr  # Tokens in a tile, times `fold`.
    fold: gl.constexpr
    unroll: gl.constexpr  # Steps in a stage of the ring.
    stages: gl.constexpr
    scale_steps: gl.constexpr  # With block scales, `steps` rounded up to a power of two; else 0.


@gluon.jit
def _fetch(
    source: tma.tensor_descriptor, ring: gl.tensor, row: gl.tensor, turn: gl.tensor, arrived: gl.tensor, shape: _Shape
) -> None:
    """Start loading one operand's share of a stage."""
    stage = turn % shape.stages
    for substep in gl.static_range(shape.unroll):
        corner = [row, (turn * shape.unroll + substep) * _STEP]
        tma_load(source, corner, arrived.index(stage), ring.index(stage * shape.unroll + substep))


class _Warming(NamedTuple):
    """The bytes of each folded row that the first `programs` bring into L2 while they wait."""

    programs: int
    row_stride: int
    start: int
    half_length: int


@gluon.jit
def _warm_cache(weight: gl.tensor, first_row: gl.tensor, rows: gl.tensor, warming: _Warming, shape: _Shape) -> None:
    """Unlike a load, this needs no room in the ring, and is safe while the weight may still be written."""
    if gl.program_id(0) < warming.programs:
        half = gl.arange(0, 2 * shape.height, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))  # One a thread.
        row = gl.minimum(first_row + half // 2, rows - 1).to(gl.int64)
        start = weight + row * warming.row_stride + warming.start + half % 2 * warming.half_length
        arguments = [start, gl.full_like(half, warming.half_length)]
        gl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2; // $0", "=r,l,r", arguments, gl.int32, is_pure=False, pack=1
        )


@gluon.jit
def _table_places(shape: _Shape) -> gl.tuple:
    """For each [step, column] of the table of block scales: the token within the tile, and the block along K."""
    ACROSS: gl.constexpr = min(shape.columns, 32)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [32 // ACROSS, ACROSS], [gl.num_warps(), 1], [1, 0])
    step = gl.arange(0, shape.scale_steps, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, shape.columns, gl.SliceLayout(0, LAYOUT))[None, :]
    return column // shape.fold, column % shape.fold * shape.steps + gl.minimum(step, shape.steps - 1)


@gluon.jit
def _mx_words(rows: gl.tensor, turn: gl.tensor, mx: MxRows, shape: _Shape) -> gl.tuple:
    """Requested a turn ahead. That hides L2's latency but not DRAM's, so L2 is told of the bytes to come."""
    ahead = rows + gl.minimum(turn * shape.unroll * mx.per_step + 64, mx.last_block)
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [ahead], gl.int32, is_pure=False, pack=1)
    words = ()
    for substep in gl.static_range(shape.unroll):
        words += (load_mx_word(rows, turn * shape.unroll + substep, mx),)
    return words


@gluon.jit
def _unfolded(total: gl.tensor, FOLD: gl.constexpr) -> gl.tensor:
    if FOLD > 1:
        row = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))[:, None]
        column = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))[None, :]
        matching = gl.where(row % FOLD == column % FOLD, total, 0.0)
        total = matching.reshape(total.shape[0] // FOLD, FOLD, total.shape[1] // FOLD, FOLD).sum(3).sum(1)
    return total


@gluon.jit(do_not_specialize=["tokens"])
def small_m_gemm(
    x: tma.tensor_descriptor,
    x_scales: gl.tensor | None,
    weight: tma.tensor_descriptor,
    weight_scales: gl.tensor,
    out: gl.tensor,
    no_routes: None,
    epilogue: Epilogue,
    weight_address: gl.tensor,
    tokens: gl.tensor,
    features: gl.tensor,
    x_grid: ScaleRows,
    weight_grid: ScaleRows,
    mx: gl.tuple,
    encoding: Encoding,
    warming: _Warming,
    shape: _Shape,
    FOLLOWS_CAST: gl.constexpr,
) -> None:
    """Without `x_scales`, x is dense and the weight is decoded in registers."""
    TOKENS: gl.constexpr = shape.columns // shape.fold
    FEATURES: gl.constexpr = shape.height // shape.fold
    STAGE_BYTES: gl.constexpr = shape.unroll * _STEP * (shape.height + shape.columns * x.dtype.primitive_bitwidth // 8)
    MMA: gl.constexpr = mma_layout(shape.columns, x.dtype, gl.num_warps())
    ACROSS: gl.constexpr = min(FEATURES, 32)
    OUTPUT: gl.constexpr = gl.BlockedLayout([1, 1], [32 // ACROSS, ACROSS], [gl.num_warps(), 1], [1, 0])

    token_tiles = gl.cdiv(tokens, TOKENS)
    first_token, first_feature = gl.program_id(0) % token_tiles * TOKENS, gl.program_id(0) // token_tiles * FEATURES
    x_row, weight_row = first_token * shape.fold, first_feature * shape.fold
    x_ring = gl.allocate_shared_memory(x.dtype, [shape.stages * shape.unroll, shape.columns, _STEP], x.layout)
    weight_ring = gl.allocate_shared_memory(
        weight.dtype, [shape.stages * shape.unroll, shape.height, _STEP], weight.layout
    )
    arrived = allocate_barriers(shape.stages, 1)
    turns = gl.cdiv(shape.steps, shape.unroll)

    # Our cast lets this kernel start only once all earlier work is done. Any other kernel might be writing the weight.
    if not FOLLOWS_CAST:
        _warm_cache(weight_address, weight_row, features * shape.fold, warming, shape)
        await_previous_kernel()
    for turn in range(gl.minimum(turns, shape.stages)):
        mbarrier.expect(arrived.index(turn), STAGE_BYTES)
        _fetch(weight, weight_ring, weight_row, turn, arrived, shape)
        if not FOLLOWS_CAST:
            _fetch(x, x_ring, x_row, turn, arrived, shape)
    if shape.scale_steps:  # The first step needs these, and they come from DRAM.
        table_token, table_block = _table_places(shape)
        tile_scales = first_scales(weight_scales, weight_grid, first_feature, features)
        table = gl.load(tile_scales + table_block * weight_grid.k_stride)
    if len(mx):
        row = gl.arange(0, shape.height, gl.SliceLayout(1, gl.DotOperandLayout(0, MMA, 2)))
        mx_scales = first_scales(weight_scales, weight_grid, first_feature + row // shape.fold, features)
        mx_scales += row % shape.fold * (mx[0].last_block + 1)
        mx_words = _mx_words(mx_scales, 0, mx[0], shape)
    if FOLLOWS_CAST:
        _warm_cache(weight_address, weight_row, features * shape.fold, warming, shape)
        await_previous_kernel()
        for turn in range(gl.minimum(turns, shape.stages)):
            _fetch(x, x_ring, x_row, turn, arrived, shape)

    token = first_token + gl.arange(0, TOKENS, gl.SliceLayout(1, OUTPUT))[:, None]
    column = gl.arange(0, FEATURES, gl.SliceLayout(0, OUTPUT))[None, :]
    feature = first_feature + column
    feature_scale, token_scale, feature_bias = 1.0, 1.0, 0.0
    if epilogue.bias is not None:
        feature_bias = gl.load(epilogue.bias + feature, feature < features)
    residual = load_residual(epilogue, token, tokens, feature, features)
    if shape.scale_steps:  # Loading scales one step at a time would stall the ring.
        if x_scales is not None:
            table *= gl.load(
                first_scales(x_scales, x_grid, first_token + table_token, tokens) + table_block * x_grid.k_stride
            )
        UNSWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        step_scales = rows_of(gl.allocate_shared_memory(gl.float32, table.shape, UNSWIZZLED, table))
    elif not len(mx):
        feature_scale = gl.load(first_scales(weight_scales, weight_grid, feature, features))
        if x_scales is not None:
            token_scale = gl.load(first_scales(x_scales, x_grid, token, tokens))

    zeros = gl.zeros((shape.height, shape.columns), gl.float32, MMA)
    total = zeros
    for turn in range(turns):
        stage = turn % shape.stages
        if len(mx):
            words, mx_words = mx_words, _mx_words(mx_scales, turn + 1, mx[0], shape)
        mbarrier.wait(arrived.index(stage), turn // shape.stages & 1)
        pending = ()
        for substep in gl.static_range(shape.unroll):
            slot = stage * shape.unroll + substep
            if x_scales is None:
                values = decoded_codes(weight_ring.index(slot), MMA)
                tall = as_dtype(scaled_by_mx(values, words[substep], x.dtype) if len(mx) else values, x.dtype)
            else:
                tall = weight_ring.index(slot)
            pending += (warpgroup_mma(tall, x_ring.index(slot).permute((1, 0)), zeros, use_acc=False, is_async=True),)
        for substep in gl.static_range(shape.unroll):  # Each step joins the total in float32.
            partial = warpgroup_mma_wait(shape.unroll - 1 - substep, (pending[substep],))
            if shape.scale_steps:
                partial *= step_scales.index(turn * shape.unroll + substep).load(gl.SliceLayout(0, MMA))[None, :]
            total += partial
        if turn + shape.stages < turns:
            barrier()  # All warps are done with this stage.
            mbarrier.expect(arrived.index(stage), STAGE_BYTES)
            _fetch(weight, weight_ring, weight_row, turn + shape.stages, arrived, shape)
            _fetch(x, x_ring, x_row, turn + shape.stages, arrived, shape)

    result = gl.convert_layout(_unfolded(total, shape.fold).permute((1, 0)), OUTPUT)
    result = result * feature_scale * token_scale + feature_bias
    DTYPE: gl.constexpr = out.dtype.element_ty
    result = finished(result, residual, token, tokens, first_feature, column, features, epilogue, encoding, DTYPE)
    inside = (token < tokens) & (feature < features)
    gl.store(out + token.to(gl.int64) * features + feature, gl.convert_layout(result, OUTPUT), inside)


def plan_small_m(desc: GemmDesc, tile: SmallMTile, gpu: Gpu) -> Kernel:
    x, weight, follows_cast = desc.x, desc.weight, desc.follows_cast
    description = f"streaming kernel, {tile.tokens}×{tile.height // tile.fold} tiles"
    tile = tile._replace(tokens=max(tile.tokens, 8 // tile.fold))  # The narrowest MMA.
    depth = weight.columns // tile.fold
    steps = triton.cdiv(depth, STEP)
    scale_steps = triton.next_power_of_2(max(steps, tile.unroll)) if weight.has_blocks else 0
    in_ring = min(tile.stages * tile.unroll * STEP, depth) if follows_cast else 0
    warmed_half = min(tile.warmed, depth - in_ring) // 32 * 16

    def row_stride(matrix: Matrix) -> int:
        return matrix.strides[0] if tile.fold == 1 else depth

    def folded(matrix: Matrix, box_rows: int) -> TmaView:
        return TmaView(matrix.dtype, [matrix.rows * tile.fold, depth], [row_stride(matrix), 1], [box_rows, STEP])

    constants = tile.height, tile.tokens * tile.fold, tile.fold, tile.unroll, tile.stages, scale_steps
    launch = Launch(
        small_m_gemm,
        triton.cdiv(x.rows, tile.tokens) * triton.cdiv(weight.rows * tile.fold, tile.height),
        gpu,
        warps=tile.height // 16,
        views={"x": folded(x, tile.tokens * tile.fold), "weight": folded(weight, tile.height)},
        tokens=x.rows,
        features=weight.rows,
        x_grid=x.scale_rows,
        weight_grid=weight.scale_rows,
        mx=mx_rows(weight, depth, STEP),
        encoding=encoding_of(desc.out, desc.out_rule),
        warming=_Warming(2 * gpu.processors if warmed_half else 0, row_stride(weight), in_ring, warmed_half),
        shape=_Shape(steps, *map(gl.constexpr, constants)),
        FOLLOWS_CAST=follows_cast,
    )
    return Kernel(
        description,
        lambda x, x_scale, weight, weight_scale, out, routes, epilogue: launch.run(
            x, x_scale, weight, weight_scale, out, routes, epilogue, weight
        ),
        tile.tokens,
    )
