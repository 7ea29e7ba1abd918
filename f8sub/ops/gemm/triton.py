"""Our portable kernels: any shape, any strides, any grid."""

from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import make_contiguous_strides_for

from ... import kernels
from ...core.numerics import PLAIN_RULE
from ...kernels import tiles
from ...kernels.operands import GemmDesc, Kernel
from ..allocation import allocator
from ..casts import CastPlan, plan_cast_of
from .description import Gemm, Operands, Plan


def refusal(gemm: Gemm) -> str | None:
    if torch.float64 in (gemm.recipe.out_dtype, gemm.x_dtype):
        return "it has no float64 kernels"
    only_decodes = gemm.recipe.x_axes is None and gemm.recipe.output is None
    return kernels.refusal(gemm.gpu, *gemm.code_dtypes, only_decodes=only_decodes)


def is_faster(gemm: Gemm) -> bool:
    """Than `torch._scaled_mm`, where both can run."""
    return gemm.mnk[0] <= tiles.FEW_TOKENS


def plan(gemm: Gemm) -> Plan:
    from ...kernels.gemm.portable import plan_portable

    cast = plan_cast_of(gemm)
    desc = desc_after(cast, gemm)
    dense_dtype = gemm.recipe.out_dtype if desc.x.axes else desc.x.dtype
    return cast_then(gemm, cast, plan_portable(desc, dense_dtype, gemm.gpu))


def desc_after(cast: CastPlan | None, gemm: Gemm) -> GemmDesc:
    recipe = gemm.recipe
    return GemmDesc(
        cast.codes if cast else gemm.x_matrix,
        gemm.weight_matrix,
        gemm.out_matrix,
        recipe.output.rule if recipe.output else PLAIN_RULE,
        gemm.experts,
        is_precise=not recipe.mm_config.use_fast_accum,
        follows_cast=cast is not None and cast.is_triton,
        adds_to_out=gemm.operands.total is not None,
    )


def cast_then(gemm: Gemm, cast: CastPlan | None, kernel: Kernel) -> Plan:
    """The plan that runs `cast`, if there is one, and directly afterwards `kernel`."""
    shape, launch, route = gemm.out_shape, kernel.launch, _plan_routing(gemm, kernel)
    new_output = allocator(shape, make_contiguous_strides_for(shape), gemm.out_matrix.dtype, gemm.operands.x.device)

    def run(operands: Operands) -> torch.Tensor:
        x, x_scale, weight, weight_scale, bias, norm_weight, offsets, out_scale, given_scale, seed, total = operands
        bias = None if bias is None else bias.contiguous()
        out, routes = new_output() if total is None else total, None
        if route is not None:
            routes, x_scale = route(x, x_scale, offsets, out)
        if cast is not None:
            x, x_scale = cast.run(x, norm_weight, x_scale)
        launch(x, x_scale, weight, weight_scale, bias, out, routes, out_scale, given_scale, seed)
        return out

    return Plan(cast.then(kernel.description) if cast else kernel.description, run, keeps_token_shape=True)


def _plan_routing(gemm: Gemm, kernel: Kernel) -> Callable[..., tuple[torch.Tensor, Any]] | None:
    """What a grouped product does first: find its routes, and the scale that its cast takes."""
    from ...kernels.gemm.routing import plan_expert_scales, plan_routes

    (m, n, _), experts, cast, gpu = gemm.mnk, gemm.experts, gemm.recipe.cast, gemm.gpu
    if experts is None:
        return None
    find_routes = plan_routes(m, n, experts.number, kernel.tokens, kernel.alignment, gpu)
    if cast is None or not gemm.casts_by_expert:
        return lambda x, x_scale, offsets, out: (find_routes(offsets, out), x_scale)
    static_cells = 0 if gemm.operands.x_scale is None else gemm.operands.x_scale.shape[1]
    row_scales = plan_expert_scales(m, experts.number, static_cells, cast.rule, gemm.x_dtype, gpu)
    return lambda x, x_scale, offsets, out: (find_routes(offsets, out), row_scales(x, x_scale, offsets))
