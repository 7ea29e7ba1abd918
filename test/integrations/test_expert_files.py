"""Checkpoints with one tensor for each expert."""

import json

import pytest
import torch
from folders import BLOCK, CHANNEL, TENSOR, Fixture, args, assert_same_tensors, compressed, tensors_in
from models import expert_names, float8_names, mixture, token_ids
from support import assert_exact

from f8sub import (
    Float8DynamicConfig,
    Float8StaticConfig,
    Float8WeightOnlyConfig,
    MXFP8Config,
    PerBlock,
    PerRow,
    calibrate_,
    dequantize_,
    load_pretrained,
    open_checkpoint,
    quantize_,
    save_pretrained,
)
from f8sub.checkpoint import values

pytestmark = [pytest.mark.usefixtures("without_gradients"), pytest.mark.filterwarnings("ignore:f8sub can load")]

EXPERTS = "model.layers.0.mlp.experts"
QWEN = EXPERTS, "gate_proj", "up_proj", "down_proj"
NAMES = {
    "qwen3_moe": QWEN,
    "deepseek_v3": QWEN,
    "mixtral": ("model.layers.0.block_sparse_moe.experts", "w1", "w3", "w2"),
}
SCHEMES = {
    "ct static": (compressed(args(), args()), TENSOR, "weight_scale", lambda s: s[0]),
    "ct channel": (compressed(args("channel"), args("token", dynamic=True)), CHANNEL),
    "ct mx": (
        compressed(None, config_groups={"MXFP8": ["Linear"]}),
        *((1, 32), "weight_scale", lambda s: s.to(torch.float8_e8m0fnu).view(torch.uint8)),
    ),
    "fp8 blocks": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, BLOCK, "weight_scale_inv"),
    "fp8 tensor": ({"quant_method": "fp8"}, TENSOR, "weight_scale", lambda s: s[0]),
}
CONFIGS = {
    "tensor": Float8DynamicConfig(),
    "row": Float8DynamicConfig(PerRow()),
    "block": Float8DynamicConfig(PerBlock([128, 128])),
    "mxfp8": MXFP8Config(),
    "static": Float8StaticConfig(),
    "odd blocks": Float8WeightOnlyConfig(PerBlock([80, 48])),
}


def theirs(model_type, scheme, folder, **options):
    """Experts in float8 under the names that transformers gives the dense ones. Gate and up differ in their scales."""
    model = mixture(model_type, **options).bfloat16()
    model.save_pretrained(folder / "dense")
    settings, *quantizing = SCHEMES[scheme]
    config = json.loads((folder / "dense" / "config.json").read_text())
    fixture, (prefix, *leaves) = Fixture(config, tensors_in(folder / "dense")), NAMES[model_type]
    for index in range(4):
        for leaf in leaves:
            fixture.quantize(name := f"{prefix}.{index}.{leaf}", *quantizing)
            if scheme == "ct static":
                fixture.tensors[f"{name}.input_scale"] = torch.tensor(
                    [(index + 1) / (64 if leaf == leaves[2] else 256)]
                )
    dense = [name.removesuffix(".weight") for name in fixture.tensors if ".experts." not in name]
    fixture.config["quantization_config"] = settings | {"ignore": [*dense, "re:.*(gate|shared_experts.*)$"]}
    return fixture


