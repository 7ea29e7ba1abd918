"""The JSON in a model folder, read within limits and checked field by field."""

import gc
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from .limits import DEEPEST_NESTING, LARGEST_CONFIG, MOST_VALUES

_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "an integer"}
_REQUIRED = object()
_PIECE = 1 << 16
_Result = TypeVar("_Result")


class CheckpointError(ValueError):
    """A folder that cannot be read or written. The message names the file, the tensor and the cause."""


class JsonObject(NamedTuple):
    """A JSON object knows its place in its file, which every error names."""

    fields: dict[str, Any]
    where: str

    def get(self, key: str, kinds: type | tuple[type, ...], default: Any = _REQUIRED) -> Any:
        """null counts as absent."""
        if type(value := self.fields.get(key)) is kinds:
            return value
        if value is None and default is not _REQUIRED:
            return default
        kinds = kinds if isinstance(kinds, tuple) else (kinds,)
        if type(value) not in kinds:
            wanted = " or ".join(_JSON_NAMES.get(kind, "a number") for kind in kinds)
            self.fail(f"{key} must be {wanted}; got {shortened(value)}")
        return value

    def child(self, key: str) -> "JsonObject":
        return JsonObject(self.get(key, dict, {}), f"{self.where}, {key}")

    def checked(self, function: Callable[..., _Result], *args: object, **kwargs: object) -> _Result:
        """The arguments come from this object, so a ValueError from the call gains its place."""
        try:
            return function(*args, **kwargs)
        except ValueError as error:
            self.fail(str(error))

    def fail(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self.where}: {cause}")


@contextmanager
def without_collecting() -> Iterator[None]:
    """A large folder's headers are a million objects in no cycle, which the garbage collector would scan many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def shortened(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def size_of(file: Path) -> int:
    if not file.is_file():  # Opening a pipe would hang.
        raise CheckpointError(f"{file} is {'not a regular file' if file.exists() else 'missing'}; fetch it again")
    return file.stat().st_size


def read_utf8(file: Path, limit: int = LARGEST_CONFIG) -> bytes:
    """The JSON in the file may be in any UTF."""
    if (size := size_of(file)) > limit:
        raise CheckpointError(f"{file} has {size} bytes, past the limit of {limit >> 20} MiB for such a file")
    text = file.read_bytes()
    try:
        return text if (encoding := json.detect_encoding(text)) == "utf-8" else text.decode(encoding).encode()
    except UnicodeError as error:
        raise CheckpointError(f"{file} is not valid JSON: {error}") from error


def read_json(file: Path) -> JsonObject:
    return parse_json(read_utf8(file), str(file))


def parse_json(text: bytes, where: str, has_unique_keys: bool = False) -> JsonObject:
    """Of a repeated key, the last value counts, as in transformers, unless the format forbids that."""
    too_deep = CheckpointError(f"{where} is nested deeper than the limit of {DEEPEST_NESTING} levels")
    count_values(text, where)
    try:
        document = json.loads(text.decode(), object_pairs_hook=_without_repeats if has_unique_keys else None)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CheckpointError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise CheckpointError(f"{where} must hold a JSON object; got {shortened(document)}")
    level: list[Any] = [document]
    for _ in range(DEEPEST_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if child and type(child) in (dict, list)]):
            return JsonObject(document, where)
    raise too_deep


def count_values(text: bytes, where: str) -> int:
    """JSON has no more values than this, and is refused unparsed if they may be too many."""
    if (values := count_bytes(text, b"[{,")) > MOST_VALUES:
        raise CheckpointError(f"{where} is past the limit of {MOST_VALUES:,} values for one JSON document")
    return values


def count_bytes(text: bytes, wanted: bytes) -> int:
    """numpy counts five times as fast as `bytes.count`, in pieces that stay in the cache."""
    codes = np.frombuffer(text, np.uint8)
    pieces = (codes[start : start + _PIECE] for start in range(0, len(codes), _PIECE))
    return sum(int(np.count_nonzero(piece == code)) for piece in pieces for code in wanted)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {shortened(Counter(key for key, _ in pairs).most_common(1)[0][0])} is repeated")
    return fields
