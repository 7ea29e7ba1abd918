"""A model from one revision of a repository is saved with that revision's tokenizer. The hub here is a local cache."""

import warnings

import pytest
import transformers
from huggingface_hub import constants
from models import byte_tokenizer, decoder

from f8sub import Float8DynamicConfig, load_pretrained, quantize_, save_pretrained

NAME, COMMITS = "owner/model", {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache" / "models--owner--model"
    (repository / "refs").mkdir(parents=True)

    def publish(revision, has_weights=True):
        folder, tokenizer = repository / "snapshots" / COMMITS[revision], byte_tokenizer()
        tokenizer.chat_template = f"of {revision}"
        tokenizer.save_pretrained(folder)
        if has_weights:
            decoder(num_hidden_layers=1).save_pretrained(folder)
        (repository / "refs" / revision).write_text(COMMITS[revision])

    return publish


def loaded_by_transformers():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, revision="v1")
    quantize_(model, Float8DynamicConfig())
    return model


def saved(model, folder):
    """The chat template, and whether there was a warning about it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        save_pretrained(model, folder)
    return (folder / "chat_template.jinja").read_text(), any("which revision" in str(w.message) for w in caught)


def test_the_only_revision_with_weights_gives_the_tokenizer(publish, tmp_path):
    publish("main", has_weights=False), publish("v1")
    assert saved(loaded_by_transformers(), tmp_path / "out") == ("of v1", False)


def test_among_several_revisions_it_is_the_right_one_or_there_is_a_warning(publish, tmp_path):
    publish("main"), publish("v1")
    model = loaded_by_transformers()
    is_recorded = getattr(model.config, "_commit_hash", None) is not None  # Until transformers 5.17.
    assert saved(model, tmp_path / "theirs") == (("of v1", False) if is_recorded else ("of main", True))
    assert saved(load_pretrained(NAME, Float8DynamicConfig(), revision="v1"), tmp_path / "ours") == ("of v1", False)
