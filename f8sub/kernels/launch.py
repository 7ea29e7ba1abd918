"""Launching a kernel with little host time, and overlapping it with the kernel before."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..hardware import Gpu
from . import Refused


@triton.jit
def await_inputs(DEPENDENT_LAUNCH: tl.constexpr, FOLLOWS_OURS: tl.constexpr = False) -> None:
    """Every kernel's first statement. It lets the next kernel be set up while this one runs.

    The next kernel may start reading a weight at once, so it is released only when whoever wrote that has finished:
    after our wait, or straight away if the kernel that we follow has made the same wait.
    """
    if DEPENDENT_LAUNCH and FOLLOWS_OURS:
        gdc_launch_dependents()
        gdc_wait()
    elif DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()


class Launch:
    """A kernel with its grid and all but its leading tensor arguments bound.

    The first call goes through Triton's JIT, and later ones straight to the launcher that it built. They must
    therefore pass tensors of the same dtypes, device and 16-byte alignment.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        gpu: Gpu | None,
        *,
        warps: int,
        stages: int = 1,
        registers: int | None = None,
        **arguments: Any,
    ) -> None:
        self._options: dict[str, Any] = {"num_warps": warps, "num_stages": stages}
        if gpu is not None and gpu.has_dependent_launch:
            self._options |= {"launch_pdl": True, "maxnreg": registers}
        arguments["DEPENDENT_LAUNCH"] = "launch_pdl" in self._options
        self._kernel = kernel
        self._grid = (programs, 1, 1)
        self._arguments = [arguments[name] for name in kernel.arg_names if name in arguments]
        self._compiled: Any = None

    def __call__(self, device: int, *tensors: Any) -> None:
        compiled = self._compiled
        if compiled is not None and device == torch._C._cuda_getDevice():
            stream = torch._C._cuda_getCurrentRawStream(device)
            header = stream, compiled.function, compiled.packed_metadata, None, None, None  # No profiling hooks.
            compiled.run(*self._grid, *header, *tensors, *self._arguments)
            return
        with torch.cuda.device(device):  # Triton launches on the current device, wherever the tensors are.
            if device >= 0:
                self._compiled = self.compile(*tensors)
            self._kernel[self._grid](*tensors, *self._arguments, **self._options)

    def compile(self, *tensors: Any) -> Any:
        try:
            return self._kernel.warmup(*tensors, *self._arguments, grid=self._grid, **self._options)
        except Exception as error:  # Gluon is experimental: a later Triton may reject a kernel in any way.
            cause = str(error).strip().rpartition("\n")[2]
            raise Refused(
                f"{self._kernel.__name__} does not compile with Triton {triton.__version__}: {cause}"
            ) from error
