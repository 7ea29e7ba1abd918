"""transformers' `from_pretrained` with an `F8subConfig`, and the tools that people use around it."""

import copy
import io
import json

import pytest
import torch
import transformers
from folders import UP, Fixture, assert_same_tensors
from models import ARCHITECTURES, MIXTURES, byte_tokenizer, decoder, float8_names, mixture, token_ids
from safetensors.torch import load_file
from support import LiveBytes, assert_exact
from transformers import AutoModelForCausalLM

from f8sub import (
    F8subConfig,
    Float8DynamicConfig,
    Float8SchemeConfig,
    Float8Spec,
    Float8StaticConfig,
    Float8WeightOnlyConfig,
    MXFP8Config,
    PerBlock,
    PerRow,
    calibrate_,
    fuse_,
    load_pretrained,
    quantize_,
    save_pretrained,
)
from f8sub.models.fused import FusedLayer

pytestmark = pytest.mark.filterwarnings("ignore:f8sub can load")

ROWS = Float8DynamicConfig(PerRow())
CONFIGS = {
    "static": Float8StaticConfig(PerRow(), attention="attn_head"),
    "tensor": Float8DynamicConfig(),
    "mx": MXFP8Config(),
    "both ends of a tie": Float8DynamicConfig(PerBlock([128, 128]), targets=["Linear", "Embedding"]),
    "one end": Float8WeightOnlyConfig(targets="lm_head"),
    "zero points": Float8SchemeConfig(Float8Spec("group", group_size=48, symmetric=False)),
}
CASES = {
    **{name: (build, ROWS) for name, build in ARCHITECTURES.items()},
    **{name: (lambda name=name: mixture(name), ROWS) for name in MIXTURES},
    **{name: (ARCHITECTURES["tied"], config) for name, config in CONFIGS.items()},
    "mx in Conv1D": (ARCHITECTURES["gpt2"], MXFP8Config()),
}


@pytest.fixture
def dense(tmp_path):
    decoder().save_pretrained(tmp_path / "dense")
    return tmp_path / "dense"


def quantizing(folder, config=ROWS, fuse=False, **options):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=F8subConfig(config, fuse), **options)


def afterwards(folder, config=ROWS, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    quantize_(model, config)
    return model


def assert_same_model(model, expected):
    ids = token_ids(6)
    assert float8_names(model) == float8_names(expected) != set()
    assert_exact(model(ids).logits, expected(ids).logits)


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize(("build", "config"), CASES.values(), ids=CASES)
@torch.no_grad()
def test_every_door_gives_the_same_logits_and_the_same_folder(build, config, tmp_path, register):
    original, ids = build(), token_ids(6)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if original.config.is_encoder_decoder else {})
    original.save_pretrained(dense := tmp_path / "dense")
    door = type(original).from_pretrained
    quantize_(first := door(dense), config)
    models = [first, door(dense, quantization_config=F8subConfig(config)), load_pretrained(dense, config)]
    for model in models if isinstance(config, Float8StaticConfig) else ():
        calibrate_(model, [ids])
    save_pretrained(first, ours := tmp_path / "ours", max_shard_size="500kB")
    register()
    expected, settings = first(**inputs).logits, json.loads((ours / "config.json").read_text())
    for number, model in enumerate([*models, door(ours), load_pretrained(ours)]):
        assert_exact(model(**inputs).logits, expected)
        assert float8_names(model) == float8_names(first)
        assert len(list(model.parameters())) == len(list(first.parameters()))
        model.save_pretrained(own := tmp_path / str(number))
        assert_same_tensors(own, ours)
        assert json.loads((own / "config.json").read_text()) == settings


@pytest.mark.parametrize("files", ["pickle", "variant", "shards", "state_dict"])
def test_any_files_that_transformers_reads_are_quantized_as_they_come(files, tmp_path):
    model, options = decoder(num_hidden_layers=6), {"variant": "other"} if files == "variant" else {}
    model.save_pretrained(tmp_path, **options, max_shard_size="1MB" if files == "shards" else "1GB")
    if files == "pickle":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    if files == "state_dict":
        options = {"config": model.config, "state_dict": model.state_dict()}
    folder = None if files == "state_dict" else tmp_path
    loaded = type(model).from_pretrained(folder, quantization_config=F8subConfig(ROWS), **options)
    quantize_(model, ROWS)
    assert_same_model(loaded, model)


