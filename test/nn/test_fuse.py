"""fuse_ keeps a model's outputs, whatever happens to the model afterwards, and leaves what it does not know."""

import copy
import functools
import gc
import io
import json
import weakref

import peft
import pytest
import torch
from models import decoder, gpt2, mixture, token_ids
from support import GRANULARITIES, assert_exact, each_granularity, relative_error
from torch import nn
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer, LlamaMLP, LlamaRMSNorm

import f8sub
from f8sub import Float8DynamicConfig, Float8WeightOnlyConfig, PerRow, dequantize_, fuse_, quantize_
from f8sub.ops import experts, plans
from f8sub.ops.gemm.choose import GEMM

pytestmark = pytest.mark.usefixtures("without_gradients")
PER_ROW = Float8DynamicConfig(PerRow())
MIXED = ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3"]
ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
# A layer's products, as (rows, prologue).
FUSED = [(384, "rms_norm"), (192, None), (640, "rms_norm"), (192, "silu_mul")]
UNFUSED = [(rows, None) for rows in (192, 96, 96, 192, 320, 320, 192)]
CONFIGS = {
    **{name: Float8DynamicConfig(granularity) for name, granularity in GRANULARITIES.items()},
    "static": f8sub.Float8StaticConfig(),
    "mx": f8sub.MXFP8Config(),
    "weight-only": Float8WeightOnlyConfig(),
}


def calls_of(wanted, model, device="cpu"):
    calls = []
    with plans.watching(lambda *call: calls.append(call[:3])):
        model(token_ids(5, device))
    return [(settings, tensors) for operation, settings, tensors in calls if operation is wanted]


def products(model, device="cpu"):
    """The products that a model runs."""
    gemms = calls_of(GEMM, model, device)
    return [(operands.weight.shape[-2], recipe.prologue and recipe.prologue.kind) for recipe, operands in gemms]


def quantized(model_type="qwen2", config=PER_ROW, device="cpu", dtype=torch.bfloat16, **options):
    model = (
        mixture(model_type, **options) if model_type in MIXED else decoder(model_type, num_hidden_layers=1, **options)
    )
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norms start as ones, and biases as zeros.
            parameter.add_(torch.randn_like(parameter) / 4)
    quantize_(model.to(device, dtype), config)
    if isinstance(config, f8sub.Float8StaticConfig):
        f8sub.calibrate_(model, [token_ids(64, device)])
    return model


def pair(*args, **kwargs):
    """A fused model and its unfused twin."""
    plain = quantized(*args, **kwargs)
    fused = copy.deepcopy(plain)
    assert fuse_(fused).fused
    return fused, plain


def assert_same_logits(model, plain, tokens=7):
    """A GPU sums in another order, which can move an activation to the next code."""
    ids = token_ids(tokens, plain.device, batch=2)
    actual, expected = model(ids).logits, plain(ids).logits
    assert actual.dtype == expected.dtype
    assert relative_error(actual, expected) < (1e-3 if plain.device.type == "cpu" else 2e-2)


def assert_same_tokens(model, plain):
    options = {"input_ids": token_ids(4, batch=2), "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert_exact(model.generate(**options), plain.generate(**options))


def layer_of(model):
    return model.model.layers[0]


def stored_bytes(model):
    weights = [weight for weight in model.parameters() if isinstance(weight, f8sub.Float8Tensor)]
    storages = [part.untyped_storage() for weight in weights for part in (weight.qdata, weight.scale)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "mistral", "granite"])
def test_the_family_is_fused_whole(model_type, device):
    options = {"residual_multiplier": 0.3} if model_type == "granite" else {"head_dim": 48}
    plain = quantized(model_type, device=device, **options)
    fused = copy.deepcopy(plain)
    report = fuse_(fused)
    assert (len(report.fused), report.skipped) == (5, {})
    assert products(fused, device) == FUSED
    assert list(fused.state_dict()) == list(plain.state_dict())
    assert_same_logits(fused, plain)
    assert_same_logits(fused, plain, tokens=1)


