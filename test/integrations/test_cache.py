"""Float8KVCache under transformers' models, against a dense cache that rounds as it should."""

import copy
import gc
import io
import os
from pathlib import Path

import pytest
import torch
import transformers
from models import decoder, gpt2, t5, token_ids
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CompileConfig, DynamicCache

import f8sub
from f8sub import Float8KVCache, Float8StaticConfig, Float8Tensor, PerRow
from f8sub.nn.quantizer import quantizers_of

pytestmark = pytest.mark.usefixtures("without_gradients")
lengths = pytest.mark.parametrize("longest", [None, 64], ids=["growing", "preallocated"])

MIXED = {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}
SHARED = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
SHARED |= {"sliding_window": 8, "head_dim": 32, "vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 8}
GLOBAL_HEADS = {"global_head_dim": 64, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
MODELS = {
    "llama": decoder,
    "sliding": lambda: decoder("mistral", sliding_window=8),
    "mixed": lambda: decoder("qwen2", **MIXED),
    "gemma3": lambda: decoder("gemma3_text", head_dim=32, sliding_window=8),
    "gemma3n": lambda: decoder("gemma3n_text", **SHARED, activation_sparsity_pattern=[0.0] * 4),
    "gemma4": lambda: decoder("gemma4_text", **SHARED, **GLOBAL_HEADS),
    "phi3": lambda: decoder("phi3"),
    "neox": lambda: decoder("gpt_neox"),
    "gpt2": gpt2,
}


def sharp(name="llama"):
    """In float64, so that rounding flips no code; and with attention that depends on the keys."""
    model = MODELS[name]().double()
    for key, parameter in model.named_parameters():
        if parameter.dim() == 2 and ("attn" in key or "attention" in key):
            parameter *= 4
    return model


class Rounding(DynamicCache):
    def __init__(self, rounded=lambda states, *_: Float8Tensor.from_hp(states).dequantize()):
        super().__init__()
        self.rounded = rounded

    def update(self, keys, values, index, *_, **__):
        return super().update(self.rounded(keys, "k", index), self.rounded(values, "v", index), index)


class DecodeRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.read = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.f8sub.decode.default:
            self.read.append(args[1].data_ptr())
        return func(*args, **kwargs or {})


def logits(model, cache, ids, chunks):
    return torch.cat([model(part, past_key_values=cache).logits for part in ids.split(chunks, 1)], 1)


def assert_same(actual, expected, tolerance=1e-4):
    assert (actual - expected).norm() <= tolerance * expected.norm()


def generate(model, ids, cache, **options):
    settings = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    options = {"attention_mask": torch.ones_like(ids)} | settings | options
    return model.generate(ids, past_key_values=cache, **options)


@lengths
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("chunks", [[3, 1, 1, 6, 1, 1, 20, 1, 2, 1], [19, 1, 1, 16]], ids=["short", "long"])
@pytest.mark.mostly_slow(quick=4)
def test_prompts_in_chunks_and_single_tokens(name, longest, chunks):
    model, ids = sharp(name), token_ids(37, batch=2)
    cache = Float8KVCache(model.config, longest)
    out = logits(model, cache, ids, chunks)
    assert_same(out, logits(model, Rounding(), ids, chunks))
    assert cache.get_seq_length() == 37
    cache.reset()
    assert torch.equal(logits(model, cache, ids, chunks), out)


@lengths
@pytest.mark.parametrize("name", ["llama", "mixed", "gemma3n", "gemma4"])
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"prefill_chunk_size": 4}, {"prompt_lookup_num_tokens": 3}], ids=str
)
@pytest.mark.mostly_slow(quick=4)
def test_generate(name, longest, options):
    model, ids = sharp(name), token_ids(5).repeat(1, 3)
    expected = generate(model, ids, Rounding(), num_beams=options.get("num_beams", 1))
    assert torch.equal(generate(model, ids, Float8KVCache(model.config, longest), **options), expected)


