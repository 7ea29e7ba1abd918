"""The fast loop gives what transformers' loop gives over the unfused model."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from generation.twins import DETAILS, PER_ROW, USUAL, Following, Recorder, Twins, counting_loops, shared
from models import byte_tokenizer, located, token_ids
from support import assert_exact, linear_through_float32, mean_kl

import f8sub
from f8sub import Float8DynamicConfig, Float8SchemeConfig, Float8Spec, PerBlock, PerTensor
from f8sub.cli import comparison
from f8sub.generation import prompt

SETTINGS = {
    "greedy": {},
    "one token": {"max_new_tokens": 1},
    "max_length": {"max_new_tokens": None, "max_length": 10},
    "sampled": {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": [3, 4]},
    "several sequences": {"do_sample": True, "num_return_sequences": 2},
    "static": {"cache_implementation": "static"},
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_a_padded_batch(twins, settings):
    twins.check(twins.prompt(), **settings)


@pytest.mark.parametrize("length", [1, 7])
def test_a_prompt_without_a_mask(twins, length):
    twins.check({"inputs": token_ids(length, twins.device)})


@pytest.mark.parametrize("tokens", [5, 9])
def test_a_plain_prompt_goes_straight_into_the_cache(twins, tokens, short_spans, monkeypatch):
    """On a GPU, the longer one is padded."""
    monkeypatch.setattr(prompt, "_LONGEST_FOR_FLASH", 6)
    monkeypatch.setattr(prompt, "_PADDED_TO", 16)
    ids = token_ids(tokens, twins.device, batch=3)
    with mock.patch.object(type(twins.fused), "forward", autospec=True, side_effect=AssertionError):
        twins.check({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, max_new_tokens=6)


def test_no_prompt(twins):
    twins.check({})


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_a_mask_with_holes(twins, dtype):
    inputs = twins.prompt()
    inputs["attention_mask"][0, 2:4] = inputs["attention_mask"][2, -1] = 0
    twins.check(inputs | {"attention_mask": inputs["attention_mask"].to(dtype)})


def test_positions_that_are_given(twins):
    twins.check(twins.prompt(), position_ids=3 * torch.arange(7, device=twins.device).expand(3, -1))


@pytest.mark.parametrize("has_ids", [False, True])
def test_embeddings(twins, has_ids):
    inputs = twins.prompt()
    ids = inputs["input_ids"] if has_ids else inputs.pop("input_ids")
    twins.check(inputs, inputs_embeds=twins.plain.get_input_embeddings()(ids).detach())


def stop_tokens(twins, inputs, **options):
    """With these, the rows end after one, two and three tokens, or sooner."""
    torch.manual_seed(1)
    return twins.fused.generate(**inputs, **USUAL | options)[:, -4:].diagonal().tolist()


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"pad_token_id": None}], ids=str)
def test_rows_end_at_their_stop_tokens(twins, options):
    inputs = twins.prompt()
    output = twins.check(inputs, eos_token_id=stop_tokens(twins, inputs, **options), max_new_tokens=9, **options)
    assert 1 < len(output.logits) <= 3


def test_min_new_tokens(twins):
    inputs = twins.prompt(batch=1)
    assert len(twins.check(inputs, eos_token_id=stop_tokens(twins, inputs)).logits) == 1
    assert len(twins.check(inputs, eos_token_id=stop_tokens(twins, inputs), min_new_tokens=3).logits) > 3


@pytest.mark.parametrize("place", ["argument", "generation_config", "model"])
def test_stop_strings(twins, place, monkeypatch):
    tokenizer = byte_tokenizer()
    ids = tokenizer("Say: one, two, three", return_tensors="pt").input_ids.to(twins.device)
    options = {"tokenizer": tokenizer, "logits_processor": [Following(ids)], "max_new_tokens": 9}
    if place == "model":
        for model in twins:
            monkeypatch.setattr(model.generation_config, "stop_strings", ["ne"])
    elif place == "generation_config":
        options["generation_config"] = transformers.GenerationConfig(stop_strings="ne")
    else:
        options["stop_strings"] = ["ne", "two"]
    assert tokenizer.decode(twins.check({"inputs": ids[:, :4]}, **options).sequences[0]) == "Say: one"


def test_positional_arguments_and_a_generation_config(twins):
    ids, config = token_ids(7, twins.device), transformers.GenerationConfig(**USUAL, do_sample=True)
    wanted, before = token_ids(11, twins.device), copy.deepcopy(config)
    wanted[:, :7] = ids
    with counting_loops() as loops:
        output = twins.fused.generate(ids, config, transformers.LogitsProcessorList([Following(wanted)]))
    assert_exact(output, wanted)
    assert loops.call_count == 1 and config == before
    twins.check_script(lambda generate: generate(ids, config))


def test_processors_criteria_and_streamers_see_the_same_calls(twins):
    inputs = twins.prompt()

    def script(generate):
        calls, streamer = [], Recorder()

        def processor(ids, scores):
            calls.append(("processor", ids.tolist()))
            return scores.add_(torch.rand_like(scores))

        def criterion(ids, scores):
            calls.append(("criterion", ids.tolist(), len(scores)))
            return torch.arange(3, device=ids.device) + 8 <= ids.shape[1]

        generate(**inputs, logits_processor=[processor], stopping_criteria=[criterion], streamer=streamer)
        return calls, streamer.seen

    calls, streamed = twins.check_script(script)
    assert (len(calls), len(streamed), streamed[-1]) == (6, 5, "end")


def test_guidance_calls_the_model_between_steps(twins):
    negative = token_ids(7, twins.device)
    twins.check(twins.prompt(batch=1), guidance_scale=1.5, negative_prompt_ids=negative)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=str)
def test_tokens_alone(twins, options):
    inputs = twins.prompt()
    with counting_loops() as loops:
        tokens = twins.fused.generate(**inputs, **USUAL, **options)
    assert loops.call_count == 1
    assert_exact(tokens, twins.fused.generate(**inputs, **USUAL, **DETAILS).sequences)


def test_inference_mode_and_then_none(loop_device):
    twins = Twins(loop_device)
    with torch.inference_mode():
        twins.check(twins.prompt())
    twins.check(twins.prompt())


def test_a_users_own_angles_may_depend_on_all_positions(loop_device):
    twins = Twins(loop_device)

    class Rotary(type(twins.plain.model.rotary_emb)):
        def forward(self, x, position_ids):
            return super().forward(x, position_ids * 8 / position_ids.max())

    for model in twins:
        model.model.rotary_emb.__class__ = Rotary
    twins.check(twins.prompt())


@pytest.mark.slow
def test_a_pipeline(cpu):
    twins, tokenizer = shared(cpu), byte_tokenizer()
    tokenizer.pad_token_id, tokenizer.padding_side = 0, "left"

    def texts(model):
        torch.manual_seed(1)
        pipeline = transformers.pipeline("text-generation", copy.deepcopy(model), tokenizer=tokenizer, device="cpu")
        return pipeline(["One", "Two and three"], batch_size=2, max_new_tokens=4, do_sample=True)

    with counting_loops() as loops:
        assert texts(twins.fused) == texts(twins.plain)
    assert loops.call_count == 1


CONFIGS = {
    "tensor": {"config": Float8DynamicConfig(PerTensor())},
    "blocks": {"config": Float8DynamicConfig(PerBlock([128, 128]))},
    "static": {"config": f8sub.Float8StaticConfig()},
    "mx": {"config": f8sub.MXFP8Config()},
    "weight-only": {"config": f8sub.Float8WeightOnlyConfig()},
    "scheme": {"config": Float8SchemeConfig(weight=Float8Spec("channel"), input=Float8Spec("token", dynamic=True))},
    "a dense layer": {"filter_fn": lambda module, name: name.endswith("_proj") and ".0." not in name},
    "dense projections": {"config": Float8DynamicConfig(f8sub.PerRow(), ignore=["re:.*k_proj", "re:.*down_proj"])},
    "lm_head": {"filter_fn": lambda module, name: isinstance(module, torch.nn.Linear)},
}


@pytest.mark.parametrize("options", CONFIGS.values(), ids=CONFIGS)
def test_each_way_to_quantize(loop_device, options):
    twins = Twins(loop_device, **options)
    twins.check(twins.prompt(), max_new_tokens=3)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.once
def test_smollm2_loses_nothing_more(device, monkeypatch, without_gradients):
    """Run with -s to see the figures."""
    name = located("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    ids = transformers.AutoTokenizer.from_pretrained(name)(comparison.evaluation_text(), return_tensors="pt").input_ids
    ids = ids[0, :1024].view(32, 32).to(device)  # Many short rows take a CPU less time than a few long ones.
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Linear, "forward", linear_through_float32)
        expected = model(ids).logits[:, 3:-1]
    f8sub.quantize_(model, PER_ROW)
    unfused = mean_kl(model(ids).logits[:, 3:-1], expected)
    f8sub.fuse_(model)
    options = USUAL | {"max_new_tokens": 28, "output_logits": True, "return_dict_in_generate": True}
    with counting_loops() as loops:
        output = model.generate(
            ids[:, :4], attention_mask=torch.ones_like(ids[:, :4]), logits_processor=[Following(ids)], **options
        )
    fast = mean_kl(torch.stack(output.logits, 1), expected)
    print(f"\nSmolLM2's KL against bf16: {fast:.4f} through the fast loop, and {unfused:.4f} unfused")
    assert loops.call_count == 1 and 0 < fast <= unfused + 0.002
