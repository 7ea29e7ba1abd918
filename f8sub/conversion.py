"""Turning a dense checkpoint into a float8 one, for `f8sub quantize`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from . import selection
from .calibrate import calibrate_
from .checkpoint import folders
from .checkpoint.reader import Folder
from .checkpoint.staging import checked_destination
from .checkpoint.writer import shard_bytes
from .comparison import Progress, UsageError, load_tokenizer, windows_of
from .config import Config
from .integrations.blueprint import Blueprint
from .integrations.loading import load_pretrained
from .integrations.saving import COMPANION_FILES, convert, save_pretrained
from .report import QuantizeReport

LARGEST_TEXT = 8 << 20
MOST_WINDOWS = 128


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
        windows = _calibration_windows(text, job, folder, blueprint.config)
        progress(f"loading {job.source}")
        model = load_pretrained(folder.path, config, device=job.device, trust_remote_code=job.trust_remote_code)
        calibrate_(model, _batches(windows, model.config.is_encoder_decoder, progress))
        save_pretrained(model, destination, **options)
    sizes = (sum(stored.nbytes for stored in read.tensors.values()) for read in (folder, Folder(destination)))
    return QuantizeReport([slot.name for slot in chosen.slots] + list(chosen.attention), chosen.skipped, *sizes)


def read_text(file: Path, progress: Progress) -> str:
    """In any common encoding, and with any line ends."""
    from charset_normalizer import from_bytes

    try:
        with file.expanduser().open("rb") as handle:
            data = handle.read(LARGEST_TEXT + 1)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    if len(data) > LARGEST_TEXT:
        raise UsageError(f"{file} is past the limit of {LARGEST_TEXT >> 20} MiB; a few hundred kB of text are enough")
    readings = from_bytes(data)
    decoded = readings.best()
    if decoded is not None and not decoded.encoding.startswith(("utf", "ascii")):  # Code pages are often a tie.
        decoded = next((reading for reading in readings if reading.encoding == "cp1252"), decoded)
        progress(f"reading {file} as {decoded.encoding}; if that is wrong, save it as UTF-8")
    text = "\n".join(str(decoded).replace("\ufeff", "").splitlines()).strip()
    if decoded is None or not text or "\0" in text:
        raise UsageError(f"{file} holds no plain text; save some prose in it, as UTF-8")
    return text


def _calibration_windows(text: str, job: Job, folder: Folder, config: Any) -> list[torch.Tensor]:
    tokenizer = load_tokenizer(str(folder.path), job.trust_remote_code)
    windows = windows_of(text, tokenizer, config.get_text_config(), job.source)
    count = min(len(windows), MOST_WINDOWS)
    return [windows[index * len(windows) // count] for index in range(count)]


def _batches(windows: list[torch.Tensor], has_decoder_inputs: bool, progress: Progress) -> Iterator[dict[str, Any]]:
    for number, window in enumerate(windows, 1):
        progress(f"calibrating on part {number} of {len(windows)} of the text")
        yield dict.fromkeys(["input_ids", *["decoder_input_ids"] * has_decoder_inputs], window[None])
