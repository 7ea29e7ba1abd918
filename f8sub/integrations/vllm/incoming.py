"""One rank's part of a float8 weight, from the whole tensors that vLLM's loader hands over in any order.

Codes are passed on at once. Scales wait here until the load ends, and are then cut on the weight's grid.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...checkpoint.documents import CheckpointError
from ...checkpoint.layout import StoredModule
from ...checkpoint.tensor_files import Stored
from ...checkpoint.values import read_codes, read_parts
from ...core import numerics
from ...core.formats import DENSE_DTYPES, FORMATS, dtype_name
from ...core.grid import WHOLE, Axis, Grid
from ...core.scheme import QuantParams, activation_of, axes_of, is_plain, rule_of
from ...ops.gemm.description import make_recipe, why_x_stays_dense
from ...quantization.parts import quantize_matrix
from ...tensor.float8_tensor import native_codes
from .sources import Source, is_weight

UNSET = -1.0  # No scale is negative.
_DUMMY_SCALE = 2.0**-12
_SAMPLED_ROWS, _SAMPLED_MATRICES = 8, 4  # Experts are all treated alike, so the first few speak for them.


class Columns(NamedTuple):
    """This rank's part of K."""

    start: int
    length: int
    total: int


class Scales(NamedTuple):
    """Those of one whole matrix, for this rank's columns."""

    by_row: Tensor  # [N, cells], in float32.
    input: Tensor | None


class _Received(Stored):
    """It stands in for a file's tensor, so that the checkpoint's reader can decode it."""

    tensor: Tensor

    def read(self) -> Tensor:
        return self.tensor


@dataclass
class _Matrix:
    rows: int = 0  # Zero until the weight has come.
    module: StoredModule | None = None  # One in the files with its shape.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    parts: dict[str, QuantParams] | None = None


