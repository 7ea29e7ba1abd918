"""The header of one safetensors file, read as strictly as the format says."""

import json
import math
import re
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from . import limits
from .budget import LISTING, Budget
from .columns import numbered
from .documents import CheckpointError, JsonObject, count_bytes, count_values, parse_json, shortened, size_of
from .table import Form, TensorTable
from .tensor_files import DTYPES, LENGTH_BYTES

if TYPE_CHECKING:
    from .schemas import Entry

_METADATA = "__metadata__"
_METADATA_KEY = re.compile(rb'"__metadata__"(?<!\\.{14})\s*:\s*')


def header_length(path: Path) -> int:
    size = size_of(path)
    with path.open("rb", buffering=0) as file:
        opening = file.read(LENGTH_BYTES)
    length = int.from_bytes(opening, "little")
    if opening == b"version ":
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")
    if LENGTH_BYTES + length > size:
        raise CheckpointError(f"{path} is truncated inside its header, or is no safetensors file; fetch it again")
    if length > limits.LARGEST_HEADER:
        raise CheckpointError(f"{path} has a header past the limit of {limits.LARGEST_HEADER >> 20} MiB")
    return length


def read_header(path: Path, budget: Budget) -> tuple[TensorTable, dict[str, str]]:
    """The format wants UTF-8, no repeated key, only text as metadata, and every byte of data in just one tensor."""
    length, where = header_length(path), f"The header of {path}"
    with path.open("rb") as file:
        file.seek(LENGTH_BYTES)
        text = file.read(length)
    budget.allow_for(path)
    budget.spend_on_listing(text)
    large = len(text) * limits.PER_LARGE_HEADER_BYTE if len(text) > limits.LARGE_HEADER else 0
    budget.spend(count_bytes(text, b",") * limits.PER_HEADER_VALUE + large, LISTING)
    by_name, metadata = _parsed(text, where, budget)
    names, entries = list(by_name), by_name.values()
    # An entry has a name, three keys and a dtype. With a repeated key, the text has more strings than were kept.
    if _count_strings(text) != 5 * len(names) + (0 if metadata is None else 1 + 2 * len(metadata)):
        _refuse(text, where, "a key is repeated", budget)
    if len(longest := max(names, key=len, default="")) > limits.LONGEST_NAME:
        limit = f"the limit of {limits.LONGEST_NAME} characters"
        raise CheckpointError(f"{where}: the name {shortened(longest)} is past {limit}")
    spelled, form_ids = numbered([(entry.dtype, entry.shape) for entry in entries])
    budget.spend(len(spelled) * limits.PER_FORM, "its tensors' different shapes")
    spans = np.fromiter(chain.from_iterable(map(attrgetter("data_offsets"), entries)), np.int64).reshape(-1, 2)
    forms = _checked_forms(spelled, form_ids, spans[:, 1] - spans[:, 0], names, where)
    spans += LENGTH_BYTES + length
    _check_spans(path, names, spans, LENGTH_BYTES + length)
    return TensorTable(names, spans[:, 0], np.zeros_like(form_ids), form_ids, [path], forms), metadata or {}


def _count_strings(text: bytes) -> int:
    return count_bytes(text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text, b'"') // 2


def _parsed(text: bytes, where: str, budget: Budget) -> tuple[dict[str, "Entry"], dict[str, str] | None]:
    """The metadata stands among the entries. With an entry in its place, one pass can check all the rest."""
    from . import schemas

    metadata, entries, view, key = None, text, memoryview(text), _METADATA_KEY.search(text)
    start, stop = (key.end(), _end_of_value(text, key.end(), where, budget)) if key else (0, 0)
    try:
        if key:
            metadata = schemas.METADATA.decode(view[start:stop]) or {}
            entries = b"".join([view[:start], schemas.ANY_ENTRY, view[stop:]])
        by_name = schemas.ENTRIES.decode(entries)
    except schemas.ERRORS as error:
        _refuse(text, where, str(error), budget)
    by_name.pop(_METADATA, None)
    return by_name, metadata


