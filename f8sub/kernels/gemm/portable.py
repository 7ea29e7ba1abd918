"""x[M, K] · weight[N, K]ᵀ + bias, for any shape, strides and scale grid.

A program computes one output tile, walking K in steps that never cross a scale block. Both operands go through
the same code, each described by a `_Layout`, so the kernels for few and for many tokens differ only in their tiles.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...core.formats import MX_BLOCK, dtype_name
from ...core.hardware import Gpu
from .. import tiles
from ..launch import Launch, await_inputs, triton_dtype
from ..operands import Epilogue, Experts, GemmDesc, Kernel, Matrix, ScaleRows
from ..scaling import widened
from .epilogue import Encoding, encoding_of, finished, load_residual
from .routing import most_routes, read_route, route_count

# When an operand's scales are applied.
_NEVER = tl.constexpr(0)  # It is dense.
_AFTER_SUM = tl.constexpr(1)  # They do not change along K.
_EACH_STEP = tl.constexpr(2)  # They change between steps.
_EACH_ELEMENT = tl.constexpr(3)  # They change inside a step, so the operand is dequantized in registers.
_IN_TENSOR_CORE = tl.constexpr(4)  # Both operands are MX, on a card with an instruction for that.

_MX_BLOCK = tl.constexpr(MX_BLOCK)


class _Layout(NamedTuple):
    """An operand's strides and scale grid."""

    row_stride: int
    k_stride: int
    scales: ScaleRows
    k_block: tl.constexpr
    k_offset: int
    k_step: int
    scaling: tl.constexpr
    tile_shares_scales: tl.constexpr  # All rows of a tile lie in one block.


class _Walk(NamedTuple):
    """The way along K."""

    size: int
    lead: int  # Steps start this far before element 0, to fall on the blocks of a shard.
    step: tl.constexpr
    unroll: tl.constexpr
    is_ragged: tl.constexpr
    is_precise: tl.constexpr
    stages: tl.constexpr  # Named in the loop, the depth of the pipeline applies to scales as well as codes.


