"""compressed-tensors: groups of targets, each with a scheme. This is also the format that f8sub writes."""

import re
import warnings
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from ...core.formats import MX_BLOCK, dtype_name
from ...core.scheme import ATTENTION_PARTS, Float8Spec, check_spec, rule_of
from ...core.specs import ScaleRule
from ...quantization.selection import Identity
from ..documents import JsonObject, shortened
from ..limits import MOST_SCHEMES, PER_SCHEME
from ..patterns import Patterns
from .base import CHANNEL, MX, MX_WEIGHT, TENSOR, TOKEN, Dialect, Specs, StoredLayer

MX_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
PART_KEYS = {"weight": "weights", "input": "input_activations", "output": "output_activations"}

_FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", "dense")
_PRESETS: dict[str, Specs] = {
    "UNQUANTIZED": {},
    "FP8": {"weight": TENSOR, "input": TENSOR},
    "FP8_DYNAMIC": {"weight": CHANNEL, "input": TOKEN},
    "FP8_BLOCK": {
        "weight": Float8Spec("block", block_structure=(128, 128)),
        "input": Float8Spec("group", dynamic=True, group_size=128),
    },
    "MXFP8": MX,
    "MXFP8A16": {"weight": MX_WEIGHT},
}
_MX_DTYPES = {dtype_name(dtype): dtype for dtype in MX_DTYPES}


class CompressedTensors(Dialect):
    name = "compressed-tensors"
    needs_attention_scales = has_dense_schemes = True

    def parse(self) -> None:
        settings, groups = self.settings, self.settings.child("config_groups")
        for key in "sparsity_config", "moe_sparsity_config", "transform_config":
            if (machinery := settings.get(key, dict, {})) and not _is_idle(machinery):
                settings.fail(f"{key} is set, and f8sub supports no {key.split('_')[-2]}")
        if len(groups.fields) > MOST_SCHEMES:
            groups.fail(f"there are {len(groups.fields)}, past the limit of {MOST_SCHEMES}")
        self.budget.spend(len(groups.fields) * PER_SCHEME, "its schemes")
        self.by_target: dict[str, Specs] = {}
        for name, group in groups.fields.items():
            if not isinstance(group, list):
                self.by_target |= dict.fromkeys(_patterns(groups.child(name), "targets"), _specs(groups.child(name)))
            elif name.upper() in _PRESETS:
                self.by_target |= dict.fromkeys(_patterns(groups, name), _PRESETS[name.upper()])
            else:
                groups.fail(f"the preset {shortened(name)} is not supported; f8sub reads {', '.join(_PRESETS)}")
        _check_format(settings)
        self.ignore = Patterns(_patterns(settings, "ignore"), settings, "ignore", self.budget)
        self.targets = Patterns(self.by_target, settings, "targets", self.budget)
        self.tells_experts_apart = self.ignore.tell_experts_apart or self.targets.tell_experts_apart
        by_class = [scheme for target, scheme in self.by_target.items() if target.isidentifier() and "weight" in scheme]
        self.of_any_class = _common(by_class)
        self.is_uniform = bool(self.of_any_class and _common(self.by_target.values()))
        cache = settings.child("kv_cache_scheme")
        self.cache = dict.fromkeys("kv", _spec(cache, "k")) if cache.fields else {}

    def _scheme_of(self, module: Identity) -> Specs:
        return next((self.by_target[target] for target in self.targets.matching(module)), {})

    def is_ignored(self, module: Identity) -> bool:
        return bool(self.ignore.matching(module))

    def float8_layer(self, layer: StoredLayer) -> Specs:
        return self._checked(self._scheme_of(layer.identity) or self.of_any_class, layer)  # Its class may be a guess.

    def dense_layer(self, layer: StoredLayer) -> Specs:
        """An uncompressed checkpoint has dense weights beside their scales."""
        specs = {} if self.is_ignored(layer.identity) else self._scheme_of(layer.identity)
        if "weight" not in specs or specs["weight"].dynamic:
            return self._checked(specs, layer)
        is_compressed = self.settings.get("quantization_status", str, "compressed") == "compressed"
        if layer.scale is not None and is_compressed:
            layer.weight.fail(f"is {layer.weight.dtype} beside a scale, where a compressed checkpoint has float8 codes")
        if layer.scale is None and (is_compressed or layer.is_guessed):
            if not layer.is_guessed:
                message = f"{layer.weight.file}: {layer.weight.name} is loaded as dense, though the config covers it"
                warnings.warn(message, stacklevel=2)
            return {}
        return self._checked(specs, layer)

    def float8_choice(self, name: str) -> Hashable:
        return id(self.by_target[name]) if name in self.targets.names else self.targets.regexes_matching(name)

    def dense_choice(self, name: str) -> Hashable:
        return None if name in self.ignore.names or self.ignore.regexes_matching(name) else self.float8_choice(name)

    def _checked(self, specs: Specs, layer: StoredLayer) -> Specs:
        if "input" in specs and specs["input"].strategy == "attn_head":
            self.settings.fail(f"attn_head scales are for attention modules, and {layer.name} is none")
        return specs

    def attention(self, module: Identity) -> Specs:
        for_children = set(self.targets.matching(Identity([f"{name}.k_proj" for name in module.names], ())))
        targets = [target for target in self.targets.matching(module) if target not in for_children]
        specs = self.by_target[targets[0]] if targets and not self.is_ignored(module) else {}
        if specs.keys() - {"input"}:
            self.settings.fail(f"{min(module.names)} is an attention module, which takes input settings only")
        if specs:
            self.settings.checked(check_spec, specs["input"], "q")
        return dict.fromkeys(ATTENTION_PARTS, specs["input"]) if specs else self.cache


