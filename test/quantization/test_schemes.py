"""Float8Spec and Float8SchemeConfig: what they refuse, what they choose, and what they compute."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from models import decoder, float8_names, token_ids
from support import assert_exact, relative_error, uneven
from torch import nn

from f8sub import (
    Float8DynamicConfig,
    Float8SchemeConfig,
    Float8Spec,
    Float8StaticConfig,
    Float8Tensor,
    Float8WeightOnlyConfig,
    PerRow,
    calibrate_,
    dequantize_,
    quantize_,
)
from f8sub.quantization import parts

pytestmark = pytest.mark.usefixtures("without_gradients")

TENSOR, CHANNEL, TOKEN = Float8Spec(), Float8Spec("channel"), Float8Spec("token", dynamic=True)
UNEVEN = Float8Spec("channel", symmetric=False)


def linear(n=40, k=200, device="cpu"):
    layer = nn.Linear(k, n)
    layer.weight.data = uneven(n, k, block=8) + 0.5
    return layer.to(device)


def rounded(values, rows, columns, symmetric=True, sample=None):
    """Block by block, in the words of the format: code = x / scale + zero point."""
    out, sample = torch.empty_like(values), values if sample is None else sample
    for i in range(0, values.shape[0], rows):
        for j in range(0, values.shape[1], columns):
            seen = sample[:, j : j + columns] if rows >= len(values) else sample[i : i + rows, j : j + columns]
            low, high = seen.min().clamp(max=0), seen.max().clamp(min=0)
            scale = (torch.maximum(-low, high) if symmetric else high / 2 - low / 2) * (1 / 448)
            zero = 0 if symmetric else (-448 - low / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float()
            codes = (values[i : i + rows, j : j + columns] * (1 / scale) + zero).clamp(-448, 448)
            out[i : i + rows, j : j + columns] = (codes.to(torch.float8_e4m3fn).float() - zero) * scale
    return out


ALL = 10**6
WEIGHTS = {
    "tensor": (TENSOR, ALL, ALL, (1,)),
    "channel": (CHANNEL, 1, ALL, (40, 1)),
    "group": (Float8Spec("group", group_size=64), 1, 64, (40, 4)),
    "fine group": (Float8Spec("group", group_size=16), 1, 16, (40, 13)),
    "tensor_group": (Float8Spec("tensor_group", group_size=32), 1, 32, (40, 7)),
    "block": (Float8Spec("block", block_structure=[16, 128]), 16, 128, (3, 2)),
    "zero points": (UNEVEN, 1, ALL, (40, 1)),
}
ACTIVATIONS = {
    "static": (TENSOR, ALL, ALL),
    "dynamic": (Float8Spec(dynamic=True), ALL, ALL),
    "token": (TOKEN, 1, ALL),
    "static group": (Float8Spec("group", group_size=32), ALL, 32),
    "dynamic group": (Float8Spec("group", group_size=48, dynamic=True), 1, 48),
    "local": (Float8Spec("tensor_group", group_size=32, dynamic="local"), 1, 32),
    "static zero point": (Float8Spec(symmetric=False), ALL, ALL),
    "dynamic zero points": (Float8Spec("token", dynamic=True, symmetric=False), 1, ALL),
}


@pytest.mark.mostly_slow(quick=25)
@pytest.mark.parametrize("weight", [None, *WEIGHTS])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_weights_and_inputs_compute_as_their_scheme_says(weight, activation, device):
    layer, x = linear(), uneven(6, 200, block=4) + 1
    (weight_spec, *weight_block, shape), (spec, *block) = WEIGHTS.get(weight, (None, None)), ACTIVATIONS[activation]
    values = rounded(layer.weight, *weight_block, weight_spec.symmetric) if weight else layer.weight.clone()
    expected = F.linear(rounded(x, *block, spec.symmetric), values, layer.bias)

    quantize_(layer.to(device), Float8SchemeConfig(weight_spec, spec))
    if not spec.dynamic:
        calibrate_(layer, [x[:2], x[2:]])
    assert relative_error(layer(x.to(device)), expected) < (1e-5 if device.type == "cpu" else 1e-3)
    assert weight is None or parts.parts_of(layer)["weight"].scale.shape == shape
    assert isinstance(layer.weight, Float8Tensor) == (weight not in (None, "zero points"))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_outputs_compute_as_their_scheme_says(activation):
    layer, x, (spec, *block) = linear(100), uneven(6, 200), ACTIVATIONS[activation]
    quantize_(layer, Float8SchemeConfig(CHANNEL))
    expected = rounded(layer(x), *block, spec.symmetric)
    quantize_(layer, Float8SchemeConfig(CHANNEL, output=spec))
    if not spec.dynamic:
        calibrate_(layer, [x])
    assert relative_error(layer(x), expected) < 1e-6


def test_activation_ordering_groups_columns_by_their_inputs():
    layer, order = linear(8, 96), torch.randperm(96)
    dense, x = layer.weight.clone(), torch.empty(4, 96).index_copy_(1, order, torch.arange(96.0, 0, -1).expand(4, 96))
    quantize_(layer, Float8SchemeConfig(Float8Spec("group", group_size=32, actorder=True)))
    with pytest.raises(RuntimeError, match="calibrate_"):
        layer(x)
    calibrate_(layer, [x])
    assert layer.weight_quantizer.g_idx[order].tolist() == [0] * 32 + [1] * 32 + [2] * 32
    assert_exact(layer.weight[:, order], rounded(dense[:, order], 1, 32))


def test_quantizers_survive_dtypes_copies_files_and_compiling():
    config, x = Float8SchemeConfig(UNEVEN, Float8Spec(symmetric=False), TENSOR), uneven(4, 200)
    layer, fresh = linear(), linear()
    for each in layer, fresh:
        quantize_(each, config)
    calibrate_(layer, [x])
    fresh.load_state_dict(layer.state_dict())
    torch.save(layer, file := io.BytesIO())
    reloaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for same in fresh, reloaded, copy.deepcopy(layer), torch.compile(layer, backend="aot_eager", fullgraph=True):
        assert_exact(same(x), layer(x))
    scale = layer.input_quantizer.scale.clone()
    assert layer.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    assert_exact(layer.input_quantizer.scale, scale)
    assert_exact(fresh.type(torch.float32)(x), reloaded(x))
    for write in (
        nn.init.normal_,
        lambda w: w.data.add_(1),
        lambda w: w.chunk(2)[0].t().zero_(),
        lambda w: torch.neg(w, out=w),
    ):
        with pytest.raises(RuntimeError, match="cannot be written"):  # Else merging an adapter would do nothing.
            write(layer.weight)


@pytest.mark.slow
def test_a_compiled_graph_notices_new_quantizers():
    torch.compiler.reset()
    layer, x = nn.Sequential(linear()), uneven(4, 200)
    compiled = torch.compile(lambda x: layer(x), backend="aot_eager", fullgraph=True)
    for activations in {}, {"output": TOKEN}, {"output": TOKEN, "input": ACTIVATIONS["dynamic zero points"][0]}, {}:
        quantize_(layer, Float8SchemeConfig(CHANNEL, **activations))
        assert_exact(compiled(x), layer(x))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_state_dict_holds_a_weight_that_awaits_its_order(is_calibrated, assign):
    source, target, x = linear(), linear(device="meta" if assign else "cpu"), uneven(4, 200)
    for layer in source, target:
        quantize_(layer, Float8SchemeConfig(Float8Spec("group", group_size=32, actorder=True)))
    if is_calibrated:
        calibrate_(source, [x])
    target.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
    for layer in () if is_calibrated else (source, target):
        with torch.inference_mode():
            calibrate_(layer, [x])
    assert_exact(target.to("cpu")(x), source(x))
    assert target.pending.numel() == 0
    target.load_state_dict(source.state_dict())


def test_torchao_can_still_serialize_a_config():
    from torchao.core.config import config_to_dict

    assert config_to_dict(Float8WeightOnlyConfig(ignore="lm_head"))["_data"]["ignore"] == ["lm_head"]


def test_gradients_pass_through_quantizers():
    layer = linear()
    quantize_(layer, Float8SchemeConfig(UNEVEN, TOKEN, TOKEN))
    with torch.enable_grad():
        layer(x := uneven(3, 200).requires_grad_()).sum().backward()
    assert relative_error(x.grad, layer.weight.sum(0).expand(3, 200)) < 1e-6


def test_dequantize_restores_plain_layers():
    model = decoder()
    quantize_(model, Float8SchemeConfig(UNEVEN, TOKEN, TENSOR, targets=["Linear", "Embedding"]))
    quantize_(model, Float8SchemeConfig(input=TENSOR, targets="LlamaAttention"))
    expected = model.lm_head.weight.clone()
    dequantize_(model)
    assert model.state_dict().keys() == decoder().state_dict().keys() and type(model.lm_head) is nn.Linear
    assert_exact(model.lm_head(x := uneven(2, 192)), F.linear(x, expected))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Float8Spec("token"), "cannot be static"),
        (lambda: Float8Spec("row"), "must be one of tensor"),
        (lambda: Float8Spec("group"), "positive group_size"),
        (lambda: Float8Spec("channel", group_size=4), "only they"),
        (lambda: Float8Spec("block", block_structure=(4, 0)), "two positive ints"),
        (lambda: Float8Spec("group", group_size=4, dynamic="local"), "with tensor_group"),
        (lambda: Float8Spec("channel", dynamic=True), "cannot be dynamic"),
        (lambda: Float8Spec(actorder=True), "static groups"),
        (lambda: Float8Spec(amax_upper=3), "need dynamic"),
        (lambda: Float8Spec(dynamic=True, amax_upper=float("nan")), "bounds"),
        (lambda: Float8Spec(dtype=torch.int8), "float8_e4m3fn"),
        (lambda: Float8SchemeConfig(TOKEN), "for a layer's weight"),
        (lambda: Float8SchemeConfig(input=CHANNEL), "for a layer's input"),
        (lambda: Float8SchemeConfig(output=Float8Spec("attn_head")), "for a layer's output"),
        (lambda: Float8SchemeConfig(PerRow()), "Float8Spec"),
        (lambda: Float8SchemeConfig(), "Give a weight"),
        (lambda: Float8SchemeConfig(TENSOR, targets="re:("), "not a valid regex"),
        (lambda: Float8StaticConfig(attention=True), "attn_head"),
    ],
)
def test_invalid_settings_are_refused(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (Float8SchemeConfig(TENSOR, TENSOR, targets="LlamaAttention"), "input settings only, and no weight"),
        (Float8SchemeConfig(output=TENSOR, targets=r"re:.*self_attn$"), "input settings only, and no output"),
        (Float8SchemeConfig(input=Float8Spec("attn_head")), "for attention modules"),
        (Float8SchemeConfig(CHANNEL, targets=["Linear", "LlamaRMSNorm"]), "two dimensions"),
    ],
)
def test_a_scheme_that_does_not_fit_its_target_changes_nothing(config, cause):
    model = decoder()
    with pytest.raises(ValueError, match=cause):
        quantize_(model, config)
    assert not float8_names(model) and model.state_dict().keys() == decoder().state_dict().keys()


def test_targets_and_ignores_go_by_name_regex_or_class():
    model = decoder()
    targets, ignore = ["lm_head", r"re:model\.layers\.1\.", nn.Embedding], ["LlamaMLP", "re:.*[qk]_proj", "re:.*norm"]
    report = quantize_(model, Float8DynamicConfig(PerRow(), targets=targets, ignore=ignore))
    expected = {"lm_head", "model.embed_tokens", "model.layers.1.self_attn.v_proj", "model.layers.1.self_attn.o_proj"}
    assert float8_names(model) == set(report.quantized) == expected
    assert report.skipped["model.layers.1.mlp.up_proj"] == "ignored"
    assert report.skipped["model.layers.0.self_attn.v_proj"] == "not a target"
    assert model(token_ids(4)).logits.isfinite().all()


def test_a_target_without_a_weight_is_skipped_with_a_warning():
    with pytest.warns(UserWarning, match=r"Skipping the target model.layers.\*.mlp.act_fn \(2\): it has no weight"):
        report = quantize_(decoder(), Float8SchemeConfig(TENSOR, targets=["re:.*act_fn", "lm_head"]))
    assert report.quantized == ["lm_head"] and report.skipped["model.layers.0.mlp.act_fn"] == "it has no weight"
    with pytest.warns(UserWarning, match="No module of this model matches 'lm_hed'"):
        quantize_(decoder(), Float8DynamicConfig(ignore="lm_hed"))


def test_applying_again_keeps_weights_and_replaces_activation_settings():
    layer, x = linear(), uneven(4, 200)
    quantize_(layer, Float8SchemeConfig(CHANNEL, TENSOR, TENSOR))
    calibrate_(layer, [x])
    first = layer.weight

    quantize_(layer, Float8StaticConfig())
    assert layer.weight.qdata.data_ptr() == first.qdata.data_ptr() and layer.weight.block_size == (1, 200)
    assert not layer.weight.activation_scale.any() and not parts.quantizers_of(layer) and type(layer) is nn.Linear

    quantize_(layer, Float8DynamicConfig(PerRow()))
    assert layer.weight.activation_scale is None
    assert relative_error(layer(x), F.linear(rounded(x, 1, ALL), first.dequantize(), layer.bias)) < 1e-6
    assert quantize_(layer, Float8WeightOnlyConfig()).skipped == {"Linear": "already quantized"}
    quantize_(layer, Float8WeightOnlyConfig(targets="Linear"))
    assert layer.weight.activation is None


def test_a_scheme_that_a_layer_cannot_run_is_refused():
    with pytest.raises(ValueError, match="plain nn.Linear or nn.Embedding, not this MultiheadAttention"):
        quantize_(nn.MultiheadAttention(32, 2), Float8SchemeConfig(CHANNEL, output=TOKEN))


def test_attention_is_a_target_beside_its_own_projections():
    model, targets = decoder(), ["LlamaAttention", "Linear"]
    with pytest.raises(ValueError, match="input settings only"):
        quantize_(model, Float8SchemeConfig(CHANNEL, targets=targets))
    quantize_(model, Float8SchemeConfig(input=TENSOR, targets=targets))
    assert parts.quantizers_of(model.model.layers[0].self_attn).keys() == {"q", "k", "v"}
