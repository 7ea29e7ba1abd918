"""The frame of the kernels for many tokens: persistent programs, one warp that loads and two warp groups that compute.

A tile is 128 rows of the *tall* operand, 64 for each warp group, by some *pieces* of the *wide* operand, which both
groups read. Gluon's tensors have power-of-two sizes; a number of pieces gives the widths between, so that the
tiles of a shape can fill all SMs. The loader runs ahead through a ring of stages, also from one tile into the next.
In a grouped product, the tiles of tokens are the entries of `routing`'s table.
"""

from typing import Any, NamedTuple

from ...hardware import Gpu
from ..epilogue import Encoding, encoded, encoding_of
from ..operands import Experts, Problem, ScaleRows
from ..routing import most_routes, read_route, route_count
from ..tiles import PipelineTile
from .common import allocate_barriers, await_previous_kernel, first_scales
from .gluon_api import TmaView, fence_async_shared, gl, gluon, mbarrier, tma

GROUP_ROWS = gl.constexpr(64)
GROUPS = gl.constexpr(2)


class Tiling(NamedTuple):
    steps: int  # Along K.
    step: gl.constexpr
    piece: gl.constexpr  # Rows of the wide operand in one MMA.
    pieces: gl.constexpr
    stages: gl.constexpr
    unroll: gl.constexpr  # Steps that a warp group starts before it waits; `steps` is a multiple of it.
    band: gl.constexpr  # Tall tiles that run side by side, and so share the wide operand in L2.
    tokens_are_tall: gl.constexpr
    adds_to_out: gl.constexpr


class Ring(NamedTuple):
    tall: gl.shared_memory_descriptor  # [stage]
    wide: gl.shared_memory_descriptor  # [stage × piece]
    arrived: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor


class BlockScales(NamedTuple):
    """Scales that change with each step, and so travel through the ring."""

    tall: tma.tensor_descriptor  # Column-major, and flat.
    tall_step_stride: gl.tensor
    tall_ring: gl.shared_memory_descriptor  # [stage, row]
    wide: gl.tensor
    wide_grid: ScaleRows
    wide_ring: gl.shared_memory_descriptor  # [stage × piece, 1]
    last_step: gl.tensor


class Routing(NamedTuple):
    routes: gl.tensor
    experts: Experts  # With `stride` in rows of the weight's descriptor.


class Extent(NamedTuple):
    tokens: gl.tensor
    features: gl.tensor
    out: gl.tensor
    routing: gl.tuple  # Empty, or one Routing.


class Tile(NamedTuple):
    token: gl.tensor  # The first.
    feature: gl.tensor
    weight_row: gl.tensor  # These two count the experts before.
    scale_offset: gl.tensor
    start: gl.tensor  # The tokens that it may write.
    end: gl.tensor


