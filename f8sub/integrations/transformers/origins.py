"""The folder that a model came from, whose tokenizer and draft layers are saved along with it."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from ...checkpoint import folders
from ...checkpoint.documents import CheckpointError

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def note_origin_(model: "PreTrainedModel", folder: Path, may_download: bool = True) -> None:
    """`folder` has the weights. A save may run in another directory, or after the hub's branch has moved on."""
    name, folder = model.name_or_path, folder.absolute()
    snapshot = next((path for path in (folder, *folder.parents) if path.parent.name == "snapshots"), None)
    if may_download and snapshot is not None and folders.is_hub_name(name):
        subfolder = "/".join(folder.relative_to(snapshot).parts)
        model._loaded_from = name, snapshot.name, subfolder, str(snapshot.parents[2])
    else:
        model._loaded_from = str(folder.resolve()), None


def origin_of(model: "PreTrainedModel", wants_tokenizer: bool, may_download: bool = True) -> Path | None:
    """From the hub, the files that travel with the weights are fetched if they are wanted."""
    recorded = model.name_or_path, getattr(model.config, "_commit_hash", None)
    source, revision, *place = getattr(model, "_loaded_from", recorded)
    if not source:
        return None
    try:
        if not folders.is_hub_name(source):
            return folders.local_folder(source)
        if revision is None and (revision := _only_cached_revision(source)) is None and wants_tokenizer:
            warnings.warn(
                f"transformers does not record which revision of {source} it loaded, so the tokenizer and chat "
                "template are those of main. For another revision's, pass tokenizer=, or use f8sub.load_pretrained.",
                stacklevel=3,
            )
        patterns = folders.COMPANION_FILES if wants_tokenizer else folders.OTHER_COMPANIONS
        access = folders.Access(subfolder=place[0], cache_dir=place[1]) if place else folders.Access()
        return folders.download(source, revision, patterns, access._replace(local_files_only=not may_download))
    except CheckpointError as error:
        if wants_tokenizer:
            warnings.warn(f"Saving without a tokenizer; pass tokenizer=. {error}", stacklevel=3)
        return None


def _only_cached_revision(name: str) -> str | None:
    """A model's weights pass through the hub's cache, so if only one revision has weights there, it is the model's."""
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    commits = {file.parent.name for pattern in ("*/*.safetensors", "*/*.bin") for file in snapshots.glob(pattern)}
    return commits.pop() if len(commits) == 1 else None
