"""safetensors files: a header of JSON, and then each tensor's bytes.

They are read and written a piece at a time, not mapped, so that memory holds only what the caller keeps.
"""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, filterfalse, repeat
from operator import attrgetter, itemgetter, mul
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from . import limits
from .documents import CheckpointError, JsonObject, parse_json, read_json, shortened, size_of, strings_in

STEM, DIFFUSERS_STEM = "model", "diffusion_pytorch_model"  # Of the names of a folder's files.
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"

_DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_ENTRY_KEYS = "dtype", "shape", "data_offsets"
_LENGTH_BYTES, _LARGEST_COUNT = 8, 1 << 48
_MOST_IN_A_FILE = limits.LARGEST_HEADER // 512  # Tensors that we write there, so that its header stays readable.


class Stored(NamedTuple):
    """A tensor in a file."""

    file: Path
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    is_transposed: bool = False  # The file holds this matrix column by column.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        if self.is_transposed:
            return self.read_span(1, 0, self.shape[1])
        return self._replace(shape=(math.prod(self.shape),)).read_span(0, 0, math.prod(self.shape)).view(self.shape)

    def read_span(self, dim: int, start: int, length: int) -> torch.Tensor:
        """The arguments are those of `narrow`. No other bytes are read."""
        if self.is_transposed:
            in_file = self._replace(shape=self.shape[::-1], is_transposed=False)
            return in_file.read_span(1 - dim, start, length).t().contiguous()
        step = math.prod(self.shape[dim + 1 :]) * self.dtype.itemsize
        out = torch.empty(*self.shape[:dim], length, *self.shape[dim + 1 :], dtype=self.dtype, device="cpu")
        if out.numel() == 0:
            return out
        with self.file.open("rb", buffering=0) as file:
            for index, run in enumerate(out.view(torch.uint8).view(-1, length * step).numpy()):
                file.seek(self.start + (index * self.shape[dim] + start) * step)
                left = memoryview(run)
                while left:
                    if not (count := file.readinto(left)):
                        self.fail("is cut short; the file has changed since it was opened")
                    left = left[count:]
        return out

    def fail(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self.file}: {self.name} {cause}")


def shard_names(index: JsonObject) -> dict[str, list[str]]:
    """The files that the index names, which must lie inside the folder, and the tensors that it places in each."""
    weight_map = index.get("weight_map", dict)
    if len(weight_map) > limits.MOST_TENSORS:
        index.fail(f"it lists {len(weight_map):,} tensors, past the limit of {limits.MOST_TENSORS:,}")
    shards = defaultdict(list)
    for tensor, shard in weight_map.items():
        if not isinstance(shard, str):
            index.fail(f"the file of {tensor} must be a string; got {shortened(shard)}")
        shards[shard].append(tensor)
    if len(shards) > limits.MOST_SHARDS:
        index.fail(f"it lists {len(shards)} files, past the limit of {limits.MOST_SHARDS}")
    for shard, tensors in shards.items():
        path = PureWindowsPath(shard)  # It knows both kinds of slash, and drives.
        if path.anchor or ".." in path.parts or not shard.isprintable() or not path.parts or len(shard.encode()) > 255:
            index.fail(f"{tensors[-1]} is said to be in {shortened(shard)}, which is no file inside this folder")
    return shards


def file_names(stem: str) -> tuple[str, str]:
    """The names of a folder's single file, and of the index that it has instead if there are several."""
    return f"{stem}.safetensors", f"{stem}.safetensors.index.json"


def read_headers(folder: Path, stem: str = STEM) -> tuple[dict[str, Stored], dict[str, Any]]:
    """Every tensor of a folder, and its files' metadata. As in transformers, a single file comes before an index."""
    single, index = file_names(stem)
    if (folder / single).exists():
        return read_header(folder / single)
    if not (folder / index).exists():
        raise CheckpointError(f"{folder} has neither {single} nor {index}{_advice_on_other_weights(folder)}")
    shards = shard_names(read_json(folder / index, limits.LARGEST_INDEX))
    for shard, names in shards.items():
        if not (folder / shard).exists():
            raise CheckpointError(f"{folder / shard} is missing, and should hold {names[0]}; fetch it again")
    if sum(_header_length(folder / shard) for shard in shards) > limits.LARGEST_HEADERS:
        raise CheckpointError(f"The headers in {folder} are past the limit of {limits.LARGEST_HEADERS >> 20} MiB")
    tensors: dict[str, Stored] = {}
    metadata: dict[str, Any] = {}
    entries, listed = 0, functools.cache(lambda: set(chain.from_iterable(shards.values())))
    for shard, names in shards.items():
        held, notes = read_header(folder / shard)
        if (entries := entries + len(held) + len(notes)) > limits.MOST_TENSORS:
            raise CheckpointError(f"{folder} is past the limit of {limits.MOST_TENSORS:,} tensors and metadata entries")
        if (lacking := min(filterfalse(held.__contains__, names), default=None)) is not None:
            raise CheckpointError(f"{folder / shard} lacks {lacking}, which {index} places there")
        for name in sorted(held.keys() - names) if len(held) > len(names) else ():
            if name in listed():
                del held[name]
            elif name in tensors:  # transformers also loads what the index does not list.
                held[name].fail(f"is also in {tensors[name].file.name}, and {index} does not say which counts")
        tensors |= held
        metadata |= notes
    return tensors, metadata


