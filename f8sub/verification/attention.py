"""What a call of float8 attention should have given, and which module made it."""

import torch
from torch import Tensor, nn

from ..ops.attention import prefill, prefill_reference
from ..ops.plans import Tensors
from ..sdpa import explain_op
from .calls import running_modules
from .weights import Layer, uncompiled


def why_op_stayed_dense(settings: prefill.Settings, tensors: Tensors) -> str | None:
    explanation = explain_op(settings, tensors)
    if explanation.backend != "sdpa":
        return None
    return (
        f"no float8 kernel takes it, because {explanation.passed_over['triton' if tensors[0].is_cuda else 'reference']}"
    )


def compared_prefill(settings: prefill.Settings, tensors: Tensors, out: Tensor, against: str) -> tuple[Tensor, Tensor]:
    """The actual and the expected output, with a row for each query."""
    query, key, value = (tensor.cpu() for tensor in tensors[:3])
    mask = None if tensors[3] is None else tensors[3].cpu()
    if against == "reference":
        expected = prefill_reference.attention(query, key, value, mask, *settings)
    else:
        wide = torch.promote_types(out.dtype, torch.float32)
        mask = mask if mask is None or mask.dtype == torch.bool else mask.to(wide)
        expected = prefill.dense(query.to(wide), key.to(wide), value.to(wide), mask, *settings).to(out.dtype)
    return _by_query(out.cpu()), _by_query(expected)


def _by_query(out: Tensor) -> Tensor:
    return out.transpose(1, 2).flatten(2).flatten(0, 1)


def attending_layer(model: nn.Module | None) -> Layer:
    """The innermost running module gives the name. A compiled graph and a fused prompt call none of their own."""
    running = running_modules()
    for root in [*([] if model is None else [model]), *running[:1]] if running else ():
        path = next((uncompiled(name) for name, module in root.named_modules() if module is running[-1]), None)
        if path is not None:
            kind = "" if root is model else type(getattr(root, "_orig_mod", root)).__name__
            place = f"{kind}.{path}".strip(".")
            return Layer(f"attention in {place}" if place else "attention", id(root))
    return Layer("attention")
