"""What only a GPU does. The other files here compare graphs with the same loop without them, feature by feature."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from generation.twins import CACHES, DETAILS, USUAL, Following, Twins, assert_same_output, shared, without_graphs
from support import assert_exact

import f8sub
from f8sub.generation import graphs, steps
from f8sub.ops import plans

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")


@pytest.fixture
def captures(monkeypatch):
    """A weak reference to each graph that is captured."""
    captured, capture = [], graphs.Graphs._capture

    def recorded(*args):
        graph = capture(*args)
        captured.append(weakref.ref(graph.logits))
        return graph

    monkeypatch.setattr(graphs.Graphs, "_capture", recorded)
    return captured


def alive(captures):
    gc.collect()
    return sum(graph() is not None for graph in captures)


def allocated():
    gc.collect()
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated()


def test_each_step_is_one_replay():
    twins = shared(GPU)
    inputs, replay = twins.prompt(), torch.cuda.CUDAGraph.replay
    assert str(f8sub.explain_generate(twins.fused, **inputs)) == "f8sub's loop, with CUDA graphs"
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays:
        twins.fused.generate(**inputs, **USUAL)
    assert replays.call_count == USUAL["max_new_tokens"] - 1


@pytest.mark.parametrize(("kind", "cache"), [("full", "dynamic"), ("mixed", "dynamic"), ("mixed", "float8")])
def test_hundreds_of_steps(kind, cache):
    """They pass the end of a span, and of a batch of angles. Run with -s to see how far the unfused logits lie."""
    twins = shared(GPU, kind)
    inputs, options = twins.prompt(), {"max_new_tokens": 260, "do_sample": True}
    twins.check_script(lambda generate: generate(**inputs, **options, past_key_values=CACHES[cache](twins.config)))


def test_new_lengths_and_batch_sizes_reuse_graphs(captures):
    twins = Twins(GPU)
    for length, batch, new in (7, 3, 4), (4, 4, 9), (5, 3, 2), (7, 1, 4), (4, 1, 30):
        twins.check(twins.prompt(length, batch), max_new_tokens=new)
    assert len(captures) == 2


def test_the_least_recently_used_graph_is_dropped(captures, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    twins = Twins(GPU)
    for batch, count in (1, 1), (3, 2), (1, 2), (6, 3), (1, 3), (3, 4):
        twins.check(twins.prompt(batch=batch))
        assert (len(captures), alive(captures)) == (count, min(count, 2))


def test_memory_returns_after_the_call_and_with_the_model(captures):
    def generate(twins, **options):
        twins.fused.generate(**inputs, **USUAL | options)

    inputs = shared(GPU).prompt()
    generate(Twins(GPU))  # Workspaces last as long as the process.
    at_start, twins = allocated(), Twins(GPU)
    generate(twins)
    with_graph = allocated()
    generate(twins, max_new_tokens=40, **DETAILS)
    assert (allocated(), alive(captures)) == (with_graph, 1)
    del twins
    assert (allocated(), alive(captures)) == (at_start, 0)


def test_a_weight_that_changes_in_place_needs_no_new_graph(captures, without_gradients):
    twins = Twins(GPU)
    inputs = twins.prompt()
    before = twins.check(inputs)
    for model in twins:
        model.model.layers[1].mlp.up_proj.weight.scale.mul_(0.5)
    assert not torch.equal(twins.check(inputs).logits[1], before.logits[1])
    assert len(captures) == 1


def test_a_replaced_weight_frees_the_old_graphs(captures, without_gradients):
    twins = Twins(GPU)
    twins.check(inputs := twins.prompt())
    for model in twins:
        model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)
    twins.check(inputs)
    assert (len(captures), alive(captures)) == (2, 1)


@pytest.mark.parametrize("has_own_stream", [False, True])
def test_two_threads_sample_while_graphs_are_captured(has_own_stream):
    """The threads share one generator, so each result is checked by following its tokens afterwards."""
    twins = Twins(GPU)
    options = USUAL | DETAILS | {"do_sample": True, "max_new_tokens": 24}
    prompts = [twins.prompt(batch=batch) for batch in (1, 3, 3, 6, 1, 3)]

    def generate(inputs):
        with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
            output = twins.fused.generate(**inputs, **options)
            torch.cuda.current_stream().synchronize()
        return output

    torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(generate, prompts))
    for inputs, output in zip(prompts, outputs, strict=True):
        with without_graphs():
            expected = twins.fused.generate(**inputs, **options, logits_processor=[Following(output.sequences)])
        assert_exact(output.logits, expected.logits)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("has_graph", [False, True])
def test_an_error_during_a_capture(error, has_graph):
    twins, run_step = Twins(GPU), steps.run_step
    if has_graph:  # The capture that fails then shares its pool.
        twins.check(twins.prompt(batch=1))

    def failing(*args):
        logits = run_step(*args)
        if torch.cuda.is_current_stream_capturing():
            raise error
        return logits

    inputs, cache = twins.prompt(), CACHES["dynamic"](twins.config)
    with mock.patch.object(steps, "run_step", failing), pytest.raises(error):
        twins.fused.generate(**inputs, **USUAL, past_key_values=cache)
    assert not torch.cuda.is_current_stream_capturing()
    assert [layer.get_seq_length() for layer in cache.layers] == [7, 7]
    twins.check(inputs, do_sample=True)
    twins.check(twins.prompt(batch=1))


def test_a_prompt_on_the_cpu():
    twins = shared(GPU)
    inputs = twins.prompt()
    expected = twins.fused.generate(**inputs, **USUAL)
    actual = twins.fused.generate(**{name: part.cpu() for name, part in inputs.items()}, **USUAL)
    assert_exact(actual, expected.cpu())


def test_verify_sees_each_step():
    twins = shared(GPU)
    inputs = twins.prompt(batch=1)
    expected = twins.fused.generate(**inputs, **USUAL, **DETAILS)
    with plans.watching(lambda *call: None):
        assert "must see each product" in f8sub.explain_generate(twins.fused, **inputs).reason
        assert_same_output(twins.fused.generate(**inputs, **USUAL, **DETAILS), expected)
