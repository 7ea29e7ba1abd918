"""Finding a model's folder, here or on huggingface.co, and the files that travel with its weights."""

import contextlib
import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .budget import Budget
from .documents import CheckpointError, read_json
from .index import Index
from .tensor_files import DIFFUSERS_STEM, STEM, file_names, goes_by_index

CONFIG_FILE, GENERATION_FILE, MODELOPT_FILE = "config.json", "generation_config.json", "hf_quant_config.json"
PIPELINE_FILE = "model_index.json"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "tiktoken.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
)
OTHER_COMPANIONS = (
    *("LICENSE*", "NOTICE*", "*processor_config.json", "normalizer.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("[0-9]_*/config.json", "[0-9]_*/model.safetensors"),  # The pooling of a sentence-transformers model.
)
COMPANION_FILES = (
    *TOKENIZER_FILES,
    *("*tokenizer*", "*.model", "*.tiktoken", "*.spm", "*vocab*.json", "bpe.codes"),
    "additional_chat_templates/*.jinja",
    *OTHER_COMPANIONS,
)
CODE_FILES = ("*.py",)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

PathOrId = str | os.PathLike[str]


class Access(NamedTuple):
    """The arguments of `from_pretrained` that say where a model's files are, and how to fetch them."""

    subfolder: str = ""
    token: str | bool | None = None
    local_files_only: bool = False
    cache_dir: PathOrId | None = None


_USUAL = Access()


def locate(
    path_or_id: PathOrId, revision: str | None = None, extras: Sequence[str] = (), access: Access = _USUAL
) -> Path:
    """A local folder with the config and the weights. From the hub, files that match `extras` are fetched as well."""
    if not is_hub_name(path_or_id):
        return _of_one_model(local_folder(local_folder(path_or_id) / access.subfolder))
    own = [CONFIG_FILE, MODELOPT_FILE, PIPELINE_FILE, *file_names(STEM), *file_names(DIFFUSERS_STEM)]
    folder = _of_one_model(download(str(path_or_id), revision, [*own, *extras], access))
    if goes_by_index(folder, stem := _stem_in(folder)):
        shards = Index(folder / file_names(stem)[1], Budget(folder)).shards
        commit = folder.parts[-1 - len(Path(access.subfolder).parts)]  # A snapshot is named after its commit.
        folder = download(str(path_or_id), commit, sorted(map(glob.escape, shards)), access)
    return folder


def _of_one_model(folder: Path) -> Path:
    if (folder / PIPELINE_FILE).exists() and not (folder / CONFIG_FILE).exists():
        components = read_json(folder / PIPELINE_FILE).fields.items()
        names = [name for name, kind in components if isinstance(kind, list) and any(kind)]
        raise CheckpointError(
            f"{folder} holds a pipeline. Name one of its models with subfolder= or --subfolder; it has "
            f"{', '.join(names)}."
        )
    return folder


def stem_for(config: Mapping[str, object]) -> str:
    """diffusers names a model's class in its config in a way of its own, and so it does the weights' files."""
    return DIFFUSERS_STEM if "_class_name" in config and "architectures" not in config else STEM


def _stem_in(folder: Path) -> str:
    return stem_for(read_json(folder / CONFIG_FILE).fields) if (folder / CONFIG_FILE).exists() else STEM


def holds_diffusers_model(path_or_id: PathOrId, revision: str | None, access: Access) -> bool:
    """From the hub, only the config is fetched."""
    is_remote = is_hub_name(path_or_id)
    folder = (
        download(str(path_or_id), revision, [CONFIG_FILE], access) if is_remote else locate(path_or_id, access=access)
    )
    return _stem_in(folder) == DIFFUSERS_STEM


def is_hub_name(path_or_id: PathOrId) -> bool:
    return isinstance(path_or_id, str) and bool(_HUB_NAME.fullmatch(path_or_id)) and not Path(path_or_id).exists()


def local_folder(path: PathOrId) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"A checkpoint is named by a string or a path, not by a {type(path).__name__}")
    folder = Path(path).expanduser()
    if not folder.is_dir() or not os.fspath(path):
        cause = f"{folder} is a file" if folder.is_file() else f"There is no folder {os.fspath(path)!r}"
        raise CheckpointError(f"{cause}; give the folder that holds {CONFIG_FILE} and the weights")
    return folder


def download(name: str, revision: str | None, patterns: Sequence[str], access: Access = _USUAL) -> Path:
    try:
        from huggingface_hub import constants, snapshot_download

        snapshot = snapshot_download(
            name,
            revision=revision,
            allow_patterns=[Path(access.subfolder, pattern).as_posix() for pattern in patterns],
            # Unless told, some releases ask the hub for a commit's files even when it is switched off.
            local_files_only=access.local_files_only or constants.HF_HUB_OFFLINE,
            token=access.token,
            cache_dir=os.fspath(access.cache_dir) if access.cache_dir else None,
        )
        return Path(snapshot, access.subfolder)
    except Exception as error:  # The hub's client raises many kinds, and may not be installed.
        cause = " ".join(str(error).split())  # How to get at a gated repository is said in the later lines.
        raise CheckpointError(f"There is no folder {name!r}, and huggingface.co did not give it: {cause}") from error


def files_matching(folder: Path, patterns: Sequence[str]) -> dict[str, Path]:
    """The keys are relative names. Code is left out unless a pattern asks for it."""
    found = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    wanted = [file for file in found if file.suffix != ".py" or CODE_FILES[0] in patterns]
    return {file.relative_to(folder).as_posix(): file for file in sorted(wanted)}


def own_files(folder: Path) -> set[str]:
    """The names of a model's config and safetensors, which would mislead a reader if left beside another model."""
    names = {CONFIG_FILE, GENERATION_FILE, MODELOPT_FILE}
    for stem in STEM, DIFFUSERS_STEM:
        single, index = file_names(stem)
        numbered = re.compile(rf"{stem}-\d+-of-\d+\.safetensors")
        names |= {single, index, *(file.name for file in folder.iterdir() if numbered.fullmatch(file.name))}
        with contextlib.suppress(CheckpointError):
            shards = Index(folder / index, Budget(folder)).shards
            names |= {shard for shard in shards if shard.endswith(".safetensors") and "/" not in shard}
    return names