def test_no_more_than_a_layer_is_dense_at_a_time(tmp_path):
    decoder(num_hidden_layers=8).save_pretrained(tmp_path)
    with LiveBytes(torch.nn.Module()) as live:
        live.count = lambda values, count=live.count: count(v for v in values if not getattr(v, "is_meta", False))
        model = quantizing(tmp_path)
    largest = 320 * 192 * 4  # On a CPU, the cast of so small a weight makes a few copies of all of it.
    assert model.get_memory_footprint() / 2 < live.peak < model.get_memory_footprint() + 4 * largest


@torch.no_grad()
def test_fuse_does_what_fuse__does_and_the_result_saves(dense, tmp_path):
    model, expected, ids = quantizing(dense, fuse=True), afterwards(dense), token_ids(4)
    save_pretrained(expected, tmp_path / "ours")
    fuse_(expected)
    assert all(isinstance(layer, FusedLayer) for layer in model.model.layers)
    assert_same_model(model, expected)
    assert_exact(*(each.generate(ids, max_new_tokens=3, do_sample=False) for each in (model, expected)))
    model.save_pretrained(tmp_path / "own", max_shard_size="200kB")
    assert_same_tensors(tmp_path / "own", tmp_path / "ours")


def test_a_fused_model_is_calibrated_afterwards(dense):
    model, expected, ids = (
        quantizing(dense, Float8StaticConfig(), fuse=True),
        afterwards(dense, Float8StaticConfig()),
        token_ids(16),
    )
    calibrate_(model, [ids]), calibrate_(expected, [ids]), fuse_(expected)
    assert_same_model(model, expected)


@pytest.mark.parametrize("config", [ROWS, None])
def test_fuse_says_if_it_did_nothing(config, tmp_path):
    ARCHITECTURES["gpt2"]().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="fuse=True changed nothing"):
        quantizing(tmp_path, config, fuse=True)


# accelerate takes a `torch.device` for an accelerator, from which it offloads what is on the string "cpu".
RESIDENT = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
SPREAD = dict.fromkeys(RESIDENT, torch.device("cpu")) | {"model.layers.1": "cpu"}


@pytest.mark.parametrize("device_map", ["cpu", "auto", SPREAD], ids=["cpu", "auto", "offloaded"])
@pytest.mark.parametrize("door", ["from_pretrained", "fused", "load_pretrained", "registered"])
@pytest.mark.mostly_slow(quick=3)
@torch.no_grad()
def test_device_map(device_map, door, dense, tmp_path, register):
    pytest.importorskip("accelerate")
    expected, options = afterwards(dense), {"device_map": device_map, "max_memory": {"cpu": "1GB"}}
    if door == "registered":
        register(), expected.save_pretrained(tmp_path / "float8")
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "float8", **options)
    elif door == "load_pretrained":
        model = load_pretrained(dense, ROWS, **options)
    else:
        model = quantizing(dense, fuse=door == "fused", **options)
    for _ in range(2):
        assert_same_model(model, expected)
        assert model.model.layers[1].mlp.up_proj.weight.is_meta == (device_map == SPREAD)
    assert model.get_memory_footprint() == expected.get_memory_footprint()


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", [False, True])
@torch.no_grad()
def test_device_map_on_a_gpu(fuse, dense):
    expected, ids = afterwards(dense, device_map="cuda"), token_ids(6, "cuda")
    model = quantizing(dense, fuse=fuse, device_map="cuda")
    if fuse:
        fuse_(expected)
    assert_exact(model(ids).logits, expected(ids).logits)


