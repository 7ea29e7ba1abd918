"""safetensors files: a header of JSON, and then each tensor's bytes.

They are read and written a piece at a time, not mapped, so that memory holds only what the caller keeps.
"""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, NoReturn

import torch

from .documents import LARGEST_INDEX, CheckpointError, JsonObject, parse_json, read_json, shortened, size_of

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
_LENGTH_BYTES = 8
_MOST_DIMENSIONS = 16


class Stored(NamedTuple):
    """A tensor in a file."""

    file: Path
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        return self._replace(shape=(math.prod(self.shape),)).read_span(0, 0, math.prod(self.shape)).view(self.shape)

    def read_span(self, dim: int, start: int, length: int) -> torch.Tensor:
        """The arguments are those of `narrow`. No other bytes are read."""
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


def shard_names(index: JsonObject) -> dict[str, str]:
    """The index names each tensor's file, which must lie inside the folder."""
    weight_map = index.get("weight_map", dict)
    for tensor, shard in weight_map.items():
        if not isinstance(shard, str):
            index.fail(f"the file of {tensor} must be a string; got {shortened(shard)}")
    for shard, tensor in {shard: tensor for tensor, shard in weight_map.items()}.items():
        path = PureWindowsPath(shard)  # It knows both kinds of slash, and drives.
        if path.anchor or ".." in path.parts or "\0" in shard or not path.parts or len(shard) > 255:
            index.fail(f"{tensor} is said to be in {shortened(shard)}, which is no file inside this folder")
    return weight_map


def read_headers(folder: Path) -> tuple[dict[str, Stored], dict[str, Any]]:
    """Every tensor of a folder, and its files' metadata. As in transformers, a single file comes before an index."""
    if (folder / SINGLE_FILE).exists():
        return _read_header(folder / SINGLE_FILE)
    if not (folder / INDEX_FILE).exists():
        is_pickled = any(file.suffix in (".bin", ".pt", ".pth") for file in folder.iterdir())
        advice = "; its pickled weights are never opened, so save them as safetensors" if is_pickled else ""
        raise CheckpointError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}{advice}")
    index = read_json(folder / INDEX_FILE, LARGEST_INDEX)
    tensors, headers = {}, {}
    metadata: dict[str, Any] = {}
    for name, shard in shard_names(index).items():
        if shard not in headers:
            if not (folder / shard).exists():
                raise CheckpointError(f"{folder / shard} is missing, and should hold {name}; fetch it again")
            headers[shard], notes = _read_header(folder / shard)
            metadata |= notes
        if name not in headers[shard]:
            raise CheckpointError(f"{folder / shard} lacks {name}, which {INDEX_FILE} places there")
        tensors[name] = headers[shard][name]
    # transformers also loads what the index does not list.
    return {name: stored for header in headers.values() for name, stored in header.items()} | tensors, metadata


def _read_header(path: Path) -> tuple[dict[str, Stored], dict[str, Any]]:
    size = size_of(path)
    with path.open("rb") as file:
        opening = file.read(_LENGTH_BYTES)
        data_start = _LENGTH_BYTES + int.from_bytes(opening, "little")
        if opening == b"version ":
            raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")
        if data_start > size:
            raise CheckpointError(f"{path} is truncated inside its header, or is no safetensors file; fetch it again")
        if data_start > LARGEST_INDEX:
            raise CheckpointError(f"{path} has a header past the limit of {LARGEST_INDEX >> 20} MiB")
        header = parse_json(file.read(data_start - _LENGTH_BYTES), f"The header of {path}")
    names = [name for name in header.fields if name != "__metadata__"]
    tensors, end = [_described(path, name, header.child(name), data_start) for name in names], data_start
    for stored in sorted(tensors, key=lambda stored: (stored.start, stored.nbytes)):
        if stored.start < end:
            stored.fail("overlaps another tensor; the file is damaged")
        if (end := stored.start + stored.nbytes) > size:
            stored.fail(f"ends at byte {end}, but the file is truncated at {size}; fetch it again")
    return {stored.name: stored for stored in tensors}, header.get("__metadata__", dict, {})


def _described(path: Path, name: str, entry: JsonObject, data_start: int) -> Stored:
    dtype, shape, offsets = entry.get("dtype", str), entry.get("shape", list), entry.get("data_offsets", list)
    if dtype not in _DTYPES:
        entry.fail(f"f8sub cannot read the dtype {shortened(dtype)}")
    are_counts = all(type(count) is int and 0 <= count < 1 << 48 for count in (*shape, *offsets))
    if not are_counts or len(offsets) != 2 or len(shape) > _MOST_DIMENSIONS:
        entry.fail(f"shape {shortened(shape)} at {shortened(offsets)} is not valid; the file is damaged")
    stored = Stored(path, name, _DTYPES[dtype], tuple(shape), data_start + offsets[0])
    if stored.nbytes != offsets[1] - offsets[0]:
        stored.fail(f"has {offsets[1] - offsets[0]} bytes, but {dtype} of shape {shape} takes {stored.nbytes}")
    return stored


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


def write_shards(folder: Path, layers: Iterable[Sequence[Pending]], largest: int) -> None:
    """A layer's tensors stay in one file, which passes `largest` bytes only if that layer alone does."""
    shards: list[list[Pending]] = [[]]
    room = largest
    for layer in layers:
        size = sum(tensor.nbytes for tensor in layer)
        if size > room and shards[-1]:
            shards, room = [*shards, []], largest
        shards[-1] += layer
        room -= size
    if len(shards) == 1:
        return _write_file(folder / SINGLE_FILE, shards[0])
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_file(folder / name, shard)
        weight_map |= {tensor.name: name for tensor in shard}
    total = sum(tensor.nbytes for shard in shards for tensor in shard)
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_json(file: Path, document: dict[str, Any]) -> None:
    file.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _write_file(path: Path, tensors: Sequence[Pending]) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: (-tensor.dtype.itemsize, tensor.name)):  # Keeps each aligned.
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
