"""What a compiled call pays for each weight, and that its shortcuts never give a stale or misordered product."""

import copy
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from support import assert_exact, quantized, static_weight, uneven
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from f8sub import Float8DynamicConfig, Float8MMConfig, Float8Tensor, PerBlock, PerRow, PerTensor
from f8sub.core.specs import Prologue
from f8sub.nn import joint

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def fused(x, weight):
    return joint.project(x, [weight], [None])


each_product = pytest.mark.parametrize("product", [F.linear, fused], ids=["plain", "fused"])


def frozen(weight):
    return nn.Parameter(weight, requires_grad=False)


def layer(granularity=PerRow()):  # noqa: B008
    linear = nn.Linear(64, 64, bias=False)
    linear.weight = frozen(quantized(uneven(64, 64), granularity))
    return linear


class Recorder:
    """A backend that counts the inputs of the last graph, and whose later calls can replay, as CUDA graphs do."""

    def __init__(self, replays=False):
        self.replays = replays

    def __call__(self, graph, inputs):
        self.wrappers = sum(isinstance(value, Float8Tensor) for value in inputs)
        return aot_autograd(fw_compiler=self.compile)(graph, inputs)

    def compile(self, graph, inputs):
        self.inputs = len(inputs)
        self.static = len(torch._guards.TracingContext.get().fw_metadata.static_input_indices)
        outputs = []

        def run(values):
            if not (self.replays and outputs):
                outputs[:] = graph(*values)
            return list(outputs)

        run._boxed_call = True
        return run


def python_calls(function):
    events, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(before)
    return events.count("call")


@each_product
@pytest.mark.mostly_slow(quick=1)
def test_a_weight_costs_two_static_inputs_and_only_torchs_two_guards(product):
    def chain(layers, x):
        for linear in layers:
            x = product(x, linear.weight)
        return x

    def calls(count):
        torch.compiler.reset()
        layers, backend, x = nn.ModuleList(layer() for _ in range(count)), Recorder(replays=True), uneven(1, 64)
        compiled = torch.compile(chain, fullgraph=True, backend=backend)
        for _ in range(2):
            assert_exact(compiled(layers, x), chain(layers, x))
        assert (backend.inputs, backend.static) == (2 * count + 1, 2 * count)
        assert product is F.linear or backend.wrappers == 0
        return python_calls(lambda: compiled(layers, x))

    assert calls(5) - calls(2) <= 3 * 4  # Each guard is one function, which calls `__tensor_flatten__`.


@each_product
def test_the_parts_of_a_parameter_outside_a_module_are_static(product):
    backend, weight, x = Recorder(), frozen(static_weight(64, 64)), uneven(3, 64)
    compiled = torch.compile(lambda x, weight: product(x, weight), fullgraph=True, backend=backend)
    assert_exact(compiled(x, weight), product(x, weight))
    assert (backend.inputs, backend.static) == (4, 3)


@each_product
@pytest.mark.mostly_slow(quick=1)
def test_a_graph_follows_each_change_to_its_weight(product):
    linear, x = layer(), uneven(3, 64)
    compiled = torch.compile(lambda x: product(x, linear.weight), fullgraph=True, backend="aot_eager")
    e5m2 = Float8DynamicConfig(PerRow(), activation_dtype=torch.float8_e5m2).activation
    changes = [
        lambda: None,
        lambda: linear.load_state_dict(layer().state_dict()),
        lambda: setattr(linear.weight, "data", layer().weight.data),
        lambda: setattr(linear, "weight", layer().weight),
        lambda: setattr(linear.weight, "activation", e5m2),
        lambda: setattr(linear.weight, "mm_config", Float8MMConfig(emulate=True)),
        lambda: setattr(linear.weight, "data", layer(PerBlock([128, 128])).weight.data),
        lambda: setattr(linear.weight, "data", static_weight(64, 64)),
        lambda: linear.weight.activation_scale.mul_(3),
    ]
    for change in changes:
        change()
        assert_exact(compiled(x), product(x, linear.weight))


def test_copies_and_pickles_hold_nothing_that_a_graph_cached():
    weight = layer().weight
    torch.compile(fused, fullgraph=True, backend="eager")(uneven(3, 64), weight)
    for other in copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)):
        assert not {"_flattened", "_signature"} & set(vars(other))


@each_product
def test_symbolic_sizes_of_a_weight(product):
    compiled = torch.compile(lambda x, w: product(x, w), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, width in (48, 64), (80, 96):
        weight, x = quantized(uneven(rows, width), PerRow()), uneven(3, width)
        assert_exact(compiled(x, weight), product(x, weight))


@torch.compiler.allow_in_graph
def opaque_write(weight, values):
    weight[8:].copy_(values[8:])
    return values + 1


@pytest.mark.parametrize("order", ["wr", "rw", "rwr", "ro", "rwbr", "rbwr"])
def test_a_graph_that_writes_keeps_its_order(order):
    def steps(linear, x, values):
        results = []
        for step in order:
            if step == "r":
                results.append(fused(x, linear.weight))
            elif step == "w":
                linear.weight.copy_(values)
            elif step == "o":
                results.append(opaque_write(linear.weight, values))
            else:
                results.append(x.sum())
                torch._dynamo.graph_break()
        return results

    linear, x, values, backend = layer(), uneven(3, 64), uneven(64, 64), Recorder()
    twin = copy.deepcopy(linear)
    assert_exact(torch.compile(steps, backend=backend)(linear, x, values), steps(twin, x, values))
    assert_exact(linear.weight, twin.weight)
    assert "b" in order or (backend.wrappers, backend.inputs) == (1, 4)


@pytest.mark.slow
def test_inductor_reads_before_it_writes():
    def read_and_write(linear, x):
        result = fused(x.sin(), linear.weight)
        linear.weight.zero_()
        return result

    linear, x = layer(), torch.zeros(3, 64) + 100
    expected = fused(x.sin(), linear.weight)
    torch.testing.assert_close(torch.compile(read_and_write, fullgraph=True)(linear, x), expected)
    assert not linear.weight.dequantize().any()


def test_a_weight_from_any_source_or_computed_in_the_graph():
    def products(linear, x):
        weights = next(linear.parameters()), *dict(linear.named_parameters()).values(), linear.weight[16:]
        return [fused(x, weight) for weight in weights]

    linear, x = layer(), uneven(3, 64)
    assert_exact(torch.compile(products, fullgraph=True, backend="aot_eager")(linear, x), products(linear, x))


@pytest.mark.parametrize("prologue", [None, Prologue("silu_mul")], ids=["plain", "gated"])
@pytest.mark.parametrize("kind", ["rows", "static", "weight-only", "one scale"])
def test_experts(kind, prologue):
    weight = {
        "rows": lambda: quantized(uneven(3, 48, 64), PerRow()),
        "static": lambda: torch.stack([static_weight(48, 64) for _ in range(3)]),
        "weight-only": lambda: Float8Tensor.from_hp(uneven(3, 48, 64)),
        "one scale": lambda: quantized(uneven(3, 48, 64), PerTensor()),
    }[kind]()
    arguments = uneven(7, 128 if prologue else 64), weight, torch.tensor([2, 2, 7], dtype=torch.int32), prologue
    compiled = torch.compile(joint.project_by_expert, fullgraph=True, backend=(backend := Recorder()))
    assert_exact(compiled(*arguments), joint.project_by_expert(*arguments))
    assert backend.wrappers == (len(weight.scale) == 1)
