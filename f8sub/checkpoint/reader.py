"""A model folder of any supported format, tensor by tensor."""

from collections.abc import Iterator
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..core.formats import DENSE_DTYPES, FORMATS, check_dense_dtype, dtype_name
from ..core.scheme import Float8Spec, QuantParams, is_plain
from ..core.specs import Float8MMConfig
from ..quantization.parts import float8_weight, with_input
from ..quantization.sharded import check_rank, shard_span
from ..tensor import Float8Tensor
from ..tensor.float8_tensor import native_codes
from .budget import Budget
from .counts import check_counts
from .dialects import dialect_of
from .documents import without_collecting
from .folders import COMPANION_FILES, CONFIG_FILE, PathOrId, files_matching, locate, stem_for
from .layout import Identify, StoredModule, find_modules
from .shards import read_headers
from .survey import Survey
from .tensor_files import Stored
from .values import read_codes, read_parts

Device = torch.device | str | int
Cut = tuple[int, int, int] | None  # The arguments of `narrow`, or None for the whole tensor.


def open_checkpoint(path_or_id: PathOrId, *, revision: str | None = None) -> "Checkpoint":
    """Read and check a model folder's config and headers, but none of its weights. It needs no transformers."""
    return Checkpoint(Folder(locate(path_or_id, revision), is_loading=False))


class Folder:
    """A folder's config and headers are read at once, within the limits, and its weights on demand."""

    @without_collecting()
    def __init__(self, path: Path, is_loading: bool = True) -> None:
        self.budget = budget = Budget(path, is_loading)
        self.path, self.config = path, budget.read_settings(path / CONFIG_FILE)
        check_counts(self.config)
        self.table, metadata = read_headers(path, stem_for(self.config.fields), budget)
        self.dialect = dialect_of(path, self.config, metadata, budget)
        self.survey = Survey(self.table, self.dialect, self.model_type, budget)

    @cached_property
    @without_collecting()
    def tensors(self) -> dict[str, Stored]:
        return self.table.by_name()

    @without_collecting()
    def modules(self, identify: Identify = lambda name: None) -> tuple[dict[str, StoredModule], dict[str, Stored]]:
        return find_modules(self.tensors, self.dialect, identify, self.model_type)

    @property
    def model_type(self) -> str:
        return self.config.get("model_type", str, "")

    @property
    def files(self) -> list[Path]:
        """All that the model may need: the folder, the files at its top, and the weights and companions below."""
        below = set(self.table.files)
        below.update(files_matching(self.path, COMPANION_FILES).values())
        return [self.path, *sorted(below.union(filter(Path.is_file, self.path.iterdir())))]

    @property
    def dtype(self) -> torch.dtype:
        """The config names the dtype, or else it is the one with the most dense bytes."""
        owners = self.config, self.config.child("text_config")
        named = [owner.fields.get(key) for owner in owners for key in ("dtype", "torch_dtype")]
        declared = [dtype for name in named for dtype in DENSE_DTYPES if name in (dtype_name(dtype), str(dtype))]
        if declared:
            return declared[0]
        is_weight = np.fromiter(map(str.endswith, self.table.names, repeat((".weight", ".bias"))), bool)
        by_form = np.bincount(self.table.form_ids, self.table.nbytes() * is_weight, len(self.table.forms))
        sizes = dict.fromkeys(DENSE_DTYPES, 0.0)
        for (dtype, _, _), size in zip(self.table.forms, by_form.tolist(), strict=True):
            if dtype in sizes:
                sizes[dtype] += size
        return max(sizes, key=sizes.__getitem__)


