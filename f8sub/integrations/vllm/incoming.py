"""The codes and scales of whole matrices, from the tensors that vLLM's loader hands over in any order.

Codes are passed on at once. The other tensors wait here until the load ends, when the checkpoint's reader decodes them.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...checkpoint.documents import CheckpointError
from ...checkpoint.layout import StoredModule, StoredPart
from ...checkpoint.tensor_files import Stored
from ...checkpoint.values import read_codes, read_parts
from ...core.formats import DENSE_DTYPES, FORMATS, dtype_name
from ...core.scheme import QuantParams, is_plain
from ...quantization.parts import quantize_matrix
from .sources import Source, is_weight

Key = TypeVar("Key", bound=Hashable)

_SAMPLED_ROWS, _SAMPLED_MATRICES = 8, 4  # Experts are all treated alike, so the first few speak for them.


class Scales(NamedTuple):
    """Those of one whole matrix."""

    rows: int
    weight: Tensor
    input: Tensor | None = None


class _Received(Stored):
    """It stands in for a file's tensor."""

    tensor: Tensor

    def read(self) -> Tensor:
        return self.tensor


@dataclass
class _Matrix:
    like: Stored | None = None  # A weight in the files with its shape, once its own has come.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    scales: Scales | None = None


class IncomingWeight(Generic[Key]):
    """One weight of vLLM's is made of several matrices, which go by keys such as its shard ids.

    Args:
        columns: Those of a whole matrix.
        is_from_files: Whether what comes next is the folder that `source` describes. A reload or a dummy load is not.
    """

    def __init__(self, source: Source, columns: int, is_from_files: bool) -> None:
        self.source, self.columns, self.is_from_files = source, columns, is_from_files
        self._modules = {module.weight: module for module in source.modules if module.weight is not None}
        self._weights = list(self._modules)
        self._by_layout: dict[Hashable, list[Stored]] = defaultdict(list)
        for stored in self._weights:
            self._by_layout[stored.shape, stored.dtype].append(stored)
        self._matrices: dict[Key, _Matrix] = defaultdict(_Matrix)

    @property
    def is_empty(self) -> bool:
        return not self._matrices

    def receive(self, key: Key, leaf: str, tensor: Tensor, device: torch.device) -> Tensor | None:
        """Take one tensor of a matrix. Returns the whole matrix's codes, as soon as they are known."""
        matrix = self._matrices[key]
        if is_weight(leaf):
            self._check_shape(tensor)
            if not self._modules:
                codes, matrix.scales = self._quantized(tensor.to(device))
                return codes
            matrix.like, leaf = self._stored_like(tensor), "weight"
            if tensor.dtype in FORMATS:
                return tensor
        matrix.tensors[leaf] = tensor.to("cpu", copy=True)  # Some loaders use their buffers again.
        if matrix.like is None or "weight" not in matrix.tensors or self._lacking(matrix):
            return None
        # An uncompressed checkpoint has dense weights, which have waited for their scales.
        weight, parts = self._decoded(matrix)
        self._matrices[key] = _Matrix(scales=self._scales(weight, parts))
        return read_codes(weight, parts["weight"])

    def read(self, key: Key, index: int) -> Tensor:
        """Take one of the source's matrices from the files instead. Returns its codes."""
        weight = self._weights[index]
        self._check_shape(codes := weight.read())
        self._matrices[key] = _Matrix(scales=self._scales(weight, read_parts(self._modules[weight])))
        return codes

    def take_scales(self) -> dict[Key, Scales]:
        """This ends a load."""
        matrices, self._matrices, self.is_from_files = self._matrices, defaultdict(_Matrix), False
        return {key: matrix.scales or self._scales(*self._decoded(matrix)) for key, matrix in matrices.items()}

    def _check_shape(self, weight: Tensor) -> None:
        if weight.dim() != 2 or weight.shape[1] != self.columns:
            raise CheckpointError(
                f"{self.source.name} was given a weight of {list(weight.shape)}, but vLLM reads the config to mean "
                f"{self.columns} columns; check config.json"
            )

    def _quantized(self, values: Tensor) -> tuple[Tensor, Scales]:
        name, specs = self.source.name, self.source.specs
        if values.dtype not in DENSE_DTYPES:
            raise ValueError(
                f"{name} is quantized from dense weights, and was given {dtype_name(values.dtype)}; start the server "
                "from the float8 folder, with no scheme of your own"
            )
        if "input" in specs and not specs["input"].dynamic:
            raise ValueError(f"{name} has static scales, which a dense weight lacks; start the server from its files")
        if not values.isfinite().all():
            self.source.refuse("holds NaN or infinity")
        codes, scale = quantize_matrix(values, specs["weight"])
        return codes, Scales(len(codes), scale.cpu())

    def _stored_like(self, weight: Tensor) -> Stored:
        """A few rows show whether vLLM's model has moved any, which it would not do to the scales."""
        if not (alike := self._by_layout.get((tuple(weight.shape), weight.dtype))):
            given = f"{dtype_name(weight.dtype)} of shape {list(weight.shape)}"
            self.source.refuse(f"was given {given}, unlike its weights in the folder that the server started with")
        is_sampled = self.is_from_files and len(self._matrices) <= _SAMPLED_MATRICES
        has_one_scale = self.source.specs["weight"].strategy == "tensor"
        if is_sampled and not has_one_scale and not any(_has_rows(stored, weight) for stored in alike):
            self.source.refuse("is rearranged by vLLM's model as it loads, and its scales would not follow")
        return alike[0]

    def _lacking(self, matrix: _Matrix) -> list[str]:
        if matrix.like is None:
            return ["weight"]
        leaves = [_leaf(stored) for part in self._modules[matrix.like].parts.values() for stored in part.tensors]
        return [leaf for leaf in leaves if leaf not in matrix.tensors]

    def _decoded(self, matrix: _Matrix) -> tuple[Stored, dict[str, QuantParams]]:
        if (lacking := self._lacking(matrix)) or matrix.like is None:
            self.source.refuse(f"was loaded without its {' and '.join(lacking)}")

        def received(stored: Stored) -> Stored:
            leaf = _leaf(stored)
            stand_in = _Received(*stored._replace(name=f"{self.source.name}.{leaf}"))
            stand_in.tensor = matrix.tensors[leaf]
            if [n for n in stand_in.tensor.shape if n != 1] != [n for n in stored.shape if n != 1]:
                self.source.refuse(f"was given a {leaf} of {list(stand_in.tensor.shape)}, not {list(stored.shape)}")
            return stand_in

        parts = {
            name: StoredPart._make(received(value) if isinstance(value, Stored) else value for value in part)
            for name, part in self._modules[matrix.like].parts.items()
        }
        weight = received(matrix.like) if "weight" in matrix.tensors else matrix.like
        return weight, read_parts(StoredModule(weight, parts))

    def _scales(self, weight: Stored, parts: dict[str, QuantParams]) -> Scales:
        scales = {name: part.scale for name, part in parts.items() if part.scale is not None}
        if not all(is_plain(part.spec) for part in parts.values()):
            self.source.refuse("has zero points or a column order, which no kernel applies")
        return Scales(weight.shape[0], scales["weight"], scales.get("input"))


def _leaf(stored: Stored) -> str:
    leaf = stored.name.rpartition(".")[2]
    return "weight" if is_weight(leaf) else leaf


def _has_rows(stored: Stored, weight: Tensor) -> bool:
    rows = [(1 + i * (len(weight) - 1) // _SAMPLED_ROWS) % len(weight) for i in range(_SAMPLED_ROWS)]
    pairs = ((stored.read_span(0, row, 1), weight[row : row + 1].contiguous().cpu()) for row in rows)
    return all(torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)) for ours, theirs in pairs)
