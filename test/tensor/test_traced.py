"""Views, gathers and writes inside torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from chains import aliases
from support import assert_exact, quantized, uneven
from torch._dynamo.testing import CompileCounterWithBackend

from f8sub import Float8DynamicConfig, Float8Tensor, PerBlock, PerRow, PerTensor

BLOCKS = PerBlock([128, 128])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def views(w):
    return (
        *(w[64:], w[3::5, 7:], w[200], w[200, 130], w[:, 130:131], w[5:5], w.t()[None, 70:], w.chunk(3, 1)[1]),
        *(w.split([100, 284])[1], w[130:131].expand(2, 7, -1), w[64:192].view(2, 64, 320), w.view(3, 128, 320)[:, 5:9]),
    )


def gathers(w, i):
    return w[i], w[:, i], w[i, i], w.index_select(1, i), torch.cat([w[70:], w[:9]]), torch.stack([w, w]), w[70:].clone()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("granularity", "backend", "dynamic"),
    [(BLOCKS, "inductor", False), (BLOCKS, "aot_eager", True), (PerRow(), "aot_eager", True)],
)
def test_returned_views_are_exact_and_alias(granularity, backend, dynamic):
    weight = quantized(uneven(384, 320), granularity)
    for view, expected in zip(compiled(views, backend, dynamic=dynamic)(weight), views(weight), strict=True):
        assert_exact(view, expected)
        assert view.numel() == 0 or (aliases(view.qdata, weight.qdata) and aliases(view.scale, weight.scale))
        assert view.numel() == 0 or view._grid.shares == expected._grid.shares


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize(("granularity", "dynamic"), [(BLOCKS, True), (PerTensor(), False)])
def test_gathers(dynamic, granularity):
    weight, index = quantized(uneven(384, 320), granularity), torch.tensor([300, 0, 128])
    results = compiled(gathers, dynamic=dynamic)(weight, index)
    for result, expected in zip(results, gathers(weight.dequantize(), index), strict=True):
        assert_exact(result, expected)


def test_views_that_stay_inside_the_graph():
    def function(w, ids):
        return [view.dequantize() for view in views(w)] + [F.embedding(ids, w), w.refine((1, 64)).half().dequantize()]

    weight, ids = quantized(uneven(384, 320), BLOCKS), torch.tensor([[300, 0]])
    assert_exact(compiled(function)(weight, ids), function(weight, ids))


def test_a_shard_as_the_input():
    weight = Float8Tensor.from_hp(uneven(384, 320), BLOCKS)
    copy, view = compiled(lambda w: w[60:, 1::2].clone()), compiled(lambda w: w[60:, 1::2])
    for shard in (weight[:200, 9:], weight[128:328, 9:], weight.t()[5::3]):
        assert_exact(copy(shard), shard[60:, 1::2])
    assert_exact(view(weight[:200]), weight[60:200, 1::2])
    with pytest.raises(NotImplementedError, match=r"starts inside its storage.*clone\(\)"):
        view(weight[128:328])


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("granularity", [PerRow(), PerTensor(), PerBlock([1, 128])])
def test_the_token_count_stays_symbolic(granularity):
    def function(x):
        rows = Float8Tensor.from_hp(x, granularity).flatten(0, 1)
        return rows[1:, 70:].t().clone()

    counter = CompileCounterWithBackend("aot_eager")
    traced = compiled(function, counter, dynamic=True)
    for tokens in (5, 9, 70):
        x = uneven(3, tokens, 200)
        assert_exact(traced(x), function(x))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_no_symbol_outlives_its_trace():
    config = Float8DynamicConfig(BLOCKS, activation_value_ub=30.0)
    activation, block_size = config.activation, [64, 32]

    def function(x):
        return Float8Tensor.from_hp(x, PerTensor(), activation=activation).refine(block_size)

    weight = compiled(function, dynamic=True)(uneven(200, 300))
    fields = [*weight.block_size, *weight.block_offset, *vars(weight.activation).values()]
    assert {type(field) for field in fields} == {int, float, bool, torch.dtype, type(None)}
    assert (weight.block_size, weight.activation) == ((64, 32), activation)


def writes(w, codes, dense):
    w[:128].copy_(codes[:128])
    w[128:256] = dense[128:256]
    w[256:].add_(dense[256:])
    w[70:90].zero_()
    w[5::3].copy_(w[5::3].dequantize() * -0.5)
    return w[70:].clone()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("granularity", "backend", "dynamic"),
    [(PerRow(), "aot_eager", True), (BLOCKS, "inductor", False)],
)
def test_writes(granularity, backend, dynamic):
    weight, codes = (Float8Tensor.from_hp(uneven(384, 200), granularity) for _ in range(2))
    expected, dense = weight.clone(), uneven(384, 200)
    assert_exact(compiled(writes, backend, dynamic=dynamic)(weight, codes, dense), writes(expected, codes, dense))
    assert_exact(weight, expected)


def test_a_compiled_write_is_checked_each_time_it_runs():
    @compiled
    def write(w, source):
        w[70:] = source

    weight = Float8Tensor.from_hp(uneven(256, 128), BLOCKS)
    write(weight, torch.zeros(186, 128))
    before = weight.dequantize()
    assert before[:70].any() and not before[70:].any()
    with pytest.raises(ValueError, match="refine"):
        write(weight, torch.full((186, 128), 1e6))
    assert_exact(weight, before)


def test_a_written_tensor_is_returned_whole_or_not_at_all():
    weight, dense = Float8Tensor.from_hp(uneven(8, 8)), uneven(8, 8)
    with pytest.raises(RuntimeError, match="cannot return a view.*clone"):
        compiled(lambda w: w[2:].fill_(7))(weight)
    assert compiled(lambda w: w.copy_(dense))(weight) is weight
    assert_exact(weight, Float8Tensor.from_hp(dense))

    def fused(part):
        whole = Float8Tensor.empty((16, 8))
        whole[8:] = part
        return whole

    assert_exact(compiled(fused)(weight), fused(weight))


def test_a_write_into_a_view_that_was_passed_in():
    weight = Float8Tensor.from_hp(uneven(8, 8))
    expected = weight.dequantize()
    expected[2:5] = 7
    compiled(lambda shard: shard.fill_(7))(weight[2:5])
    assert_exact(weight, expected)


def test_the_compile_cache_tells_grids_and_releases_apart(monkeypatch):
    weight = Float8Tensor.empty((256, 256), BLOCKS)
    assert weight._stable_hash_for_caching() == weight.clone()._stable_hash_for_caching()
    keys = [weight[start : start + 200].clone()._stable_hash_for_caching() for start in (0, 1)]
    monkeypatch.setattr("f8sub.tensor.tracing.source_digest", lambda: b"another release")
    assert len({*keys, weight[:200].clone()._stable_hash_for_caching()}) == 3


def test_an_unsupported_op_names_dequantize():
    with pytest.raises(RuntimeError, match=r"dequantize\(\)"):
        compiled(lambda w: w * 2)(Float8Tensor.from_hp(uneven(8, 8)))


@pytest.mark.parametrize(
    "expression",
    [
        *["w", "w[1, 5, 7]", "w[1:, ::5, 3::2].permute(2, 0, 1)", "w[:, 3:4].expand(2, -1, 5, -1)", "w.flatten(0, 1)"],
        *[
            "w.flatten(0, 1)[5:20]",
            "w.flatten(0, 1)[3::7]",
            "w.view(3, 3, 4, 8)[:, :, 1:3]",
            "w[1, 2:10].view(4, 2, 8)",
        ],
    ],
)
def test_as_strided_finds_the_view_that_has_the_strides(expression):
    weight = Float8Tensor.from_hp(uneven(3, 12, 8, block=1), PerBlock([4, 4]))
    view = eval(expression, {"w": weight})
    assert_exact(weight.as_strided(view.shape, view.stride(), view.storage_offset()), view)


@pytest.mark.parametrize("layout", [((4,), (9,), 0), ((3, 3), (1, 1), 16), ((2, 8), (8, 1), 24)])
def test_as_strided_refuses_diagonals_overlaps_and_elements_outside(layout):
    shard = Float8Tensor.from_hp(uneven(8, 8), PerBlock([4, 4]))[:4]
    with pytest.raises(NotImplementedError, match=r"dequantize\(\)"):
        shard.as_strided(*layout)
