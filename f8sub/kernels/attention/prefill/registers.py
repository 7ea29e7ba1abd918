"""What a warp group of the Hopper kernel does to a block in its registers. No score has to leave its thread."""

from ...gemm.hopper.gluon_api import gl, gluon
from . import operands
from .sample import HIDDEN

ROWS = gl.constexpr(64)
_PEAK_CODE = gl.constexpr(operands.PEAK_CODE)
# Four threads share two rows of an accumulator. Each keeps the running softmax of only one, which saves registers.
ONE_ROW_EACH = gl.constexpr(gl.DistributedLinearLayout([], [[8], [0], [1], [2], [4]], [[16], [32]], [], [64]))


@gluon.constexpr_function
def eight_channels_each(width: int) -> gl.DistributedLinearLayout:
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], *([0, far] for far in (32, 64) if far < width)]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def in_thread_order(result: gl.tensor, LAYOUT: gl.constexpr, RUN: gl.constexpr) -> gl.tensor:
    """Undo the order that the casts gave an operand's rows, by renaming registers. A thread then has RUN neighbours."""
    WIDTH: gl.constexpr = result.shape[1]
    result = result.reshape(ROWS, WIDTH // (4 * RUN), RUN // 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, WIDTH)
    return gl.convert_layout(result, LAYOUT, assert_trivial=True)


@gluon.jit
def causally_masked(scores: gl.tensor, reach: gl.tensor) -> gl.tensor:
    """`reach` is the last column that the first row sees."""
    if reach < scores.shape[1] - 1:
        last_seen = reach + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))[:, None]
        key = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        # Only two bits of a key depend on the thread. Apart from them, each comparison is with a constant.
        scores = gl.where(key & ~12 <= last_seen - (key & 12), scores, HIDDEN)
    return scores


@gluon.jit
def probabilities(scores: gl.tensor, peak: gl.tensor) -> gl.tensor:
    """Times float32's least number, a score rounds to an integer in its own bits. Packing clamps those at zero.

    NaN's bits saturate to e4m3's NaN.
    """
    TIMES_LEAST: gl.constexpr = "mul.rn.f32 $0, $1, 0f00000001;"
    TO_BITS: gl.constexpr = "fma.rn.f32 $0, $1, 0f00000001, $2;"
    PACK: gl.constexpr = (
        "{ .reg .b32 high; cvt.pack.sat.u8.s32.b32 high, $4, $3, 0; cvt.pack.sat.u8.s32.b32 $0, $2, $1, high; }"
    )
    offset = gl.inline_asm_elementwise(TIMES_LEAST, "=f,f", [_PEAK_CODE - peak], gl.float32, is_pure=True, pack=1)
    steps = gl.inline_asm_elementwise(TO_BITS, "=f,f,f", [scores, offset[:, None]], gl.float32, is_pure=True, pack=1)
    bits = steps.to(gl.int32, bitcast=True)
    return gl.inline_asm_elementwise(PACK, "=r,r,r,r,r", [bits], gl.float8e4nv, is_pure=False, pack=4)
