"""`torch._scaled_mm`, for the products that it is known to compute correctly."""

import threading
from typing import Any, Literal

import torch
import torch.nn.functional as F

from ... import _torch
from ...core import numerics
from ...core.hardware import Gpu, float8_refusal
from ...kernels import Refused, tiles
from ..plans import Plan
from .description import Gemm, MatrixAxes, Operands
from .launches import plan_cast_of

Scaling = Literal["tensor", "row", "block"]


class _Started(threading.local):
    """The devices on which this thread has run cuBLAS. Its start-up would spoil a graph capture."""

    def __init__(self) -> None:
        self.devices: set[torch.device] = set()


_started = _Started()


def _scaling(gemm: Gemm) -> Scaling | None:
    """The mode that holds both operands' grids, if one does."""
    x_axes, weight_axes = gemm.recipe.x_axes, gemm.recipe.weight_axes
    if x_axes is None:
        return None
    if gemm.has_one_scale_along_k:
        return "tensor" if x_axes[0].is_whole and weight_axes[0].cells(gemm.mnk[1]) == 1 else "row"
    return "block" if gemm.has_standard_blocks else None


def _k_padding(k: int, scaling: Scaling) -> int:
    """cuBLAS reads block scales in fours along K. torch does not pad them, and the result is then silently wrong."""
    if scaling == "block" and -(-k // 128) % 4:
        return -k % 512
    return -k % 16


def _writes_bfloat16_bits(gemm: Gemm, gpu: Gpu) -> bool:
    """torch hands row scales to cuBLAS only on Hopper with CUDA 12.9. A bias is never fused into a float32 output."""
    dtype, is_cublas = gemm.recipe.out_dtype, gpu.capability == 90 and gpu.runtime >= (12, 9)
    has_fused_bias = gemm.operands.epilogue.bias is not None and dtype != torch.float32
    return dtype != torch.bfloat16 and not has_fused_bias and not is_cublas and torch.__version__ < "2.14.1"


def refusal(gemm: Gemm) -> str | None:
    recipe, (x, _, weight, *_), gpu, _ = gemm
    m, n, k = gemm.mnk
    if gpu is None:
        return "it needs a CUDA or ROCm GPU"
    if reason := float8_refusal(gpu, *gemm.code_dtypes):
        return reason
    adds_to_float32 = gemm.operands.out is not None and recipe.out_dtype == torch.float32
    if gemm.experts or recipe.output or gemm.has_byte_scales or adds_to_float32:
        return "it is not used for grouped products, float8 outputs, MX scales or adding in place to float32"
    if (scaling := _scaling(gemm)) is None:
        return "it needs float8 activations" if recipe.x_axes is None else "it has no mode for this scale grid"
    if scaling == "block" and (gpu.capability != 90 or gpu.runtime < (12, 9)):
        return "its block mode needs compute capability 9.0 and CUDA 12.9"
    if recipe.out_dtype == torch.float64:
        return "it has no float64 output"
    if scaling == "row" and gpu.is_amd and recipe.out_dtype != torch.bfloat16:
        return "on ROCm its row mode writes only bfloat16"
    if scaling == "row" and not gpu.is_amd and _writes_bfloat16_bits(gemm, gpu):
        return "before torch 2.14.1 its CUTLASS row kernel writes bfloat16 into any output that has no bias"
    if not gpu.is_amd and set(gemm.code_dtypes) == {torch.float8_e5m2}:
        return "it cannot multiply e5m2 by e5m2"
    if n % 16:
        return f"N = {n} is no multiple of 16"
    if _k_padding(k, scaling) and not recipe.mm_config.pad_inner_dim:
        cause = "is no multiple of 16" if k % 16 else "is no multiple of four blocks, for which it is silently wrong"
        return f"K = {k} {cause}; pad_inner_dim=True would pad it"
    given = [weight] if recipe.cast else [weight, x]
    if any(codes.stride() != (k, 1) or codes.data_ptr() % 16 for codes in given):
        return "it needs contiguous codes that start on a 16-byte boundary; clone() a shard to get them"
    if scaling == "block" and m % 4 and not recipe.cast:
        return "its block mode needs a multiple of four tokens"
    if max(m * k, n * k, m * n) >= 1 << 31:
        return "it is not relied on past 2³¹ elements"
    return None


def is_fastest(gemm: Gemm) -> bool:
    """Whether it beats the Gluon kernels, as measured on an H100."""
    m, scaling = gemm.mnk[0], _scaling(gemm)
    is_fast_by_rows = scaling == "row" and gemm.recipe.mm_config.use_fast_accum
    if gemm.operands.epilogue.residual is not None:  # Adding it would take a pass of its own.
        return False
    return (scaling == "tensor" and tiles.FEW_TOKENS < m < 4096) or (is_fast_by_rows and m >= 512)


def plan(gemm: Gemm) -> Plan:
    recipe, device = gemm.recipe, gemm.operands.x.device
    m, n, k = gemm.mnk
    scaling, x_axes = _scaling(gemm), recipe.x_axes
    if scaling is None or x_axes is None:
        raise ValueError(refusal(gemm))
    padding = _k_padding(k, scaling)
    cast = plan_cast_of(gemm, is_for_blocks=scaling == "block")
    is_fast = recipe.mm_config.use_fast_accum and scaling != "block"

    def run(operands: Operands) -> torch.Tensor:
        x_scale: Any  # None only until the cast.
        x, x_scale, weight, weight_scale, (bias, residual, *_, factor), prologue = operands[:6]
        if device not in _started.devices:
            if torch.cuda.is_current_stream_capturing():
                raise Refused("cuBLAS cannot start during graph capture; make one call before capturing")
            _started.devices.add(device)
        fuses_bias = bias is not None and recipe.out_dtype != torch.float32
        if cast is not None:
            x, x_scale = cast.run(x, prologue, x_scale)
        if scaling == "row":
            x_scale, weight_scale = _per_row(x_scale, x, x_axes), _per_row(weight_scale, weight, recipe.weight_axes)
        if padding:
            x, weight = _padded(x, padding), _padded(weight, padding)
        if padding and scaling == "block":
            more = (0, -x_scale.shape[1] % 4)
            x_scale, weight_scale = F.pad(x_scale, more, value=1.0), F.pad(weight_scale, more, value=1.0)
        try:
            out = _torch.scaled_mm(
                x,
                weight.t(),
                _packed(x_scale.t()).t() if scaling == "block" else _packed(x_scale),
                _packed(weight_scale).view(1, n) if scaling == "row" else _packed(weight_scale).t(),
                bias=_packed(bias) if bias is not None and fuses_bias else None,
                out_dtype=recipe.out_dtype,
                use_fast_accum=is_fast,
            )
        except (RuntimeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            raise Refused(f"torch._scaled_mm refused it: {str(error).partition(chr(10))[0]}") from error
        out = out if len(out) == m else out[:m]
        out = out if bias is None or fuses_bias else out.add_(bias)
        out = out if factor is None else (out.float() * factor).to(out.dtype)
        target = out if operands.out is None else operands.out
        return out if residual is None else torch.add(out, residual.view(m, n), out=target)

    kernel = f"torch._scaled_mm with {scaling} scales" + (f", K padded to {k + padding}" if padding else "")
    return Plan(cast.then(kernel) if cast else kernel, run)


def _per_row(scale: torch.Tensor, codes: torch.Tensor, axes: MatrixAxes) -> torch.Tensor:
    if axes[0].is_per_element:
        return scale
    return numerics.spread(scale, codes.shape, axes).expand(len(codes), 1)


def _padded(codes: torch.Tensor, columns: int) -> torch.Tensor:
    return F.pad(codes.view(torch.uint8), (0, columns)).view(codes.dtype)


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous and 16-byte aligned, as cuBLAS assumes without checking. A shard's scales may be neither."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
