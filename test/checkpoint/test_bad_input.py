"""A damaged or unsupported folder gets an error that names the file, the tensor and the cause."""

import json
import math
import os
import pickle

import pytest
import torch
from folders import ATTENTION, BLOCK, CHANNEL, UP, Fixture, args, compressed, tensors_in
from hypothesis import given, settings
from hypothesis import strategies as st
from models import decoder, float8_names

from f8sub import load_pretrained, open_checkpoint
from f8sub.checkpoint.limits import LARGEST_CONFIG, LARGEST_INDEX

INDEX = "model.safetensors.index.json"


def static():
    config = compressed(args("channel"), args(), kv_cache_scheme=args("attn_head"))
    fixture = Fixture.float8(config, CHANNEL, per_layer={"input_scale": torch.ones(1)})
    return fixture.in_each_attention(k_scale=torch.ones(2, 1, 1), v_scale=torch.ones(2, 1, 1))


def one_bad(value):
    return torch.ones(320, 1).index_fill(0, torch.tensor(77), value)


TENSORS = {
    "no scale": ({f"{UP}.weight_scale": None}, f"{UP}.weight needs {UP}.weight_scale .* missing"),
    "no input scale": ({f"{UP}.input_scale": None}, f"needs {UP}.input_scale .* missing"),
    "no v scale": ({f"{ATTENTION}.v_scale": None}, f"needs {ATTENTION}.v_scale .* missing"),
    "no k or v scale": ({f"{ATTENTION}.k_scale": None, f"{ATTENTION}.v_scale": None}, f"needs {ATTENTION}.k_scale"),
    "turned scale": (
        {f"{UP}.weight_scale": torch.ones(1, 320)},
        rf"{UP}.weight_scale has shape \[1, 320\].*\[320, 1\]",
    ),
    "one scale": ({f"{UP}.weight_scale": torch.ones(1)}, rf"{UP}.weight_scale has shape \[1\]"),
    "wrong heads": ({f"{ATTENTION}.k_scale": torch.ones(4, 1, 1)}, "k_scale has shape .* 2 heads"),
    "negative": ({f"{UP}.weight_scale": one_bad(-1)}, f"{UP}.weight_scale holds a negative scale"),
    "nan": ({f"{UP}.weight_scale": one_bad(math.nan)}, f"{UP}.weight_scale holds a non-finite scale"),
    "infinite": ({f"{UP}.input_scale": torch.tensor([math.inf])}, f"{UP}.input_scale holds a non-finite scale"),
    "nan exponent": ({f"{UP}.weight_scale": one_bad(255).to(torch.uint8)}, "weight_scale holds a non-finite scale"),
    "zero input scale": ({f"{UP}.input_scale": torch.zeros(1)}, "input_scale holds a zero scale"),
    "integer scale": ({f"{UP}.weight_scale": one_bad(1).int()}, "weight_scale is int32"),
    "int8 codes": ({f"{UP}.weight": torch.ones(320, 192, dtype=torch.int8)}, f"{UP}.weight is torch.int8"),
    "widened codes": ({f"{UP}.weight": torch.ones(320, 192)}, f"{UP}.weight is torch.float32 beside a scale"),
    "int8 head": ({"lm_head.weight": torch.ones(256, 192, dtype=torch.int8)}, "lm_head.weight is torch.int8"),
    "wrong norm": ({"model.norm.weight": torch.ones(100)}, r"model.norm.weight has shape \[100\].*\[192\]"),
    "unknown scale": ({f"{UP}.pre_quant_scale": torch.ones(192)}, "pre_quant_scale .* no place in its scheme"),
    "order for channels": ({f"{UP}.weight_g_idx": torch.zeros(192).int()}, "weight_g_idx .* in groups"),
    "stacked experts": (
        {"experts.up_proj": torch.ones(2, 4, 4).to(torch.float8_e4m3fn)},
        "experts.0.up_proj.weight needs",
    ),
}


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize(("changes", "cause"), TENSORS.values(), ids=TENSORS)
def test_a_bad_tensor(changes, cause, tmp_path):
    fixture = static()
    fixture.tensors = {name: tensor for name, tensor in (fixture.tensors | changes).items() if tensor is not None}
    with pytest.raises(ValueError, match=f"model.safetensors: .*{cause}"):
        load_pretrained(fixture.write(tmp_path))


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize("name", ["model.norm.weight", "lm_head.weight", f"{ATTENTION}.q_proj.bias", f"{UP}.weight"])
def test_no_parameter_is_left_random(name, tmp_path):
    fixture = static()
    del fixture.tensors[name]
    with pytest.raises(ValueError, match=f"lacks {name}"):
        load_pretrained(fixture.write(tmp_path))


