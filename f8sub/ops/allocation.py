"""Allocating outputs with less host time than `torch.empty` takes."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]


def allocator(
    shape: tuple[int, ...], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """On a GPU this is Inductor's own allocation, which skips the dispatcher and uses the current device."""
    if device.type == "cuda":
        return functools.partial(_empty_strided_cuda, tuple(shape), tuple(strides), dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
