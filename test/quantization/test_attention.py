"""`quantize_attention_` on transformers' models. Run with -s to see SmolLM2's KL."""

import copy
import re

import pytest
import torch
import transformers
from attending import Seen, compiled, op_calls
from fresh_python import run_python
from models import MIXTURES, decoder, gpt2, llava, located, mixture, t5, token_ids
from support import assert_exact, linear_through_float32, mean_kl, relative_error
from transformers import masking_utils
from transformers.integrations import sdpa_attention
from transformers.models.llama.modeling_llama import LlamaAttention

import f8sub
from f8sub import quantize_attention_
from f8sub.cli import comparison
from f8sub.generation import prompt
from f8sub.ops.attention import prefill, prefill_reference

pytestmark = pytest.mark.usefixtures("without_gradients")

LONG, TOKENS = 16, 24
GREEDY = {"max_new_tokens": 3, "pad_token_id": 0, "eos_token_id": None, "disable_compile": True}
DETAILS = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def without_rounding(monkeypatch, without_plans):
    """The op computes dense attention, so that a wrong mask cannot hide in float8's noise."""
    monkeypatch.setattr(prefill_reference, "attention", prefill.dense)


def twins(model):
    """The model switched, and as it was."""
    plain = copy.deepcopy(model)
    quantize_attention_(model, LONG)
    return model, plain


def padded(tokens=TOKENS, device="cpu"):
    ids = token_ids(tokens, device, batch=3)
    mask = torch.ones_like(ids)
    mask[1, :5] = mask[2, 7:9] = 0
    return {"input_ids": ids, "attention_mask": mask}


def encoder(model_type, **options):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes | {"vocab_size": 256, "pad_token_id": 0} | options)
    return transformers.AutoModel.from_config(config).eval()


def check_same(model, run):
    """Return the calls that reached the op."""
    switched, plain = twins(model)
    with op_calls() as calls:
        out = run(switched)
    assert relative_error(out, run(plain)) < 1e-5
    return calls


def test_long_calls_are_in_float8_and_short_ones_as_before(device):
    model = decoder().to(device, torch.bfloat16)
    ids, plain = token_ids(TOKENS, device), copy.deepcopy(model)
    report = quantize_attention_(model, LONG)
    assert (report.switched, report.skipped) == ([f"model.layers.{i}.self_attn" for i in range(2)], {})
    assert "Switched 2 of 2" in repr(report) and "model.layers.*.self_attn (2)" in repr(report)
    with op_calls() as calls:
        assert 0 < relative_error(model(ids).logits, plain(ids).logits) < 0.05
        assert_exact(model(ids[:, : LONG - 1]).logits, plain(ids[:, : LONG - 1]).logits)
        model.generate(ids[:, :LONG], **GREEDY)
    assert calls == [Seen(TOKENS, TOKENS, False, 0)] * 2 + [Seen(LONG, LONG, False, 0)] * 2


MASKED = {
    "llama": (decoder, 0),
    "gpt2": (gpt2, 0),
    "a window that does not bite": (lambda: decoder("mistral", sliding_window=TOKENS), 0),
    "a chunk that does not bite": (lambda: mixture("llama4_text", attention_chunk_size=TOKENS, head_dim=48), 0),
    "bert": (lambda: encoder("bert"), None),
    "a window to both sides": (lambda: encoder("modernbert", local_attention=2 * TOKENS), None),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_padded_batch_reaches_the_op(without_rounding, name):
    model, diagonal, inputs = MASKED[name][0](), MASKED[name][1], padded()
    with torch.inference_mode():
        calls = check_same(model, lambda model: model(**inputs)[0])
    assert calls == [Seen(TOKENS, TOKENS, True, diagonal)] * model.config.num_hidden_layers


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("is_static", [False, True])
def test_a_prompt_that_continues_a_cache_reaches_the_op(without_rounding, is_static, is_padded):
    ids, mask = padded(50).values()

    def two_turns(model):
        cache = transformers.StaticCache(model.config, 64) if is_static else transformers.DynamicCache()
        turns = [(ids[:, start:end], mask[:, :end] if is_padded else None) for start, end in [(0, 20), (20, 50)]]
        return torch.cat([model(*turn, past_key_values=cache).logits for turn in turns], 1)

    calls = check_same(decoder(num_hidden_layers=1), two_turns)
    assert calls == [Seen(20, 20, is_padded, 0), Seen(30, 50, is_padded, 20)]


def test_cross_attention_needs_many_keys(without_rounding):
    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    model, ids = transformers.BartModel(transformers.BartConfig(**sizes, vocab_size=256)).eval(), token_ids(30, batch=3)
    long, short = padded(), padded(LONG - 1)
    calls = check_same(model, lambda m: torch.cat([m(**text, decoder_input_ids=ids)[0] for text in (long, short)]))
    causal = Seen(30, 30, False, 0)
    assert calls == [Seen(TOKENS, TOKENS, True, None), causal, Seen(30, TOKENS, True, None), causal]


def prefix_mask(model, inputs):
    """The first tokens see each other."""
    mask = masking_utils.create_causal_mask(model.config, torch.empty(3, TOKENS, 0), inputs["attention_mask"], None)
    mask[:, :, :10, :10] = True
    return inputs | {"attention_mask": mask}


def packed(model, inputs):
    return {"input_ids": inputs["input_ids"], "position_ids": torch.arange(TOKENS)[None] % 12, "use_cache": False}


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: decoder("mistral", sliding_window=TOKENS - 1), None),
        (lambda: mixture("llama4_text", attention_chunk_size=TOKENS - 1, head_dim=48), None),
        (lambda: decoder("doge"), None),
        (decoder, prefix_mask),
        (decoder, packed),
    ],
    ids=["window", "chunk", "a model that reworks its mask", "a mask that was written to", "packed sequences"],
)
def test_any_other_mask_stays_dense_and_verify_says_so(make, change):
    (switched, plain), inputs = twins(make()), padded()
    with pytest.warns(RuntimeWarning), f8sub.verify(switched) as report, torch.inference_mode():
        outputs = [model(**inputs if change is None else change(model, inputs)).logits for model in (switched, plain)]
    assert_exact(*outputs)
    name, reason = report.dense_attention[0]
    assert name == "attention in model.layers.0.self_attn" and "a row for each query" in reason


