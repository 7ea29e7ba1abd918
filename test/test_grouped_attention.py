"""A fused model decodes without repeating its keys and values, and otherwise attends as it did."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
import transformers
from models import decoder, token_ids
from support import relative_error
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from f8sub import Float8WeightOnlyConfig, fuse_, quantize_

pytestmark = pytest.mark.usefixtures("without_gradients")
GROUPED, REPEATED = 2, 6  # The heads of keys that SDPA sees.


@pytest.fixture
def key_heads(monkeypatch):
    seen, sdpa = [], F.scaled_dot_product_attention

    def recorded(query, key, *args, **kwargs):
        seen.append(key.shape[1])
        return sdpa(query, key, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", recorded)
    return seen


def pair(model_type="llama", device="cpu", dtype=torch.float32, **options):
    """Weight-only, so that no activation can move to the next code. Sharp attention shows a head that is mixed up."""
    plain = decoder(
        model_type, num_hidden_layers=1, num_attention_heads=6, head_dim=32, initializer_range=0.1, **options
    )
    quantize_(plain.to(device, dtype), Float8WeightOnlyConfig())
    fused = copy.deepcopy(plain)
    fuse_(fused)
    return fused, plain


def next_logits(model, step=None, cache=transformers.StaticCache):
    """One step after a left-padded prompt."""
    torch.manual_seed(0)
    ids = token_ids(10, model.device, batch=3)
    mask = (torch.arange(10) >= torch.tensor([[0], [4], [8]])).to(model.device)
    past = cache(config=model.config, **{"max_cache_len": 16} if cache is transformers.StaticCache else {})
    model(ids[:, :9], attention_mask=mask[:, :9], past_key_values=past)
    return (model if step is None else step)(ids[:, 9:], attention_mask=mask, past_key_values=past).logits


@pytest.mark.parametrize("cache", [transformers.StaticCache, transformers.DynamicCache])
@pytest.mark.parametrize(
    ("model_type", "options"), [("qwen3", {}), ("mistral", {"sliding_window": 7}), ("granite", {})]
)
def test_a_step_reads_each_head_of_the_cache_once(model_type, options, cache, device, key_heads):
    dtype, bound = (torch.float32, 1e-5) if device.type == "cpu" else (torch.float16, 3e-3)
    fused, plain = pair(model_type, device, dtype, **options)
    expected = next_logits(plain, cache=cache)
    assert key_heads[-1] == REPEATED
    assert relative_error(next_logits(fused, cache=cache), expected) < bound
    assert key_heads[-1] == GROUPED


def test_a_compiled_step_is_grouped():
    keys = []

    def backend(graph, inputs):
        (attention,) = graph.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
        keys.append(attention.args[1].meta["example_value"].shape[1])
        return graph

    fused, plain = pair()
    step = torch.compile(fused, fullgraph=True, backend=backend)
    assert relative_error(next_logits(fused, step), next_logits(plain)) < 1e-5
    assert keys == [GROUPED]


def test_a_mask_for_each_head_is_honoured():
    ids, mask = token_ids(1), torch.zeros(1, 6, 1, 1).index_fill_(1, torch.tensor([1, 3]), -torch.inf)
    assert relative_error(*(model(ids, attention_mask=mask).logits for model in pair())) < 1e-5


def test_another_implementation_may_be_chosen_afterwards(key_heads, monkeypatch):
    fused, plain = pair()
    expected = next_logits(plain)
    fused.set_attn_implementation("eager")
    key_heads.clear()
    assert relative_error(next_logits(fused), expected) < 1e-5
    assert key_heads == []

    fused.set_attn_implementation("sdpa")
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(
        type(ALL_ATTENTION_FUNCTIONS)._global_mapping, "sdpa", lambda *a, **k: (-sdpa(*a, **k)[0], None)
    )
    assert relative_error(next_logits(fused), next_logits(plain)) < 1e-5


def test_a_copied_or_saved_model_follows_its_own_config(key_heads, monkeypatch):
    fused, plain = pair()
    torch.save(fused, file := io.BytesIO())
    monkeypatch.delitem(type(ALL_ATTENTION_FUNCTIONS)._global_mapping, "f8sub_grouped_sdpa")  # As in a new process.
    for model in torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(fused):
        assert relative_error(next_logits(plain), next_logits(model)) < 1e-5
        assert key_heads[-1] == GROUPED
        model.model.layers[0].self_attn.config.note = 3
        assert model.config.note == 3 and not hasattr(fused.config, "note")
    assert fused.config._attn_implementation == "sdpa"
