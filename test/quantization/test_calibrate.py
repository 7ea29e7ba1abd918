import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from models import decoder, gpt2, token_ids
from support import assert_exact, relative_error, uneven
from torch import nn
from transformers import DynamicCache
from transformers.models.llama import modeling_llama

from f8sub import (
    Float8DynamicConfig,
    Float8SchemeConfig,
    Float8Spec,
    Float8StaticConfig,
    Float8Tensor,
    Float8WeightOnlyConfig,
    PerTensor,
    calibrate_,
    fuse_,
    quantize_,
)
from f8sub.ops import plans
from f8sub.ops.gemm import choose

pytestmark = pytest.mark.usefixtures("without_gradients")


def static(model, **options):
    quantize_(model, Float8StaticConfig(**options))
    return model


def scales_of(model):
    return {n: p.activation_scale.item() for n, p in model.named_parameters() if hasattr(p, "activation_scale")}


@pytest.mark.parametrize(
    ("options", "amax"),
    [({}, 8), ({"observer": "moving_average", "averaging_constant": 0.25}, 3.625)],  # 2, then 3.5, then 3.625.
)
def test_observers(options, amax, device):
    layer = static(nn.Linear(16, 16).to(device))
    calibrate_(layer, (torch.full((3, 16), value) for value in (2.0, -8.0, 4.0)), **options)
    assert layer.weight.activation_scale.tolist() == pytest.approx([amax / 448])


def test_scales_come_from_unquantized_activations_and_then_stay():
    model, batches = static(decoder()), [token_ids(20), {"input_ids": token_ids(9, batch=2)}]
    weight_only, seen = copy.deepcopy(model), []
    quantize_(weight_only, Float8WeightOnlyConfig(PerTensor()))
    weight_only.model.layers[1].mlp.down_proj.register_forward_pre_hook(
        lambda _, args: seen.append(args[0].abs().max())
    )
    weight_only(batches[0]), weight_only(**batches[1])

    with pytest.raises(RuntimeError, match="calibrate_"):
        model(token_ids(3))
    calibrate_(model.train(), batches)
    frozen = scales_of(model)
    assert frozen["model.layers.1.mlp.down_proj.weight"] == pytest.approx(max(seen) / 448)
    assert relative_error(model(batches[0]).logits, weight_only(batches[0]).logits) < 0.08
    assert scales_of(model) == frozen and model.training


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("strategy", ["tensor", "attn_head"])
def test_q_k_and_v_are_observed_after_rope(implementation, strategy, monkeypatch):
    model = static(decoder(attn_implementation=implementation), attention=strategy)
    cache, rotated, rope = DynamicCache(), [], modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *a: rotated.append(rope(*a)) or rotated[-1])
    calibrate_(model, [{"input_ids": token_ids(30, batch=2), "past_key_values": cache}])

    attention = model.model.layers[1].self_attn
    for part, states in {"q": rotated[1][0], "k": cache.layers[1].keys, "v": cache.layers[1].values}.items():
        amax = states.abs().amax((0, 2, 3)).view(-1, 1, 1) if strategy == "attn_head" else states.abs().max().view(1)
        torch.testing.assert_close(getattr(attention, f"{part}_quantizer").scale, amax / 448)
    assert attention.config is model.config
    assert model.bfloat16().state_dict()["model.layers.1.self_attn.k_quantizer.scale"].dtype == torch.float32


def test_attention_scales_are_replaced_and_cleared():
    model = static(gpt2(), attention="tensor")
    calibrate_(model, [token_ids(8)])
    attention = model.transformer.h[0].attn
    quantize_(model, Float8SchemeConfig(input=Float8Spec("attn_head"), targets="GPT2Attention"))
    assert attention.v_quantizer.scale.tolist() == [[[0.0]]] * 4
    quantize_(model, Float8SchemeConfig(targets="GPT2Attention"))
    assert not hasattr(attention, "v_quantizer")


def test_weights_that_are_used_without_their_module():
    layer, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    expected = layer(x)
    calibrate_(static(layer), [x])
    assert relative_error(layer(x), expected) < 0.08
    attention, memory = static(nn.MultiheadAttention(32, 2)), 5 * x
    calibrate_(attention, [(x, memory, memory)])  # Here it takes views of its weight.
    assert attention.in_proj_weight.activation_scale.item() == pytest.approx(memory.abs().max() / 448)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, both=True):
        return self.used(x) + (self.spare(x) if both else 0)


@pytest.mark.parametrize(
    ("batches", "error", "cause"),
    [
        ([(torch.ones(2, 8), False)], ValueError, "No batch reached spare"),
        ([torch.ones(2, 8), torch.full((2, 8), math.nan), torch.ones(2, 8)], ValueError, "used, spare met NaN"),
        ([torch.zeros(2, 8)], ValueError, "only zeros"),
        ([], ValueError, "empty"),
        (torch.ones(2, 8), TypeError, r"pass \[batch\]"),
        (["text"], TypeError, "tokenize"),
        ([torch.ones(2, 8), torch.ones(2, 7)], RuntimeError, "cannot be multiplied"),
    ],
)
def test_a_failed_calibration_changes_nothing(batches, error, cause):
    model, x = static(Branches()), uneven(3, 8)
    calibrate_(model, [x])
    before = model(x)
    with pytest.raises(error, match=cause):
        calibrate_(model, batches)
    assert_exact(model(x), before)