@each_granularity
def test_weights_keep_their_values_and_are_stored_once(granularity, device):
    fused, plain = pair("llama", Float8DynamicConfig(granularity), device, attention_bias=True, mlp_bias=True)
    assert products(fused, device) == FUSED
    assert_same_logits(fused, plain)
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        assert_exact(ours, theirs)
    rows = sum(rows for rows, _ in UNFUSED)
    assert stored_bytes(fused) <= stored_bytes(plain) + 4 * rows


def test_aligned_blocks_keep_their_grid():
    config = Float8DynamicConfig(GRANULARITIES["block"])
    fused, plain = pair("llama", config, hidden_size=256, intermediate_size=384)
    assert layer_of(fused).self_attn.k_proj.weight.block_size == (128, 128)
    assert stored_bytes(fused) == stored_bytes(plain)
    assert_same_logits(fused, plain)


def test_weight_only_layers_share_the_product_alone(device):
    fused, plain = pair(config=Float8WeightOnlyConfig(), device=device)
    assert products(fused, device) == [(rows, None) for rows, _ in FUSED]
    assert "no cast follows" in fuse_(fused).fused[f"{MLP}.act_fn"]
    assert_same_logits(fused, plain)


@pytest.mark.mostly_slow(quick=8)
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("model_type", ["qwen2", "phi3", "olmo2", *MIXED])
def test_every_config_is_fused(model_type, config):
    fused, plain = pair(model_type, CONFIGS[config])
    if model_type in MIXED:
        assert len(calls_of(experts.SPREAD, fused)) == 1
    else:
        assert [rows for rows, _ in products(fused)] == [rows for rows, _ in FUSED]
    assert_same_logits(fused, plain)
    assert_same_tokens(fused, plain)


def test_generate_gives_the_same_tokens():
    ids = token_ids(4)
    options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": "static"}
    assert_exact(*(model.generate(ids, **options) for model in pair()))


def test_the_report_groups_layers():
    model = decoder(hidden_act="gelu")
    quantize_(model, PER_ROW)
    lines = str(fuse_(model)).splitlines()
    assert lines[0] == "Fused 8 of 10 modules"
    assert lines[1] == (
        "  fused model.layers.*.self_attn (2): one product for q_proj, k_proj, v_proj; "
        "query heads share their keys and values"
    )
    assert lines[-2] == "  skipped model.layers.*.mlp.act_fn (2): the casts have only SiLU and GELU's tanh form"
    assert lines[-1] == "generate takes f8sub's loop"


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="nn.Module"):
        fuse_("llama")
    with pytest.raises(ValueError, match="call quantize_"):
        fuse_(model := gpt2())
    quantize_(model, PER_ROW)
    assert "GPT2MLP, which f8sub's table" in fuse_(model).skipped["transformer.h.0.mlp"]
    assert "no decoder layer" in fuse_(model.transformer.h[0].attn).skipped["GPT2Attention"]


@pytest.mark.parametrize(
    ("model_type", "options", "name", "reason"),
    [
        ("cohere", {}, ATTENTION, "CohereDecoderLayer, which f8sub's table"),
        ("cohere", {}, MLP, "CohereMLP, which f8sub's table"),
        ("deepseek_v3", {}, ATTENTION, "DeepseekV3Attention, which f8sub's table"),
        ("llama", {"hidden_act": "gelu"}, f"{MLP}.act_fn", "SiLU"),
    ],
)
def test_other_architectures_are_left(model_type, options, name, reason):
    plain = quantized(model_type, **options)
    fused = copy.deepcopy(plain)
    assert reason in fuse_(fused).skipped[name]
    assert_same_logits(fused, plain)


def test_projections_may_be_as_wide_as_their_input():
    fused, plain = pair("llama", head_dim=24)
    assert products(fused)[0] == (192, "rms_norm")
    assert_same_logits(fused, plain)


class OnePlusNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) + (super().forward(x) / self.weight)


class GatedAttention(LlamaAttention):
    def forward(self, hidden_states, **kwargs):
        out, weights = super().forward(hidden_states, **kwargs)
        return out * hidden_states.mean(-1, keepdim=True), weights


