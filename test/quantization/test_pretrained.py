"""Real models stay close to their dense selves. Run with -s to see the figures in docs/reference/accuracy.md."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from fresh_python import run_python
from huggingface_hub import errors, snapshot_download
from models import float8_names, located, smollm2_folder
from support import GRANULARITIES, linear_through_float32, mean_kl
from torch import nn

from f8sub import Float8DynamicConfig, cli, load_pretrained, quantize_
from f8sub.cli import comparison

pytestmark = [pytest.mark.hub, pytest.mark.slow]

CONFIGS = {name: Float8DynamicConfig(granularity) for name, granularity in GRANULARITIES.items()}
PARAGRAPHS = comparison.evaluation_text().split("\n\n")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def load(auto_class, name, dtype):
    return auto_class.from_pretrained(located(name), dtype=dtype)


def tokenizer_of(name):
    return transformers.AutoTokenizer.from_pretrained(located(name))


def quantized_copies(dense):
    for name, config in CONFIGS.items():
        model = copy.deepcopy(dense)
        yield name, model, quantize_(model, config)


def assert_all_within(figures, title, lowest, highest):
    print(f"\n{title}:", ", ".join(f"{name} {figure:.4f}" for name, figure in figures.items()))
    assert all(lowest < figure <= highest for figure in figures.values()), figures


@pytest.mark.once
def test_smollm2(monkeypatch, device):
    monkeypatch.setattr(nn.Linear, "forward", linear_through_float32)
    monkeypatch.setattr(comparison, "SAMPLE_TOKENS", 4)
    bf16, *results = comparison.compare(located("HuggingFaceTB/SmolLM2-135M-Instruct"), CONFIGS, device, lambda _: None)
    assert 1000 <= bf16.scored_tokens <= 2000
    assert_all_within({result.label: result.kl for result in results}, "SmolLM2, KL", 0, 0.03)
    for result in results:
        assert result.perplexity < 1.05 * bf16.perplexity
        assert result.bytes < 0.62 * bf16.bytes
        assert result.sample.startswith(" to ")


def test_gpt2():
    name = "openai-community/gpt2"
    dense = load(transformers.AutoModelForCausalLM, name, torch.float32)
    ids = tokenizer_of(name)(PARAGRAPHS[0], return_tensors="pt").input_ids
    expected, figures = dense(ids).logits, {}
    for label, model, report in quantized_copies(dense):
        assert len(float8_names(model)) == 48 and report.bytes_after < 0.5 * report.bytes_before
        assert model.lm_head.weight is model.transformer.wte.weight
        figures[label] = mean_kl(model(ids).logits, expected)
    assert_all_within(figures, "GPT-2, KL", 0, 0.1)


@pytest.mark.once
def test_a_model_is_converted_by_its_name_on_the_hub(tmp_path):
    if not Path(name := located("distilbert/distilgpt2")).is_dir():
        try:
            snapshot_download(name, allow_patterns="config.json")
        except errors.HfHubHTTPError as error:
            if error.response.status_code == 404:
                pytest.skip("the hub serves the model's files but does not list them")
            raise
    assert cli.main(["quantize", name, str(tmp_path / "float8")]) == 0
    model, dense = load_pretrained(tmp_path / "float8"), load(transformers.AutoModelForCausalLM, name, torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "float8")(PARAGRAPHS[0], return_tensors="pt").input_ids
    assert len(float8_names(model)) == 6 * 4 and 0 < mean_kl(model(ids).logits, dense(ids).logits) < 0.1


def test_vit():
    dense = load(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224", torch.float32)
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, 224)] * 2, indexing="ij")
    sunset = torch.stack([-y / 2, -y.abs(), y / 2]).masked_fill(x**2 + y**2 < 0.1, 0.9)[None]
    expected, figures = dense(sunset).logits, {}
    for label, model, report in quantized_copies(dense):
        assert len(float8_names(model)) == sum(isinstance(module, nn.Linear) for module in model.modules())
        assert report.bytes_after < 0.3 * report.bytes_before
        figures[label] = F.cosine_similarity(model(sunset).logits, expected).item()
    assert_all_within(figures, "ViT, cosine of the logits", 0.99, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_flan_t5(dtype):
    name = "google/flan-t5-small"
    dense, tokenizer = load(transformers.AutoModelForSeq2SeqLM, name, dtype), tokenizer_of(name)
    inputs = tokenizer("Translate to German: The ferry leaves twice a day in winter.", return_tensors="pt")
    translation = dense.generate(**inputs, max_new_tokens=16)
    expected, figures = dense(**inputs, decoder_input_ids=translation).logits, {}
    for label, model, _ in quantized_copies(dense):
        wo = "decoder.block.0.layer.2.DenseReluDense.wo"
        assert wo in float8_names(model) and model.get_submodule(wo).weight.dtype == torch.float32
        assert len(float8_names(model)) == 8 * 7 + 8 * 11
        figures[label] = mean_kl(model(**inputs, decoder_input_ids=translation).logits, expected)
    assert_all_within(figures, f"flan-t5-small in {dtype}, KL", 0, 0.1)
    assert model.generate(**inputs, max_new_tokens=1).tolist() == translation[:, :2].tolist()


def test_minilm_sentence_embeddings(device):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    dense = load(transformers.AutoModel, name, torch.bfloat16).to(device)
    sentences = [paragraph.partition(". ")[0] for paragraph in PARAGRAPHS]
    inputs = tokenizer_of(name)(sentences, padding=True, return_tensors="pt").to(device)

    def embed(model):
        return (model(**inputs).last_hidden_state.float() * inputs["attention_mask"][..., None]).sum(1)

    expected, figures = embed(dense), {}
    for label, model, _ in quantized_copies(dense):
        assert len(float8_names(model)) == 6 * 6 + 1
        figures[label] = F.cosine_similarity(embed(model), expected).min().item()
    assert_all_within(figures, f"MiniLM on {device}, lowest cosine", 0.99, 1)


@pytest.mark.once
def test_smollm2_converts_and_is_as_close_in_compressed_tensors_as_here(tmp_path, monkeypatch):
    """The static model is calibrated on another text than it is scored on."""
    pytest.importorskip("compressed_tensors")
    monkeypatch.setattr(nn.Linear, "forward", linear_through_float32)
    name, text = smollm2_folder(), Path(__file__).parents[1] / "helpers/calibration_text.txt"
    for folder, flags in {"dynamic": [], "static": ["--calibration", str(text), "--device", "cpu"]}.items():
        assert cli.main(["quantize", name, str(tmp_path / folder), *flags]) == 0
    script = f"""
        import sys
        sys.modules["f8sub"] = None
        import torch, transformers

        torch.set_grad_enabled(False)
        linear = torch.nn.functional.linear  # As in `linear_through_float32`. SmolLM2 has no biases.
        torch.nn.functional.linear = lambda x, weight, bias=None: linear(x.float(), weight.float()).to(x.dtype)
        ids = transformers.AutoTokenizer.from_pretrained("static")({comparison.evaluation_text()!r}).input_ids
        ids = torch.tensor([ids[:768]])
        load = transformers.AutoModelForCausalLM.from_pretrained
        torch.save((ids, {{name: load(name)(ids).logits for name in ("dynamic", "static")}}), "theirs.pt")
    """
    run_python(script, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    ids, theirs = torch.load(tmp_path / "theirs.pt")
    dense = load_pretrained(name)(ids).logits
    for folder, logits in theirs.items():
        figures = {"f8sub": load_pretrained(tmp_path / folder)(ids).logits, "compressed-tensors": logits}
        figures = {reader: mean_kl(logits, dense) for reader, logits in figures.items()}
        assert_all_within(figures, f"SmolLM2, {folder}, KL", 0.005, 0.035)
        assert figures["f8sub"] == pytest.approx(figures["compressed-tensors"], rel=0.2)
