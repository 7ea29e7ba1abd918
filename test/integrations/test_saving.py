"""What we write: it reloads exactly, other tools read it, and a failed write loses nothing."""

import copy
import errno
import json
import os
import signal
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from folders import UP, Fixture, assert_same_tensors, contents, tensors_in
from fresh_python import ROOT, run_python
from models import ARCHITECTURES, byte_tokenizer, decoder, expert_names, float8_names, llava, mixture, token_ids
from support import GRANULARITIES, assert_exact, each_granularity, relative_error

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
    fuse_,
    load_pretrained,
    open_checkpoint,
    quantize_,
    save_pretrained,
)
from f8sub.checkpoint import staging, tensor_files

pytestmark = pytest.mark.usefixtures("without_gradients")
quietly = pytest.mark.filterwarnings("ignore:f8sub can load")

ROWS, TOKEN = Float8DynamicConfig(PerRow()), Float8Spec("token", dynamic=True)


def quantized(model, *configs):
    for config in configs:
        quantize_(model, config)
    if any(not spec.dynamic for config in configs for part, spec in config._specs.items() if part != "weight"):
        calibrate_(model, [token_ids(64)])
    return model


@pytest.mark.mostly_slow(quick=2)
@quietly
@pytest.mark.parametrize("build", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_architectures_save_load_and_quantize_while_loading(build, tmp_path):
    model, ids = build(), token_ids(6)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    model.save_pretrained(tmp_path / "dense")
    save_pretrained(quantized(model, ROWS), tmp_path / "float8", max_shard_size=300_000)
    keeps_names = tensors_in(tmp_path / "dense").keys() <= tensors_in(tmp_path / "float8").keys()
    assert keeps_names or model.config.model_type == "llava"
    checkpoint = open_checkpoint(tmp_path / "float8")
    for name in float8_names(model) - expert_names(model):
        read, weight = checkpoint.read(f"{name}.weight"), model.get_submodule(name).weight
        assert_exact(read, weight)
        assert (read.activation, read._grid.k_dim) == (weight.activation, weight._grid.k_dim)
    for loaded in load_pretrained(tmp_path / "float8"), load_pretrained(tmp_path / "dense", ROWS):
        assert type(loaded) is type(model) and float8_names(loaded) == float8_names(model)
        assert_exact(loaded(**inputs).logits, model(**inputs).logits)
        assert len(list(loaded.parameters())) == len(list(model.parameters()))


@pytest.mark.mostly_slow(quick=3)
@quietly
@pytest.mark.parametrize(
    "config",
    [
        Float8StaticConfig(PerRow(), attention="attn_head"),
        Float8DynamicConfig(PerBlock([128, 128]), targets=["Linear", "Embedding"]),
        Float8WeightOnlyConfig(targets="lm_head"),
        Float8SchemeConfig(Float8Spec("group", group_size=48, symmetric=False), TOKEN, Float8Spec()),
        Float8SchemeConfig(input=TOKEN, ignore="LlamaMLP"),
        Float8DynamicConfig(weight_dtype=torch.float8_e4m3fnuz, targets="model.layers.0.mlp.up_proj"),
    ],
    ids=["static", "both ends of a tie", "one end", "zero points", "inputs alone", "fnuz"],
)
def test_a_config_does_the_same_in_memory_and_while_loading(config, tmp_path):
    model, ids = decoder(tie_word_embeddings=True), token_ids(12)
    model.save_pretrained(tmp_path / "dense")
    loaded = load_pretrained(tmp_path / "dense", config)
    quantize_(model, config)
    if isinstance(config, Float8StaticConfig) or getattr(config, "output", None):
        with pytest.raises(ValueError, match="not calibrated"):
            save_pretrained(model, tmp_path / "float8")
        calibrate_(model, [ids]), calibrate_(loaded, [ids])
    assert_exact(loaded(ids).logits, model(ids).logits)
    if getattr(config, "weight_dtype", None) == torch.float8_e4m3fnuz:  # Its top code has no twin.
        with pytest.raises(ValueError, match="holds only torch.float8_e4m3fn"):
            save_pretrained(model, tmp_path / "float8")
        return
    save_pretrained(model, tmp_path / "float8")
    reloaded = load_pretrained(tmp_path / "float8")
    assert_exact(reloaded(ids).logits, model(ids).logits)
    assert reloaded.config.tie_word_embeddings == (model.lm_head.weight is model.model.embed_tokens.weight)
    save_pretrained(reloaded, tmp_path / "again")
    assert_same_tensors(tmp_path / "float8", tmp_path / "again")


@quietly
@each_granularity
def test_a_fused_and_compiled_model_saves_its_values(granularity, tmp_path):
    model, ids = quantized(decoder(), Float8DynamicConfig(granularity)), token_ids(6)
    expected = model(ids).logits
    fuse_(model)
    save_pretrained(torch.compile(model, backend="eager"), tmp_path)
    assert_exact(load_pretrained(tmp_path)(ids).logits, expected)


@pytest.mark.slow
def test_compressed_tensors_reads_what_we_write(tmp_path):
    pytest.importorskip("compressed_tensors")
    schemes = {name: [Float8DynamicConfig(granularity)] for name, granularity in GRANULARITIES.items()} | {
        "static": [Float8StaticConfig()],
        "heads": [Float8StaticConfig(PerRow(), attention="attn_head")],
        "weight-only": [Float8WeightOnlyConfig(PerBlock([128, 128]))],
        "joined": [Float8DynamicConfig(targets="re:.*[qkv]_proj"), Float8DynamicConfig(PerRow())],
        "cache": [Float8StaticConfig(attention="tensor")],
        "mixed": [
            Float8WeightOnlyConfig(targets=["re:.*down_proj", "Embedding"]),
            Float8DynamicConfig(PerRow(), ignore=UP),
        ],
        "zero points": [Float8SchemeConfig(Float8Spec("channel", symmetric=False), Float8Spec(symmetric=False), TOKEN)],
    }
    ids, expected = token_ids(32), {}
    for name, configs in schemes.items():
        model = quantized(decoder(hidden_size=256, intermediate_size=384, tie_word_embeddings=name == "row"), *configs)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*but compressed-tensors")
            save_pretrained(model, tmp_path / name, max_shard_size="500kB")
        expected[name] = model(ids).logits
    for name, model in {
        "mixtral": quantized(mixture("mixtral"), Float8WeightOnlyConfig()),  # It leaves the inputs of experts dense.
        "qwen3_moe": quantized(mixture("qwen3_moe"), Float8WeightOnlyConfig(PerTensor())),
        "mx weights": quantized(decoder().bfloat16(), MXFP8Config(weight_only=True)),  # It decodes MX to bfloat16.
        "mx": quantized(decoder().bfloat16(), MXFP8Config()),
    }.items():
        save_pretrained(model, tmp_path / name)
        expected[name] = model(ids).logits
    model = quantized(llava().bfloat16(), ROWS)  # transformers renames its layers, and scales are not in its dtype.
    save_pretrained(model, tmp_path / "llava")
    expected["llava"] = model(ids).logits
    torch.save(ids, tmp_path / "ids.pt")
    script = f"""
        import sys
        sys.modules["f8sub"] = None
        import torch, transformers

        logits = {{}}
        for name in {list(expected)}:
            auto = transformers.AutoModelForImageTextToText if name == "llava" else transformers.AutoModelForCausalLM
            model, report = auto.from_pretrained(name, output_loading_info=True)
            unexpected = [key for key in report["unexpected_keys"] if name != "cache" or "q_scale" not in key]
            assert not report["missing_keys"] and not unexpected, (name, report)
            logits[name] = model(torch.load("ids.pt")).logits.detach()
        torch.save(logits, "logits.pt")
    """
    run_python(script, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    errors = {
        name: relative_error(theirs, expected[name]) for name, theirs in torch.load(tmp_path / "logits.pt").items()
    }
    assert max(errors.pop("heads"), errors.pop("cache")) < 0.08  # It also rounds k and v, and for heads q.
    assert max(errors.pop("llava"), errors.pop("mx")) < 0.08  # It computes its scales in bfloat16.
    assert max(errors.values()) < 0.02, errors  # It divides where we multiply, which tips a rare rounding.


@pytest.mark.mostly_slow(quick=3)
@pytest.mark.parametrize(
    ("options", "trouble"),
    [
        ({}, None),
        ({"weight_only": True, "mx_rule": "floor"}, None),
        ({"mx_rule": "floor"}, "rounds the MX scales of activations up"),
        ({"activation_dtype": torch.float8_e5m2}, "knows only e4m3"),
        ({"weight_dtype": torch.float8_e5m2}, "knows only e4m3"),
    ],
)
def test_mx_keeps_its_rule_and_formats(options, trouble, tmp_path, recwarn):
    model, ids = quantized(decoder(num_hidden_layers=1), MXFP8Config(**options)), token_ids(6)
    model.get_submodule(UP).weight[:2] = torch.zeros(2, 192)  # Their scale is byte 0, which is not zero.
    save_pretrained(model, tmp_path)
    said = [str(warning.message) for warning in recwarn if "but compressed-tensors" in str(warning.message)]
    assert [trouble in text for text in said] == [True] * bool(trouble)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"] == "mxfp8-quantized"
    assert tensors_in(tmp_path)[f"{UP}.weight_scale"].dtype == torch.uint8
    reloaded = load_pretrained(tmp_path)
    assert_exact(reloaded(ids).logits, model(ids).logits)
    assert reloaded.get_submodule(UP).weight.mx_rule == options.get("mx_rule", "ceil")
    shard = open_checkpoint(tmp_path).read(f"{UP}.weight", dim=1, rank=1, world_size=4)
    assert_exact(shard, model.get_submodule(UP).weight[:, 48:96])


def test_parting_one_tie_keeps_the_others(tmp_path):
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    model, ids = (
        transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=256, **sizes)),
        token_ids(6),
    )
    save_pretrained(quantized(model.eval(), Float8DynamicConfig(targets="Linear")), tmp_path)
    assert_exact(load_pretrained(tmp_path)(ids).logits, model(ids).logits)


