"""Handing an attention module's stored q, k and v scales to the cache, which transformers shows only its index.

Saved models name the hook, so it cannot move.
"""

from typing import Any

from torch import nn

from ..core.scheme import ATTENTION_PARTS
from .quantizer import Float8Quantizer

Quantizers = dict[str, Float8Quantizer]


class TakesScales:
    """A cache that is told, before each update, the layer's index and its quantizers."""

    offered: tuple[int | None, Quantizers] | None = None


def stored_quantizers(attention: nn.Module) -> Quantizers:
    children = {part: attention._modules.get(f"{part}_quantizer") for part in ATTENTION_PARTS}
    return {part: q for part, q in children.items() if isinstance(q, Float8Quantizer) and not q.spec.dynamic}


def offer_scales(attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, TakesScales):
            argument.offered = getattr(attention, "layer_idx", None), stored_quantizers(attention)


def update_hook_(attention: nn.Module) -> None:
    """Leave the module with the hook if it has stored scales, and else without it."""
    for key in [key for key, hook in attention._forward_pre_hooks.items() if hook is offer_scales]:
        del attention._forward_pre_hooks[key], attention._forward_pre_hooks_with_kwargs[key]
    if stored_quantizers(attention):
        attention.register_forward_pre_hook(offer_scales, with_kwargs=True)
