"""Launching a kernel with little host time, and overlapping it with the kernel before."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..core.formats import E8M0, dtype_name
from ..core.hardware import Gpu
from . import Refused

_MOST_DESCRIPTORS = 256  # A launch serves all layers of one shape.
_TRITON_NAMES = {
    torch.float8_e4m3fn: "float8e4nv",
    torch.float8_e4m3fnuz: "float8e4b8",
    torch.float8_e5m2: "float8e5",
    torch.float8_e5m2fnuz: "float8e5b16",
}

View = Callable[[torch.Tensor], Any]  # Makes a tensor into the descriptor that a kernel takes in its place.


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


def _known_to_triton(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return tensor.view(torch.uint8) if tensor is not None and tensor.dtype == E8M0 else tensor


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, _TRITON_NAMES.get(dtype) or dtype_name(dtype))


class Launch:
    """A kernel with its grid and all but its leading tensor arguments bound. It runs on the current device.

    The first `run` goes through Triton's JIT, and later ones straight to the launcher that it built. They must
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
        views: dict[str, View] | None = None,
        **arguments: Any,
    ) -> None:
        self._options: dict[str, Any] = {"num_warps": warps, "num_stages": stages}
        if gpu is not None and gpu.has_dependent_launch:
            self._options |= {"launch_pdl": True, "maxnreg": registers}
        arguments["DEPENDENT_LAUNCH"] = "launch_pdl" in self._options
        self._kernel, self._gpu = kernel, gpu
        self._grid = (programs, 1, 1)
        self._views = [(views or {}).get(name) for name in kernel.arg_names if name not in arguments]
        self._arguments = [arguments[name] for name in kernel.arg_names if name in arguments]

    def __call__(self, *tensors: Any) -> None:
        self.run(*tensors)

    def run(self, *tensors: Any) -> None:
        """On a GPU, it then replaces itself with a shortcut."""
        if not tensors[0].is_cuda:
            self._kernel[self._grid](*self._all_arguments(tensors))  # In the interpreter.
            return
        compiled = self.compile(*tensors)
        self._kernel[self._grid](*self._all_arguments(tensors), **self._options)
        is_known = triton.__version__.startswith("3.6.") and not torch.version.hip
        shortcut = self._past_the_wrappers if is_known and not compiled.run.profile_scratch_size else self._past_the_jit
        vars(self)["run"] = shortcut(compiled, tensors[0].get_device())

    def compile(self, *tensors: Any) -> Any:
        name = self._kernel.__name__
        try:
            compiled = self._kernel.warmup(*self._all_arguments(tensors), grid=self._grid, **self._options)
        except Exception as error:  # Gluon is experimental: a later Triton may reject a kernel in any way.
            cause = str(error).strip().rpartition("\n")[2]
            raise Refused(f"{name} does not compile with Triton {triton.__version__}: {cause}") from error
        if self._gpu is not None and compiled.metadata.shared > self._gpu.shared_memory:
            raise Refused(f"{name} needs {compiled.metadata.shared} bytes of shared memory, more than {self._gpu} has")
        return compiled

    def _all_arguments(self, tensors: Sequence[Any]) -> list[Any]:
        leading = [view(t) if view else _known_to_triton(t) for view, t in zip(self._views, tensors, strict=True)]
        return leading + self._arguments

    def _past_the_jit(self, compiled: Any, device: int) -> Callable[..., None]:
        run = compiled[self._grid]
        return lambda *tensors: run(*self._all_arguments(tensors), stream=torch._C._cuda_getCurrentRawStream(device))

    def _past_the_wrappers(self, compiled: Any, device: int) -> Callable[..., None]:
        """Triton 3.6 wraps its C launcher in Python that outlasts the launch, and encodes each descriptor anew."""
        from triton.backends.nvidia.driver import make_tensordesc_arg

        launcher, grid, bound = compiled.run, self._grid, self._arguments
        launch = inspect.getclosurevars(launcher.launch).nonlocals["launcher"] if any(self._views) else launcher.launch
        # No cooperative grid, scratch memory, launch metadata or profiling hooks.
        header = compiled.function, False, launcher.launch_pdl, None, None, compiled.packed_metadata, None, None, None
        encodings = iter(compiled.metadata.tensordesc_meta or ())
        slots: list[Any] = [view and (view, next(encodings), {}) for view in self._views]
        current_stream = torch._C._cuda_getCurrentRawStream
        described = [(index, *slot) for index, slot in reversed(list(enumerate(slots))) if slot]

        def relaunch(*tensors: Any) -> None:
            leading = [tensor if tensor is None else tensor.data_ptr() for tensor in tensors]
            for index, view, encoding, by_address in described:  # From the last, since a descriptor has many fields.
                if (fields := by_address.get(leading[index])) is None:
                    if len(by_address) >= _MOST_DESCRIPTORS:
                        by_address.clear()
                    fields = by_address[leading[index]] = make_tensordesc_arg(view(tensors[index]), encoding)
                leading[index : index + 1] = fields
            launch(*grid, current_stream(device), *header, *leading, *bound)

        return relaunch