def _advice_on_other_weights(folder: Path) -> str:
    if any(folder.glob("consolidated*.safetensors")):
        return "; its weights are in Mistral's own layout, so convert them to that of transformers"
    if any(file.suffix in (".bin", ".pt", ".pth") for file in folder.iterdir()):
        return "; its pickled weights are never opened, so save them as safetensors"
    return ""


def _header_length(path: Path) -> int:
    size = size_of(path)
    with path.open("rb") as file:
        opening = file.read(_LENGTH_BYTES)
    length = int.from_bytes(opening, "little")
    if opening == b"version ":
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")
    if _LENGTH_BYTES + length > size:
        raise CheckpointError(f"{path} is truncated inside its header, or is no safetensors file; fetch it again")
    if length > limits.LARGEST_HEADER:
        raise CheckpointError(f"{path} has a header past the limit of {limits.LARGEST_HEADER >> 20} MiB")
    return length


def read_header(path: Path) -> tuple[dict[str, Stored], dict[str, Any]]:
    """The format wants UTF-8, no repeated key, only text as metadata, and every byte of data in just one tensor."""
    length, size, where = _header_length(path), size_of(path), f"The header of {path}"
    with path.open("rb") as file:
        file.seek(_LENGTH_BYTES)
        try:
            text = file.read(length).decode()
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{where} is not UTF-8 ({error}); the file is damaged") from error
    header = parse_json(text, where)
    metadata, strings = header.get("__metadata__", dict, {}), len(header.fields)
    if not _are_all(str, metadata.values()):
        header.fail("__metadata__ may hold only strings")
    header.fields.pop("__metadata__", None)
    columns = _columns(header.fields)
    # An entry has three keys and a dtype. A repeated key leaves more strings in the text than the parser has kept.
    if columns is None or strings_in(text) != strings + 4 * len(header.fields) + 2 * len(metadata):
        _refuse_header(path, text, header)
    dtypes, shapes, spans = columns
    spans += _LENGTH_BYTES + length
    rows = zip(repeat(path), header.fields, dtypes, shapes, spans[:, 0].tolist(), repeat(False))
    tensors = list(map(tuple.__new__, repeat(Stored), rows))  # Its own constructor is written in Python.
    _check_spans(path, tensors, spans, _LENGTH_BYTES + length, size)
    return dict(zip(header.fields, tensors, strict=True)), metadata


def _columns(entries: dict[str, Any]) -> tuple[list[torch.dtype], list[tuple[int, ...]], np.ndarray] | None:
    """The dtypes, shapes and spans of bytes, if all are valid. Whole columns are checked faster than entries."""
    try:
        names, shapes, pairs = (list(map(itemgetter(key), entries.values())) for key in _ENTRY_KEYS)
        dtypes = list(map(_DTYPES.__getitem__, names))
    except (TypeError, KeyError):
        return None
    if set(map(len, entries.values())) - {3} or max(map(len, entries), default=0) > limits.LONGEST_NAME:
        return None
    if not _are_all(list, shapes + pairs) or set(map(len, pairs)) - {2}:
        return None
    offsets = list(chain.from_iterable(pairs))
    if not _are_counts(offsets) or not _are_shapes(shapes):
        return None
    spans = np.array(offsets, np.int64).reshape(-1, 2)
    sizes = map(mul, map(math.prod, shapes), map(attrgetter("itemsize"), dtypes))
    if list(sizes) != (spans[:, 1] - spans[:, 0]).tolist():
        return None
    tuples = list(map(tuple, shapes))
    shared = dict(zip(tuples, tuples, strict=True))  # Equal shapes share their memory.
    return dtypes, list(map(shared.__getitem__, tuples)), spans


def _are_all(kind: type, values: Iterable[object]) -> bool:
    return set(map(type, values)) <= {kind}


def _are_counts(counts: list[Any]) -> bool:
    return _are_all(int, counts) and min(counts, default=0) >= 0 and max(counts, default=0) < _LARGEST_COUNT


