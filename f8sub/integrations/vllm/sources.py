"""What a folder, or the user's config for a dense one, means for each of vLLM's layers."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch

from ...checkpoint.budget import Budget
from ...checkpoint.dialects import dialect_of
from ...checkpoint.dialects.base import Specs, StoredLayer
from ...checkpoint.documents import CheckpointError
from ...checkpoint.folders import CONFIG_FILE
from ...checkpoint.layout import StoredModule, plain_name
from ...checkpoint.reader import Folder
from ...checkpoint.tensor_files import Stored
from ...core.scheme import axes_of, is_plain
from ...core.specs import Float8MMConfig, checked_mm_config
from ...models import tables
from ...quantization.config import Config
from ...quantization.parts import can_cast
from ...quantization.report import grouped_names
from ...quantization.selection import Identity, matches

Rename = Callable[[str], str | None]  # From a tensor's name in the files to vLLM's.

OTHER_WAYS = "f8sub.load_pretrained runs this folder. For vLLM, serve its dense original with --quantization f8sub."


class Layer(NamedTuple):
    """One weight of vLLM's."""

    name: str
    parts: Sequence[str]  # The checkpoint's modules that it joins, under vLLM's prefixes.
    kind: str = "linear"  # Or "experts", "head" or "router".


class Source(NamedTuple):
    """How a float8 weight of vLLM's is filled."""

    name: str
    specs: Specs
    mm_config: Float8MMConfig = Float8MMConfig()
    modules: Sequence[StoredModule] = ()  # There are none if the files are dense.
    leaves: Sequence[str] = ()  # The tensors that come beside each `weight`, or in its place.
    is_stacked: bool = False  # The files hold all experts in one tensor.

    def refuse(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self.name} {cause}. {OTHER_WAYS if self.modules else 'Leave it out with ignore.'}")


class DenseFolder:
    """Its weights are quantized as they load. Only vLLM reads its files."""

    def __init__(self, config: Config) -> None:
        specs = config._specs
        if "weight" not in specs or ("input" in specs and not specs["input"].dynamic):
            raise ValueError(
                "A dense folder takes a config with a weight scheme and no static scales, which need calibration. "
                "Run `f8sub quantize --calibration` first, and serve the folder that it writes."
            )
        self.config = config

    def rename(self, rename: Rename) -> None:
        def both(patterns: list[str] | None) -> list[str] | None:
            return patterns and [*patterns, *(_renamed(p, rename) for p in patterns if not p.startswith("re:"))]

        self.config = replace(self.config, targets=both(self.config.targets), ignore=both(self.config.ignore))

    def source(self, layer: Layer) -> Source | None:
        taken = [self._takes(name, layer) for name in layer.parts]
        if not any(taken):
            return None
        if not all(taken):
            names = ", ".join(layer.parts)
            raise ValueError(f"vLLM joins {names} in one weight, so targets and ignore must take all of them or none")
        source = Source(layer.name, self.config._specs, checked_mm_config(self.config.mm_config))
        if not is_plain(source.specs["weight"]):
            source.refuse("would have zero points or a column order, which no kernel applies")
        return _checked(source)

    def _takes(self, name: str, layer: Layer) -> bool:
        classes, steps = () if layer.kind == "experts" else ("Linear",), name.split(".")
        outer = [".".join(steps[:depth]) for depth in range(1, len(steps))]
        if matches(self.config.ignore or (), Identity([name, layer.name, *outer], classes)):
            return False
        if self.config.targets is None:
            return layer.kind in ("linear", "experts")
        return matches(self.config.targets, Identity([name, layer.name], classes))


class BareConfig:
    """A float8 folder without its weights, which is enough for dummy loading."""

    def __init__(self, path: Path) -> None:
        self.file = path / CONFIG_FILE
        budget = Budget(path)
        self.dialect = dialect_of(path, budget.read_settings(self.file), {}, budget)

    def rename(self, rename: Rename) -> None:
        pass

    def source(self, layer: Layer) -> Source | None:
        name = layer.parts[0]
        identity, weight = Identity([name], ["Linear"]), Stored(self.file, name, torch.float8_e4m3fn, (0, 0), 0)
        if layer.kind not in ("linear", "experts") or self.dialect.is_ignored(identity):
            return None
        specs = self.dialect.float8_layer(StoredLayer(name, identity, weight, None, True))
        return _checked(Source(layer.name, specs)) if specs else None


