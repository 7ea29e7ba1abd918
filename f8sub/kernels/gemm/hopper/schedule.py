"""Which tiles the pipeline's programs compute, and in what order.

In a grouped product, the tiles of tokens are the entries of `routing`'s table.
"""

from typing import Any, NamedTuple

from ....core.hardware import Gpu
from ...operands import Experts, GemmDesc
from ...tiles import PipelineTile
from ..epilogue import encoding_of
from ..routing import most_routes, read_route, route_count
from .gluon_api import TmaView, gl, gluon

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
    has_tail: gl.constexpr  # The last wave's tiles are shared out piece by piece. Tokens must be tall.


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


def tiling_for(tile: PipelineTile, desc: GemmDesc, stages: int, tokens_are_tall: bool) -> Tiling:
    constants = tile.step, tile.piece, tile.pieces, stages, tile.unroll, tile.band, tokens_are_tall, tile.has_tail
    return Tiling(-(-desc.weight.columns // (tile.step * tile.unroll)) * tile.unroll, *map(gl.constexpr, constants))


def shared_arguments(desc: GemmDesc) -> dict[str, Any]:
    weight, experts = desc.weight, desc.experts
    return {
        "tokens": desc.x.rows,
        "features": weight.rows,
        "experts": experts and experts._replace(stride=experts.stride // weight.strides[0]),
        "encoding": encoding_of(desc.out, desc.out_rule),
        "weight_grid": weight.scale_rows,
    }


def weight_view(desc: GemmDesc, box: list[int]) -> TmaView:
    """All experts as one matrix. A tile that reaches into the next expert computes features that are not stored."""
    weight, experts = desc.weight, desc.experts
    before_last = (experts.number - 1) * experts.stride // weight.strides[0] if experts else 0
    return TmaView(weight.dtype, [before_last + weight.rows, weight.columns], list(weight.strides), box)


def program_count(desc: GemmDesc, tokens: int, features: int, alignment: int, gpu: Gpu) -> int:
    rows, experts = desc.x.rows, desc.experts
    token_tiles = most_routes(rows, experts.number, tokens, alignment) if experts else -(-rows // tokens)
    return min(gpu.processors, token_tiles * -(-desc.weight.rows // features))


@gluon.jit
def extent_of(
    tokens: gl.tensor, features: gl.tensor, routes: gl.tensor | None, experts: Experts, out: gl.tensor
) -> Extent:
    return Extent(tokens, features, out, () if routes is None else (Routing(routes, experts),))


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
def count_whole(counts: gl.tuple, tiling: Tiling) -> gl.tensor:
    """The tiles before the tail."""
    tiles = counts[0] * counts[1]
    return tiles - tiles % gl.num_programs(0) if tiling.has_tail else tiles


@gluon.jit
def locate_tail(counts: gl.tuple, extent: Extent, tiling: Tiling) -> gl.tuple:
    """Whether this program has a piece of the tail, and where. There must be a program for each piece."""
    index, tiles = count_whole(counts, tiling) + gl.program_id(0) // tiling.pieces, counts[0] * counts[1]
    token, feature, weight_row, scale_offset, start, end = locate(gl.minimum(index, tiles - 1), counts, extent, tiling)
    shift = gl.program_id(0) % tiling.pieces * tiling.piece
    return index < tiles, Tile(token, feature + shift, weight_row + shift, scale_offset, start, end)