def use_as_stock_sdpa(monkeypatch, function):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", function)
    monkeypatch.setattr(sdpa_attention, "sdpa_attention_forward", function)


@pytest.mark.parametrize("option", ["softcap", "s_aux", "position_bias", "of_a_later_release"])
def test_an_option_that_the_kernels_lack_goes_to_sdpa(monkeypatch, option):
    def sdpa(module, query, key, value, attention_mask, of_a_later_release=None, **options):
        return options | {"of_a_later_release": of_a_later_release}

    attention, states = twins(decoder())[0].model.layers[0].self_attn, torch.randn(1, 4, TOKENS, 48)
    function = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS[attention.config._attn_implementation]
    use_as_stock_sdpa(monkeypatch, sdpa)
    assert function(attention, states, states, states, None, **{option: 3})[option] == 3
    assert function(attention, states, states, states, None, **{option: None})[0].shape == (1, TOKENS, 4, 48)


def halved(*arguments, **options):
    return sdpa_attention.sdpa_attention_forward(*arguments, **options)[0] / 2, None


def without_second_key(**options):
    return masking_utils.sdpa_mask(**options) & (torch.arange(TOKENS) != 1)


@pytest.mark.parametrize(
    ("table", "function"),
    [(transformers.AttentionInterface, halved), (transformers.AttentionMaskInterface, without_second_key)],
)
def test_what_another_library_registered_as_sdpa_still_runs(monkeypatch, table, function):
    (switched, plain), inputs = twins(decoder(num_hidden_layers=1)), padded()
    monkeypatch.setitem(table._global_mapping, "sdpa", function)
    assert_exact(switched(**inputs).logits, plain(**inputs).logits)


def with_eager(model):
    model.set_attn_implementation("eager")
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: decoder("gemma2"), "caps its scores"),
        (lambda: mixture("gpt_oss"), "has sinks"),
        (t5, "position bias"),
        (lambda: decoder("mistral", sliding_window=8), "window of 8 tokens"),
        (lambda: with_eager(decoder()), "set_attn_implementation"),
        (lambda: decoder("bloom"), "attention interface"),
        (
            lambda: decoder("deepseek_v32", **MIXTURES["deepseek_v3"], moe_intermediate_size=32),
            "asks for",
        ),
        (lambda: decoder().model.layers, "pass the whole model"),
        (lambda: torch.nn.TransformerEncoderLayer(32, 2, 32), "call float8_attention"),
    ],
)
def test_the_report_says_what_was_left_and_why(make, reason):
    model = make()
    config = getattr(model, "config", None)
    report = quantize_attention_(model, LONG)
    assert not report.switched and report.skipped and getattr(model, "config", None) is config
    assert all(re.search(reason, why) for why in report.skipped.values())


DENSE_KINDS = {"eager", "sdpa"}


def is_dense(config):
    return config._attn_implementation in DENSE_KINDS


class AsksItself(LlamaAttention):
    def forward(self, hidden_states, **options):
        return super().forward(hidden_states * (1 + (self.config._attn_implementation == "sdpa")), **options)


class AsksThroughAHelper(LlamaAttention):
    @torch.no_grad()
    def forward(self, hidden_states, **options):
        return super().forward(hidden_states * (1 + is_dense(self.config)), **options)


