"""The grouped product of a mixture of experts."""

from typing import Any

import torch

from .. import ops
from ..core.formats import check_dense_dtype
from .dispatch import implements, unsupported
from .float8_tensor import Float8Tensor
from .matmul import check_dtypes, codes_and_scale, recipe_for, static_scale

aten = torch.ops.aten


# transformers calls an op of its own where it expects torch's to refuse, as for a compiled model that is not bf16.
@implements(aten._grouped_mm.default, "transformers::grouped_mm_fallback")
def _grouped_mm(
    op: Any,
    x: torch.Tensor,
    experts: torch.Tensor,
    offsets: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """x[M, K] by experts[E, K, N]. Expert e takes the rows from `offsets[e - 1]` to `offsets[e]`."""
    if bias is not None:
        raise ValueError("A grouped product takes no bias, as in torch; add it to the result")
    if x.dim() == experts.dim() == 3 and offsets is None and out_dtype in (None, x.dtype):
        return torch.bmm(x, experts)
    if not isinstance(experts, Float8Tensor) or (x.dim(), experts.dim()) != (2, 3):
        raise unsupported("A grouped product other than x[M, K] by float8 experts[E, K, N]")
    if x.shape[1] != experts.shape[1] or len(experts) == 0:
        raise RuntimeError(f"Shapes {tuple(x.shape)} and {tuple(experts.shape)} cannot be multiplied")
    if offsets is None or offsets.shape != experts.shape[:1] or offsets.dtype not in (torch.int32, torch.int64):
        got = "None" if offsets is None else f"{offsets.dtype} of shape {tuple(offsets.shape)}"
        raise ValueError(
            f"offs must have an int32 for each of the {len(experts)} experts, where its rows end; got {got}"
        )
    check_dtypes(x, experts)
    check_dense_dtype(out_dtype or x.dtype, "out_dtype")
    weight: Any = experts.mT
    recipe = recipe_for(x, weight, out_dtype or x.dtype)
    x, x_scale = codes_and_scale(x)
    if (static := static_scale(recipe, weight)) is not None:
        x_scale = static.expand(len(weight), -1)
    return ops.grouped_linear(x, x_scale, *codes_and_scale(weight), offsets, recipe.to_text())