@lengths
@pytest.mark.parametrize("name", ["llama", "mixed"])
@pytest.mark.mostly_slow(quick=1)
def test_a_left_padded_batch_matches_its_rows_alone(name, longest):
    model, ids, pads = sharp(name), token_ids(11, batch=3), [0, 4, 10]
    mask = (torch.arange(11) >= torch.tensor(pads)[:, None]).long()

    def scores(ids, **options):
        options |= {"output_logits": True, "return_dict_in_generate": True}
        return torch.stack(generate(model, ids, Float8KVCache(model.config, longest), **options).logits, 1)

    together = scores(ids, attention_mask=mask)
    for row, pad in enumerate(pads):
        assert_same(together[row], scores(ids[row : row + 1, pad:])[0])


@lengths
def test_crop_copy_and_batch_changes(longest):
    model, ids = sharp("mixed"), token_ids(30, batch=2)
    expected = logits(model, Rounding(), ids, 30)
    cache = Float8KVCache(model.config, longest)
    logits(model, cache, ids[:, :20], [19, 1])
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-5)
    assert [layer.get_seq_length() for layer in cache.layers] == [20, 20]
    cache.crop(-1)
    cache.activate_past_recording()
    logits(model, cache, token_ids(9, batch=2), [8, 1])
    cache.crop(19)
    other = copy.deepcopy(cache)
    assert_same(logits(model, cache, ids[:, 19:], [1, 10]), expected[:, 19:])
    other.batch_repeat_interleave(2)
    other.batch_select_indices(torch.tensor([3, 0, 2]))
    assert_same(logits(model, other, ids[[1, 0, 1], 19:], [10, 1]), expected[[1, 0, 1], 19:])


def test_a_sliding_layer_holds_its_window_in_order():
    cache, states = Float8KVCache(MODELS["sliding"]().config), torch.randn(1, 2, 21, 48)
    for part in states.split([5, 14, 1, 1], 2):
        cache.update(part, -part, 0)
    assert cache.nbytes == 2 * 2 * 8 * (48 + 4)
    assert torch.equal(cache.layers[0].keys.dequantize(), Float8Tensor.from_hp(states[:, :, -8:]).dequantize())


@pytest.mark.parametrize("longest", [None, 4300])
def test_size_and_growth(longest):
    cache = Float8KVCache(decoder(num_hidden_layers=1).config, longest)
    cache.update(*torch.randn(2, 1, 1, 4100, 128), 0)
    addresses = []
    for length in range(4101, 4301):
        cache.update(*torch.randn(2, 1, 1, 1, 128), 0)
        addresses.append(cache.layers[0].keys.qdata.data_ptr())
        assert cache.nbytes <= 0.53 * (2 * 2 * 128 * (longest or length))
    assert len(set(addresses)) <= (1 if longest else 4)


@lengths
@pytest.mark.parametrize("fuses", [False, True], ids=["plain", "fused"])
def test_a_padded_step_hands_the_cache_itself_to_the_op(longest, fuses, device):
    model, ids = decoder().bfloat16().to(device), token_ids(9, device, batch=2)
    if fuses:
        f8sub.quantize_(model, f8sub.Float8DynamicConfig(PerRow()))
        f8sub.fuse_(model)
    cache, mask = Float8KVCache(model.config, longest), (torch.arange(9, device=device) > 1).expand(2, 9)
    model(ids[:, :8], attention_mask=mask[:, :8], past_key_values=cache)
    with DecodeRecorder() as recorder:
        out = model(ids[:, 8:], attention_mask=mask, past_key_values=cache).logits
    assert recorder.read == [layer.keys.qdata.data_ptr() for layer in cache.layers]
    assert_same(out.float(), model(ids, attention_mask=mask, past_key_values=Rounding()).logits[:, 8:].float(), 0.08)


def calibrated(strategy, name="llama"):
    model = sharp(name)
    spec = f8sub.Float8Spec(strategy)
    f8sub.quantize_(
        model, f8sub.Float8SchemeConfig(input=spec, targets=[type(model.model.layers[0].self_attn).__name__])
    )
    f8sub.calibrate_(model, [token_ids(6)])  # So few that later tokens saturate.
    return model


