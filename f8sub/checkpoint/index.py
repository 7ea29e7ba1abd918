"""The index of a folder with several safetensors files, which says where each tensor is."""

import re
from collections.abc import Iterator
from itertools import chain, compress, islice
from pathlib import Path, PureWindowsPath

import numpy as np

from . import limits
from .budget import LISTING, Budget
from .columns import are_first, concatenated, first_equal, hashed, is_among, numbered, renumbered
from .documents import CheckpointError, read_utf8, shortened
from .table import TensorTable

_BETWEEN_ENTRIES = re.compile(rb'"\s*,')
_PIECE = 1 << 17  # Bytes that are parsed at a time. One dict of all the names would be twice as slow to fill.


class Index:
    """It keeps only the hashes of the names. Of a name that is listed twice, the last entry counts, as in transformers.

    Attributes:
        shards: The files that it names, which all lie inside the folder.
    """

    def __init__(self, file: Path, budget: Budget) -> None:
        self._file, self._budget, self._text = file, budget, read_utf8(file, limits.LARGEST_INDEX)
        budget.spend_on_listing(self._text)
        hashes, places, count = [], [], 0
        for piece in self._pieces():
            hashes.append(hashed(piece))
            places.append(numbered(piece.values()))
            self._check_count(count := count + len(piece), "tensors", limits.MOST_TENSORS)
            self._check_count(len(places[-1][0]), "files", limits.MOST_SHARDS)
            budget.spend(len(piece) * limits.PER_INDEX_VALUE + len(places[-1][0]) * limits.PER_FILE_IN_PIECE, LISTING)
        self._entries = _last_of_each(all_hashes := concatenated(hashes))
        shards, shard_ids = renumbered(places)
        self._hashes, shard_ids = all_hashes[self._entries], shard_ids[self._entries]
        is_used = np.bincount(shard_ids, minlength=len(shards)) > 0
        self.shards, self._shard_ids = list(compress(shards, is_used)), (is_used.cumsum() - 1)[shard_ids]
        self._check_count(len(self.shards), "files", limits.MOST_SHARDS)
        budget.spend(len(self.shards) * limits.PER_FILE, "its files")
        for shard in self.shards:
            if not _is_inside(shard):
                where = f"is said to be in {shortened(shard)}, which is no file inside this folder"
                raise CheckpointError(f"{file}: {self.first_in(shard)} {where}")

    def first_in(self, shard: str) -> str:
        return self._first_of(self._shard_ids == self.shards.index(shard))

    def without_stale(self, table: TensorTable) -> TensorTable:
        """Drop copies that lie in another file than the listed one. As in transformers, what is not listed stays."""
        hashes = hashed(table.names)
        listed, stored = self._hashes + self._shard_ids, hashes + table.file_ids  # Each is a hash of name and place.
        if np.array_equal(np.sort(listed), np.sort(stored)):
            return table
        self._budget.spend(len(stored) * limits.PER_COMPARED_PLACE, "an index that differs from its files")
        if (is_lacking := _is_absent(listed, stored)).any():
            shard = self._shard_ids[is_lacking].min()
            name = self._first_of(is_lacking & (self._shard_ids == shard))
            raise CheckpointError(f"{table.files[shard]} lacks {name}, which {self._file.name} places there")
        others = np.flatnonzero(_is_absent(stored, listed))
        self._budget.spend(len(others) * limits.PER_UNLISTED, "an index that differs from its files")
        is_stale = ~_is_absent(hashes[others], self._hashes)
        unlisted = others[~is_stale]
        firsts = unlisted[first_equal(hashes[unlisted])]
        for first, second in zip(firsts[firsts != unlisted], unlisted[firsts != unlisted], strict=True):
            if (name := table.names[first]) == table.names[second]:
                one, other = (table.files[table.file_ids[row]] for row in (first, second))
                raise CheckpointError(
                    f"{other}: {name} is also in {one.name}, and {self._file.name} does not say which counts"
                )
        return table.only(np.delete(np.arange(len(stored)), others[is_stale])) if is_stale.any() else table

    def _first_of(self, is_wanted: np.ndarray) -> str:
        return next(islice(chain.from_iterable(self._pieces()), self._entries[is_wanted].min(), None))

    def _pieces(self) -> Iterator[dict[str, str]]:
        """The text is cut after a string and a comma. A cut inside a name does not parse, so a later one is tried."""
        from . import schemas

        try:
            entries = memoryview(schemas.INDEX.decode(self._text).weight_map)
        except schemas.ERRORS as error:
            yield self._with_json(str(error))  # That also takes NaN.
            return
        if entries[:1] != b"{":
            raise CheckpointError(f"{self._file}: weight_map must be an object")
        start, size = 1, _PIECE
        while start < len(entries):
            cut = _BETWEEN_ENTRIES.search(entries, start + size)
            stop = cut.end() - 1 if cut else len(entries) - 1
            text = b"".join([b"{", entries[start:stop], b"}"])
            if len(text) > 2 * _PIECE:  # This is a later cut, and short entries in a large dict are slow.
                self._budget.spend(len(text) * limits.PER_LONG_PIECE_BYTE, LISTING)
            try:
                piece = schemas.PLACES.decode(text)
            except schemas.ERRORS as error:
                if not cut or isinstance(error, schemas.ValidationError):
                    self._with_json(str(error))
                    raise CheckpointError(f"{self._file} is not valid: {error}") from error
                size = 2 * (stop - start)
                continue
            yield piece
            start, size = stop + 1, _PIECE

    def _with_json(self, cause: str) -> dict[str, str]:
        """`json` is slower than msgspec, but its errors tell more."""
        if not self._budget.covers_parsing(self._text, str(self._file)):
            raise CheckpointError(f"{self._file} is not valid: {cause}")
        index = self._budget.parse_settings(self._text, str(self._file))
        weight_map: dict[str, str] = index.get("weight_map", dict)
        for tensor, shard in weight_map.items():
            if not isinstance(shard, str):
                index.fail(f"the file of {tensor} must be a string; got {shortened(shard)}")
        return weight_map

    def _check_count(self, count: int, what: str, limit: int) -> None:
        if count > limit:
            raise CheckpointError(f"{self._file} is past the limit of {limit:,} {what}")


def _last_of_each(hashes: np.ndarray) -> np.ndarray:
    """The rows whose hash does not come again."""
    rows = np.arange(len(hashes))
    return rows if np.diff(np.sort(hashes)).all() else rows[are_first(first_equal(hashes[::-1]))[::-1]]


def _is_absent(column: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A search is several times as fast for sorted rows."""
    rows, values = np.sort(column), np.sort(values)
    is_absent = values.searchsorted(rows) == values.searchsorted(rows, "right")
    return is_among(column, rows[is_absent])


def _is_inside(shard: str) -> bool:
    if not shard.isprintable() or len(shard.encode()) > 255:
        return False
    path = PureWindowsPath(shard)  # It knows both kinds of slash, and drives.
    return bool(path.parts) and not path.anchor and ".." not in path.parts
