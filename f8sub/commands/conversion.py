"""Turning a dense checkpoint into a float8 one, for `f8sub quantize`."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from .. import selection
from ..calibrate import calibrate_
from ..checkpoint import folders
from ..checkpoint.reader import Folder
from ..checkpoint.staging import checked_destination
from ..checkpoint.writer import shard_bytes
from ..config import Config
from ..integrations.blueprint import Blueprint
from ..integrations.loading import load_pretrained
from ..integrations.saving import COMPANION_FILES, convert, save_pretrained
from ..report import QuantizeReport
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


def run(job: Job, progress: Progress) -> QuantizeReport:
    """All that can be checked is checked before the first weight is read."""
    destination, _ = checked_destination(job.destination, job.overwrite), shard_bytes(job.max_shard_size)
    text = None if job.calibration is None else read_text(Path(job.calibration), progress)
    extras = [folders.GENERATION_FILE, *COMPANION_FILES, *(folders.CODE_FILES if job.trust_remote_code else ())]
    folder = Folder(folders.locate(job.source, None, extras))
    if folder.path.resolve() == destination:
        raise UsageError("DST is the same folder as SRC; give another, so that the source stays whole")
    if folder.dialect.name != "dense":
        raise UsageError(f"{job.source} is already quantized ({folder.dialect.name}); give the model it was made from")
    blueprint = Blueprint(folder, folder.dtype, job.trust_remote_code)
    if unused := selection.unused_patterns(blueprint.model, job.config.ignore):
        raise UsageError(f"--ignore {unused[0]!r} matches no module; `f8sub inspect SRC` lists the layers")
    # compressed-tensors has no place for the weights of torch's own attention.
    has_torch_attention = not selection.unused_patterns(blueprint.model, ["MultiheadAttention"])
    config = dataclasses.replace(job.config, ignore=[*job.config.ignore, *["MultiheadAttention"] * has_torch_attention])

    options: dict[str, Any] = {"overwrite": job.overwrite, "max_shard_size": job.max_shard_size}
    if text is None:
        progress(f"converting {job.source}")
        chosen = convert(blueprint, destination, config, with_code=job.trust_remote_code, **options)
    else:
        chosen = selection.select(blueprint.model, config)
        if not chosen.slots:
            raise UsageError(f"{job.source} has no layer left to quantize")
        tokenizer = load_tokenizer(str(folder.path), job.trust_remote_code)
        windows = windows_of(text, tokenizer, blueprint.config.get_text_config(), job.source)
        progress(f"loading {job.source}")
        model = load_pretrained(folder.path, config, device=job.device, trust_remote_code=job.trust_remote_code)
        calibrate_(model, calibration_batches(windows, model.config, progress))
        save_pretrained(model, destination, **options)
    sizes = (sum(stored.nbytes for stored in read.tensors.values()) for read in (folder, Folder(destination)))
    return QuantizeReport([slot.name for slot in chosen.slots] + list(chosen.attention), chosen.skipped, *sizes)