class IncomingWeight:
    """Its matrices go by keys, such as vLLM's shard ids.

    Args:
        heights: The rows that this rank holds of each section, such as q, k and v.
        is_cut: Whether other ranks hold other rows.
        is_from_files: Whether the first load reads the folder that `source` describes. If not, it may be a dummy.
    """

    def __init__(
        self, source: Source, heights: Sequence[int], is_cut: bool, columns: Columns, is_from_files: bool
    ) -> None:
        self.source, self.columns, self.is_from_files, self.is_loaded = source, columns, is_from_files, False
        self.spec, cast = source.specs["weight"], source.specs.get("input")
        self._file_rows, k = axes_of(self.spec, "weight")
        k, self._k_cells = k.cut(columns.total, columns.start, columns.length, 1)
        self.grid = Grid((_row_axis(self._file_rows, heights, is_cut), k.geometry)).with_k(1)
        self.activation, self.static_grid = None if cast is None else activation_of(cast), None
        if self.activation is not None and self.activation.is_static:
            groups, self._input_cells = Axis(self.activation.k_block).cut(columns.total, *columns[:2], 1)
            self.static_grid = Grid((groups.geometry,))
        self._by_layout: dict[Hashable, dict[Stored, StoredModule]] = defaultdict(dict)
        for module in source.modules:
            if module.weight is not None:
                self._by_layout[module.weight.shape, module.weight.dtype][module.weight] = module
        self._matrices: dict[Hashable, _Matrix] = defaultdict(_Matrix)

    def receive(self, key: Hashable, leaf: str, tensor: Tensor, device: torch.device) -> Tensor | None:
        """Take one tensor of a matrix. Returns the whole matrix's codes, as soon as they are known."""
        matrix = self._matrices[key]
        if is_weight(leaf):
            matrix.rows, leaf = self._height(tensor), "weight"
            if not self.source.modules:
                return self._quantized(matrix, tensor.to(device))
            matrix.module = self._module_like(tensor)
            if tensor.dtype in FORMATS:
                return tensor
        matrix.tensors[leaf] = tensor.to("cpu", copy=True)  # Some loaders use their buffers again.
        # An uncompressed checkpoint has dense weights, which wait for their scales.
        if "weight" in matrix.tensors and not self._lacking(matrix):
            matrix.parts, weight = self._decoded(matrix), self._in_place_of(matrix.module.weight, matrix)  # type: ignore[union-attr, arg-type]
            matrix.tensors.clear()
            return read_codes(weight, matrix.parts["weight"])
        return None

    def read(self, key: Hashable, module: StoredModule) -> Tensor:
        """Take a matrix from the files instead. Returns its codes."""
        codes = module.weight.read()  # type: ignore[union-attr]
        self._matrices[key] = _Matrix(self._height(codes), parts=self._plain(read_parts(module)))
        return codes

    def _height(self, weight: Tensor) -> int:
        if weight.dim() != 2 or weight.shape[1] != self.columns.total:
            raise CheckpointError(
                f"{self.source.name} was given a weight of {list(weight.shape)}, but vLLM reads the config to mean "
                f"{self.columns.total} columns; check config.json"
            )
        return len(weight)

    def _quantized(self, matrix: _Matrix, values: Tensor) -> Tensor:
        if values.dtype not in DENSE_DTYPES:
            raise ValueError(
                f"{self.source.name} is quantized from dense weights, and was given {dtype_name(values.dtype)}; start "
                "the server from the float8 folder, with no scheme of your own"
            )
        if self.static_grid is not None:
            raise ValueError(f"{self.source.name} has static scales, which a dense weight lacks; start from its files")
        if not values.isfinite().all():
            self.source.refuse("holds NaN or infinity")
        codes, scale = quantize_matrix(values, self.spec)
        matrix.parts = {"weight": QuantParams(self.spec, scale.cpu())}
        return codes

    def _module_like(self, weight: Tensor) -> StoredModule:
        """A few rows show whether vLLM's model has moved any, which it would not do to the scales."""
        alike = self._by_layout.get((tuple(weight.shape), weight.dtype))
        if not alike:
            given = f"{dtype_name(weight.dtype)} of shape {list(weight.shape)}"
            self.source.refuse(f"was given {given}, unlike its weights in the folder that the server started with")
        is_sampled = self.is_from_files and not self.is_loaded and len(self._matrices) <= _SAMPLED_MATRICES
        if is_sampled and self.spec.strategy != "tensor" and not any(_has_rows(stored, weight) for stored in alike):
            self.source.refuse("is rearranged by vLLM's model as it loads, and its scales would not follow")
        return next(iter(alike.values()))

    def _lacking(self, matrix: _Matrix) -> list[str]:
        if matrix.module is None:
            return ["weight"]
        leaves = [_leaf(stored) for part in matrix.module.parts.values() for stored in part.tensors]
        return [leaf for leaf in leaves if leaf not in matrix.tensors]

    def _in_place_of(self, stored: Stored, matrix: _Matrix) -> Stored:
        received = _Received(*stored._replace(name=f"{self.source.name}.{_leaf(stored)}"))
        received.tensor = matrix.tensors[_leaf(stored)]
        if received.tensor.numel() != math.prod(stored.shape):
            self.source.refuse(
                f"was given a {_leaf(stored)} of {list(received.tensor.shape)}, not {list(stored.shape)}"
            )
        return received

    def _decoded(self, matrix: _Matrix) -> dict[str, QuantParams]:
        if (lacking := self._lacking(matrix)) or matrix.module is None:
            self.source.refuse(f"was loaded without its {' and '.join(lacking)}")
        module, parts = matrix.module, {}
        for name, part in module.parts.items():
            stored = {key: value for key, value in part._asdict().items() if isinstance(value, Stored)}
            parts[name] = part._replace(**{key: self._in_place_of(value, matrix) for key, value in stored.items()})  # type: ignore[arg-type]
        weight = self._in_place_of(module.weight, matrix) if "weight" in matrix.tensors else module.weight  # type: ignore[arg-type]
        return self._plain(read_parts(StoredModule(weight, parts)))

    def _plain(self, parts: dict[str, QuantParams]) -> dict[str, QuantParams]:
        if not all(is_plain(part.spec) for part in parts.values()):
            self.source.refuse("has zero points or a column order, which no kernel applies")
        return parts

    def unset_scales(self, *rows: int) -> Tensor:
        """The caller fills this from `take_scales`. A dummy load, or a second call after one load, has none to take."""
        shape = *rows, self.grid.axes[1].cells(self.columns.length)
        is_dummy = not (self._matrices or self.is_from_files)
        return torch.full(shape, _DUMMY_SCALE if is_dummy else UNSET, dtype=torch.float32, device="cpu")

    @property
    def is_unchanged(self) -> bool:
        return self.is_loaded and not self._matrices

    def take_scales(self) -> Iterator[tuple[Hashable, Scales]]:
        matrices, self._matrices = self._matrices, defaultdict(_Matrix)
        for key, matrix in matrices.items():
            parts = matrix.parts or self._decoded(matrix)
            scale = parts["weight"].scale.float().reshape(self._file_rows.cells(matrix.rows), -1)[:, self._k_cells]  # type: ignore[union-attr]
            by_row = numerics.regrid(
                scale, (matrix.rows, scale.shape[1]), (self._file_rows, Axis(1)), (Axis(1), Axis(1))
            )
            static = None if self.static_grid is None else parts["input"].scale[self._input_cells]  # type: ignore[index]
            yield key, Scales(by_row, static)

    def input_scale(self, scales: Sequence[Tensor | None]) -> Tensor:
        """The sections of a weight meet the same input, so a calibration gives them the same scale."""
        if not (given := [scale for scale in scales if scale is not None]):
            return torch.ones(self.static_grid.scale_shape([self.columns.length]), dtype=torch.float32, device="cpu")  # type: ignore[union-attr]
        if not all(torch.equal(scale, given[0]) for scale in given):
            warnings.warn("Layers that vLLM joins have different input scales; all take the largest", stacklevel=1)
        return torch.stack(given).amax(0)

    def finish(self, codes: Tensor, by_row: Tensor) -> tuple[Tensor, Tensor]:
        """Return the codes and scales that kernels take. Rows of padding have the scale 0."""
        if (by_row == UNSET).any():
            raise CheckpointError(
                f"{self.source.name} was not loaded whole. Either the files lack it, or vLLM fills it in a way of its "
                "own, as for some recurrent layers and sharded formats; then serve it without --quantization f8sub."
            )
        per_row = [Axis(1)] * by_row.dim()
        blocks = [*per_row[:-2], self.grid.axes[0], Axis(1)]
        scale = numerics.regrid(by_row, by_row.shape, per_row, blocks)
        if not ((numerics.spread(scale, by_row.shape, blocks) == by_row) | (by_row == 0)).all():
            self.source.refuse("is cut by vLLM at rows that its sizes do not show")
        self.is_loaded = True
        return native_codes(codes, scale.to(codes.device, rule_of(self.spec).scale_dtype).contiguous())

    def recipe(self, dtype: torch.dtype) -> str:
        if self.activation is not None and (cause := why_x_stays_dense(self.grid.axes[1], self.activation)):
            warnings.warn(
                f"With {self.columns.length} columns a rank, some layers run weight-only: {cause}", stacklevel=1
            )
        settings = self.activation, self.source.mm_config, dtype, self.static_grid
        return make_recipe(self.grid.axes, None, *settings, None).to_text()


def _row_axis(in_files: Axis, heights: Sequence[int], is_cut: bool) -> Axis:
    """Blocks shrink until no section starts inside one. Several sections cannot share a whole tensor's scale."""
    if in_files.is_whole:
        return Axis(WHOLE if len(heights) == 1 else 1)
    return Axis(math.gcd(in_files.block, *(heights if is_cut else heights[:-1])))


def _leaf(stored: Stored) -> str:
    leaf = stored.name.rpartition(".")[2]
    return "weight" if is_weight(leaf) else leaf


def _has_rows(stored: Stored, weight: Tensor) -> bool:
    rows = (
        torch.linspace(1 % len(weight), len(weight) - 1, _SAMPLED_ROWS, dtype=torch.float64, device="cpu")
        .long()
        .tolist()
    )
    pairs = ((stored.read_span(0, row, 1), weight[row : row + 1].contiguous().cpu()) for row in rows)
    return all(torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)) for ours, theirs in pairs)
