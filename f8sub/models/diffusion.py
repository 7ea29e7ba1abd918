"""The layers of diffusers' transformers that stay dense. test/integrations/test_diffusers.py checks each row.

Only the attention and feed-forward layers of the repeated blocks meet every token. The others have no time to gain,
and an error in them reaches every token alike, at every step.
"""

from typing import NamedTuple

from torch import nn


class Denoiser(NamedTuple):
    blocks: tuple[str, ...]  # The children that hold the repeated blocks.
    modulation: tuple[str, ...] = ()  # A block's children that turn the timestep into scales, shifts and gates.


DENOISERS = {
    "FluxTransformer2DModel": Denoiser(
        ("transformer_blocks", "single_transformer_blocks"), ("norm", "norm1", "norm1_context")
    ),
    "Flux2Transformer2DModel": Denoiser(("transformer_blocks", "single_transformer_blocks")),
    "QwenImageTransformer2DModel": Denoiser(("transformer_blocks",), ("img_mod", "txt_mod")),
    "SD3Transformer2DModel": Denoiser(("transformer_blocks",), ("norm1", "norm1_context")),
    "WanTransformer3DModel": Denoiser(("blocks",)),
    "WanVACETransformer3DModel": Denoiser(("blocks", "vace_blocks")),
}


def dense_modules(model: nn.Module) -> dict[nn.Module, str]:
    """Each module that stays dense, with the reason. The denoiser may sit inside a wrapper."""
    reasons = {}
    for denoiser in model.modules():
        row = next((DENOISERS[base.__name__] for base in type(denoiser).__mro__ if base.__name__ in DENOISERS), None)
        if row is None:
            continue
        for name, module in denoiser.named_modules():
            child, *steps = (step for step in name.split(".") if step != "_orig_mod")
            if child not in row.blocks:
                reasons[module] = "outside the repeated blocks"
            elif len(steps) > 1 and steps[1] in row.modulation:
                reasons[module] = "modulation by the timestep"
    return reasons
