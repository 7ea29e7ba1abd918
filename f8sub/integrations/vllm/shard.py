"""One rank's part of a float8 weight: its grid, and its scales from those of whole matrices.

Scales are first repeated for every row, so that they can be cut and joined just as the codes are.
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...checkpoint.documents import CheckpointError
from ...core import numerics
from ...core.grid import WHOLE, Axis, Grid
from ...core.scheme import activation_of, axes_of, rule_of
from ...ops.gemm.description import make_recipe, why_x_stays_dense
from .incoming import Scales
from .sources import Source

_UNSET = -1.0  # No scale is negative.
_DUMMY_SCALE = 2.0**-12


class Span(NamedTuple):
    """This rank's part of a dimension."""

    start: int
    length: int
    total: int

    def of(self, whole: Tensor, dim: int) -> Tensor:
        return whole.narrow(dim, self.start, self.length)

    def cut(self, axis: Axis) -> tuple[Axis, slice]:
        own, cells = axis.cut(self.total, self.start, self.length, 1)
        return own.geometry, cells


class Shard:
    """The rank holds `heights` rows of the sections, such as q, k and v. With `is_cut`, other ranks hold others."""

    def __init__(self, source: Source, heights: Sequence[int], is_cut: bool, columns: Span) -> None:
        self.source, self.spec, self.columns = source, source.specs["weight"], columns
        self.shape = sum(heights), columns.length
        self._whole_rows, whole_k = axes_of(self.spec, "weight")
        k, self._k_cells = columns.cut(whole_k)
        self.grid = Grid((_row_axis(self._whole_rows, heights, is_cut), k)).with_k(1)
        self._cast = activation_of(source.specs["input"]) if "input" in source.specs else None
        is_static = self._cast is not None and self._cast.is_static
        self._static = columns.cut(Axis(self._cast.k_block)) if self._cast and is_static else None

    def recipe(self, dtype: torch.dtype) -> str:
        if self._cast is not None and (cause := why_x_stays_dense(self.grid.axes[1], self._cast)):
            warnings.warn(f"With {self.shape[1]} columns a rank, some layers run weight-only: {cause}", stacklevel=1)
        static_grid = None if self._static is None else Grid(self._static[:1])
        return make_recipe(self.grid.axes, None, self._cast, self.source.mm_config, dtype, static_grid, None).to_text()

    def blank_rows(self, *experts: int, is_dummy: bool) -> Tensor:
        """The caller fills this with its parts of each `by_row`, and gives it to `cell_scale`."""
        shape = *experts, self.shape[0], self.grid.axes[1].cells(self.shape[1])
        return torch.full(shape, _DUMMY_SCALE if is_dummy else _UNSET, dtype=torch.float32, device="cpu")

    def by_row(self, scales: Scales) -> Tensor:
        """Every row of a whole matrix gets the scales of this rank's columns."""
        cells = scales.weight.float().reshape(self._whole_rows.cells(scales.rows), -1)[:, self._k_cells]
        return numerics.regrid(cells, (scales.rows, cells.shape[1]), (self._whole_rows, Axis(1)), [Axis(1)] * 2)

    def cell_scale(self, by_row: Tensor) -> Tensor:
        """Rows of padding have the scale 0."""
        if (by_row == _UNSET).any():
            raise CheckpointError(
                f"{self.source.name} was not loaded whole. Either the files lack it, or vLLM fills it in a way of its "
                "own, as for some recurrent layers and sharded formats; then serve it without --quantization f8sub."
            )
        per_row = [Axis(1)] * by_row.dim()
        blocks = [*per_row[:-2], self.grid.axes[0], Axis(1)]
        scale = numerics.regrid(by_row, by_row.shape, per_row, blocks)
        if not ((numerics.spread(scale, by_row.shape, blocks) == by_row) | (by_row == 0)).all():
            self.source.refuse("is cut by vLLM at rows that its sizes do not show")
        return scale.to(rule_of(self.spec).scale_dtype).contiguous()

    def static_scale(self, sections: Iterable[Scales]) -> Tensor | None:
        """The sections meet the same input, so a calibration gives them the same scale. A dummy load has none."""
        if self._static is None:
            return None
        axis, cells = self._static
        given = [scales.input[cells] for scales in sections if scales.input is not None]
        given = given or [torch.ones(axis.cells(self.shape[1]), dtype=torch.float32, device="cpu")]
        if not all(torch.equal(scale, given[0]) for scale in given):
            warnings.warn("Layers that vLLM joins have different input scales; all take the largest", stacklevel=1)
        return torch.stack(given).amax(0)


def _row_axis(whole: Axis, heights: Sequence[int], is_cut: bool) -> Axis:
    """Blocks shrink until no section starts inside one. Several sections cannot share a whole tensor's scale."""
    if whole.is_whole:
        return Axis(WHOLE if len(heights) == 1 else 1)
    return Axis(math.gcd(whole.block, *(heights if is_cut else heights[:-1])))
