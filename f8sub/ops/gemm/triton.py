"""The backend of our portable kernels, which take any shape, strides and grid."""

import torch

from ... import kernels
from ...kernels import tiles
from ..plans import Plan
from .description import Gemm
from .launches import cast_then, desc_after, plan_cast_of


def refusal(gemm: Gemm) -> str | None:
    if torch.float64 in (gemm.recipe.out_dtype, gemm.x_dtype):
        return "it has no float64 kernels"
    only_decodes = gemm.recipe.x_axes is None and gemm.recipe.output is None
    return kernels.refusal(gemm.gpu, *gemm.code_dtypes, only_decodes=only_decodes)


def is_faster(gemm: Gemm) -> bool:
    """Whether it beats `torch._scaled_mm`, where both can run."""
    return gemm.mnk[0] <= tiles.FEW_TOKENS


def plan(gemm: Gemm) -> Plan:
    from ...kernels.gemm.portable import plan_portable

    cast = plan_cast_of(gemm)
    desc = desc_after(cast, gemm)
    dense_dtype = gemm.recipe.out_dtype if desc.x.axes else desc.x.dtype
    return cast_then(gemm, cast, plan_portable(desc, dense_dtype, gemm.gpu))