def _is_idle(machinery: dict[str, Any]) -> bool:
    """Older releases wrote a sparsity config for dense weights too."""
    is_unstructured = machinery.get("sparsity_structure") in (None, "unstructured", "0:0")
    return (machinery.get("format") == "dense" and is_unstructured) or machinery == {"config_groups": {}}


def _check_format(settings: JsonObject) -> None:
    if (name := settings.get("format", str, "dense")) not in (*_FORMATS, "fakequant"):
        settings.fail(f"the format {shortened(name)} is not supported; f8sub reads {', '.join(_FORMATS)}")


def _common(schemes: Iterable[Specs]) -> Specs:
    """The scheme that all are equal to, if any. Many targets share each, and schemes are slow to compare."""
    different = {id(scheme): scheme for scheme in schemes}.values()
    first = next(iter(different), {})
    return first if all(scheme == first for scheme in different) else {}


def _patterns(settings: JsonObject, key: str) -> list[str]:
    patterns = settings.get(key, (list, str), [])
    if not all(isinstance(pattern, str) for pattern in patterns):
        settings.fail(f'{key} must be module names, "re:" and a regex, or classes; got {shortened(patterns)}')
    return [patterns] if isinstance(patterns, str) else patterns


def _specs(group: JsonObject) -> Specs:
    specs = {
        part: _spec(group.child(key), part) for part, key in PART_KEYS.items() if group.fields.get(key) is not None
    }
    _check_format(group)
    return specs


def _spec(args: JsonObject, part: str) -> Float8Spec:
    kind, bits = args.get("type", str, "int").lower(), args.get("num_bits", int, 8)
    if (kind, bits) != ("float", 8):
        args.fail(f"{kind}{bits} is not supported; f8sub reads 8-bit floats")
    group_size, block = args.get("group_size", int, 0), args.get("block_structure", (list, str), None)
    if isinstance(block, str) and (sizes := re.fullmatch(r"(\d{1,9})x(\d{1,9})", block)):
        block = [int(size) for size in sizes.groups()]
    strategy = args.get("strategy", str, "group" if group_size > 0 else "channel" if group_size == -1 else "tensor")
    dynamic, rule = args.get("dynamic", (bool, str), False), args.child("observer_kwargs")
    options = {
        "dynamic": dynamic.lower() if isinstance(dynamic, str) else dynamic,
        "group_size": group_size if group_size > 0 else None,
        "block_structure": block,
        "symmetric": args.get("symmetric", bool, True),
        "actorder": args.get("actorder", (bool, str), False) in (True, "group", "dynamic"),
    }
    if group_size == MX_BLOCK and args.get("scale_dtype", str, "").endswith(("uint8", "e8m0fnu")):
        if (dtype := rule.get("mx_dtype", str, "float8_e4m3fn")) not in _MX_DTYPES:
            rule.fail(f"mx_dtype must be {' or '.join(_MX_DTYPES)}; got {shortened(dtype)}")
        options |= {"mx_rule": "ceil", "dtype": _MX_DTYPES[dtype]}
    options |= {name: value for name, value in rule.fields.items() if name in ScaleRule._fields}
    spec = args.checked(Float8Spec, strategy.lower(), **options)
    args.checked(check_spec, spec, "q" if (part, spec.strategy) == ("input", "attn_head") else part)
    return spec


def args_of(spec: Float8Spec) -> dict[str, Any]:
    """This is the inverse of `_spec`. A global scale would be 1, so tensor_group is written as group.

    What compressed-tensors has no words for goes into `observer_kwargs`, which it keeps unread.
    """
    rule = {name: value for name, value in rule_of(spec)._asdict().items() if value != ScaleRule._field_defaults[name]}
    args = {
        "num_bits": 8,
        "type": "float",
        "strategy": "group" if spec.strategy == "tensor_group" else spec.strategy,
        "dynamic": bool(spec.dynamic),
        "symmetric": spec.symmetric,
        "group_size": spec.group_size,
        "block_structure": spec.block_structure and list(spec.block_structure),
    }
    if spec.mx_rule is not None:
        args["scale_dtype"] = "torch.uint8"
        if spec.mx_rule == "ceil":
            del rule["mx_rule"]
        if spec.dtype != MX_DTYPES[0]:
            rule["mx_dtype"] = dtype_name(spec.dtype)
    return args | ({"actorder": "group"} if spec.actorder else {}) | ({"observer_kwargs": rule} if rule else {})
