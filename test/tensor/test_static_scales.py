"""A static activation scale follows its weight through every op, and the product uses it."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from chains import COPIES, VIEWS, Chain
from support import assert_exact, relative_error, static_weight, uneven
from torch import nn

from f8sub import Float8StaticConfig, Float8Tensor, PerRow, explain
from f8sub.core import numerics

each_grouping = pytest.mark.parametrize("group_size", [None, 64])
pytestmark = pytest.mark.usefixtures("without_gradients")


def column_scales(weight):
    k = weight.shape[weight._grid.k_dim]
    return numerics.spread(weight.activation_scale, [k], weight._activation_grid.axes).expand(k)


def by_hand(x, weight, scales):
    codes = (x * (1 / scales)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return F.linear(codes.float() * scales, weight.dequantize())


@each_grouping
def test_the_product_uses_the_scale_and_saturates(device, group_size):
    weight, x = static_weight(48, 320, group_size), uneven(2, 3, 320)
    x[0, 0, 0] = 1e9
    expected = by_hand(x, weight, column_scales(weight))
    assert relative_error(F.linear(x.to(device), weight.to(device)), expected) < 1e-3
    assert relative_error(x.to(device) @ weight.to(device).t(), expected) < 1e-3
    batched = torch.bmm(x.to(device), torch.stack([weight, weight]).to(device).mT)
    assert relative_error(batched, expected) < 1e-3
    assert "static" in repr(weight) and "static" in explain(x, weight).activations


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("tokens", [3, 200])
def test_a_bad_number_spoils_its_own_token_alone(device, bad, tokens):
    weight, x = static_weight(64, 256).to(device, torch.bfloat16), uneven(tokens, 256).to(device, torch.bfloat16)
    x[1, 7] = bad
    is_nan = F.linear(x, weight).isnan()
    assert is_nan[1].all() and is_nan.sum() == 64


def test_an_unset_scale_is_an_error(device):
    weight = Float8Tensor.from_hp(uneven(16, 32, device=device), activation=Float8StaticConfig().activation)
    for function in F.linear, torch.compile(F.linear, backend="aot_eager", fullgraph=True):
        with pytest.raises(RuntimeError, match="not set yet.*calibrate_"):
            function(uneven(2, 32, device=device), weight)


@pytest.mark.parametrize("seed", range(60))
def test_each_column_keeps_its_scale_through_a_chain(seed):
    class Tracked(Chain):
        def apply(self, expression):
            before, k_dim = self.tensor, self.tensor._grid.k_dim
            if k_dim is not None:
                shape = [-1 if dim == k_dim else 1 for dim in range(before.dim())]
                expected = eval(
                    expression, {"t": column_scales(before).view(shape).expand(before.shape), "torch": torch}
                )
            try:
                super().apply(expression)
            except ValueError as refusal:  # Pieces side by side, whose columns have different scales.
                assert "static activation scale" in str(refusal) and ("cat" in expression or "stack" in expression)
                return
            if k_dim is not None and self.tensor is not before and (k_dim := self.tensor._grid.k_dim) is not None:
                lines = expected.movedim(k_dim, -1)
                assert_exact(column_scales(self.tensor).expand(lines.shape), lines)

    torch.manual_seed(seed)
    Tracked(static_weight(12, 200, [None, 32][seed % 2]), random.Random(seed)).run([*VIEWS, *COPIES], 8)


def test_groups_cannot_be_reshaped_away():
    assert static_weight(8, 128).view(8, 2, 64).activation_scale.shape == (1,)
    with pytest.raises(ValueError, match="K must stay one dimension"):
        static_weight(8, 128, 64).view(8, 2, 64)


@each_grouping
def test_copies_moves_and_files_carry_it(device, group_size, tmp_path):
    weight = static_weight(16, 200, group_size)[2:, 40:]
    torch.save(weight, tmp_path / "weight.pt")
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight.clone(), requires_grad=False)
    copies = (
        weight.to(device, copy=True),
        copy.deepcopy(weight),
        torch.load(tmp_path / "weight.pt"),
        layer.half().weight,
    )
    for copied in copies:
        assert copied.activation_scale.device == copied.device
        assert_exact(column_scales(copied).cpu(), column_scales(weight))
        assert copied.activation_scale.data_ptr() != weight.activation_scale.data_ptr()
    assert not torch.empty_like(weight).activation_scale.any()


@each_grouping
def test_a_whole_write_replaces_it_and_a_dense_one_keeps_it(group_size):
    target, source = static_weight(16, 200, group_size), static_weight(16, 200, group_size)
    held = target.activation_scale.clone()
    target.add_(uneven(16, 200))
    target.data = uneven(16, 200)
    assert_exact(target.activation_scale, held)
    assert_exact(target.detach().copy_(source).activation_scale, source.activation_scale)
    F.linear(x := uneven(2, 200), target)
    source.activation_scale.zero_()
    with pytest.raises(RuntimeError, match="not set yet"):  # The old scale was for the old weights.
        F.linear(x, target.copy_(source))


def test_parts_of_a_fused_weight_must_agree():
    first, second = static_weight(8, 64), static_weight(8, 64)
    fused = Float8Tensor.empty((16, 64), PerRow(), activation=first.activation)
    fused[:8].copy_(first)
    assert_exact(fused.activation_scale, first.activation_scale)
    for join in lambda: fused[8:].copy_(second), lambda: torch.cat([first, second]):
        with pytest.raises(ValueError, match="differ in their static activation scale"):
            join()
    assert not fused[8:].dequantize().any()
    second.activation_scale.copy_(first.activation_scale)
    fused[8:].copy_(second)
    x = uneven(3, 64)
    assert_exact(F.linear(x, fused), F.linear(x, torch.cat([first, second])))


def test_a_scale_for_another_format_is_refused():
    target = Float8Tensor.empty((8, 64), activation=Float8StaticConfig(activation_dtype=torch.float8_e5m2).activation)
    with pytest.raises(ValueError, match="float8_e4m3fn.*float8_e5m2"):
        target.copy_(static_weight(8, 64))


@pytest.mark.parametrize(
    "options", [{"activation_scale": torch.ones(1)}, {"activation": True, "activation_scale": torch.ones(2)}]
)
def test_the_constructor_checks_it(options):
    weight = static_weight(8, 64)
    options = options | ({"activation": weight.activation} if "activation" in options else {})
    with pytest.raises(ValueError, match="activation_scale"):
        Float8Tensor(weight.qdata, weight.scale, weight.block_size, **options)


@pytest.mark.slow
@each_grouping
def test_a_compiled_graph_reads_the_present_scale(device, group_size):
    torch.compiler.reset()
    weight, x = static_weight(64, 256, group_size).to(device), uneven(5, 192, device=device)

    def function(x, weight):
        return F.linear(x, weight[16:, 64:]), weight[:, :128].clone()

    compiled = torch.compile(function, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for _ in range(2):
        (product, part), (expected, expected_part) = compiled(x, weight), function(x, weight)
        assert_exact(product, expected)
        assert_exact(part.activation_scale, expected_part.activation_scale)
        weight.activation_scale.mul_(1.7)
