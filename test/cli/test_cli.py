import contextlib
import io
import json
import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from models import byte_tokenizer, decoder, t5, token_ids
from support import GPUS

import f8sub
from f8sub import cli
from f8sub.cli import comparison
from f8sub.core import hardware

CONTEXT = 512


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A small model, and a text of 600 tokens, which is more than its context."""
    text = comparison.evaluation_text()[:600]
    monkeypatch.setattr(comparison, "evaluation_text", lambda: text)
    monkeypatch.setattr(comparison, "SAMPLE_TOKENS", 4)
    save(decoder(num_hidden_layers=1, max_position_embeddings=CONTEXT), tmp_path)
    return tmp_path


@pytest.fixture
def cards(monkeypatch):
    def install(*names):
        monkeypatch.setattr(cli.commands, "_gpus", lambda: [torch.device("cuda", index) for index in range(len(names))])
        monkeypatch.setattr(hardware, "describe", lambda d: GPUS[names[d.index]] if d.type == "cuda" else None)

    return install


def row(out, title):
    return re.split(r"\s{2,}", next(line for line in out.splitlines() if line.startswith(title)))[1:]


def test_info(run):
    status, out, err = run("info")
    assert (status, err) == (0, "")
    for package in f8sub, torch, transformers:
        assert row(out, package.__name__) == [package.__version__]
    assert "\ncpu\n  reference runs every product\n" in out
    assert "    not scaled_mm: it needs a GPU\n" in out and "    not triton: it needs a GPU\n" in out
    assert ("No GPU" in out) != torch.cuda.is_available()


@pytest.mark.gpu
def test_info_on_a_gpu(run):
    answers = run("info")[1].partition(f"cuda:0, {torch.cuda.get_device_name(0)}")[2]
    assert " runs " in answers and "no backend" not in answers and "reference runs" not in answers


@pytest.mark.slow
def test_python_m_returns_the_status():
    command = [sys.executable, "-m", "f8sub", "compare", "./nowhere"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (2, "", "f8sub: there is no folder './nowhere'\n")


def test_a_closed_pipe_is_no_error_message(capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert cli.main(["info"]) == 141
    assert capsys.readouterr().err == ""


def test_compare(run, folder, device):
    status, out, err = run("compare", folder, "--granularity", "tensor", "row", "block", "row", "--device", device)
    assert status == 0
    assert out.splitlines()[2].split() == ["bf16", "tensor", "row", "block"]
    assert row(out, "bytes") == ["787.8 kB", "492.9 kB", "498.5 kB", "493.0 kB"]
    bf16_kl, *kls = map(float, row(out, "KL from bf16"))
    assert bf16_kl == 0 and all(0 < kl < 0.01 for kl in kls)
    assert all(200 < float(perplexity) < 350 for perplexity in row(out, "perplexity"))  # A guess among 256 tokens.
    assert len(row(out, "tokens/s")) == 4 and "over 598 tokens" in out
    assert ("On a CPU float8 is slower than bf16" in out) == (device.type == "cpu")
    assert "block: scoring part 2 of 2" in err


@pytest.mark.slow
@pytest.mark.parametrize("flags, label", [([], "row"), (["--weight-only"], "row weight-only")])
def test_compare_defaults_to_rows(run, folder, flags, label):
    assert run("compare", folder, *flags)[1].splitlines()[2].split(maxsplit=1) == ["bf16", label]


@pytest.mark.slow
@pytest.mark.parametrize("flags, label", [([], "mxfp8"), (["--weight-only"], "mxfp8 weight-only")])
def test_compare_mxfp8(run, folder, flags, label):
    status, out, _ = run("compare", folder, "--granularity", "mxfp8", "--device", "cpu", *flags)
    assert status == 0 and out.splitlines()[2].split(maxsplit=1) == ["bf16", label]
    assert row(out, "bytes")[1] == "502.1 kB"  # 294,912 codes, and a byte for each 32 of them.
    assert 0 < float(row(out, "KL from bf16")[1]) < 0.01


def layer_lines(out):
    return re.findall(r"^ +([\d.]+)% +[\d.]+% +(\d+)  (\w+) +(\S+)$", out, re.MULTILINE)


def advice(out):
    return shlex.split(re.search(r"^  (--ignore .*)", out, re.MULTILINE)[1])


@pytest.mark.slow
def test_layers_shows_the_layer_that_quantizes_badly_and_how_to_skip_it(run, folder, device):
    model, bad = decoder(num_hidden_layers=1), "model.layers.0.self_attn.v_proj"
    model.get_submodule(bad).weight.data[:, 0] = 1e4  # It takes up each row's range, and meets only zeros.
    model.model.layers[0].input_layernorm.weight.data[0] = 0
    save(model, folder)
    status, out, _ = run("compare", folder, "--layers", "--device", device)
    errors, tokens, weights, names = zip(*layer_lines(out), strict=True)
    assert status == 0 and "row: Error against bf16, worst first" in out
    assert len(names) == 7 and set(tokens) == {"256"} and set(weights) == {"original"}
    assert names[0] == bad and float(errors[0]) > 30 > 10 > float(errors[1])
    assert advice(out) == ["--ignore", *names[:3]] and f"ignore={list(names[:3])}" in out

    status, again, _ = run("compare", folder, "--layers", "--device", device, *advice(out))
    assert status == 0 and {line[3] for line in layer_lines(again)} == set(names[3:])
    assert advice(again)[:4] == advice(out)
    assert float(row(again, "KL from bf16")[1]) < float(row(out, "KL from bf16")[1])
    assert "Quantized 4 of" in run("quantize", folder, folder / "float8", *advice(out))[1]


@pytest.mark.slow
def test_the_advice_for_experts_names_their_module(run, folder):
    model = decoder("mixtral", num_hidden_layers=1, num_local_experts=2)
    model.model.layers[0].mlp.experts.gate_up_proj.data[..., 0] = 1e4
    model.model.layers[0].post_attention_layernorm.weight.data[0] = 0
    save(model, folder)
    status, out, _ = run("compare", folder, "--layers", "--device", "cpu")
    assert status == 0 and layer_lines(out)[0][2:] == ("original", "model.layers.0.mlp.experts.gate_up_proj")
    assert advice(out)[1] == "model.layers.0.mlp.experts"
    assert "Quantized 2 of" in run("quantize", folder, folder / "float8", *advice(out))[1]


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("weight_only", [False, True])
def test_quantize_and_inspect_mxfp8(run, folder, weight_only):
    assert run("quantize", folder, folder / "mx", "--granularity", "mxfp8", *["--weight-only"] * weight_only)[0] == 0
    out = run("inspect", folder / "mx")[1]
    assert "weight   Float8Spec('group', group_size=32, mx_rule='ceil')" in out and "  scales 9.2 kB" in out
    assert ("input    Float8Spec('group', dynamic=True" in out) != weight_only
    in_memory, ids = f8sub.load_pretrained(folder, f8sub.MXFP8Config(weight_only=weight_only)), token_ids(9)
    assert torch.equal(f8sub.load_pretrained(folder / "mx")(ids).logits, in_memory(ids).logits)


@pytest.mark.parametrize(
    "pattern, message", [("nothing", "'nothing' matches no module"), ("re:(", "not a valid regex")]
)
def test_compare_refuses_a_pattern_that_leaves_nothing_out(refusal, folder, pattern, message):
    assert message in refusal("compare", folder, "--ignore", pattern, "--device", "cpu")


@pytest.mark.slow
def test_perplexity_is_the_models_own_loss(folder):
    (measured,) = comparison.compare(str(folder), {}, torch.device("cpu"), lambda _: None)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    windows = byte_tokenizer()(comparison.evaluation_text(), return_tensors="pt").input_ids.split(CONTEXT, 1)
    loss = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in windows) / measured.scored_tokens
    assert measured.perplexity == pytest.approx(math.exp(loss), rel=1e-4)


def test_every_window_opens_with_the_first_token_that_the_model_is_used_to(folder):
    tokenizer = byte_tokenizer()
    tokenizer.bos_token, tokenizer.add_bos_token = "!", True
    tokenizer.save_pretrained(folder)
    _, windows = comparison._tokenizer_and_windows(str(folder))
    assert [(window[0], len(window)) for window in windows] == [(0, CONTEXT), (0, 602 - CONTEXT)]


def test_kl_is_taken_from_the_reference_and_allows_banned_tokens():
    logits, reference, targets = torch.randn(300, 9), 3 * torch.randn(300, 9), torch.randint(8, (300,))
    kl = F.kl_div(logits.log_softmax(-1), reference.softmax(-1), reduction="none").sum(-1)
    expected = torch.stack([kl, F.cross_entropy(logits, targets, reduction="none")], 1)
    with_a_banned_token = (F.pad(given, (0, 1), value=-math.inf) for given in (logits, reference))
    torch.testing.assert_close(comparison.token_scores(*with_a_banned_token, targets), expected)


@pytest.mark.parametrize("encoding, shown", [("utf-8", "é語"), ("ascii", r"\xe9\u8a9e")])
def test_a_sample_cannot_command_or_upset_the_terminal(monkeypatch, encoding, shown):
    result = comparison.Measurement("bf16", 1, 1, 0.0, 1.0, 1.0, "a\x1b[2J\r\n\x07\x9b\u202eé語")
    monkeypatch.setattr(comparison, "compare", lambda *_, **__: [result])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    assert cli.main(["compare", "model"]) == 0
    assert rf"a\x1b[2J\r\n\x07\x9b\u202e{shown}" in sys.stdout.buffer.getvalue().decode(encoding)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "required"),
        (["squeeze"], "invalid choice"),
        (["compare"], "MODEL; see `f8sub compare --help`"),
        (["compare", "model", "--granularity", "column"], "tensor.*row.*block"),
        (["quantize", "a", "b", "--granularity", "mxfp8", "--calibration", "text"], "drop --calibration"),
        (["compare", "model", "--weight"], "unrecognized"),
        (["compare", "model", "--device", "gpu"], "cpu, cuda or cuda:N"),
        (["compare", "model", "--device", "cuda:99"], "no device cuda:99; this machine has cpu"),
        (["compare", "not a\x1b name"], r"cannot load not a\\x1b name"),
        (["compare", ""], "not a model folder"),
        (["compare", __file__], "not a model folder"),
    ],
)
def test_wrong_arguments(refusal, arguments, message):
    assert re.search(message, refusal(*arguments))


def test_a_model_that_the_hub_cannot_give(refusal, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "cannot load nobody/nothing" in refusal("compare", "nobody/nothing")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_with_nan(folder):
    model = decoder(num_hidden_layers=1)
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = math.nan
    save(model, folder)


FAULTS = {
    "an encoder": (lambda f: transformers.BertConfig().save_pretrained(f), "bert model.*needs a causal"),
    "an image model": (lambda f: transformers.ViTConfig().save_pretrained(f), "vit model.*needs a causal"),
    "an encoder-decoder": (lambda f: save(t5(), f), "t5 model.*needs a causal"),
    "no head": (lambda f: save(decoder().model, f), "lacks lm_head.weight"),
    "quantized": (lambda f: edit_config(f, quantization_config={"quant_method": "fp8"}), "already quantized"),
    "unknown type": (lambda f: edit_config(f, model_type="novel"), "cannot load.*novel"),
    "short context": (lambda f: edit_config(f, max_position_embeddings=8), "context of 8 tokens"),
    "another's tokenizer": (lambda f: save(decoder(vocab_size=16), f), "tokenizer.*does not fit"),
    "no config": (lambda f: (f / "config.json").unlink(), "not a model folder"),
    "damaged config": (lambda f: (f / "config.json").write_text("{"), "cannot load.*JSON"),
    "no weights": (lambda f: (f / "model.safetensors").unlink(), "cannot load.*model.safetensors"),
    "damaged weights": (lambda f: (f / "model.safetensors").write_bytes(b"\0" * 9), "cannot load"),
    "no tokenizer": (lambda f: [path.unlink() for path in f.glob("tokenizer*")], "tokenizer beside it"),
    "no layers": (lambda f: save(decoder(num_hidden_layers=0), f), "no layer that f8sub can quantize"),
    "NaN": (save_with_nan, "up_proj.*NaN"),
}


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize("spoil, message", FAULTS.values(), ids=FAULTS)
def test_a_folder_that_cannot_be_compared(refusal, folder, spoil, message):
    spoil(folder)
    assert re.search(message, refusal("compare", folder, "--device", "cpu"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "error, status, message", [(KeyboardInterrupt, 130, "interrupted"), (torch.OutOfMemoryError, 1, "--device cpu")]
)
def test_stopping_half_way(refusal, folder, monkeypatch, error, status, message):
    def stop(*_):
        raise error

    monkeypatch.setattr(comparison, "quantize_", stop)
    assert message in refusal("compare", folder, "--device", "cpu", status=status)


def test_the_first_gpu_with_float8_is_the_default(cards, capsys):
    cards("A100", "H100", "B200")
    assert cli.commands._device(None) == torch.device("cuda:1")
    cards("A100")
    assert cli.commands._device(None) == torch.device("cpu")
    assert capsys.readouterr().err == "Using the CPU, because NVIDIA A100 (sm_80) has no float8 arithmetic.\n"


def test_asking_for_an_old_gpu(cards, refusal):
    cards("A100")
    assert re.search("A100.*--device cpu", refusal("compare", "model", "--device", "cuda"))


@pytest.mark.slow
def test_a_calibration_text_adds_a_static_column(run, folder):
    (folder / "text.txt").write_text("Some other words, to set the scales from.")
    status, out, _ = run("compare", folder, "--calibration", folder / "text.txt", "--device", "cpu")
    assert status == 0 and re.search(r"bf16 +row +static tensor", out)
    assert 0 < float(re.search(r"KL from bf16 .* (\S+)", out)[1]) < 0.01
