"""Norms that transformers keeps in float32, and whose float32 output the next layer cannot take."""

import torch
from torch import nn

# transformers 5.17 multiplies by the weight after the cast. 5.27 casts last, which is what the hook does.
_WIDENING = ("DeepseekV4RMSNorm",)


def update_norm_hooks_(model: nn.Module, is_wanted: bool) -> None:
    for norm in (module for module in model.modules() if type(module).__name__ in _WIDENING):
        for key in [key for key, hook in norm._forward_hooks.items() if hook is in_input_dtype]:
            del norm._forward_hooks[key]
        if is_wanted:
            norm.register_forward_hook(in_input_dtype)


def in_input_dtype(norm: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    """Saved models name this hook."""
    return output.to(inputs[0].dtype)
