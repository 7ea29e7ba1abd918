import copy
import math
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from models import decoder, float8_names, gpt2, token_ids
from row_cases import WORK, folded, inputs_of, product
from support import GRANULARITIES, each_granularity, quantized, uneven
from torch import nn

from f8sub import (
    Float8DynamicConfig,
    Float8StaticConfig,
    Float8Tensor,
    Float8WeightOnlyConfig,
    MXFP8Config,
    PerRow,
    calibrate_,
    fuse_,
    linear,
    quantize_,
    verify,
)
from f8sub.ops import plans, rows
from f8sub.ops.gemm import choose
from f8sub.ops.gemm.choose import GEMM

pytestmark = [pytest.mark.usefixtures("without_gradients"), pytest.mark.filterwarnings("error:f8sub.verify")]

ROWS = Float8DynamicConfig(PerRow())
UP = "model.layers.0.mlp.up_proj"


def prepared(model, config=ROWS):
    original = model.state_dict()
    quantize_(model, config)
    return model, original


def mlp(config=ROWS, device="cpu", dtype=torch.float32):
    return prepared(nn.Sequential(nn.Linear(192, 320), nn.ReLU(), nn.Linear(320, 64)).to(device, dtype), config)


def errors_of(report):
    return {layer.name: layer.error for layer in report.layers}


def assert_only_wrong(report, name):
    """Float8's own noise is about 4%."""
    worst, *others = report.layers
    assert worst.name == name and worst.error > 0.3 and all(0 < other.error < 0.1 for other in others)


@pytest.fixture
def plant(monkeypatch, without_plans):
    """Has every backend run `fault(run, operands)` in place of its product, for one weight."""

    def plant(weight, fault):
        def faulty(backend, gemm, x):
            plan = backend.plan(gemm)

            def run(operands):
                is_chosen = operands.weight.data_ptr() == weight.qdata.data_ptr()
                return fault(plan.run, operands) if is_chosen else plan.run(operands)

            return adapted(SimpleNamespace(plan=lambda _: plan._replace(run=run)), gemm, x)

        monkeypatch.setattr(choose, "_plan", faulty)

    adapted = choose._plan
    return plant


def with_shifted_scales(run, operands):
    return run(operands._replace(weight_scale=operands.weight_scale.roll(1, 0).contiguous()))


