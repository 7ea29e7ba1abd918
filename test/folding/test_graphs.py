"""The pass, on Inductor's graphs of small functions. They run op by op, so no compiler is needed."""

import pytest
import torch
import torch.nn.functional as F
from row_cases import WORK, folded, gelu_new, inputs_of, modulated, product, traced
from support import GRANULARITIES, assert_exact, each_granularity, relative_error

from f8sub import Float8DynamicConfig, PerRow, folding, ops
from f8sub.core.rows import program_from_text

FOLDED, SHARED, OWN = "with work folded into their cast", "with a shared cast", "with a cast of their own"
WIDTH = 128


def after_pass(function, width=WIDTH, dtype=torch.bfloat16):
    """The counts, and the ops of each row program. The results must be eager mode's, but for a rare code."""
    inputs = inputs_of(2, 5, width, dtype)
    module, counts = folded(function, inputs)
    for actual, expected in zip(module(*inputs), function(*inputs), strict=True):
        assert actual.dtype == expected.dtype and relative_error(actual, expected) < 2e-3
    assert "may_fold" not in module.code
    casts = module.graph.find_nodes(op="call_function", target=ops.cast_rows)
    return dict(counts), [[step.op for step in program_from_text(cast.args[1]).steps] for cast in casts], module


def large_work(module):
    """The arithmetic on whole activations that is left to Inductor."""
    nodes = (node for node in module.graph.nodes if torch.Tag.pointwise in getattr(node.target, "tags", ()))
    return [node.name for node in nodes if node.meta["val"].numel() >= 10 * WIDTH]


@pytest.mark.mostly_slow(quick=3)
@pytest.mark.parametrize("work", [name for name in WORK if name != "quick gelu"])
def test_all_of_the_work_folds_into_one_cast(work):
    def function(*inputs):
        x, *others = WORK[work](*inputs)
        return product(x), product(x, seed=1), *others

    counts, programs, module = after_pass(function)
    assert (counts, len(programs), large_work(module)) == ({FOLDED: 2}, 1, [])


def test_an_activation_that_is_spelled_out_is_one_step():
    counts, programs, _ = after_pass(lambda x, *others: [product(gelu_new(x))], dtype=torch.float32)
    assert (counts, programs) == ({FOLDED: 1}, [["input", "gelu_tanh"]])


@each_granularity
def test_a_shared_cast_is_exact(granularity):
    def function(x, *others):
        return [product(x, Float8DynamicConfig(granularity), seed) for seed in range(3)]

    inputs = inputs_of(1, 7, 300)
    module, counts = folded(function, inputs)
    assert counts == {SHARED: 3}
    for actual, expected in zip(module(*inputs), function(*inputs), strict=True):
        assert_exact(actual, expected)


def test_products_that_cast_differently_do_not_share():
    configs = Float8DynamicConfig(PerRow()), Float8DynamicConfig(GRANULARITIES["block"])
    assert after_pass(lambda x, *others: [product(x, config) for config in configs])[0] == {OWN: 2}


def test_an_early_reader_of_a_kept_value_moves_after_the_cast():
    def function(x, y, sample, vector):
        early = (total := x + y).cumsum(1).flip(0)
        return product(F.silu(total)), early

    assert after_pass(function)[1] == [["input", "input", "add", "convert", "silu", "convert"]]


def test_a_value_that_an_input_depends_on_stays_outside():
    def function(x, y, *others):
        total = x + y
        return [product(total * total.cumsum(1))]

    assert after_pass(function)[1] == [["input", "input", "mul"]]


def test_the_cast_input_is_kept_for_another_reader():
    counts, _, module = after_pass(lambda x, y, *others: [product(hidden := modulated(x, y, y)), hidden.flatten(0, 1)])
    assert (counts, large_work(module)) == ({FOLDED: 1}, [])


LEFT_ALONE = {
    "an unknown op": lambda x, y: x.sin(),
    "a product with an unknown op": lambda x, y: x * x.sin(),
    "an unknown op in float32": lambda x, y: x.float().sin().to(x.dtype),
    "an add with an alpha": lambda x, y: torch.add(x, y, alpha=2),
    "a division that rounds": lambda x, y: torch.div(x, 0.3, rounding_mode="floor"),
    "a mask": lambda x, y: x * (y > 0),
    "columns with gaps": lambda x, y: x[..., ::2] * 2,
    "a cat of tokens": lambda x, y: torch.cat([x, y], 1),
    "a norm of each head": lambda x, y: F.layer_norm(x.unflatten(-1, (2, -1)), [WIDTH // 2]).flatten(2),
}


@pytest.mark.mostly_slow(quick=4)
@pytest.mark.parametrize("work", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_what_is_left_to_inductor(work):
    assert after_pass(lambda x, y, *others: [product(work(x, y))])[:2] == ({OWN: 1}, [])


OTHER_STATISTICS = {
    "over tokens": lambda x: x.mean(1, keepdim=True),
    "over two dimensions": lambda x: x.mean((1, 2), keepdim=True),
    "unbiased": lambda x: torch.var_mean(x, -1, keepdim=True)[0],
}


@pytest.mark.parametrize("statistic", OTHER_STATISTICS.values(), ids=OTHER_STATISTICS)
def test_other_statistics_are_inputs(statistic):
    _, programs, _ = after_pass(lambda x, *others: [product(x - statistic(x))], dtype=torch.float32)
    assert programs == [["input", "input", "sub"]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.float8_e5m2])
def test_a_coarse_rounding_inside_an_activation_is_not_lost(dtype):
    after_pass(lambda x, *others: [product(x * torch.sigmoid(x.to(dtype).to(x.dtype)))])


def test_a_statistic_of_wider_rows_is_an_input():
    _, programs, _ = after_pass(lambda x, *others: [product(x[..., :32] - x.mean(-1, keepdim=True))])
    assert programs == [["input", "input", "sub"]]


def test_a_graph_with_streams_is_left():
    module = traced(lambda x, *others: [product(F.gelu(x))], inputs_of(2, 5, WIDTH))
    module.graph.find_nodes(op="call_function", target=ops.linear)[0].meta["custom"] = {"stream": 1}
    assert folding.fold_(module.graph) == {OWN: 1}
    (node,) = module.graph.find_nodes(op="call_function", target=ops.linear)
    assert node.meta["custom"] == {"stream": 1} and "may_fold" not in node.args[-1]


def test_a_row_that_is_too_wide_for_registers_is_left():
    assert after_pass(lambda x, *others: [product(x * 2)], width=(1 << 15) + 8)[0] == {OWN: 1}
