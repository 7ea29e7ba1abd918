"""Turning a dense checkpoint into a float8 one, for `f8sub quantize`."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checkpoint import folders
from ..checkpoint.destinations import check_spared, checked_destination
from ..checkpoint.reader import Folder
from ..checkpoint.tensor_files import DIFFUSERS_STEM
from ..checkpoint.writer import shard_bytes
from ..integrations.diffusers import saving as diffusers_saving
from ..integrations.diffusers.meta_model import meta_model_of
from ..integrations.transformers.loading import load_pretrained
from ..integrations.transformers.meta_model import MetaModel
from ..integrations.transformers.saving import save_pretrained
from ..integrations.transformers.streaming import convert
from ..quantization import selection
from ..quantization.calibrate import calibrate_
from ..quantization.config import Config
from ..quantization.report import QuantizeReport
from ..quantization.selection import Identity, matches
from .texts import calibration_batches, load_tokenizer, read_text, windows_of
from .usage import Progress, UsageError


@dataclasses.dataclass(frozen=True)
class Job:
    source: str
    destination: str
    config: Config
    calibration: str | None
    device: torch.device
    max_shard_size: str
    overwrite: bool
    trust_remote_code: bool
    subfolder: str = ""


def run(job: Job, progress: Progress) -> QuantizeReport:
    """All that can be checked is checked before the first weight is read."""
    destination, _ = checked_destination(job.destination, job.overwrite), shard_bytes(job.max_shard_size)
    text = None if job.calibration is None else read_text(Path(job.calibration), progress)
    extras = [folders.GENERATION_FILE, *folders.COMPANION_FILES, *(folders.CODE_FILES if job.trust_remote_code else ())]
    folder = Folder(folders.locate(job.source, None, extras, folders.Access(job.subfolder)))
    check_spared([*folder.files, *([Path(job.calibration).expanduser()] if job.calibration else [])], destination)
    checked_destination(destination, job.overwrite, folders.files_matching(folder.path, extras))
    if folder.dialect.name != "dense":
        raise UsageError(f"{job.source} is already quantized ({folder.dialect.name}); give the model it was made from")
    if folders.stem_for(folder.config.fields) == DIFFUSERS_STEM:
        return _report(_convert_for_diffusers(job, folder, destination, progress), folder, destination)
    meta_model = MetaModel(folder, folder.dtype, job.trust_remote_code)
    config = dataclasses.replace(job.config, ignore=_ignored(job.config.ignore, meta_model))

    options: dict[str, Any] = {"overwrite": job.overwrite, "max_shard_size": job.max_shard_size}
    if text is None:
        progress(f"converting {job.source}")
        chosen = convert(meta_model, destination, config, with_code=job.trust_remote_code, **options)
    else:
        chosen = selection.select(meta_model.model, config)
        if not chosen.slots:
            raise UsageError(f"{job.source} has no layer left to quantize")
        if meta_model.model.main_input_name != "input_ids":
            raise UsageError(f"{job.source} does not read text; calibrate it from Python, with f8sub.calibrate_")
        tokenizer = load_tokenizer(str(folder.path), meta_model.config, job.trust_remote_code)
        windows = windows_of(text, tokenizer, meta_model.config.get_text_config(), job.source)
        progress(f"loading {job.source}")
        model = load_pretrained(folder.path, config, device=job.device, trust_remote_code=job.trust_remote_code)
        calibrate_(model, calibration_batches(windows, model.config, progress))
        save_pretrained(model, destination, **options)
    return _report(chosen, folder, destination)


def _convert_for_diffusers(job: Job, folder: Folder, destination: Path, progress: Progress) -> selection.Selection:
    if job.calibration is not None:
        raise UsageError(f"{job.source} does not read text; calibrate it from Python, with f8sub.calibrate_")
    meta_model = meta_model_of(folder, folder.dtype)
    if unused := selection.unused_patterns(meta_model.model, job.config.ignore):
        raise UsageError(f"--ignore {unused[0]!r} matches no module; `f8sub inspect SRC` lists the layers")
    config = dataclasses.replace(job.config, ignore=[*job.config.ignore, "MultiheadAttention"])
    progress(f"converting {job.source}")
    return diffusers_saving.convert(
        folder, meta_model, destination, config, overwrite=job.overwrite, max_shard_size=job.max_shard_size
    )


def _report(chosen: selection.Selection, folder: Folder, destination: Path) -> QuantizeReport:
    before, after = (sum(stored.nbytes for stored in read.tensors.values()) for read in (folder, Folder(destination)))
    return QuantizeReport(chosen.names, chosen.skipped, before, after)


def _ignored(patterns: list[str], meta_model: MetaModel) -> list[str]:
    """A pattern may also use the names in the files, which `inspect` prints."""
    in_files = [
        name.removesuffix(".weight")
        for name, stored in meta_model.folder.tensors.items()
        if name.endswith(".weight") or len(stored.shape) == 3
    ]
    ignored = []
    for pattern in patterns:
        matched = {meta_model.layer_name(name) for name in in_files if matches([pattern], Identity([name], ()))}
        found = sorted(name for name in matched if name is not None)
        found += [] if selection.unused_patterns(meta_model.model, [pattern]) else [pattern]
        if not found:
            raise UsageError(f"--ignore {pattern!r} matches no module; `f8sub inspect SRC` lists the layers")
        ignored += found
    if any(isinstance(module, nn.MultiheadAttention) for module in meta_model.modules.values()):
        ignored.append("MultiheadAttention")  # compressed-tensors has no place for its weights.
    return ignored
