"""convert_, the way on to inference, and a short training run."""

import copy
import io
import math
import runpy

import pytest
import torch
from fresh_python import ROOT, run_python
from models import decoder
from support import GPUS, assert_exact, relative_error
from torch import nn

import f8sub
from f8sub import Float8DynamicConfig, Float8MMConfig, Float8SchemeConfig, Float8Spec
from f8sub.core import hardware
from f8sub.training import Float8Linear, TrainingRecipe, convert_


def test_parameters_keys_and_hooks_stay():
    model, calls = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, bias=False)), []
    model[0].register_forward_hook(lambda *arguments: calls.append(1))
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert convert_(model, "rowwise", min_features=8).converted == ["0", "1"]
    assert all(type(layer) is Float8Linear and isinstance(layer, nn.Linear) for layer in model)
    assert list(map(id, model.parameters())) == list(map(id, parameters)) and list(model.state_dict()) == keys
    model(torch.ones(8))
    assert calls == [1] and "recipe=rowwise" in repr(model)


def test_the_report_gives_a_reason_for_each_layer_that_is_left():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    names = "plain", "tied", "twin", "lm_head", "quantized", "patched", "normed"
    model = nn.ModuleDict({name: nn.Linear(16, 16) for name in names})
    model.update({"narrow": nn.Linear(64, 15), "own": Scaled(16, 16), "attention": nn.MultiheadAttention(16, 2)})
    model.twin.weight, model.patched.forward = model.tied.weight, model.patched.forward
    f8sub.quantize_(model.quantized, Float8DynamicConfig())
    nn.utils.parametrizations.weight_norm(model.normed)
    report = convert_(model, min_features=16)
    assert report.converted == ["plain"]
    assert report.skipped == {
        "tied": "tied to twin",
        "twin": "tied to tied",
        "lm_head": "output head",
        "quantized": "already quantized",
        "patched": "its forward has been replaced; convert it first",
        "normed": "its weight is computed, not a parameter",
        "narrow": "a side is under min_features=16",
        "own": "it is a Scaled, not a plain nn.Linear",
        "attention.in_proj_weight": "it is a MultiheadAttention, not a plain nn.Linear",
        "attention.out_proj": "it is a NonDynamicallyQuantizableLinear, not a plain nn.Linear",
    }
    assert str(report).startswith("Converted 1 of 11 layers\n  converted plain\n  skipped tied: tied to twin\n")
    assert convert_(model, min_features=16, filter_fn=lambda _, name: name != "plain").converted == list(names[1:4])
    assert convert_(model).converted == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recipe": "blockwise"}, "recipe must be"),
        ({"min_features": -1}, "min_features must be"),
        ({"filter_fn": "mlp"}, "filter_fn must be"),
        ({"min_features": 0, "filter_fn": lambda _, name: {"0": True}[name]}, "'1'"),
    ],
)
def test_bad_arguments_leave_the_model_unchanged(arguments, message):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        convert_(model, **arguments)
    assert {type(layer) for layer in model} == {nn.Linear}


def test_a_card_without_float8_needs_emulation(monkeypatch):
    monkeypatch.setattr(hardware, "describe", lambda device: GPUS["A100"])
    layer = nn.Linear(8, 8)
    with pytest.raises(ValueError, match="A100.*has no float8 arithmetic"):
        convert_(layer, min_features=0)
    assert convert_(layer, TrainingRecipe(mm_config=Float8MMConfig(emulate=True)), 0).converted == ["Linear"]


def reopened(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False), file.getvalue()


def test_a_training_layer_is_copied_and_saved_under_names_that_stay():
    layer, x = Float8Linear(40, 8, recipe=TrainingRecipe("mxfp8", weight_dtype=torch.float8_e5m2)), torch.randn(3, 40)
    loaded, saved = reopened(layer)
    assert b"f8sub.training.linear\nFloat8Linear" in saved and b"f8sub.training.recipe\nTrainingRecipe" in saved
    for twin in loaded, copy.deepcopy(layer):
        assert twin.recipe == layer.recipe
        assert_exact(twin(x), layer(x))


@pytest.mark.parametrize("config", [Float8DynamicConfig(), Float8SchemeConfig(Float8Spec(symmetric=False))])
def test_quantize_leaves_no_trace_of_training(config):
    expected, x = nn.Sequential(nn.Linear(32, 16)), torch.randn(3, 32)
    model = copy.deepcopy(expected)
    convert_(model, min_features=0)
    for each in model, expected:
        f8sub.quantize_(each, config)
    loaded, saved = reopened(model)
    assert type(model[0]) is type(expected[0]) and b"f8sub.training" not in saved
    assert_exact(loaded(x), expected(x))


def test_quantize_keeps_a_forward_of_the_users_own():
    class Doubled(Float8Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    plain, subclass, wrapped, x = nn.Linear(32, 16), Doubled(32, 16), Float8Linear(32, 16), torch.randn(3, 32)
    inner = wrapped.forward
    wrapped.forward = lambda x: 2 * inner(x)
    for layer in subclass, wrapped, plain:
        layer.load_state_dict(plain.state_dict())
        f8sub.quantize_(layer, Float8DynamicConfig())
    for layer in subclass, wrapped:
        assert_exact(layer(x), 2 * plain(x))


def test_a_language_model_is_tuned_then_quantized_saved_and_loaded(tmp_path):
    dense, tokens = decoder().train(), torch.randint(50, (2, 24))
    model = copy.deepcopy(dense)
    model.gradient_checkpointing_enable()
    assert convert_(model, "rowwise", min_features=0).skipped == {"lm_head": "output head"}
    for each in model, dense:
        each(tokens, labels=tokens, use_cache=False).loss.backward()
    ours, exact = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (model, dense))
    assert 0.005 < relative_error(ours, exact) < 0.15
    f8sub.quantize_(model.eval(), Float8DynamicConfig())
    f8sub.save_pretrained(model, tmp_path / "tuned")
    with torch.no_grad():
        assert_exact(f8sub.load_pretrained(tmp_path / "tuned")(tokens).logits, model(tokens).logits)


@pytest.mark.slow
def test_inference_never_imports_training(tmp_path):
    run_python(
        "import sys, torch, f8sub\n"
        "f8sub.quantize_(layer := torch.nn.Linear(8, 8), f8sub.Float8DynamicConfig())\n"
        "layer(torch.ones(8))\n"
        "assert 'f8sub.training' not in sys.modules",
        cwd=tmp_path,
    )


@pytest.mark.slow
def test_a_short_run_on_real_text_ends_within_two_percent_of_bf16():
    bench = runpy.run_path(str(ROOT / "bench/convergence.py"))
    run = bench["Run"](steps=60, width=64, depth=1, batch=4, length=32, rate=1e-2, device="cpu")
    dense, *others = (bench["train"](recipe, run)[1] for recipe in bench["RECIPES"].values())
    assert dense < 0.55 * math.log(256)
    assert all(0 < abs(loss / dense - 1) < 0.02 for loss in others), (dense, others)
