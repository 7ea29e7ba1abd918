"""Programs and state dicts that were written for torchao."""

import copy
import dataclasses
import importlib
import io
import json
import pickle

import pytest
import torch
from torch import nn
from torchao import quantization as ao
from torchao.core.config import config_from_dict, config_to_dict
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig as MXConfig
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.quantization import quant_api
from torchao.quantization.quantize_.common import KernelPreference

import f8sub
from f8sub import Float8MMConfig, Float8Spec, Float8Tensor, PerBlock, PerGroup, PerRow, PerTensor

pytestmark = pytest.mark.usefixtures("without_gradients")
E5M2, FAST, BLOCKS = torch.float8_e5m2, Float8MMConfig(use_fast_accum=True), [PerBlock([1, 128]), PerBlock([128, 128])]


def dynamic(**options):
    return ao.Float8DynamicActivationFloat8WeightConfig(set_inductor_config=False, **options)


def weight_only(**options):
    return ao.Float8WeightOnlyConfig(set_inductor_config=False, **options)


BOUNDS = {"activation_value_lb": 0.5, "activation_value_ub": 2.0}
SAME = {
    "tensor": (dynamic(), f8sub.Float8DynamicConfig(mm_config=FAST)),
    "row": (dynamic(granularity=PerRow()), f8sub.Float8DynamicConfig(PerRow(), mm_config=FAST)),
    "block": (dynamic(granularity=BLOCKS), f8sub.Float8DynamicConfig(PerBlock([128, 128]))),
    "bounds": (
        dynamic(**BOUNDS, activation_dtype=E5M2, mm_config=ao.Float8MMConfig()),
        f8sub.Float8DynamicConfig(**BOUNDS, activation_dtype=E5M2),
    ),
    "weight-only": (weight_only(weight_dtype=E5M2), f8sub.Float8WeightOnlyConfig(weight_dtype=E5M2)),
    "group": (weight_only(granularity=PerGroup(32)), f8sub.Float8WeightOnlyConfig(PerBlock([1, 32]))),
    "mx": (
        MXConfig(scaling_mode=ScaleCalculationMode.FLOOR, kernel_preference=KernelPreference.EMULATED),
        f8sub.MXFP8Config(mx_rule="floor", mm_config=Float8MMConfig(emulate=True)),
    ),
}


@pytest.fixture(autouse=True)
def torchao_quantizes_on_a_cpu(monkeypatch):
    monkeypatch.setattr(quant_api, "_check_hardware_support", lambda granularity: None)


def mlp():
    return nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 256)).bfloat16()


def quantized(config, quantize=f8sub.quantize_, model=None):
    model = model or mlp()
    quantize(model, config)
    return model


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def settings(weight):
    return weight.block_size, weight.qdata.dtype, weight.activation, weight.mm_config, weight.mx_rule


@pytest.mark.parametrize("theirs, ours", SAME.values(), ids=SAME)
def test_a_config_means_what_it_does_in_torchao(theirs, ours):
    dense, x = mlp(), torch.randn(5, 256).bfloat16()
    translated, native = (quantized(config, model=copy.deepcopy(dense)) for config in (theirs, ours))
    assert settings(translated[0].weight) == settings(native[0].weight) and torch.equal(translated(x), native(x))
    original = quantized(theirs, ao.quantize_, dense)[0].weight.dequantize().float()
    # torchao rounds its scales to bf16 first, which moves some codes by a step.
    assert (translated[0].weight.dequantize() - original).norm() < 0.04 * original.norm()


def test_the_torch_kernel_preference_is_scaled_mm():
    assert quantized(dynamic(kernel_preference=KernelPreference.TORCH))[0].weight.mm_config.backend == "scaled_mm"