def _end_of_value(text: bytes, start: int, where: str, budget: Budget) -> int:
    """It is sought in ever larger pieces, as metadata is mostly short. In Latin-1, each character is one byte."""
    size = 256
    while True:
        count_values(piece := text[start : start + size], where)
        budget.spend(_count_strings(piece) * limits.PER_METADATA_STRING, "its metadata")
        try:
            return start + json.JSONDecoder().raw_decode(piece.decode("latin-1"))[1]
        except (ValueError, RecursionError) as error:
            if len(piece) < size:
                _refuse(text, where, f"in {_METADATA}: {error}", budget)
        size *= 4


def _refuse(text: bytes, where: str, cause: str, budget: Budget) -> NoReturn:
    """`json` is slower than msgspec, but with it the error can name the tensor, or a repeated key."""
    from . import schemas

    try:
        text.decode()
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{where} is not UTF-8 ({error}); the file is damaged") from error
    if budget.covers_parsing(text, where):
        header = parse_json(text, where, has_unique_keys=True)
        if not all(isinstance(value, str) for value in header.child(_METADATA).fields.values()):
            header.fail(f"{_METADATA} may hold only strings")
        for name, fields in header.fields.items():
            if name != _METADATA and (fault := schemas.fault_of(fields)):
                _refuse_entry(JsonObject(header.get(name, dict), f"{where}, {name[: limits.LONGEST_NAME]}"), fault)
    raise CheckpointError(f"{where} is not valid ({cause}); the file is damaged")


def _refuse_entry(entry: JsonObject, fault: str) -> NoReturn:
    _, shape, offsets = entry.get("dtype", str), entry.get("shape", list), entry.get("data_offsets", list)
    if len(entry.fields) > 3:
        entry.fail("a tensor has only dtype, shape and data_offsets; the file is damaged")
    entry.fail(f"shape {shortened(shape)} at {shortened(offsets)} is not valid ({fault}); the file is damaged")


def _checked_forms(
    spelled: list[tuple[str, tuple[int, ...]]], form_ids: np.ndarray, sizes: np.ndarray, names: list[str], where: str
) -> list[Form]:
    def refuse(rows: np.ndarray, cause: str) -> NoReturn:
        raise CheckpointError(f"{where}, {names[rows.argmax()]}: {cause}")

    forms: list[Form] = []
    for number, (dtype, shape) in enumerate(spelled):
        if dtype not in DTYPES:
            refuse(form_ids == number, f"f8sub cannot read the dtype {shortened(dtype)}")
        if 0 in shape and math.prod(filter(None, shape)) > limits.LARGEST_EMPTY:
            refuse(form_ids == number, f"shape {shortened(list(shape))} is not valid; the file is damaged")
        forms.append((DTYPES[dtype], shape, False))
    # Python's integers cannot overflow, as numpy's would for a shape that is too large for any file.
    needed = [math.prod(shape) * dtype.itemsize for dtype, shape, _ in forms]
    if (wrong := np.array([min(size, 1 << 62) for size in needed], np.int64)[form_ids] != sizes).any():
        number = form_ids[wrong.argmax()]
        dtype, shape = spelled[number]
        refuse(wrong, f"it has {sizes[wrong][0]} bytes, but {dtype} of shape {list(shape)} takes {needed[number]}")
    return forms


def _check_spans(path: Path, names: list[str], spans: np.ndarray, data_start: int) -> None:
    """In the order of their middles, each tensor must start where the one before it ends."""
    order, size = np.argsort(spans[:, 0] + spans[:, 1], kind="stable"), size_of(path)
    starts, stops = spans[order].T
    ends = np.append(data_start, stops)  # Of all that comes before each tensor, and of the last.
    for index in np.flatnonzero((starts != ends[:-1]) | (stops > size)):
        tensor, hole = f"{path}: {names[order[index]]}", starts[index] - ends[index]
        if hole:
            fault = "overlaps another tensor" if hole < 0 else f"follows a hole of {hole} bytes"
            raise CheckpointError(f"{tensor} {fault}; the file is damaged")
        cause = f"ends at byte {stops[index]}, but the file is truncated at {size}"
        raise CheckpointError(f"{tensor} {cause}; fetch it again")
    if ends[-1] < size:
        raise CheckpointError(f"{path} has {size - ends[-1]} bytes after its last tensor; the file is damaged")
