"""Interrupts, failed allocations, threads and nested calls spoil neither a cache nor another call."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from generation.twins import (
    CACHES,
    DETAILS,
    USUAL,
    Recorder,
    assert_same_contents,
    assert_same_output,
    contents,
    counting_loops,
    shared,
)
from support import assert_exact

from f8sub.generation import caches, graphs, step

# What fails, at which of its calls, and how many tokens are chosen by then. There are two layers, and two steps a span.
FAULTS = {
    "processor": ("processor", 3, 2),
    "criterion": ("criterion", 3, 3),
    "streamer": ("streamer", 4, 3),
    "first streamed token": ("streamer", 2, 1),
    "step": ("step", 4, 2),
    "first span": ("_reserve", 2, 1),
    "next span": ("_reserve", 4, 3),
    "end of a span": ("_tell", 2, 3),
    "end of the call": ("_tell", 6, 7),
}
QUICK = {("streamer", "float8"), ("step", "float8"), ("next span", "dynamic"), ("end of the call", "static")}


def failing(error, count, function=lambda *args: None):
    calls = itertools.count(1)

    def run(*args, **kwargs):
        if next(calls) == count:
            raise error
        return function(*args, **kwargs)

    return run


def generate_with_fault(model, place, count, error, **options):
    with ExitStack() as stack:
        if place == "processor":
            options["logits_processor"] = [failing(error, count, lambda ids, scores: scores)]
        elif place == "criterion":
            options["stopping_criteria"] = [failing(error, count, lambda ids, scores: ids[:, 0] < 0)]
        elif place == "streamer":
            options["streamer"] = Recorder(failing(error, count))
        elif place == "step" and model.device.type == "cuda":
            run = failing(error, count // 2, graphs.Graphs.run)  # A replay runs both layers.
            stack.enter_context(mock.patch.object(graphs.Graphs, "run", run))
        else:
            owner, name = (step, "STEP") if place == "step" else (caches, place)
            stack.enter_context(mock.patch.object(owner, name, failing(error, count, getattr(owner, name))))
        with pytest.raises(error):
            model.generate(**options)


@pytest.mark.parametrize(
    ("fault", "cache_name"),
    [
        pytest.param(fault, cache, marks=() if (fault, cache) in QUICK else pytest.mark.slow)
        for fault in FAULTS
        for cache in CACHES
    ],
)
def test_a_call_that_fails_leaves_a_shorter_calls_cache(loop_device, fault, cache_name, short_spans):
    twins = shared(loop_device, "mixed")
    inputs, (place, count, tokens) = twins.prompt(), FAULTS[fault]
    cache, other = (CACHES[cache_name](twins.config) for _ in range(2))
    error = torch.OutOfMemoryError if place in ("step", "_reserve") else KeyboardInterrupt
    options = inputs | USUAL | {"max_new_tokens": 7, "past_key_values": cache}
    generate_with_fault(twins.fused, place, count, error, **options)

    ids = twins.fused.generate(**options | {"max_new_tokens": tokens, "past_key_values": other})
    assert_same_contents(contents(cache), contents(other))
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, tokens), value=1)
    assert_same_output(
        *(twins.fused.generate(ids, attention_mask=mask, **USUAL, **DETAILS, past_key_values=c) for c in (cache, other))
    )


@pytest.mark.parametrize("new_cache", CACHES.values(), ids=CACHES)
def test_a_cache_whose_prompt_failed_half_way_is_refused(cpu, new_cache):
    twins = shared(cpu)
    options = twins.prompt() | USUAL | {"past_key_values": new_cache(twins.config)}
    with (
        mock.patch.object(twins.fused.model.layers[1], "forward", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        twins.fused.generate(**options)
    with pytest.raises(ValueError, match="7 tokens in its first layer and 0 in its last"):
        twins.fused.generate(**options)


def test_two_threads_take_turns(twins):
    prompts, barrier = [twins.prompt(), twins.prompt(length=5)], threading.Barrier(2)

    def generate(inputs, streamer=None):
        return twins.fused.generate(**inputs, **USUAL, **DETAILS, streamer=streamer)

    with counting_loops() as loops, ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(generate, prompts, [Recorder(lambda: barrier.wait(300)) for _ in prompts]))
    assert loops.call_count == 2
    for inputs, output in zip(prompts, outputs, strict=True):
        assert_same_output(output, generate(inputs))


def test_a_streamer_calls_generate(twins):
    outer, inner, results = twins.prompt(), twins.prompt(length=5), []

    def generate(inputs, **options):
        return twins.fused.generate(**inputs, **USUAL | DETAILS | {"max_new_tokens": 3}, **options)

    with counting_loops() as loops:
        output = generate(outer, streamer=Recorder(lambda: results.append(generate(inner).logits)))
    assert loops.call_count == 5
    assert_same_output(output, generate(outer))
    assert_exact(results, [generate(inner).logits] * 4)
