"""Small models of diffusers, one for each row of the table, and inputs for them."""

import pytest
import torch

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_TEXT = {"joint_attention_dim": 32}
_WAN = _HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64, "num_layers": 2}
_FLUX = _HEADS | _TEXT | {"in_channels": 16, "num_layers": 1, "num_single_layers": 1}

SETTINGS = {
    "FluxTransformer2DModel": _FLUX | {"pooled_projection_dim": 32, "axes_dims_rope": (4, 4, 8)},
    "Flux2Transformer2DModel": _FLUX | {"axes_dims_rope": (4, 4, 4, 4), "guidance_embeds": False},
    "QwenImageTransformer2DModel": _HEADS
    | _TEXT
    | {"in_channels": 16, "out_channels": 4, "num_layers": 2, "axes_dims_rope": (8, 4, 4)},
    "SD3Transformer2DModel": _HEADS
    | _TEXT
    | {"in_channels": 4, "out_channels": 4, "num_layers": 2, "caption_projection_dim": 32}
    | {"pooled_projection_dim": 32, "sample_size": 8, "pos_embed_max_size": 8, "dual_attention_layers": (0,)},
    "WanTransformer3DModel": _WAN | {"rope_max_seq_len": 32},
    "WanVACETransformer3DModel": _WAN | {"rope_max_seq_len": 32, "vace_layers": [0], "vace_in_channels": 4},
}
FLUX, WAN = "FluxTransformer2DModel", "WanTransformer3DModel"


def denoiser(name=FLUX, **options):
    diffusers = pytest.importorskip("diffusers")  # It takes seconds, which only the tests that need it should pay.

    return getattr(diffusers, name)(**SETTINGS[name] | options).eval()


def inputs_for(model, device="cpu"):
    generator, name = torch.Generator().manual_seed(1), type(model).__name__

    def values(*shape):
        return torch.randn(shape, generator=generator).to(device, model.dtype)

    inputs = {"encoder_hidden_states": values(2, 5, 32), "timestep": torch.tensor([0.3, 0.8], device=device)}
    if "pooled_projection_dim" in model.config:
        inputs["pooled_projections"] = values(2, 32)
    if name.startswith("Flux"):
        axes = len(model.config.axes_dims_rope)
        return inputs | {"hidden_states": values(2, 16, 16), "img_ids": values(16, axes), "txt_ids": values(5, axes)}
    if name.startswith("Qwen"):
        return inputs | {"hidden_states": values(2, 16, 16), "img_shapes": [(1, 4, 4)] * 2}
    if name.startswith("SD3"):
        return inputs | {"hidden_states": values(2, 4, 8, 8)}
    control = {"control_hidden_states": values(2, 4, 2, 4, 4)} if "VACE" in name else {}
    return inputs | control | {"hidden_states": values(2, 4, 2, 4, 4)}


def denoise(model, device="cpu"):
    return model(**inputs_for(model, device)).sample
