"""Python objects as columns of integers, which numpy can sort and compare many times as fast."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

_Key = TypeVar("_Key", bound=Hashable)


def hashed(texts: Iterable[Hashable]) -> np.ndarray:
    """Python hashes text to 64 bits under a secret key, so a name is taken for a given other one once in 10**19."""
    return np.fromiter(map(hash, texts), np.int64)


def numbered(keys: Iterable[_Key]) -> tuple[list[_Key], np.ndarray]:
    """The different keys in the order of their first appearance, and all keys as indices into those."""
    numbers: dict[_Key, int] = defaultdict(itertools.count().__next__)
    column = np.fromiter(map(numbers.__getitem__, keys), np.int64)
    return list(numbers), column


def renumbered(columns: Sequence[tuple[list[_Key], np.ndarray]]) -> tuple[list[_Key], np.ndarray]:
    """Join several results of `numbered` into one."""
    joined, numbers = numbered(itertools.chain.from_iterable(keys for keys, _ in columns))
    firsts = itertools.accumulate((len(keys) for keys, _ in columns), initial=0)
    return joined, concatenated(numbers[first + ids] for first, (_, ids) in zip(firsts, columns, strict=False))


def concatenated(columns: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *columns])


def is_among(column: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`np.isin` would sort the column, where the low bits of a hash rule out nearly all of its rows."""
    has_bits = np.zeros(1 << 16, bool)
    has_bits[values.astype(np.uint16)] = True
    is_found = has_bits[column.astype(np.uint16)]
    is_found[is_found] = np.isin(column[is_found], values)
    return is_found


def first_equal(column: np.ndarray) -> np.ndarray:
    """For each row, the first row with the same value. `np.unique` takes several times as long, as it sorts stably."""
    order = np.argsort(column)
    starts = np.flatnonzero(np.diff(ordered := column[order], prepend=~ordered[:1]))
    firsts = np.empty_like(order)
    firsts[order] = np.minimum.reduceat(order, starts).repeat(np.diff(starts, append=len(order)))
    return firsts


def are_first(firsts: np.ndarray) -> np.ndarray:
    """For a result of `first_equal`, whether each row is the first with its value."""
    return firsts == np.arange(len(firsts))
