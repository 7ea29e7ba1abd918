"""The product whose result is a Float8Tensor."""

from typing import Any

import torch

from .. import ops
from ..core import hardware
from ..core.grid import WHOLE, Axis, Grid
from ..core.library import define
from ..core.specs import ActivationSpec, MxRule
from ..ops.gemm.description import as_rows
from ..ops.static_scale import for_format
from .dispatch import implements
from .float8_tensor import Float8Tensor, wrap
from .matmul import codes_and_scale, recipe_for, static_scale

# A tracer records this op, which Float8Tensor's dispatch turns into `linear_to_float8` on codes and scales.
project_to_float8 = define(
    "project_to_float8(Tensor x, Tensor weight, Tensor? bias, Tensor? scale, Tensor? seed, int group, "
    "ScalarType dtype, str? mx_rule) -> Tensor"
)


@implements(project_to_float8)
def _project_to_float8(
    op: Any,
    x: torch.Tensor,
    weight: Float8Tensor,
    bias: torch.Tensor | None,
    scale: torch.Tensor | None,
    seed: torch.Tensor | None,
    group: int,
    dtype: torch.dtype,
    mx_rule: MxRule | None,
) -> Float8Tensor:
    """With the given `scale`, or else one for each `group` features."""
    code_dtype, rows = hardware.dtype_on(weight.device, dtype), as_rows(x)
    token_block = 1 if scale is None else WHOLE
    output = ActivationSpec(code_dtype, token_block, int(group), is_static=scale is not None, mx_rule=mx_rule)
    recipe = recipe_for(rows, weight, x.dtype)._replace(output=output)
    rows, x_scale = codes_and_scale(rows)
    x_scale = static_scale(recipe, weight) if x_scale is None else x_scale
    scale = scale if scale is None else for_format(scale, dtype, code_dtype)
    codes, scales = ops.linear_to_float8(rows, x_scale, weight.qdata, weight.scale, bias, scale, seed, recipe.to_text())
    shape = (*x.shape[:-1], len(weight))
    grid = Grid((*[Axis(token_block)] * (x.dim() - 1), Axis(output.k_block, is_k=True)))
    return wrap(codes.view(shape), scales.view(grid.scale_shape(shape)), grid, x.dtype, None, weight.mm_config)
