"""The cast that a compiled graph's products share, with the row program that was folded into it."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._torch import allocator
from ..core import hardware, rows
from ..core.grid import WHOLE
from ..core.library import define
from ..core.rows import RowProgram, program_from_text, token_shape
from ..kernels import tiles
from . import casts, plans
from .plans import Candidate, Plan

Inputs = tuple[Tensor, ...]
Layout = tuple[tuple[int, ...], torch.dtype, tuple[int, ...] | None]  # With no strides, it is contiguous.


def tile_for(program: RowProgram) -> tiles.RowTile | None:
    return None if program.cast.token_block == WHOLE else tiles.for_rows(program.part_widths, program.cast.k_block)


def _layouts(program: RowProgram, inputs: Sequence[Tensor]) -> list[Layout]:
    """Of the codes, the scales and the kept values. Scales of groups lie as block products read them best."""
    shape, columns, cast = token_shape(inputs), sum(program.part_widths), program.cast
    tokens = math.prod(shape)  # Its `numel` would make symbolic sizes constant.
    if cast.k_block == WHOLE:
        scales: Layout = (1 if cast.token_block == WHOLE else tokens, 1), torch.float32, None
    else:
        scales = (tokens, -(-columns // cast.k_block)), torch.float32, (1, (tokens + 3) // 4 * 4)
    kept = (((*shape, program.steps[step].width), program.steps[step].dtype, None) for step in program.kept)
    return [((tokens, columns), cast.dtype, None), scales, *kept]


def _empty_results(program: RowProgram, inputs: Sequence[Tensor]) -> list[Tensor]:
    like = inputs[0]
    return [
        like.new_empty(shape, dtype=dtype) if strides is None else like.new_empty_strided(shape, strides, dtype=dtype)
        for shape, dtype, strides in _layouts(program, inputs)
    ]


def in_torch(program: RowProgram, inputs: Inputs) -> list[Tensor]:
    x, *kept = rows.evaluate(program, inputs)
    codes, scales = casts.cast(x, program.axes, program.cast.dtype, program.cast.rule)
    _, *others = _empty_results(program, inputs)
    return [codes, *map(Tensor.copy_, others, [scales, *kept])]


def plan_kernel(program: RowProgram, inputs: Inputs, tile: tiles.RowTile) -> Callable[[Inputs], list[Tensor]]:
    from ..kernels.cast.rows import plan_rows

    device, layouts = inputs[0].device, _layouts(program, inputs)
    allocators = [allocator(shape, dtype, device, strides) for shape, dtype, strides in layouts]
    launch = plan_rows(program, inputs, (layouts[1][2] or (0, 0))[1], tile, hardware.describe(device))

    def run(inputs: Inputs) -> list[Tensor]:
        codes, scales, *kept = results = [allocate() for allocate in allocators]
        launch.run(codes, scales, inputs, tuple(kept))
        return results

    return run


def _candidates(program: RowProgram, inputs: Inputs) -> Iterator[Candidate]:
    if tile := tile_for(program):
        refusal = plans.kernel_refusal(max(inputs, key=Tensor.numel), program.cast.dtype)
        yield Candidate("triton", refusal, lambda: Plan("one kernel", plan_kernel(program, inputs, tile), True))
    yield Candidate("reference", None, lambda: Plan("plain torch, then a cast", lambda given: in_torch(program, given)))


ROW_CAST = plans.Operation(_candidates, lambda inputs: "run the work that was folded into a cast")

cast_rows = define(
    "cast_rows(Tensor[] inputs, str program) -> Tensor[]",
    lambda inputs, program: plans.run(ROW_CAST, program_from_text(program), tuple(inputs)),
    lambda inputs, program: _empty_results(program_from_text(program), inputs),
)
