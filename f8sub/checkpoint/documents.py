"""The JSON in a model folder, read within limits and checked field by field."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

LARGEST_CONFIG = 16 << 20
LARGEST_INDEX = 64 << 20  # Also for a safetensors header.
DEEPEST_NESTING = 64

_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "an integer"}
_REQUIRED = object()
_Result = TypeVar("_Result")


class CheckpointError(ValueError):
    """A folder that cannot be read or written. The message names the file, the tensor and the cause."""


class JsonObject(NamedTuple):
    """A JSON object knows its place in its file, which every error names."""

    fields: dict[str, Any]
    where: str

    def get(self, key: str, kinds: type | tuple[type, ...], default: Any = _REQUIRED) -> Any:
        """null counts as absent."""
        value, kinds = self.fields.get(key), kinds if isinstance(kinds, tuple) else (kinds,)
        if value is None and default is not _REQUIRED:
            return default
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


def shortened(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def size_of(file: Path) -> int:
    if not file.is_file():  # Opening a pipe would hang.
        raise CheckpointError(f"{file} is {'not a regular file' if file.exists() else 'missing'}; fetch it again")
    return file.stat().st_size


def read_json(file: Path, limit: int = LARGEST_CONFIG) -> JsonObject:
    if (size := size_of(file)) > limit:
        raise CheckpointError(f"{file} has {size} bytes, past the limit of {limit >> 20} MiB for such a file")
    return parse_json(file.read_bytes(), str(file))


def parse_json(text: bytes | str, where: str) -> JsonObject:
    too_deep = CheckpointError(f"{where} is nested deeper than the limit of {DEEPEST_NESTING} levels")
    try:
        document = json.loads(text)  # From bytes, it takes UTF-8, -16 or -32, with or without a BOM.
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CheckpointError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise CheckpointError(f"{where} must hold a JSON object; got {shortened(document)}")
    level: list[Any] = [document]
    for _ in range(DEEPEST_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return JsonObject(document, where)
