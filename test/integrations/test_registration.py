"""After `register_with_transformers`, `from_pretrained` opens every float8 folder that `load_pretrained` does."""

import json

import pytest
import torch
import transformers
from checkpoint.test_formats import FORMATS, REAL
from folders import CHANNEL, Fixture, args, assert_same_tensors, compressed
from models import float8_names, token_ids
from support import assert_exact
from transformers import AutoModelForCausalLM
from transformers.quantizers import AutoQuantizationConfig

from f8sub import F8subConfig, load_pretrained, save_pretrained
from f8sub.models.fused import FusedLayer

pytestmark = [pytest.mark.usefixtures("without_gradients"), pytest.mark.filterwarnings("ignore:f8sub can load")]


def check(folder, tmp_path):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    expected, ids = load_pretrained(folder), token_ids(6) % model.config.vocab_size
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert float8_names(model) == float8_names(expected) != set()
    assert_exact(model(ids).logits, expected(ids).logits)
    model.save_pretrained(tmp_path / "own"), save_pretrained(expected, tmp_path / "ours")
    assert_same_tensors(tmp_path / "own", tmp_path / "ours")


@pytest.mark.mostly_slow(quick=3)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name, tmp_path, register):
    register()
    check(FORMATS[name][0]().write(tmp_path / "theirs"), tmp_path)


@pytest.mark.parametrize("folder", REAL or [pytest.param(None, marks=pytest.mark.skip("no F8SUB_TEST_CHECKPOINTS"))])
def test_what_the_real_tools_wrote(folder, tmp_path, register):
    register()
    check(folder, tmp_path)


def rows():
    return Fixture.float8(compressed(args("channel"), args("token", dynamic=True)), CHANNEL)


@pytest.mark.parametrize("method", [None, "Compressed-Tensors"])
def test_a_method_that_is_implied_or_spelled_otherwise(method, tmp_path, register):
    register()
    fixture = rows()
    fixture.config["quantization_config"]["quant_method"] = method
    check(fixture.write(tmp_path / "theirs"), tmp_path)


def test_the_latest_call_decides_on_fusing(tmp_path, register):
    folder = rows().write(tmp_path)
    for fuse in True, False:
        register(fuse=fuse)
        assert isinstance(AutoModelForCausalLM.from_pretrained(folder).model.layers[0], FusedLayer) == fuse


def test_a_tool_may_parse_the_config_and_pass_it_back(tmp_path, register):
    """lm-eval does."""
    register()
    settings = transformers.AutoConfig.from_pretrained(folder := rows().write(tmp_path)).quantization_config
    with pytest.warns(UserWarning, match="from the model will be used"):
        model = AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=AutoQuantizationConfig.from_dict(settings)
        )
    assert float8_names(model) and json.loads(model.config.to_json_string())["quantization_config"] == settings


def test_other_checkpoints_stay_with_transformers(tmp_path, register):
    pytest.importorskip("compressed_tensors")
    register()
    model = AutoModelForCausalLM.from_pretrained(Fixture.dense().write(tmp_path))
    assert not hasattr(model, "hf_quantizer") and not hasattr(model.config, "quantization_config")
    int4 = {"_type": "Int4WeightOnlyConfig", "_version": 2, "_data": {}}
    for settings, theirs in (
        (compressed(args("channel", type="int")), transformers.CompressedTensorsConfig),
        ({"quant_method": "torchao", "quant_type": {"default": int4}}, transformers.TorchAoConfig),
    ):
        with pytest.warns(UserWarning, match="leaves this checkpoint to transformers"):
            assert type(AutoQuantizationConfig.from_dict(settings)) is theirs
    assert isinstance(AutoQuantizationConfig.from_dict(rows().config["quantization_config"]), F8subConfig)


def test_a_damaged_checkpoint_is_refused(tmp_path, register):
    register()
    fixture = rows()
    del fixture.tensors["model.layers.1.mlp.up_proj.weight_scale"]
    with pytest.raises(ValueError, match="needs model.layers.1.mlp.up_proj.weight_scale"):
        AutoModelForCausalLM.from_pretrained(fixture.write(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    torch.save(rows().tensors, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="takes no pickles"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_importing_f8sub_changes_nothing():
    config = AutoQuantizationConfig.from_dict({"quant_method": "fp8"})
    assert type(config) is transformers.FineGrainedFP8Config