class GatedWithCache(LlamaAttention):
    """A trial run without a cache would take it for Llama's."""

    def forward(self, hidden_states, **kwargs):
        out, weights = super().forward(hidden_states, **kwargs)
        if kwargs.get("past_key_values", kwargs.get("cache")) is not None:
            out = out * torch.sigmoid(hidden_states.square().mean(-1, keepdim=True))
        return out, weights


class WidthScaledAttention(LlamaAttention):
    def forward(self, hidden_states, **kwargs):
        out, weights = super().forward(hidden_states, **kwargs)
        return out * hidden_states.shape[-1], weights


class ClampedMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=100))


class PostNormLayer(LlamaDecoderLayer):
    def forward(self, x, **kwargs):
        x = self.input_layernorm(x + self.self_attn(x, **kwargs)[0])
        return self.post_attention_layernorm(x + self.mlp(x))


@pytest.mark.parametrize(
    ("part", "lookalike", "name"),
    [
        ("input_layernorm", OnePlusNorm, ATTENTION),
        ("post_attention_layernorm", OnePlusNorm, "model.layers.0.post_attention_layernorm"),
        ("self_attn", GatedAttention, ATTENTION),
        ("self_attn", GatedWithCache, ATTENTION),
        ("self_attn", WidthScaledAttention, ATTENTION),
        ("mlp", ClampedMLP, MLP),
    ],
)
def test_the_same_structure_with_other_arithmetic_is_left(part, lookalike, name):
    plain = quantized("llama")
    layer_of(plain).get_submodule(part).__class__ = lookalike
    fused = copy.deepcopy(plain)
    report = fuse_(fused)
    assert lookalike.__name__ in report.skipped[name] and lookalike.__name__ in report.generate
    assert_same_logits(fused, plain)
    assert_same_tokens(fused, plain)


def test_an_unknown_layer_runs_its_own_forward_over_joint_products():
    plain = quantized("llama")
    layer_of(plain).__class__ = PostNormLayer
    fused = copy.deepcopy(plain)
    assert "its layer is a PostNormLayer" in fuse_(fused).fused[ATTENTION]
    for model in fused, saved_and_loaded(fused):
        assert products(model) == [(384, None), (192, None), (640, None), (192, "silu_mul")]
        assert_same_logits(model, plain)
    for model in fused, plain:
        hook(layer_of(model), "self_attn.v_proj")
    assert_same_logits(fused, plain)


def test_a_forward_that_is_replaced_in_its_class_is_run(monkeypatch):
    fused, plain = pair("llama")
    before = plain(ids := token_ids(5)).logits
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: -mlp.down_proj(mlp.up_proj(x)))
    assert relative_error(plain(ids).logits, before) > 0.1
    assert_same_logits(fused, plain)


@pytest.mark.parametrize(("part", "lookalike"), [("self_attn", WidthScaledAttention), ("", PostNormLayer)])
@pytest.mark.parametrize("by_class", [True, False])
def test_forward_code_may_be_replaced_after_fusing(part, lookalike, by_class):
    fused, plain = pair("llama")
    for model in fused, plain:
        module = layer_of(model).get_submodule(part)
        module.__class__ = lookalike
        if not by_class:
            module.forward, module.__class__ = functools.partial(forward_as, lookalike, module), lookalike.__base__
    assert_same_logits(fused, plain)


def forward_as(lookalike, module, *args, **kwargs):
    twin = object.__new__(lookalike)
    vars(twin).update(vars(module))
    return lookalike.forward(twin, *args, **kwargs)


def test_unlike_and_shared_projections_are_left():
    model = decoder()
    first, second = model.model.layers
    quantize_(model, Float8WeightOnlyConfig(), lambda module, _: module is first.self_attn.k_proj)
    quantize_(model.model.layers, PER_ROW, lambda module, _: module is not second.self_attn.v_proj)
    second.mlp.up_proj.weight = first.mlp.up_proj.weight
    report = fuse_(model)
    assert not report.fused
    assert report.skipped[ATTENTION] == "the projections differ in config"
    assert report.skipped["model.layers.1.self_attn"] == "v_proj is not quantized"
    assert "shares" in report.skipped[MLP]


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + x.amax(-1, keepdim=True)