@quietly
@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("build", [decoder, lambda: mixture("mixtral", num_hidden_layers=2)], ids=["mlp", "experts"])
def test_a_layer_that_was_put_in_two_places_is_refused_until_it_is_copied(build, tmp_path):
    model, ids = quantized(build(), ROWS), token_ids(6)
    first, second = model.model.layers
    second.mlp = first.mlp
    for save in save_pretrained, type(model).save_pretrained:
        with pytest.raises(ValueError, match=r"layers\.1\.mlp is the same module as model\.layers\.0\.mlp"):
            save(model, tmp_path)
    assert not contents(tmp_path)
    second.mlp = copy.deepcopy(first.mlp)
    save_pretrained(model, tmp_path)
    assert_exact(load_pretrained(tmp_path)(ids).logits, model(ids).logits)


def test_a_layer_that_its_class_puts_in_two_places_is_written_once(tmp_path):
    class Sharing(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.model.layers[1].mlp = self.model.layers[0].mlp

    model = quantized(Sharing(decoder().config), ROWS)
    save_pretrained(model, tmp_path)
    assert [name for name in tensors_in(tmp_path) if name.endswith("up_proj.weight")] == [f"{UP}.weight"]
    assert_exact(open_checkpoint(tmp_path).read(f"{UP}.weight").qdata, model.get_submodule(UP).weight.qdata)


def test_saving_warns_of_ragged_k_and_only_then(tmp_path):
    with pytest.warns(UserWarning, match=r"cannot run blocks or groups with ragged K.*layers.\*.mlp.down_proj \(2\)"):
        save_pretrained(quantized(decoder(), Float8DynamicConfig(PerBlock([128, 128]))), tmp_path / "dynamic")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*but compressed-tensors")
        save_pretrained(quantized(decoder(), Float8WeightOnlyConfig(PerBlock([128, 128]))), tmp_path / "weight-only")


@pytest.mark.parametrize(
    ("config", "trouble"),
    [
        (Float8StaticConfig(attention="tensor", ignore="model.layers.0"), "lacks the scales.*layers.0.self_attn"),
        (Float8SchemeConfig(Float8Spec(), Float8Spec("group", group_size=32)), "static groups"),
        (Float8DynamicConfig(activation_value_ub=9), "without amax_lower"),
    ],
)
def test_saving_warns_of_what_only_f8sub_runs(config, trouble, tmp_path):
    model, ids = quantized(decoder(), config), token_ids(6)
    with pytest.warns(UserWarning, match=trouble):
        save_pretrained(model, tmp_path)
    assert_exact(load_pretrained(tmp_path)(ids).logits, model(ids).logits)


def test_companions_survive_a_given_tokenizer_and_a_change_of_directory(tmp_path, monkeypatch):
    source = Fixture.dense().write(tmp_path / "source")
    byte_tokenizer().save_pretrained(source)
    (source / "preprocessor_config.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    model = load_pretrained("source", ROWS)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for folder, tokenizer in (
        (tmp_path / "first", None),
        (tmp_path / "second", byte_tokenizer()),
        (source, byte_tokenizer()),
    ):
        save_pretrained(model, folder, tokenizer=tokenizer, overwrite=True)
        assert {"tokenizer.json", "preprocessor_config.json"} <= set(os.listdir(folder))


def test_shards_the_tokenizer_and_the_generation_config_travel(tmp_path):
    model = quantized(decoder(), ROWS)
    model.generation_config.max_new_tokens = 7
    save_pretrained(model, tmp_path / "first", tokenizer=byte_tokenizer(), max_shard_size="200kB")
    save_pretrained(load_pretrained(tmp_path / "first"), tmp_path / "second", max_shard_size="200kB")
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "second").decode(byte_tokenizer()("hi").input_ids) == "hi"
    )
    assert load_pretrained(tmp_path / "second").generation_config.max_new_tokens == 7
    shards = list((tmp_path / "second").glob("model-*"))
    assert len(shards) > 3 and all(shard.stat().st_size < 205_000 for shard in shards)


