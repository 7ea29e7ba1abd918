"""Launching a kernel with little host time, and overlapping it with the kernel before."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .._torch import current_raw_stream
from ..core.formats import E8M0, dtype_name
from ..core.hardware import Gpu
from . import FAILURES, Refused, awaited, only_compiles, slow_launch_reason, triton_release

_RELEASE = triton_release()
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


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor) -> None:
    """Ask for about `size` bytes to be brought into L2, from a 16-byte boundary. It needs Hopper, and four warps."""
    share = (size // (128 * 16) * 16).to(tl.int32)
    if share > 0:
        addresses = start.to(tl.int64) + tl.arange(0, 128).to(tl.int64) * share
        ASK: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; // $0"
        tl.inline_asm_elementwise(ASK, "=r,l,r", [addresses, share], tl.int32, is_pure=False, pack=1)


def _known_to_triton(given: Any) -> Any:
    if isinstance(given, tuple):
        return getattr(given, "_make", tuple)(map(_known_to_triton, given))
    return given.view(torch.uint8) if given is not None and given.dtype == E8M0 else given


def _dtypes(given: Any) -> object:
    return tuple(map(_dtypes, given)) if isinstance(given, tuple) else getattr(given, "dtype", None)


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, _TRITON_NAMES.get(dtype) or dtype_name(dtype))


class Launch:
    """A kernel with its grid and all but its leading arguments bound. It runs on the current device.

    The leading arguments are tensors, None, or tuples of those. The first `run` compiles the kernel, and later
    ones go straight to it. They must therefore pass tensors of the same dtypes, device and 16-byte alignment.

    A kernel that adds to a product which it has rounded to 16 bits needs `keeps_roundings`. Otherwise the compiler
    makes the two into one 16-bit FMA, which skips that rounding.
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
        keeps_roundings: bool = False,
        views: dict[str, View] | None = None,
        **arguments: Any,
    ) -> None:
        self._options: dict[str, Any] = {"num_warps": warps, "num_stages": stages}
        self._options["enable_fp_fusion"] = not keeps_roundings  # Triton 3.9 warns that its default will change.
        if gpu is not None and gpu.has_dependent_launch:
            self._options |= {"launch_pdl": True, "maxnreg": registers}
        arguments["DEPENDENT_LAUNCH"] = "launch_pdl" in self._options
        self._kernel, self._gpu = kernel, gpu
        self._grid = (programs, 1, 1)
        self._views = [(views or {}).get(name) for name in kernel.arg_names if name not in arguments]
        self._arguments = [arguments[name] for name in kernel.arg_names if name in arguments]
        self.run: Callable[..., None] = self._compile_and_run

    def __call__(self, *tensors: Any) -> None:
        self.run(*tensors)

    def _compile_and_run(self, *tensors: Any) -> None:
        if (loaders := awaited.get()) is not None:
            kernel = self._warm_up(tensors)
            loaders[kernel] = functools.partial(self._load, kernel, tensors[0].get_device())
        elif only_compiles.get():
            self.compile(*tensors)
        elif not tensors[0].is_cuda:
            self._kernel[self._grid](*self._all_arguments(tensors))  # In the interpreter.
        else:
            compiled = self.compile(*tensors)
            is_direct = not (
                slow_launch_reason() or compiled.run.profile_scratch_size or compiled.run.global_scratch_size
            )
            self.run = (self._past_the_wrappers if is_direct else self._past_the_jit)(compiled, tensors)
            self.run(*tensors)

    def _load(self, kernel: CompiledKernel | triton.FutureKernel, device: int) -> None:
        """Loading a kernel runs the C compiler for its launcher, which takes about as long as the kernel did."""
        with torch.cuda.device(device):
            (kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel)[self._grid]

    def compile(self, *tensors: Any) -> CompiledKernel:
        name = self._kernel.__name__
        if failure := FAILURES.get(variant := (name, _dtypes(tensors))):
            raise Refused(failure)
        try:
            compiled = self._warm_up(tensors)
        except Exception as error:  # Gluon is experimental: a later Triton may reject a kernel in any way.
            failure = f"{name} does not compile with Triton {triton.__version__}: {_cause(error)}"
            is_news, FAILURES[variant] = failure not in FAILURES.values(), failure
            if is_news:
                warnings.warn(f"f8sub falls back to a slower kernel, because {failure}", RuntimeWarning, stacklevel=2)
            raise Refused(failure) from error
        if compiled is not None and self._gpu is not None and compiled.metadata.shared > self._gpu.shared_memory:
            raise Refused(f"{name} needs {compiled.metadata.shared} bytes of shared memory, more than {self._gpu} has")
        return compiled

    def _warm_up(self, tensors: Sequence[object]) -> CompiledKernel | triton.FutureKernel:
        return self._kernel.warmup(*self._all_arguments(tensors), grid=self._grid, **self._options)

    def _all_arguments(self, tensors: Sequence[Any]) -> list[Any]:
        leading = [view(t) if view else _known_to_triton(t) for view, t in zip(self._views, tensors, strict=True)]
        return leading + self._arguments

    def _past_the_jit(self, compiled: CompiledKernel, first_tensors: Sequence[Any]) -> Callable[..., None]:
        run, device = compiled[self._grid], first_tensors[0].get_device()
        return lambda *tensors: run(*self._all_arguments(tensors), stream=current_raw_stream(device))

    def _past_the_wrappers(self, compiled: CompiledKernel, first_tensors: Sequence[Any]) -> Callable[..., None]:
        """Triton wraps its C launcher in Python that outlasts the launch, and encodes each descriptor anew."""
        from triton.backends.nvidia.driver import make_tensordesc_arg

        bound, device, is_flat = self._arguments, first_tensors[0].get_device(), _RELEASE == "3.6"
        launch, header = _c_launcher(compiled)
        programs = self._grid[0]
        encodings = ([meta] if is_flat else [meta, None] for meta in compiled.metadata.tensordesc_meta or ())
        described: list[Any] = [(i, view, next(encodings), {}) for i, view in enumerate(self._views) if view][::-1]
        plain = [i for i, given in enumerate(first_tensors) if isinstance(given, torch.Tensor)]
        nested = [i for i, t in enumerate(first_tensors) if isinstance(t, tuple) and any(p is not None for p in t)]

        def relaunch(*tensors: Any) -> None:
            leading = [*tensors]
            for index in plain:
                leading[index] = tensors[index].data_ptr()
            for index in nested:
                leading[index] = tuple([t if t is None else t.data_ptr() for t in tensors[index]])
            for index, view, encoding, by_address in described:  # From the last, since a descriptor has many fields.
                if (fields := by_address.get(leading[index])) is None:
                    if len(by_address) >= _MOST_DESCRIPTORS:
                        by_address.clear()
                    fields = by_address[leading[index]] = make_tensordesc_arg(view(tensors[index]), *encoding)
                leading[index : index + 1] = fields
            if is_flat:
                launch(programs, 1, 1, current_raw_stream(device), *header, *leading, *bound)
            else:
                launch(programs, 1, 1, current_raw_stream(device), *header, leading + bound)

        return relaunch


@functools.cache
def _c_launcher(compiled: CompiledKernel) -> tuple[Callable[..., None], tuple[object, ...]]:
    """The function, and its arguments after the stream: no cooperative grid, scratch memory or profiling hooks."""
    wrapper, launch = compiled.run, compiled.run.launch
    if inspect.isfunction(launch):  # It has been wrapped once more, for descriptors.
        launch = inspect.getclosurevars(launch).nonlocals["launcher"]
    start, metadata = (compiled.function, False, wrapper.launch_pdl), (compiled.packed_metadata, None, None, None)
    if _RELEASE == "3.6":
        return launch, (*start, None, None, *metadata)
    return launch, (*start, *metadata, None, None, wrapper.arg_annotations, wrapper.kernel_signature)


def _cause(error: BaseException) -> str:
    """Triton raises anew in each calling function, and only the innermost error says what is wrong."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
