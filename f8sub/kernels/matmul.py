"""x[M, K] · weight[N, K]ᵀ + bias, for any shape, strides and scale grid.

A program computes one output tile, walking K in steps that never cross a scale block. Both operands go through
the same code, each described by a `_Layout`, so the two kernels differ only in which one takes the wide side of
the tensor core and in the order of their tiles.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..formats import dtype_name
from ..grid import WHOLE, Axis
from ..hardware import Gpu
from . import tiles
from .launch import Launch, await_inputs

# When an operand's scales are applied.
_NEVER = tl.constexpr(0)  # It is dense.
_AFTER_SUM = tl.constexpr(1)  # They do not change along K.
_EACH_STEP = tl.constexpr(2)  # They change between steps.
_EACH_ELEMENT = tl.constexpr(3)  # They change inside a step, so the operand is dequantized in registers.

_TRITON_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class _Layout(NamedTuple):
    """An operand's strides and scale grid. An axis with one scale has step 0."""

    row_stride: int
    k_stride: int
    scale_row_stride: int
    scale_k_stride: int
    row_block: int
    row_offset: int
    row_step: int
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


@triton.jit
def _row_scales(
    scales: tl.tensor, layout: _Layout, first_row: tl.tensor, rows: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """Pointers to the rows' first scales: a single one where the tile shares it."""
    if layout.scaling == _NEVER:
        return 0
    else:
        row = first_row if layout.tile_shares_scales else tl.minimum(rows, count - 1)
        return scales + (row * layout.row_step + layout.row_offset) // layout.row_block * layout.scale_row_stride


@triton.jit
def _scales_at(row_scales: tl.tensor, layout: _Layout, k: tl.tensor, walk: _Walk) -> tl.tensor:
    if walk.is_ragged:
        k = tl.minimum(tl.maximum(k, 0), walk.size - 1)
    cell = (k * layout.k_step + layout.k_offset) // layout.k_block
    return tl.load(row_scales + cell.to(tl.int64) * layout.scale_k_stride)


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
    if layout.scaling == _EACH_ELEMENT:
        tile = tile.to(tl.float32) * _scales_at(row_scales, layout, k, walk)
    if DECODE_TO is not None:
        tile = tile.to(DECODE_TO)
    return tile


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
) -> tl.tuple:
    """HEIGHT rows of one operand times WIDTH rows of the other, in float32, with the rows' indices."""
    a, a_scales, a_count, a_first = tall
    b, b_scales, b_count, b_first = wide
    a_rows = a_first + tl.arange(0, HEIGHT)[:, None]
    b_rows = b_first + tl.arange(0, WIDTH)[None, :]
    a_starts, b_starts = a + a_rows * tall_layout.row_stride, b + b_rows * wide_layout.row_stride
    a_row_scales = _row_scales(a_scales, tall_layout, a_first, a_rows, a_count)
    b_row_scales = _row_scales(b_scales, wide_layout, b_first, b_rows, b_count)

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(-walk.lead, walk.size, walk.step * walk.unroll):
        for substep in tl.static_range(walk.unroll):
            first_k = start + substep * walk.step
            k = first_k + tl.arange(0, walk.step)
            a_tile = _load_step(a_starts, a_row_scales, a_rows < a_count, tall_layout, k[None, :], walk, DECODE_TO)
            b_tile = _load_step(b_starts, b_row_scales, b_rows < b_count, wide_layout, k[:, None], walk, DECODE_TO)
            if tall_layout.scaling == _EACH_STEP or wide_layout.scaling == _EACH_STEP:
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
        total *= tl.load(a_row_scales)
    if wide_layout.scaling == _AFTER_SUM:
        total *= tl.load(b_row_scales)
    return total, a_rows, b_rows


@triton.jit
def _store(
    out: tl.tensor,
    total: tl.tensor,
    bias: tl.tensor | None,
    token: tl.tensor,
    tokens: tl.tensor,
    feature: tl.tensor,
    features: tl.tensor,
) -> None:
    if bias is not None:
        total += tl.load(bias + feature, feature < features).to(tl.float32)
    tl.store(out + token * features + feature, total.to(out.dtype.element_ty), (token < tokens) & (feature < features))


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    tokens: tl.tensor,
    features: tl.tensor,
    x_layout: _Layout,
    weight_layout: _Layout,
    walk: _Walk,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    FEW_TOKENS: tl.constexpr,
    DECODE_TO: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """One [TOKENS, FEATURES] tile of the output.

    A tensor-core instruction is 64 rows tall but may be narrow. With FEW_TOKENS the weight therefore takes the
    tall side, and no work goes into padding tokens: the kernel then runs as fast as the weight can be read.
    """
    await_inputs(DEPENDENT_LAUNCH)
    token_tile, feature_tile = _tile_position(tl.cdiv(tokens, TOKENS), tl.cdiv(features, FEATURES))
    x_rows = (x, x_scales, tokens, token_tile.to(tl.int64) * TOKENS)
    weight_rows = (weight, weight_scales, features, feature_tile.to(tl.int64) * FEATURES)
    if FEW_TOKENS:
        total, feature, token = _tile_product(
            weight_rows, weight_layout, FEATURES, x_rows, x_layout, TOKENS, walk, DECODE_TO
        )
    else:
        total, token, feature = _tile_product(
            x_rows, x_layout, TOKENS, weight_rows, weight_layout, FEATURES, walk, DECODE_TO
        )
    _store(out, total, bias, token, tokens, feature, features)


