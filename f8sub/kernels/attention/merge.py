"""Merging attention over several sets of keys. A set's *mass* is the denominator of its softmax."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from ...core.hardware import Gpu
from ..launch import Launch, await_inputs
from . import tiles

LOWEST = tl.constexpr(-3e38)  # Stands for the maximum of nothing, since -inf minus -inf is NaN.


@triton.jit
def inverse(total: tl.tensor) -> tl.tensor:
    """Attention to no key at all gives zeros."""
    return 1 / tl.where(total == 0, 1.0, total)


@triton.jit
def shares_of(log_masses: tl.tensor) -> tl.tuple:
    """Each set's share of the mass along the first axis, and the log₂ of that mass."""
    peak = tl.maximum(tl.max(log_masses, 0), LOWEST)
    masses = tl.exp2(log_masses - tl.expand_dims(peak, 0))
    total = tl.sum(masses, 0)
    return masses * tl.expand_dims(inverse(total), 0), peak + tl.log2(total)


@triton.jit(do_not_specialize=["splits"])
def combine(
    partials: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SPLITS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program merges some columns of one head."""
    await_inputs(DEPENDENT_LAUNCH)  # Released sooner, the next kernel would crowd onto the SMs that have room.
    head, heads = tl.program_id(0) // (HEAD_SIZE // COLUMNS), tl.num_programs(0) // (HEAD_SIZE // COLUMNS)
    column = tl.program_id(0) % (HEAD_SIZE // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    split = tl.arange(0, SPLITS)[:, None]
    place = head * splits + split
    results = tl.load(partials + place * HEAD_SIZE + column[None, :], split < splits, other=0.0)
    log_masses = tl.load(partials + heads * splits * HEAD_SIZE + place, split < splits, other=-float("inf"))
    tl.store(out + head * HEAD_SIZE + column, tl.sum(results * shares_of(log_masses)[0], 0).to(out.dtype.element_ty))


def with_combine(attend: Launch, heads: int, head_size: int, splits: int, gpu: Gpu | None) -> Callable[..., None]:
    """Follow `attend`, whose last argument is its output, with the merging of its splits."""
    if splits == 1:
        return attend
    height, columns = tiles.for_combine(splits, head_size)
    programs = heads * head_size // columns
    merge = Launch(combine, programs, gpu, warps=4, splits=splits, SPLITS=height, HEAD_SIZE=head_size, COLUMNS=columns)

    def run(*tensors: torch.Tensor) -> None:
        *inputs, out = tensors
        partials = out.new_empty(heads * splits * (head_size + 1), dtype=torch.float32)
        attend.run(*inputs, partials)
        merge.run(partials, out)

    return run