@pytest.mark.mostly_slow(quick=3)
@pytest.mark.parametrize(
    ("model_type", "scheme", "rows"),
    [
        *(("qwen3_moe", scheme, 192) for scheme in SCHEMES),
        ("mixtral", "ct static", 192),
        *(("mixtral", "fp8 blocks", rows) for rows in (40, 129, 256)),
        ("deepseek_v3", "fp8 blocks", 192),
    ],
)
def test_experts_load_and_save_exactly(model_type, scheme, rows, tmp_path):
    fixture = theirs(model_type, scheme, tmp_path, intermediate_size=rows)
    folder, (prefix, gate, up, down), ids = (
        fixture.write(tmp_path / "theirs", shards=3),
        NAMES[model_type],
        token_ids(6),
    )
    model, checkpoint = load_pretrained(folder), open_checkpoint(folder)
    experts = model.get_submodule(EXPERTS)
    assert float8_names(model) == expert_names(model) and checkpoint.schemes.keys() == fixture.weights.keys()
    for index in range(4):
        loaded = *experts.gate_up_proj[index].chunk(2), experts.down_proj[index]
        for leaf, weight in zip((gate, up, down), loaded, strict=True):
            read = checkpoint.read(f"{prefix}.{index}.{leaf}.weight")
            assert_exact(weight.dequantize(torch.float32), fixture.weights[f"{prefix}.{index}.{leaf}"])
            x = torch.randn(2, weight.shape[1]).bfloat16()
            assert weight.activation == read.activation is not None
            torch.testing.assert_close(x @ weight.t(), x @ read.t())

    save_pretrained(model, tmp_path / "ours")
    written, given = tensors_in(tmp_path / "ours"), {k.removesuffix("_inv"): t for k, t in fixture.tensors.items()}
    assert written.keys() == given.keys()
    for name, tensor in written.items():
        assert_exact(tensor.float(), given[name].float())
    assert open_checkpoint(tmp_path / "ours").schemes == checkpoint.schemes
    assert_exact(load_pretrained(tmp_path / "ours")(ids).logits, model(ids).logits)

    dequantize_(model)
    model.save_pretrained(tmp_path / "plain")
    assert tensors_in(tmp_path / "plain").keys() == tensors_in(tmp_path / "dense").keys()


@pytest.mark.mostly_slow(quick=4)
@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        *(("mixtral", name) for name in CONFIGS),
        *((kind, name) for kind in ("llama4_text", "gpt_oss") for name in ("block", "mxfp8", "static")),
        ("granitemoe", "tensor"),
        ("jetmoe", "row"),
    ],
)
def test_a_quantized_mixture_reloads_and_saves_the_same(model_type, name, tmp_path):
    model, ids = mixture(model_type), token_ids(6)
    quantize_(model, CONFIGS[name])
    if name == "static":
        calibrate_(model, [ids])
    save_pretrained(model, tmp_path / "first")
    reloaded = load_pretrained(tmp_path / "first")
    assert float8_names(reloaded) == float8_names(model)
    assert_exact(reloaded(ids).logits, model(ids).logits)
    save_pretrained(reloaded, tmp_path / "second")
    assert_same_tensors(tmp_path / "first", tmp_path / "second")
    if name != "odd blocks" and model_type != "gpt_oss":  # One scheme, which a server can run.
        assert len({str(scheme) for scheme in open_checkpoint(tmp_path / "first").schemes.values()}) == 1


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        *(("mixtral", name) for name in ("tensor", "block", "mxfp8")),
        *(("llama4_text", name) for name in ("tensor", "block")),
        ("granitemoe", "block"),
        ("gpt_oss", "row"),
    ],
)
def test_streaming_loading_and_quantizing_agree(model_type, name, run, tmp_path, monkeypatch):
    monkeypatch.setattr(values, "_ELEMENTS_AT_ONCE", 10_000)
    model = mixture(model_type)
    model.save_pretrained(tmp_path / "dense")
    status, out, _ = run("quantize", tmp_path / "dense", tmp_path / "streamed", "--granularity", name)
    assert status == 0 and "quantized model.layers.0" in out and "no tensor in the files" not in out
    save_pretrained(load_pretrained(tmp_path / "dense", CONFIGS[name]), tmp_path / "loaded")
    quantize_(model, CONFIGS[name])
    save_pretrained(model, tmp_path / "quantized")
    assert_same_tensors(tmp_path / "streamed", tmp_path / "quantized")
    assert_same_tensors(tmp_path / "loaded", tmp_path / "quantized")


