"""Pieces that the Hopper kernels share."""

from ..operands import ScaleRows
from .gluon_api import gl, gluon, mbarrier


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
