"""How a finished piece of the pipeline's output leaves its registers."""

from ..epilogue import Encoding, encoded
from .gluon_api import fence_async_shared, gl, gluon, tma
from .schedule import Extent, Tile, Tiling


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
