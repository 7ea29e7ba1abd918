"""Our portable kernels: any shape, any strides, any grid."""

from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import make_contiguous_strides_for

from .. import kernels
from ..kernels import tiles
from ..kernels.operands import Kernel, Problem
from ..numerics import PLAIN_RULE
from .allocation import allocator
from .casts import CastPlan, plan_cast_of
from .product import Operands, Plan, Product


def refusal(product: Product) -> str | None:
    if torch.float64 in (product.recipe.out_dtype, product.x_dtype):
        return "it has no float64 kernels"
    only_decodes = product.recipe.x_axes is None and product.recipe.output is None
    return kernels.refusal(product.gpu, *product.code_dtypes, only_decodes=only_decodes)


def is_faster(product: Product) -> bool:
    """Than `torch._scaled_mm`, where both can run."""
    return product.mnk[0] <= tiles.FEW_TOKENS


def plan(product: Product) -> Plan:
    from ..kernels.matmul import plan_matmul

    cast = plan_cast_of(product)
    problem = problem_after(cast, product)
    dense_dtype = product.recipe.out_dtype if problem.x.axes else problem.x.dtype
    return cast_then(product, cast, plan_matmul(problem, dense_dtype, product.gpu))


def problem_after(cast: CastPlan | None, product: Product) -> Problem:
    recipe = product.recipe
    return Problem(
        cast.codes if cast else product.x_matrix,
        product.weight_matrix,
        product.out_matrix,
        recipe.output.rule if recipe.output else PLAIN_RULE,
        product.experts,
        is_precise=not recipe.mm_config.use_fast_accum,
        follows_cast=cast is not None and cast.is_triton,
        adds_to_out=product.operands.total is not None,
    )


def cast_then(product: Product, cast: CastPlan | None, kernel: Kernel) -> Plan:
    """The plan that runs `cast`, if there is one, and directly afterwards `kernel`."""
    shape, launch, route = product.out_shape, kernel.launch, _plan_routing(product, kernel)
    new_output = allocator(
        shape, make_contiguous_strides_for(shape), product.out_matrix.dtype, product.operands.x.device
    )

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


def _plan_routing(product: Product, kernel: Kernel) -> Callable[..., tuple[torch.Tensor, Any]] | None:
    """What a grouped product does first: find its routes, and the scale that its cast takes."""
    from ..kernels.routing import plan_expert_scales, plan_routes

    (m, n, _), experts, cast, gpu = product.mnk, product.experts, product.recipe.cast, product.gpu
    if experts is None:
        return None
    find_routes = plan_routes(m, n, experts.number, kernel.tokens, kernel.alignment, gpu)
    if cast is None or not product.casts_by_expert:
        return lambda x, x_scale, offsets, out: (find_routes(offsets, out), x_scale)
    static_cells = 0 if product.operands.x_scale is None else product.operands.x_scale.shape[1]
    row_scales = plan_expert_scales(m, experts.number, static_cells, cast.rule, product.x_dtype, gpu)
    return lambda x, x_scale, offsets, out: (find_routes(offsets, out), row_scales(x, x_scale, offsets))
