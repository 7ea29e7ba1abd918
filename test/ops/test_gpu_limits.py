"""What only a real GPU can show: graphs, streams and very large operands."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import GRANULARITIES, assert_exact, each_granularity, quantized, relative_error, uneven

from f8sub import Float8MMConfig, Float8Tensor, PerRow, explain
from f8sub.ops.gemm import gluon

pytestmark = pytest.mark.gpu

FIRST_CALLS_IN_A_GRAPH = """
import torch, torch.nn.functional as F
from support import GRANULARITIES, assert_exact, quantized, uneven
weight = quantized(uneven(256, 512, dtype=torch.bfloat16), GRANULARITIES["{granularity}"]).cuda()
inputs = [uneven(tokens, 512, dtype=torch.bfloat16, device="cuda") for tokens in (2, 200)]
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    outputs = [F.linear(x, weight) for x in inputs]
for x in inputs:
    x.normal_()
graph.replay()
for x, out in zip(inputs, outputs):
    assert_exact(out, F.linear(x, weight))
"""


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_a_process_may_make_its_first_calls_during_graph_capture(granularity):
    test_folder = Path(__file__).parents[1]
    program = f"import sys; sys.path[:0] = {[str(test_folder / 'helpers'), str(test_folder.parent)]}"
    subprocess.run([sys.executable, "-c", program + FIRST_CALLS_IN_A_GRAPH.format(granularity=granularity)], check=True)


@each_granularity
@pytest.mark.parametrize("tokens", [8, 300])
def test_chained_calls_on_two_streams_and_in_replays_agree(granularity, tokens):
    """Kernels overlap their predecessors, so a missing wait would show as a result that changes."""
    sources = [quantized(uneven(2048, 2048, dtype=torch.bfloat16, device="cuda") / 64, granularity) for _ in range(3)]
    x = uneven(tokens, 2048, dtype=torch.bfloat16, device="cuda")

    def chain(after_each=lambda: None):
        weight, out = torch.empty_like(sources[0]), x
        for source in sources:
            out = F.linear(F.linear(out, weight.copy_(source)), weight)
            after_each()
        return out

    expected = chain(torch.cuda.synchronize)
    streams, outputs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for stream in streams * 10:
        with torch.cuda.stream(stream):
            outputs.append(chain())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = chain()
    for _ in range(1000):
        graph.replay()
        outputs.append(replayed.clone())
    assert (torch.stack(outputs) == expected).all()
    for source in sources:
        x = F.linear(F.linear(x, source), source)
    assert_exact(expected, x)


@pytest.mark.parametrize("tokens", [2, 600])
def test_a_new_thread_may_begin_with_a_cached_plan(tokens):
    """Weight-only, so that no cast runs first."""
    weight = Float8Tensor.from_hp(uneven(1024, 512, dtype=torch.bfloat16, device="cuda"))
    x, other = uneven(tokens, 512, dtype=torch.bfloat16, device="cuda"), weight.clone()
    expected = F.linear(x, weight)
    with ThreadPoolExecutor(1) as thread:
        assert_exact(thread.submit(F.linear, x, other).result(), expected)


def test_more_than_2_to_the_31_elements():
    """One test, so that parallel workers do not hold several such operands at once."""
    rows, k = 2**17 + 128, 2**14
    big = torch.randn(rows, k, dtype=torch.bfloat16, device="cuda")
    small = torch.randn(80, k, dtype=torch.bfloat16, device="cuda")
    big[-1, -1] = 40  # So that the last rows alone have the whole tensor's amax.
    emulated = Float8MMConfig(emulate=True)
    for granularity in GRANULARITIES.values():
        tail = quantized(big[-128:], granularity, mm_config=emulated)
        weight = quantized(big, granularity)
        for x in small[:2], small:
            assert relative_error(F.linear(x, weight)[:, -128:], F.linear(x, tail)) < 2**-8
        del weight
        expected = F.linear(big[-128:], quantized(small, granularity, mm_config=emulated))
        assert relative_error(F.linear(big, quantized(small, granularity))[-128:], expected) < 2**-8

    weight = Float8Tensor.from_hp(big, PerRow())  # Transposed, the long strides are along K.
    selector = torch.zeros(2, rows, dtype=torch.bfloat16, device="cuda")
    selector[:, -1] = 1
    assert_exact((selector @ weight)[0], weight[-1])
    del weight
    x, weight = big[:, :32], quantized(big[: 2**14, :32], PerRow())  # Now the output is the large one.
    assert relative_error(F.linear(x, weight)[-128:], F.linear(x[-128:], weight)) < 2**-8


def test_another_backend_runs_what_torch_refuses(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")

    x, weight = uneven(173, 256, device="cuda"), quantized(uneven(112, 256, device="cuda"), PerRow())
    monkeypatch.setattr(gluon, "refusal", lambda product: "as on another card")
    assert explain(x, weight).backend == "scaled_mm"
    monkeypatch.setattr("f8sub._torch.scaled_mm", refuse)
    assert relative_error(F.linear(x, weight), F.linear(x.cpu(), weight.cpu())) < 5e-4
    assert "CUBLAS_STATUS_NOT_SUPPORTED" in explain(x, weight).passed_over["scaled_mm"]