def assert_uses_stored_scales(model, cache):
    for layer, module in zip(cache.layers, model.model.layers, strict=True):
        for states, quantizer in (
            (layer.keys, module.self_attn.k_quantizer),
            (layer.values, module.self_attn.v_quantizer),
        ):
            assert torch.equal(states.scale, quantizer.scale.view(-1, 1, 1).expand_as(states.scale))


def assert_no_global_hook_is_left(model):
    gc.collect()  # Other tests may have opened old models and never called them.
    model(token_ids(1))
    assert not torch.nn.modules.module._global_forward_pre_hooks


@lengths
@pytest.mark.parametrize("strategy", ["tensor", "attn_head"])
def test_calibrated_scales_round_q_k_and_v(strategy, longest, monkeypatch):
    model, ids = calibrated(strategy), token_ids(12, batch=2)
    cache = Float8KVCache(model.config, longest)
    out = logits(model, cache, ids, [10, 1, 1])
    assert_uses_stored_scales(model, cache)

    def rounded(states, part, index):
        scale = getattr(model.model.layers[index].self_attn, f"{part}_quantizer").scale
        return ((states / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).double()

    table = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._global_mapping
    sdpa = table["sdpa"]
    monkeypatch.setitem(table, "sdpa", lambda m, q, *args, **kw: sdpa(m, rounded(q, "q", m.layer_idx), *args, **kw))
    assert_same(out, logits(model, Rounding(rounded), ids, 12))


@lengths
@pytest.mark.parametrize("name", ["llama", "mixed", "gemma3n", "gemma4"])
def test_every_layer_of_a_padded_step_with_scales_for_each_head_runs_the_decode_op(name, longest):
    model, ids = calibrated("attn_head", name), token_ids(12, batch=2)
    mask, cache = torch.arange(12) >= torch.tensor([[0], [3]]), Float8KVCache(model.config, longest)
    model(ids[:, :11], attention_mask=mask[:, :11], past_key_values=cache)
    with DecodeRecorder() as recorder:
        out = model(ids[:, 11:], attention_mask=mask, past_key_values=cache).logits
    assert len(recorder.read) == model.config.num_hidden_layers
    assert set(recorder.read) == {layer.cache[0].data_ptr() for layer in cache.layers if layer.keys is not None}
    assert_same(out, model(ids, attention_mask=mask, past_key_values=Float8KVCache(model.config)).logits[:, 11:])


@pytest.mark.parametrize("mask_shape", [(1, 9), (2, 1, 1, 9), (1, 2, 3, 9), (2, 1, 3, 9)])
def test_query_heads_that_pass_for_tokens_run_the_decode_op(mask_shape):
    cache, query, mask = Float8KVCache(decoder().config), torch.randn(2, 2, 3, 16), torch.randn(mask_shape)
    cache.update(*torch.randn(2, 2, 2, 8, 16), 0)
    states, sdpa = cache.update(*torch.randn(2, 2, 2, 1, 16), 0), torch.nn.functional.scaled_dot_product_attention
    with DecodeRecorder() as recorder:
        out = sdpa(query, *states, mask)
    assert len(recorder.read) == 1
    assert_same(out, sdpa(query, cache.layers[0].keys.dequantize(), cache.layers[0].values.dequantize(), mask))


def test_a_sliding_layer_keeps_to_its_window_when_generate_may_undo_one_step():
    cache = Float8KVCache(MODELS["sliding"]().config)
    cache.layers[0].activate_past_recording(recurrent_states_to_keep=1)
    cache.update(*torch.randn(2, 1, 2, 21, 48), 0)
    cache.crop(-1)
    assert cache.get_seq_length() == 20 and cache.nbytes == 2 * 2 * 8 * (48 + 4)


def test_a_failed_call_leaves_no_scales_on_the_cache():
    model, states = calibrated("tensor"), torch.randn(1, 2, 3, 48)
    cache = Float8KVCache(model.config)
    with model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: 1 / 0):
        pytest.raises(ZeroDivisionError, model, token_ids(3), past_key_values=cache)
    cache.update(states, states, 0)
    assert torch.equal(cache.layers[0].keys.scale, Float8Tensor.from_hp(states).scale)


