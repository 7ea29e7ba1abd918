"""torchao's float8 inference configs, as ours of the same meaning."""

import dataclasses
from collections.abc import Callable
from typing import NoReturn, cast

from torchao.core.config import AOBaseConfig
from torchao.float8.inference import Float8MMConfig as TorchaoMMConfig
from torchao.quantization.quantize_.common import KernelPreference

from ..core.formats import FORMATS
from ..core.specs import Float8MMConfig, MxRule
from .config import Config, Float8DynamicConfig, Float8WeightOnlyConfig, MXFP8Config, check_config

MX_RULES: dict[str, MxRule] = {"RCEIL": "ceil", "FLOOR": "floor"}

_WAYS_OUT = {
    "FqnToConfig": "call f8sub's quantize_ once for each config, with a filter_fn",
    "Float8StaticActivationFloat8WeightConfig": "use f8sub.Float8StaticConfig, and then calibrate_",
}


def checked_config(config: object) -> Config:
    """One of ours stays as it is. An option of torchao's that is not translated must have its default."""
    name = type(config).__name__ if type(config).__module__.startswith("torchao.") else ""
    if name in _WAYS_OUT:
        raise TypeError(f"f8sub does not take torchao's {name}; {_WAYS_OUT[name]}")
    if name not in _TRANSLATIONS:
        check_config(config)
        return cast(Config, config)
    options = _Options(config)
    options.take("set_inductor_config")  # It tunes the compiler for the whole process, which f8sub's kernels ignore.
    translated = _TRANSLATIONS[name](options)
    for field in dataclasses.fields(config):  # type: ignore[arg-type]
        if field.name in options.left and options.left[field.name] != field.default:
            options.refuse(field.name, f"leave it at {field.default!r}")
    return translated


def mm_config_of(theirs: TorchaoMMConfig | None, preference: KernelPreference) -> Float8MMConfig:
    config = Float8MMConfig() if theirs is None else Float8MMConfig(**theirs._asdict())
    if preference == KernelPreference.EMULATED or config.emulate:
        return dataclasses.replace(config, emulate=True)
    return dataclasses.replace(config, backend="scaled_mm" if preference == KernelPreference.TORCH else None)


class _Options:
    """The fields of a config of torchao's, and those of them that nothing has taken yet."""

    def __init__(self, config: AOBaseConfig) -> None:
        self.config, self.left = config, dict(vars(config))

    def take(self, *names: str) -> dict:
        return {name: self.left.pop(name) for name in names if name in self.left}

    def take_mm_config(self) -> Float8MMConfig:
        preference = self.left.pop("kernel_preference")
        if preference not in (KernelPreference.AUTO, KernelPreference.TORCH, KernelPreference.EMULATED):
            self.refuse("kernel_preference", "use AUTO, TORCH or EMULATED")
        return mm_config_of(self.left.pop("mm_config", None), preference)

    def refuse(self, name: str, way_out: str) -> NoReturn:
        kind, value = type(self.config).__name__, getattr(self.config, name)
        raise ValueError(f"f8sub cannot honour {name}={value!r} of torchao's {kind}; {way_out}")


def _dynamic(options: _Options) -> Config:
    same = options.take("granularity", "activation_dtype", "weight_dtype", "activation_value_lb", "activation_value_ub")
    return Float8DynamicConfig(**same, mm_config=options.take_mm_config())


def _weight_only(options: _Options) -> Config:
    return Float8WeightOnlyConfig(**options.take("granularity", "weight_dtype"))


def _mx(options: _Options) -> Config:
    if options.left["weight_dtype"] not in FORMATS:
        options.refuse("weight_dtype", "use a float8 dtype")
    if (rule := MX_RULES.get(options.left.pop("scaling_mode").name)) is None:
        options.refuse("scaling_mode", f"use {' or '.join(MX_RULES)}")
    dtypes = options.take("activation_dtype", "weight_dtype")
    return MXFP8Config(mx_rule=rule, **dtypes, mm_config=options.take_mm_config())


# By name, because importing torchao's prototypes takes long.
_TRANSLATIONS: dict[str, Callable[[_Options], Config]] = {
    "Float8DynamicActivationFloat8WeightConfig": _dynamic,
    "Float8WeightOnlyConfig": _weight_only,
    "MXDynamicActivationMXWeightConfig": _mx,
}
