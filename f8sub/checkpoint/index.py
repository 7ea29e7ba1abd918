"""The index of a folder with several safetensors files, which says where each tensor is."""

from collections.abc import Iterator
from itertools import chain, compress, islice
from pathlib import Path, PureWindowsPath
from typing import NoReturn

import numpy as np

from . import limits
from .budget import Budget
from .columns import concatenated, hashed, numbered, renumbered, run_starts
from .documents import CheckpointError, parse_json, read_utf8, shortened
from .table import TensorTable

_PIECE = 1 << 17  # Bytes that are parsed at a time. One dict of all the names would be twice as slow to fill.


class Index:
    """It keeps only the hashes of the names. Of a name that is listed twice, the last entry counts, as in transformers.

    Attributes:
        shards: The files that it names, which all lie inside the folder.
    """

    def __init__(self, file: Path, budget: Budget) -> None:
        self._file, self._budget, self._text = file, budget, read_utf8(file, limits.LARGEST_INDEX)
        budget.spend_on_listing(self._text, str(file))
        hashes, places = [], []
        for piece in self._pieces():
            hashes.append(hashed(piece))
            places.append(numbered(piece.values()))
            self._check_count(len(places[-1][0]), "files", limits.MOST_SHARDS)
            budget.spend(len(places[-1][0]) * limits.PER_INDEX_RUN, "the list of its tensors")
        self._hashes, self._entries = _last_of_each(concatenated(hashes))
        shards, shard_ids = renumbered(places)
        is_used = np.bincount(shard_ids[self._entries], minlength=len(shards)) > 0
        self.shards, self._shard_ids = list(compress(shards, is_used)), (is_used.cumsum() - 1)[shard_ids[self._entries]]
        self._check_count(len(self._hashes), "tensors", limits.MOST_TENSORS)
        self._check_count(len(self.shards), "files", limits.MOST_SHARDS)
        budget.spend(len(self.shards) * limits.PER_FILE, "its files")
        for shard in self.shards:
            if not _is_inside(shard):
                where = f"is said to be in {shortened(shard)}, which is no file inside this folder"
                raise CheckpointError(f"{file}: {self.first_in(shard)} {where}")

    def first_in(self, shard: str) -> str:
        return self._first_of(self._shard_ids == self.shards.index(shard))

    def placed(self, table: TensorTable) -> TensorTable:
        """The table's files are the shards. transformers also loads what the index does not list."""
        hashes = hashed(table.names)
        rows = np.argsort(hashes)  # A search is several times as fast for sorted values.
        found = np.searchsorted(self._hashes, hashes[rows]).clip(max=len(self._hashes) - 1)
        is_listed = self._hashes[found] == hashes[rows]
        is_placed = is_listed & (self._shard_ids[found] == table.file_ids[rows])
        if (is_lacking := np.bincount(found[is_placed], minlength=len(self._hashes)) == 0).any():
            shard = self._shard_ids[is_lacking].min()
            name = self._first_of(is_lacking & (self._shard_ids == shard))
            raise CheckpointError(f"{table.files[shard]} lacks {name}, which {self._file.name} places there")
        kept = rows[is_placed | ~is_listed]
        for position in np.flatnonzero(np.diff(hashes[kept]) == 0):
            first, second = sorted(kept[position : position + 2])
            if (name := table.names[first]) == table.names[second]:
                one, other = (table.files[table.file_ids[row]] for row in (first, second))
                raise CheckpointError(
                    f"{other}: {name} is also in {one.name}, and {self._file.name} does not say which counts"
                )
        return table if len(kept) == len(rows) else table.only(np.sort(kept))

    def _first_of(self, is_wanted: np.ndarray) -> str:
        return next(islice(chain.from_iterable(self._pieces()), self._entries[is_wanted].min(), None))

    def _pieces(self) -> Iterator[dict[str, str]]:
        """The text is cut after a string and a comma. A cut inside a name does not parse, so a later one is tried."""
        from . import schemas

        try:
            entries = memoryview(schemas.INDEX.decode(self._text).weight_map)
        except schemas.ERRORS as error:
            self._refuse(str(error))
        start, size = 1, _PIECE
        while start < len(entries):
            cut = schemas.BETWEEN_ENTRIES.search(entries, start + size)
            stop = cut.end() - 1 if cut else len(entries) - 1
            try:
                yield schemas.PLACES.decode(b"".join([entries[:1], entries[start:stop], b"}"]))
                start, size = stop + 1, _PIECE
            except schemas.ERRORS as error:
                if not cut:
                    self._refuse(str(error))
                self._budget.spend((size := 2 * (stop - start)) * limits.PER_WIDE_BYTE, "the list of its tensors")

    def _refuse(self, cause: str) -> NoReturn:
        index = parse_json(self._text, str(self._file))
        for tensor, shard in index.get("weight_map", dict).items():
            if not isinstance(shard, str):
                index.fail(f"the file of {tensor} must be a string; got {shortened(shard)}")
        index.fail(cause)

    def _check_count(self, count: int, what: str, limit: int) -> None:
        if count > limit:
            raise CheckpointError(f"{self._file} is past the limit of {limit:,} {what}")


def _last_of_each(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The different hashes in order, and where each stands last."""
    order = np.argsort(hashes)
    ordered = hashes[order]
    starts = run_starts(ordered)
    return ordered[starts], np.maximum.reduceat(order, starts)


def _is_inside(shard: str) -> bool:
    if len(shard.encode()) > 255 or not shard.isprintable():
        return False
    path = PureWindowsPath(shard)  # It knows both kinds of slash, and drives.
    return bool(path.parts) and not path.anchor and ".." not in path.parts
