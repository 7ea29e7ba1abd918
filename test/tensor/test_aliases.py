"""A compiled write reaches every tensor over the same codes or scales, as an eager one does."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_exact, static_weight, uneven
from torch._dynamo.testing import CompileCounterWithBackend

from f8sub import Float8Tensor, PerBlock


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def rebuilt(w):
    return Float8Tensor(w.qdata, w.scale, w.block_size)


def new_weight():
    return Float8Tensor.from_hp(uneven(8, 64, block=2), PerBlock([1, 32]))


def check_like_eager(function, compiled, inputs_of, weight):
    twin = weight.clone()
    assert_exact(compiled(*inputs_of(weight)), function(*inputs_of(twin)))
    assert_exact(weight, twin)


def write_then_read(target, other):
    target.add_(1)
    return other.dequantize()


OVERLAPS = {
    "two tensors": (write_then_read, lambda w: (w, rebuilt(w))),
    "a view": (write_then_read, lambda w: (w, w[:4])),
    "deep copies": (write_then_read, lambda w: copy.deepcopy((w, w[2:]))),
    "only scales": (write_then_read, lambda w: (w, Float8Tensor(w.qdata.clone(), w.scale, w.block_size))),
    "its scale is read": (lambda w: w.add_(1).dequantize() + w.scale[0, 0], lambda w: (w,)),
    "its scale is written": (lambda w: w.scale.mul_(2)[0, 0] + w.dequantize(), lambda w: (w,)),
    "the scale is an input": (lambda w, s: s.mul_(2)[0, 0] + w.dequantize(), lambda w: (w, w.scale[2:].detach())),
    "the reader is built inside": (lambda w: write_then_read(w, rebuilt(w)), lambda w: (w,)),
    "the target is built inside": (lambda w: write_then_read(rebuilt(w), w), lambda w: (w,)),
}


def step_with_a_new_scale(weight):
    weight.activation_scale.fill_(0.5)
    return F.linear(torch.linspace(-50, 50, 64)[None], weight)


@pytest.mark.mostly_slow(quick=3)
@pytest.mark.parametrize("case", [*OVERLAPS, "a static scale"])
def test_a_write_to_shared_memory_breaks_the_graph(case):
    function, inputs_of = OVERLAPS.get(case, (step_with_a_new_scale, lambda w: (w,)))
    weight = new_weight() if case in OVERLAPS else static_weight(8, 64)
    before = weight.clone()
    with pytest.raises(RuntimeError, match="memory that a Float8Tensor shares"):
        torch.compile(function, backend="aot_eager", fullgraph=True)(*inputs_of(weight))
    assert_exact(weight, before)
    torch.compiler.reset()
    check_like_eager(function, torch.compile(function, backend="aot_eager"), inputs_of, weight)


@pytest.mark.slow
def test_a_graph_in_the_cache_on_disk_does_not_serve_aliases():
    for inputs_of in (lambda w: (w, w.clone())), (lambda w: (w, rebuilt(w))):
        torch.compiler.reset()
        check_like_eager(write_then_read, torch.compile(write_then_read), inputs_of, new_weight())


APART = {
    "rows": (write_then_read, lambda w: (w[4:], w[:4])),
    "columns": (write_then_read, lambda w: (w[:, :32], w[:, 32:])),
    "one tensor twice": (write_then_read, lambda w: (w, w)),
    "only reads": (lambda w, s, d: d.add_(s[0, 0]) + w.dequantize(), lambda w: (w, w.scale[2:], torch.ones(1))),
}


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize("case", APART)
def test_a_write_beside_shared_memory_is_compiled(case):
    (function, inputs_of), counter = APART[case], CompileCounterWithBackend("aot_eager")
    check_like_eager(function, torch.compile(function, backend=counter, fullgraph=True), inputs_of, new_weight())
    assert counter.frame_count == 1


def random_part(rng):
    rows = rng.choice([":", ":4", "4:", "2:6", "::2", "1::2", "3"])
    part = f"w[{rows}, {rng.choice([':', ':', ':32', '32:'])}]"
    return rng.choice([part, f"{part}.detach()", f"rebuilt({part})"])


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize("seed", range(16))
def test_any_order_of_writes_and_reads_on_any_parts(seed):
    rng = random.Random(seed)
    parts = compile(", ".join(random_part(rng) for _ in range(3)), "parts", "eval")
    steps = [(rng.randrange(3), rng.random() < 0.5) for _ in range(4)]

    def run(*tensors):
        reads = [tensors[i].add_(0.5).dequantize() if writes else tensors[i].dequantize() for i, writes in steps]
        return torch.cat([values.flatten() for values in reads])

    compiled = torch.compile(run, backend="aot_eager")
    check_like_eager(run, compiled, lambda w: eval(parts, {"w": w, "rebuilt": rebuilt}), new_weight())
