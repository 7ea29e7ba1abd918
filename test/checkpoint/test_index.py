"""An index is parsed in pieces and kept as hashes, and must mean what a plain dict of it would."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mutations import mutated
from safetensors.torch import save_file

from f8sub import open_checkpoint
from f8sub.checkpoint.documents import CheckpointError

INDEX = "model.safetensors.index.json"
FILES = ["0.safetensors", "1.safetensors", "2.safetensors"]
# Some of these look like the end of an entry, where the index may be cut.
NAMES = ["a", "b.weight", '","', ', "c": "', 'd\\",', "\N{GRINNING FACE}", '"__metadata__":{}']


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("f8sub.checkpoint.index._PIECE", 8)


def write(folder, held, entries):
    """Each tensor holds the number of its file."""
    (folder / "config.json").write_text("{}")
    for number, names in enumerate(held):
        save_file({name: torch.tensor(number) for name in names}, folder / FILES[number])
    listed = ", ".join(f"{json.dumps(name)}: {json.dumps(file)}" for name, file in entries)
    (folder / INDEX).write_text(f'{{"metadata": {{"size": 1}}, "weight_map": {{{listed}}}}}')
    return folder


def plainly(held, weight_map):
    """The number of each tensor's file, or None if the folder is to be refused."""
    if not all(file in FILES and name in held[FILES.index(file)] for name, file in weight_map.items()):
        return None
    used = {FILES.index(file) for file in weight_map.values()}
    unlisted = [(name, number) for number in used for name in held[number] if name not in weight_map]
    listed = {name: FILES.index(file) for name, file in weight_map.items()}
    return listed | dict(unlisted) if len(dict(unlisted)) == len(unlisted) else None


def opened(folder):
    try:
        checkpoint = open_checkpoint(folder)
    except CheckpointError:
        return None
    return {name: checkpoint.read(name).item() for name in checkpoint}


def test_any_index_with_repeated_stale_or_unlisted_names(tmp_path):
    @settings(max_examples=150)
    @given(st.lists(st.sets(st.sampled_from(NAMES), min_size=1), min_size=3, max_size=3), st.data())
    def check(held, data):
        places = [(name, file) for names, file in zip(held, FILES, strict=True) for name in sorted(names)]
        entries = data.draw(st.lists(st.sampled_from([*places, ("a", FILES[0])]), max_size=12))
        assert opened(write(tmp_path, held, entries)) == plainly(held, dict(entries))

    check()


def test_a_mutated_index_reads_as_json_reads_it_or_is_refused(tmp_path):
    held = [NAMES[:3], NAMES[2:5], NAMES[5:]]
    entries = {name: file for names, file in zip(held, FILES, strict=True) for name in names}
    file = write(tmp_path, held, entries.items()) / INDEX

    @settings(max_examples=150)
    @given(mutated(file.read_bytes()))
    def check(text):
        file.write_bytes(text)
        if (found := opened(tmp_path)) is not None:
            assert found == plainly(held, json.loads(text.decode(errors="replace"))["weight_map"])

    check()


def test_an_index_may_hold_nan_as_python_writes_it(tmp_path):
    file = write(tmp_path, ["a", "b"], zip("ab", FILES, strict=False)) / INDEX
    file.write_text(file.read_text().replace('"size": 1', '"size": NaN'))
    assert opened(tmp_path) == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{}", "weight_map must be an object"),
        ('{"weight_map": []}', "weight_map must be an object"),
        ('{"weight_map": 1}', "weight_map must be an object"),
        ('{"weight_map": {"a": "0.safetensors", "b": ["x", "y"]}}', "the file of b must be a string"),
        ('{"weight_map": {"a": "0.safetensors", "b": "1.safetensors"}}', "1.safetensors lacks b"),
        ('{"weight_map": {"a": "0.safetensors", "c": "1.safetensors"}}', "d is also in 0.safetensors"),
    ],
)
def test_a_bad_index_is_refused_with_the_cause(text, cause, tmp_path):
    (write(tmp_path, ["ad", "cd"], []) / INDEX).write_text(text)
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(tmp_path)
