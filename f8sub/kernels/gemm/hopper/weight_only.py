"""The weight-only product for many tokens. The weight is the tall operand, since only that may come from registers.

Each warp group decodes its 64 rows of codes to x's dtype, once for all the tile's tokens. While one group decodes,
the other has the tensor core. MX takes this way too: its scales change too often along K for a float8 MMA to pay.
"""

from ....core.hardware import Gpu
from ...launch import Launch
from ...operands import Epilogue, Experts, GemmDesc, Kernel, ScaleRows
from ...tiles import STEP, PipelineTile
from ..epilogue import Encoding
from .common import as_dtype, decoded_codes, first_scales, load_mx_word, mma_layout, mx_rows, scaled_by_mx
from .gluon_api import TmaView, gl, gluon, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from .pipeline import (
    Ring,
    allocate_ring,
    await_stage,
    begin_computing,
    end_computing,
    load,
    own_rows,
    pass_turn,
    take_turn,
)
from .schedule import (
    GROUP_ROWS,
    Extent,
    Tiling,
    count_tiles,
    extent_of,
    locate,
    program_count,
    shared_arguments,
    tiling_for,
    weight_view,
)
from .store import store_piece

_BLOCK = gl.constexpr(STEP)


@gluon.jit
def _compute(
    scaling: gl.tuple,
    mx: gl.tuple,
    out: tma.tensor_descriptor,
    epilogue: Epilogue,
    out_buffer: gl.shared_memory_descriptor,
    encoding: Encoding,
    ring: Ring,
    extent: Extent,
    tiling: Tiling,
    HAS_BLOCKS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = ring.wide.dtype
    MMA: gl.constexpr = mma_layout(tiling.piece, DTYPE)
    features = extent.features
    weight_scales, weight_grid, last_block = scaling
    begin_computing(GROUP)
    turn = 0
    counts = count_tiles(extent, tiling)
    for index in range(gl.program_id(0), counts[0] * counts[1], gl.num_programs(0)):
        tile = locate(index, counts, extent, tiling)
        first_feature = tile.feature + GROUP * GROUP_ROWS
        feature = first_feature + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, MMA))[:, None]
        if len(mx):
            row = first_feature + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, gl.DotOperandLayout(0, MMA, 2)))
        else:
            row = first_feature if HAS_BLOCKS else feature
        scales = first_scales(weight_scales + tile.scale_offset, weight_grid, row, features)
        scale = load_mx_word(scales, 0, mx[0]) if len(mx) else gl.load(scales)
        if epilogue.bias is not None:
            feature_bias = gl.load(epilogue.bias + feature, feature < features)
        totals = ()
        for _ in gl.static_range(tiling.pieces):
            totals += (gl.zeros((GROUP_ROWS, tiling.piece), gl.float32, MMA),)

        for first_step in range(0, tiling.steps, tiling.unroll):
            stages, pending = (), totals
            for substep in gl.static_range(tiling.unroll):  # Each step is decoded while the one before is multiplied.
                step = first_step + substep
                stages += (await_stage(ring, turn + step, tiling),)
                values = decoded_codes(own_rows(ring.tall, stages[-1], GROUP), MMA)
                if len(mx):
                    values, scale = scaled_by_mx(values, scale, DTYPE), load_mx_word(scales, step + 1, mx[0])
                elif HAS_BLOCKS:  # Rounded as `dequantize` rounds, which spares a second set of accumulators.
                    values = values.to(gl.float32) * scale
                    next_block = gl.minimum((step + 1) // (_BLOCK // tiling.step), last_block)
                    scale = gl.load(scales + next_block * weight_grid.k_stride)
                values = as_dtype(values, DTYPE)
                take_turn(GROUP)
                started = ()
                for piece in gl.static_range(tiling.pieces):
                    x = ring.wide.index(stages[-1] * tiling.pieces + piece).permute((1, 0))
                    started += (warpgroup_mma(values, x, pending[piece], is_async=True),)
                pass_turn(GROUP)
                pending = started
            totals = [warpgroup_mma_wait(0, (total,)) for total in pending]
            for substep in gl.static_range(tiling.unroll):
                mbarrier.arrive(ring.freed.index(stages[substep]))
        turn += tiling.steps

        for piece in gl.static_range(tiling.pieces):
            result = totals[piece] if HAS_BLOCKS or len(mx) else totals[piece] * scale
            if epilogue.bias is not None:
                result += feature_bias
            token = tile.token + piece * tiling.piece
            store_piece(
                out, out_buffer, result.permute((1, 0)), token, first_feature, tile, extent, epilogue, encoding, 0
            )
    end_computing(GROUP)


@gluon.jit(do_not_specialize=["tokens", "last_block"])
def weight_only_gemm(
    x: tma.tensor_descriptor,
    no_x_scales: None,
    weight: tma.tensor_descriptor,
    weight_scales: gl.tensor,
    out: tma.tensor_descriptor,
    routes: gl.tensor | None,
    epilogue: Epilogue,
    out_address: gl.tensor,
    tokens: gl.tensor,
    features: gl.tensor,
    experts: Experts,
    encoding: Encoding,
    weight_grid: ScaleRows,
    last_block: gl.tensor,
    mx: gl.tuple,
    tiling: Tiling,
    HAS_BLOCKS: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    ring = allocate_ring(weight, x, tiling)
    first_buffer = gl.allocate_shared_memory(out.dtype, [tiling.piece, GROUP_ROWS], out.layout)
    second_buffer = gl.allocate_shared_memory(out.dtype, [tiling.piece, GROUP_ROWS], out.layout)
    extent = extent_of(tokens, features, routes, experts, out_address)
    scales = weight_scales, weight_grid, last_block
    gl.warp_specialize(
        [
            (_compute, (scales, mx, out, epilogue, first_buffer, encoding, ring, extent, tiling, HAS_BLOCKS, 0)),
            (_compute, (scales, mx, out, epilogue, second_buffer, encoding, ring, extent, tiling, HAS_BLOCKS, 1)),
            (load, (weight, x, (), ring, extent, tiling, False)),
        ],
        [4, 1],
        [REGISTERS, 40],
    )


def plan_weight_only(desc: GemmDesc, tile: PipelineTile, gpu: Gpu) -> Kernel:
    x, weight, out_dtype = desc.x, desc.weight, desc.out.dtype
    stages = tile.stages((128 + 2 * tile.width) * tile.step, 128 * tile.piece * out_dtype.itemsize, gpu)
    launch = Launch(
        weight_only_gemm,
        program_count(desc, tile.width, 128, 1, gpu),
        gpu,
        warps=4,
        registers=tile.mean_registers,
        views={
            "x": TmaView(x.dtype, [x.rows, x.columns], list(x.strides), [tile.piece, tile.step]),
            "weight": weight_view(desc, [128, tile.step]),
            "out": TmaView(out_dtype, [x.rows, weight.rows], [weight.rows, 1], [tile.piece, 64]),
        },
        **shared_arguments(desc),
        mx=mx_rows(weight, x.columns, tile.step),
        last_block=(x.columns - 1) // STEP,
        tiling=tiling_for(tile, desc, stages, tokens_are_tall=False),
        HAS_BLOCKS=weight.has_blocks,
        REGISTERS=tile.registers,
    )
    description = f"warp-specialized kernel, {tile.width}×128 tiles"
    return Kernel(description, lambda *tensors: launch.run(*tensors, tensors[4]), tile.width)