def test_a_subclass_sees_the_updates_of_a_model_with_stored_scales():
    class Counting(Float8KVCache):
        def update(self, keys, values, index, *args, **kwargs):
            updated.append(index)
            return super().update(keys, values, index, *args, **kwargs)

    model, updated = calibrated("tensor"), []
    model(token_ids(3), past_key_values=(cache := Counting(model.config)))
    assert updated == [0, 1]
    assert_uses_stored_scales(model, cache)


def test_an_old_pickle_that_awaits_its_first_call_leaves_other_models_fused():
    fused = decoder()
    f8sub.quantize_(fused, f8sub.Float8DynamicConfig(PerRow()))
    f8sub.fuse_(fused)
    old = calibrated("tensor")
    del old.model.layers[0].self_attn.k_quantizer.is_bound
    old = copy.deepcopy(old)
    assert torch.nn.modules.module._global_forward_pre_hooks
    assert f8sub.explain_generate(fused, token_ids(3)).loop == "f8sub"
    old(token_ids(3))
    assert_no_global_hook_is_left(old)


def test_scales_survive_saving_and_fusing_and_go_with_dequantize():
    model, other, file = decoder(), decoder(), io.BytesIO()
    for each in model, other:
        f8sub.quantize_(each, f8sub.Float8DynamicConfig(PerRow()))
        f8sub.quantize_(each, f8sub.Float8SchemeConfig(input=f8sub.Float8Spec("attn_head"), targets=["LlamaAttention"]))
    with pytest.raises(RuntimeError, match="not set yet"):
        other(token_ids(4), past_key_values=Float8KVCache(other.config))
    f8sub.calibrate_(model, [token_ids(6)])
    other.load_state_dict(model.state_dict())
    assert not f8sub.fuse_(other).skipped
    hookless = copy.deepcopy(model)  # As the first release pickled it.
    for layer in hookless.model.layers:
        layer.self_attn._forward_pre_hooks.clear()
        for quantizer in quantizers_of(layer.self_attn).values():
            del quantizer.is_bound
    hookless = copy.deepcopy(hookless)
    torch.save(model, file)
    for each in other, hookless, torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        logits(each, cache := Float8KVCache(each.config), token_ids(4), [3, 1])
        assert_uses_stored_scales(model, cache)
    assert_no_global_hook_is_left(model)
    f8sub.dequantize_(model)
    assert not model.model.layers[0].self_attn._forward_pre_hooks


def test_the_static_preset_feeds_the_cache():
    model = decoder()
    f8sub.quantize_(model, Float8StaticConfig(attention="attn_head"))
    f8sub.calibrate_(model, [token_ids(6)])
    generate(model, token_ids(4), cache := Float8KVCache(model.config))
    assert_uses_stored_scales(model, cache)


@pytest.mark.parametrize("name", ["ct_fp8_kv", "ct_fp8_attn_head", "modelopt_fp8_kv"])
def test_checkpoints_of_other_tools_use_their_scales(name):
    folder = Path(os.environ.get("F8SUB_TEST_CHECKPOINTS") or pytest.skip("F8SUB_TEST_CHECKPOINTS is not set"), name)
    model, stored = f8sub.load_pretrained(folder), load_file(folder / "model.safetensors")
    expected, cache = load_file(folder / "expected.safetensors"), Float8KVCache(model.config)
    out = logits(model, cache, expected["input_ids"], 1)
    for index, layer in enumerate(cache.layers):
        for part, states in ("k", layer.keys), ("v", layer.values):
            (scale,) = [t for key, t in stored.items() if f".{index}." in key and key.endswith(f".{part}_scale")]
            assert torch.equal(states.scale, scale.float().view(-1, 1, 1).expand_as(states.scale))
    assert_same(out.float(), expected["logits"].float(), 0.15)  # The writers round their scales to bfloat16.


