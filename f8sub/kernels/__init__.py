"""Triton kernels on plain tensors. Only this file and `tiles` import without Triton."""

import functools

import torch

from ..formats import FORMATS
from ..hardware import Gpu, float8_refusal


@functools.cache
def _import_failure() -> str | None:
    try:
        import triton.language  # noqa: F401
    except ImportError as error:
        return f"Triton cannot be imported ({error}); install triton"
    return None


def refusal(gpu: Gpu | None, *code_dtypes: torch.dtype) -> str | None:
    """Why no kernel can handle codes of these dtypes here, or None. Without a GPU, kernels need the interpreter."""
    if failure := _import_failure():
        return failure
    if gpu is not None:
        return float8_refusal(gpu, *code_dtypes)
    from triton import knobs

    if not knobs.runtime.interpret or any(FORMATS[dtype].is_fnuz for dtype in code_dtypes):
        return "it needs a CUDA or ROCm GPU"
    return None
