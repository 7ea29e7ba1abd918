"""Every Gluon name that the kernels use. What differs between Triton releases is settled here and nowhere else."""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

__all__ = [
    "TmaView",
    "barrier",
    "fence_async_shared",
    "gl",
    "gluon",
    "mbarrier",
    "rows_of",
    "tma",
    "tma_load",
    "tma_store",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]

# Each of these has a second name, which older releases use.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


@gluon.jit
def rows_of(table: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """An unswizzled matrix in shared memory, as rows that `index` can pick at run time."""
    return _reinterpret(table, table.dtype, table.shape, gl.SwizzledSharedLayout(1, 1, 1, [0]))


class TmaView:
    """How the copy engine sees a tensor. Reads past `shape` give zeros, and writes past it are dropped."""

    def __init__(self, dtype: torch.dtype, shape: list[int], strides: list[int], box: list[int]) -> None:
        swizzle = min(128, box[-1] * dtype.itemsize) if len(box) > 1 else 0
        layout = gl.NVMMASharedLayout(swizzle, 8 * dtype.itemsize, len(box))
        self._fields = vars(TensorDescriptor(torch.empty(0, dtype=dtype, device="meta"), shape, strides, box, layout))

    def __call__(self, tensor: torch.Tensor) -> Any:
        if tensor.is_cuda:  # Triton encodes it through the driver, which needs a context that a new thread lacks.
            torch.cuda.set_device(tensor.get_device())
        descriptor = object.__new__(TensorDescriptor)  # Its checks cost more host time than the launch.
        descriptor.__dict__ = self._fields | {"base": tensor}
        return descriptor
