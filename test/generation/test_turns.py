"""A cache that is passed in, or returned, holds what transformers' loop would have left in it."""

import pytest
import torch
import transformers
from generation.twins import CACHES, MODELS, USUAL, Twins, contents, counting_loops, next_turn, shared

import f8sub

each_cache = pytest.mark.parametrize("new_cache", CACHES.values(), ids=CACHES)


def check_chat(twins, new_cache, **options):
    """The first turn is stopped early, so a step that ran ahead is in vain. The second fills several spans."""
    inputs = twins.prompt(length=4)

    def stop(ids, scores):
        return torch.full((len(ids),), ids.shape[1] >= 8, device=ids.device)

    def script(generate):
        shared_options = {"past_key_values": new_cache(twins.config), **options}
        output = generate(**inputs, **shared_options, stopping_criteria=[stop], max_new_tokens=9)
        return generate(**next_turn(inputs, output), **shared_options, max_new_tokens=6)

    twins.check_script(script)


@each_cache
@pytest.mark.parametrize("kind", [pytest.param(k, marks=() if k == "mixed" else pytest.mark.slow) for k in MODELS])
def test_two_turns(loop_device, kind, new_cache, short_spans):
    check_chat(shared(loop_device, kind), new_cache)


@pytest.mark.slow
@each_cache
def test_two_turns_of_one_span_each(loop_device, new_cache):
    check_chat(shared(loop_device, "mixed"), new_cache)


@pytest.mark.parametrize("strategy", ["tensor", "attn_head"])
@pytest.mark.parametrize(
    "cache", ["float8", *(pytest.param(name, marks=pytest.mark.slow) for name in ("float8 preallocated", "dynamic"))]
)
def test_calibrated_scales(loop_device, strategy, cache):
    check_chat(Twins(loop_device, "mixed", f8sub.Float8StaticConfig(attention=strategy)), CACHES[cache])


@pytest.mark.slow
@each_cache
@pytest.mark.parametrize("is_first", [True, False])
def test_one_turn_in_inference_mode(loop_device, new_cache, is_first):
    twins = shared(loop_device, "mixed")
    if is_first and new_cache is CACHES["static"]:
        pytest.skip("transformers cannot write to a static cache that was made in inference mode")
    inputs = twins.prompt()

    def script(generate):
        cache = new_cache(twins.config)
        with torch.inference_mode(is_first):
            output = generate(**inputs, past_key_values=cache)
        with torch.inference_mode(not is_first):
            return generate(**next_turn(inputs, output), past_key_values=cache)

    twins.check_script(script)


@pytest.mark.parametrize("has_padding", [False, True])
def test_only_the_new_tokens_are_passed(twins, has_padding):
    inputs = twins.prompt(batch=3 if has_padding else 1)

    def script(generate):
        cache = transformers.DynamicCache()
        turn = next_turn(inputs, generate(**inputs, past_key_values=cache))
        return generate(turn["input_ids"][:, -4:], attention_mask=turn["attention_mask"], past_key_values=cache)

    twins.check_script(script)


def test_a_cache_is_filled_when_only_tokens_are_returned(twins):
    inputs, cache = twins.prompt(), transformers.DynamicCache()
    twins.fused.generate(**inputs, **USUAL, past_key_values=cache)
    assert [length for _, length, _ in contents(cache)] == [10, 10]


@pytest.mark.parametrize("cache_class", [transformers.StaticCache, f8sub.Float8KVCache])
def test_a_full_cache(twins, cache_class):
    inputs = twins.prompt()
    twins.check_script(lambda generate: generate(**inputs, past_key_values=cache_class(twins.config, max_cache_len=10)))
    cache = cache_class(twins.config, max_cache_len=9)
    with counting_loops() as loops, pytest.raises(ValueError, match="full at 9 tokens"):
        twins.fused.generate(**inputs, **USUAL, past_key_values=cache)
    assert loops.call_count == 1 and [length for _, length, _ in contents(cache)] == [9, 9]


def test_a_cache_that_records_its_past_can_be_cropped(loop_device, short_spans):
    twins = shared(loop_device, "sliding")
    inputs = twins.prompt()

    def script(generate):
        cache = f8sub.Float8KVCache(twins.config)
        cache.activate_past_recording()
        generate(**inputs, past_key_values=cache, max_new_tokens=6)
        cache.crop(-8)
        return generate(**inputs, past_key_values=cache)

    twins.check_script(script)


@each_cache
def test_a_prompt_that_the_cache_holds_already_is_refused(cpu, new_cache):
    twins = shared(cpu)
    inputs, cache = twins.prompt(), new_cache(twins.config)
    twins.fused.generate(**inputs, **USUAL | {"max_new_tokens": 1}, past_key_values=cache)
    with pytest.raises(ValueError, match="holds 7 tokens already"):
        twins.fused.generate(**inputs, **USUAL, past_key_values=cache)


@pytest.mark.parametrize("kind", ["full", "mixed"])
def test_verify_checks_each_step_over_a_float8_cache(kind, device):
    twins = shared(device, kind)
    inputs, new_cache = twins.prompt(), CACHES["float8"]
    expected = twins.fused.generate(**inputs, **USUAL, past_key_values=new_cache(twins.config))
    with f8sub.verify(twins.fused, tolerance=0.03) as report:
        tokens = twins.fused.generate(**inputs, **USUAL, past_key_values=new_cache(twins.config))
    (attention,) = (layer for layer in report.layers if layer.name == "attention over a float8 cache")
    assert attention.tokens == len(tokens) * (USUAL["max_new_tokens"] - 1) * twins.config.num_hidden_layers
    assert attention.typical < 0.01 and (device.type == "cuda" or torch.equal(tokens, expected))
