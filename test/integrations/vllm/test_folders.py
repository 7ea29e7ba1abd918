"""vLLM holds the values, and gives the log-probabilities, of `load_pretrained`'s model."""

import json

import pytest
import torch
from checkpoint.test_formats import FORMATS
from checkpoint.test_stacks import LAYOUTS, stacked
from folders import CHANNEL, TENSOR, UP, Fixture, args, compressed
from served import CONFIGS, PROMPTS, assert_same_logprobs, assert_same_weights, mixed, saved, small
from torchao.core.config import config_to_dict

from f8sub import Float8DynamicConfig, Float8StaticConfig, PerGroup, PerRow, load_pretrained, quantize_

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:f8sub can load")]


def assert_serves(vllm, folder):
    answer, model = vllm(folder, PROMPTS), load_pretrained(folder, dtype=torch.float32)
    assert_same_weights(answer, model)
    assert_same_logprobs(answer, model)


@pytest.mark.parametrize("scheme", CONFIGS)
def test_each_scheme_of_linears_and_experts(vllm, scheme, tmp_path):
    assert_serves(vllm, saved(mixed(), tmp_path, CONFIGS[scheme]))


@pytest.mark.parametrize("model_type", ["phi3", "gemma2", "mixtral", "qwen2_moe"])
def test_joined_files_tied_heads_and_shared_experts(vllm, model_type, tmp_path):
    model = small(model_type, attn_implementation="eager")
    assert_serves(vllm, saved(model, tmp_path, CONFIGS["blocks" if model_type == "phi3" else "rows"]))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(first_vllm, name, tmp_path):
    assert_serves(first_vllm, FORMATS[name][0]().write(tmp_path, shards=3))


@pytest.mark.parametrize("name", [name for name, layout in LAYOUTS.items() if layout[0] == "qwen3_moe"])
def test_experts_in_one_tensor(vllm, name, tmp_path):
    assert_serves(vllm, stacked(*LAYOUTS[name]).write(tmp_path))


def test_dense_layers_stay_dense_and_a_head_may_be_float8(vllm, tmp_path):
    config = Float8DynamicConfig(PerRow(), targets=["lm_head", r"re:.*\.0\.mlp\..*proj", r"re:.*\.1\..*o_proj"])
    answer = vllm(saved(small(vocab_size=260), tmp_path, config), PROMPTS)
    assert_same_logprobs(answer, load_pretrained(tmp_path))
    held = answer["ranks"][0]["weights"]
    assert len(held) == 4 and held["lm_head"].shape == (320, 384) and not held["lm_head"][260:].any()


@pytest.mark.parametrize("spelling", ["{}_scale", "{}_proj.output_scale", "{0}_proj.{0}_scale"])
def test_k_and_v_scales_reach_a_float8_cache(vllm, spelling, tmp_path):
    fixture = Fixture.float8({"quant_method": "fp8"}, TENSOR, stored=torch.squeeze, head_dim=64, hidden_size=256)
    fixture.in_each_attention(**{spelling.format(part): torch.tensor(n) for part, n in [("k", 0.25), ("v", 0.5)]})
    (rank,) = vllm(fixture.write(tmp_path), kv_cache_dtype="fp8", dtype="bfloat16")["ranks"]
    assert list(rank["cache_scales"].values()) == [(0.25, 0.5)] * 2


def test_a_scale_for_each_head_becomes_the_largest(first_vllm, tmp_path):
    model = small(num_key_value_heads=2)
    saved(model, tmp_path, Float8StaticConfig(attention="attn_head"))
    (rank,) = first_vllm(tmp_path, kv_cache_dtype="fp8", dtype="bfloat16")["ranks"]
    attention = model.model.layers[1].self_attn
    largest = attention.k_quantizer.scale.max().item(), attention.v_quantizer.scale.max().item()
    assert rank["cache_scales"]["model.layers.1.self_attn.attn"] == largest and "take the largest" in first_vllm.log


GROUPS = Float8DynamicConfig(PerGroup(64), ignore=["model.layers.0.self_attn"])
REQUESTS = {
    "by default": ({}, CONFIGS["rows"]),
    "by name": ({"quantization_config": {"quant_method": "f8sub", "scheme": "mxfp8"}}, CONFIGS["mx"]),
    "as torchao writes it": ({"quantization_config_dict_json": json.dumps(config_to_dict(GROUPS))}, GROUPS),
}


@pytest.mark.parametrize(("overrides", "config"), REQUESTS.values(), ids=REQUESTS)
def test_a_dense_folder_is_quantized_as_by_quantize_(vllm, overrides, config, tmp_path):
    model = small("qwen2_moe")
    answer = vllm(saved(model, tmp_path), PROMPTS, hf_overrides=overrides)
    quantize_(model, config)
    assert_same_weights(answer, model)
    assert_same_logprobs(answer, model)


def rows():
    return Fixture.float8(compressed(args("channel")), CHANNEL)


def without(name):
    fixture = rows()
    fixture.tensors = {key: tensor for key, tensor in fixture.tensors.items() if not key.startswith(name)}
    return fixture


def with_dense_up():
    fixture = without(UP)
    fixture.tensors[f"{UP}.weight"] = fixture.weights[UP].bfloat16()
    return fixture


def with_float8_embedding():
    fixture = rows()
    fixture.quantize("model.embed_tokens", CHANNEL)
    return fixture


def with_zero_points():
    zero_point = {"weight_zero_point": torch.ones(1).to(torch.float8_e4m3fn)}
    return Fixture.float8(compressed(args(symmetric=False)), TENSOR, per_layer=zero_point)


REFUSED = {
    "gate_up_proj is one weight in vLLM, but its parts in the files are not all float8": with_dense_up,
    "vLLM keeps model.embed_tokens dense": with_float8_embedding,
    "has zero points or a column order": with_zero_points,
    "has a quantized output": lambda: Fixture.float8(compressed(args(), None, args(dynamic=True)), TENSOR),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_no_kernel_computes_is_refused(first_vllm, cause, tmp_path):
    error = first_vllm.refusal(REFUSED[cause]().write(tmp_path))
    assert cause in error and "f8sub.load_pretrained runs this folder" in error


def test_rows_that_vllm_moves_without_their_scales_are_refused(vllm, tmp_path):
    """Llama 4's loader swaps the rows of q and k for its rotary embedding."""
    folder = saved(small("llama4_text", num_local_experts=2, intermediate_size_mlp=384), tmp_path, CONFIGS["blocks"])
    assert "qkv_proj is rearranged by vLLM's model" in vllm.refusal(folder)


def test_a_missing_layer_is_refused(vllm, tmp_path):
    folder = saved(small(), tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    assert "_proj was not loaded whole" in vllm.refusal(folder)
