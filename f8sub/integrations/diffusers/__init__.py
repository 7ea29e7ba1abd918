"""Loading and saving diffusers' models."""

from torch import nn

from ...quantization import save_guard


def _update_quantizer_(model: nn.Module) -> None:
    from .quantizer import update_quantizer_  # It imports diffusers, which only now is sure to be there.

    update_quantizer_(model)


save_guard.DIFFUSERS_LISTENERS.append(_update_quantizer_)
