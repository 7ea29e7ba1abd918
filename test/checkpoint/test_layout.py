"""Layers of one kind are checked once, and a layer that differs in anything is of another kind."""

import fnmatch

import pytest
import torch
from folders import Fixture, args, compressed
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_exact

from f8sub import open_checkpoint
from f8sub.checkpoint.documents import CheckpointError
from f8sub.checkpoint.reader import Folder

FP8 = {"quant_method": "fp8"}


def like_layers(settings, names="abc"):
    fixture = Fixture({"dtype": "float32", "quantization_config": settings}, {})
    for number, name in enumerate(names, 1):
        fixture.tensors[f"{name}.weight"] = torch.full((4, 8), number).to(torch.float8_e4m3fn)
        fixture.tensors[f"{name}.weight_scale"] = torch.full((4, 1), number + 0.5)
        fixture.tensors[f"{name}.bias"] = torch.full((4,), number + 0.25)
    return fixture


def test_each_layer_of_a_kind_reads_its_own_tensors(tmp_path):
    checkpoint = open_checkpoint(like_layers(FP8).write(tmp_path, shards=2))
    assert list(checkpoint) == [f"{name}.{leaf}" for name in "abc" for leaf in ("bias", "weight")]
    assert not any(name in checkpoint for name in ("c.weight_scale", "c", "weight", 3))
    for number, name in enumerate("abc", 1):
        assert_exact(checkpoint.read(f"{name}.weight").dequantize(), torch.full((4, 8), number * (number + 0.5)))
        assert_exact(checkpoint.read(f"{name}.bias"), torch.full((4,), number + 0.25))


@pytest.mark.parametrize(
    ("leaf", "tensor", "cause"),
    [
        ("weight_scale", torch.ones(5, 1), "c.weight_scale has shape"),
        ("weight_scale", torch.ones(4, 1).int(), "c.weight_scale is int32"),
        ("weight", torch.ones(5, 8).to(torch.float8_e4m3fn), "c.weight_scale has shape"),
        ("weight_g_idx", torch.zeros(8).int(), "c.weight_g_idx must be integers, for a weight in groups"),
        ("other", torch.ones(1), "c.other belongs to a quantized layer"),
    ],
)
def test_a_fault_in_only_the_last_of_like_layers(leaf, tensor, cause, tmp_path):
    fixture = like_layers(FP8)
    fixture.tensors[f"c.{leaf}"] = tensor
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(fixture.write(tmp_path))


ROWS = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}
TOKENS = ROWS | {"input_tensors": ROWS["weight"] | {"is_dynamic": True}}
GROUPS = {"FP8_DYNAMIC": ["b"], "others": {"targets": ["Linear"], "weights": args("channel")}}
BY_NAME = {
    "compressed-tensors": compressed(None, config_groups=GROUPS),
    "quark": {"quant_method": "quark", "global_quant_config": ROWS, "layer_quant_config": {"b": TOKENS}},
}


@pytest.mark.parametrize("settings", BY_NAME.values(), ids=BY_NAME)
def test_a_scheme_that_goes_by_name_parts_like_layers(settings, tmp_path):
    schemes = open_checkpoint(like_layers(settings).write(tmp_path)).schemes
    assert [name for name in "abc" if "input" in schemes[name]] == ["b"]


