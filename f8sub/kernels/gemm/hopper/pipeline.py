"""The frame of the kernels for many tokens: persistent programs, one warp that loads and two warp groups that compute.

A tile is 128 rows of the *tall* operand, 64 for each warp group, by some *pieces* of the *wide* operand, which both
groups read. Gluon's tensors have power-of-two sizes; a number of pieces gives the widths between, so that the
tiles of a shape can fill all SMs. The loader runs ahead through a ring of stages, also from one tile into the next.

A program may be a pair of SMs. Each then has 64 rows of each warp group's 128, and the first SM's loader sends the
wide operand to both.
"""

from typing import NamedTuple

from ...operands import ScaleRows
from .common import allocate_barriers, await_previous_kernel, first_scales, one_each
from .gluon_api import gl, gluon, mbarrier, tma, tma_load
from .schedule import GROUP_ROWS, GROUPS, Extent, Tile, Tiling, count_tiles, count_whole, locate, locate_tail

BOX_ROWS = gl.constexpr(128)  # Of the tall operand in one copy: both groups' on one SM, or one group's on two.


class Ring(NamedTuple):
    tall: gl.shared_memory_descriptor  # [stage × box]
    wide: gl.shared_memory_descriptor  # [stage × piece]
    arrived: gl.shared_memory_descriptor
    freed: gl.shared_memory_descriptor
    freed_by_both: gl.tuple  # Only a pair has these barriers.


class BlockScales(NamedTuple):
    """Scales that change with each step, and so travel through the ring."""

    tall: tma.tensor_descriptor  # Column-major, and flat.
    tall_step_stride: gl.tensor
    tall_ring: gl.shared_memory_descriptor  # [stage × box, row]
    wide: gl.tensor
    wide_grid: ScaleRows
    wide_ring: gl.tuple  # One [stage × piece, 1], or none if the computing warps hold these scales.
    last_step: gl.tensor


@gluon.jit
def allocate_ring(tall: tma.tensor_descriptor, wide: tma.tensor_descriptor, tiling: Tiling) -> Ring:
    return Ring(
        gl.allocate_shared_memory(tall.dtype, [tiling.stages * tiling.ctas, BOX_ROWS, tiling.step], tall.layout),
        gl.allocate_shared_memory(wide.dtype, [tiling.stages * tiling.pieces, tiling.piece, tiling.step], wide.layout),
        allocate_barriers(tiling.stages, 1),
        allocate_barriers(tiling.stages, GROUPS),
        (allocate_barriers(tiling.stages, GROUPS, IS_JOINT=True),) if tiling.ctas > 1 else (),
    )


@gluon.jit
def stage_of(turn: gl.tensor, tiling: Tiling) -> gl.tensor:
    """A signed remainder would take four more instructions, each of which waits for the last."""
    return (turn.to(gl.uint32) % tiling.stages).to(gl.int32)


