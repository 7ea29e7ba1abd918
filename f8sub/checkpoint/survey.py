"""A folder's layout from a sample of its modules, since the largest has 250,000 that are alike but for their names."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import islice, repeat
from operator import itemgetter

import numpy as np

from ..core.formats import FORMATS
from . import limits
from .budget import Budget
from .columns import are_first, concatenated, first_equal, hashed, is_among, numbered
from .dialects.base import Dialect
from .documents import without_collecting
from .layout import ATTENTION_CHILDREN, ATTENTION_LEAVES, WEIGHT_LEAVES, Layout, StoredModule, plain_name
from .patterns import without_expert
from .stacks import unstacked_table
from .table import TensorTable

_BY_NAME = "the layers whose schemes go by their names"
_BATCH = 1024  # Names that are split at a time, so that their parts stay in the cache.


class Survey:
    """A tensor's name is its owner's, a dot and a leaf. The first of the owners that are alike stands in for them all.

    Owners are alike if their leaves have the same forms, their names end in the same part, and the dialect makes the
    same choice for them. Those that may make up an attention module depend on each other, so each stands for itself.

    Attributes:
        table: The folder's tensors, with stacks of experts taken apart.
    """

    def __init__(self, table: TensorTable, dialect: Dialect, model_type: str, budget: Budget) -> None:
        self.table = table = unstacked_table(table, dialect.has_blocks, budget)
        self._dialect, self._model_type = dialect, model_type
        self._owners, self._leaves = _hashed_halves(table.names)
        head_of = first_equal(self._owners)  # An owner goes by its head, which is the row of its first tensor.
        self._heads = heads = np.flatnonzero(are_first(head_of))
        budget.spend(len(heads) * limits.PER_MODULE, "its modules")
        parents, children = _hashed_halves(self._owner_names(heads))

        # Sums and odd multiples of hashes are hashes too, and the sum does not depend on the order of the leaves.
        forms = hashed(map(str, range(len(table.forms)))) | 1
        contents = np.zeros_like(head_of)
        choices = self._choices(head_of, parents, children, budget)
        np.add.at(contents, head_of, self._leaves * forms[table.form_ids] + choices)
        likeness = np.where(self._may_be_attention(parents, children), heads, contents[heads] * (children | 1))
        stand_in_of = np.zeros_like(head_of)
        stand_in_of[heads] = heads[first_equal(likeness)]

        self._stand_ins = stand_in_of[head_of]  # For each row, the head of its owner's stand-in.
        self._sampled = np.flatnonzero(self._stand_ins == head_of)
        budget.spend(len(self._sampled) * limits.PER_SAMPLED_TENSOR, "its attention and its different kinds of module")

    @cached_property
    @without_collecting()
    def sample(self) -> Layout:
        """The layout of the stand-ins, which fails if that of the whole folder would."""
        return self._layout_of(self._sampled)

    def modules(self) -> dict[str, StoredModule]:
        """For each quantized module, one with the same scheme, orientation, dtypes and shapes."""
        sampled = np.intersect1d(self._heads, self._sampled, assume_unique=True)
        by_head = dict(zip(sampled.tolist(), map(self.sample.firsts.get, self._owner_names(sampled)), strict=True))
        found = zip(self._owner_names(self._heads), map(by_head.get, self._stand_ins[self._heads].data), strict=True)
        return {name: module for name, module in found if module and module.weight} | self.sample.firsts

    def counts(self) -> dict[str, int]:
        """How many owners each one in the sample stands for."""
        heads, counts = np.unique(self._stand_ins[self._heads], return_counts=True)
        return dict(zip(self._owner_names(heads), counts.tolist(), strict=True))

    def is_like(self, names: Collection[str]) -> np.ndarray:
        """For each row, whether it is one of these tensors of the sample, or one that they stand in for."""
        rows = self._sampled[np.array([name in names for name in self.table.names_at(self._sampled)], bool)]
        roles = self._stand_ins + self._leaves
        return is_among(roles, roles[rows])

    def dense(self) -> TensorTable:
        """The tensors that belong to no quantized module."""
        table = self.table.only(np.flatnonzero(self.is_like({stored.name for stored in self.sample.dense.values()})))
        return table._replace(names=list(map(plain_name, table.names)))

    def stand_in(self, name: str) -> str:
        """What the sample has in a tensor's place, if there is such a tensor."""
        if not len(rows := self._unsampled_beside(name)):
            return name
        return f"{next(self._owner_names(self._stand_ins[rows]))}.{name.rpartition('.')[2]}"

    def layout_with(self, name: str) -> Layout:
        """A layout that has this very tensor, if there is one."""
        return self._layout_of(rows) if len(rows := self._unsampled_beside(name)) else self.sample

    def _unsampled_beside(self, name: str) -> np.ndarray:
        """The rows of the name's owner, or none if that is a stand-in."""
        owner, (hashes, order) = hash(name.rpartition(".")[0]), self._by_owner
        rows = np.sort(order[hashes.searchsorted(owner) : hashes.searchsorted(owner, "right")])
        return rows if len(rows) and self._stand_ins[rows[0]] != rows[0] else rows[:0]

    @cached_property
    def _by_owner(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self._owners)
        return self._owners[order], order

    def _layout_of(self, rows: np.ndarray) -> Layout:
        return Layout(self.table.only(rows).by_name(), self._dialect, lambda name: None, self._model_type)

    def _owner_names(self, rows: np.ndarray) -> Iterator[str]:
        return map(itemgetter(0), map(str.rpartition, self.table.names_at(rows), repeat(".")))

    def _choices(self, head_of: np.ndarray, parents: np.ndarray, children: np.ndarray, budget: Budget) -> np.ndarray:
        """The row of each layer's weight gets the number of the dialect's choice for that layer."""
        table, dialect = self.table, self._dialect
        is_matrix = table.where(lambda dtype, shape: len(shape) == 2) & is_among(self._leaves, hashed(WEIGHT_LEAVES))
        is_float8 = table.where(lambda dtype, shape: dtype in FORMATS)
        choices = np.zeros_like(self._leaves)
        for is_asked, choice in (
            (is_float8 & (not dialect.is_uniform), dialect.float8_choice),
            (~is_float8 & dialect.has_dense_schemes, dialect.dense_choice),
        ):
            rows = np.flatnonzero(is_matrix & is_asked)
            firsts = np.arange(len(rows))
            if not dialect.tells_experts_apart:
                owners = self._heads.searchsorted(head_of[rows])
                firsts = first_equal(self._without_experts(rows, parents[owners], budget) * 3 + children[owners])
            asked = np.flatnonzero(are_first(firsts))
            budget.spend(len(asked) * limits.PER_CHOICE, _BY_NAME)
            choices[rows[asked]] = numbered(map(choice, self._owner_names(rows[asked])))[1]
            choices[rows] = choices[rows[firsts]]
        return choices

    def _without_experts(self, rows: np.ndarray, parents: np.ndarray, budget: Budget) -> np.ndarray:
        """A hash of each row's parent, which is the same for the experts of a layer."""
        firsts = first_equal(parents)
        different, hashes = np.flatnonzero(are_first(firsts)), np.zeros_like(parents)
        budget.spend(len(different) * limits.PER_PARENT, _BY_NAME)
        hashes[different] = hashed(
            without_expert(name.rpartition(".")[0]) for name in self._owner_names(rows[different])
        )
        return hashes[firsts]

    def _may_be_attention(self, parents: np.ndarray, children: np.ndarray) -> np.ndarray:
        """For each owner, whether it or its parent might have scales for attention. The model itself counts too."""
        owners, with_scales = self._owners[self._heads], self._owners[is_among(self._leaves, hashed(ATTENTION_LEAVES))]
        is_marked = is_among(owners, with_scales) | is_among(children, hashed(ATTENTION_CHILDREN))
        around = concatenated([owners[is_marked], parents[is_marked], hashed([""])])
        return is_among(owners, around) | is_among(parents, around)


def _hashed_halves(names: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """What stands before the last dot of each name, and what after it."""
    splits, befores, afters = map(str.rpartition, names, repeat(".")), [], []
    while batch := list(islice(splits, _BATCH)):
        befores.append(hashed(map(itemgetter(0), batch)))
        afters.append(hashed(map(itemgetter(2), batch)))
    return concatenated(befores), concatenated(afters)