def _are_shapes(shapes: list[list[Any]]) -> bool:
    if max(map(len, shapes), default=0) > limits.MOST_DIMENSIONS or not _are_counts(list(chain.from_iterable(shapes))):
        return False
    return all(math.prod(filter(None, shape)) <= limits.LARGEST_EMPTY for shape in filterfalse(all, shapes))


def _check_spans(path: Path, tensors: list[Stored], spans: np.ndarray, data_start: int, size: int) -> None:
    order = np.lexsort(spans.T[::-1])
    starts, stops = spans[order].T
    ends = np.append(data_start, stops)  # Of all that comes before each tensor, and of the last.
    for index in np.flatnonzero((starts != ends[:-1]) | (stops > size)):
        stored, hole = tensors[order[index]], starts[index] - ends[index]
        if hole:
            fault = "overlaps another tensor" if hole < 0 else f"follows a hole of {hole} bytes"
            stored.fail(f"{fault}; the file is damaged")
        stored.fail(f"ends at byte {stops[index]}, but the file is truncated at {size}; fetch it again")
    if ends[-1] < size:
        raise CheckpointError(f"{path} has {size - ends[-1]} bytes after its last tensor; the file is damaged")


def _refuse_header(path: Path, text: str, header: JsonObject) -> NoReturn:
    """If no key is repeated, halving finds the first entry that is not valid."""
    parse_json(text, header.where, has_unique_keys=True)
    entries = list(header.fields.items())
    while half := len(entries) // 2:
        entries = entries[half:] if _columns(dict(entries[:half])) else entries[:half]
    if len(name := entries[0][0]) > limits.LONGEST_NAME:
        header.fail(f"the name {shortened(name)} is past the limit of {limits.LONGEST_NAME} characters")
    entry = header.child(name)
    dtype, shape, offsets = entry.get("dtype", str), entry.get("shape", list), entry.get("data_offsets", list)
    if len(entry.fields) > 3:
        entry.fail("a tensor has only dtype, shape and data_offsets; the file is damaged")
    if dtype not in _DTYPES:
        entry.fail(f"f8sub cannot read the dtype {shortened(dtype)}")
    if len(offsets) != 2 or not _are_counts(offsets) or not _are_shapes([shape]):
        entry.fail(f"shape {shortened(shape)} at {shortened(offsets)} is not valid; the file is damaged")
    stored = Stored(path, name, _DTYPES[dtype], tuple(shape), 0)
    stored.fail(f"has {offsets[1] - offsets[0]} bytes, but {dtype} of shape {shape} takes {stored.nbytes}")


class Pending(NamedTuple):
    """A tensor to write, which exists only piece by piece."""

    name: str
    dtype: torch.dtype
    shape: Sequence[int]
    pieces: Callable[[], Iterable[torch.Tensor]]  # In the order of their elements.

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Pending":
        return cls(name, tensor.dtype, tensor.shape, lambda: [tensor])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_shards(folder: Path, layers: Iterable[Sequence[Pending]], largest: int, stem: str = STEM) -> None:
    """A layer's tensors stay in one file, which passes `largest` bytes only if that layer alone does."""
    shards: list[list[Pending]] = [[]]
    room = largest
    for layer in layers:
        size = sum(tensor.nbytes for tensor in layer)
        if shards[-1] and (size > room or len(shards[-1]) + len(layer) > _MOST_IN_A_FILE):
            shards, room = [*shards, []], largest
        shards[-1] += layer
        room -= size
    single, index = file_names(stem)
    if len(shards) == 1:
        return write_file(folder / single, shards[0])
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        write_file(folder / name, shard)
        weight_map |= {tensor.name: name for tensor in shard}
    total = sum(tensor.nbytes for shard in shards for tensor in shard)
    write_json(folder / index, {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_json(file: Path, document: dict[str, Any]) -> None:
    file.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def write_file(path: Path, tensors: Sequence[Pending], **metadata: str) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: (-tensor.dtype.itemsize, tensor.name)):  # Keeps each aligned.
        if tensor.dtype not in _DTYPE_NAMES:
            raise CheckpointError(f"{tensor.name} is {tensor.dtype}, which a safetensors file cannot hold")
        start, end = end, end + tensor.nbytes
        dtype, shape = _DTYPE_NAMES[tensor.dtype], list(tensor.shape)
        header[tensor.name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for tensor in tensors:
            file.seek(_LENGTH_BYTES + len(text) + header[tensor.name]["data_offsets"][0])
            for piece in tensor.pieces():
                if piece.numel():
                    file.write(piece.detach().contiguous().cpu().view(-1).view(torch.uint8).numpy().data)