@triton.jit
def _tile_position(token_tiles: tl.tensor, feature_tiles: tl.tensor) -> tl.tuple:
    """Programs sweep the features in bands of token tiles, so that those running together share both operands in L2."""
    BAND: tl.constexpr = 8
    band, place = tl.program_id(0) // (BAND * feature_tiles), tl.program_id(0) % (BAND * feature_tiles)
    height = tl.minimum(token_tiles - band * BAND, BAND)
    return band * BAND + place % height, place // height


class Matrix(NamedTuple):
    """What the kernel must know of an operand before it has the data. A dense one has no axes."""

    rows: int
    dtype: torch.dtype
    strides: tuple[int, ...]
    axes: tuple[Axis, Axis] | None = None
    scale_strides: tuple[int, ...] = (0, 0)


def plan_matmul(
    x: Matrix, weight: Matrix, k: int, out_dtype: torch.dtype, is_precise: bool, gpu: Gpu | None
) -> tuple[str, Launch]:
    """A description, and a launch that takes (x, x scales, weight, weight scales, contiguous bias, out).

    A dense x is passed as its own scales.
    """
    scaled = [matrix.axes[1] for matrix in (x, weight) if matrix.axes is not None and matrix.axes[1].cells(k) > 1]
    longest_step = tiles.longest_step(scaled)
    is_float8 = x.axes is not None and longest_step is not None
    decode_to = None if is_float8 else (out_dtype if x.axes else x.dtype)
    tile = tiles.for_matmul(
        x.rows, weight.rows, k, longest_step if scaled else None, decode_to, bool(scaled) and not longest_step, gpu
    )
    lead = scaled[0].offset % tile.step if scaled and longest_step else 0
    is_ragged = lead != 0 or k % (tile.step * tile.unroll) != 0
    launch = Launch(
        matmul,
        triton.cdiv(x.rows, tile.tokens) * triton.cdiv(weight.rows, tile.features),
        gpu,
        warps=tile.warps,
        stages=tile.stages,
        tokens=x.rows,
        features=weight.rows,
        x_layout=_layout(x, k, tile.tokens, longest_step is not None),
        weight_layout=_layout(weight, k, tile.features, longest_step is not None),
        walk=_Walk(k, lead, *map(tl.constexpr, (tile.step, tile.unroll, is_ragged, is_precise))),
        TOKENS=tile.tokens,
        FEATURES=tile.features,
        FEW_TOKENS=tile.has_few_tokens,
        DECODE_TO=decode_to and _TRITON_DTYPES[decode_to],
    )
    arithmetic = (
        "float8 tensor cores" if decode_to is None else f"codes decoded to {dtype_name(decode_to)} in registers"
    )
    kind = "few-token" if tile.has_few_tokens else "general"
    return f"{kind} kernel, {tile.tokens}×{tile.features}×{tile.step * tile.unroll} tiles, {arithmetic}", launch


def _layout(matrix: Matrix, k: int, tile_rows: int, steps_fit_blocks: bool) -> _Layout:
    one_scale = Axis(1, 0, 0)
    rows, along_k = matrix.axes or (Axis(WHOLE), Axis(WHOLE))
    if matrix.axes is None:
        scaling = _NEVER
    elif along_k.cells(k) == 1:
        scaling, along_k = _AFTER_SUM, one_scale
    else:
        scaling = _EACH_STEP if steps_fit_blocks else _EACH_ELEMENT
    tile_shares_scales = rows.step == 1 and rows.block % tile_rows == 0 and rows.offset % tile_rows == 0
    rows, along_k = (one_scale if axis.is_whole else axis for axis in (rows, along_k))
    return _Layout(
        *matrix.strides,
        *matrix.scale_strides,
        *rows[:3],
        tl.constexpr(along_k.block),
        along_k.offset,
        along_k.step,
        scaling,
        tl.constexpr(tile_shares_scales),
    )