def adapt(layer, name):
    layer.set_submodule(name, Adapter(layer.get_submodule(name)))


def hook(layer, name):
    layer.get_submodule(name).register_forward_hook(lambda _, inputs, out: out + inputs[0].amax(-1, keepdim=True))


def pre_hook(layer, name):
    layer.get_submodule(name).register_forward_pre_hook(lambda _, inputs: inputs[0].abs())


def replace_forward(layer, name):
    forward = layer.get_submodule(name).forward
    layer.get_submodule(name).forward = lambda x: forward(x.abs()).abs()


@pytest.mark.mostly_slow(quick=6)
@pytest.mark.parametrize("change", [adapt, hook, pre_hook, replace_forward])
@pytest.mark.parametrize("name", ["input_layernorm", "self_attn.v_proj", "mlp", "mlp.act_fn", "mlp.down_proj"])
def test_hooks_and_adapters_run_whenever_they_were_added(change, name):
    fused_first, plain = pair()
    fused_last = copy.deepcopy(plain)
    for model in fused_first, fused_last, plain:
        change(layer_of(model), name)
    assert fuse_(fused_last).skipped
    assert_same_logits(fused_first, plain)
    assert_same_logits(fused_last, plain)


def test_recording_hidden_states_keeps_the_fast_route():
    ids, (fused, plain) = token_ids(3), pair()
    assert_exact(*(model(ids, output_hidden_states=True).hidden_states for model in (fused, plain)))
    assert products(fused) == FUSED


def test_attention_weights_are_recorded():
    ids, models = token_ids(3), pair(attn_implementation="eager")
    (actual,), (expected,) = (model(ids, output_attentions=True).attentions for model in models)
    assert_exact(actual, expected)
    assert products(models[0]) == FUSED


@pytest.mark.parametrize("by_config", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_router_logits_are_recorded(model_type, by_config):
    ids, models = token_ids(3), pair(model_type, output_router_logits=by_config)
    options = {} if by_config else {"output_router_logits": True}
    (actual,), (expected,) = (model(ids, **options).router_logits for model in models)
    assert_exact(actual, expected)


@pytest.mark.parametrize("name", ["mlp", "mlp.gate", "mlp.experts", "mlp.experts.act_fn"])
def test_a_hook_among_the_experts_runs(name):
    fused, plain = pair("qwen3_moe")
    seen = []
    layer_of(fused).get_submodule(name).register_forward_hook(lambda *_: seen.append(name))
    assert_same_logits(fused, plain)
    assert seen


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"attention_dropout": 0.5}),
        ("phi3", {"resid_pdrop": 0.5}),
        ("seed_oss", {"residual_dropout": 0.5, "attention_dropout": 0.0}),
        ("mixtral", {"router_jitter_noise": 1.0}),
    ],
)
def test_training_mode_keeps_its_noise(model_type, options):
    def logits(model):
        torch.manual_seed(0)
        return model(token_ids(5)).logits

    fused, plain = pair(model_type, **options)
    quiet, noisy = logits(plain), logits(plain.train())
    assert relative_error(noisy, quiet) > 0.05
    assert relative_error(logits(fused.train()), noisy) < 1e-3


def test_modules_keep_their_classes():
    for ours, theirs in zip(*(model.modules() for model in pair()), strict=True):
        assert isinstance(ours, type(theirs))
        assert type(ours).__name__ in (type(theirs).__name__, "FusedLinear")


@pytest.mark.parametrize("fuses_first", [False, True])
def test_peft_adapts_trains_and_is_unloaded(fuses_first):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config).eval()

    bare, ids = quantized(), token_ids(5)
    fused, plain = copy.deepcopy(bare), adapted(copy.deepcopy(bare))
    if fuses_first:
        fuse_(fused)
    fused = adapted(fused)
    if not fuses_first:
        assert "q_proj is a peft" in fuse_(fused).skipped[f"base_model.model.{ATTENTION}"]
    assert_same_logits(fused, plain)
    assert_same_tokens(fused, plain)
    assert_same_gradients(fused, plain, ids)
    fuse_(fused := fused.unload())
    assert products(fused) == FUSED
    assert_same_logits(fused, bare)


