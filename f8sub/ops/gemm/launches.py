"""The launches that make up a GEMM on our own kernels: routing for experts, the cast of x, and the kernel."""

from collections.abc import Callable
from typing import Any

import torch

from ..._torch import allocator
from ...core.grid import Axis
from ...core.numerics import PLAIN_RULE
from ...kernels.operands import GemmDesc, Kernel, PrologueInputs
from ..casts import CastPlan, plan_cast
from ..plans import Plan
from .description import Gemm, Operands


def plan_cast_of(gemm: Gemm, *, is_for_blocks: bool = False, decodes: bool = False) -> CastPlan | None:
    """Plan the cast of x, if it has one. A cast by expert is given a scale for each row."""
    recipe, by_expert = gemm.recipe, gemm.casts_by_expert
    if recipe.cast is None or recipe.x_axes is None:
        return None
    return plan_cast(
        gemm.operands.x,
        (Axis(1), recipe.x_axes[1]) if by_expert else recipe.x_axes,
        gemm.x_dtype,
        gemm.gpu,
        recipe.cast.rule,
        recipe.prologue,
        is_static=recipe.is_static or by_expert,
        is_static_by_row=by_expert,
        is_for_blocks=is_for_blocks,
        decodes=decodes,
    )


def plan_decoding_of(gemm: Gemm) -> CastPlan:
    """Make an x that arrives as MX codes into bfloat16, as a cast that `decodes` does."""
    from ...kernels.cast.activations import plan_decode_mx

    x = gemm.x_matrix
    dense, launch = x.dense(torch.bfloat16), plan_decode_mx(x, gemm.gpu)
    new_values = allocator(dense[:2], dense.dtype, gemm.operands.x.device)

    def run(codes: torch.Tensor, no_prologue: PrologueInputs, scales: torch.Tensor) -> tuple[torch.Tensor, None]:
        launch.run(codes, scales, values := new_values())
        return values, None

    return CastPlan("Triton decoding of x", True, dense, run)


def plan_transposing_of(gemm: Gemm) -> CastPlan:
    """Lay out the scales of an x that arrives as codes as a cast that `is_for_blocks` does."""
    x = gemm.x_matrix
    shape, strides = (x.rows + -x.rows % 4, x.k_axis.cells(x.columns)), (1, x.rows + -x.rows % 4)
    new_scales = allocator(shape, torch.float32, gemm.operands.x.device, strides)

    def run(
        codes: torch.Tensor, no_prologue: PrologueInputs, scales: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return codes, new_scales()[: x.rows].copy_(scales)

    return CastPlan("a copy of x's scales", False, x._replace(scale_strides=strides), run)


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
        has_residual=gemm.operands.epilogue.residual is not None,
    )


def cast_then(gemm: Gemm, cast: CastPlan | None, kernel: Kernel) -> Plan:
    """The plan runs `cast`, if there is one, and then `kernel`. It also takes a contiguous x of any shape."""
    launch, route, bias = kernel.launch, _plan_routing(gemm, kernel), gemm.operands.epilogue.bias
    new_output = allocator(gemm.out_shape, gemm.out_matrix.dtype, gemm.operands.x.device)
    packs_bias = bias is not None and not bias.is_contiguous()

    def run_gemm(operands: Operands) -> torch.Tensor:
        x, x_scale, weight, weight_scale, epilogue, prologue, offsets, out = operands
        if packs_bias:
            epilogue = epilogue._replace(bias=epilogue.bias.contiguous())  # type: ignore[union-attr]
        out, routes = new_output() if out is None else out, None
        if route is not None:
            routes, x_scale = route(x, x_scale, offsets, out)
        if cast is not None:
            x, x_scale = cast.run(x, prologue, x_scale)
        launch(x, x_scale, weight, weight_scale, out, routes, epilogue)
        return out

    return Plan(cast.then(kernel.description) if cast else kernel.description, run_gemm, has_our_kernels=True)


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