OTHER_FILES = "notes.txt", "model_old.safetensors", "ranker.model", "models/model.safetensors", "models/config.json"


@pytest.fixture
def earlier(tmp_path):
    folder = Fixture.dense().write(tmp_path / "model")
    (folder / "models").mkdir()
    for name in OTHER_FILES:
        (folder / name).write_text("keep")
    return folder


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_model_is_replaced_only_on_request_and_other_files_stay(earlier, can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(staging, "_exchange", lambda *folders: False)
    model, before = load_pretrained(earlier, ROWS), contents(earlier)
    with pytest.raises(ValueError, match="not empty.*overwrite=True"):
        save_pretrained(model, earlier)
    assert contents(earlier) == before
    save_pretrained(model, earlier, overwrite=True, max_shard_size="300kB", tokenizer=byte_tokenizer())
    assert float8_names(load_pretrained(earlier)) and not (earlier / "model.safetensors").exists()
    assert {(earlier / name).read_text() for name in OTHER_FILES} == {"keep"}
    assert os.listdir(earlier.parent) == ["model"]


def test_a_full_disk_leaves_the_earlier_model(earlier, monkeypatch):
    def fail(path, tensors):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tensor_files, "write_file", fail)
    before = contents(earlier)
    with pytest.raises(OSError, match="unchanged. No space left") as raised:
        save_pretrained(quantized(decoder(), ROWS), earlier, overwrite=True)
    assert raised.value.errno == errno.ENOSPC
    assert contents(earlier) == before and os.listdir(earlier.parent) == ["model"]