def tiling_for(tile: PipelineTile, problem: Problem, stages: int, tokens_are_tall: bool) -> Tiling:
    constants = tile.step, tile.piece, tile.pieces, stages, tile.unroll, tile.band, tokens_are_tall, problem.adds_to_out
    return Tiling(-(-problem.weight.columns // (tile.step * tile.unroll)) * tile.unroll, *map(gl.constexpr, constants))


def shared_arguments(problem: Problem) -> dict[str, Any]:
    weight, experts = problem.weight, problem.experts
    return {
        "tokens": problem.x.rows,
        "features": weight.rows,
        "experts": experts and experts._replace(stride=experts.stride // weight.strides[0]),
        "encoding": encoding_of(problem.out, problem.out_rule),
        "weight_grid": weight.scale_rows,
    }


def weight_view(problem: Problem, box: list[int]) -> TmaView:
    """All experts as one matrix. A tile that reaches into the next expert computes features that are not stored."""
    weight, experts = problem.weight, problem.experts
    before_last = (experts.number - 1) * experts.stride // weight.strides[0] if experts else 0
    return TmaView(weight.dtype, [before_last + weight.rows, weight.columns], list(weight.strides), box)


def program_count(problem: Problem, tokens: int, features: int, alignment: int, gpu: Gpu) -> int:
    rows, experts = problem.x.rows, problem.experts
    token_tiles = most_routes(rows, experts.number, tokens, alignment) if experts else -(-rows // tokens)
    return min(gpu.processors, token_tiles * -(-problem.weight.rows // features))


@gluon.jit
def extent_of(
    tokens: gl.tensor, features: gl.tensor, routes: gl.tensor | None, experts: Experts | None, out: gl.tensor
) -> Extent:
    return Extent(tokens, features, out, () if routes is None else (Routing(routes, experts),))


@gluon.jit
def allocate_ring(tall: tma.tensor_descriptor, wide: tma.tensor_descriptor, tiling: Tiling) -> Ring:
    return Ring(
        gl.allocate_shared_memory(tall.dtype, [tiling.stages, GROUPS * GROUP_ROWS, tiling.step], tall.layout),
        gl.allocate_shared_memory(wide.dtype, [tiling.stages * tiling.pieces, tiling.piece, tiling.step], wide.layout),
        allocate_barriers(tiling.stages, 1),
        allocate_barriers(tiling.stages, GROUPS),
    )


@gluon.jit
def count_tiles(extent: Extent, tiling: Tiling) -> gl.tuple:
    """Along the tall and the wide operand. With routing, only after the previous kernel has ended."""
    TALL: gl.constexpr = GROUPS * GROUP_ROWS
    WIDE: gl.constexpr = tiling.piece * tiling.pieces
    token_tiles = gl.cdiv(extent.tokens, TALL if tiling.tokens_are_tall else WIDE)
    if len(extent.routing):
        token_tiles = route_count(extent.routing[0].routes)
    if tiling.tokens_are_tall:
        return token_tiles, gl.cdiv(extent.features, WIDE)
    else:
        return gl.cdiv(extent.features, TALL), token_tiles


@gluon.jit
def locate(index: gl.tensor, counts: gl.tuple, extent: Extent, tiling: Tiling) -> Tile:
    band_tiles = tiling.band * counts[1]
    band_start, place = index // band_tiles * tiling.band, index % band_tiles
    height = gl.minimum(counts[0] - band_start, tiling.band)
    tall, wide = band_start + place % height, place // height
    tall_row, wide_row = tall * (GROUPS * GROUP_ROWS), wide * (tiling.piece * tiling.pieces)
    feature = wide_row if tiling.tokens_are_tall else tall_row
    if len(extent.routing):
        routes, experts = extent.routing[0]
        expert, token, start, end = read_route(routes, tall if tiling.tokens_are_tall else wide)
        return Tile(token, feature, expert * experts.stride + feature, expert * experts.scale_stride, start, end)
    else:
        zero = gl.to_tensor(0)
        return Tile(tall_row if tiling.tokens_are_tall else wide_row, feature, feature, zero, zero, extent.tokens)


@gluon.jit
def _corner(tile: Tile, tiling: Tiling) -> gl.tuple:
    return (tile.token, tile.weight_row) if tiling.tokens_are_tall else (tile.weight_row, tile.token)


@gluon.jit
def _fetch_wide(
    wide: tma.tensor_descriptor, ring: Ring, stage: gl.tensor, row: gl.tensor, step: gl.tensor, tiling: Tiling
) -> None:
    for piece in gl.static_range(tiling.pieces):
        corner, slot = [row + piece * tiling.piece, step * tiling.step], stage * tiling.pieces + piece
        tma.async_copy_global_to_shared(wide, corner, ring.arrived.index(stage), ring.wide.index(slot))


@gluon.jit
def _wide_scales(scales: BlockScales, tile: Tile, step: gl.tensor, extent: Extent, tiling: Tiling) -> gl.tuple:
    along_k = tile.scale_offset + gl.minimum(step, scales.last_step) * scales.wide_grid.k_stride
    loaded = ()
    for piece in gl.static_range(tiling.pieces):
        first_row = tile.feature + piece * tiling.piece + gl.arange(0, 1, gl.BlockedLayout([1], [32], [1], [0]))
        loaded += (gl.load(first_scales(scales.wide, scales.wide_grid, first_row, extent.features) + along_k),)
    return loaded


@gluon.jit
def load(
    tall: tma.tensor_descriptor,
    wide: tma.tensor_descriptor,
    block_scales: gl.tuple,
    ring: Ring,
    extent: Extent,
    tiling: Tiling,
    WIDE_IS_READY: gl.constexpr,
) -> None:
    """The loading warp. `block_scales` is empty, or holds one BlockScales.

    With WIDE_IS_READY, the previous kernel does not write the wide operand, whose first stages are then requested
    before waiting for that kernel. Their bytes may land before they are expected, which a barrier allows.
    """
    SCALE_BYTES: gl.constexpr = len(block_scales) * GROUPS * GROUP_ROWS * 4
    BYTES: gl.constexpr = tall.block_type.nbytes + tiling.pieces * wide.block_type.nbytes + SCALE_BYTES
    started = 0
    if WIDE_IS_READY:
        started = gl.minimum(tiling.steps, tiling.stages)
        first_tile = locate(gl.program_id(0), count_tiles(extent, tiling), extent, tiling)
        for step in range(started):
            _fetch_wide(wide, ring, step, _corner(first_tile, tiling)[1], step, tiling)
    await_previous_kernel()

    turn = 0
    counts = count_tiles(extent, tiling)
    for index in range(gl.program_id(0), counts[0] * counts[1], gl.num_programs(0)):
        tile = locate(index, counts, extent, tiling)
        tall_row, wide_row = _corner(tile, tiling)
        for step in range(tiling.steps):
            stage = turn % tiling.stages
            arrived = ring.arrived.index(stage)
            if len(block_scales):
                scales = block_scales[0]
                wide_scales = _wide_scales(scales, tile, step, extent, tiling)
            mbarrier.wait(ring.freed.index(stage), (turn // tiling.stages & 1) ^ 1)
            tma.async_copy_global_to_shared(tall, [tall_row, step * tiling.step], arrived, ring.tall.index(stage))
            if turn >= started:
                _fetch_wide(wide, ring, stage, wide_row, step, tiling)
            if len(block_scales):
                first = step * scales.tall_step_stride + tall_row
                tma.async_copy_global_to_shared(scales.tall, [first], arrived, scales.tall_ring.index(stage))
                for piece in gl.static_range(tiling.pieces):
                    scales.wide_ring.index(stage * tiling.pieces + piece).store(wide_scales[piece])
            mbarrier.expect(arrived, BYTES)  # Last, since it is also the arrival that publishes the stores above.
            turn += 1


@gluon.jit
def own_rows(stages: gl.shared_memory_descriptor, stage: gl.tensor, GROUP: gl.constexpr) -> gl.shared_memory_descriptor:
    return stages.index(stage).slice(GROUP * GROUP_ROWS, GROUP_ROWS)


@gluon.jit
def _named_barrier(INSTRUCTION: gl.constexpr, GROUP: gl.constexpr) -> None:
    number = gl.to_tensor(8 + GROUP)  # Triton's own are numbered from 0, one for each partition.
    gl.inline_asm_elementwise(INSTRUCTION, "=r,n", [number], gl.int32, is_pure=False, pack=1)


@gluon.jit
def take_turn(GROUP: gl.constexpr) -> None:
    """Left alone, the groups share the tensor core and then leave it idle together. Taking turns staggers them."""
    _named_barrier("bar.sync $1, 256; // $0", GROUP)


@gluon.jit
def pass_turn(GROUP: gl.constexpr) -> None:
    _named_barrier("bar.arrive $1, 256; // $0", 1 - GROUP)


@gluon.jit
def begin_computing(GROUP: gl.constexpr) -> None:
    await_previous_kernel()
    if GROUP == 1:
        pass_turn(GROUP)


@gluon.jit
def end_computing(GROUP: gl.constexpr) -> None:
    if GROUP == 0:
        take_turn(GROUP)
    tma.store_wait(0)


@gluon.jit
def await_stage(ring: Ring, turn: gl.tensor, tiling: Tiling) -> gl.tensor:
    stage = turn % tiling.stages
    mbarrier.wait(ring.arrived.index(stage), turn // tiling.stages & 1)
    return stage


@gluon.jit
def store_piece(
    out: tma.tensor_descriptor,
    buffer: gl.shared_memory_descriptor,
    values: gl.tensor,
    token: gl.tensor,
    feature: gl.tensor,
    tile: Tile,
    extent: Extent,
    output: gl.tuple,
    encoding: Encoding,
    tiling: Tiling,
    IN_FLIGHT: gl.constexpr,
) -> None:
    """Write [tokens, features] through `buffer`, which the last IN_FLIGHT stores did not use."""
    row = gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))[:, None]
    column = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
    if tiling.adds_to_out:
        own_token, own_feature = token + row, gl.multiple_of(feature, 64) + column
        inside = (own_token < extent.tokens) & (own_feature < extent.features)
        values += gl.load(extent.out + own_token.to(gl.int64) * extent.features + own_feature, inside)
    if len(output):
        values = encoded(
            values, token + row, extent.tokens, feature, column, extent.features, output, encoding, out.dtype
        )
    values = values.to(out.dtype)
    tma.store_wait(0 if len(extent.routing) else IN_FLIGHT)
    buffer.store(values)
    fence_async_shared()
    if len(extent.routing) == 0 or (token >= tile.start) & (token + values.shape[0] <= tile.end):
        tma.async_copy_shared_to_global(out, [token, feature], buffer)
    elif token < tile.end:
        _store_own_rows(buffer, token, feature, tile, extent)


@gluon.jit
def _store_own_rows(
    buffer: gl.shared_memory_descriptor, token: gl.tensor, feature: gl.tensor, tile: Tile, extent: Extent
) -> None:
    """The copy engine would overwrite the rows of the neighbouring expert."""
    ROWS: gl.constexpr = 32
    PARTS: gl.constexpr = buffer.shape[0] // ROWS
    ACROSS: gl.constexpr = buffer.shape[1] // 8
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    column = gl.multiple_of(feature, 64) + gl.arange(0, 8 * ACROSS, gl.SliceLayout(0, LAYOUT))[None, :]
    for part in gl.static_range(PARTS):
        own = token + part * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
        inside = (own >= tile.start) & (own < tile.end) & (column < extent.features)
        places = extent.out + own.to(gl.int64) * extent.features + column
        gl.store(places, buffer.slice(part * ROWS, ROWS).load(LAYOUT), inside)
