"""A saved folder gives a server the right scheme under the server's own names, or saving warns and names the server."""

import json
import warnings

import pytest
from folders import ATTENTION, STATIC, TOKEN, UP
from models import decoder, float8_names, mixture, token_ids

from f8sub import (
    Float8DynamicConfig,
    Float8SchemeConfig,
    Float8Spec,
    Float8StaticConfig,
    Float8WeightOnlyConfig,
    MXFP8Config,
    PerBlock,
    PerRow,
    PerTensor,
    calibrate_,
    load_pretrained,
    open_checkpoint,
    quantize_,
    save_pretrained,
)

pytestmark = pytest.mark.usefixtures("without_gradients")

ROWS, BLOCKS = Float8DynamicConfig(PerRow()), PerBlock([128, 128])
SIZES = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128}
BOTH, PROJECTIONS = "vLLM and SGLang", ("gate_proj", "up_proj", "down_proj")


def saved(folder, model_type, *configs, **sizes):
    """The folder's quantization config, and the warnings that name a server."""
    model = decoder(**SIZES | sizes) if model_type == "llama" else mixture(model_type, **SIZES | sizes)
    for config in configs:
        quantize_(model, config)
        if isinstance(config, Float8StaticConfig):
            calibrate_(model, [token_ids(6)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        save_pretrained(model, folder)
    assert float8_names(load_pretrained(folder)) == float8_names(model)
    said = [str(warning.message).removeprefix("f8sub can load this checkpoint, but ") for warning in caught]
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    return settings, [text for text in said if text.startswith(("vLLM", "SGLang"))]


def strategy_in_sglang(settings, name, kind="Linear"):
    """It tries a layer's exact name and then its class, before the names of the layer's parts."""
    groups = {target: group for group in settings["config_groups"].values() for target in group["targets"]}
    group = None if name in settings["ignore"] else groups.get(name) or groups.get(kind)
    return group and group["weights"]["strategy"]


def test_joined_layers_in_a_minority_scheme(tmp_path):
    minority = Float8DynamicConfig(PerTensor(), targets=[r"re:.*0\.self_attn\.[qkv]_proj", r"re:.*1\.mlp\.(gate|up)"])
    settings, said = saved(tmp_path, "llama", minority, ROWS)
    names = (f"model.layers.{i}.{name}" for i in range(2) for name in ("self_attn.qkv_proj", "mlp.gate_up_proj"))
    assert [strategy_in_sglang(settings, name) for name in names] == ["tensor", "channel", "channel", "tensor"]
    assert not said


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize(
    ("model_type", "owner"),
    [
        *(("mixtral", "block_sparse_moe"), ("qwen3_moe", "mlp"), ("gpt_oss", "mlp")),
        *(("llama4_text", "feed_forward"), ("granitemoe", "block_sparse_moe")),
    ],
)
def test_dense_experts_are_ignored_under_the_names_that_servers_ask_for(model_type, owner, tmp_path, run):
    settings, said = saved(tmp_path / "saved", model_type, Float8DynamicConfig(PerRow(), ignore=r"re:.*\.experts$"))
    mixture(model_type).save_pretrained(tmp_path / "dense")
    assert run("quantize", tmp_path / "dense", tmp_path / "streamed", "--ignore", r"re:.*\.experts$")[0] == 0
    for written in settings, open_checkpoint(tmp_path / "streamed").config["quantization_config"]:
        assert not any(strategy_in_sglang(written, f"model.layers.0.{owner}.experts.0.{leaf}") for leaf in PROJECTIONS)
        assert strategy_in_sglang(written, f"{ATTENTION}.qkv_proj") == "channel"
    assert not said


def test_a_float8_output_head_is_a_target_by_name(tmp_path):
    settings, said = saved(tmp_path, "llama", Float8DynamicConfig(PerRow(), targets="Linear"))
    assert strategy_in_sglang(settings, "lm_head", "ParallelLMHead") == "channel" and not said


def test_scales_for_attention_need_no_group_without_weights(tmp_path):
    settings, said = saved(tmp_path, "llama", Float8StaticConfig(attention="tensor"))
    assert all(group["weights"] for group in settings["config_groups"].values()) and not said
    assert settings["kv_cache_scheme"]["strategy"] == "tensor"
    assert open_checkpoint(tmp_path).schemes[ATTENTION] == dict.fromkeys("qkv", STATIC)


SERVED = {
    "tensor": ("llama", Float8DynamicConfig()),
    "blocks": ("llama", Float8DynamicConfig(BLOCKS)),
    "static rows": ("llama", Float8StaticConfig(PerRow())),
    "weight-only": ("llama", Float8WeightOnlyConfig()),
    "mx": ("llama", MXFP8Config()),
    "experts in rows": ("mixtral", ROWS),
    "experts in blocks": ("qwen3_moe", Float8DynamicConfig(BLOCKS)),
    "static experts": ("mixtral", Float8StaticConfig()),
}


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize(("model_type", "config"), SERVED.values(), ids=SERVED)
def test_what_both_servers_run_gets_no_warning(model_type, config, tmp_path):
    assert saved(tmp_path, model_type, config)[1] == []


NOT_SERVED = {
    "weight-only experts": ("mixtral", Float8WeightOnlyConfig(), f"{BOTH} cannot run weight-only experts"),
    "static experts in rows": ("mixtral", Float8StaticConfig(PerRow()), f"{BOTH} cannot run experts whose"),
    "mx experts": ("mixtral", MXFP8Config(), "SGLang cannot run MX experts"),
    "dynamic tensor experts": ("mixtral", Float8DynamicConfig(), "vLLM may have no kernel"),
    "half of the experts": ("llama4_text", Float8DynamicConfig(PerRow(), ignore="re:.*experts.down"), f"{BOTH} run"),
    "part of q, k and v": ("llama", Float8DynamicConfig(ignore=f"{ATTENTION}.k_proj"), f"{BOTH} run these"),
    "up without gate": ("llama", Float8DynamicConfig(targets=UP), f"{BOTH} run these"),
    "static blocks": ("llama", Float8StaticConfig(BLOCKS), f"{BOTH} cannot run static"),
    "weight-only blocks": ("llama", Float8WeightOnlyConfig(BLOCKS), "SGLang cannot run weight-only"),
    "weight-only mx": ("llama", MXFP8Config(weight_only=True), "SGLang cannot run weight-only"),
    "head in blocks": ("llama", Float8DynamicConfig(BLOCKS, targets="Linear"), "SGLang cannot run an output"),
    "embedding": ("llama", Float8WeightOnlyConfig(targets="Embedding"), f"{BOTH} cannot run a float8 Embedding"),
    "groups": ("llama", Float8SchemeConfig(Float8Spec("group", group_size=32)), f"{BOTH} cannot run weights in"),
    "zero points": ("llama", Float8SchemeConfig(Float8Spec(symmetric=False)), f"{BOTH} know only symmetric"),
    "outputs": ("llama", Float8SchemeConfig(STATIC, TOKEN, TOKEN), f"{BOTH} cannot quantize outputs"),
    "heads": ("llama", Float8StaticConfig(attention="attn_head"), "SGLang cannot load these scales"),
    "some attention": ("llama", Float8StaticConfig(attention="tensor", ignore="model.layers.0"), f"{BOTH} cannot load"),
}


@pytest.mark.mostly_slow(quick=3)
@pytest.mark.parametrize(("model_type", "config", "trouble"), NOT_SERVED.values(), ids=NOT_SERVED)
def test_saving_names_the_server_that_cannot_run_it(model_type, config, trouble, tmp_path):
    (said,) = saved(tmp_path, model_type, config)[1]
    assert said.startswith(trouble)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_joined_layers_whose_rows_end_inside_a_block(model_type, tmp_path):
    (said,) = saved(tmp_path, model_type, Float8DynamicConfig(BLOCKS), intermediate_size=192)[1]
    assert said.startswith(f"{BOTH} join these") and "self_attn" not in said