@pytest.mark.parametrize(
    "config, name",
    [
        (dynamic(kernel_preference=KernelPreference.MSLK), "kernel_preference"),
        (dynamic(packing_format=quant_api.Float8PackingFormat.SPARSE_2D_DATA_2D_METADATA), "packing_format"),
        (dynamic(alg_id=1), "alg_id"),
        (dynamic(version=1), "version"),
        (weight_only(version=3), "version"),
        (MXConfig(block_size=16), "block_size"),
        (MXConfig(scaling_mode=ScaleCalculationMode.EVEN), "scaling_mode"),
        (MXConfig(32, torch.float4_e2m1fn_x2, torch.float4_e2m1fn_x2), "weight_dtype"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(config, name):
    model = mlp()
    with pytest.raises(ValueError, match=f"cannot honour {name}="):
        f8sub.quantize_(model, config)
    assert type(model[0].weight) is nn.Parameter


def test_a_config_for_each_layer_is_refused_with_the_way_out():
    with pytest.raises(TypeError, match=r"FqnToConfig.*filter_fn"):
        quantized(ao.FqnToConfig({"0": dynamic()}))


@pytest.mark.parametrize("how", ["copy", "assign", "swap", "copy_"])
@pytest.mark.parametrize("theirs, ours", SAME.values(), ids=SAME)
def test_a_state_dict_keeps_its_codes_and_scales(theirs, ours, how):
    state, model = through_a_file(quantized(theirs, ao.quantize_).state_dict()), quantized(ours)
    before = settings(model[2].weight)
    torch.__future__.set_swap_module_params_on_conversion(how == "swap")
    try:
        if how == "copy_":
            model[2].weight.copy_(state["2.weight"])
        else:
            model.load_state_dict(state, assign=how == "assign")
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    weight, source = model[2].weight, state["2.weight"]
    assert isinstance(weight, Float8Tensor) and not isinstance(source, Float8Tensor) and settings(weight) == before
    assert torch.equal(weight.qdata.view(torch.uint8), source.qdata.view(torch.uint8))
    assert torch.equal(weight.dequantize(torch.float32), source.dequantize(torch.float32))
    assert model(torch.randn(3, 256).bfloat16()).isfinite().all()


def test_a_head_that_torchao_quantized_parts_from_its_embedding():
    def tied():
        model = nn.ModuleDict({"embed": nn.Embedding(256, 256), "mlp": mlp(), "lm_head": nn.Linear(256, 256)})
        model.lm_head.weight = model.embed.weight
        return nn.Sequential(model).bfloat16()

    theirs, ours = quantized(weight_only(), ao.quantize_, tied()), tied()
    f8sub.quantize_(ours[0], weight_only())
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(ours[0].embed.weight, theirs[0].embed.weight)
    assert torch.equal(ours[0].lm_head.weight.scale, theirs[0].lm_head.weight.scale)
    f8sub.dequantize_(ours)
    assert b"f8sub" not in pickle.dumps(ours)


def test_a_state_dict_that_does_not_fit_is_refused():
    model = quantized(f8sub.Float8WeightOnlyConfig(PerTensor()))
    before = model[0].weight.dequantize()
    with pytest.raises(RuntimeError, match="Cannot write exactly"):
        model.load_state_dict(quantized(weight_only(), ao.quantize_).state_dict())
    integers = quantized(ao.Int8WeightOnlyConfig(version=2, set_inductor_config=False), ao.quantize_)
    with pytest.raises(ValueError, match="not this Int8Tensor"):
        model.load_state_dict(integers.state_dict())
    assert torch.equal(model[0].weight.dequantize(), before)


def test_per_group_is_a_block_along_k():
    values, x = torch.randn(2, 6, 80), torch.randn(3, 256).bfloat16()
    grouped, blocked = (Float8Tensor.from_hp(values, each) for each in (PerGroup(32), PerBlock([1, 1, 32])))
    assert grouped.block_size == (1, 1, 32) and torch.equal(grouped.dequantize(), blocked.dequantize())
    dense, group = mlp(), Float8Spec("group", group_size=64)
    configs = (
        f8sub.Float8DynamicConfig(PerGroup(64)),
        f8sub.Float8SchemeConfig(group, dataclasses.replace(group, dynamic=True)),
    )
    assert torch.equal(*(quantized(config, model=copy.deepcopy(dense))(x) for config in configs))
    assert f8sub.Float8DynamicConfig((PerGroup(128), BLOCKS[1])) == f8sub.Float8DynamicConfig(BLOCKS)
    for wrong in PerGroup(1.5), PerGroup(-1), (PerGroup(32), PerGroup(64)), (PerGroup(32), PerRow()):
        with pytest.raises(ValueError, match=r"valid forms.*PerGroup\(n\)"):
            f8sub.Float8DynamicConfig(wrong)


@pytest.mark.parametrize(
    "config",
    [
        *(ours for _, ours in SAME.values()),
        f8sub.Float8DynamicConfig(
            PerGroup(32), ignore=[nn.Embedding, "re:.*head"], mm_config=Float8MMConfig(backend="triton")
        ),
        f8sub.Float8StaticConfig(PerGroup(64), attention="attn_head"),
        f8sub.Float8SchemeConfig(
            Float8Spec("block", block_structure=(64, 32)), Float8Spec("token", dynamic=True), targets="a"
        ),
    ],
)
def test_our_configs_survive_torchaos_serialization(config):
    again = config_from_dict(json.loads(json.dumps(config_to_dict(config))))
    assert again == config == pickle.loads(pickle.dumps(config)) and repr(again) == repr(config)
    assert "F8sub" not in repr(config)


def test_torchaos_own_configs_still_come_back_as_its_own():
    for config in weight_only(), dynamic():
        assert config_from_dict(config_to_dict(config)) == config
    assert type(config_from_dict(config_to_dict(dynamic())).mm_config) is ao.Float8MMConfig


def test_no_class_of_torchaos_is_shadowed_whichever_module_it_asks_first():
    ours = importlib.import_module("f8sub.integrations.torchao")
    theirs = importlib.import_module("torchao.quantization")
    classes = {name: value for name, value in vars(theirs).items() if isinstance(value, type)}
    assert {"Float8WeightOnlyConfig", "Float8MMConfig"} <= classes.keys()
    assert [name for name, kind in classes.items() if getattr(ours, name, kind) is not kind] == []
