"""Running a row program and casting its result, with each input read once.

A program of the kernel holds one row in registers. The steps are a compile-time constant, so the loop over them unrolls
into straight code. A value is a tuple of equal *chunks*, or of one scalar. Widths such as 3072 and 15360 are then not
padded to a power of two, which would leave an activation too few instructions for each byte.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...core.hardware import Gpu
from ...core.rows import RowProgram, token_shape
from ..launch import Launch, await_inputs, triton_dtype
from ..prologues import gelu, gelu_tanh, sigmoid
from ..scaling import Rule, in_code_units, kernel_rule, magnitude_bits, scale_for
from ..tiles import RowTile


class _Step(NamedTuple):
    """See `rows.Step`. One that has a single operand names it twice."""

    op: tl.constexpr
    dtype: tl.constexpr
    width: tl.constexpr
    left: tl.constexpr
    right: tl.constexpr
    number: tl.constexpr
    in_pairs: tl.constexpr  # See `_rounded`. The compiler itself pairs the arithmetic of 16-bit operands.
    kept_in: tl.constexpr  # Which of the kept tensors takes it, or -1.


class _Part(NamedTuple):
    step: tl.constexpr
    start: tl.constexpr
    width: tl.constexpr


@triton.jit
def _columns(INDEX: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return INDEX * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def _load(
    x: tl.tensor, strides: tl.tuple, row: tl.tensor, sizes: tl.tuple, WIDTH: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """`strides` and `sizes` go from the inside out. The sizes lack those of the columns and of the outermost rows."""
    for dim in tl.static_range(len(sizes)):
        x += (row % sizes[dim]).to(tl.int64) * strides[1 + dim]
        row //= sizes[dim]
    x += row.to(tl.int64) * strides[1 + len(sizes)]
    chunks = ()
    if WIDTH == 1:
        chunks += (tl.load(x).to(tl.float32),)
    else:
        for index in tl.static_range((WIDTH + CHUNK - 1) // CHUNK):
            column = _columns(index, CHUNK)
            chunks += (tl.load(x + column.to(tl.int64) * strides[0], column < WIDTH, other=0.0).to(tl.float32),)
    return chunks


@triton.jit
def _store(start: tl.tensor, chunks: tl.tuple, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> None:
    for index in tl.static_range(len(chunks)):
        column = _columns(index, CHUNK)
        tl.store(start + column, chunks[index].to(start.dtype.element_ty), column < WIDTH)


@triton.jit
def _zero_padded(chunks: tl.tuple, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    padded = ()
    for index in tl.static_range(len(chunks)):
        padded += (tl.where(_columns(index, CHUNK) < WIDTH, chunks[index], 0.0),)
    return padded


@triton.jit
def _mean(chunks: tl.tuple, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    chunks = _zero_padded(chunks, WIDTH, CHUNK)
    total = chunks[0]
    for index in tl.static_range(1, len(chunks)):
        total += chunks[index]
    return tl.sum(total) / WIDTH


@triton.jit
def _pointwise(OP: tl.constexpr, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if OP == "add":
        x += y
    elif OP == "sub":
        x -= y
    elif OP == "mul":
        x *= y
    elif OP == "div":
        x /= y
    elif OP == "rsqrt":
        x = tl.rsqrt(x)
    elif OP == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif OP == "sigmoid":
        x = sigmoid(x)
    elif OP == "silu":
        x *= sigmoid(x)
    elif OP == "gelu":
        x = gelu(x)
    elif OP == "gelu_tanh":
        x = gelu_tanh(x)
    else:
        tl.static_assert(OP == "convert")
    return x


@triton.jit
def _each_chunk(OP: tl.constexpr, left: tl.tuple, right: tl.tuple) -> tl.tuple:
    chunks = ()
    for index in tl.static_range(len(left) if len(left) > len(right) else len(right)):
        chunks += (_pointwise(OP, left[index % len(left)], right[index % len(right)]),)
    return chunks


@triton.jit
def _rounded(x: tl.tensor, DTYPE: tl.constexpr, IN_PAIRS: tl.constexpr) -> tl.tensor:
    """One conversion to bfloat16 takes a turn in the slow unit for exponentials. A pair has its own instruction."""
    if IN_PAIRS:
        x = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, is_pure=True, pack=2)
    return x.to(DTYPE).to(tl.float32)


@triton.jit
def _row_scale(parts: tl.tuple, rule: Rule, CHUNK: tl.constexpr) -> tl.tensor:
    amax = tl.zeros((CHUNK,), tl.float32)
    for part in tl.static_range(len(parts)):
        for index in tl.static_range(len(parts[part])):
            amax = tl.maximum(amax, tl.abs(parts[part][index]), propagate_nan=tl.PropagateNan.ALL)
    return scale_for(tl.max(magnitude_bits(amax)), rule)


@triton.jit
def _by_groups(
    chunks: tl.tuple,
    scales: tl.tensor,
    stride: tl.tensor,
    part: _Part,
    rule: Rule,
    GROUP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """Stores the scales of a part's groups, and gives its values in their units."""
    GROUPS: tl.constexpr = CHUNK // GROUP
    scaled = ()
    for index in tl.static_range(len(chunks)):
        values, group = chunks[index].reshape(GROUPS, GROUP), _columns(index, GROUPS)[:, None]
        scale = scale_for(tl.max(magnitude_bits(values), 1, keep_dims=True), rule)
        tl.store(scales + (group + part.start // GROUP).to(tl.int64) * stride, scale, group * GROUP < part.width)
        scaled += (in_code_units(values, scale, rule, False).reshape(CHUNK),)
    return scaled


@triton.jit(do_not_specialize=["group_stride"])
def cast_rows(
    codes: tl.tensor,
    scales: tl.tensor,
    inputs: tl.tuple,
    kept: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    group_stride: tl.tensor,
    steps: tl.tuple,
    parts: tl.tuple,
    rule: Rule,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A GROUP of 0 is the whole row."""
    await_inputs(DEPENDENT_LAUNCH)
    # The last rows were written last, and the product reads the first rows first. So going backwards suits L2.
    row = tl.num_programs(0) - 1 - tl.program_id(0)
    values = ()
    for i in tl.static_range(STEPS):
        if steps[i].op == "input":
            chunks = _load(inputs[steps[i].number], strides[steps[i].number], row, sizes, steps[i].width, CHUNK)
        elif steps[i].op == "constant":
            chunks = (tl.full((), steps[i].number, tl.float32),)
        elif steps[i].op == "mean":
            chunks = (_mean(values[steps[i].left], steps[steps[i].left].width, CHUNK),)
        else:
            chunks = _each_chunk(steps[i].op, values[steps[i].left], values[steps[i].right])
        values += ([_rounded(chunk, steps[i].dtype, steps[i].in_pairs) for chunk in chunks],)
        if steps[i].kept_in >= 0:
            _store(kept[steps[i].kept_in] + row.to(tl.int64) * steps[i].width, values[i], steps[i].width, CHUNK)

    padded = [_zero_padded(values[part.step], part.width, CHUNK) for part in parts]
    if GROUP == 0:
        scale = _row_scale(padded, rule, CHUNK)
        tl.store(scales + row, scale)
    for i in tl.static_range(len(parts)):
        if GROUP == 0:
            scaled = [in_code_units(chunk, scale, rule, False) for chunk in padded[i]]
        else:
            scaled = _by_groups(padded[i], scales + row, group_stride, parts[i], rule, GROUP, CHUNK)
        _store(codes + row.to(tl.int64) * COLUMNS + parts[i].start, scaled, parts[i].width, CHUNK)


def _steps_of(program: RowProgram, gpu: Gpu | None) -> Iterator[_Step]:
    has_ptx = gpu is not None and not gpu.is_amd
    for index, (op, dtype, width, operands, number) in enumerate(program.steps):
        left, right = (operands * 2 or (0, 0))[:2]
        in_pairs = has_ptx and (op, dtype) == ("convert", torch.bfloat16) and width > 1
        kept_in = program.kept.index(index) if index in program.kept else -1
        yield _Step(*map(tl.constexpr, (op, triton_dtype(dtype), width, left, right, number, in_pairs, kept_in)))


def plan_rows(
    program: RowProgram, inputs: Sequence[torch.Tensor], group_stride: int, tile: RowTile, gpu: Gpu | None
) -> Launch:
    """A launch that takes (codes, scales, inputs, kept values). Scales are column-major, and other results dense."""
    shape, widths = token_shape(inputs), program.part_widths
    dims = [dim for dim in reversed(range(len(shape))) if shape[dim] > 1]
    all_strides = (given.expand(*shape, given.shape[-1] if given.dim() else 1).stride() for given in inputs)
    parts = ((step, sum(widths[:index]), widths[index]) for index, step in enumerate(program.parts))
    return Launch(
        cast_rows,
        shape.numel(),
        gpu,
        warps=tile.warps,
        keeps_roundings=True,
        strides=tuple(tuple(strides[dim] for dim in (-1, *(dims or [0]))) for strides in all_strides),
        sizes=tuple(shape[dim] for dim in dims[:-1]),
        group_stride=group_stride,
        steps=tuple(_steps_of(program, gpu)),
        parts=tuple(_Part(*map(tl.constexpr, part)) for part in parts),
        rule=kernel_rule(program.cast.rule, program.cast.dtype),
        STEPS=len(program.steps),
        COLUMNS=sum(widths),
        CHUNK=tile.chunk,
        GROUP=program.cast.k_block,
    )
