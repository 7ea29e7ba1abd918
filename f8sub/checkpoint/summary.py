"""What `f8sub inspect` prints."""

from collections import defaultdict
from collections.abc import Iterator

from ..core.formats import FORMATS, dtype_name
from ..quantization.report import format_bytes, grouped_names
from .reader import Folder


def summary(folder: Folder) -> Iterator[str]:
    modules, others = folder.modules()
    tensors = folder.tensors.values()
    total, files = sum(stored.nbytes for stored in tensors), {stored.file for stored in tensors}
    codes = sum(weight.nbytes for weight, *_ in modules.values() if weight is not None and weight.dtype in FORMATS)
    scales = (stored for _, parts, _ in modules.values() for part in parts.values() for stored in part.tensors)
    scale_bytes = sum({(stored.file, stored.start): stored.nbytes for stored in scales}.values())
    yield f"format   {folder.dialect.name}"
    kind = folder.config.get("model_type", str, None) or folder.config.get("_class_name", str, "unknown")
    yield f"model    {kind}, {dtype_name(folder.dtype)}"
    yield f"size     {format_bytes(total)}: {len(tensors)} tensors in {len(files)} file{'s' * (len(files) != 1)}"
    yield f"  float8 {format_bytes(codes)}"
    yield f"  scales {format_bytes(scale_bytes)}"
    yield f"  dense  {format_bytes(total - codes - scale_bytes)}"

    names_by_scheme = defaultdict(list)
    for name, module in modules.items():
        names_by_scheme[tuple((part, stored.spec) for part, stored in module.parts.items())].append(name)
    for scheme, names in names_by_scheme.items():
        yield ""
        yield from (f"{part:<8} {spec!r}" for part, spec in scheme)
        yield from (f"  {group}" for group in grouped_names(sorted(names)))
    if dense := sorted(name.removesuffix(".weight") for name, stored in others.items() if len(stored.shape) > 1):
        yield from ("", "dense", *(f"  {group}" for group in grouped_names(dense)))
