"""No command harms its source, and a destination that cannot be replaced cleanly is refused before any work."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from folders import Fixture, contents

from f8sub import open_checkpoint
from f8sub.checkpoint.staging import staged
from f8sub.cli import conversion, texts

WEIGHTS, NOBODY = "model.safetensors", 65534


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return Fixture.dense(num_hidden_layers=1).write(tmp_path_factory.mktemp("dense"))


@pytest.fixture
def root(dense, monkeypatch):
    """It holds a model in `src` and another in `dst`, and lies where any user can reach it."""
    with tempfile.TemporaryDirectory() as name, monkeypatch.context() as patch:
        patch.chdir(name)
        shutil.copytree(dense, "src"), shutil.copytree(dense, "dst")
        yield Path(name)


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(conversion, "MetaModel", lambda *arguments, **options: pytest.fail("The work has begun"))


def link(name, target):
    Path(name).unlink(missing_ok=True)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).symlink_to(target)


def through_a_link_in_the_destination():
    os.rename(f"dst/{WEIGHTS}", "blob")
    link(f"dst/{WEIGHTS}", "../blob"), link(f"src/{WEIGHTS}", f"../dst/{WEIGHTS}")


def shards_in_a_linked_folder():
    weight_map = dict.fromkeys(open_checkpoint("src"), f"parts/{WEIGHTS}")
    Path(f"src/{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    os.remove(f"src/{WEIGHTS}"), link("src/parts", "../dst")


def into_a_leftover(state):
    shutil.copytree("dst", f".dst.{state}")
    link(f"src/{WEIGHTS}", f"../.dst.{state}/{WEIGHTS}")


LINKS = {
    "weights": lambda: link(f"src/{WEIGHTS}", Path("dst", WEIGHTS).absolute()),
    "config": lambda: link("src/config.json", "../dst/config.json"),
    "tokenizer": lambda: (Path("dst/vocab.txt").write_text("a"), link("src/vocab.txt", "../dst/vocab.txt")),
    "pooling": lambda: link("src/1_Pooling", "../dst"),
    "chain": lambda: (link("between", "dst"), link(f"src/{WEIGHTS}", f"../between/{WEIGHTS}")),
    "link in the destination": through_a_link_in_the_destination,
    "shards": shards_in_a_linked_folder,
    "source is a link": lambda: (shutil.rmtree("src"), link("src", "dst")),
    "destination is a link": lambda: (shutil.rmtree("dst"), link("dst", "src")),
    "unfinished": lambda: into_a_leftover("unfinished"),
    "replaced": lambda: into_a_leftover("replaced"),
}


@pytest.mark.parametrize("prepare", LINKS.values(), ids=LINKS)
def test_a_source_that_needs_the_destination(prepare, root, refusal, no_work):
    prepare()
    before = contents(root)
    assert "so that the source stays whole" in refusal("quantize", "src", "dst", "--overwrite")
    assert contents(root) == before


def test_calibration_text_in_the_destination(root, refusal, no_work):
    Path("dst/vocab.txt").write_text("Some prose.")
    assert "dst/vocab.txt" in refusal("quantize", "src", "dst", "--overwrite", "--calibration", "dst/vocab.txt")


HARMLESS = {
    "links to the source": ("dst", lambda: link(f"dst/{WEIGHTS}", f"../src/{WEIGHTS}")),
    "hard links": ("dst", lambda: (os.remove(f"dst/{WEIGHTS}"), os.link(f"src/{WEIGHTS}", f"dst/{WEIGHTS}"))),
    "inside the source": ("src/float8", lambda: os.rename("dst", "src/float8")),
}


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize(("destination", "prepare"), HARMLESS.values(), ids=HARMLESS)
def test_a_destination_that_the_source_does_not_need(destination, prepare, root, dense, run):
    prepare()
    assert run("quantize", "src", destination, "--overwrite")[0] == 0 and open_checkpoint(destination).schemes
    assert contents(dense).items() <= contents(root / "src").items()


@contextlib.contextmanager
def as_a_plain_user(root):
    """Root ignores permissions."""
    if os.geteuid() != 0:
        yield
        return
    for entry in root, *root.rglob("*"):
        os.lchown(entry, NOBODY, NOBODY)
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.mark.parametrize(
    ("entry", "mode", "cause"),
    [
        *((entry, 0o555, "is write-protected") for entry in ("", "dst", "dst/notes", ".dst.unfinished")),
        ("dst/notes/a.txt", 0o000, "cannot be read"),
    ],
)
def test_a_protected_destination(entry, mode, cause, root, refusal, no_work):
    os.mkdir("dst/notes"), os.mkdir(".dst.unfinished"), Path("dst/notes/a.txt").write_text("keep")
    before = contents(root)
    (root / entry).chmod(mode)
    with as_a_plain_user(root):
        assert f"{root / entry} {cause}" in refusal("quantize", "src", "dst", "--overwrite")
    (root / entry).chmod(0o755)
    assert contents(root) == before


def pooling_meets_a_link():
    os.mkdir("src/1_Pooling"), Path("src/1_Pooling/config.json").write_text("{}")
    link("dst/1_Pooling", "../elsewhere")


OBSTACLES = {
    "folder for a file": lambda: (Path("src/LICENSE").write_text("new"), shutil.copytree("src", "dst/LICENSE")),
    "folder for the model's file": lambda: os.mkdir("dst/generation_config.json"),
    "link for a folder": pooling_meets_a_link,
    "leftover is a link": lambda: (shutil.rmtree("dst"), link(".dst.replaced", "src")),
}


@pytest.mark.parametrize("prepare", OBSTACLES.values(), ids=OBSTACLES)
def test_something_in_the_way(prepare, root, refusal, no_work):
    prepare()
    before = contents(root)
    assert "is in the way" in refusal("quantize", "src", "dst", "--overwrite")
    assert contents(root) == before


def test_a_mount_point_in_the_destination(root, refusal, no_work, monkeypatch):
    os.mkdir("dst/data")
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == "data")
    assert "data is a mount point" in refusal("quantize", "src", "dst", "--overwrite")


def test_a_folder_is_not_lost_to_a_file_that_nobody_announced(root):
    shutil.copytree("src", "dst/notes")
    before = contents(root)
    with pytest.raises(ValueError, match="notes is in the way"), staged("dst", overwrite=True) as stage:
        (stage / "notes").write_text("new")
    assert contents(root) == before


@pytest.mark.parametrize(
    ("encoding", "span", "kept"),
    [
        *(("utf-8", slice(-lost), slice(-1)) for lost in (1, 2, 3)),
        ("utf-8", slice(1, None), slice(1, None)),
        ("utf-8-sig", slice(-1), slice(-1)),
        *(("utf-16", slice(-lost), slice(-1)) for lost in (1, 2)),
    ],
)
def test_text_that_is_cut_inside_a_character(encoding, span, kept, tmp_path):
    text = "春の海、ひねもすのたり。😀" * 40
    (tmp_path / "text").write_bytes(text.encode(encoding)[span])
    assert texts.read_text(tmp_path / "text", (said := []).append) == text[kept]
    assert ["is cut" in line for line in said] == [True]


def test_a_gated_repository_gets_the_hubs_instructions(refusal, monkeypatch, tmp_path):
    def refuse(*arguments, **options):
        raise OSError("401 Client Error.\n\nCannot access gated repo.\nAccept its licence, and log in.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", refuse)
    for command in ["quantize", "some/gated", tmp_path / "out"], ["compare", "some/gated"]:
        assert refusal(*command).endswith("Cannot access gated repo. Accept its licence, and log in.")