@gluon.jit
def _phase_of(turn: gl.tensor, tiling: Tiling) -> gl.tensor:
    return (turn.to(gl.uint32) // tiling.stages & 1).to(gl.int32)


@gluon.jit
def slot(
    slots: gl.shared_memory_descriptor, stage: gl.tensor, PLACE: gl.constexpr, tiling: Tiling
) -> gl.shared_memory_descriptor:
    return slots.index(stage * (slots.shape[0] // tiling.stages) + PLACE)


@gluon.jit
def _corner(tile: Tile, tiling: Tiling) -> gl.tuple:
    return (tile.token, tile.weight_row) if tiling.tokens_are_tall else (tile.weight_row, tile.token)


@gluon.jit
def _fetch_wide(
    wide: tma.tensor_descriptor, ring: Ring, stage: gl.tensor, row: gl.tensor, step: gl.tensor, tiling: Tiling
) -> None:
    for piece in gl.static_range(tiling.pieces):
        corner = [row + piece * tiling.piece, step * tiling.step]
        if tiling.ctas > 1:
            tma_load(wide, corner, ring.arrived.index(stage), slot(ring.wide, stage, piece, tiling), multicast=True)
        else:
            tma_load(wide, corner, ring.arrived.index(stage), slot(ring.wide, stage, piece, tiling))


@gluon.jit
def wide_scales(scales: BlockScales, tile: Tile, steps: gl.tensor, extent: Extent, tiling: Tiling) -> gl.tuple:
    """Each piece's scales at `steps`."""
    along_k = tile.scale_offset + gl.minimum(steps, scales.last_step) * scales.wide_grid.k_stride
    loaded = ()
    for piece in gl.static_range(tiling.pieces):
        first_row = tile.feature + piece * tiling.piece
        loaded += (gl.load(first_scales(scales.wide, scales.wide_grid, first_row, extent.features) + along_k),)
    return loaded


@gluon.jit
def _await_free(freed: gl.shared_memory_descriptor, turn: gl.tensor, tiling: Tiling) -> None:
    mbarrier.wait(freed.index(stage_of(turn, tiling)), _phase_of(turn, tiling) ^ 1)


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
) -> gl.tensor:
    """The wide operand of the first `started` turns is on its way. Returns the next turn."""
    SCALE_BYTES: gl.constexpr = len(block_scales) * BOX_ROWS * 4
    BYTES: gl.constexpr = tall.block_type.nbytes + tiling.pieces * wide.block_type.nbytes + SCALE_BYTES  # For each SM.
    PASSES_SCALES: gl.constexpr = len(block_scales[0].wide_ring) if len(block_scales) else 0
    ONE: gl.constexpr = one_each(1, tiling.ctas)
    tall_row, wide_row = _corner(tile, tiling)
    for step in range(tiling.steps):
        stage = stage_of(turn, tiling)
        arrived = ring.arrived.index(stage)
        if PASSES_SCALES:
            passed = wide_scales(block_scales[0], tile, step + gl.arange(0, 1, ONE), extent, tiling)
        _await_free(ring.freed, turn, tiling)
        for box in gl.static_range(tiling.ctas):
            corner = [tall_row + box * BOX_ROWS, step * tiling.step]
            tma_load(tall, corner, arrived, slot(ring.tall, stage, box, tiling))
        if len(ring.freed_by_both):
            _await_free(ring.freed_by_both[0], turn, tiling)
        if turn >= started:
            _fetch_wide(wide, ring, stage, wide_row, step, tiling)
        if len(block_scales):
            scales = block_scales[0]
            for box in gl.static_range(tiling.ctas):
                first = step * scales.tall_step_stride + tall_row + box * BOX_ROWS
                tma_load(scales.tall, [first], arrived, slot(scales.tall_ring, stage, box, tiling))
            for piece in gl.static_range(tiling.pieces * PASSES_SCALES):
                slot(scales.wide_ring[0], stage, piece, tiling).store(passed[piece])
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
    tail: gl.tuple,
    WIDE_IS_READY: gl.constexpr,
) -> None:
    """The loading warp. `block_scales` is empty or holds one BlockScales, and `tail` the Tiling of a single piece.

    With WIDE_IS_READY, the previous kernel does not write the wide operand, whose first stages are then requested
    before waiting for that kernel. Their bytes may land before they are expected, which a barrier allows.
    """
    started = 0
    if WIDE_IS_READY:
        started = gl.minimum(tiling.steps, tiling.stages)
        first_tile = locate(gl.program_id(0), count_tiles(extent, tiling), extent, tiling)
        for step in range(started):
            _fetch_wide(wide, ring, step, _corner(first_tile, tiling)[1], step, tiling)
    await_previous_kernel()

    turn = 0
    counts = count_tiles(extent, tiling)
    whole = count_whole(counts, tiling, tail)
    for index in range(gl.program_id(0), whole, gl.num_programs(0)):
        tile = locate(index, counts, extent, tiling)
        turn = _load_tile(tall, wide, block_scales, ring, tile, turn, started, extent, tiling)
    if len(tail):
        has_piece, piece = locate_tail(whole, counts, extent, tiling)
        if has_piece:
            turn = _load_tile(tall, wide, block_scales, ring, piece, turn, 0, extent, tail[0])
    if len(ring.freed_by_both):  # The first SM may not end while the second can still arrive at its barriers.
        for later in range(turn, turn + tiling.stages):
            _await_free(ring.freed_by_both[0], later, tiling)


@gluon.jit
def own_rows(stages: gl.shared_memory_descriptor, stage: gl.tensor, GROUP: gl.constexpr) -> gl.shared_memory_descriptor:
    if gl.num_ctas() > 1:
        return stages.index(stage * GROUPS + GROUP)
    else:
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
def await_stage(ring: Ring, turn: gl.tensor, tiling: Tiling, exists: gl.tensor = True) -> gl.tensor:
    stage = stage_of(turn, tiling)
    mbarrier.wait(ring.arrived.index(stage), _phase_of(turn, tiling), exists)
    return stage


@gluon.jit
def free_stage(ring: Ring, stage: gl.tensor) -> None:
    mbarrier.arrive(ring.freed.index(stage))
    if len(ring.freed_by_both):
        mbarrier.arrive(ring.freed_by_both[0].index(stage))