@pytest.mark.parametrize("config", ["row", "static", "mx", "weight-only"])
@pytest.mark.parametrize("model_type", ["qwen2", "phi3", "qwen3_moe"])
def test_a_fused_model_is_saved_as_its_own_architecture(model_type, config, tmp_path):
    fused, plain = pair(model_type, CONFIGS[config])
    for name, model in {"fused": fused, "plain": plain}.items():
        f8sub.save_pretrained(model, tmp_path / name)
    ours, theirs = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("fused", "plain"))
    if config == "static":  # Packed weights repeat their one scale for each row.
        del ours["quantization_config"], theirs["quantization_config"]
    assert ours == theirs
    loaded, expected = (f8sub.load_pretrained(tmp_path / name) for name in ("fused", "plain"))
    assert not fuse_(loaded).skipped
    assert_same_logits(loaded, expected)


@pytest.mark.parametrize("model_type", ["qwen2", "olmo2", "qwen3_moe", "gpt_oss"])
def test_a_fused_model_can_be_calibrated(model_type):
    fused, plain = pair(model_type, CONFIGS["static"])
    before, batches = plain(ids := token_ids(5)).logits, [token_ids(32)]
    for model in fused, plain:
        f8sub.calibrate_(model, batches)
    assert not torch.equal(plain(ids).logits, before)
    assert len(products(fused)) == 4
    assert_same_logits(fused, plain)


def test_a_projection_alone_is_still_a_linear():
    x, models = torch.randn(3, 192, dtype=torch.bfloat16), pair()
    for name in "self_attn.k_proj", "mlp":
        assert_exact(*(layer_of(model).get_submodule(name)(x) for model in models))


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(value, dict))


@pytest.mark.parametrize(
    "convert",
    [copy.deepcopy, saved_and_loaded, nn.Module.half, nn.Module.float, nn.Module.cpu],
    ids=lambda convert: convert.__name__,
)
def test_a_converted_model_is_still_fused(convert, device):
    fused, plain = map(convert, pair(device=device))
    assert products(fused, plain.device) == FUSED
    assert stored_bytes(fused) == stored_bytes(plain)
    assert_same_logits(fused, plain)


def test_a_model_may_be_fused_before_it_is_moved(device):
    fused, plain = (model.to(device) for model in pair())
    assert products(fused, device) == FUSED
    assert_same_logits(fused, plain)


def test_a_model_may_be_fused_before_it_has_weights():
    plain, empty = quantized(), quantized(device="meta")
    assert not fuse_(empty).skipped
    empty.to_empty(device="cpu").load_state_dict(plain.state_dict())
    empty.model.rotary_emb = plain.model.rotary_emb
    assert products(empty) == FUSED
    assert_same_logits(empty, plain)


def test_a_copy_is_independent_and_a_deleted_model_is_freed():
    fused, plain = pair()
    copied = copy.deepcopy(fused)
    layer_of(fused).self_attn.v_proj.weight.zero_()
    assert_same_logits(copied, plain)
    codes = weakref.ref(layer_of(copied).self_attn.v_proj.weight.qdata)
    gc.disable()
    try:
        del copied
        assert codes() is None
    finally:
        gc.enable()


@each_granularity
@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_load_both_ways(granularity, assign):
    config = Float8DynamicConfig(granularity)
    (fused, plain), (other_fused, other_plain) = pair(config=config), pair(config=config)
    other_fused.load_state_dict(saved_and_loaded(plain.state_dict()), assign=assign)
    other_plain.load_state_dict(saved_and_loaded(fused.state_dict()), assign=assign)
    assert products(other_fused) == FUSED
    assert_same_logits(other_fused, plain)
    assert_same_logits(other_plain, plain)


