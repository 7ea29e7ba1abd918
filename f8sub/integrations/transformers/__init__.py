"""Loading, saving and caching for transformers' models."""

from torch import nn

from ...quantization import save_guard


def _update_quantizer_(model: nn.Module) -> None:
    try:
        from .quantizer import update_quantizer_  # It imports transformers, which only now is sure to be there.
    except ImportError:  # `quantize_` also takes the models of transformers 4, whose quantizers are of another kind.
        return
    update_quantizer_(model)


save_guard.LISTENERS.append(_update_quantizer_)
