"""What `quantize_` and `dequantize_` do to a layer. Which layers they take is in test_selection.py."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from models import decoder, float8_names
from support import GPUS, LiveBytes, assert_exact, each_granularity, quantized, relative_error, uneven
from torch import nn
from torchao import quantization as torchao
from transformers.pytorch_utils import Conv1D

from f8sub import (
    Float8DynamicConfig,
    Float8MMConfig,
    Float8Tensor,
    Float8WeightOnlyConfig,
    MXFP8Config,
    PerBlock,
    PerRow,
    PerTensor,
    dequantize_,
    quantize_,
)
from f8sub.core import hardware
from f8sub.quantization import parts

ROWS = Float8DynamicConfig(PerRow())


def mlp():
    return nn.Sequential(nn.Linear(200, 320), nn.ReLU(), nn.Linear(320, 136, bias=False))


def identities(model):
    return [id(parameter) for parameter in model.parameters()]


@each_granularity
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_linear_gets_a_float8_parameter(granularity, dtype, device):
    layer = nn.Linear(200, 320).to(device, dtype)
    dense, bias = layer.weight.detach().copy_(uneven(320, 200) / 16), layer.bias
    report = quantize_(layer, Float8DynamicConfig(granularity))

    assert report.quantized == ["Linear"]
    assert isinstance(layer.weight, Float8Tensor) and isinstance(layer.weight, nn.Parameter)
    assert not layer.weight.requires_grad and layer.bias is bias
    assert_exact(layer.weight, quantized(dense, granularity))
    x = uneven(5, 200, dtype=dtype, device=device)
    assert layer(x).dtype == dtype
    assert relative_error(layer(x), F.linear(x, dense, bias)) < 0.06  # Each operand is rounded by about 2.7%.


def test_every_field_of_a_config_reaches_the_weight():
    mm_config = Float8MMConfig(use_fast_accum=True, pad_inner_dim=True)
    dtypes = {"weight_dtype": torch.float8_e5m2, "activation_dtype": torch.float8_e4m3fnuz}
    config = Float8DynamicConfig(PerBlock([128, 128]), **dtypes, activation_value_ub=2, mm_config=mm_config)
    layer = nn.Linear(256, 256, bias=False)
    quantize_(layer, config)
    weight = layer.weight
    assert (weight.qdata.dtype, weight.activation.dtype) == tuple(dtypes.values())
    assert (weight.block_size, weight.mm_config) == ((128, 128), mm_config)
    assert_exact(layer(torch.full((1, 256), 50.0)), layer(torch.full((1, 256), 2.0)))


@pytest.mark.parametrize("granularity", [PerTensor(), PerRow(), PerBlock([128, 128]), PerBlock([3, 20])], ids=repr)
def test_weight_only_leaves_activations_alone(granularity, device):
    layer, x = nn.Linear(200, 320).to(device, torch.float16), uneven(5, 200, dtype=torch.float16, device=device)
    quantize_(layer, Float8WeightOnlyConfig(granularity))
    expected = F.linear(x.double(), layer.weight.dequantize(torch.float64), layer.bias.double())
    assert relative_error(layer(x), expected) < 2e-3  # Casting x to float8 would give 3e-2.


@pytest.mark.parametrize("quantize", [quantize_, torchao.quantize_], ids=["ours", "torchao"])
@pytest.mark.parametrize(
    "options", [{}, {"mx_rule": "floor", "weight_dtype": torch.float8_e5m2}, {"weight_only": True}]
)
def test_mx_reaches_the_weight_and_is_read_back(quantize, options):
    model, config = mlp(), MXFP8Config(**options)
    dense = model[0].weight.detach().copy_(uneven(320, 200, block=32))
    quantize(model, config)
    expected = Float8Tensor.from_hp(dense, PerBlock([1, 32]), float8_dtype=config.weight_dtype, mx_rule=config.mx_rule)
    assert_exact(model[0].weight, expected)
    assert (model[0].weight.scale.dtype, model[0].weight.activation) == (torch.float8_e8m0fnu, config.activation)
    found = parts.parts_of(model[0])
    assert {name: part.spec for name, part in found.items()} == config._specs

    report = quantize_(model, config)
    assert set(report.skipped.values()) == {"already quantized"}
    assert report.bytes_after == 320 * (200 + 7 + 4) + 136 * (320 + 10)
    dequantize_(model)
    assert_exact(model[0].weight.data, expected)


@each_granularity
def test_conv1d_is_quantized_as_the_linear_that_it_is(granularity):
    conv, linear = Conv1D(320, 200), nn.Linear(200, 320)
    conv.load_state_dict({"weight": linear.weight.t(), "bias": linear.bias})
    quantize_(nn.ModuleList([conv, linear]), Float8DynamicConfig(granularity))
    assert_exact(conv.weight.t(), linear.weight)
    assert conv.weight.qdata.stride() == (1, 200)
    x = uneven(2, 5, 200)
    assert_exact(conv(x), linear(x))


@each_granularity
@pytest.mark.parametrize("case", ["self", "cross", "kdim and vdim"])
@pytest.mark.parametrize("grad", [torch.enable_grad, torch.no_grad])
def test_multihead_attention(granularity, case, grad, device):
    widths = {"kdim": 80, "vdim": 144} if case == "kdim and vdim" else {}
    attention = nn.MultiheadAttention(192, 4, batch_first=True, **widths).to(device).eval()
    query = key = value = torch.randn(2, 7, 192, device=device)
    if case != "self":
        key, value = (torch.randn(2, 9, width, device=device) for width in (attention.kdim, attention.vdim))
    expected = attention(query, key, value)[0]
    report = quantize_(attention, Float8DynamicConfig(granularity))

    projections = ["q_proj_weight", "k_proj_weight", "v_proj_weight"] if widths else ["in_proj_weight"]
    assert report.quantized == [*projections, "out_proj"]
    assert float8_names(attention) == set(report.quantized)
    with grad():
        assert 0.01 < relative_error(attention(query, key, value)[0], expected) < 0.1


def test_a_meta_model_is_a_destination_for_a_state_dict():
    source = mlp()
    with torch.device("meta"):
        model = mlp()
    assert quantize_(model, ROWS) == quantize_(source, ROWS)
    assert model[0].weight.is_meta
    model.to_empty(device="cpu").load_state_dict(source.state_dict())
    x = torch.randn(3, 200)
    assert_exact(model(x), source(x))


def test_quantizing_twice_changes_nothing():
    model = mlp()
    quantize_(model, ROWS)
    before = identities(model)
    report = quantize_(model, Float8DynamicConfig(PerTensor()))
    assert (report.quantized, report.skipped) == ([], {"0": "already quantized", "2": "already quantized"})
    assert report.bytes_before == report.bytes_after
    assert identities(model) == before


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@each_granularity
@pytest.mark.parametrize("k, n", [(1, 1), (0, 4), (4, 0)])
def test_degenerate_layers(granularity, k, n):
    layer, x = nn.Linear(k, n), torch.randn(3, k)
    expected = layer(x)
    quantize_(layer, Float8DynamicConfig(granularity))
    torch.testing.assert_close(layer(x), expected, rtol=0, atol=0.1)


def test_a_model_quantized_under_inference_mode_runs_outside_it():
    model, x = mlp(), torch.randn(3, 200)
    with torch.inference_mode():
        quantize_(model, ROWS)
        expected = model(x)
    with torch.no_grad():
        assert_exact(model(x), expected)


@pytest.mark.gpu
@each_granularity
def test_quantizing_on_the_cpu_and_moving_equals_quantizing_on_the_gpu(granularity):
    moved = mlp().bfloat16()
    direct = copy.deepcopy(moved).cuda()
    for model in moved, direct:
        quantize_(model, Float8DynamicConfig(granularity))
    x = uneven(5, 200, dtype=torch.bfloat16, device="cuda")
    assert_exact(moved.cuda()(x), direct(x))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e300])
def test_a_bad_weight_is_named_and_nothing_changes(value, device):
    model = nn.ModuleDict({"block": mlp()}).to(device, torch.float64 if value == 1e300 else torch.bfloat16)
    model.block[2].weight.data[100, 7] = value
    before = identities(model)
    with pytest.raises(ValueError, match=r"block\.2: .*NaN or infinity.*filter_fn"):
        quantize_(model, ROWS)
    assert identities(model) == before
    assert quantize_(model, ROWS, lambda module, name: name != "block.2").quantized == ["block.0"]


def test_a_filter_that_raises_changes_nothing():
    model = mlp()
    with pytest.raises(KeyError):
        quantize_(model, ROWS, lambda module, name: {"0": True}[name])
    assert not float8_names(model)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: quantize_(torch.ones(2, 2), ROWS), "nn.Module, not Tensor"),
        (lambda: dequantize_({}), "nn.Module, not dict"),
        (lambda: quantize_(mlp(), Float8DynamicConfig), r"Float8DynamicConfig\(\.\.\.\)"),
        (lambda: quantize_(mlp(), PerRow()), r"Float8DynamicConfig\(\.\.\.\)"),
        (lambda: quantize_(mlp(), torchao.Int8WeightOnlyConfig()), "must be an f8sub"),
        (lambda: quantize_(mlp(), ROWS, ["0"]), r"function of \(module, name\)"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.fixture
def meta_is(monkeypatch):
    """Makes the meta device stand for a card, so that one model can span two kinds of device."""
    return lambda card: monkeypatch.setattr(hardware, "describe", lambda d: GPUS[card] if d.type == "meta" else None)


@pytest.mark.parametrize("card", ["A100", "MI250"])
def test_an_old_gpu_is_named_with_the_ways_out(card, meta_is):
    model = mlp()
    model[2].to("meta")
    meta_is(card)
    with pytest.raises(ValueError, match=f"quantize 2: {GPUS[card].name}.*emulate=True.*CPU"):
        quantize_(model, ROWS)
    assert not float8_names(model)
    assert quantize_(model, Float8DynamicConfig(mm_config=Float8MMConfig(emulate=True))).quantized == ["0", "2"]


def test_ampere_takes_weight_only(meta_is):
    meta_is("A100")
    assert quantize_(mlp().to("meta"), Float8WeightOnlyConfig()).quantized == ["0", "2"]


@pytest.mark.parametrize("key", ["0.weight", r"re:0\..*"])
def test_torchaos_keys_may_name_parameters(key):
    from torchao import quantization

    model = mlp()
    quantization.quantize_(model, quantization.FqnToConfig({key: ROWS}), filter_fn=None)
    assert [type(p) is Float8Tensor for p in model.parameters()] == [True, False, False]


@pytest.mark.parametrize("card", ["L40S", "H100", "B200", "MI300", "MI355"])
def test_a_new_gpu_gets_its_own_format(card, meta_is):
    model = mlp().to("meta")
    meta_is(card)
    quantize_(model, ROWS)
    assert model[0].weight.qdata.dtype == (torch.float8_e4m3fnuz if card == "MI300" else torch.float8_e4m3fn)


def test_fnuz_is_refused_where_it_is_not_native(meta_is):
    meta_is("H100")
    with pytest.raises(ValueError, match="H100.*quantize to torch.float8_e4m3fn,"):
        quantize_(mlp().to("meta"), Float8DynamicConfig(weight_dtype=torch.float8_e4m3fnuz))


def test_peak_memory_is_the_model_plus_one_layer():
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16)))
    with LiveBytes(model) as memory:
        report = quantize_(model, ROWS)
    assert memory.at_start == report.bytes_before
    assert 0 < memory.peak - memory.at_start <= report.bytes_before / 16  # Holding on would add four layers' worth.
    assert memory.count([]) == report.bytes_after


@each_granularity
def test_dequantize_gives_plain_parameters_with_the_same_values(granularity):
    model = nn.ModuleList([nn.Linear(200, 320), Conv1D(320, 200), nn.MultiheadAttention(64, 4)]).bfloat16()
    quantize_(model, Float8DynamicConfig(granularity))
    before = dict(model.named_parameters())
    dequantize_(model)
    for name, parameter in model.named_parameters():
        assert type(parameter) is nn.Parameter and parameter.is_contiguous()
        assert_exact(parameter, before[name])
    dense = identities(model)
    dequantize_(model)
    assert identities(model) == dense


def test_a_dequantized_model_keeps_its_ties_and_can_be_saved(tmp_path):
    model = decoder(tie_word_embeddings=True)
    quantize_(model, ROWS, lambda module, name: True)
    dequantize_(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    assert_exact(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_the_report_counts_bytes_and_prints_a_summary():
    model = decoder(tie_word_embeddings=True).bfloat16()
    buffers = sum(buffer.nbytes for buffer in model.buffers())
    dense = 2 * model.num_parameters() + buffers
    report = quantize_(model, ROWS)
    weights = [model.get_submodule(name).weight for name in report.quantized]
    assert report.bytes_before == dense
    assert report.bytes_after == dense + sum(4 * len(weight) - weight.numel() for weight in weights)
    projections = [f"self_attn.{name}" for name in "qkvo"] + [f"mlp.{name}" for name in ("gate", "up", "down")]
    assert str(report).splitlines() == [
        "Quantized 14 of 16 layers: 1.3 MB -> 701.4 kB",
        *(f"  quantized model.layers.*.{name}_proj (2)" for name in projections),
        "  skipped model.embed_tokens: embedding",
        "  skipped lm_head: output head",
    ]


@pytest.mark.parametrize(
    "model, text",
    [
        (nn.ReLU(), "Quantized 0 of 0 layers: 0 B -> 0 B"),
        (nn.Linear(1000, 250, bias=False), "Quantized 1 of 1 layers: 1.0 MB -> 251.0 kB\n  quantized Linear"),
        (nn.Sequential(nn.Linear(2, 1), nn.Linear(2, 1)), "Quantized 2 of 2 layers: 24 B -> 20 B\n  quantized * (2)"),
        (nn.Linear(1, 249_999, bias=False), "Quantized 1 of 1 layers: 1.0 MB -> 1.2 MB\n  quantized Linear"),
    ],
    ids=["empty", "one layer", "numbered layers", "rounding up to a unit"],
)
def test_small_reports(model, text):
    assert repr(quantize_(model, ROWS)) == text


@pytest.mark.parametrize("config", [ROWS, Float8WeightOnlyConfig(PerBlock([128, 128]))], ids=["dynamic", "weight-only"])
def test_torchaos_quantize_gives_the_same_weights_and_takes_lm_head(config):
    ours = decoder()
    theirs = copy.deepcopy(ours)
    report = quantize_(ours, config)
    for _ in range(2):
        torchao.quantize_(theirs, config)
    assert float8_names(theirs) == {*report.quantized, "lm_head"}
    for name in report.quantized:
        assert_exact(theirs.get_submodule(name).weight, ours.get_submodule(name).weight)
        assert theirs.get_submodule(name).weight.activation == config.activation


def test_torchaos_filter_can_take_conv1d_and_attention():
    model = nn.ModuleList([Conv1D(8, 8), nn.MultiheadAttention(8, 2), nn.LayerNorm(8)])
    torchao.quantize_(model, ROWS, lambda module, name: name in ("0", "1"))
    assert float8_names(model) == {"0", "1.in_proj_weight", "1.out_proj"}
    with pytest.raises(ValueError, match="LayerNorm.*filter_fn"):
        torchao.quantize_(model, ROWS, lambda module, name: name == "2")


def test_torchaos_fqn_to_config():
    model = decoder()
    configs = {"lm_head": None, r"re:.*\.down_proj": Float8WeightOnlyConfig(), "re:.*_(proj|head)": ROWS}
    torchao.quantize_(model, torchao.FqnToConfig(configs), filter_fn=None)
    block = model.model.layers[1].mlp
    assert (block.down_proj.weight.activation, block.up_proj.weight.activation) == (None, ROWS.activation)
    assert len(float8_names(model)) == 14 and "lm_head" not in float8_names(model)