@triton.jit
def _row_scales(
    scales: tl.tensor, layout: _Layout, first_row: tl.tensor, rows: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """Pointers to the rows' first scales: a single one where the tile shares it."""
    if layout.scaling == _NEVER:
        return 0
    else:
        row = first_row if layout.tile_shares_scales else tl.minimum(rows, count - 1)
        return scales + (row * layout.scales.step + layout.scales.offset) // layout.scales.block * layout.scales.stride


@triton.jit
def _stored_scales_at(row_scales: tl.tensor, layout: _Layout, k: tl.tensor, walk: _Walk) -> tl.tensor:
    if walk.is_ragged:
        k = tl.minimum(tl.maximum(k, 0), walk.size - 1)
    cell = (k * layout.k_step + layout.k_offset) // layout.k_block
    return tl.load(row_scales + cell.to(tl.int64) * layout.scales.k_stride)


@triton.jit
def _scales_at(row_scales: tl.tensor, layout: _Layout, k: tl.tensor, walk: _Walk) -> tl.tensor:
    return widened(_stored_scales_at(row_scales, layout, k, walk))


@triton.jit
def _load_step(
    row_starts: tl.tensor,
    row_scales: tl.tensor,
    has_row: tl.tensor,
    layout: _Layout,
    k: tl.tensor,
    walk: _Walk,
    DECODE_TO: tl.constexpr,
) -> tl.tensor:
    inside = has_row & (k >= 0) & (k < walk.size) if walk.is_ragged else has_row
    tile = tl.load(row_starts + k.to(tl.int64) * layout.k_stride, inside, other=0.0)
    if tile.dtype == tl.uint8:
        tile = _decoded_e4m3(tile)
    if layout.scaling == _EACH_ELEMENT:
        tile = tile.to(tl.float32) * _scales_at(row_scales, layout, k, walk)
    if tl.bfloat16 == DECODE_TO and tile.dtype != DECODE_TO:
        tile = tile.to(tl.float32)  # The direct conversion runs at a quarter of the rate.
    return tile if DECODE_TO is None else tile.to(DECODE_TO)


@triton.jit
def _decoded_e4m3(raw: tl.tensor) -> tl.tensor:
    """For cards without the type. In float16's fields the bits mean code / 256; only NaN needs its own case."""
    magnitude = (raw & 0x7F).to(tl.uint16)
    bits = (raw & 0x80).to(tl.uint16) << 8 | tl.where(magnitude == 0x7F, 0xFF, magnitude) << 7
    return bits.to(tl.float16, bitcast=True) * 256


@triton.constexpr_function
def _mx_name(dtype: tl.dtype) -> str:
    return "e5m2" if dtype.is_fp8e5() else "e4m3"


@triton.jit
def _tile_product(
    tall: tl.tuple,
    tall_layout: _Layout,
    HEIGHT: tl.constexpr,
    wide: tl.tuple,
    wide_layout: _Layout,
    WIDTH: tl.constexpr,
    walk: _Walk,
    DECODE_TO: tl.constexpr,
) -> tl.tensor:
    """HEIGHT rows of one operand times WIDTH rows of the other, in float32."""
    a, a_scales, a_count, a_first = tall
    b, b_scales, b_count, b_first = wide
    a_rows = a_first + tl.arange(0, HEIGHT)[:, None]
    b_rows = b_first + tl.arange(0, WIDTH)[None, :]
    a_starts, b_starts = a + a_rows * tall_layout.row_stride, b + b_rows * wide_layout.row_stride
    a_row_scales = _row_scales(a_scales, tall_layout, a_first, a_rows, a_count)
    b_row_scales = _row_scales(b_scales, wide_layout, b_first, b_rows, b_count)

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in tl.range(
        -walk.lead, walk.size, walk.step * walk.unroll, num_stages=walk.stages if walk.stages else None
    ):
        for substep in tl.static_range(walk.unroll):
            first_k = start + substep * walk.step
            k = first_k + tl.arange(0, walk.step)
            a_tile = _load_step(a_starts, a_row_scales, a_rows < a_count, tall_layout, k[None, :], walk, DECODE_TO)
            b_tile = _load_step(b_starts, b_row_scales, b_rows < b_count, wide_layout, k[:, None], walk, DECODE_TO)
            if tall_layout.scaling == _IN_TENSOR_CORE:
                blocks = first_k + tl.arange(0, walk.step // _MX_BLOCK)[None, :] * _MX_BLOCK
                a_bytes = _stored_scales_at(a_row_scales, tall_layout, blocks, walk)
                b_bytes = _stored_scales_at(b_row_scales.reshape(WIDTH, 1), wide_layout, blocks, walk)
                total = tl.dot_scaled(
                    a_tile, a_bytes, _mx_name(a_tile.dtype), b_tile, b_bytes, _mx_name(b_tile.dtype), total
                )
            elif tall_layout.scaling == _EACH_STEP or wide_layout.scaling == _EACH_STEP:
                scale = 1.0
                if tall_layout.scaling == _EACH_STEP:
                    scale = _scales_at(a_row_scales, tall_layout, first_k, walk)
                if wide_layout.scaling == _EACH_STEP:
                    scale = scale * _scales_at(b_row_scales, wide_layout, first_k, walk)
                total += tl.dot(a_tile, b_tile, input_precision="ieee") * scale
            elif walk.is_precise and DECODE_TO is None:
                # Tensor cores keep about 14 bits when they sum float8 products, so each step is added in float32.
                # Without the limit, Triton would fold this addition back into the tensor core's accumulator.
                total += tl.dot(a_tile, b_tile, max_num_imprecise_acc=walk.step)
            else:
                total = tl.dot(a_tile, b_tile, total, input_precision="ieee")

    if tall_layout.scaling == _AFTER_SUM:
        total *= widened(tl.load(a_row_scales))
    if wide_layout.scaling == _AFTER_SUM:
        total *= widened(tl.load(b_row_scales))
    return total


@triton.jit(do_not_specialize=["tokens"])
def portable_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    routes: tl.tensor | None,
    epilogue: Epilogue,
    tokens: tl.tensor,
    features: tl.tensor,
    experts: Experts,
    encoding: Encoding,
    x_layout: _Layout,
    weight_layout: _Layout,
    walk: _Walk,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    WEIGHT_IS_TALL: tl.constexpr,
    DECODE_TO: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """One [TOKENS, FEATURES] tile of the output.

    A tensor-core instruction is 64 rows tall but may be narrow, and only its tall operand may come from registers.
    So the weight takes the tall side when there are few tokens to fill it, or when the weight is decoded.
    """
    await_inputs(DEPENDENT_LAUNCH)
    token_tiles = tl.cdiv(tokens, TOKENS) if routes is None else route_count(routes)
    if routes is not None:  # noqa: SIM102  # The first test is made when compiling.
        if tl.program_id(0) >= token_tiles * tl.cdiv(features, FEATURES):
            return
    token_tile, feature_tile = _tile_position(token_tiles, tl.cdiv(features, FEATURES))
    first_token, first_feature = token_tile.to(tl.int64) * TOKENS, feature_tile.to(tl.int64) * FEATURES
    if routes is not None:
        route = read_route(routes, token_tile)
        first_token, tokens = route.first.to(tl.int64), route.end
        weight += route.expert.to(tl.int64) * experts.stride
        weight_scales += route.expert.to(tl.int64) * experts.scale_stride

    x_rows, weight_rows = (x, x_scales, tokens, first_token), (weight, weight_scales, features, first_feature)
    if WEIGHT_IS_TALL:
        total = _tile_product(weight_rows, weight_layout, FEATURES, x_rows, x_layout, TOKENS, walk, DECODE_TO).trans()
    else:
        total = _tile_product(x_rows, x_layout, TOKENS, weight_rows, weight_layout, FEATURES, walk, DECODE_TO)

    token, column = first_token + tl.arange(0, TOKENS)[:, None], tl.arange(0, FEATURES)[None, :]
    feature = first_feature + column
    if epilogue.bias is not None:
        total += tl.load(epilogue.bias + feature, feature < features).to(tl.float32)
    residual = load_residual(epilogue, token, tokens, feature, features)
    DTYPE: tl.constexpr = out.dtype.element_ty
    result = finished(total, residual, token, tokens, first_feature, column, features, epilogue, encoding, DTYPE)
    tl.store(out + token * features + feature, result, (token < tokens) & (feature < features))


@triton.jit
def _tile_position(token_tiles: tl.tensor, feature_tiles: tl.tensor) -> tl.tuple:
    """Programs sweep the features in bands of token tiles, so that those running together share both operands in L2."""
    BAND: tl.constexpr = 8
    band, place = tl.program_id(0) // (BAND * feature_tiles), tl.program_id(0) % (BAND * feature_tiles)
    height = tl.minimum(token_tiles - band * BAND, BAND)
    return band * BAND + place % height, place // height


def plan_portable(desc: GemmDesc, dense_dtype: torch.dtype, gpu: Gpu | None) -> Kernel:
    """Codes on a grid too fine for float8 MMA are decoded to `dense_dtype`."""
    x, weight, experts, k = desc.x, desc.weight, desc.experts, desc.weight.columns
    scaled = [matrix.k_axis for matrix in (x, weight) if not matrix.k_axis.is_whole]
    longest_step = tiles.longest_step(scaled)
    is_float8 = x.axes is not None and longest_step is not None
    decode_to = None if is_float8 else dense_dtype
    is_native_mx = gpu is not None and gpu.has_mx and x.is_mx and weight.is_mx and len(scaled) == 2
    if is_native_mx:
        tile, along_k = tiles.NATIVE_MX, _IN_TENSOR_CORE
    else:
        tile = tiles.for_portable(desc, longest_step if scaled else k, decode_to, gpu)
        along_k = _EACH_ELEMENT if longest_step is None else _EACH_STEP
    lead = scaled[0].offset % tile.step if scaled and longest_step else 0
    is_ragged = lead != 0 or k % (tile.step * tile.unroll) != 0
    scale_stages = tile.stages if scaled and longest_step and x.rows <= tiles.FEW_TOKENS else 0
    token_tiles = most_routes(x.rows, experts.number, tile.tokens, 1) if experts else triton.cdiv(x.rows, tile.tokens)
    launch = Launch(
        portable_gemm,
        token_tiles * triton.cdiv(weight.rows, tile.features),
        gpu,
        warps=tile.warps,
        stages=tile.stages,
        tokens=x.rows,
        features=weight.rows,
        experts=experts,
        encoding=encoding_of(desc.out, desc.out_rule),
        x_layout=_layout(x, None if experts else tile.tokens, along_k),
        weight_layout=_layout(weight, tile.features, along_k),
        walk=_Walk(k, lead, *map(tl.constexpr, (tile.step, tile.unroll, is_ragged, desc.is_precise, scale_stages))),
        TOKENS=tile.tokens,
        FEATURES=tile.features,
        WEIGHT_IS_TALL=tile.weight_is_tall,
        DECODE_TO=decode_to and triton_dtype(decode_to),
    )
    as_bytes = gpu is not None and not gpu.has_float8 and weight.dtype == torch.float8_e4m3fn

    def run(x: torch.Tensor, x_scales: torch.Tensor | None, weight: torch.Tensor, *others: object) -> None:
        weight = weight.view(torch.uint8) if as_bytes else weight
        launch.run(x, x if x_scales is None else x_scales, weight, *others)

    kind = "few-token" if tile.tokens <= tiles.FEW_TOKENS and x.rows <= tiles.FEW_TOKENS else "general"
    arithmetic = f"codes decoded to {dtype_name(decode_to)} in registers" if decode_to else "float8 tensor cores"
    arithmetic = "MX tensor cores" if is_native_mx else arithmetic
    return Kernel(f"{kind} kernel, {tile.tokens}×{tile.features} tiles, {arithmetic}", run, tile.tokens)


def _layout(matrix: Matrix, tile_rows: int | None, scaling_along_k: tl.constexpr) -> _Layout:
    """`tile_rows` is None if tiles may start anywhere."""
    along_k, rows = matrix.k_axis, matrix.scale_rows
    scaling = _NEVER if matrix.axes is None else _AFTER_SUM if along_k.is_whole else scaling_along_k
    fits_blocks = tile_rows is not None and rows.step == 1 and rows.block % tile_rows == rows.offset % tile_rows == 0
    k_grid = tl.constexpr(along_k.block), along_k.offset, along_k.step
    return _Layout(*matrix.strides, rows, *k_grid, scaling, tl.constexpr(rows.step == 0 or fits_blocks))