class Float8Folder:
    """Its headers say which layers are float8, and what each tensor means."""

    def __init__(self, path: Path) -> None:
        folder = Folder(path)
        modules, dense = folder.modules()
        self._tensors = folder.tensors
        self._modules = {name: module for name, module in modules.items() if module.weight is not None}
        self.attention = {name: module for name, module in modules.items() if module.weight is None}
        self._leaves = defaultdict(list)
        for name in self._tensors.keys() - dense.keys():
            owner, _, leaf = name.rpartition(".")
            self._leaves[owner].append(leaf)
        self._names = {name: name for name in modules}  # By vLLM's name.
        self._taken: set[str] = set()
        if not modules:
            raise CheckpointError(f"The config of {path} speaks of quantization, but its files have no float8 layer")

    def rename(self, rename: Rename) -> None:
        """A model may call this again for each of its parts, whose prefixes then only add spellings."""
        self._names = {_renamed(name, rename): own for name, own in self._names.items()} | self._names

    def has(self, name: str) -> bool:
        return self._names.get(name) in self._modules

    def attention_around(self, name: str) -> StoredModule | None:
        """vLLM's attention layer lies inside the module that has the scales."""
        around = (self._names.get(name.rsplit(".", depth)[0], "") for depth in (1, 2))
        return next((self.attention[own] for own in around if own in self.attention), None)

    def source(self, layer: Layer) -> Source | None:
        parts = [layer.name] if layer.kind != "experts" and self.has(layer.name) else layer.parts
        names = [self._names[name] for name in parts if self.has(name)]
        if not names:
            return None
        self._taken.update(names)
        modules = [self._modules[name] for name in names]
        schemes = [{part: stored.spec for part, stored in module.parts.items()} for module in modules]
        leaves = sorted({leaf for name in names for leaf in self._leaves[name]} - {"weight"})
        is_stacked = modules[0].weight.name not in self._tensors  # type: ignore[union-attr]
        source = Source(layer.name, schemes[0], Float8MMConfig(), modules, leaves, is_stacked)
        if len(names) < len(parts) or schemes.count(schemes[0]) < len(schemes):
            source.refuse("is one weight in vLLM, but its parts in the files are not all float8 of one scheme")
        if modules[0].is_transposed:
            source.refuse("is a Conv1D, which vLLM transposes without its scales")
        return _checked(source)

    @functools.cached_property
    def stack_scales(self) -> set[str]:
        """The ends of the names of the scales beside stacked experts."""
        stacks = {
            name for name, stored in self._tensors.items() if len(stored.shape) == 3 and stored.dtype.itemsize == 1
        }
        scales = [name for name in self._tensors if f"{name.rpartition('_proj_')[0]}_proj" in stacks]
        return {".".join(name.split(".")[-2:]) for name in scales if not name.endswith("_bias")}

    def check_all_taken(self) -> None:
        """vLLM would copy codes into a dense layer, and some models skip the scales that are then left over.

        A numbered block of which nothing was taken belongs to another rank, or to a part that vLLM leaves out.
        """
        held = {_block(name) for name in self._taken} - {None}
        left = [name for name in self._modules if name not in self._taken]
        lost = [name for name in left if _block(name) in held or "embed" in name.rpartition(".")[2]]
        if lost:
            raise CheckpointError(
                f"vLLM keeps {', '.join(grouped_names(lost))} dense, but the files do not. {OTHER_WAYS}"
            )


def linear_kind(name: str, is_replicated: bool) -> str:
    leaf = name.rpartition(".")[2]
    return "router" if is_replicated and (leaf == tables.ROUTER or tables.GATE.fullmatch(leaf)) else "linear"


def is_weight(leaf: str) -> bool:
    return plain_name(f".{leaf}") == ".weight"


def _renamed(module: str, rename: Rename) -> str:
    """Some of vLLM's rules end in a dot, and so need a tensor's name."""
    return (rename(f"{module}.weight") or module).removesuffix(".weight")


def _block(name: str) -> str | None:
    found = re.match(r".*?\.\d+\.", name)
    return found and found[0]


def _checked(source: Source) -> Source:
    """A file's spec may ask for zero points that are all zero, so those are judged once they are read."""
    specs = source.specs
    weight, cast = specs.get("weight"), specs.get("input")
    if weight is None or "output" in specs:
        source.refuse("has a quantized output, or a quantized input and a dense weight, which no kernel computes")
    if cast is not None and not cast.dynamic:
        cast = replace(cast, symmetric=True)
    if cast is not None and not can_cast(axes_of(weight, "weight")[1], cast):
        source.refuse(f"has the input {cast!r} beside the weight {weight!r}, which no kernel computes")
    return source