def test_a_model_without_static_scales_is_refused():
    quantize_(model := Branches(), Float8DynamicConfig())
    with pytest.raises(ValueError, match="Float8StaticConfig"):
        calibrate_(model, [torch.ones(2, 8)])


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_brings_its_scales(assign):
    model, ids = static(decoder(), attention="attn_head"), token_ids(8)
    calibrate_(model, [ids])
    other = static(decoder(), attention="attn_head")
    other.load_state_dict(model.state_dict(), assign=assign)
    assert_exact(other(ids).logits, model(ids).logits)
    assert other.model.layers[0].self_attn.k_quantizer.is_set


@pytest.mark.slow
@pytest.mark.parametrize("order", ["calibrate first", "fuse first"])
def test_fused_layers_keep_one_product_and_their_scales(order, device, monkeypatch):
    model, ids = static(decoder().to(device)), token_ids(8, device)
    plain, other = copy.deepcopy(model), copy.deepcopy(model)
    calibrate_(plain, [ids])
    calibrate_(other, [token_ids(40)], observer="moving_average")
    steps = [lambda: calibrate_(model, [ids]), lambda: fuse_(model)]
    for step in steps[:: 1 if order == "calibrate first" else -1]:
        step()
    bound = 1e-5 if device.type == "cpu" else 0.03  # A GPU sums in another order, which tips some roundings.
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for source in plain, other:
        for run in model, compiled:
            assert relative_error(run(ids).logits, source(ids).logits) < bound
        products = []
        with plans.watching(lambda operation, *_, seen=products: seen.append(operation)):
            compiled(ids)
        assert products == [choose.GEMM] * 2 * 4
        model.load_state_dict(other.state_dict())


def test_projections_with_different_scales_are_not_fused():
    model, ids = static(decoder()), token_ids(8)
    calibrate_(model, [ids])
    model.model.layers[0].self_attn.k_proj.weight.activation_scale.mul_(1.3)
    expected = model(ids).logits
    assert fuse_(model).skipped == {"model.layers.0.self_attn": "the projections differ in static activation scale"}
    assert relative_error(model(ids).logits, expected) < 1e-5


@pytest.mark.parametrize("config", [Float8StaticConfig(), Float8DynamicConfig()], ids=["static", "dynamic"])
def test_applying_a_preset_again_clears_attention_scales(config):
    model = static(decoder(), attention="tensor")
    calibrate_(model, [token_ids(8)])
    quantize_(model, config)
    assert model.state_dict().keys() == decoder().state_dict().keys()


def test_the_way_out_for_an_unreached_layer_works():
    model, batch = static(Branches()), (torch.ones(2, 8), False)
    quantize_(model, Float8DynamicConfig(targets=["spare"]))
    calibrate_(model, [batch])
    assert model(torch.ones(2, 8)).isfinite().all()


@settings(max_examples=12)
@given(st.permutations(range(3)), st.sampled_from(["minmax", "moving_average"]))
def test_weights_whose_scales_share_a_storage_each_get_their_own(order, observer):
    stack = torch.stack([Float8Tensor.from_hp(uneven(32, 32), PerTensor()) for _ in order])
    casts = {"activation": Float8StaticConfig().activation, "activation_scale": torch.full((3, 1), 1e-3)}
    stack, batches = Float8Tensor(stack.qdata, stack.scale, stack.block_size, **casts), torch.randn(2, 4, 32).unbind()
    shared, apart = (nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in order)) for _ in range(2))
    for first, second, index in zip(shared, apart, order, strict=True):
        first.weight, second.weight = (nn.Parameter(w, False) for w in (stack[index], stack[index].clone()))
    for model in shared, apart:
        calibrate_(model, batches, observer=observer)
    assert scales_of(shared) == scales_of(apart) and len(set(scales_of(shared).values())) == 3

    shared.forward = shared[0].forward
    with pytest.raises(ValueError, match="No batch reached"):
        calibrate_(shared, batches)


@pytest.mark.parametrize("copy_of", [torch.clone, lambda w: w[torch.arange(16)], lambda w: torch.cat([w, w])[:16]])
def test_a_product_on_a_copy_of_a_weight_is_refused(copy_of):
    layer = static(nn.Linear(16, 16))
    layer.register_forward_hook(lambda _, inputs, out: out + F.linear(50 * inputs[0], copy_of(layer.weight)))
    with pytest.raises(ValueError, match="a copy of a static weight"):
        calibrate_(layer, [torch.ones(2, 16)])
    assert scales_of(layer) == {"weight": 0}


def test_a_product_on_a_view_counts_and_one_on_another_models_weight_does_not():
    layer, other = static(nn.Linear(16, 16)), static(nn.Linear(16, 16))
    calibrate_(other, [torch.ones(2, 16)])
    layer.register_forward_hook(lambda _, inputs, out: other(F.linear(448 * inputs[0], layer.weight[:])))
    calibrate_(layer, [torch.ones(2, 16)])
    assert (scales_of(layer), scales_of(other)) == ({"weight": pytest.approx(1)}, {"weight": pytest.approx(1 / 448)})
