"""Calibration sees the q, k and v of transformers' attention modules, and leaves their results as they are."""

import inspect

import pytest
import torch
from models import decoder, gpt2, llava, mixture, t5, token_ids
from transformers import FalconConfig, FalconModel
from transformers.models.llama.modeling_llama import LlamaAttention

from f8sub import Float8SchemeConfig, Float8Spec, Float8StaticConfig, calibrate_, fuse_, quantize_
from f8sub.models.attention import is_attention, observing_attention

pytestmark = pytest.mark.usefixtures("without_gradients")
MODELS = {
    "sdpa": decoder,
    "eager": lambda: decoder(attn_implementation="eager"),
    "soft cap": lambda: decoder("gemma2", head_dim=32, attn_logit_softcapping=0.1, attn_implementation="eager"),
    "sinks": lambda: mixture("gpt_oss", head_dim=32),
    "gpt2": gpt2,
    "position bias": lambda: t5().encoder,
}


def attention_of(model):
    return {name: module for name, module in model.named_modules() if is_attention(module)}


def with_scales(model):
    quantize_(model, Float8SchemeConfig(input=Float8Spec("tensor"), targets=list(attention_of(model))))
    return model


@pytest.mark.parametrize("name", MODELS)
def test_an_observed_model_computes_what_it_did(name):
    model, inputs = MODELS[name](), (token_ids(9, batch=2), torch.arange(9) < torch.tensor([[9], [6]]))
    if name == "position bias":
        model.config._attn_implementation = "eager"
    expected, chosen = model(inputs[0], attention_mask=inputs[1])[0], model.config._attn_implementation
    with observing_attention(attention_of(model)):
        assert model.config._attn_implementation == chosen  # The model makes its masks by this name.
        torch.testing.assert_close(model(inputs[0], attention_mask=inputs[1])[0], expected)
    assert model.config._attn_implementation == chosen


def test_each_part_of_a_multimodal_model_keeps_its_implementation():
    model = llava()
    model.set_attn_implementation({"vision_config": "eager", "text_config": "sdpa"})
    quantize_(model, Float8SchemeConfig(input=Float8Spec("tensor"), targets="LlamaAttention"))
    vision, seen = model.config.vision_config, []
    model.register_forward_hook(lambda *_: seen.append(vision._attn_implementation))
    calibrate_(model, [token_ids(5)])
    assert seen == ["eager"] and model.config.text_config._attn_implementation == "sdpa"
    assert model.model.language_model.layers[1].self_attn.k_quantizer.is_set


def test_a_fused_model_is_observed():
    model = decoder()
    quantize_(model, Float8StaticConfig(attention="tensor"))
    fuse_(model)
    calibrate_(model, [token_ids(5)])
    assert model.model.layers[1].self_attn.k_quantizer.is_set and model.config._attn_implementation == "sdpa"


def test_a_subclass_that_calls_super_is_observed():
    class WrappedAttention(LlamaAttention):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    model = decoder()
    attention = model.model.layers[1].self_attn
    attention.__class__ = WrappedAttention
    calibrate_(with_scales(model), [token_ids(5)])
    assert attention.q_quantizer.scale > 0


def test_attention_that_never_calls_the_interface_is_refused_with_nothing_changed():
    class OwnAttention(LlamaAttention):
        def forward(self, hidden_states, **kwargs):
            return hidden_states, None

    model = decoder()
    first, own = (layer.self_attn for layer in model.model.layers)
    own.__class__ = OwnAttention
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn does not use transformers' attention interface"):
        calibrate_(with_scales(model), [token_ids(5)])
    assert not first.k_quantizer.is_set and model.config._attn_implementation == "sdpa" and not own._forward_hooks


def test_a_call_that_fails_leaves_the_implementation_as_it_was():
    model = decoder()
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: 1 / 0)
    with observing_attention(attention_of(model)):
        pytest.raises(ZeroDivisionError, model, token_ids(3))
        assert model.config._attn_implementation == "sdpa"


def test_a_look_alike_is_attention_only_in_releases_where_it_calls_the_interface():
    model = FalconModel(FalconConfig(num_hidden_layers=1, hidden_size=32, num_attention_heads=2, vocab_size=8))
    calls_interface = "ALL_ATTENTION_FUNCTIONS" in inspect.getsource(type(model.h[0].self_attention))
    assert is_attention(model.h[0].self_attention) == calls_interface


def test_attention_without_a_config_is_refused_before_it_is_quantized():
    model = decoder()
    del model.model.layers[1].self_attn.config
    with pytest.raises(ValueError, match="attention interface"):
        with_scales(model)
    assert not hasattr(model.model.layers[0].self_attn, "k_quantizer")
