"""Float8KVCache under models with recurrent layers, against transformers' own cache with rounded keys and values."""

import copy
import pickle

import pytest
import torch
from models import decoder, token_ids
from transformers import DynamicCache

import f8sub
from f8sub import Float8KVCache, Float8Tensor

pytestmark = pytest.mark.usefixtures("without_gradients")
lengths = pytest.mark.parametrize("longest", [None, 40], ids=["growing", "preallocated"])

SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 8, "chunk_size": 8}
FALCON = {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
MODELS = {
    "qwen3_5_text": DELTA | {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2},
    "nemotron_h": MAMBA | {"num_hidden_layers": 4, "hybrid_override_pattern": "M-*M"},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": FALCON,  # Each layer has both kinds of state.
}
models = pytest.mark.parametrize("name", MODELS)


def hybrid(name):
    """In float64, so that rounding flips no code; and with large weights, so that every state matters."""
    return decoder(name, **SMALL | MODELS[name], initializer_range=0.2).double()


class Rounding(DynamicCache):
    def update(self, keys, values, index, *_, **__):
        return super().update(*(Float8Tensor.from_hp(states).dequantize() for states in (keys, values)), index)


def logits(model, cache, ids, chunks):
    return torch.cat([model(part, past_key_values=cache).logits for part in ids.split(chunks, 1)], 1)


def error(actual, expected):
    return (actual - expected).norm() / expected.norm()


def generate(model, ids, cache, **options):
    settings = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(ids, past_key_values=cache, **settings | options)


@pytest.mark.mostly_slow(quick=3)
@lengths
@models
def test_only_keys_and_values_are_rounded(name, longest):
    model, ids, chunks = hybrid(name), token_ids(12, batch=2), [9, 1, 1, 1]
    cache = Float8KVCache(model.config, longest)
    out = logits(model, cache, ids, chunks)
    assert error(out, logits(model, Rounding(config=model.config), ids, chunks)) < 1e-4
    assert error(out, logits(model, DynamicCache(config=model.config), ids, chunks)) > 1e-3
    assert type(cache.get_seq_length()) is int and cache.get_seq_length() == 12
    cache.reset()
    assert torch.equal(logits(model, cache, ids, chunks), out)


@pytest.mark.slow
@lengths
@models
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_from_a_padded_batch(name, longest, beams):
    model, ids = hybrid(name), token_ids(7, batch=2)
    options = {"attention_mask": (torch.arange(7) >= torch.tensor([[0], [3]])).long(), "num_beams": beams}
    expected = generate(model, ids, Rounding(config=model.config), **options)
    assert torch.equal(generate(model, ids, Float8KVCache(model.config, longest), **options), expected)


@pytest.mark.mostly_slow(quick=1)
@models
def test_copies_and_batch_changes_carry_the_recurrent_state(name):
    model, ids = hybrid(name), token_ids(8, batch=2)
    cache = Float8KVCache(model.config)
    model(ids[:, :7], past_key_values=cache)
    copied, pickled = copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))
    expected = model(ids[:, 7:], past_key_values=cache).logits
    assert torch.equal(model(ids[:, 7:], past_key_values=pickled).logits, expected)
    copied.batch_repeat_interleave(2)
    copied.batch_select_indices(torch.tensor([3, 0, 2]))
    assert error(model(ids[[1, 0, 1], 7:], past_key_values=copied).logits, expected[[1, 0, 1]]) < 1e-4


@pytest.mark.mostly_slow(quick=2)
@models
@pytest.mark.parametrize("is_recording", [False, True])
def test_a_crop_is_right_or_changes_nothing(name, is_recording):
    model, ids = hybrid(name), token_ids(9)
    expected, cache = logits(model, Float8KVCache(model.config), ids, [7, 1, 1]), Float8KVCache(model.config)
    model(ids[:, :7], past_key_values=cache)
    if is_recording:
        cache.activate_past_recording()
    model(ids[:, 7:8], past_key_values=cache)
    start = 7 if is_recording and cache.is_croppable else 8
    if start == 7:
        cache.crop(-1)
    else:
        with pytest.raises(RuntimeError, match="recurrent layer has not kept"):
            cache.crop(-1)
    assert error(logits(model, cache, ids[:, start:], 1), expected[:, start:]) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h"])
def test_stored_scales_reach_the_attention_layers(name):
    model, ids = hybrid(name).float(), token_ids(6)
    f8sub.quantize_(model, f8sub.Float8StaticConfig(attention="attn_head"))
    f8sub.calibrate_(model, [ids])
    cache = Float8KVCache(model.config)
    logits(model, cache, ids, [5, 1])
    attention = [module for module in model.modules() if hasattr(module, "k_quantizer")]
    assert attention and not cache._is_read_by_other_layers
    for module in attention:
        assert torch.equal(cache.layers[module.layer_idx].keys.scale[0, :, :1], module.k_quantizer.scale)


def test_an_overflow_is_refused_before_a_recurrent_layer_moves_on():
    model, ids = hybrid("qwen3_5_text"), token_ids(9)
    cache = Float8KVCache(model.config, 6)
    model(ids[:, :5], past_key_values=cache)
    untouched = copy.deepcopy(cache)
    with pytest.raises(ValueError, match="max_cache_len"):
        model(ids[:, 5:], past_key_values=cache)
    assert torch.equal(*(model(ids[:, 5:6], past_key_values=each).logits for each in (cache, untouched)))


def test_another_models_layers_are_refused():
    with pytest.raises(ValueError, match=r"Layer 0 .* has no keys"):
        decoder()(token_ids(3), past_key_values=Float8KVCache(hybrid("lfm2").config))


@pytest.mark.slow
def test_one_graph_serves_every_step():
    model, ids = hybrid("qwen3_5_text"), token_ids(9)
    expected, cache = logits(model, Float8KVCache(model.config, 16), ids, [6, 1, 1, 1]), Float8KVCache(model.config, 16)
    model(ids[:, :6], past_key_values=cache)
    graphs = []
    step = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert error(logits(step, cache, ids[:, 6:], 1), expected[:, 6:]) < 1e-4
    assert len(graphs) == 1