class OnlyChooses(LlamaAttention):
    def choose(self):
        self.config._attn_implementation = "sdpa"


WithoutSource = type("WithoutSource", (LlamaAttention,), {"choose": eval("lambda self: None")})


@pytest.mark.parametrize("kind", [AsksItself, AsksThroughAHelper, WithoutSource, OnlyChooses])
def test_code_that_may_ask_for_sdpa_by_name_is_not_switched(without_rounding, kind):
    model, inputs = decoder(), padded()
    model.model.layers[1].self_attn.__class__ = type("RemoteAttention", (kind,), {})
    calls = check_same(model, lambda model: model(**inputs).logits)
    assert len(calls) == (2 if kind is OnlyChooses else 0)


@pytest.mark.parametrize("alibi", [False, True])
def test_falcon_which_asks_only_in_older_releases(without_rounding, alibi):
    inputs = padded()
    check_same(decoder("falcon", alibi=alibi), lambda model: model(**inputs).logits)


def test_a_vision_tower_keeps_its_own_implementation():
    model = llava()
    model.set_attn_implementation({"vision_config": "eager", "text_config": "sdpa"})
    report = quantize_attention_(model, LONG)
    assert all("language_model" in name for name in report.switched) and len(report.switched) == 2
    assert all("vision_tower" in name for name in report.skipped) and len(report.skipped) == 2
    assert model.config.vision_config._attn_implementation == "eager"
    assert model.config.text_config is model.model.language_model.config


def test_nothing_leaks_into_saved_files_or_other_models(tmp_path):
    model, ids = decoder(), token_ids(TOKENS)
    sibling, keys = transformers.LlamaForCausalLM(model.config).eval(), list(model.state_dict())
    model.save_pretrained(tmp_path / "before")
    quantize_attention_(model, LONG)
    model.save_pretrained(tmp_path / "after")
    assert (tmp_path / "before/config.json").read_text() == (tmp_path / "after/config.json").read_text()
    assert sibling.config._attn_implementation == "sdpa" and list(model.state_dict()) == keys

    later = transformers.LlamaForCausalLM(model.config).eval()
    with op_calls() as calls:
        sibling(ids), later(ids)
        assert not calls
        f8sub.dequantize_(later)
        model(ids)
    assert len(calls) == 2


@pytest.mark.parametrize("undo", [f8sub.dequantize_, lambda model: quantize_attention_(model, enabled=False)])
def test_it_can_be_undone_without_a_trace(undo):
    (model, plain), inputs = twins(decoder()), padded()
    undo(model)
    assert_exact(model(**inputs).logits, plain(**inputs).logits)
    assert model.config._attn_implementation == "sdpa"
    assert [sorted(vars(module)) for module in model.modules()] == [sorted(vars(module)) for module in plain.modules()]


def test_single_layers_can_be_set_apart_and_a_copy_is_independent():
    model = twins(decoder(num_hidden_layers=3))[0]
    other, layers = copy.deepcopy(model), model.model.layers
    quantize_attention_(layers[0], enabled=False)
    assert quantize_attention_(layers[1], 100).switched == ["self_attn"]
    for twin, count in (model, 1), (other, 3):
        with op_calls() as calls:
            twin(**padded())
        assert len(calls) == count


@pytest.mark.slow
@pytest.mark.once
def test_a_pickle_opens_in_a_new_process(tmp_path):
    model, inputs = twins(decoder())[0], padded()
    torch.save((model, inputs, model(**inputs).logits), tmp_path / "model.pt")
    script = """
        import torch
        model, inputs, expected = torch.load("model.pt", weights_only=False)
        with torch.no_grad():
            assert torch.equal(model(**inputs).logits, expected)
    """
    run_python(script, cwd=tmp_path)


def test_gradients_dropout_and_bad_arguments_are_refused():
    model = twins(decoder(attention_dropout=0.1))[0]
    with torch.enable_grad(), pytest.raises(NotImplementedError, match="no_grad"):
        model(token_ids(TOKENS))
    with pytest.raises(NotImplementedError, match="model.eval"):
        model.train()(token_ids(TOKENS))
    for min_tokens in None, -1, 2.5, False:
        with pytest.raises(ValueError, match="min_tokens must be"):
            quantize_attention_(model, min_tokens)
    with pytest.raises(TypeError, match="nn.Module"):
        quantize_attention_("model")