def test_a_missing_expert_is_noticed_by_loading_and_by_converting(tmp_path, refusal):
    decoder("mixtral", num_local_experts=2).save_pretrained(tmp_path / "whole")
    tensors = tensors_in(tmp_path / "whole")
    del tensors["model.layers.1.block_sparse_moe.experts.1.w1.weight"]
    folder = Fixture(json.loads((tmp_path / "whole/config.json").read_text()), tensors).write(tmp_path / "cut")
    with pytest.raises(ValueError, match="model.safetensors: .* too few .* model.layers.1.mlp.experts.gate_up_proj"):
        load_pretrained(folder)
    assert "too few" in refusal("quantize", folder, tmp_path / "out")


SCHEMES = {
    "int4": (compressed({"num_bits": 4, "type": "int", "group_size": 128}), "int4 is not supported"),
    "int by default": (compressed({"num_bits": 8}), "int8 is not supported"),
    "fp4": (compressed(args("channel", num_bits=4)), "float4 is not supported"),
    "int8 inputs": (compressed(args("channel"), {"num_bits": 8}), "input_activations: int8"),
    "preset": (compressed(None, config_groups={"W8A16": ["Linear"]}), "preset 'W8A16'"),
    "sparse": (compressed(args("channel"), sparsity_config={"format": "sparse-24-bitmask"}), "no sparsity"),
    "rotated": (compressed(args("channel"), transform_config={"config_groups": {"u": {}}}), "no transform"),
    "packed": (compressed(args("channel"), format="pack-quantized"), "format 'pack-quantized'"),
    "static tokens": (compressed(args("channel"), args("token")), "cannot be static"),
    "mxfp4": (compressed(args(group_size=32, scale_dtype="torch.uint8", num_bits=4)), "float4 is not supported"),
    "mx in other blocks": ({"quant_method": "mxfp8", "weight_block_size": [32, 32]}, "mxfp8 has blocks of"),
    "bad regex": (compressed(args("channel"), ignore=["re:("]), "not a valid regex"),
    "weights on attention": (
        compressed(None, config_groups={"FP8_DYNAMIC": ["Linear", "LlamaAttention"]}),
        "input settings only",
    ),
    "fp4 as fmt": ({"quant_method": "fp8", "fmt": "e2m1"}, "fmt 'e2m1'"),
    "quark fp4": (
        {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4", "qscheme": "per_group"}}},
        "dtype 'fp4'",
    ),
    "gptq": ({"quant_method": "gptq"}, "quant_method 'gptq' is not supported"),
    "fp4 experts": ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
    "zero block": ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "two positive ints"),
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo 'NVFP4'"),
    "int8 cache": (
        {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "INT8"},
        "KV cache in 'INT8'",
    ),
}


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize(("scheme", "cause"), SCHEMES.values(), ids=SCHEMES)
@pytest.mark.parametrize("read", [load_pretrained, open_checkpoint])
def test_an_unsupported_scheme(scheme, cause, read, tmp_path):
    with pytest.raises(ValueError, match=f"config.json, quantization_config.*{cause}"):
        read(Fixture.float8(scheme, CHANNEL).write(tmp_path))


@pytest.mark.parametrize(
    ("stored", "cause"),
    [(lambda s: s * 1.5, "no power of two"), (lambda s: torch.full(s.shape, 255, dtype=torch.uint8), "non-finite")],
)
def test_a_bad_mx_scale(stored, cause, tmp_path):
    with pytest.raises(ValueError, match=f"weight_scale holds a.*{cause}"):
        load_pretrained(Fixture.float8({"quant_method": "mxfp8"}, (1, 32), stored=stored).write(tmp_path))


def test_float8_weights_without_a_config(tmp_path):
    with pytest.raises(ValueError, match="_proj.weight is float8, but the config .* no such scheme"):
        load_pretrained(Fixture.float8(None, CHANNEL).write(tmp_path))


def test_block_sizes_come_from_the_config_and_never_from_shapes(tmp_path):
    fixture = Fixture.float8({"quant_method": "fp8", "weight_block_size": [64, 64]}, BLOCK, "weight_scale_inv")
    with pytest.raises(ValueError, match="weight_scale_inv has shape"):
        open_checkpoint(fixture.write(tmp_path))


def cut(file, size):
    os.truncate(file, size if size >= 0 else file.stat().st_size + size)


def redirect(folder, shard):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["lm_head.weight"] = shard
    (folder / INDEX).write_text(json.dumps(index))


