"""Triton kernels on plain tensors. Only this file, `operands` and `tiles` import without Triton."""

import functools
import importlib
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from ..core.formats import FORMATS
from ..core.hardware import Gpu, float8_refusal

# Why a kernel does not compile, by its name and its tensors' dtypes. The sizes are left out, so that it is tried once.
FAILURES: dict[tuple[str, Hashable], str] = {}
only_compiles: ContextVar[bool] = ContextVar("only_compiles", default=False)
# For each kernel that is compiling ahead, what loads it afterwards.
awaited: ContextVar[dict[object, Callable[[], None]] | None] = ContextVar("awaited", default=None)


class Refused(RuntimeError):
    """A library turned down a plan that its backend took for valid. The next backend is then tried."""


@contextmanager
def compiling_only() -> Iterator[None]:
    """Inside it, new plans compile their kernels and launch none, so their results hold nothing."""
    token = only_compiles.set(True)
    try:
        yield
    finally:
        only_compiles.reset(token)


@contextmanager
def compiling_ahead() -> Iterator[None]:
    """As `compiling_only`, but the kernels compile side by side, each once, and the block waits for them at its end.

    Most of Triton's compiler releases the GIL. An error is left for the kernel's first launch to meet.
    """
    from triton import AsyncCompileMode

    loaders: dict[object, Callable[[], None]] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool, compiling_only():
        token = awaited.set(loaders)
        try:
            with AsyncCompileMode(pool, ignore_errors=True):
                yield
        finally:
            awaited.reset(token)
        for load in loaders.values():
            pool.submit(load)


def has_failed(*names: str) -> bool:
    return any(name in names for name, _ in FAILURES)


@functools.cache
def _import_failure(module: str) -> str | None:
    try:
        importlib.import_module(module, __name__)
    except (ImportError, AttributeError) as error:
        return str(error)
    return None


def gluon_failure() -> str | None:
    failure = _import_failure(".gemm.hopper.gluon_api")
    return failure and f"this Triton's Gluon cannot be used ({failure})"


@functools.cache
def slow_launch_reason() -> str | None:
    """The arguments of Triton's C launcher are private. Other releases go through its Python, which is slower."""
    if _import_failure("triton.language") or (triton_release() in ("3.6", "3.8", "3.9") and not torch.version.hip):
        return None
    return "f8sub knows the C launcher of Triton 3.6, 3.8 and 3.9 for CUDA, and no other"


def triton_release() -> str:
    import triton

    return ".".join(triton.__version__.split(".")[:2])


def refusal(gpu: Gpu | None, *code_dtypes: torch.dtype, only_decodes: bool = False) -> str | None:
    """Why no kernel can handle codes of these dtypes here, or None. Without a GPU, kernels need the interpreter."""
    if failure := _import_failure("triton.language"):
        return f"Triton cannot be imported ({failure}); install triton"
    if gpu is not None:
        return float8_refusal(gpu, *code_dtypes, only_decodes=only_decodes)
    from triton import knobs

    if not knobs.runtime.interpret or any(FORMATS[dtype].is_fnuz for dtype in code_dtypes):
        return "it needs a CUDA or ROCm GPU"
    return None