def test_modelopt_refuses_a_like_layer_that_its_mixture_leaves_out(tmp_path):
    layers = {name: {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"} for name in "ac"}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    with pytest.raises(CheckpointError, match="b.weight is float8, but the config"):
        open_checkpoint(like_layers(settings).write(tmp_path))


def test_an_embedding_is_not_of_the_kind_of_a_linear_with_its_shapes(tmp_path):
    schemes = open_checkpoint(like_layers(FP8, ["a", "embed_tokens", "z"]).write(tmp_path)).schemes
    assert [name for name in schemes if "input" not in schemes[name]] == ["embed_tokens"]


def mixed(*names):
    layers = {name: {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"} for name in names}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


EXPERTS = [f"layers.{layer}.experts.{expert}.{w}" for layer in (0, 1) for expert in (0, 1, 2) for w in ("up", "down")]


@pytest.mark.parametrize("tool", BY_NAME)
@pytest.mark.parametrize("glob", ["layers.1.*", "*.down", "*experts.2.*", "layers.0.experts.1.up"])
def test_experts_that_a_pattern_or_a_name_parts(glob, tool, tmp_path):
    target = "re:" + glob.replace(".", r"\.").replace("*", ".*") if "*" in glob else glob
    changes = {"config_groups": GROUPS | {"FP8_DYNAMIC": [target]}, "layer_quant_config": {glob: TOKENS}}
    schemes = open_checkpoint(like_layers(BY_NAME[tool] | changes, EXPERTS).write(tmp_path)).schemes
    assert [name for name in EXPERTS if "input" in schemes[name]] == fnmatch.filter(EXPERTS, glob)


@pytest.mark.parametrize(
    ("listed", "left_out"), [(["layers.0.experts"], "layers.1.experts.0"), (EXPERTS[:-1], "layers.1.experts.2.down")]
)
def test_modelopt_refuses_experts_that_its_mixture_leaves_out(listed, left_out, tmp_path):
    with pytest.raises(CheckpointError, match=f"{left_out}.* is float8, but the config"):
        open_checkpoint(like_layers(mixed(*listed), EXPERTS).write(tmp_path))


def test_a_weight_under_both_its_names_is_refused(tmp_path):
    fixture = like_layers(FP8)
    fixture.tensors["c._weight_qdata"] = fixture.tensors["a.weight"].clone()
    with pytest.raises(CheckpointError, match="are both the weight of one layer"):
        open_checkpoint(fixture.write(tmp_path))


CODES, SCALES = torch.ones(4, 8).to(torch.float8_e4m3fn), torch.ones(4, 1)
LAYER = {"weight": CODES, "weight_scale": SCALES}
CONTENTS = [
    *(LAYER, LAYER, LAYER | {"bias": torch.ones(4)}, LAYER | {"output_scale": torch.ones(())}),
    *({"weight": torch.ones(4, 8)}, {"weight": torch.ones(4)}, {"k_scale": torch.ones(()), "v_scale": torch.ones(())}),
    LAYER | {"weight_scale": torch.ones(3, 1)},
]
PARENTS = "", "0.", "1.", "0.attn.", "1.attn.", "0.experts.1.", "0.experts.2.", "1.experts.1.", "1.experts.2."
OWNERS = [parent + child for parent in PARENTS for child in ("b", "attn", "k_proj", "wte")]
BY_REGEX = {"FP8_DYNAMIC": [r"re:.*experts\.2"], "others": GROUPS["others"]}
DIALECTS = [
    *(FP8, *BY_NAME.values(), BY_NAME["quark"] | {"layer_quant_config": {"*1.*": TOKENS}}),
    compressed(None, config_groups=BY_REGEX | {"FP8_DYNAMIC": [r"re:1\.experts", "re:.*k_proj"]}),
    compressed(None, config_groups=BY_REGEX, kv_cache_scheme=args("tensor")),
    compressed(args("channel", dynamic=True), args("token", dynamic=True), ignore=["re:1.*", "0.experts.2.b"]),
]


def test_the_sample_of_any_folder_says_what_all_its_modules_would(tmp_path):
    modules = st.dictionaries(st.sampled_from(OWNERS), st.sampled_from(range(len(CONTENTS))), min_size=2, max_size=8)

    @settings(max_examples=150)
    @given(st.sampled_from(DIALECTS), modules)
    def check(dialect, contents):
        tensors = {f"{o}.{leaf}": t.clone() for o, kind in contents.items() for leaf, t in CONTENTS[kind].items()}
        folder = Fixture({"quantization_config": dialect}, tensors).write(tmp_path)
        try:
            quantized, dense = Folder(folder).modules()
        except CheckpointError:
            with pytest.raises(CheckpointError):
                open_checkpoint(folder)
            return
        checkpoint = open_checkpoint(folder)
        assert checkpoint.schemes == {
            n: {p: s.spec for p, s in module.parts.items()} for n, module in quantized.items()
        }
        assert {name for name in checkpoint if not name.endswith("_scale")} == {
            *(name for name in dense if not name.endswith("_scale")),
            *(f"{name}.weight" for name, module in quantized.items() if module.weight),
        }
        assert all(checkpoint.read(name).shape == checkpoint.shape(name) for name in checkpoint)

    check()
