"""A fused model decodes without repeating its keys and values, and otherwise attends as it did."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
import transformers
from models import decoder, token_ids
from support import relative_error
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from f8sub import Float8WeightOnlyConfig, fuse_, quantize_
from f8sub.models import grouped_attention

pytestmark = pytest.mark.usefixtures("without_gradients")
GROUPED, REPEATED = 2, 6  # The heads of keys that SDPA sees.
UNFUSED = GROUPED if hasattr(sdpa_attention, "pack_gqa") else REPEATED  # Later releases group an uncompiled step too.
PRECISION = {"cpu": (torch.float32, 1e-5), "cuda": (torch.float16, 3e-3)}


@pytest.fixture(params=["torch's kernel", "no kernel for groups"])
def either_kernel(request, monkeypatch):
    torch.compiler.reset()
    if request.param == "no kernel for groups":
        monkeypatch.setattr(grouped_attention, "_masked_grouped_backend", lambda *_: SDPBackend.MATH.value)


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
def test_a_step_reads_each_head_of_the_cache_once(model_type, options, cache, device, key_heads, either_kernel):
    dtype, bound = PRECISION[device.type]
    fused, plain = pair(model_type, device, dtype, **options)
    expected = next_logits(plain, cache=cache)
    assert key_heads[-1] == UNFUSED
    assert relative_error(next_logits(fused, cache=cache), expected) < bound
    assert key_heads[-1] == GROUPED


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_step_is_grouped(dynamic, device, either_kernel):
    keys = []

    def backend(graph, inputs):
        (call,) = graph.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
        keys.append(call.args[1].meta["example_value"].shape[1])
        return graph

    dtype, bound = PRECISION[device.type]
    fused, plain = pair("llama", device, dtype)
    step = torch.compile(fused, fullgraph=True, backend=backend, dynamic=dynamic)
    assert relative_error(next_logits(fused, step), next_logits(plain)) < bound
    assert keys == [GROUPED]


def test_a_padded_prompt_attends_as_it_did(device, either_kernel):
    dtype, bound = PRECISION[device.type]
    ids, mask = token_ids(10, device, batch=2), (torch.arange(10) >= torch.tensor([[0], [4]])).to(device)
    logits = [model(ids, attention_mask=mask).logits[mask] for model in pair("llama", device, dtype)]
    assert relative_error(*logits) < bound


def test_the_choice_follows_the_backends_that_are_enabled():
    def takes_groups(*backends):
        with sdpa_kernel(list(backends)):
            return grouped_attention._kernel_takes_groups(torch.device("cpu"), torch.float32, 32)

    assert not takes_groups(SDPBackend.MATH)
    assert takes_groups(SDPBackend.MATH, SDPBackend.FLASH_ATTENTION)
    assert not takes_groups(SDPBackend.MATH)
    assert not takes_groups(SDPBackend.EFFICIENT_ATTENTION)


def test_a_padded_prompt_can_be_exported():
    grouped_attention._masked_grouped_backend.cache_clear()
    fused, plain = pair(use_cache=False)
    inputs = token_ids(10), (torch.arange(10) >= 4)[None]
    exported = torch.export.export(fused, inputs).module()
    assert relative_error(exported(*inputs).logits[:, 4:], plain(*inputs).logits[:, 4:]) < 1e-5


def test_a_mask_for_each_head_is_honoured(either_kernel):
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


def test_a_copied_or_saved_model_follows_its_own_config(key_heads):
    fused, plain = pair()
    torch.save(fused, file := io.BytesIO())
    for model in torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(fused):
        assert relative_error(next_logits(plain), next_logits(model)) < 1e-5
        assert key_heads[-1] == GROUPED
        model.model.layers[0].self_attn.config.note = 3
        assert model.config.note == 3 and not hasattr(fused.config, "note")
    assert fused.config._attn_implementation == "sdpa"
