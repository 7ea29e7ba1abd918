"""The frame of the kernels for many tokens: persistent programs, one warp that loads and two warp groups that compute.

A tile is 128 rows of the *tall* operand, 64 for each warp group, by some *pieces* of the *wide* operand, which both
groups read. Gluon's tensors have power-of-two sizes; a number of pieces gives the widths between, so that the
tiles of a shape can fill all SMs. The loader runs ahead through a ring of stages, also from one tile into the next.
"""

from typing import NamedTuple

from .common import allocate_barriers, await_previous_kernel
from .gluon_api import fence_async_shared, gl, gluon, mbarrier, tma

GROUP_ROWS = gl.constexpr(64)
GROUPS = gl.constexpr(2)


class Tiling(NamedTuple):
    steps: int  # Along K.
    step: gl.constexpr
    piece: gl.constexpr  # Rows of the wide operand in one MMA.
    pieces: gl.constexpr
    stages: gl.constexpr
    band: gl.constexpr  # Tall tiles that run side by side, and so share the wide operand in L2.


class Ring(NamedTuple):
    tall: gl.shared_memory_descriptor  # [stage × group]
    wide: gl.shared_memory_descriptor  # [stage × piece]
    arrived: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor


class Extent(NamedTuple):
    tall_rows: gl.tensor
    wide_rows: gl.tensor


@gluon.jit
def allocate_ring(tall: tma.tensor_descriptor, wide: tma.tensor_descriptor, tiling: Tiling) -> Ring:
    return Ring(
        gl.allocate_shared_memory(tall.dtype, [tiling.stages * GROUPS, GROUP_ROWS, tiling.step], tall.layout),
        gl.allocate_shared_memory(wide.dtype, [tiling.stages * tiling.pieces, tiling.piece, tiling.step], wide.layout),
        allocate_barriers(tiling.stages, 1),
        allocate_barriers(tiling.stages, GROUPS),
    )


@gluon.jit
def tile_count(extent: Extent, tiling: Tiling) -> gl.tensor:
    return gl.cdiv(extent.tall_rows, GROUPS * GROUP_ROWS) * gl.cdiv(extent.wide_rows, tiling.piece * tiling.pieces)


@gluon.jit
def tile_corner(tile: gl.tensor, extent: Extent, tiling: Tiling) -> gl.tuple:
    """A tile's first row in each operand."""
    WIDTH: gl.constexpr = tiling.piece * tiling.pieces
    band_tiles = tiling.band * gl.cdiv(extent.wide_rows, WIDTH)
    band_start, place = tile // band_tiles * tiling.band, tile % band_tiles
    height = gl.minimum(gl.cdiv(extent.tall_rows, GROUPS * GROUP_ROWS) - band_start, tiling.band)
    return (band_start + place % height) * (GROUPS * GROUP_ROWS), place // height * WIDTH


@gluon.jit
def _start_stage(
    wide: tma.tensor_descriptor,
    ring: Ring,
    stage: gl.tensor,
    row: gl.tensor,
    step: gl.tensor,
    tiling: Tiling,
    BYTES: gl.constexpr,
) -> None:
    mbarrier.expect(ring.arrived.index(stage), BYTES)
    for piece in gl.static_range(tiling.pieces):
        corner = [row + piece * tiling.piece, step * tiling.step]
        tma.async_copy_global_to_shared(
            wide, corner, ring.arrived.index(stage), ring.wide.index(stage * tiling.pieces + piece)
        )


@gluon.jit
def load(
    tall: tma.tensor_descriptor,
    wide: tma.tensor_descriptor,
    tall_scales: gl.tuple,
    ring: Ring,
    extent: Extent,
    tiling: Tiling,
    WIDE_IS_READY: gl.constexpr,
) -> None:
    """The loading warp.

    `tall_scales` is empty, or a descriptor, its ring and its stride between steps. With WIDE_IS_READY, the previous
    kernel does not write the wide operand, whose first stages are then requested before waiting for that kernel.
    """
    BYTES: gl.constexpr = (
        GROUPS * (tall.block_type.nbytes + len(tall_scales) // 3 * 4 * GROUP_ROWS)
        + tiling.pieces * wide.block_type.nbytes
    )
    started = 0
    if WIDE_IS_READY:
        started = gl.minimum(tiling.steps, tiling.stages)
        for step in range(started):
            _start_stage(wide, ring, step, tile_corner(gl.program_id(0), extent, tiling)[1], step, tiling, BYTES)
    await_previous_kernel()

    turn = 0
    for tile in range(gl.program_id(0), tile_count(extent, tiling), gl.num_programs(0)):
        tall_row, wide_row = tile_corner(tile, extent, tiling)
        for step in range(tiling.steps):
            stage = turn % tiling.stages
            if turn >= started:
                mbarrier.wait(ring.freed.index(stage), (turn // tiling.stages & 1) ^ 1)
                _start_stage(wide, ring, stage, wide_row, step, tiling, BYTES)
            for group in gl.static_range(GROUPS):
                row, slot, arrived = tall_row + group * GROUP_ROWS, stage * GROUPS + group, ring.arrived.index(stage)
                tma.async_copy_global_to_shared(tall, [row, step * tiling.step], arrived, ring.tall.index(slot))
                if len(tall_scales):
                    scales, scale_ring, step_stride = tall_scales
                    tma.async_copy_global_to_shared(scales, [step * step_stride + row], arrived, scale_ring.index(slot))
            turn += 1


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
    IN_FLIGHT: gl.constexpr,
) -> None:
    """Write [tokens, features] through `buffer`, which the last IN_FLIGHT stores did not use."""
    values = values.to(out.dtype)
    tma.store_wait(IN_FLIGHT)
    buffer.store(values)
    fence_async_shared()
    tma.async_copy_shared_to_global(out, [token, feature], buffer)
