"""How a finished piece of the pipeline's output leaves its registers."""

from ...operands import Epilogue
from ..epilogue import Encoding, finished, load_residual
from .gluon_api import fence_async_shared, gl, gluon, tma, tma_store
from .schedule import Extent, Tile


@gluon.jit
def store_piece(
    out: tma.tensor_descriptor,
    buffer: gl.shared_memory_descriptor,
    values: gl.tensor,
    token: gl.tensor,
    feature: gl.tensor,
    tile: Tile,
    extent: Extent,
    epilogue: Epilogue,
    encoding: Encoding,
    IN_FLIGHT: gl.constexpr,
) -> None:
    """Write [tokens, features] through `buffer`, which the last IN_FLIGHT stores did not use."""
    row = gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))[:, None]
    column = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
    tokens, features = extent.tokens, extent.features
    residual = load_residual(epilogue, token + row, tokens, gl.multiple_of(feature, 64) + column, features)
    values = finished(values, residual, token + row, tokens, feature, column, features, epilogue, encoding, out.dtype)
    tma.store_wait(0 if len(extent.routing) else IN_FLIGHT)
    buffer.store(values)
    fence_async_shared()
    if len(extent.routing) == 0 or (token >= tile.start) & (token + values.shape[0] <= tile.end):
        tma_store(out, [token, feature], buffer)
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