@pytest.mark.slow
def test_a_killed_write_leaves_the_earlier_model_and_the_next_one_cleans_up(earlier):
    script = """if True:
        import os, sys
        from f8sub.checkpoint.staging import staged
        with staged(sys.argv[1], overwrite=True) as folder:
            (folder / "model-00001-of-00009.safetensors").write_bytes(b"half")
            print(flush=True)
            sys.stdin.read()
    """
    before, model = contents(earlier), quantized(decoder(), ROWS)
    with subprocess.Popen([sys.executable, "-c", script, earlier], cwd=ROOT, stdin=-1, stdout=-1) as writer:
        assert writer.stdout.readline()
        with pytest.raises(ValueError, match="Another process is writing"):
            save_pretrained(model, earlier, overwrite=True)
        writer.send_signal(signal.SIGKILL)
    assert contents(earlier) == before and len(os.listdir(earlier.parent)) == 2
    save_pretrained(model, earlier, overwrite=True)
    assert os.listdir(earlier.parent) == ["model"] and not list(earlier.glob("model-*"))


@pytest.mark.slow
def test_the_reader_needs_no_transformers(tmp_path):
    save_pretrained(quantized(decoder(), Float8StaticConfig(attention="attn_head")), tmp_path / "model")
    script = f"""
        import sys
        sys.modules.update(transformers=None, safetensors=None, huggingface_hub=None)
        import f8sub

        checkpoint = f8sub.open_checkpoint("model")
        assert checkpoint.read("{UP}.weight", rank=1, world_size=2).shape == (160, 192)
        assert checkpoint.read("model.layers.0.self_attn.q_scale", rank=1, world_size=2).shape == (2, 1, 1)
    """
    run_python(script, cwd=tmp_path)
