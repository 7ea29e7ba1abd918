"""`f8sub quantize` and `f8sub inspect`."""

import json

import pytest
import torch
from folders import UP, assert_same_tensors, contents
from models import ARCHITECTURES, byte_tokenizer, decoder, token_ids
from support import GRANULARITIES, assert_exact

from f8sub import (
    Float8DynamicConfig,
    Float8Spec,
    Float8StaticConfig,
    Float8WeightOnlyConfig,
    MXFP8Config,
    calibrate_,
    load_pretrained,
    open_checkpoint,
    save_pretrained,
)
from f8sub.checkpoint import tensor_files, values
from f8sub.cli import texts

pytestmark = pytest.mark.filterwarnings("ignore:f8sub can load")

TEXT = "Über den Dächern zog der Föhn.\n“Déjà vu,” she said, and the café fell silent for a moment.\n" * 3


@pytest.fixture
def source(tmp_path):
    decoder(max_position_embeddings=128).bfloat16().save_pretrained(tmp_path / "dense", max_shard_size="400kB")
    byte_tokenizer().save_pretrained(tmp_path / "dense")
    return tmp_path / "dense"


def assert_streams_as_in_memory(run, source, config, *flags):
    streamed, saved = source.with_name("streamed"), source.with_name("saved")
    status, out, _ = run("quantize", source, streamed, "--max-shard-size", "300kB", *flags)
    assert status == 0 and out.startswith("Quantized")
    save_pretrained(load_pretrained(source, config), saved)
    assert_same_tensors(streamed, saved)
    first, second = (json.loads((folder / "config.json").read_text()) for folder in (streamed, saved))
    assert first["quantization_config"] == second["quantization_config"]
    return streamed


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("name", GRANULARITIES)
@pytest.mark.parametrize("kind", [Float8DynamicConfig, Float8WeightOnlyConfig])
def test_streaming_writes_what_quantizing_in_memory_does(run, source, name, kind, monkeypatch):
    monkeypatch.setattr(values, "_ELEMENTS_AT_ONCE", 10_000)  # Pieces then end inside blocks.
    flags = [
        "--granularity",
        name,
        "--ignore",
        UP,
        "re:.*o_proj",
        *["--weight-only"] * (kind is Float8WeightOnlyConfig),
    ]
    streamed = assert_streams_as_in_memory(run, source, kind(GRANULARITIES[name], ignore=[UP, "re:.*o_proj"]), *flags)
    assert {"tokenizer.json", "generation_config.json"} <= {file.name for file in streamed.iterdir()}


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("name", ["tied", "mixtral", "neox", "gpt2", "t5", "llava"])
def test_streaming_other_architectures(run, name, tmp_path, monkeypatch):
    monkeypatch.setattr(values, "_ELEMENTS_AT_ONCE", 10_000)
    ARCHITECTURES[name]().save_pretrained(tmp_path / "dense")
    assert_streams_as_in_memory(run, tmp_path / "dense", Float8DynamicConfig(GRANULARITIES["row"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_streaming_mx(run, name, tmp_path, monkeypatch):
    monkeypatch.setattr(values, "_ELEMENTS_AT_ONCE", 10_000)
    ARCHITECTURES[name]().save_pretrained(tmp_path / "dense")
    streamed = assert_streams_as_in_memory(run, tmp_path / "dense", MXFP8Config(), "--granularity", "mxfp8")
    assert "group_size=32, mx_rule='ceil')" in run("inspect", streamed)[1]
    ids = token_ids(6)
    assert_exact(load_pretrained(streamed)(ids).logits, load_pretrained(tmp_path / "dense", MXFP8Config())(ids).logits)


def test_streaming_holds_only_a_piece_and_inspecting_reads_nothing(run, source, monkeypatch):
    sizes, read_span = [], tensor_files.Stored.read_span
    monkeypatch.setattr(values, "_ELEMENTS_AT_ONCE", 10_000)
    monkeypatch.setattr(tensor_files.Stored, "read_span", lambda *a: sizes.append((t := read_span(*a)).numel()) or t)
    assert run("quantize", source, source.with_name("out"))[0] == 0 and 0 < max(sizes) <= 10_000
    sizes.clear()
    status, out, _ = run("inspect", source.with_name("out"))
    assert (status, sizes) == (0, [])
    for line in (
        "format   compressed-tensors",
        f"  float8 {2 * 192 * (2 * 192 + 2 * 96 + 3 * 320) / 1000:.1f} kB",
        "input    Float8Spec('token', dynamic=True)",
        "  model.layers.*.mlp.up_proj (2)",
        "  lm_head",
    ):
        assert line in out.splitlines()


def test_ignore_takes_the_names_that_inspect_prints(run, tmp_path):
    ARCHITECTURES["llava"]().save_pretrained(tmp_path / "dense")
    assert "  vision_tower." in run("inspect", tmp_path / "dense")[1]
    assert run("quantize", tmp_path / "dense", tmp_path / "out", "--ignore", "re:vision_tower")[0] == 0
    assert not any("vision" in name for name in open_checkpoint(tmp_path / "out").schemes)


def test_calibration(run, source, device):
    (source / "config.json").write_text((source / "config.json").read_text(), encoding="utf-8-sig", newline="\r\n")
    (text := source.with_name("text.txt")).write_text(TEXT, encoding="utf-8")
    flags = "--calibration", text, "--attention", "attn_head", "--device", device
    assert run("quantize", source, source.with_name("out"), *flags)[0] == 0
    model = load_pretrained(source, Float8StaticConfig(attention="attn_head"), device=device)
    calibrate_(model, torch.tensor([byte_tokenizer()(TEXT.strip()).input_ids]).split(128, 1))
    checkpoint = open_checkpoint(source.with_name("out"))
    assert checkpoint.schemes[UP] == {"weight": Float8Spec(), "input": Float8Spec()}
    assert_exact(
        checkpoint.read(f"{UP}.weight", device=device).activation_scale, model.get_submodule(UP).weight.activation_scale
    )
    assert checkpoint.shape("model.layers.0.self_attn.k_scale") == (2, 1, 1)
    assert (source.with_name("out") / "tokenizer.json").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_editors_save_it(encoding, newline, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert texts.read_text(tmp_path / "text", (said := []).append) == TEXT.strip()
    assert bool(said) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \r\n", "no plain text"),
        (bytes(range(256)) * 9, "no plain text"),
        (None, "cannot read"),
        (b"a" * 2**24, "8 MiB"),
    ],
    ids=["empty", "binary", "missing", "huge"],
)
def test_bad_text(refusal, source, data, cause):
    if data is not None:
        source.with_name("text").write_bytes(data)
    assert cause in refusal("quantize", source, source.with_name("out"), "--calibration", source.with_name("text"))


def test_refusals_leave_everything_as_it_was(run, refusal, source):
    out = source.with_name("out")
    assert run("quantize", source, out)[0] == 0
    before = contents(source.parent)
    for arguments, cause in {
        (source, out): "--overwrite",
        (source, source, "--overwrite"): "same folder",
        (source, source.parent, "--overwrite"): "holds it",
        (out, out.with_name("new")): "already quantized",
        (source, out, "--overwrite", "--ignore", "lm_hed"): "'lm_hed' matches no module",
        (source, out, "--overwrite", "--ignore", "re:("): "not a valid regex",
        (source, out, "--overwrite", "--ignore", "Linear"): "no layer left",
        (source, out, "--overwrite", "--max-shard-size", "big"): "shard size",
        (source, out, "--attention", "tensor"): "needs --calibration",
        (source / "absent", out.with_name("new")): "no folder",
        (source, source / "config.json"): "is a file",
    }.items():
        assert cause in refusal("quantize", *arguments)
    assert "no folder" in refusal("inspect", source / "absent")
    assert contents(source.parent) == before


def test_a_weight_with_nan_is_named_and_nothing_is_written(refusal, tmp_path):
    model = decoder()
    model.get_submodule(UP).weight.data[3, 3] = torch.nan
    model.save_pretrained(tmp_path / "dense")
    assert f"{UP}.weight holds NaN" in refusal("quantize", tmp_path / "dense", tmp_path / "out")
    assert [folder.name for folder in tmp_path.iterdir()] == ["dense"]


def test_utf_8_is_never_taken_for_a_code_page(tmp_path):
    (tmp_path / "text").write_text(text := "hi 😀😀 ✔ → ok\n" * 30, encoding="utf-8")
    assert texts.read_text(tmp_path / "text", pytest.fail) == text.strip()
