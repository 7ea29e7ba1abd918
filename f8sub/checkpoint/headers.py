"""The header of one safetensors file, read as strictly as the format says."""

import math
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from . import limits
from .budget import Budget
from .columns import numbered
from .documents import CheckpointError, count_bytes, parse_json, shortened, size_of
from .table import Form, TensorTable
from .tensor_files import DTYPES, LENGTH_BYTES

if TYPE_CHECKING:
    from msgspec import Raw

    from .schemas import Entry

_METADATA = "__metadata__"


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
    budget.spend_on_listing(text, where)
    names, entries, metadata = _parsed(text, where)
    budget.spend(len(metadata) * limits.PER_METADATA_ENTRY, "its metadata")
    if len(longest := max(names, key=len, default="")) > limits.LONGEST_NAME:
        limit = f"the limit of {limits.LONGEST_NAME} characters"
        raise CheckpointError(f"{where}: the name {shortened(longest)} is past {limit}")
    spelled, form_ids = numbered(map(attrgetter("dtype", "shape"), entries))
    budget.spend(len(spelled) * limits.PER_FORM, "its tensors' different shapes")
    spans = np.fromiter(chain.from_iterable(map(attrgetter("data_offsets"), entries)), np.int64).reshape(-1, 2)
    forms = _checked_forms(spelled, form_ids, spans[:, 1] - spans[:, 0], names, where)
    spans += LENGTH_BYTES + length
    _check_spans(path, names, spans, LENGTH_BYTES + length)
    return TensorTable(names, spans[:, 0], np.zeros_like(form_ids), form_ids, [path], forms), metadata


def _parsed(text: bytes, where: str) -> tuple[list[str], list["Entry"], dict[str, str]]:
    from . import schemas

    try:
        pieces = schemas.PIECES.decode(text)
    except schemas.ERRORS as error:
        _refuse_text(text, where, str(error))
    keys = len(pieces)
    try:
        metadata = schemas.METADATA.decode(pieces.pop(_METADATA, b"null")) or {}
    except schemas.ERRORS as error:
        _refuse_text(text, where, f"{_METADATA} may hold only strings ({error})")
    try:
        entries = schemas.ENTRIES.decode(b"[%b]" % b",".join(pieces.values()))
    except schemas.ERRORS:
        _refuse_entry(pieces, where)
    # An entry has three keys and a dtype. A repeated key leaves more strings in the text than the parser has kept.
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text
    if count_bytes(unescaped, b'"') != 2 * (keys + 4 * len(entries) + 2 * len(metadata)):
        _refuse_text(text, where, "a key is repeated")
    return list(pieces), entries, metadata


def _refuse_text(text: bytes, where: str, cause: str) -> NoReturn:
    """`json` is slower than msgspec, but it can name a repeated key."""
    try:
        text.decode()
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{where} is not UTF-8 ({error}); the file is damaged") from error
    parse_json(text, where, has_unique_keys=True).fail(cause)


def _refuse_entry(pieces: dict[str, "Raw"], where: str) -> NoReturn:
    from . import schemas

    for name, piece in pieces.items():
        try:
            schemas.ENTRY.decode(piece)
        except schemas.ERRORS as error:
            entry = parse_json(bytes(piece), f"{where}, {name[: limits.LONGEST_NAME]}", has_unique_keys=True)
            _, shape, offsets = entry.get("dtype", str), entry.get("shape", list), entry.get("data_offsets", list)
            if len(entry.fields) > 3:
                entry.fail("a tensor has only dtype, shape and data_offsets; the file is damaged")
            entry.fail(f"shape {shortened(shape)} at {shortened(offsets)} is not valid ({error}); the file is damaged")
    raise CheckpointError(f"{where} is not valid; the file is damaged")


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
    order, size = np.lexsort(spans.T[::-1]), size_of(path)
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
