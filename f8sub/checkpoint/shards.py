"""All the safetensors files of a folder."""

from pathlib import Path

from . import limits
from .budget import Budget
from .documents import CheckpointError
from .headers import header_length, read_header
from .index import Index
from .table import TensorTable
from .tensor_files import file_names, goes_by_index


def read_headers(folder: Path, stem: str, budget: Budget) -> tuple[TensorTable, dict[str, str]]:
    """Every tensor of a folder, and its files' metadata."""
    single, listing = file_names(stem)
    if not goes_by_index(folder, stem):
        if not (folder / single).exists():
            raise CheckpointError(f"{folder} has neither {single} nor {listing}{_advice_on_other_weights(folder)}")
        return read_header(folder / single, budget)
    index = Index(folder / listing, budget)
    files = [folder / shard for shard in index.shards]
    for file, shard in zip(files, index.shards, strict=True):
        if not file.exists():
            raise CheckpointError(f"{file} is missing, and should hold {index.first_in(shard)}; fetch it again")
    if sum(map(header_length, files)) > limits.LARGEST_HEADERS:
        raise CheckpointError(f"The headers in {folder} are past the limit of {limits.LARGEST_HEADERS >> 20} MiB")
    tables: list[TensorTable] = []
    metadata: dict[str, str] = {}
    entries = 0
    for file in files:
        table, notes = read_header(file, budget)
        if (entries := entries + len(table.names) + len(notes)) > limits.MOST_TENSORS:
            raise CheckpointError(f"{folder} is past the limit of {limits.MOST_TENSORS:,} tensors and metadata entries")
        tables.append(table)
        metadata |= notes
    return index.without_stale(TensorTable.of_files(tables)), metadata


def _advice_on_other_weights(folder: Path) -> str:
    if any(folder.glob("consolidated*.safetensors")):
        return "; its weights are in Mistral's own layout, so convert them to that of transformers"
    if any(file.suffix in (".bin", ".pt", ".pth") for file in folder.iterdir()):
        return "; its pickled weights are never opened, so save them as safetensors"
    return ""