FILES = {
    "truncated": (lambda f: cut(f / "part1.safetensors", -10), "part1.safetensors: model.* truncated"),
    "truncated header": (lambda f: cut(f / "part1.safetensors", 100), "part1.safetensors is truncated inside"),
    "empty shard": (lambda f: cut(f / "part1.safetensors", 0), "part1.safetensors is truncated inside"),
    "missing shard": (
        lambda f: (f / "part1.safetensors").unlink(),
        "part1.safetensors is missing, and should hold model",
    ),
    "lfs": (lambda f: (f / "part1.safetensors").write_text("version https://git-lfs"), "Git LFS pointer"),
    "wrong shard": (lambda f: redirect(f, "part1.safetensors"), "part1.safetensors lacks lm_head.weight"),
    "parent": (lambda f: redirect(f, f"../{f.name}/part0.safetensors"), "lm_head.weight .* no file inside this folder"),
    "absolute": (lambda f: redirect(f, str(f / "part0.safetensors")), "no file inside this folder"),
    "backslash": (lambda f: redirect(f, "..\\part0.safetensors"), "no file inside this folder"),
    "no config": (lambda f: (f / "config.json").unlink(), "config.json is missing"),
    "cut config": (lambda f: cut(f / "config.json", 50), "config.json is not valid JSON"),
    "list": (lambda f: (f / "config.json").write_text("[]"), "must hold a JSON object"),
    "huge config": (lambda f: cut(f / "config.json", LARGEST_CONFIG + 1), "config.json .* limit of 16 MiB"),
    "huge index": (lambda f: cut(f / INDEX, LARGEST_INDEX + 1), "index.json .* limit of 64 MiB"),
    "deep config": (lambda f: (f / "config.json").write_text('{"a":' * 70 + "1" + "}" * 70), "limit of 64 levels"),
    "endless index": (lambda f: (f / INDEX).write_text("[" * 10**5), "index.json is nested deeper"),
}


@pytest.mark.mostly_slow(quick=4)
@pytest.mark.parametrize(("damage", "cause"), FILES.values(), ids=FILES)
def test_a_bad_file(damage, cause, tmp_path):
    damage(static().write(tmp_path, shards=2))
    with pytest.raises(ValueError, match=cause):
        load_pretrained(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, tmp_path):
    fixture = static()
    fixture.files["generation_config.json"] = {"max_new_tokens": 7}
    for file in fixture.write(tmp_path, shards=2).glob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=2), encoding=encoding, newline="\r\n")
    model = load_pretrained(tmp_path)
    assert float8_names(model) == fixture.weights.keys() and model.generation_config.max_new_tokens == 7


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (Fixture.dense().write(tmp_path) / "model.safetensors").unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ValueError, match="pickled weights are never opened"):
        load_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    fixture, marker = static(), tmp_path / "ran"
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    fixture.config |= {"model_type": "own", "auto_map": auto_map, "architectures": ["OwnModel"]}
    folder = fixture.write(tmp_path / "model")
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(marker)!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        load_pretrained(folder)
    assert not marker.exists()
    model = load_pretrained(folder, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel" and float8_names(model) == fixture.weights.keys()


def test_a_config_cannot_name_a_kernel_to_download(tmp_path):
    fixture = static()
    fixture.config |= dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "no such kernel")
    assert load_pretrained(fixture.write(tmp_path)).config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"num_hidden_layers": 10**9}, "limit"), ({"num_hidden_layers": 500}, "only"), ({"hidden_size": "a"}, "build")],
)
def test_an_impossible_model(change, cause, tmp_path):
    fixture = static()
    fixture.config |= change
    with pytest.raises(ValueError, match=f"config.json: .*{cause}"):
        load_pretrained(fixture.write(tmp_path))


def places_in(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places_in(child)


@pytest.mark.slow
def test_any_wrong_field_is_an_error_of_ours(tmp_path):
    folder = static().write(tmp_path)
    weights = (folder / "model.safetensors").read_bytes()
    length = int.from_bytes(weights[:8], "little")
    originals = (folder / "config.json").read_text(), weights[8 : 8 + length]

    @settings(max_examples=150)
    @given(st.data(), st.sampled_from([None, True, -1, 10**30, 1.5, "", "re:*", [], [[]], [None], {}, {"a": {}}]))
    def check(data, value):
        config, header = map(json.loads, originals)
        root = data.draw(st.sampled_from([config["quantization_config"], header[f"{UP}.weight_scale"]]))
        node, key = data.draw(st.sampled_from(list(places_in(root))))
        node[key] = value
        text = json.dumps(header).encode()
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + weights[8 + length :])
        try:
            assert open_checkpoint(folder).read(f"{UP}.weight").shape == (320, 192)
        except ValueError as error:
            assert str(folder) in str(error)

    check()
