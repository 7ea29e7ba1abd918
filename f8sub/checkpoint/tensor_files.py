"""safetensors files: a header of JSON, and then each tensor's bytes.

They are read and written a piece at a time, not mapped, so that memory holds only what the caller keeps.
"""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from . import limits
from .documents import CheckpointError

STEM, DIFFUSERS_STEM = "model", "diffusion_pytorch_model"  # Of the names of a folder's files.
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"

DTYPES = {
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
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
LENGTH_BYTES = 8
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


def file_names(stem: str) -> tuple[str, str]:
    """The names of a folder's single file, and of the index that it has instead if there are several."""
    return f"{stem}.safetensors", f"{stem}.safetensors.index.json"


def goes_by_index(folder: Path, stem: str) -> bool:
    """Where an earlier model left its files behind, diffusers takes the index, and transformers the single file."""
    single, index = file_names(stem)
    return (folder / index).exists() and (stem == DIFFUSERS_STEM or not (folder / single).exists())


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
        file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
        for tensor in tensors:
            file.seek(LENGTH_BYTES + len(text) + header[tensor.name]["data_offsets"][0])
            for piece in tensor.pieces():
                if piece.numel():
                    file.write(piece.detach().contiguous().cpu().view(-1).view(torch.uint8).numpy().data)
