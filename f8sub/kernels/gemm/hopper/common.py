"""Pieces that the Hopper kernels share."""

from typing import NamedTuple

from ....core.formats import MX_BLOCK
from ...operands import Matrix, ScaleRows
from ...scaling import widened
from .gluon_api import gl, gluon, mbarrier

_MX_BLOCK = gl.constexpr(MX_BLOCK)


@gluon.jit
def await_previous_kernel() -> None:
    """As `launch.await_inputs`: wait for everything before, then let the next kernel be set up."""
    gl.inline_asm_elementwise(
        "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, is_pure=False, pack=1
    )


@gluon.constexpr_function
def mma_layout(width: int, dtype: gl.dtype, warps: int = 4) -> gl.NVMMADistributedLayout:
    """An accumulator of `width` columns and 16 rows a warp, for operands of `dtype`."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, width, 256 // dtype.primitive_bitwidth])


@gluon.constexpr_function
def one_each(warps: int) -> gl.BlockedLayout:
    """A vector with one element a thread."""
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def multiply_add_now(first: gl.tensor, second: gl.tensor, addend: gl.tensor) -> gl.tensor:
    """It is pinned here. Put off until after the next MMA, it would need registers for two partial sums."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [first, second, addend], gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def end_basic_block(never_negative: gl.tensor) -> None:
    """A loop that never runs. ptxas moves no MMA and no wait across it, ahead of the additions that free registers."""
    LOOP: gl.constexpr = "{ .reg .pred p; setp.lt.s32 p, $1, 0; again: @p nanosleep.u32 0; @p bra.uni again; } // $0"
    gl.inline_asm_elementwise(LOOP, "=r,r", [never_negative], gl.int32, is_pure=False, pack=1)


@gluon.jit
def place_in_ring(turn: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    """A turn's stage, and the phase of its barriers. A signed remainder would take four more instructions."""
    turn = turn.to(gl.uint32)
    return (turn % STAGES).to(gl.int32), (turn // STAGES & 1).to(gl.int32)


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def first_scales(scales: gl.tensor, grid: ScaleRows, row: gl.tensor, rows: gl.tensor) -> gl.tensor:
    """Pointers to each row's first scale. Rows past the end repeat the last."""
    return scales + (gl.minimum(row, rows - 1) * grid.step + grid.offset) // grid.block * grid.stride


@gluon.jit
def decoded_codes(tile: gl.shared_memory_descriptor, ACCUMULATOR: gl.constexpr) -> gl.tensor:
    """A tile of codes as float16, in the registers from which a 16-bit MMA takes its tall operand."""
    return tile.load(gl.DotOperandLayout(0, ACCUMULATOR, 2)).to(gl.float16)


@gluon.jit
def as_dtype(values: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """By way of float32: the direct conversion from float16 to bfloat16 runs at a quarter of the rate."""
    return values if values.dtype == DTYPE else values.to(gl.float32).to(DTYPE)


class MxRows(NamedTuple):
    """How to read an MX weight's scale bytes. A thread needs those of two rows, a word of each for a step."""

    last_block: int
    per_step: gl.constexpr
    is_aligned: gl.constexpr  # A step's bytes are one load.


def mx_rows(weight: Matrix, depth: int, step: int) -> tuple[MxRows, ...]:
    """Empty unless the weight is MX."""
    per_step, blocks = step // MX_BLOCK, -(-depth // MX_BLOCK)
    is_aligned = blocks % per_step == weight.scale_alignment % per_step == 0
    return (MxRows(blocks - 1, gl.constexpr(per_step), gl.constexpr(is_aligned)),) if weight.is_mx else ()


@gluon.jit
def load_mx_word(rows: gl.tensor, step: gl.tensor, mx: MxRows) -> gl.tensor:
    """Steps past the end of K repeat the last scales, which meet zeros."""
    if mx.is_aligned:
        first = rows + gl.minimum(step * mx.per_step, mx.last_block + 1 - mx.per_step)
        word = gl.load(first.to(gl.pointer_type(gl.uint32 if mx.per_step == 4 else gl.uint16))).to(gl.uint32)
    else:
        word = gl.zeros_like(rows, dtype=gl.uint32)
        for block in gl.static_range(mx.per_step):
            word |= gl.load(rows + gl.minimum(step * mx.per_step + block, mx.last_block)).to(gl.uint32) << 8 * block
    return word


@gluon.jit
def scaled_by_mx(values: gl.tensor, word: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Each register's block is known when compiling, so a thread widens each byte once."""
    block = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout)) // _MX_BLOCK
    scale = widened(word & 0xFF)[:, None]
    for index in gl.static_range(1, values.shape[1] // _MX_BLOCK):
        scale = gl.where(block[None, :] == index, widened(word >> 8 * index & 0xFF)[:, None], scale)
    if DTYPE.is_bf16():  # It has float32's range, and multiplies two values at once.
        factors = [as_dtype(values, DTYPE), scale.to(DTYPE)]
        return gl.inline_asm_elementwise("mul.bf16x2 $0, $1, $2;", "=r,r,r", factors, gl.bfloat16, is_pure=True, pack=2)
    else:
        return values.to(gl.float32) * scale
