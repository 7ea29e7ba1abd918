"""Our own kernels: any shape, any strides, any grid."""

import torch

from .. import kernels
from ..kernels import tiles
from .casts import plan_cast
from .product import Plan, Product


def refusal(product: Product) -> str | None:
    if product.recipe.out_dtype == torch.float64:
        return "it has no float64 kernels"
    return kernels.refusal(product.gpu, *product.code_dtypes)


def is_faster(product: Product) -> bool:
    """Than `torch._scaled_mm`, where both can run."""
    return product.mnk[0] <= tiles.FEW_TOKENS


def plan(product: Product) -> Plan:
    from ..kernels.matmul import Matrix, plan_matmul

    recipe, (x, x_scale, weight, weight_scale, _), gpu = product
    m, n, k = product.mnk
    cast = None
    if recipe.x_axes is None:
        x_matrix = Matrix(m, x.dtype, x.stride())
    elif x_scale is not None:
        x_matrix = Matrix(m, x.dtype, x.stride(), recipe.x_axes, x_scale.stride())
    else:
        cast = plan_cast(x, recipe.x_axes, product.x_dtype, recipe.amax_bounds, gpu)
        x_matrix = Matrix(m, product.x_dtype, (k, 1), recipe.x_axes, cast.scale_strides)
    weight_matrix = Matrix(n, weight.dtype, weight.stride(), recipe.weight_axes, weight_scale.stride())
    is_precise = not recipe.mm_config.use_fast_accum
    kernel, launch = plan_matmul(x_matrix, weight_matrix, k, recipe.out_dtype, is_precise, gpu)

    def run(
        x: torch.Tensor,
        x_scale: torch.Tensor | None,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        bias = None if bias is None else bias.contiguous()
        if cast is not None:
            x, x_scale = cast.run(x)
        out = weight_scale.new_empty((m, n), dtype=recipe.out_dtype)
        launch(x, x if x_scale is None else x_scale, weight, weight_scale, bias, out)
        return out

    return Plan(kernel if cast is None else f"{cast.kernel}, then {kernel}", run)
