"""Our Hopper kernels, for the layouts that the copy engine can read and the usual grids."""

import torch

from .. import kernels
from ..kernels import Refused, tiles
from .casts import plan_cast_of
from .product import Plan, Product
from .triton import cast_then


def refusal(product: Product) -> str | None:
    recipe, operands, gpu, _ = product
    m, n, k = product.mnk
    if gpu is None or gpu.capability != 90:
        return "it needs compute capability 9.0"
    if reason := kernels.refusal(gpu, *product.code_dtypes) or kernels.gluon_failure():
        return reason
    if recipe.out_dtype == torch.float64 or product.x_dtype.itemsize > 2:
        return "it has no kernel for dense float32 or float64 operands"
    if not product.has_one_scale_along_k and not product.has_standard_blocks:
        return "it has no kernel for this scale grid"
    given = [operands.weight] if recipe.cast else [operands.weight, operands.x]
    if k % 16 or not all(map(_is_copyable, given)):
        return "TMA needs rows that are contiguous and 16-byte aligned"
    if max(m, n, k, operands.weight_scale.stride(0) * n, m * -(-k // 128)) >= 1 << 28:
        return "it counts rows and scales in 32 bits"
    if tiles.streams(m, n, k, not product.has_one_scale_along_k, gpu):
        return None
    if n * recipe.out_dtype.itemsize % 16:
        return "TMA needs output rows that are 16-byte aligned"
    scale = None if recipe.cast else operands.x_scale
    if scale is not None and not product.has_one_scale_along_k and not _is_copyable(scale.t()):
        return "it needs given block scales to be column-major and 16-byte aligned"
    return None


def _is_copyable(matrix: torch.Tensor) -> bool:
    row_bytes = matrix.stride(0) * matrix.element_size()
    return (
        matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1] and row_bytes % 16 == matrix.data_ptr() % 16 == 0
    )


def plan(product: Product) -> Plan:
    from ..kernels.hopper.decoding import plan_decoding
    from ..kernels.hopper.stream import plan_stream
    from ..kernels.hopper.tiled import plan_tiled

    recipe, gpu = product.recipe, product.gpu
    if gpu is None:
        raise Refused(refusal(product))
    has_blocks = not product.has_one_scale_along_k
    cast = plan_cast_of(product, is_for_blocks=has_blocks)
    x, weight = cast.codes if cast else product.x_matrix, product.weight_matrix
    follows_cast = cast is not None and cast.is_triton
    arithmetic = "float8 tensor cores" if x.axes else "codes decoded in registers"
    if tiles.streams(*product.mnk, has_blocks, gpu):
        stream = tiles.for_stream(x, weight, gpu)
        kernel = f"streaming kernel, {stream.tokens}×{stream.height // stream.fold} tiles"
        launch = plan_stream(x, weight, stream, follows_cast, gpu)
    else:
        tile = tiles.for_pipeline(x, weight, not recipe.mm_config.use_fast_accum, gpu)
        if x.axes is None:
            kernel, launch = f"{tile.width}×128", plan_decoding(x, weight, recipe.out_dtype, tile, gpu)
        else:
            kernel, launch = f"128×{tile.width}", plan_tiled(x, weight, recipe.out_dtype, tile, follows_cast, gpu)
        kernel = f"warp-specialized kernel, {kernel} tiles"
    return cast_then(product, cast, f"{kernel}, {arithmetic}", launch)