CONFIGS = {name: Float8DynamicConfig(granularity) for name, granularity in GRANULARITIES.items()} | {
    "weight-only": Float8WeightOnlyConfig(),
    "mx": MXFP8Config(),
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_sound_model_passes_and_gives_what_it_gave(config, device):
    (model, original), x = mlp(config, device, torch.bfloat16), torch.randn(2, 9, 192).to(device, torch.bfloat16)
    before = model(x)
    with verify(model, tolerance=0.01) as kernels, verify(model, against="bf16", original=original) as rounding:
        assert torch.equal(model(x), before)
    assert sorted((layer.name, layer.tokens, layer.weight) for layer in kernels.layers) == [
        ("0", 18, "codes"),
        ("2", 18, "codes"),
    ]
    assert all(0.015 < layer.typical < layer.error < 0.08 for layer in rounding.layers)
    assert {layer.weight for layer in rounding.layers} == {"original"} and not rounding.unchecked


def test_the_errors_are_the_documented_ones():
    dense, x = nn.Linear(192, 320), uneven(40, 192, block=1)
    layer, original = prepared(copy.deepcopy(dense))
    with verify(layer, against="bf16", original=dense) as report, verify(layer, against="bf16") as without:
        out = torch.cat([layer(part) for part in x.split([1, 39])])
    size = dense(x).norm(dim=1, keepdim=True)
    errors, values = (out - dense(x)) / size, dense(x) / size
    features = errors.norm(dim=0) / values.norm(dim=0).clamp(min=math.sqrt(40 / 320))
    (result,) = report.layers
    assert result.error == pytest.approx(max(errors.norm(dim=1).max(), features.max()).item(), rel=1e-3)
    assert result.typical == pytest.approx(errors.norm().item() / math.sqrt(40), rel=1e-3)
    assert str(report).splitlines()[2].split() == [
        *(f"{result.error:.2%}", f"{result.typical:.2%}", "40", "original", "Linear")
    ]
    expected = F.linear(x, layer.weight.dequantize(), layer.bias)
    by_token = (out - expected).norm(dim=1) / expected.norm(dim=1)
    assert without.layers[0].typical == pytest.approx(by_token.square().mean().sqrt().item(), rel=1e-3)
    assert without.layers[0].weight == "dequantized"


def test_a_backend_that_applies_the_wrong_scales_is_caught(plant, device):
    model, _ = mlp(device=device)
    model[2].weight.copy_(uneven(64, 320, block=1, device=device))
    plant(model[2].weight, with_shifted_scales)
    message = r"^2 has an error of .* against reference.* 1 of 2 layers"
    with pytest.raises(RuntimeError, match=message), verify(model, tolerance=0.01) as report:
        model(torch.randn(3, 192, device=device))
    assert report.layers[0].error > 0.5 and report.layers[1].error < 0.01


def test_one_wrong_token_is_not_hidden_by_many_or_by_huge_ones(plant):
    (model, _), x = mlp(), torch.randn(2000, 192)
    x[0] *= 1e4
    plant(model[0].weight, lambda run, operands: run(operands).index_fill_(0, torch.tensor(1999), 0))
    with verify(model) as report:
        model(x)
    assert errors_of(report) == {"0": pytest.approx(1), "2": 0}


@each_granularity
def test_a_corrupted_stored_scale_is_caught_only_against_the_original(granularity):
    model, original = prepared(decoder(), Float8DynamicConfig(granularity))
    model.get_submodule(UP).weight.scale[-1, -1] *= 2
    with (
        verify(model, tolerance=0),
        verify(model, against="bf16", tolerance=0.1),
        pytest.raises(RuntimeError, match=f"^{UP} has an error"),
        verify(model, against="bf16", original=original, tolerance=0.1) as report,
    ):
        model(token_ids(20))
    assert_only_wrong(report, UP)


def test_one_wrong_row_among_thousands_stands_out_even_one_token_at_a_time():
    layer, original = prepared(nn.Linear(64, 4096))
    for factor, lowest, highest in (1, 0.02, 0.1), (2, 0.5, 1.1):
        layer.weight.scale[77] *= factor
        with verify(layer, against="bf16", original=original) as report:
            for x in torch.randn(16, 64):
                layer(x)
        assert lowest < report.layers[0].error < highest and report.layers[0].typical < 0.05


@pytest.mark.parametrize("factor", [0.1, 1e5])
def test_a_wrong_static_scale_is_caught_against_bf16(factor):
    (model, _), x = mlp(Float8StaticConfig()), torch.randn(32, 192)
    calibrate_(model, [x])
    model[2].weight.activation_scale *= factor
    with verify(model, tolerance=0), verify(model, against="bf16") as report:
        model(x)
    assert_only_wrong(report, "2")


def test_a_static_scale_with_room_to_spare_is_no_error():
    (model, _), x = mlp(Float8StaticConfig()), torch.randn(32, 192)
    calibrate_(model, [x])
    model[2].weight.activation_scale *= 10
    with verify(model, against="bf16") as report:
        model(x)
    assert errors_of(report)["2"] < 0.05


def test_calibration_is_neither_counted_nor_disturbed():
    (model, _), x = mlp(Float8StaticConfig()), torch.randn(32, 192)
    twin = copy.deepcopy(model)
    calibrate_(twin, [x])
    with verify(model, tolerance=0) as report:
        with pytest.raises(RuntimeError, match="not set yet"):
            model(x)
        calibrate_(model, [x])
        out = model(x[:5])
    assert [layer.tokens for layer in report.layers] == [5, 5] and torch.equal(out, twin(x[:5]))


@pytest.mark.parametrize("against", ["reference", "bf16"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_an_unexpected_non_finite_number_never_passes(plant, against, bad):
    model, _ = mlp()
    plant(model[2].weight, lambda run, operands: run(operands).index_put_((torch.tensor(1),) * 2, torch.tensor(bad)))
    with pytest.raises(RuntimeError, match="error of inf"), verify(model, against=against, tolerance=1e30) as report:
        model(torch.randn(3, 192))
    assert "2 (NaN or infinity in 1 tokens)" in str(report)


@pytest.mark.parametrize("against", ["reference", "bf16"])
def test_expected_nan_and_zeros_pass_but_a_lost_nan_does_not(plant, against):
    (layer, _), x = prepared(nn.Linear(192, 64, bias=False)), torch.randn(3, 192)
    x[0, 0], x[1] = math.nan, 0
    with verify(layer, against=against, tolerance=0.1) as report:
        layer(x)
    assert report.layers[0].non_finite == 1
    plant(layer.weight, lambda run, operands: run(operands).nan_to_num())
    with verify(layer, against=against) as report:
        layer(x)
    assert report.layers[0].error == math.inf


def test_a_stored_scale_of_nan_fails_against_the_original():
    model, original = mlp()
    model[0].weight.scale[3] = math.nan
    with verify(model, against="bf16", original=original) as report:
        model(torch.randn(3, 192))
    assert errors_of(report) == {"0": math.inf, "2": 0}


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("mode", ["eager", "fused", "compiled", "fused and compiled"])
def test_each_layer_has_its_own_line(mode):
    model, original = prepared(decoder("qwen2", num_hidden_layers=1))
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.normal_(0, 0.1)
    names, wrong = float8_names(model), "model.layers.0.self_attn.k_proj"
    model.get_submodule(wrong).weight.scale[0] *= 2
    if "fused" in mode:
        fuse_(model)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if "compiled" in mode else model
    ids, products = token_ids(20), []
    run(ids, use_cache=False)
    counting = plans.watching(lambda operation, *_: operation is GEMM and products.append(1))
    with verify(run, against="bf16", original=original) as report, verify(tolerance=0) as unnamed, counting:
        run(ids, use_cache=False)
    assert len(products) == (4 if "fused" in mode else 7)
    assert set(errors_of(report)) == names and {layer.weight for layer in report.layers} == {"original"}
    assert set(errors_of(unnamed)) == {f"Qwen2ForCausalLM.{name}" for name in names}
    assert_only_wrong(report, wrong)


@pytest.mark.filterwarnings("error:Using `torch.compile")
@pytest.mark.parametrize("is_warm", [False, True])
def test_blocks_do_not_compile_a_model_again(is_warm):
    (model, _), x, graphs = mlp(), torch.randn(3, 192), []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    if is_warm:
        compiled(x)
    for _ in range(3):
        with verify(tolerance=0) as report:
            compiled(x)
        assert set(errors_of(report)) == {"Sequential.0", "Sequential.2"}
    assert len(graphs) == 1


def test_a_module_that_raised_is_no_longer_running():
    (first, _), (second, _) = mlp(), prepared(nn.Linear(192, 64))
    with verify(tolerance=0) as report:
        with pytest.raises(RuntimeError):
            first(torch.randn(3, 7))
        second(torch.randn(3, 192))
    assert set(errors_of(report)) == {"Linear"} and not nn.modules.module._has_any_global_hook()


@pytest.mark.slow
def test_inductor(device):
    (model, original), x = mlp(device=device), torch.randn(20, 192, device=device)
    compiled = torch.compile(model, fullgraph=True)
    model[2].weight.scale.mul_(2)
    with verify(model, against="bf16", original=original) as report:
        compiled(x)
    assert_only_wrong(report, "2")


def test_transposed_weights_and_a_part_of_the_original():
    model, original = prepared(gpt2())
    del original["transformer.h.0.mlp.c_fc.weight"]
    with verify(model, against="bf16", original=original, tolerance=0.1) as report:
        model(token_ids(20))
    assert set(errors_of(report)) == float8_names(model)
    assert [layer.name for layer in report.layers if layer.weight != "original"] == ["transformer.h.0.mlp.c_fc"]


def test_tied_weights_share_a_line():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    original = {"1.weight": model[0].weight}
    model[0].weight = model[1].weight = nn.Parameter(quantized(model[0].weight, PerRow()), requires_grad=False)
    with verify(model, against="bf16", original=original, tolerance=0.1) as report:
        model(torch.randn(5, 64))
    assert [(layer.name, layer.tokens, layer.weight) for layer in report.layers] == [("0 = 1", 10, "original")]


VIEWS = {
    "rows": lambda w: w[70:200],
    "columns": lambda w: w[:, 32:160],
    "stepped": lambda w: w[5::3, ::2],
    "transposed": lambda w: w.t()[10:],
    "repeated row": lambda w: w[7].expand(4, -1),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_belongs_to_its_weight(view):
    model, original = mlp(CONFIGS["block"])
    weight = view(model[0].weight)
    x = torch.randn(1, weight.shape[1])
    with verify(model, against="bf16", original=original) as report:
        out = F.linear(x, weight)
    expected = F.linear(x, view(original["0.weight"]))
    assert [(layer.name, layer.weight) for layer in report.layers] == [("0", "original")]
    assert report.layers[0].typical == pytest.approx(((out - expected).norm() / expected.norm()).item(), rel=1e-3)


def test_weights_that_interleave_in_memory_are_told_apart():
    dense = uneven(64, 256)
    model, whole = nn.ModuleList(nn.Linear(128, 64) for _ in range(2)), quantized(dense, PerRow())
    for layer, part in zip(model, whole.chunk(2, 1), strict=True):
        layer.weight = nn.Parameter(part, requires_grad=False)
    original = {f"{index}.weight": part for index, part in enumerate(dense.chunk(2, 1))}
    with verify(model, against="bf16", original=original, tolerance=0.1) as report:
        for tokens, layer in enumerate(model, 3):
            layer(torch.randn(tokens, 128))
    assert {layer.name: layer.tokens for layer in report.layers} == {"0": 3, "1": 4}


def test_weights_that_no_model_holds():
    class Gathering(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight[torch.tensor([2, 0])])

    model, original = prepared(nn.Sequential(Gathering(64, 8)))
    first, second, x = quantized(uneven(16, 64), PerRow()), quantized(uneven(16, 64), PerRow()), torch.randn(3, 64)
    with verify(model, against="bf16", original=original, tolerance=0.2) as report:
        for weight in first, second, first:
            F.linear(x, weight), model(x)
    tokens = {"weight 1 (16×64)": 6, "weight 2 (16×64)": 3, "0.<2×64 copy>": 9}
    assert {layer.name: layer.tokens for layer in report.layers} == tokens
    assert {layer.weight for layer in report.layers} == {"dequantized"}


def test_a_weight_that_moves_keeps_its_line():
    (model, original), x = mlp(), torch.randn(3, 192)
    with verify(model, against="bf16", original=original, tolerance=0.1) as report:
        model(x)
        model[0].weight.data = model[0].weight.clone()
        model(x)
    assert [(layer.tokens, layer.weight) for layer in report.layers] == [(6, "original")] * 2


def test_codes_as_input_batches_autocast_and_gradients():
    (model, original), x = mlp(), torch.randn(4, 192)
    with verify(tolerance=0), verify(model, against="bf16", original=original, tolerance=0.1) as report:
        model[0](Float8Tensor.from_hp(x))
        torch.bmm(torch.randn(2, 3, 320), model[2].weight.view(2, 32, 320).mT)
        with torch.autocast("cpu"), torch.inference_mode():
            model(x)
        with torch.enable_grad():
            model[0](x.requires_grad_()).sum().backward()
    assert {layer.name: layer.tokens for layer in report.layers} == {"0": 16, "2": 10}


def stack_of_experts(granularity, device="cpu", is_transposed=False):
    """Four experts of 96×128, and the original in the layout that the module has."""
    dense, module = uneven(4, 96, 128, block=1, dtype=torch.bfloat16, device=device), nn.Module()
    weight = quantized(dense, granularity)
    module.up = nn.Parameter(weight.mT if is_transposed else weight, requires_grad=False)
    return module, {"up": dense.mT.contiguous() if is_transposed else dense}


def grouped(experts, ends):
    x = torch.randn(30, 128).to(experts.device, experts.dtype)
    return torch._grouped_mm(x, experts, torch.tensor(ends, dtype=torch.int32, device=x.device))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_one_expert_with_one_token_and_a_wrong_scale(device, is_transposed):
    module, original = stack_of_experts(PerRow(), device, is_transposed)
    experts = module.up if is_transposed else module.up.mT
    for factor, lowest, highest in (1, 0.02, 0.12), (2, 0.9, 1.2):
        module.up.scale[2] *= factor
        with verify(tolerance=0.01), verify(module, against="bf16", original=original) as report:
            grouped(experts, [12, 12, 13, 27])
        assert [(layer.name, layer.tokens, layer.weight) for layer in report.layers] == [("up", 27, "original")]
        assert lowest < report.layers[0].error < highest


@pytest.mark.parametrize(
    "fault", [with_shifted_scales, lambda run, operands: run(operands).index_fill_(0, torch.tensor(29), 1)]
)
def test_a_grouped_product_with_the_next_experts_scales_or_stray_rows_is_caught(plant, fault):
    module, _ = stack_of_experts(PerRow())
    plant(module.up, fault)
    with verify(module) as report:
        grouped(module.up.mT, [12, 12, 13, 27])
    assert errors_of(report)["up"] > 0.5


OUTPUTS = {
    "given": {"out_scale": 0.02},
    "groups": {"out_group_size": 16},
    "mx": {"out_group_size": 32, "out_mx_rule": "ceil"},
    "stochastic": {"out_group_size": 32, "seed": 7},
}


@pytest.mark.parametrize("options", OUTPUTS.values(), ids=OUTPUTS)
def test_float8_outputs_pass_and_feed_the_next_product(options, device):
    (model, original), x = mlp(device=device), torch.randn(2, 9, 192, device=device)
    before = linear(x, model[0].weight, model[0].bias, **options)
    with verify(model, tolerance=0.01), verify(model, against="bf16", original=original) as report:
        out = linear(x, model[0].weight, model[0].bias, **options)
        model[2](out)
    assert torch.equal(out.dequantize(), before.dequantize())
    assert 0.04 < report.layers[0].typical < 0.06 and report.layers[0].name == "0"  # Three roundings, and then one.
    assert 0.015 < report.layers[1].typical < 0.03


@pytest.mark.parametrize("options", OUTPUTS.values(), ids=OUTPUTS)
def test_a_wrong_output_scale_is_caught_and_not_overwritten(plant, options):
    def doubling(run, operands):
        codes = run(operands)
        operands.epilogue.out_scale.copy_(operands.epilogue.out_scale.float() * 2)
        return codes

    (model, _), x = mlp(), torch.randn(9, 192)
    right = linear(x, model[0].weight, **options).dequantize()
    plant(model[0].weight, doubling)
    plans.forget()
    with verify(model) as report:
        out = linear(x, model[0].weight, **options)
    assert errors_of(report) == {"0": pytest.approx(1)} and torch.equal(out.dequantize(), 2 * right)


@pytest.mark.parametrize("factor, lowest, highest", [(1.001, 0, 1e-4), (1.05, 0.02, 0.05)])
def test_a_code_that_a_sum_tips_over_passes_and_a_slightly_wrong_scale_does_not(plant, factor, lowest, highest):
    (model, _), x = mlp(), torch.randn(50, 192)
    right = linear(x, model[0].weight, out_scale=0.02).dequantize()
    plant(model[0].weight, lambda run, operands: run(operands._replace(weight_scale=operands.weight_scale * factor)))
    with verify(model) as report:
        out = linear(x, model[0].weight, out_scale=0.02)
    assert not torch.equal(out.dequantize(), right) and lowest <= errors_of(report)["0"] < highest


def test_an_output_scale_that_clips_is_caught_against_bf16():
    model, _ = mlp()
    with verify(tolerance=0), verify(model, against="bf16") as report:
        linear(torch.randn(9, 192), model[0].weight, out_scale=1e-4)
    assert errors_of(report)["0"] > 0.5


@pytest.mark.mostly_slow(quick=3)
@pytest.mark.parametrize(
    "config", [CONFIGS["block"], CONFIGS["mx"], Float8StaticConfig()], ids=["block", "mx", "static"]
)
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_a_mixture_of_experts(implementation, config):
    model, ids = decoder("mixtral", num_hidden_layers=1, num_local_experts=4).bfloat16(), token_ids(40)
    model, original = prepared(model, config)
    if isinstance(config, Float8StaticConfig):
        calibrate_(model, [ids])
    model.set_experts_implementation(implementation)
    wrong = "model.layers.0.mlp.experts.down_proj"
    scale = model.get_parameter(wrong).scale
    scale[1] = scale[1].float() * 2
    with verify(model, tolerance=0), verify(model, against="bf16", original=original) as report:
        model(ids)
    assert set(errors_of(report)) == float8_names(model) and report.layers[0].tokens == 80
    assert_only_wrong(report, wrong)


def test_nested_blocks_each_see_their_own_span_and_leave_nothing_behind():
    (model, _), x, replay = mlp(), torch.randn(1, 192), torch.cuda.CUDAGraph.replay
    with verify(model) as outer:
        model(x)
        with verify(model) as inner:
            model(x)
        model(x)
    model(x)
    assert (outer.layers[0].tokens, inner.layers[0].tokens) == (3, 1)
    assert not plans.is_watched() and torch.cuda.CUDAGraph.replay is replay


def test_every_thread_is_checked():
    model, _ = mlp()
    threads = [threading.Thread(target=lambda: [model(torch.ones(1, 192)) for _ in range(10)]) for _ in range(4)]
    with verify(model, tolerance=0) as report:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [layer.tokens for layer in report.layers] == [40, 40]


def test_an_exception_comes_through_and_the_report_is_kept():
    model, _ = mlp()
    with pytest.raises(KeyError), verify(model, against="bf16", tolerance=0) as report:
        model[0](torch.randn(3, 192))
        raise KeyError
    assert report.layers[0].error > 0 and not plans.is_watched()


def test_a_block_that_checks_nothing_does_not_pass():
    model, _ = mlp()
    with pytest.warns(RuntimeWarning, match="No float8 product was checked") as caught, verify():
        pass
    assert caught[0].filename == __file__
    with pytest.raises(RuntimeError, match="No float8 product was checked"), verify(model, tolerance=1):
        model(torch.randn(0, 192))


def test_a_replay_beside_checked_products_is_reported(monkeypatch):
    (model, _), replayed = mlp(), []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replayed.append)
    with pytest.warns(RuntimeWarning, match="CUDA graphs .* 1 replay"), verify(model) as report:
        model(torch.randn(3, 192))
        torch.cuda.CUDAGraph.replay("graph")
    assert replayed == ["graph"] and len(report.layers) == 2 and "CUDA graphs" in str(report)


@pytest.mark.gpu
def test_a_graph_is_reported_and_not_spoiled():
    (model, _), x = mlp(device="cuda", dtype=torch.bfloat16), torch.randn(4, 192, device="cuda").bfloat16()
    expected, graph = model(x), torch.cuda.CUDAGraph()
    with (
        pytest.raises(RuntimeError, match="2 captured product"),
        verify(model, tolerance=0.01),
        torch.cuda.graph(graph),
    ):
        out = model(x)
    with pytest.raises(RuntimeError, match="1 replay"), verify(model, tolerance=0.01):
        graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_fused_kernels_pass():
    model, _ = prepared(decoder(num_hidden_layers=1).to("cuda", torch.bfloat16))
    fuse_(model)
    with verify(model, tolerance=0.03) as report:
        model(token_ids(20, "cuda"))
    assert set(errors_of(report)) == float8_names(model)


def residual_block(*inputs):
    x, stream = WORK["flux"](*inputs)
    return product(x), stream


@pytest.mark.parametrize("fault", [0.0, math.nan])
def test_a_wrong_token_in_the_stream_that_a_folded_cast_stores(device, monkeypatch, fault):
    inputs, name = inputs_of(2, 5, 128, device=device), "values that a folded cast stores"
    graph, _ = folded(residual_block, inputs)
    with verify(tolerance=0.01) as sound:
        graph(*inputs)
    assert [layer.tokens for layer in sound.layers if layer.name == name] == [10]

    def faulty_plan(kernel, run, *others):
        def spoiled(given):
            codes, scales, stream = run(given)
            stream[1, 3] = fault
            return [codes, scales, stream]

        return plans.Plan(kernel, spoiled, *others)

    monkeypatch.setattr(rows, "Plan", faulty_plan)
    for against in "reference", "bf16":
        with (
            pytest.raises(RuntimeError, match=f"{name} has an error"),
            verify(against=against, tolerance=0.1) as report,
        ):
            graph(*inputs)
        stream, layer = report.layers
        assert stream.error >= 0.99 and layer.error < 0.1


def against_bf16(model, original):
    return verify(model, against="bf16", original=original)


MISTAKES = {
    "against= by keyword": lambda m: verify("bf16"),
    '"reference" or "bf16"': lambda m: verify(against="fp16"),
    "tolerance must .* nan": lambda m: verify(tolerance=math.nan),
    "tolerance must .* -1": lambda m: verify(tolerance=-1),
    "tolerance must .* True": lambda m: verify(tolerance=True),
    "no float8 weight": lambda m: verify(nn.Linear(2, 2)),
    "original needs the quantized": lambda m: against_bf16(None, {}),
    'and "bf16"': lambda m: verify(m, original={}),
    "or a state dict": lambda m: against_bf16(m, "a/folder"),
    "none of .* '0.weight'": lambda m: against_bf16(m, {"model.0.weight": torch.ones(320, 192)}),
    "before quantize_": lambda m: against_bf16(m, m),
    "no dense values": lambda m: against_bf16(m, {"0.weight": torch.ones(320, 192, device="meta")}),
    r"\(192, 320\) in original": lambda m: against_bf16(m, {"0.weight": torch.ones(192, 320)}),
}


@pytest.mark.parametrize("message, mistake", MISTAKES.items())
def test_wrong_arguments(message, mistake):
    with pytest.raises((TypeError, ValueError), match=message), mistake(mlp()[0]):
        pytest.fail("The block ran")
