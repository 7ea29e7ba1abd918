"""Triton kernels on plain tensors. Only this file, `operands` and `tiles` import without Triton."""

import functools
import importlib

import torch

from ..core.formats import FORMATS
from ..core.hardware import Gpu, float8_refusal


class Refused(RuntimeError):
    """A library turned down a plan that its backend took for valid. The next backend is then tried."""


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