class Checkpoint:
    """Iterate over it for the names that `read` takes.

    Attributes:
        format: "compressed-tensors", "fp8", "fbgemm_fp8", "w8a8_fp8", "modelopt", "quark", "torchao" or "dense".
        config: config.json.
        dtype: What a Float8Tensor stands for, unless `read` is told otherwise.
        schemes: For each quantized module, the Float8Spec of each part: weight, input and output, or q, k and v.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._survey = folder, folder.survey
        self._sample = folder.survey.sample  # Making it checks the folder's layout.
        self.format: str = folder.dialect.name
        self.config: dict[str, Any] = folder.config.fields
        self.dtype: torch.dtype = folder.dtype

    @cached_property
    def schemes(self) -> dict[str, dict[str, Float8Spec]]:
        firsts = self._survey.modules().items()
        return {name: {part: stored.spec for part, stored in first.parts.items()} for name, first in firsts}

    def __iter__(self) -> Iterator[str]:
        modules = self._survey.modules().items()
        quantized = (f"{name}.{leaf}" for name, first in modules for leaf in _shapes_in(first))
        return iter(sorted([*self._survey.dense().names, *quantized]))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._shape_of(name) is not None

    def shape(self, name: str) -> tuple[int, ...]:
        if not isinstance(name, str) or (shape := self._shape_of(name)) is None:
            raise KeyError(f"{self._folder.path} has no tensor {name!r}; list(checkpoint) gives the names")
        return shape

    def _shape_of(self, name: str) -> tuple[int, ...] | None:
        if stored := self._sample.dense.get(name := self._survey.stand_in(name)):
            return stored.shape
        owner, dot, leaf = name.rpartition(".")
        return _shapes_in(first).get(leaf) if dot and (first := self._sample.firsts.get(owner)) else None

    def read(
        self,
        name: str,
        *,
        dim: int = 0,
        rank: int = 0,
        world_size: int = 1,
        span: tuple[int, int] | None = None,
        device: Device = "cpu",
        dtype: torch.dtype | None = None,
        mm_config: Float8MMConfig | None = None,
    ) -> torch.Tensor:
        """A tensor, or a rank's part of it along `dim`. A quantized weight is a Float8Tensor, with its input's scheme.

        Parts are cut as by `f8sub.parallel.shard`, from the elements `span=(start, stop)` if that is given. Of the
        codes, only the part's own are read.
        """
        shape = self.shape(name)
        if dtype is not None:
            check_dense_dtype(dtype, "dtype")
        cut = _checked_cut(shape, dim, rank, world_size, span)
        owner, _, leaf = name.rpartition(".")
        if name in (layout := self._survey.layout_with(name)).dense:
            return _dense_shard(layout.dense[name], cut, device, dtype)
        module = layout.module(owner)
        weight, parts = module.weight, read_parts(module)
        if any(not is_plain(part.spec) for key, part in parts.items() if key == leaf.removesuffix("_scale")):
            raise ValueError(f"{name} has zero points or a column order, which only f8sub.load_pretrained can apply")
        if leaf != "weight" or weight is None:
            scale: Any = parts[leaf.removesuffix("_scale")].scale
            return (scale if cut is None else scale.narrow(*cut).clone()).to(device)
        if "weight" not in parts:
            return _dense_shard(weight, cut, device, dtype)
        return _float8_shard(owner, module, parts, cut, device, dtype or self.dtype, mm_config)


def _shapes_in(module: StoredModule) -> dict[str, tuple[int, ...]]:
    """What can be read of a module, by leaf. A weight carries its own scale and its input's."""
    scales = {f"{p}_scale": s.shape for p, s in module.parts.items() if s.scale and p not in ("weight", "input")}
    return scales if module.weight is None else scales | {"weight": module.weight.shape}


def _float8_shard(
    name: str, module: Any, parts: dict[str, QuantParams], cut: Cut, device: Device, dtype: torch.dtype, mm_config: Any
) -> Float8Tensor:
    """The whole weight is cut as a view, with one byte for all of its codes, and then gets the part's own."""
    weight, part = module.weight, parts["weight"]
    is_read_whole = weight.dtype not in FORMATS or module.is_transposed
    stand_in = torch.zeros((), dtype=part.spec.dtype, device="cpu").expand(weight.shape)
    whole = float8_weight(read_codes(weight, part) if is_read_whole else stand_in, part, dtype, module.is_transposed)
    whole = with_input(whole, parts.get("input"), mm_config)
    if "input" in parts and whole.activation is None:
        raise ValueError(f"The input of {name} is {parts['input'].spec!r}, which only f8sub.load_pretrained can apply")
    view: Any = whole if cut is None else whole.narrow(*cut)
    codes = view.qdata.to(device, copy=True) if is_read_whole else _dense_shard(weight, cut, device, None)
    return view._owning(*native_codes(codes, view.scale.to(codes.device, copy=True)), view._grid)


def _checked_cut(shape: tuple[int, ...], dim: int, rank: int, world_size: int, span: tuple[int, int] | None) -> Cut:
    check_rank(rank, world_size)
    if world_size == 1 and span is None:
        return None
    if type(dim) is not int or not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim must be a dimension of shape {shape}; got {dim!r}")
    span = (0, shape[dim]) if span is None else span
    is_pair = isinstance(span, tuple | list) and len(span) == 2 and all(type(edge) is int for edge in span)
    if not is_pair or not 0 <= span[0] <= span[1] <= shape[dim]:
        raise ValueError(f"span must be (start, stop) with 0 ≤ start ≤ stop ≤ {shape[dim]}; got {span!r}")
    start, length = shard_span(span[1] - span[0], rank, world_size)
    return dim % len(shape), span[0] + start, length


def _dense_shard(stored: Stored, cut: Cut, device: Device, dtype: torch.dtype | None) -> torch.Tensor:
    tensor = stored.read() if cut is None else stored.read_span(*cut)
    return tensor.to(device, dtype if tensor.is_floating_point() else None)