def test_inspect_lists_experts_and_ignore_takes_their_names(run, tmp_path):
    mixture("mixtral").save_pretrained(tmp_path / "dense")
    assert run("quantize", tmp_path / "dense", tmp_path / "out", "--ignore", "re:.*w2")[0] == 0
    float8, dense = run("inspect", tmp_path / "out")[1].split("\ndense\n")
    assert "block_sparse_moe.experts.*.w3 (4)" in float8 and "block_sparse_moe.experts.*.w2 (4)" in dense
    assert float8_names(load_pretrained(tmp_path / "out")) & {f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"} == {
        f"{EXPERTS}.gate_up_proj"
    }


@pytest.mark.parametrize(
    ("model_type", "name", "trouble"), [("gpt_oss", "row", "one by one"), ("mixtral", "mxfp8", "in blocks")]
)
def test_saving_warns_of_experts_that_transformers_cannot_load(model_type, name, trouble, tmp_path):
    quantize_(model := mixture(model_type), CONFIGS[name])
    with pytest.warns(UserWarning, match=rf"experts {trouble}: .*experts.\*.\w+ \(4\)"):
        save_pretrained(model, tmp_path)


def test_uncalibrated_experts_are_not_saved(tmp_path):
    quantize_(model := mixture("mixtral"), Float8StaticConfig(targets="MixtralExperts"))
    with pytest.raises(ValueError, match="input of .*experts.0.w1 is not calibrated"):
        save_pretrained(model, tmp_path)


def test_gate_and_up_that_disagree_take_the_larger_input_scale(tmp_path):
    fixture = theirs("qwen3_moe", "ct static", tmp_path)
    fixture.tensors[f"{EXPERTS}.2.up_proj.input_scale"] = torch.tensor([0.5])
    with pytest.warns(UserWarning, match="different input scales"):
        weight = load_pretrained(fixture.write(tmp_path / "theirs")).get_submodule(EXPERTS).gate_up_proj
    assert weight.activation_scale.flatten().tolist() == [1 / 256, 2 / 256, 0.5, 4 / 256]


UP = f"{EXPERTS}.2.up_proj"
CODES, SCALE = torch.zeros(192, 192).to(torch.float8_e4m3fn), torch.ones(192, 1)
FAULTS = {
    "missing": ({f"{UP}.weight": None, f"{UP}.weight_scale": None}, f"{UP}.weight is missing"),
    "dense": ({f"{UP}.weight": CODES.bfloat16(), f"{UP}.weight_scale": None}, f"{UP}.weight is dense"),
    "small": ({f"{UP}.weight": CODES[:96], f"{UP}.weight_scale": SCALE[:96]}, r"has shape \[96, 192\]"),
    "e5m2": ({f"{UP}.weight": CODES.to(torch.float8_e5m2)}, "has another scheme"),
    "extra": ({f"{EXPERTS}.4.up_proj.weight": CODES, f"{EXPERTS}.4.up_proj.weight_scale": SCALE}, "one too many"),
    "zero point": ({f"{UP}.weight_zero_point": SCALE * 2}, "only schemes that a Float8Tensor holds"),
    "bias": ({f"{UP}.bias": SCALE[:, 0]}, "has a bias"),
    "dense as well": ({f"{EXPERTS}.down_proj": torch.ones(4, 192, 192)}, "is dense"),
}


@pytest.mark.parametrize(("changes", "cause"), FAULTS.values(), ids=FAULTS)
def test_experts_that_make_no_stack(changes, cause, tmp_path):
    fixture = theirs("qwen3_moe", "ct channel", tmp_path)
    fixture.tensors = {
        name: tensor.clone() for name, tensor in (fixture.tensors | changes).items() if tensor is not None
    }
    with pytest.raises(ValueError, match=f"model.safetensors: .*{cause}"):
        load_pretrained(fixture.write(tmp_path / "theirs"))
