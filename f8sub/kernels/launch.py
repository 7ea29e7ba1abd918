"""Launching a kernel with little host time, and overlapping it with the kernel before."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..hardware import Gpu


@triton.jit
def await_inputs(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """Every kernel's first statement. It lets the next kernel be set up while this one runs.

    The order matters: releasing the next kernel before waiting would let it start beside the one before this.
    """
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()


class Launch:
    """A kernel with its grid and all but its leading tensor arguments bound.

    The first call goes through Triton's JIT, and later ones straight to the kernel that it compiled. They must
    therefore pass tensors of the same dtypes, device and 16-byte alignment.
    """

    def __init__(self, kernel: Any, programs: int, gpu: Gpu | None, *, warps: int, stages: int = 1, **arguments: Any):
        is_dependent = gpu is not None and gpu.has_dependent_launch
        arguments["DEPENDENT_LAUNCH"] = is_dependent
        self._kernel = kernel
        self._grid = (programs, 1, 1)
        self._arguments = [arguments[name] for name in kernel.arg_names[-len(arguments) :]]
        self._options = {"num_warps": warps, "num_stages": stages} | ({"launch_pdl": True} if is_dependent else {})
        self._compiled: Callable[..., None] | None = None

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        device = tensors[0].get_device()  # type: ignore[union-attr]
        if self._compiled is not None and device == torch._C._cuda_getDevice():
            self._compiled(*tensors, *self._arguments, stream=torch._C._cuda_getCurrentRawStream(device))
            return
        with torch.cuda.device(device):  # Triton launches on the current device, wherever the tensors are.
            compiled = self._kernel[self._grid](*tensors, *self._arguments, **self._options)
            if device >= 0:
                self._compiled = compiled[self._grid]