@each_granularity
def test_a_write_to_one_part_reaches_the_product_and_no_other_part(granularity, device):
    fused, plain = pair(config=Float8DynamicConfig(granularity), device=device)
    ours, theirs = layer_of(fused).self_attn, layer_of(plain).self_attn
    wanted = ours.k_proj.weight.dequantize() + (delta := torch.randn(96, 192, device=device).bfloat16() / 8)
    ours.k_proj.weight.add_(delta)
    assert relative_error(ours.k_proj.weight.dequantize(), wanted) < 0.04
    assert_exact(ours.q_proj.weight, theirs.q_proj.weight)
    assert_exact(ours.v_proj.weight, theirs.v_proj.weight)
    theirs.k_proj.weight = nn.Parameter(ours.k_proj.weight.clone(), requires_grad=False)
    assert products(fused, device) == FUSED
    assert_same_logits(fused, plain)


def set_data(attention):
    attention.v_proj.weight.data = attention.k_proj.weight.clone()


def set_dense_data(attention):
    attention.v_proj.weight.data = attention.k_proj.weight.dequantize()


def set_parameter(attention):
    attention.v_proj.weight = nn.Parameter(attention.k_proj.weight.clone(), requires_grad=False)


def set_bias(attention):
    attention.v_proj.bias = nn.Parameter(-attention.v_proj.bias)


def swap_projections(attention):
    attention.k_proj, attention.v_proj = attention.v_proj, attention.k_proj


@pytest.mark.parametrize("change", [set_data, set_dense_data, set_parameter, set_bias, swap_projections])
def test_a_replaced_part_is_used_and_can_be_fused_again(change):
    fused, plain = pair()
    for model in fused, plain:
        change(layer_of(model).self_attn)
    assert_same_logits(fused, plain)
    assert not fuse_(fused).skipped
    assert products(fused) == FUSED
    assert_same_logits(fused, plain)


def test_a_part_may_lose_its_bias_or_its_cast():
    fused, plain = pair()
    for model in fused, plain:
        layer_of(model).self_attn.k_proj.bias = None
        dequantize_(layer_of(model).mlp.up_proj)
        quantize_(layer_of(model).mlp.up_proj, Float8WeightOnlyConfig())
    assert_same_logits(fused, plain)


def test_fusing_twice_moves_nothing():
    model = quantized()
    first, address = fuse_(model), layer_of(model).mlp.up_proj.weight.qdata.data_ptr()
    assert fuse_(model) == first
    assert layer_of(model).mlp.up_proj.weight.qdata.data_ptr() == address


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_moe", "gpt_oss"])
def test_a_dequantized_model_is_dense_again(model_type):
    fused, plain = pair(model_type)
    for model in fused, plain:
        dequantize_(model)
    assert products(fused) == []
    assert_same_logits(fused, plain)
    assert_same_tokens(fused, plain)


def assert_same_gradients(fused, plain, ids):
    with torch.enable_grad():
        for model in fused, plain:
            model(ids, labels=ids).loss.backward()
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        assert (ours.grad is not None) == ours.requires_grad
        assert_exact(ours.grad, theirs.grad)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_moe", "gpt_oss"])
def test_gradients_take_the_unfused_route(model_type):
    assert_same_gradients(*pair(model_type), token_ids(5))


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("qwen2", "self_attn.k_proj.bias"),
        ("qwen3", "self_attn.q_norm.weight"),
        ("gemma2", "post_attention_layernorm.weight"),
        ("gemma2", "pre_feedforward_layernorm.weight"),
        ("bitnet", "mlp.ffn_sub_norm.weight"),
        ("gpt_oss", "self_attn.sinks"),
        ("gpt_oss", "mlp.experts.down_proj_bias"),
        ("qwen3_moe", "mlp.gate.weight"),
    ],
)
def test_the_only_trained_parameter_gets_its_gradient(model_type, name):
    models = pair(model_type)
    for model in models:
        layer_of(model.requires_grad_(False)).get_parameter(name).requires_grad_()
    assert_same_gradients(*models, token_ids(5))


