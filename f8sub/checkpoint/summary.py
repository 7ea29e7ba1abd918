"""What `f8sub inspect` prints."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ..core.formats import FORMATS, dtype_name
from ..core.scheme import Float8Spec
from ..quantization.report import format_bytes, grouped_names
from . import limits
from .documents import without_collecting
from .reader import Folder
from .survey import Survey
from .table import TensorTable

Scheme = tuple[tuple[str, Float8Spec], ...]


@without_collecting()
def summary(folder: Folder) -> list[str]:
    return [*_totals(folder), *_modules(folder)]


def _totals(folder: Folder) -> Iterator[str]:
    table, (codes, scales) = folder.table, _bytes_of_codes_and_scales(folder.survey)
    total, files = int(table.nbytes().sum()), np.count_nonzero(np.bincount(table.file_ids))
    yield f"format   {folder.dialect.name}"
    kind = folder.config.get("model_type", str, None) or folder.config.get("_class_name", str, "unknown")
    yield f"model    {kind}, {dtype_name(folder.dtype)}"
    yield f"size     {format_bytes(total)}: {len(table.names)} tensors in {files} file{'s' * int(files != 1)}"
    yield f"  float8 {format_bytes(codes)}"
    yield f"  scales {format_bytes(scales)}"
    yield f"  dense  {format_bytes(total - codes - scales)}"


def _bytes_of_codes_and_scales(survey: Survey) -> tuple[int, int]:
    modules = [survey.sample.module(name) for name in survey.sample.firsts]
    codes = survey.is_like({weight.name for weight, *_ in modules if weight is not None and weight.dtype in FORMATS})
    scales = survey.is_like({stored.name for _, parts, _ in modules for p in parts.values() for stored in p.tensors})
    sizes = survey.table.nbytes()
    # The experts of a stack may share one scale.
    places = (survey.table.starts * limits.MOST_SHARDS + survey.table.file_ids)[scales]
    return int(sizes[codes].sum()), int(sizes[scales][np.unique(places, return_index=True)[1]].sum())


def _modules(folder: Folder) -> Iterator[str]:
    survey, counts = folder.survey, {}
    if _has_time_to_list(survey.table.names, folder.budget.seconds_left):
        modules, others = survey.modules(), survey.dense()
    else:
        modules, others, counts = survey.sample.firsts, TensorTable.of(survey.sample.dense.values()), survey.counts()

    def counted(name: str, owner: str) -> str:
        return f"{name} and {counts[owner] - 1} like it" if counts.get(owner, 1) > 1 else name

    names_by_scheme: dict[Scheme, list[str]] = defaultdict(list)
    names_by_first: dict[int, list[str]] = {}  # Many modules share each first, and schemes are slow to compare.
    for name, first in modules.items():
        if id(first) not in names_by_first:
            scheme = tuple((part, stored.spec) for part, stored in first.parts.items())
            names_by_first[id(first)] = names_by_scheme[scheme]
        names_by_first[id(first)].append(counted(name, name))
    for scheme, members in names_by_scheme.items():
        yield ""
        yield from (f"{part:<8} {spec!r}" for part, spec in scheme)
        yield from (f"  {group}" for group in grouped_names(sorted(members)))
    matrices = others.names_at(np.flatnonzero(others.where(lambda dtype, shape: len(shape) > 1)))
    if dense := sorted(counted(name.removesuffix(".weight"), name.rpartition(".")[0]) for name in matrices):
        yield from ("", "dense", *(f"  {group}" for group in grouped_names(dense)))


def _has_time_to_list(names: list[str], seconds: float) -> bool:
    seconds -= len(names) * limits.PER_LISTED_NAME
    return seconds > 0 and sum(map(len, names)) * limits.PER_LISTED_CHARACTER <= seconds
