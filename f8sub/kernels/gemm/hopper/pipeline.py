"""The frame of the kernels for many tokens: persistent programs, one warp that loads and two warp groups that compute.

A tile is 128 rows of the *tall* operand, 64 for each warp group, by some *pieces* of the *wide* operand, which both
groups read. Gluon's tensors have power-of-two sizes; a number of pieces gives the widths between, so that the
tiles of a shape can fill all SMs. The loader runs ahead through a ring of stages, also from one tile into the next.
"""

from typing import NamedTuple

from ...operands import ScaleRows
from .common import allocate_barriers, await_previous_kernel, first_scales, one_each, place_in_ring
from .gluon_api import gl, gluon, mbarrier, tma, tma_load
from .schedule import GROUP_ROWS, GROUPS, Extent, Tile, Tiling, count_tiles, count_whole, locate, locate_tail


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
    wide_ring: gl.tuple  # One [stage × piece, 1], or none if the computing warps hold these scales.
    last_step: gl.tensor


@gluon.jit
def allocate_ring(tall: tma.tensor_descriptor, wide: tma.tensor_descriptor, tiling: Tiling) -> Ring:
    return Ring(
        gl.allocate_shared_memory(tall.dtype, [tiling.stages, GROUPS * GROUP_ROWS, tiling.step], tall.layout),
        gl.allocate_shared_memory(wide.dtype, [tiling.stages * tiling.pieces, tiling.piece, tiling.step], wide.layout),
        allocate_barriers(tiling.stages, 1),
        allocate_barriers(tiling.stages, GROUPS),
    )


@gluon.jit
def _corner(tile: Tile, tiling: Tiling) -> gl.tuple:
    return (tile.token, tile.weight_row) if tiling.tokens_are_tall else (tile.weight_row, tile.token)


@gluon.jit
def _fetch_wide(
    wide: tma.tensor_descriptor,
    ring: Ring,
    stage: gl.tensor,
    row: gl.tensor,
    step: gl.tensor,
    tiling: Tiling,
    PIECES: gl.constexpr,
) -> None:
    for piece in gl.static_range(PIECES):
        corner, slot = [row + piece * tiling.piece, step * tiling.step], stage * tiling.pieces + piece
        tma_load(wide, corner, ring.arrived.index(stage), ring.wide.index(slot))


@gluon.jit
def wide_scales(
    scales: BlockScales, tile: Tile, steps: gl.tensor, extent: Extent, tiling: Tiling, PIECES: gl.constexpr
) -> gl.tuple:
    """Each piece's scales at `steps`."""
    along_k = tile.scale_offset + gl.minimum(steps, scales.last_step) * scales.wide_grid.k_stride
    loaded = ()
    for piece in gl.static_range(PIECES):
        first_row = tile.feature + piece * tiling.piece
        loaded += (gl.load(first_scales(scales.wide, scales.wide_grid, first_row, extent.features) + along_k),)
    return loaded


@gluon.jit
def _load_tile(
    tall: tma.tensor_descriptor,
    wide: tma.tensor_descriptor,
    block_scales: gl.tuple,
    ring: Ring,
    tile: Tile,
    turn: gl.tensor,
    started: gl.tensor,
    extent: Extent,
    tiling: Tiling,
    PIECES: gl.constexpr,
) -> gl.tensor:
    """The wide operand of the first `started` turns is on its way. Returns the next turn."""
    SCALE_BYTES: gl.constexpr = len(block_scales) * GROUPS * GROUP_ROWS * 4
    BYTES: gl.constexpr = tall.block_type.nbytes + PIECES * wide.block_type.nbytes + SCALE_BYTES
    PASSES_SCALES: gl.constexpr = len(block_scales[0].wide_ring) if len(block_scales) else 0
    tall_row, wide_row = _corner(tile, tiling)
    for step in range(tiling.steps):
        stage, phase = place_in_ring(turn, tiling.stages)
        arrived = ring.arrived.index(stage)
        if PASSES_SCALES:
            passed = wide_scales(block_scales[0], tile, step + gl.arange(0, 1, one_each(1)), extent, tiling, PIECES)
        mbarrier.wait(ring.freed.index(stage), phase ^ 1)
        tma_load(tall, [tall_row, step * tiling.step], arrived, ring.tall.index(stage))
        if turn >= started:
            _fetch_wide(wide, ring, stage, wide_row, step, tiling, PIECES)
        if len(block_scales):
            scales = block_scales[0]
            tma_load(scales.tall, [step * scales.tall_step_stride + tall_row], arrived, scales.tall_ring.index(stage))
            for piece in gl.static_range(PIECES * PASSES_SCALES):
                scales.wide_ring[0].index(stage * tiling.pieces + piece).store(passed[piece])
        mbarrier.expect(arrived, BYTES)  # Last, since it is also the arrival that publishes the stores above.
        turn += 1
    return turn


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
    started = 0
    if WIDE_IS_READY:
        started = gl.minimum(tiling.steps, tiling.stages)
        first_tile = locate(gl.program_id(0), count_tiles(extent, tiling), extent, tiling)
        for step in range(started):
            _fetch_wide(wide, ring, step, _corner(first_tile, tiling)[1], step, tiling, tiling.pieces)
    await_previous_kernel()

    turn = 0
    counts = count_tiles(extent, tiling)
    for index in range(gl.program_id(0), count_whole(counts, tiling), gl.num_programs(0)):
        tile = locate(index, counts, extent, tiling)
        turn = _load_tile(tall, wide, block_scales, ring, tile, turn, started, extent, tiling, tiling.pieces)
    if tiling.has_tail:
        has_piece, piece = locate_tail(counts, extent, tiling)
        if has_piece:
            _load_tile(tall, wide, block_scales, ring, piece, turn, 0, extent, tiling, 1)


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
    stage, phase = place_in_ring(turn, tiling.stages)
    mbarrier.wait(ring.arrived.index(stage), phase)
    return stage
