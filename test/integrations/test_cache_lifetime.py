"""A Float8KVCache that outlives the mode, graph, call or process that filled it."""

import pickle
import subprocess
import sys

import pytest
import torch
from models import decoder, token_ids
from transformers import CompileConfig

import f8sub
from f8sub import Float8KVCache

pytestmark = pytest.mark.usefixtures("without_gradients")
lengths = pytest.mark.parametrize("longest", [None, 200], ids=["growing", "preallocated"])


def mixed():
    """A full layer, then a sliding one."""
    return decoder("qwen2", sliding_window=4, use_sliding_window=True, max_window_layers=1).double()


def assert_continues(model, cache, ids):
    held = cache.get_seq_length()
    expected = model(ids, past_key_values=Float8KVCache(model.config)).logits[:, held:]
    torch.testing.assert_close(model(ids[:, held:], past_key_values=cache).logits, expected, rtol=0, atol=1e-6)


@lengths
def test_it_is_filled_in_inference_mode_and_used_outside(longest):
    model, ids = mixed(), token_ids(9)
    cache = Float8KVCache(model.config, longest)
    with torch.inference_mode():
        model(ids[:, :6], past_key_values=cache)
        cache.batch_repeat_interleave(2)
    cache.reorder_cache(torch.tensor([1, 0]))
    assert_continues(model, cache, ids.repeat(2, 1))


@lengths
def test_it_is_pickled(longest):
    model, ids = mixed(), token_ids(9)
    model(ids[:, :6], past_key_values=(cache := Float8KVCache(model.config, longest)))
    assert_continues(model, pickle.loads(pickle.dumps(cache)), ids)


@lengths
@pytest.mark.parametrize("held", [0, 2])
def test_a_call_that_failed_half_way_must_be_undone(longest, held):
    def interrupt(*_):
        raise torch.OutOfMemoryError

    model, ids = mixed(), token_ids(6)
    cache = Float8KVCache(model.config, longest)
    if held:
        model(ids[:, :held], past_key_values=cache)
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(torch.OutOfMemoryError):
        model(ids[:, held:], past_key_values=cache)
    with pytest.raises(RuntimeError, match=r"crop\(2\)" if held else r"reset\(\)"):
        model(ids[:, held:], past_key_values=cache)
    cache.crop(held) if held else cache.reset()
    assert_continues(model, cache, ids)


@pytest.mark.slow
def test_a_compiled_chunked_prefill_keeps_nothing_that_a_graph_allocated(device):
    """A CUDA graph's outputs are overwritten by the next graph."""
    torch.compiler.reset()
    model, ids = mixed().float().to(device), token_ids(12, device)
    cache, made_in_graphs = Float8KVCache(model.config, 200), []

    def backend(graph, _):
        def run(*inputs):
            outputs = graph(*inputs)
            made_in_graphs.extend(t for t in outputs if all(t is not given for given in inputs))
            return outputs

        return run

    config = CompileConfig(fullgraph=True, **({} if ids.is_cuda else {"backend": backend, "mode": "default"}))
    config._compile_all_devices = True
    options = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    out = model.generate(ids, past_key_values=cache, prefill_chunk_size=6, compile_config=config, **options)
    expected = model(ids, past_key_values=Float8KVCache(model.config)).logits[:, -1]
    assert (out.logits[0] - expected).norm() < 0.02 * expected.norm()
    assert [layer.cache[0].shape[2] for layer in cache.layers] == [200, 4]
    kept = {part.data_ptr() for layer in cache.layers for part in (*layer.cache, layer.length)}
    assert not kept & {tensor.data_ptr() for tensor in made_in_graphs}


@pytest.mark.slow
def test_inductor_compiles_a_cache_that_grows(device):
    torch.compiler.reset()
    model, ids = mixed().float().to(device), token_ids(36, device)
    cache, expected = Float8KVCache(model.config), model(ids, past_key_values=Float8KVCache(model.config)).logits
    model(ids[:, :30], past_key_values=cache)
    actual = torch.compile(model, fullgraph=True)(ids[:, 30:], past_key_values=cache).logits
    assert cache.layers[0].cache[0].shape[2] == 64
    assert (actual - expected[:, 30:]).norm() < 0.02 * expected[:, 30:].norm()


def test_a_mask_for_the_window_alone_is_refused():
    """transformers' sliding layers take one, so it must not be read as a mask for the first tokens."""
    model, ids = decoder("mistral", sliding_window=4), token_ids(7)
    model(ids[:, :6], past_key_values=(cache := Float8KVCache(model.config)))
    with pytest.raises(ValueError, match="each of 7 tokens"):
        model(ids[:, 6:], attention_mask=(torch.arange(4) > 1).view(1, 1, 1, 4), past_key_values=cache)


def test_a_layer_that_reads_another_layers_keys_is_not_given_its_q_scale():
    sizes = {"head_dim": 32, "vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 8}
    layers = {
        "num_kv_shared_layers": 1,
        "layer_types": ["full_attention"] * 2,
        "activation_sparsity_pattern": [0.0] * 2,
    }
    model, ids = decoder("gemma3n_text", **sizes, **layers), token_ids(8)
    model.model.layers[0].self_attn.q_norm.weight /= 100
    f8sub.quantize_(model, f8sub.Float8SchemeConfig(input=f8sub.Float8Spec("tensor"), targets=["Gemma3nTextAttention"]))
    f8sub.calibrate_(model, [ids])
    outputs = []
    model.model.layers[1].self_attn.register_forward_hook(lambda _, __, out: outputs.append(out[0]))
    model(ids, past_key_values=Float8KVCache(model.config))
    model(ids)
    assert (outputs[0] - outputs[1]).norm() < 0.2 * outputs[1].norm()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Float8KVCache", "F8subConfig"])
def test_only_making_one_needs_transformers(name):
    script = f"import sys; sys.modules['transformers'] = None\nfrom f8sub import *\nprint('imported')\n{name}(None)"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "imported\n" and f"ImportError: {name} needs transformers" in run.stderr
