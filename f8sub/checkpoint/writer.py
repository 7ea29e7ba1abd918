"""Writing a compressed-tensors folder, from tensors that need never be in memory together."""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..core.scheme import ATTENTION_PARTS, Float8Spec
from ..models.attention import KEY_PROJECTIONS
from .dialects import CONFIG_KEYS
from .dialects.compressed_tensors import MX_DTYPES, PART_KEYS, args_of
from .documents import CheckpointError
from .folders import CONFIG_FILE, PathOrId, stem_for
from .other_readers import ModuleInfo, is_output_head, joined_layers, warn_of_other_readers
from .staging import staged
from .tensor_files import Pending, write_json, write_shards

_UNITS = {"": 1, "B": 1, **{f"{p}B": 1000**n for n, p in enumerate("KMGT", 1)}}
_UNITS |= {f"{p}IB": 1024**n for n, p in enumerate("KMGT", 1)}


def shard_bytes(size: int | str) -> int:
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d{1,9})?)\s*([A-Z]*)\s*", str(size).upper())
    if not match or match[2] not in _UNITS or (count := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise CheckpointError(f'The shard size must be a number of bytes, or like "5GB" or "500MiB"; got {size!r}')
    return count


def write_folder(
    path: PathOrId,
    config: dict[str, Any],
    modules: Sequence[ModuleInfo],
    tensors: Iterable[Sequence[Pending]],
    *,
    copies: Mapping[str, Path],
    add_files: Callable[[Path], None],
    overwrite: bool,
    max_shard_size: int | str,
) -> None:
    largest = shard_bytes(max_shard_size)
    config = {key: value for key, value in config.items() if key not in CONFIG_KEYS}
    if any(module.specs for module in modules):
        config["quantization_config"] = quantization_config(modules)
    with staged(path, overwrite, copies) as folder:
        warn_of_readers(modules)
        for name, source in copies.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, folder / name)
        add_files(folder)
        write_json(folder / CONFIG_FILE, config)
        write_shards(folder, tensors, largest, stem_for(config))


def warn_of_readers(modules: Sequence[ModuleInfo]) -> None:
    warn_of_other_readers(modules, _attention_in_groups(modules), _unscaled_attention(modules))


def quantization_config(modules: Sequence[ModuleInfo]) -> dict[str, Any]:
    for module in modules:
        for part, spec in module.specs.items():
            if spec.dtype not in (MX_DTYPES if spec.mx_rule else [torch.float8_e4m3fn]):
                raise CheckpointError(
                    f"The {part} of {module.name} is {spec.dtype}, and compressed-tensors holds only "
                    "torch.float8_e4m3fn. Quantize to that, or use f8sub.save_model(model, file)."
                )
    by_scheme, in_groups, aliases = defaultdict(list), set(_attention_in_groups(modules)), _aliases(modules)
    for module in modules:
        if specs := {"input": module.specs["q"]} if module.name in in_groups else module.shape and module.specs:
            by_scheme[module.kind, tuple(sorted(specs.items()))].append(module)

    def names_of(members: Iterable[ModuleInfo]) -> list[str]:
        return [name for member in members for name in (member.name, *aliases.get(member.name, ()))]

    groups: list[dict[str, Any]] = []
    for (kind, scheme), members in sorted(by_scheme.items(), key=lambda item: -len(item[1])):
        # The commonest scheme of the linear layers goes by their class, which servers match most reliably.
        is_commonest = kind == "Linear" and not any(group["targets"] == [kind] for group in groups)
        is_all_attention = not members[0].shape and len(members) == sum(module.kind == kind for module in modules)
        by_class = [kind, *names_of(filter(is_output_head, members))]
        groups.append(_group(by_class if is_commonest or is_all_attention else names_of(members), dict(scheme)))
    formats = {group["format"] for group in groups} - {"dense"}
    cache = _cache_scheme([module for module in modules if not module.shape])
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if len(formats) > 1 else next(iter(formats), "dense"),
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": names_of(module for module in modules if module.kind == "Linear" and not module.specs)
        + _unscaled_attention(modules)
        + _attention_only_in_files(modules),
        "kv_cache_scheme": cache and args_of(cache),
    }


def _aliases(modules: Sequence[ModuleInfo]) -> dict[str, list[str]]:
    """A server's names for joined layers, by the first of them. Without these, SGLang takes the class's scheme."""
    taken = {module.name for module in modules}
    uniform = (joined for joined in joined_layers(modules) if joined.is_uniform)
    return {joined.members[0].name: [name for name in joined.names if name not in taken] for joined in uniform}


def _attention_in_groups(modules: Sequence[ModuleInfo]) -> list[str]:
    """A group declares q, k and v as its input. SGLang fails on one, so the cache's scheme stands alone if it can."""
    attention = [module for module in modules if not module.shape]
    is_like_the_cache = all(module.specs.get("q") == Float8Spec("tensor") for module in attention)
    return [] if is_like_the_cache else [module.name for module in attention if "q" in module.specs]


def _group(targets: list[str], specs: Mapping[str, Float8Spec]) -> dict[str, Any]:
    storage = "float-quantized" if "input" in specs else "naive-quantized"
    storage = "mxfp8-quantized" if "weight" in specs and specs["weight"].mx_rule else storage
    args = {key: args_of(specs[part]) if part in specs else None for part, key in PART_KEYS.items()}
    return {"targets": targets, **args, "format": storage if "weight" in specs else "dense"}


def _cache_scheme(attention: Sequence[ModuleInfo]) -> Float8Spec | None:
    """Scales for k and v alone can be declared only for the whole model."""
    specs = {module.specs["k"] for module in attention if module.specs}
    is_declared_by_groups = all(module.specs.keys() >= set(ATTENTION_PARTS) for module in attention if module.specs)
    if is_declared_by_groups:
        return specs.pop() if len(specs) == 1 and all(module.specs for module in attention) else None
    without_q = {module.specs["k"] for module in attention if module.specs and "q" not in module.specs}
    if len(without_q) > 1:
        raise CheckpointError("compressed-tensors has one kv_cache_scheme, and this model has several; apply one")
    return without_q.pop()


def _unscaled_attention(modules: Sequence[ModuleInfo]) -> list[str]:
    scaled_kinds = {module.kind for module in modules if not module.shape and module.specs}
    return [module.name for module in modules if module.kind in scaled_kinds and not module.specs]


def _attention_only_in_files(modules: Sequence[ModuleInfo]) -> list[str]:
    """No batch reaches a draft layer, so a reader must be told not to ask it for the scales that the others have."""
    attention = {module.name: module.specs for module in modules if not module.shape}
    layers = (module.name.rpartition(".") for module in modules if module.shape)
    owners = {owner for owner, _, leaf in layers if leaf in KEY_PROJECTIONS}
    return sorted(owners - attention.keys()) if any(attention.values()) else []
