"""All the work on a folder is paid for from one budget. The prices are fixed, so no test here is timed."""

import json
import re

import pytest
import torch
from folders import TENSOR, UP, Fixture, args, compressed

from f8sub import Float8Tensor, load_pretrained, open_checkpoint
from f8sub.checkpoint import limits
from f8sub.checkpoint.budget import Budget
from f8sub.checkpoint.documents import CheckpointError, JsonObject
from f8sub.checkpoint.patterns import Patterns
from f8sub.checkpoint.reader import Folder
from f8sub.checkpoint.summary import summary

VARIABLE, FP8 = "F8SUB_CHECKING_SECONDS", {"quant_method": "fp8"}
ROWS = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}


def layers(count, settings=FP8, name="layers.{}.w", width=lambda number: 8, metadata=None, stack=()):
    fixture = Fixture({"quantization_config": settings}, {}, metadata=metadata or {})
    for number in range(count):
        weight = name.format(number) + ("" if stack else ".weight")
        fixture.tensors[weight] = torch.zeros(*stack, 2, width(number)).to(torch.float8_e4m3fn)
        fixture.tensors[f"{weight}_scale"] = torch.ones(*stack, 2, 1)
    return fixture


def price_of(folder):
    return limits.CHECKING_SECONDS - Folder(folder, is_loading=False).budget.seconds_left


COSTLY = {
    "the list of its tensors": lambda: layers(300, name="\N{GRINNING FACE}" + "x" * 400 + ".{}.w"),
    "its metadata": lambda: layers(1, metadata=dict.fromkeys(map(str, range(9000)), "")),
    "its settings": lambda: layers(1, FP8 | {"extra": [0] * 9000}),
    "its patterns": lambda: layers(1, compressed(args("channel"), ignore=[f"re:a{i}" for i in range(100)])),
    "its schemes": lambda: layers(
        1, {"quant_method": "quark", "layer_quant_config": {f"layers.{i}.w": ROWS | {"n": i} for i in range(200)}}
    ),
    "its attention and its different kinds of module": lambda: layers(200, width=lambda number: 1 + number),
    "its stacks of experts": lambda: layers(2, name="{}.experts.up_proj", stack=(500,)),
}


@pytest.mark.parametrize("cause", COSTLY)
def test_a_refusal_names_the_largest_cost_and_the_way_out(cause, tmp_path, monkeypatch):
    price = price_of(COSTLY[cause]().write(tmp_path))
    monkeypatch.setenv(VARIABLE, str(price * 0.8))
    with pytest.raises(CheckpointError, match=f"limit on time .* most of all for {cause}. .* set {VARIABLE} higher"):
        open_checkpoint(tmp_path)
    monkeypatch.setenv(VARIABLE, str(price * 2))
    assert open_checkpoint(tmp_path).schemes


def test_the_price_does_not_depend_on_the_clock(tmp_path):
    folder = layers(50).write(tmp_path, shards=5)
    assert price_of(folder) == price_of(folder) > 5 * limits.PER_FILE


def test_loading_gets_more_time_for_its_weights(tmp_path, monkeypatch):
    folder = Fixture.float8(FP8, TENSOR).write(tmp_path)
    monkeypatch.setenv(VARIABLE, str(price_of(folder) / 2))
    monkeypatch.setattr(limits, "LOADING_PER_BYTE", 1e-3)
    with pytest.raises(CheckpointError, match="limit on time"):
        open_checkpoint(folder)
    assert isinstance(load_pretrained(folder).get_submodule(UP).weight, Float8Tensor)


def test_a_plain_regex_is_not_blamed_when_the_budget_ends(tmp_path):
    budget = Budget(tmp_path)
    patterns = Patterns(["re:.*a.*b"], JsonObject({}, "config.json"), "ignore", budget)
    budget.seconds_left = 0
    with pytest.raises(CheckpointError, match=f"set {VARIABLE} higher"):
        patterns.regexes_matching("a" * 500)


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan"])
def test_a_budget_that_is_no_time(text, tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(ValueError, match=f"{VARIABLE} must be a number of seconds above 0, such as 10; got '{text}'"):
        Budget(tmp_path)


def test_damage_is_still_refused_when_there_is_no_time_to_find_its_name(tmp_path, monkeypatch):
    file = layers(500).write(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes().replace(b"[2,8]", b'"2,8"', 1))
    with pytest.raises(CheckpointError, match=r"layers.0.w.weight: shape must be a list"):
        open_checkpoint(tmp_path)
    monkeypatch.setenv(VARIABLE, "0.005")
    with pytest.raises(CheckpointError, match=r"is not valid \(Expected `array`.*the file is damaged"):
        open_checkpoint(tmp_path)


def test_without_time_for_all_names_a_summary_counts_like_modules(tmp_path):
    fixture = layers(30)
    fixture.tensors |= {f"layers.{number}.gate.weight": torch.ones(2, 2) for number in range(30)}
    whole = summary(folder := Folder(fixture.write(tmp_path)))
    assert whole[3:6] == ["  float8 480 B", "  scales 240 B", "  dense  480 B"]
    assert {"  layers.*.w (30)", "  layers.*.gate (30)"} <= set(whole)
    folder.budget.seconds_left = 0
    short = summary(folder)
    assert short == [re.sub(r"\*(.*) \(30\)", r"0\1 and 29 like it", line) for line in whole]


@pytest.mark.slow
def test_a_folder_like_the_largest_real_model_fits(tmp_path):
    """Kimi-K3 in float8 has 92 layers of 896 experts, in 96 files."""
    weight_map, leaves = {}, {"weight_scale": ("BF16", [24, 28], 2), "weight": ("F8_E4M3", [3072, 3584], 1)}
    for layer in range(96):
        header, end, file = {"__metadata__": {"format": "pt"}}, 0, f"model-{layer + 1:05}-of-000096.safetensors"
        prefix = f"language_model.model.layers.{layer}"
        experts = [f"block_sparse_moe.experts.{e}.w{w}" for e in range(896 * (layer < 92)) for w in (1, 2, 3)]
        tensors = {f"{prefix}.{name}.{leaf}": form for leaf, form in leaves.items() for name in experts}
        others = [f"self_attn.{name}_proj" for name in "qkvofgb"] + [f"other_{name}" for name in "abcdefghijklmnopqrst"]
        tensors |= {f"{prefix}.{name}.weight": ("BF16", [3072, 3584], 2) for name in others}
        for name, (dtype, shape, size) in tensors.items():
            start, end = end, end + shape[0] * shape[1] * size
            header[name], weight_map[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}, file
        text = json.dumps(header, separators=(",", ":")).encode()
        with (tmp_path / file).open("wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            out.truncate(8 + len(text) + end)  # The file is sparse.
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}, indent=2))
    last = "language_model.model.layers.91.block_sparse_moe.experts.895.w3.weight"
    for target in "Linear", r"re:.*block_sparse_moe\.experts\..*":
        settings = compressed(None, config_groups={"FP8_BLOCK": [target]}, ignore=["re:.*self_attn.*"])
        (tmp_path / "config.json").write_text(json.dumps({"dtype": "bfloat16", "quantization_config": settings}))
        assert open_checkpoint(tmp_path).read(last, span=(0, 128)).shape == (128, 3584)