def test_auto_counts_float8_bytes_and_refuses_the_disk(tmp_path):
    pytest.importorskip("accelerate")
    decoder(num_hidden_layers=6).save_pretrained(tmp_path)
    size = (tmp_path / "model.safetensors").stat().st_size
    assert float8_names(quantizing(tmp_path, device_map="auto", max_memory={"cpu": size // 2}))
    with pytest.raises(ValueError, match="on disk.*max_memory"):
        quantizing(tmp_path, device_map="auto", max_memory={"cpu": size // 5})


def test_a_pipeline(dense):
    byte_tokenizer().save_pretrained(dense)
    options, how = {"quantization_config": F8subConfig(ROWS)}, {"max_new_tokens": 3, "do_sample": False}
    pipe = transformers.pipeline("text-generation", str(dense), model_kwargs=options, device="cpu")
    expected = afterwards(dense)
    assert_same_model(pipe.model, expected)
    tokens = expected.generate(torch.tensor([pipe.tokenizer.encode("hi")]), **how)
    assert pipe("hi", return_tensors=True, **how)[0]["generated_token_ids"] == tokens[0].tolist()


def test_an_adapter_trains_is_saved_alone_and_loads_by_its_path(dense, tmp_path):
    peft = pytest.importorskip("peft")
    model, ids = quantizing(dense), token_ids(12)
    before = model(ids, labels=ids).loss
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))
    model(ids, labels=ids).loss.backward()
    torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=3e-3).step()
    assert model(ids, labels=ids).loss < before
    model.save_pretrained(adapter := tmp_path / "adapter")
    assert all("lora_" in name for name in load_file(adapter / "adapter_model.safetensors"))
    for loaded in quantizing(adapter), peft.PeftModel.from_pretrained(quantizing(dense), adapter):
        assert len(float8_names(loaded)) == 14
        assert_exact(loaded(ids).logits, model(ids).logits)


def test_a_new_head_is_initialized_as_usual(dense):
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        dense, quantization_config=F8subConfig(ROWS), num_labels=3, output_loading_info=True
    )
    assert (set(report["missing_keys"]), set(report["unexpected_keys"])) == ({"score.weight"}, {"lm_head.weight"})
    assert UP in float8_names(model) and model(token_ids(4)).logits.isfinite().all()


def test_the_config_prints_is_reused_and_the_model_is_copied(dense):
    settings = F8subConfig(ROWS)
    first, second = (AutoModelForCausalLM.from_pretrained(dense, quantization_config=settings) for _ in range(2))
    assert "PerRow" in repr(first.config) and "PerRow" in repr(settings) and settings == F8subConfig(ROWS)
    torch.save(first, file := io.BytesIO())
    for other in second, copy.deepcopy(first), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_same_model(other, first)
        assert other.dequantize().get_memory_footprint() > 2 * first.get_memory_footprint()


@pytest.mark.parametrize("fuse", [False, True])
def test_the_footprint_counts_codes_and_scales(fuse, dense):
    model, reference = quantizing(dense, fuse=fuse), AutoModelForCausalLM.from_pretrained(dense)
    weights = [reference.get_submodule(name).weight for name in float8_names(model)]
    saved = sum(3 * weight.numel() - 4 * len(weight) for weight in weights)
    for with_buffers in True, False:
        assert model.get_memory_footprint(with_buffers) == reference.get_memory_footprint(with_buffers) - saved


@pytest.mark.parametrize("build", [decoder, lambda: mixture("mixtral")], ids=["llama", "mixtral"])
def test_a_dequantized_model_is_transformers_own_again(build, tmp_path):
    build().save_pretrained(tmp_path / "dense")
    model = quantizing(tmp_path / "dense")
    model.save_pretrained(tmp_path / "float8")
    model.dequantize().save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/config.json").read_text() == (tmp_path / "dense/config.json").read_text()
    assert (
        load_file(tmp_path / "again/model.safetensors").keys() == load_file(tmp_path / "dense/model.safetensors").keys()
    )
    torch.save(model, file := io.BytesIO())
    assert b"f8sub" not in file.getvalue()


def test_what_cannot_be_saved_leaves_the_folder_as_it_was(dense):
    before = {file: file.read_bytes() for file in dense.iterdir()}
    with pytest.raises(ValueError, match="not calibrated"):
        quantizing(dense, Float8StaticConfig()).save_pretrained(dense)
    with pytest.raises(ValueError, match="holds only torch.float8_e4m3fn"):
        quantizing(dense, Float8DynamicConfig(weight_dtype=torch.float8_e5m2)).save_pretrained(dense)
    assert {file: file.read_bytes() for file in dense.iterdir()} == before


def test_bad_input(tmp_path):
    with pytest.raises(TypeError, match="config"):
        F8subConfig("row")
    with pytest.raises(TypeError, match="fuse must be"):
        F8subConfig(ROWS, "yes")
    fixture = Fixture.dense()
    fixture.tensors[f"{UP}.weight"][3, 3] = torch.nan
    with pytest.raises(ValueError, match=f"{UP}.weight holds NaN"):
        quantizing(fixture.write(tmp_path))
    with pytest.raises(ValueError, match="has shape .* but config.json means"):
        quantizing(tmp_path, intermediate_size=64)
