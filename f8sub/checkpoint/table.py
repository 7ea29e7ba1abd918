"""Stored tensors as columns, since half a million of them take too long to handle one by one."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from .columns import concatenated, numbered, renumbered
from .tensor_files import Stored

Form = tuple[torch.dtype, tuple[int, ...], bool]  # The dtype, shape and `is_transposed` of a `Stored`.


class TensorTable(NamedTuple):
    """Each tensor is a row. Its file and its form are indices into short lists."""

    names: list[str]
    starts: np.ndarray
    file_ids: np.ndarray
    form_ids: np.ndarray
    files: list[Path]
    forms: list[Form]

    @classmethod
    def of(cls, tensors: Collection[Stored]) -> "TensorTable":
        files, file_ids = numbered(map(attrgetter("file"), tensors))
        forms, form_ids = numbered(map(attrgetter("dtype", "shape", "is_transposed"), tensors))
        starts = np.fromiter(map(attrgetter("start"), tensors), np.int64)
        return cls(list(map(attrgetter("name"), tensors)), starts, file_ids, form_ids, files, forms)

    @classmethod
    def of_files(cls, tables: Sequence["TensorTable"]) -> "TensorTable":
        """Join tables of one file each."""
        names, starts = list(chain.from_iterable(t.names for t in tables)), concatenated(t.starts for t in tables)
        file_ids = np.arange(len(tables)).repeat([len(table.names) for table in tables])
        forms, form_ids = renumbered([(table.forms, table.form_ids) for table in tables])
        return cls(names, starts, file_ids, form_ids, [table.files[0] for table in tables], forms)

    def names_at(self, rows: np.ndarray) -> Iterator[str]:
        return map(self.names.__getitem__, rows.data)

    def where(self, test: Callable[[torch.dtype, tuple[int, ...]], bool]) -> np.ndarray:
        """For each row, whether its dtype and shape pass the test."""
        return np.array([test(dtype, shape) for dtype, shape, _ in self.forms], bool)[self.form_ids]

    def only(self, rows: np.ndarray) -> "TensorTable":
        names = list(self.names_at(rows))
        return TensorTable(names, self.starts[rows], self.file_ids[rows], self.form_ids[rows], self.files, self.forms)

    def by_name(self) -> dict[str, Stored]:
        files, forms = map(self.files.__getitem__, self.file_ids.data), map(self.forms.__getitem__, self.form_ids.data)
        rows = zip(self.names, self.starts.tolist(), files, forms, strict=True)
        return {name: Stored(file, name, form[0], form[1], start, form[2]) for name, start, file, form in rows}

    def nbytes(self) -> np.ndarray:
        return np.array([math.prod(shape) * dtype.itemsize for dtype, shape, _ in self.forms], np.int64)[self.form_ids]
