"""How a warp group of the float8 product turns its totals into results: scales, bias, and the store."""

from typing import NamedTuple

from ...operands import Epilogue, ScaleRows
from ..epilogue import Encoding
from .common import first_scales, mma_layout, one_each
from .gluon_api import gl, gluon, tma
from .schedule import GROUP_ROWS, Extent, Tile, Tiling
from .store import store_piece


class RowScales(NamedTuple):
    x: gl.tensor
    x_grid: ScaleRows
    weight: gl.tensor
    weight_grid: ScaleRows


class Output(NamedTuple):
    out: tma.tensor_descriptor
    buffer: gl.shared_memory_descriptor
    row_scales: gl.tuple  # One RowScales, or none with blocks, whose scales are already in the totals.
    epilogue: Epilogue
    encoding: Encoding
    extent: Extent


class Finish(NamedTuple):
    """A tile's scales and biases. They are requested early, one value a thread, and spread only when needed."""

    tile: Tile
    x_scale: gl.tuple  # Empty with blocks, as the next is.
    scales: gl.tuple  # For each piece.
    biases: gl.tuple


@gluon.jit
def first_token(tile: Tile, GROUP: gl.constexpr) -> gl.tensor:
    return tile.token + GROUP * GROUP_ROWS


@gluon.jit
def request_finish(tile: Tile, output: Output, tiling: Tiling, PIECES: gl.constexpr, GROUP: gl.constexpr) -> Finish:
    ROWS: gl.constexpr = gl.SliceLayout(1, mma_layout(tiling.piece, gl.float8e4nv))
    tokens, features = output.extent.tokens, output.extent.features
    x_scale, scales, biases = (), (), ()
    for piece in gl.static_range(PIECES):
        feature = tile.feature + piece * tiling.piece + gl.arange(0, tiling.piece, one_each(4))
        if len(output.row_scales):
            given = output.row_scales[0]
            scales += (gl.load(first_scales(given.weight + tile.scale_offset, given.weight_grid, feature, features)),)
        if output.epilogue.bias is not None:
            biases += (gl.load(output.epilogue.bias + feature, feature < features),)
    if len(output.row_scales):
        token = first_token(tile, GROUP) + gl.arange(0, GROUP_ROWS, ROWS)
        x_scale = (gl.load(first_scales(given.x, given.x_grid, token, tokens)),)
    return Finish(tile, x_scale, scales, biases)


@gluon.jit
def finish_tile(totals: gl.tuple, finish: Finish, output: Output, GROUP: gl.constexpr) -> None:
    COLUMNS: gl.constexpr = gl.SliceLayout(0, totals[0].type.layout)
    tile, token = finish.tile, first_token(finish.tile, GROUP)
    for piece in gl.static_range(len(totals)):
        result = totals[piece]
        if len(finish.scales):
            result = result * gl.convert_layout(finish.scales[piece], COLUMNS)[None, :] * finish.x_scale[0][:, None]
        if len(finish.biases):
            result += gl.convert_layout(finish.biases[piece], COLUMNS)[None, :]
        feature = tile.feature + piece * result.shape[1]
        store_piece(
            output.out, output.buffer, result, token, feature, tile, output.extent, output.epilogue, output.encoding, 0
        )
