"""Loading and saving diffusers' models."""

from torch import nn

from ...quantization import save_guard


def _update_quantizer_(model: nn.Module) -> None:
    try:
        from .quantizer import update_quantizer_  # It imports diffusers, which only now is sure to be there.
    except ImportError:  # `quantize_` also takes the models of releases that have no quantizers.
        return
    update_quantizer_(model)


save_guard.DIFFUSERS_LISTENERS.append(_update_quantizer_)
