"""Our Hopper kernels, for the layouts that the copy engine can read and the usual grids."""

import torch

from ... import kernels
from ...kernels import Refused, tiles
from ..casts import CastPlan
from ..plans import Plan
from .description import Gemm
from .launches import cast_then, desc_after, plan_cast_of, plan_decoding_of, plan_transposing_of


def refusal(gemm: Gemm) -> str | None:
    recipe, operands, gpu, _ = gemm
    m, n, k = gemm.mnk
    if gpu is None or gpu.capability != 90:
        return "it needs compute capability 9.0"
    if reason := kernels.refusal(gpu, *gemm.code_dtypes) or kernels.gluon_failure():
        return reason
    if recipe.out_dtype == torch.float64 or gemm.x_dtype.itemsize > 2:
        return "it has no kernel for dense float32 or float64 operands"
    is_usual = gemm.has_one_scale_along_k or gemm.has_standard_blocks
    if not (_is_mx(gemm) if gemm.has_byte_scales else is_usual):
        return "it has no kernel for this scale grid"
    weight = operands.weight
    given = [weight] if recipe.cast else [weight, operands.x]
    if k % 16 or not all(map(_is_copyable, given)) or weight.stride(0) % weight.stride(-2):
        return "TMA needs rows that are contiguous and 16-byte aligned"
    weight_rows, scales = len(weight) * weight.stride(0) // weight.stride(-2), operands.weight_scale
    if max(m, n, k, weight_rows, m * -(-k // 128)) >= 1 << 28 or scales.stride(0) * len(scales) >= 1 << 30:
        return "it counts rows and scales in 32 bits"
    if _streams(gemm):
        return None
    if n * gemm.out_matrix.dtype.itemsize % 16 or (operands.out is not None and operands.out.data_ptr() % 16):
        return "TMA needs output rows that are 16-byte aligned"
    if recipe.output and recipe.output.k_block > 64 and (recipe.x_axes is None or gemm.has_byte_scales):
        return "where it decodes the weight, a warp group has only 64 features of an output group"
    return None


def _is_mx(gemm: Gemm) -> bool:
    """Whether the weight is MX with its scales in rows, and x is MX or stays dense."""
    weight, recipe = gemm.weight_matrix, gemm.recipe
    is_x_mx = recipe.cast.mx_rule is not None and recipe.x_axes == weight.axes if recipe.cast else gemm.x_matrix.is_mx
    return weight.is_mx and weight.scale_strides[1] == 1 and (recipe.x_axes is None or is_x_mx)


def _streams(gemm: Gemm) -> bool:
    gpu, has_blocks = gemm.gpu, gemm.weight_matrix.has_blocks
    return gpu is not None and gemm.experts is None and tiles.streams(*gemm.mnk, has_blocks, gpu)


def _is_copyable(matrix: torch.Tensor) -> bool:
    row_stride, column_stride = matrix.stride()[-2:]
    is_aligned = row_stride * matrix.element_size() % 16 == matrix.data_ptr() % 16 == 0
    return column_stride == 1 and row_stride >= matrix.shape[-1] and is_aligned


def _plan_x(gemm: Gemm) -> CastPlan | None:
    """Hopper has no MX instruction, so MX operands meet as bfloat16, which holds their values exactly."""
    recipe, scale, has_blocks = gemm.recipe, gemm.operands.x_scale, gemm.weight_matrix.has_blocks
    if recipe.cast or scale is None:
        return plan_cast_of(gemm, is_for_blocks=has_blocks, decodes=gemm.has_byte_scales)
    if gemm.has_byte_scales:
        return plan_decoding_of(gemm)
    needs_columns = has_blocks and not _streams(gemm)
    return plan_transposing_of(gemm) if needs_columns and not _is_copyable(scale.t()) else None


def plan(gemm: Gemm) -> Plan:
    from ...kernels.gemm.hopper.large_m import plan_large_m
    from ...kernels.gemm.hopper.small_m import plan_small_m
    from ...kernels.gemm.hopper.weight_only import plan_weight_only

    gpu = gemm.gpu
    if gpu is None:
        raise Refused(refusal(gemm))
    cast = _plan_x(gemm)
    desc = desc_after(cast, gemm)
    if _streams(gemm):
        kernel = plan_small_m(desc, tiles.for_small_m(desc, gpu), gpu)
    else:
        kernel = (plan_large_m if desc.x.axes else plan_weight_only)(desc, tiles.for_pipeline(desc, gpu), gpu)
    arithmetic = "float8 tensor cores" if desc.x.axes else "codes decoded in registers"
    return cast_then(gemm, cast, kernel._replace(description=f"{kernel.description}, {arithmetic}"))
