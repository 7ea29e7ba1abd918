"""`quantize_attention_` on diffusers' models."""

import copy
import io
import re
from pathlib import Path

import pytest
import torch
from attending import Seen, compiled, op_calls
from denoisers import FLUX, SETTINGS, WAN, denoise, denoiser, inputs_for
from support import assert_exact, relative_error

import f8sub
from f8sub import quantize_attention_
from f8sub.models import attention_processors

pytestmark = pytest.mark.usefixtures("without_gradients")

LONG = 8  # The models' texts have 5 tokens.


def switched(name=FLUX):
    model = denoiser(name)
    quantize_attention_(model, LONG)
    return model


def count_calls(model):
    with op_calls() as calls:
        denoise(model)
    return len(calls)


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize("name", SETTINGS)
def test_each_denoiser(device, name):
    model = denoiser(name).to(device, torch.bfloat16)
    expected, processors = denoise(model, device), model.attn_processors
    report = quantize_attention_(model, LONG)
    assert [f"{name}.processor" for name in report.switched] == list(processors) and not report.skipped
    with f8sub.verify(model, against="bf16") as checked:
        assert 0 < relative_error(denoise(model, device), expected) < 0.05
    to_text = [name for name in report.switched if name.endswith("attn2") and "Wan" in type(model).__name__]
    assert sorted(name for name, _ in checked.dense_attention) == sorted(f"attention in {name}" for name in to_text)
    assert len(checked.layers) == len(processors) - len(to_text) and model.attn_processors == processors

    f8sub.dequantize_(model)
    assert_exact(denoise(model, device), expected)
    assert not any(isinstance(module, attention_processors.SwitchedAttention) for module in model.modules())


def test_a_unet_with_a_padded_text(device):
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    sizes = {"block_out_channels": [32], "layers_per_block": 1, "cross_attention_dim": 32, "attention_head_dim": 2}
    model = pytest.importorskip("diffusers").UNet2DConditionModel(**blocks, **sizes).eval().to(device, torch.float16)
    image, text = (torch.randn(shape).to(device, torch.float16) for shape in [(2, 4, 4, 4), (2, 12, 32)])
    mask = torch.arange(12, device=device) < torch.tensor([[12], [4]], device=device)
    text[1, 4:] *= 5
    expected = model(image, 1, text, encoder_attention_mask=mask).sample
    quantize_attention_(model, LONG)
    with op_calls() as calls:
        assert 0 < relative_error(model(image, 1, text, encoder_attention_mask=mask).sample, expected) < 0.02
    assert calls == [Seen(16, 16, False, None), Seen(16, 12, True, None)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [FLUX, WAN, "SD3Transformer2DModel"])
def test_it_compiles_whole_with_float8_weights(device, name):
    model = denoiser(name, num_layers=1).to(device, torch.bfloat16)
    f8sub.quantize_(model, f8sub.Float8DynamicConfig(f8sub.PerRow()))
    quantize_attention_(model, LONG)
    with op_calls() as eager_calls:
        expected = denoise(model, device)
    with op_calls() as calls:
        out = compiled(model, "inductor" if device.type == "cuda" else "eager")(**inputs_for(model, device)).sample
    assert sorted(calls) == sorted(eager_calls) != []  # Inductor may reorder calls that do not depend on each other.
    assert relative_error(out, expected) <= 0.05 * out.is_cuda


def test_a_module_that_merely_holds_blocks():
    holder = torch.nn.ModuleDict({"block": denoiser().single_transformer_blocks[0]})
    assert quantize_attention_(holder, LONG).switched == ["block.attn"]
    with op_calls() as calls:
        holder["block"](torch.randn(1, 16, 32), torch.randn(1, 5, 32), torch.randn(1, 32))
    assert calls == [Seen(21, 21, False, None)]


def test_it_survives_copies_pickles_and_new_processors_and_is_not_saved(tmp_path):
    model, file = switched(), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for other in copy.deepcopy(model), torch.load(file, weights_only=False):
        assert_exact(denoise(other), denoise(model))
    model.save_pretrained(tmp_path)
    assert count_calls(type(model).from_pretrained(tmp_path)) == 0
    model.fuse_qkv_projections()
    model.set_attn_processor(type(model.transformer_blocks[0].attn.processor)())
    assert count_calls(model) == 2


def test_hooks_come_afterwards():
    from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

    model = denoiser()
    attention = add_hook_to_module(model.transformer_blocks[0].attn, ModelHook())
    assert "before you enable offloading" in quantize_attention_(model, LONG).skipped["transformer_blocks.0.attn"]
    remove_hook_from_module(attention)
    quantize_attention_(model, LONG)
    add_hook_to_module(attention, ModelHook())
    for enabled in True, False, True:
        quantize_attention_(model, LONG, enabled=enabled)
        assert count_calls(model) == 2 * enabled


def test_skip_layer_guidance_still_skips():
    from diffusers.hooks import LayerSkipConfig, apply_layer_skip

    model = denoiser()
    plain = copy.deepcopy(model)
    quantize_attention_(model.transformer_blocks, LONG)
    config = LayerSkipConfig([0], "transformer_blocks", skip_attention=False, skip_attention_scores=True, skip_ff=False)
    for twin in model, plain:
        twin.transformer_blocks[0].attn.is_cross_attention = False  # The hook asks, and Flux does not say.
        apply_layer_skip(twin, config)
    assert_exact(denoise(model), denoise(plain))


def test_processors_and_backends_without_sdpa_are_reported():
    from diffusers.models.attention_processor import Attention, AttnProcessor

    model, attention = denoiser(), Attention(32)
    model.transformer_blocks[0].attn.set_attention_backend("flex")
    model.single_transformer_blocks[0].attn.set_attention_backend("_native_math")
    report = quantize_attention_(model, LONG)
    assert "'flex'" in report.skipped["transformer_blocks.0.attn"] and len(report.switched) == 1

    quantize_attention_(attention, LONG)
    attention.set_processor(AttnProcessor())
    with pytest.warns(RuntimeWarning), f8sub.verify(attention) as checked:
        attention(torch.randn(1, 16, 32))
    assert "does not call SDPA" in checked.dense_attention[0][1]
    assert "AttnProcessor, does not call SDPA" in quantize_attention_(attention, LONG).skipped["Attention"]


def test_an_error_leaves_no_mode_behind():
    with torch.enable_grad(), pytest.raises(NotImplementedError, match="no_grad"):
        denoise(switched())
    assert count_calls(denoiser()) == 0


@pytest.mark.slow
def test_the_processors_without_sdpa_are_known():
    verdicts = {}
    for path in Path(pytest.importorskip("diffusers").__file__).parent.glob("models/**/*.py"):
        for text in path.read_text(encoding="utf-8").split("\nclass ")[1:]:
            if "Processor" in (name := re.match(r"\w*", text)[0]) and "def __call__" in text:
                processor = type(name, (), {"__module__": "diffusers.models"})
                calls_sdpa = "scaled_dot_product_attention(" in text or "dispatch_attention_fn(" in text
                verdicts[name] = attention_processors.uses_sdpa(processor) == calls_sdpa
    assert len(verdicts) > 50 and [name for name, is_right in verdicts.items() if not is_right] == []
