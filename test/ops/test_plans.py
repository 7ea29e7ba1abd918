"""The one cache of plans, and what happens when a kernel does not compile."""

import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import GPUS, assert_exact, quantized, uneven

from f8sub import Float8Tensor, PerRow, explain, kernels, verify
from f8sub.core import hardware
from f8sub.ops import plans
from f8sub.ops.gemm import choose, reference

pytestmark = pytest.mark.usefixtures("without_plans")


@pytest.fixture
def planned(monkeypatch):
    """The token counts for which a GEMM has been planned."""
    counts, plan = [], reference.plan
    monkeypatch.setattr(reference, "plan", lambda gemm: counts.append(gemm.mnk[0]) or plan(gemm))
    return counts


def test_weights_of_one_shape_share_the_plan_for_a_new_length(planned):
    weights = [quantized(uneven(16, 32), PerRow()) for _ in range(5)]
    for tokens in 3, 7, 3:
        for weight in weights:
            F.linear(uneven(tokens, 32), weight)
    assert planned == [3, 7]


def test_a_full_cache_keeps_the_plans_in_use(planned, monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 8)
    weight = quantized(uneven(16, 32), PerRow())
    for tokens in range(2, 40):
        F.linear(uneven(1, 32), weight)
        F.linear(uneven(tokens, 32), weight)
    assert planned == list(range(1, 40)) and len(plans._entries) <= 8


@pytest.fixture
def break_kernel(monkeypatch):
    """The CPU stands for an L40S, on which a kernel fails to compile. It gives the list of attempts."""
    launch = pytest.importorskip("f8sub.kernels.launch")
    attempts = []

    def fail(*arguments, **options):
        attempts.append(1)
        raise AttributeError("module 'triton.language' has no attribute 'dot'")

    def break_kernel(kernel):
        monkeypatch.setattr(hardware, "describe", lambda device: GPUS["L40S"])
        monkeypatch.setattr(launch.Launch, "_compile_and_run", launch.Launch.compile)
        monkeypatch.setattr(kernel, "warmup", fail)
        return attempts

    yield break_kernel
    kernels.FAILURES.clear()


def test_a_gemm_that_does_not_compile_warns_once(break_kernel, monkeypatch):
    from f8sub.kernels.gemm.portable import portable_gemm

    weight, xs = Float8Tensor.from_hp(uneven(16, 32)), [uneven(tokens, 32) for tokens in (1, 2, 40, 300)]
    expected = [F.linear(x, weight) for x in xs]
    plans.forget()
    attempts = break_kernel(portable_gemm)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setitem(choose.BACKENDS, "scaled_mm", reference)
    monkeypatch.setattr(choose, "_fastest_first", lambda gemm: ["triton", "scaled_mm"])
    with pytest.warns(RuntimeWarning, match="falls back.*portable_gemm does not compile.*no attribute 'dot'"):
        assert_exact(F.linear(xs[0], weight), expected[0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for x, product in zip(xs, expected, strict=True):
            assert_exact(F.linear(x, weight), product)
        explanation = explain(uneven(9, 32), weight)
    assert len(attempts) == 1
    assert explanation.backend == "scaled_mm" and "no attribute 'dot'" in explanation.passed_over["triton"]


def attention_operands():
    keys, values = (Float8Tensor.from_hp(torch.randn(1, 2, 40, 64)) for _ in range(2))
    return torch.randn(1, 2, 1, 64), keys, values


def test_attention_that_does_not_compile_runs_in_torch(break_kernel):
    from f8sub.kernels.attention.decode import decode

    operands = attention_operands()
    expected = F.scaled_dot_product_attention(*operands)
    plans.forget()
    break_kernel(decode)
    with pytest.warns(RuntimeWarning, match="decode does not compile"):
        assert_exact(F.scaled_dot_product_attention(*operands), expected)
    explanation = explain(*operands)
    assert explanation.backend == "reference" and "no attribute 'dot'" in explanation.passed_over["triton"]


def test_verify_sees_attention(device):
    with verify(tolerance=1e-3) as report:
        F.scaled_dot_product_attention(*(operand.to(device) for operand in attention_operands()))
    assert [(layer.name, layer.tokens) for layer in report.layers] == [("attention over a float8 cache", 1)]


def test_each_ops_function_has_the_parameters_of_its_schema():
    from f8sub.ops.attention import library as attention
    from f8sub.ops.gemm import library as gemm

    for module in gemm, attention:
        ops = {name: op for name, op in vars(module).items() if isinstance(op, torch._ops.OpOverload)}
        assert ops
        for name, op in ops.items():
            parameters = inspect.signature(getattr(module, f"_{name}")).parameters.values()
            names = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_POSITIONAL]
            assert names == [argument.name for argument in op._schema.arguments][: len(names)]
