"""The module paths that released pickles name, and where their classes and functions are now."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# A path that leads to None was a package.
MOVED = {
    "attention": None,
    "attention.scales": "nn.quantizer",
    "backends": None,
    "backends.choose": "ops.plans",
    "config": "quantization.config",
    "experts": "quantization.experts",
    "fuse": "quantization.fuse",
    "fusion": None,
    "fusion.attention": "nn.released",
    "fusion.modules": "nn.released",
    "grid": "core.grid",
    "integrations.kv_cache": "integrations.transformers.cache",
    "integrations.kv_layer": "integrations.transformers.cache_layer",
    "parent": "nn.parent",
    "quantizer": "nn.quantizer",
    "report": "quantization.report",
    "save_guard": "quantization.save_guard",
    "scheme": "core.scheme",
    "simulated": "nn.simulated",
    "specs": "core.specs",
}
# Each present name, and the one in pickles.
_RENAMED = {"WeakModule": "Parent", "bind_cache_scales": "offer_scales"}
_PREFIX = f"{__package__}."


class _OldPaths(MetaPathFinder, Loader):
    """Nothing is imported until a pickle asks, since some of these modules need transformers."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_old = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MOVED
        return ModuleSpec(name, self, is_package=True) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        if new := MOVED[module.__name__.removeprefix(_PREFIX)]:
            for name, value in vars(importlib.import_module(_PREFIX + new)).items():
                if not name.startswith("__"):
                    setattr(module, _RENAMED.get(name, name), value)


sys.meta_path.append(_OldPaths())
