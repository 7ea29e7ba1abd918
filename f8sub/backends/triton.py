"""Our portable kernels: any shape, any strides, any grid."""

from collections.abc import Callable

import torch
from torch._prims_common import make_contiguous_strides_for

from .. import kernels
from ..kernels import tiles
from .allocation import allocator
from .casts import CastPlan, plan_cast_of
from .product import Operands, Plan, Product


def refusal(product: Product) -> str | None:
    if torch.float64 in (product.recipe.out_dtype, product.x_dtype):
        return "it has no float64 kernels"
    return kernels.refusal(product.gpu, *product.code_dtypes, only_decodes=product.recipe.x_axes is None)


def is_faster(product: Product) -> bool:
    """Than `torch._scaled_mm`, where both can run."""
    return product.mnk[0] <= tiles.FEW_TOKENS


def plan(product: Product) -> Plan:
    from ..kernels.matmul import plan_matmul

    recipe, cast = product.recipe, plan_cast_of(product)
    x, is_precise = cast.codes if cast else product.x_matrix, not recipe.mm_config.use_fast_accum
    return cast_then(product, cast, *plan_matmul(x, product.weight_matrix, recipe.out_dtype, is_precise, product.gpu))


def cast_then(product: Product, cast: CastPlan | None, kernel: str, launch: Callable[..., None]) -> Plan:
    """The plan that runs `cast`, if there is one, and directly afterwards `launch`."""
    shape = product.out_shape
    new_output = allocator(
        shape, make_contiguous_strides_for(shape), product.recipe.out_dtype, product.operands.x.device
    )

    def run(operands: Operands) -> torch.Tensor:
        x, x_scale, weight, weight_scale, bias, norm_weight = operands
        bias = None if bias is None else bias.contiguous()
        if cast is not None:
            x, x_scale = cast.run(x, norm_weight, x_scale)
        out = new_output()
        launch(x, x_scale, weight, weight_scale, bias, out)
        return out

    return Plan(cast.then(kernel) if cast else kernel, run, keeps_token_shape=True)