@pytest.mark.parametrize("name", ["llama", "mixed"])
@pytest.mark.slow
def test_one_graph_serves_every_length_and_refuses_to_overflow(name):
    torch.compiler.reset()
    model, ids = calibrated("attn_head", name), token_ids(20, batch=2)
    expected = logits(model, Float8KVCache(model.config), ids, 20)
    compiled, cache = (
        torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=False),
        Float8KVCache(model.config, 20),
    )
    cache.early_initialization(2, 2, 48, torch.float64, torch.device("cpu"))
    first = logits(compiled, cache, ids[:, :4], [3, 1])
    with torch.compiler.set_stance("fail_on_recompile"):
        rest = logits(compiled, cache, ids[:, 4:], [3, 1, 3, 1, 1, 3, 1, 1, 1, 1])
        with pytest.raises(RuntimeError, match="is full"):
            compiled(ids[:, :1], past_key_values=cache)
    assert_same(torch.cat([first, rest], 1), expected)


@pytest.mark.slow
def test_generate_compiles_its_step(device):
    torch.compiler.reset()
    model, ids = sharp().to(device), token_ids(5, device, batch=2)
    config = CompileConfig(
        fullgraph=True, **({} if device.type == "cuda" else {"backend": "aot_eager", "mode": "default"})
    )
    config._compile_all_devices = True
    cache = Float8KVCache(model.config, 17)
    if device.type == "cuda":
        model.float()
    options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 6}
    out = generate(model, ids, cache, compile_config=config, **options)
    expected = model(out.sequences[:, :-1], past_key_values=Rounding()).logits[:, 4:]
    assert_same(torch.stack(out.logits, 1), expected, 0.02 if device.type == "cuda" else 1e-4)
    cache.reset()
    with pytest.raises(ValueError, match="holds 17 tokens"):
        generate(model, ids, cache, compile_config=config, max_new_tokens=20)


@pytest.mark.gpu
def test_a_captured_step_advances_the_cache():
    model, ids = sharp("mixed").float().cuda(), token_ids(20, "cuda", batch=2)
    expected = logits(model, Rounding(), ids, 20)
    cache, token, graph = Float8KVCache(model.config, 600), ids[:, :1].clone(), torch.cuda.CUDAGraph()
    logits(model, cache, ids[:, :5], [4, 1])
    with torch.cuda.graph(graph):
        out = model(token, past_key_values=cache).logits
    for index in range(5, 20):
        token.copy_(ids[:, index : index + 1])
        graph.replay()
        assert_same(out[:, 0], expected[:, index], 0.03)
    assert cache.get_seq_length() == 20


def test_overflow_and_a_wrong_batch_change_nothing():
    model, ids = sharp(), token_ids(8)
    cache = Float8KVCache(model.config, 8)
    model(ids[:, :6], past_key_values=cache)
    with pytest.raises(ValueError, match="holds 6 tokens, and 3 more would pass its max_cache_len of 8"):
        model(ids[:, :3], past_key_values=cache)
    with pytest.raises(ValueError, match="another batch size"):
        model(token_ids(1, batch=2), past_key_values=cache)
    assert_same(logits(model, cache, ids[:, 6:], 1), logits(model, Rounding(), ids, 8)[:, 6:])


def test_what_it_cannot_serve():
    model, config_of = decoder(), transformers.AutoConfig.for_model
    for config, cause in (
        (t5().config, "encoder-decoder"),
        (config_of("mamba2"), "no layer has keys"),
        (config_of("deepseek_v3"), "latent"),
    ):
        with pytest.raises(ValueError, match=cause):
            Float8KVCache(config)
    with pytest.raises(TypeError, match=r"model\.config"):
        Float8KVCache(model)
    with pytest.raises(ValueError, match="positive int"):
        Float8KVCache(model.config, 0)
    with pytest.raises(ValueError, match="has 1 layers"):
        model(token_ids(3), past_key_values=Float8KVCache(decoder(num_hidden_layers=1).config))
    with torch.enable_grad(), pytest.raises(RuntimeError, match="No gradient flows"):
        model(token_ids(3), past_key_values=Float8KVCache(model.config)).logits.sum().backward()
    model.set_attn_implementation("eager")
    with pytest.raises(AttributeError, match="set_attn_implementation"):
        model(token_ids(3), past_key_values=Float8KVCache(model.config))
