"""Multi-token-prediction layers, which transformers does not load, survive a load and a save."""

import json
import shutil

import pytest
import torch
from folders import BLOCK, CHANNEL, Fixture, args, assert_same_tensors, compressed, tensors_in
from models import float8_names, token_ids
from support import assert_exact
from transformers import AutoModelForCausalLM

from f8sub import (
    F8subConfig,
    Float8DynamicConfig,
    Float8StaticConfig,
    PerRow,
    calibrate_,
    dequantize_,
    load_pretrained,
    open_checkpoint,
    quantize_,
    save_pretrained,
)

pytestmark = pytest.mark.filterwarnings("ignore:f8sub can load")

ROWS, COUNT = Float8DynamicConfig(PerRow()), "num_nextn_predict_layers"
PREFIXES = {"numbered": "model.layers.2.", "named": "mtp.layers.0."}


def with_draft(fixture, prefix="model.layers.2."):
    last = {name: tensor for name, tensor in fixture.tensors.items() if name.startswith("model.layers.1.")}
    fixture.tensors |= {name.replace("model.layers.1.", prefix): tensor.clone() for name, tensor in last.items()}
    fixture.tensors[f"{prefix}eh_proj.weight"] = torch.randn(192, 384).bfloat16()
    fixture.config[COUNT] = 1
    return fixture


def quantized_afterwards(folder):
    quantize_(model := AutoModelForCausalLM.from_pretrained(folder), ROWS)
    return model


DOORS = {
    "load_pretrained": lambda folder: load_pretrained(folder, ROWS),
    "from_pretrained": lambda folder: AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=F8subConfig(ROWS)
    ),
    "quantize_": quantized_afterwards,
}


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("prefix", PREFIXES.values(), ids=PREFIXES)
@pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)
def test_a_dense_draft_is_kept_and_servers_are_told_to_leave_it(door, prefix, tmp_path):
    fixture = with_draft(Fixture.dense(), prefix)
    model = door(fixture.write(tmp_path / "dense"))
    save_pretrained(model, tmp_path / "ours"), model.save_pretrained(tmp_path / "own")
    save_pretrained(load_pretrained(tmp_path / "own"), tmp_path / "again")
    saved = tensors_in(tmp_path / "ours")
    for name in (name for name in fixture.tensors if name.startswith(prefix)):
        assert_exact(saved[name], fixture.tensors[name])
    for folder in tmp_path / "own", tmp_path / "again":
        assert_same_tensors(folder, tmp_path / "ours")
        config = json.loads((folder / "config.json").read_text())
        assert config[COUNT] == 1 and f"{prefix}eh_proj" in config["quantization_config"]["ignore"]


def test_a_float8_draft_keeps_its_codes_scales_and_scheme(tmp_path):
    fixture = Fixture.float8({"quant_method": "fp8", "weight_block_size": [128, 128]}, BLOCK, "weight_scale_inv")
    model = load_pretrained(source := with_draft(fixture).write(tmp_path / "source"))
    assert float8_names(model) == fixture.weights.keys()
    before = open_checkpoint(shutil.copytree(source, tmp_path / "copy"))
    save_pretrained(model, source, overwrite=True)  # The draft is read from the files that are being replaced.
    after = open_checkpoint(source)
    assert after.schemes == before.schemes and list(after) == list(before)
    for name in after:
        assert_exact(after.read(name), before.read(name))


@pytest.mark.parametrize(
    "method", [save_pretrained, lambda model, path: model.save_pretrained(path)], ids=["ours", "own"]
)
@pytest.mark.parametrize("change", ["deleted", "another model"])
def test_a_draft_that_is_gone_is_no_longer_promised(change, method, tmp_path):
    model = load_pretrained(source := with_draft(Fixture.dense()).write(tmp_path / "source"), ROWS)
    shutil.rmtree(source)
    if change == "another model":
        with_draft(Fixture.dense(hidden_size=64)).write(source)
    with pytest.warns(UserWarning, match=f"without the draft layers, and so with {COUNT} = 0"):
        method(model, tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())[COUNT] == 0
    assert not [name for name in tensors_in(tmp_path / "out") if "layers.2" in name]


def scaled_attention(folder):
    return {name for name, parts in open_checkpoint(folder).schemes.items() if "k" in parts}


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("attention", ["tensor", "attn_head"])
def test_a_draft_is_not_asked_for_the_cache_scales_that_calibration_gave_the_others(attention, tmp_path):
    source, ids = with_draft(Fixture.dense()).write(tmp_path / "source"), token_ids(6)
    calibrate_(model := load_pretrained(source, Float8StaticConfig(attention=attention)), [ids])
    save_pretrained(model, tmp_path / "out")
    save_pretrained(load_pretrained(tmp_path / "out"), tmp_path / "again")
    for folder in tmp_path / "out", tmp_path / "again":
        assert_exact(load_pretrained(folder)(ids).logits, model(ids).logits)
        assert scaled_attention(folder) == {f"model.layers.{index}.self_attn" for index in range(2)}
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        assert settings["kv_cache_scheme"]["strategy"] == attention


def test_a_draft_keeps_its_cache_scales_only_while_the_others_do(tmp_path):
    fixture = Fixture.float8(compressed(args("channel"), kv_cache_scheme=args("tensor")), CHANNEL)
    fixture.in_each_attention(k_scale=torch.tensor([0.5]), v_scale=torch.tensor([0.25]))
    model, ids = load_pretrained(with_draft(fixture).write(tmp_path / "source")), token_ids(6)
    save_pretrained(model, tmp_path / "scaled")
    assert scaled_attention(tmp_path / "scaled") == {f"model.layers.{index}.self_attn" for index in range(3)}
    dequantize_(model)
    quantize_(model, ROWS)
    save_pretrained(model, tmp_path / "plain")
    assert scaled_attention(tmp_path / "plain") == set()
    assert_exact(load_pretrained(tmp_path / "plain")(ids).logits, model(ids).logits)