@pytest.mark.parametrize("convert", [copy.deepcopy, saved_and_loaded], ids=lambda convert: convert.__name__)
def test_copied_experts_are_still_fused(convert):
    fused, plain = pair("qwen3_moe")
    assert len(calls_of(experts.CHOOSE, fused := convert(fused))) == 1
    assert_same_logits(fused, plain)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma3_text", "bitnet", "qwen3_moe", "gpt_oss"])
def test_each_kind_of_block_compiles_and_exports(model_type):
    torch.compiler.reset()
    (fused, plain), ids = pair(model_type, use_cache=False), token_ids(7, batch=2)
    for program in (
        torch.compile(fused, fullgraph=True, backend="aot_eager"),
        torch.export.export(fused, (ids,)).module(),
    ):
        assert relative_error(program(ids).logits, plain(ids).logits) < 1e-3
        assert len(products(lambda _, program=program: program(ids))) == 4


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float32, UNFUSED), (torch.bfloat16, FUSED)])
def test_autocast_is_followed(dtype, expected, device):
    fused, plain = pair(device=device, dtype=dtype)
    with torch.autocast(device.type, torch.bfloat16):
        assert products(fused, device) == expected
        assert_same_logits(fused, plain)


def test_inference_mode_may_begin_before_or_after():
    plain = quantized()
    with torch.inference_mode():
        born_inside = copy.deepcopy(plain)
        fuse_(born_inside)
    fused_inside = copy.deepcopy(plain)
    with torch.inference_mode():
        fuse_(fused_inside)
        assert products(born_inside) == products(fused_inside) == FUSED
    assert_same_logits(born_inside, plain)
    layer_of(fused_inside).mlp.up_proj.weight.copy_(layer_of(plain).mlp.up_proj.weight)
    assert_same_logits(fused_inside, plain)


@pytest.mark.slow
def test_a_compiled_graph_is_fused_and_never_stale(device):
    torch.compiler.reset()
    fused, plain = pair(device=device)
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_same_logits(compiled, plain)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert products(lambda _: compiled(token_ids(7, device, batch=2))) == FUSED
        for model in fused, plain:
            set_data(layer_of(model).self_attn)
        assert_same_logits(compiled, plain)


def layer_tail(model, x):
    return layer_of(model).mlp(x)


def test_a_dynamic_graph_takes_no_wrappers_and_follows_the_config():
    torch.compiler.reset()
    wrappers = []

    def backend(graph, inputs):
        wrappers.append(sum(isinstance(value, f8sub.Float8Tensor) for value in inputs))
        return graph

    compiled = torch.compile(layer_tail, fullgraph=True, dynamic=True, backend=backend)
    for config in PER_ROW, Float8DynamicConfig(PerRow(), activation_dtype=torch.float8_e5m2):
        fused, plain = pair(config=config)
        for tokens in 3, 9:
            x = torch.randn(tokens, 192, dtype=torch.bfloat16)
            assert_exact(compiled(fused, x), layer_tail(plain, x))
    assert wrappers == [0, 0]


@pytest.mark.parametrize("name", ["down_proj", "up_proj"])
def test_a_graph_sees_its_own_write(name):
    def write_and_run(model, x):
        getattr(layer_of(model).mlp, name).weight.add_(x[0, 0])
        return layer_tail(model, x)

    torch.compiler.reset()
    (fused, plain), x = pair(), torch.randn(3, 192, dtype=torch.bfloat16)
    assert_exact(torch.compile(write_and_run, fullgraph=True, backend="aot_eager")(fused, x), write_and_run(plain, x))


def test_a_weight_only_model_compiles():
    torch.compiler.reset()
    (fused, plain), x = pair(config=Float8WeightOnlyConfig()), torch.randn(3, 192, dtype=torch.bfloat16)
    assert_exact(torch.compile(layer_tail, fullgraph=True, backend="aot_eager")(fused, x), layer_tail(plain, x))


def test_an_exported_program_is_fused():
    fused, plain = pair()
    ids = token_ids(5)
    program = torch.export.export(fused, (ids,), {"use_cache": False}).module()
    assert products(lambda ids: program(ids, use_cache=False)) == FUSED
    assert_exact(program(ids, use_cache=False).logits, plain(ids).logits)
