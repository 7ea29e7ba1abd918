"""PEFT and accelerate, on quantized models."""

import copy

import pytest
import torch
from models import decoder, float8_names, mixture, token_ids
from support import assert_exact, each_granularity, relative_error

from f8sub import (
    Float8DynamicConfig,
    Float8SchemeConfig,
    Float8Spec,
    Float8StaticConfig,
    PerRow,
    calibrate_,
    dequantize_,
    load_pretrained,
    quantize_,
    save_pretrained,
)


def quantized_model(granularity, device="cpu"):
    model = decoder().to(device)
    quantize_(model, Float8DynamicConfig(granularity) if granularity else Float8StaticConfig(attention="tensor"))
    if granularity is None:
        calibrate_(model, [token_ids(64)])
    return model


def check_lora(model, tmp_path, **merging):
    peft = pytest.importorskip("peft")
    ids, names, base = token_ids(24), float8_names(model), model.model.layers[0].mlp.up_proj.weight.dequantize()
    before = model(ids, labels=ids)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], lr=3e-3)
    adapted(ids, labels=ids).loss.backward()
    optimizer.step()
    with torch.no_grad():
        trained, delta = adapted(ids, labels=ids), model.model.layers[0].mlp.up_proj.get_delta_weight("default")
        assert trained.loss < before.loss - 0.1
        adapted.save_pretrained(tmp_path / "adapter")
        with pytest.raises(TypeError, match="merge its adapter"):
            save_pretrained(adapted, tmp_path / "model")

        merged = adapted.merge_and_unload(**merging)
        assert float8_names(merged) == names
        assert relative_error(merged.model.layers[0].mlp.up_proj.weight.dequantize(), base + delta) < 0.03
        after = merged(ids, labels=ids)
        assert abs(after.loss - trained.loss) < abs(after.loss - before.loss)
        save_pretrained(merged, tmp_path / "model")
        assert_exact(load_pretrained(tmp_path / "model")(ids).logits, after.logits)


@pytest.mark.mostly_slow(quick=2)
@each_granularity
@pytest.mark.filterwarnings("ignore:.*ragged K")
def test_lora_attaches_trains_and_merges(granularity, tmp_path):
    check_lora(quantized_model(granularity), tmp_path)


def test_lora_on_static_scales_with_a_checked_merge(tmp_path):
    check_lora(quantized_model(None), tmp_path, safe_merge=True)


@pytest.mark.parametrize("granularity", [None, Float8DynamicConfig().granularity], ids=["static", "dynamic"])
@pytest.mark.parametrize("how", ["cpu_offload", "dispatch_model"])
@torch.no_grad()
def test_accelerate_offloads_to_the_cpu(granularity, how, device):
    accelerate = pytest.importorskip("accelerate")
    model, ids = quantized_model(granularity, device), token_ids(8, device)
    expected = model(ids).logits
    if how == "cpu_offload":
        accelerate.cpu_offload(model.cpu(), device)
    else:
        main = 0 if device.type == "cuda" else "cpu"
        places = dict.fromkeys(
            ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], main
        )
        accelerate.dispatch_model(model.cpu(), places | {"model.layers.1": "cpu"}, force_hooks=True)
    for _ in range(2):
        assert_exact(model(ids).logits, expected)
        assert model.model.layers[1].mlp.up_proj.weight.is_meta == (how == "cpu_offload" or device.type == "cuda")


@pytest.mark.parametrize("is_removed", [False, True])
@torch.no_grad()
def test_quantizers_come_and_go_under_accelerates_hooks(is_removed):
    hooks = pytest.importorskip("accelerate.hooks")
    plain, x = torch.nn.Linear(32, 32), torch.randn(3, 32)
    hooked = hooks.add_hook_to_module(copy.deepcopy(plain), hooks.ModelHook())
    if is_removed:
        hooks.remove_hook_from_module(hooked)
    config = Float8SchemeConfig(Float8Spec(symmetric=False), output=Float8Spec(dynamic=True))
    for change in lambda layer: quantize_(layer, config), dequantize_:
        change(plain), change(hooked)
        assert_exact(hooked(x), plain(x))
    hooked.forward = hooked._old_forward = lambda x: x
    with pytest.raises(ValueError, match="plain nn.Linear"):
        quantize_(hooked, config)


def test_lora_trains_and_merges_on_experts():
    peft = pytest.importorskip("peft")
    model, ids, name = mixture("qwen3_moe"), token_ids(24), "model.layers.0.mlp.experts.down_proj"
    quantize_(model, Float8DynamicConfig(PerRow()))
    before, base = model(ids, labels=ids).loss, model.get_parameter(name).dequantize()
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], lr=1e-2)
    adapted(ids, labels=ids).loss.backward()
    optimizer.step()
    merged = adapted.merge_and_unload()
    assert name in float8_names(merged) and not torch.equal(merged.get_parameter(name).dequantize(), base)
    assert merged(ids, labels=ids).loss < before


@pytest.mark.parametrize("preload", [None, ["LlamaDecoderLayer"]])
@pytest.mark.parametrize("change", [lambda model: quantize_(model, Float8DynamicConfig()), dequantize_])
def test_an_offloaded_model_is_refused_unchanged(change, preload):
    model, ids = quantized_model(PerRow()) if change is dequantize_ else decoder(), token_ids(4)
    expected = model(ids).logits
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"), preload_module_classes=preload)
    with pytest.raises(ValueError, match="is offloaded; call accelerate.hooks.remove_hook_from_submodules"):
        change(model)
    assert_exact(model(ids).logits, expected)
    pytest.importorskip("accelerate.hooks").remove_hook_from_submodules(model)
    change(model)
    assert relative_error(model(ids).logits, expected) < 0.2


def test_unmerging_an_adapter_warns_of_the_drift():
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(quantized_model(PerRow()), peft.LoraConfig(r=4, target_modules=["up_proj"]))
    adapted.merge_adapter()
    with pytest.warns(UserWarning, match="drift"):
        adapted.unmerge_adapter()