@pytest.mark.slow
def test_a_compiled_model_reaches_the_op_and_follows_the_switch(device):
    (model, plain), inputs = twins(decoder(num_hidden_layers=2).to(device, torch.bfloat16)), padded(device=device)
    function = compiled(lambda **inputs: model(**inputs).logits, "inductor" if device.type == "cuda" else "eager")
    with op_calls() as calls:
        is_token = inputs["attention_mask"].bool()  # cuDNN does not give zeros for padding that sees no key.
        assert relative_error(function(**inputs)[is_token], plain(**inputs).logits[is_token]) < 0.05
        quantize_attention_(model, TOKENS + 1)
        function(**inputs)
    assert calls == [Seen(TOKENS, TOKENS, True, 0)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("is_between_layers", [False, True])
def test_a_compiled_model_refuses_a_mask_that_was_written_to(is_between_layers):
    def hide_a_key(layer, arguments, options):
        options["attention_mask"][..., 9] = False

    model = twins(decoder(num_hidden_layers=1 + is_between_layers))[0]
    if is_between_layers:
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    with pytest.raises(RuntimeError, match="changed in place"):
        compiled(model, "eager")(**padded() if is_between_layers else prefix_mask(model, padded()))


def quantized(device, **options):
    model = decoder(**options).to(device, torch.bfloat16)
    f8sub.quantize_(model, f8sub.Float8DynamicConfig(f8sub.PerRow()))
    return model


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("fuses_first", [False, True])
def test_the_fused_loop_serves_it(device, fuses_first, is_padded):
    fused, inputs = quantized(device), padded(device=device)
    unfused, inputs = twins(copy.deepcopy(fused))[0], inputs if is_padded else {"input_ids": inputs["input_ids"]}
    for step in [f8sub.fuse_, lambda model: quantize_attention_(model, LONG)][:: 1 if fuses_first else -1]:
        step(fused)
    assert f8sub.explain_generate(fused, **inputs).loop == "f8sub"
    logits = fused.generate(**inputs, **GREEDY | DETAILS).logits[0]  # A watched call would use no CUDA graphs.
    with op_calls() as calls:
        fused.generate(**inputs, **GREEDY)
    assert calls == [Seen(TOKENS, TOKENS, is_padded, 0)] * 2
    assert relative_error(logits, unfused.generate(**inputs, **GREEDY | DETAILS).logits[0]) <= 0.1 * logits.is_cuda

    fused.set_attn_implementation("sdpa")
    with op_calls() as calls:
        fused.generate(**inputs, **GREEDY)
    assert not calls


def test_a_long_fused_prompt_is_not_padded_for_float8(monkeypatch):
    model, run_prompt = twins(quantized("cpu", num_hidden_layers=1))[0], prompt.run_prompt
    f8sub.fuse_(model)
    monkeypatch.setattr(prompt, "_LONGEST_FOR_FLASH", LONG)
    monkeypatch.setattr(prompt, "run_prompt", lambda *args, **options: run_prompt(*args[:4], is_tuned=True))
    with op_calls() as calls:
        model.generate(token_ids(TOKENS), **GREEDY)
    assert calls == [Seen(TOKENS, TOKENS, False, 0)]


def test_a_float8_cache_and_calibration_work_as_before():
    model, ids = decoder().bfloat16(), token_ids(TOKENS)
    f8sub.quantize_(model, f8sub.Float8StaticConfig(attention="tensor"))
    quantize_attention_(model, LONG)
    f8sub.calibrate_(model, [ids])
    with f8sub.verify(model) as report:
        logits = model(ids, past_key_values=f8sub.Float8KVCache(model.config)).logits
    assert len(report.dense_attention) == 2 and "float8 cache" in report.dense_attention[0][1]
    quantize_attention_(model, enabled=False)
    assert_exact(logits, model(ids, past_key_values=f8sub.Float8KVCache(model.config)).logits)


def test_verify_names_each_layer_and_needs_no_float8_weight(device):
    model = twins(decoder().to(device, torch.bfloat16))[0]
    with f8sub.verify(model, against="bf16", tolerance=0.2) as report, f8sub.verify() as unnamed:
        model.generate(token_ids(TOKENS, device), **GREEDY)
    names = [f"attention in model.layers.{i}.self_attn" for i in range(2)]
    assert sorted(layer.name for layer in report.layers) == names and report.layers[0].typical > 0.005
    assert report.dense_attention == tuple((name, "it has a single query") for name in names)
    assert unnamed.layers[0].name.startswith("attention in LlamaForCausalLM.model.layers.")


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.once
def test_smollm2_with_every_layer_in_float8(device, monkeypatch):
    monkeypatch.setattr(torch.nn.Linear, "forward", linear_through_float32)
    name = located("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    ids = transformers.AutoTokenizer.from_pretrained(name)(comparison.evaluation_text(), return_tensors="pt").input_ids
    ids = ids.to(device) if device.type == "cuda" else ids[:, :512]  # The reference is slow.
    expected = model(ids).logits
    quantize_attention_(model, min_tokens=0)
    with op_calls() as calls:
        kl = mean_kl(model(ids).logits, expected)
    print(f"\nSmolLM2 with attention alone, {ids.shape[1]} tokens, KL: {kl:.4f}")
    assert len(calls) == model.config.num_hidden_layers and 0 < kl <= 0.01
