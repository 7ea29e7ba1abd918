"""3-D weights as mixtures of experts use them, with a static activation scale for each expert."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import GRANULARITIES, assert_exact, relative_error, uneven

from f8sub import Float8DynamicConfig, Float8SchemeConfig, Float8Spec, Float8Tensor, MXFP8Config, PerBlock
from f8sub.core import numerics

each_grouping = pytest.mark.parametrize("group_size", [None, 64])
pytestmark = pytest.mark.usefixtures("without_gradients")


def experts(group_size=None, count=4, is_shared=False):
    activation = Float8SchemeConfig(
        input=Float8Spec("group" if group_size else "tensor", group_size=group_size)
    ).activation
    plain = Float8Tensor.from_hp(uneven(count, 24, 200))
    scale = torch.empty(*([] if is_shared else [count]), 4 if group_size else 1).uniform_(0.01, 0.05)
    return Float8Tensor(plain.qdata, plain.scale, plain.block_size, activation=activation, activation_scale=scale)


def element_scales(weight):
    """For each element, the static scale of the input that it meets."""
    k_dim = weight._grid.k_dim
    shape = weight.movedim(k_dim, -1).shape
    rows = weight.activation_scale.view(-1, weight.activation_scale.shape[-1])
    columns = numerics.spread(rows.t(), [shape[-1]], weight._activation_grid.axes).t()
    return (columns[:, None] if weight.dim() == 3 else columns).expand(shape).movedim(-1, k_dim)


CARRIED = [
    "t[2]",
    "t[-1, 3:, 70:]",
    "t[torch.tensor(1)]",
    "t[torch.tensor([3, 0, 3, -2])]",
    "t[torch.tensor([True, False, True, False])]",
    "t.index_select(-3, torch.tensor([2, 1]))",
    "t[1::2, 5:9, 30:170]",
    "t[:, [3, 1]]",
    "t[:, :, [150, 3, 64]]",
    "t.mT.contiguous()[1:, 100:]",
    "t.permute(0, 2, 1)[[1, 0]]",
    "t.chunk(2, 1)[1]",
    "t.unbind()[3]",
    "t[2:3].squeeze(0)",
    "t[2:3].expand(5, -1, -1)",
    "t.reshape(4, 24, 200)",
    "torch.cat([t[2:], t[:1]])",
    "torch.cat([t[1][None], t, t[0][None]])",
    "torch.cat([t[:2, :, 10:], t[2:, :, :-10]])",
    "torch.cat([t[:, 5:], t[:, :2]], 1)",
    "torch.cat([t[:2, :, 70:], t[2:, :, :9]], -1)",
    "torch.stack([t[3], t[1]])",
]


@each_grouping
@pytest.mark.parametrize("expression", CARRIED)
def test_each_element_keeps_its_scale(group_size, expression):
    weight = experts(group_size)
    result, values, scales = (
        eval(expression, {"t": t, "torch": torch}) for t in (weight, weight.dequantize(), element_scales(weight))
    )
    assert_exact(result, values)
    assert_exact(element_scales(result), scales)


@pytest.mark.parametrize(
    "expression",
    ["t[:, 0]", "t[None]", "t.transpose(0, 1)", "t.flatten(0, 1)", "t[[0, 1], [2, 3]]", "t[torch.eye(2).long()]"],
)
def test_the_experts_stay_the_first_of_three_dimensions(expression):
    with pytest.raises(ValueError, match="scale for each expert.*dequantize"):
        eval(expression, {"t": experts(), "torch": torch})


@each_grouping
def test_an_expert_aliases_its_row_and_copies_do_not(group_size):
    weight = experts(group_size)
    copies = weight.clone(), weight.half(), copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))
    before = weight.activation_scale.clone()
    weight[2].activation_scale.fill_(7)
    assert_exact(weight.activation_scale, before.index_fill(0, torch.tensor(2), 7))
    for copied in copies:
        assert_exact(copied.activation_scale, before)
    assert_exact(torch.empty_like(weight).activation_scale, before * 0)
    assert_exact(F.pad(weight, (0, 0, 0, 3, 0, 1)).activation_scale, F.pad(weight.activation_scale, (0, 0, 0, 1)))


@each_grouping
def test_writes(group_size):
    source, shared = experts(group_size), experts(group_size, is_shared=True)
    target = torch.empty_like(source)
    for expert in range(4):
        target[expert, :10].copy_(source[expert, :10])
        target[expert, 10:].copy_(source[expert, 10:])
    assert_exact(target.activation_scale, source.activation_scale)
    for refused in (
        lambda: target[0, :10].copy_(source[1, :10]),
        lambda: shared.copy_(source),
        lambda: torch.cat([source, shared], 1),
    ):
        with pytest.raises(ValueError, match="differ in their static activation scale"):
            refused()
    assert_exact(target, source)
    assert_exact(target.copy_(shared).activation_scale, shared.activation_scale.expand(4, -1))
    assert_exact(torch.empty_like(shared).copy_(target).activation_scale, shared.activation_scale)
    assert_exact(target.copy_(source).activation_scale, source.activation_scale)


def test_equal_scales_stack_to_one_and_other_shapes_are_refused():
    weight = experts()
    assert torch.stack([weight[1], weight[1]]).activation_scale.shape == (1,)
    with pytest.raises(ValueError, match=r"shape \(4, 1\) for a row per expert"):
        given = {"activation": weight.activation, "activation_scale": torch.ones(3, 1)}
        Float8Tensor(weight.qdata, weight.scale, weight.block_size, **given)


def dynamic_experts(granularity, config, **options):
    return lambda: Float8Tensor.from_hp(uneven(4, 24, 200), granularity, activation=config.activation, **options)


WEIGHTS = {name: dynamic_experts(grain, Float8DynamicConfig(grain)) for name, grain in GRANULARITIES.items()}
WEIGHTS |= {"mx": dynamic_experts(PerBlock([1, 32]), MXFP8Config(), mx_rule="ceil")}
WEIGHTS |= {"static": experts, "static groups": lambda: experts(64)}


def batched(x, ids, weight, transposed):
    return torch.bmm(weight[ids], x[:, :, None])[:, :, 0], torch.bmm(x[:, None], transposed[ids])[:, 0]


def one_by_one(x, ids, weight, transposed):
    return F.linear(x[:1], weight[ids[0]]), x[:1] @ transposed[ids[0]]


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_every_way_to_pick_experts_casts_as_one_linear_does(device, kind, backend):
    torch.compiler.reset()
    weight, x = WEIGHTS[kind](), uneven(5, 200, block=2)
    for picks in [3, 0, 3, 1, 2], [1, 1, 0, 2, 3]:
        expected = torch.stack([F.linear(row, weight[expert]) for row, expert in zip(x, picks, strict=True)])
        assert relative_error(torch.bmm(weight.dequantize()[picks], x[:, :, None])[:, :, 0], expected) > 0.01
        arguments = [tensor.to(device) for tensor in (x, torch.tensor(picks), weight, weight.mT.clone())]
        for function in batched, one_by_one:
            run = torch.compile(function, backend=backend, fullgraph=function is batched) if backend else function
            for result in run(*arguments):
                assert relative_error(result, expected[: len(result)]) < 1e-3


def test_an_adapter_is_added_to_the_dequantized_experts():
    weight, up, down = WEIGHTS["mx"](), uneven(4, 24, 2), uneven(4, 2, 200)
    assert_exact(torch.baddbmm(weight, up, down, alpha=0.5), torch.baddbmm(weight.dequantize(), up, down, alpha=0.5))
