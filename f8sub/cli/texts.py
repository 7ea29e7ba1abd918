"""From a text file to batches of tokens."""

import codecs
import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..integrations.transformers.meta_model import import_transformers
from .usage import Progress, UsageError, loading

LARGEST_TEXT = 8 << 20
MOST_CALIBRATION_WINDOWS = 128
_WINDOW = 1024  # A text is run in pieces of this many tokens, or of the model's context if that is shorter.
_UTF_8_CONTINUATIONS = bytes(range(0x80, 0xC0))
_TOKENIZER_ADVICE = "; save the model's tokenizer beside it"


def read_text(file: Path, progress: Progress) -> str:
    """The file may have any common encoding, and any line ends."""
    try:
        with file.expanduser().open("rb") as handle:
            data = handle.read(LARGEST_TEXT + 1)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    if len(data) > LARGEST_TEXT:
        raise UsageError(f"{file} is past the limit of {LARGEST_TEXT >> 20} MiB; a few hundred kB of text are enough")
    text = "\n".join(_decoded(data, file, progress).replace("\ufeff", "").splitlines()).strip()
    if not text or "\0" in text:
        raise UsageError(f"{file} holds no plain text; save some prose in it, as UTF-8")
    return text


def _decoded(data: bytes, file: Path, progress: Progress) -> str:
    from charset_normalizer import from_bytes

    with contextlib.suppress(UnicodeDecodeError):
        return _any_utf(data, file, progress)
    readings = from_bytes(data)
    best = next((reading for reading in readings if reading.encoding == "cp1252"), readings.best())  # It often ties.
    if best is None:
        return ""
    progress(f"reading {file} as {best.encoding}; if that is wrong, save it as UTF-8")
    return str(best)


def _any_utf(data: bytes, file: Path, progress: Progress) -> str:
    """`head -c`, `tail -c` and `split -b` cut a text inside a character."""
    encoding = json.detect_encoding(data)
    whole = data.lstrip(_UTF_8_CONTINUATIONS) if encoding == "utf-8" else data
    decoder = codecs.getincrementaldecoder(encoding)()
    text = decoder.decode(whole)
    if len(whole) < len(data) or decoder.getstate()[0]:
        progress(f"reading {file} as {encoding}, without a character that is cut at its start or end")
    return text


def load_tokenizer(name: str, config: Any, trust_remote_code: bool = False) -> Any:
    with loading(f"the tokenizer of {name}", _TOKENIZER_ADVICE):
        auto = import_transformers().AutoTokenizer
        return auto.from_pretrained(name, config=config, trust_remote_code=trust_remote_code)


def windows_of(text: str, tokenizer: Any, config: Any, name: str, also_needed: str = "a") -> list[torch.Tensor]:
    """Return the text's tokens, in pieces that the model can take."""
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    if set(tokens) <= set(tokenizer.all_special_ids):  # transformers makes up an empty tokenizer.
        raise UsageError(f"{name} has no tokenizer that reads this text{_TOKENIZER_ADVICE}")
    sample = tokenizer(also_needed).input_ids
    if max(tokens + sample) >= getattr(config, "vocab_size", math.inf):
        raise UsageError(f"the tokenizer of {name} does not fit its vocabulary of {config.vocab_size} tokens")
    # A model that is used to a first token such as <s> gets it in every window.
    opening = sample[:1] if sample[:1] == [tokenizer.bos_token_id] else []
    step = max(1, min(context_of(config), _WINDOW, tokenizer.model_max_length) - len(opening))
    starts = range(0, max(1, len(tokens) - 1), step)
    return [torch.tensor(opening + tokens[start : start + step]) for start in starts]


def context_of(config: Any) -> int:
    return getattr(config, "max_position_embeddings", None) or _WINDOW


def calibration_batches(windows: list[torch.Tensor], config: Any, progress: Progress) -> Iterator[dict[str, Any]]:
    """A long text gives windows from all over it."""
    count = min(len(windows), MOST_CALIBRATION_WINDOWS)
    names = ["input_ids", "decoder_input_ids"] if config.is_encoder_decoder else ["input_ids"]
    for index in range(count):
        progress(f"calibrating on part {index + 1} of {count} of the text")
        yield dict.fromkeys(names, windows[index * len(windows) // count][None])
