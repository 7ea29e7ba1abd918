"""Which of a model's layers and attention modules a config applies to, and why the others are left."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from . import layers
from .config import Config, Float8DynamicConfig, Float8StaticConfig, Float8WeightOnlyConfig
from .layers import ALREADY_QUANTIZED, FilterFn, Slot
from .quantizer import Float8Quantizer
from .report import grouped_names
from .scheme import Float8Spec, check_spec
from .targets import Identity, matches


class Selection(NamedTuple):
    slots: list[Slot]
    attention: dict[str, nn.Module]
    attention_spec: Float8Spec | None
    skipped: dict[str, str]


def select(model: nn.Module, config: Config, filter_fn: FilterFn | None = None) -> Selection:
    modules = {name: module for name, module in model.named_modules() if not isinstance(module, Float8Quantizer)}
    defaults, ignored = layers.Defaults(model), _with_contents(_matching(modules, config.ignore), modules)
    targeted = None if config.targets is None else _matching(modules, config.targets)
    slots: list[Slot] = []
    skipped: dict[str, str] = {}
    for name, module in modules.items():
        own = layers.slots_of(module, name)
        if not own:
            skipped |= defaults.uncovered_weights(module, name)
            continue
        refusal = "ignored" if name in ignored else None if targeted is None or name in targeted else "not a target"
        if refusal is None and filter_fn is not None and not filter_fn(module, name):
            refusal = "refused by filter_fn"
        for slot in own:
            reason = layers.why_impossible(slot)
            reason = None if reason == ALREADY_QUANTIZED and _applies_again(config, slot) else reason
            uses_defaults = filter_fn is None and targeted is None and not slot.is_quantized
            if reason := reason or refusal or (defaults.why_left(slot) if uses_defaults else None):
                skipped[slot.name] = reason
            else:
                slots.append(slot)

    # A pattern that also matches a module's children is meant for them.
    named = [name for name in _innermost(targeted or {}) if name not in ignored]
    attention = {name: modules[name] for name in named if layers.is_attention(modules[name])}
    others = {name: modules[name] for name in named if name not in attention and not layers.slots_of(modules[name], "")}
    spec = _attention_spec(config, attention)
    if isinstance(config, Float8StaticConfig) and config.attention is not None:
        attention = {name: m for name, m in modules.items() if layers.is_attention(m) and name not in ignored}
        spec = Float8Spec(config.attention, dtype=config.activation_dtype)
        if not attention:
            raise ValueError(f"{type(model).__name__} has no attention module of transformers' kind; drop attention=")
    return Selection(slots, attention, spec, skipped | _left_with_a_warning(others, config))


def warn_of_unused_patterns(model: nn.Module, config: Config) -> None:
    if unused := unused_patterns(model, [*(config.targets or ()), *config.ignore]):
        warnings.warn(f"No module of this model matches {', '.join(map(repr, unused))}", stacklevel=3)


def unused_patterns(model: nn.Module, patterns: Iterable[str]) -> list[str]:
    modules = dict(model.named_modules())
    return [pattern for pattern in patterns if not _matching(modules, [pattern])]


def _matching(modules: dict[str, nn.Module], patterns: Iterable[str]) -> dict[str, nn.Module]:
    return {name: module for name, module in modules.items() if matches(patterns, Identity.of(module, name))}


def _with_contents(chosen: dict[str, nn.Module], modules: dict[str, nn.Module]) -> set[str]:
    inside = {id(child) for module in chosen.values() for child in module.modules()}
    return {name for name, module in modules.items() if id(module) in inside}


def _innermost(chosen: dict[str, nn.Module]) -> list[str]:
    ids = set(map(id, chosen.values()))
    return [name for name, module in chosen.items() if not any(id(child) in ids for child in module.children())]


def _applies_again(config: Config, slot: Slot) -> bool:
    """Without targets these two presets quantize what is left, so that each call can give other layers a config."""
    if not isinstance(config, Float8DynamicConfig | Float8WeightOnlyConfig) or config.targets is not None:
        return True
    return not slot.is_coded and getattr(slot.weight, "activation_scale", None) is not None


def _attention_spec(config: Config, attention: dict[str, nn.Module]) -> Float8Spec | None:
    specs = config._specs
    if attention and (others := " or ".join(part for part in specs if part != "input")):
        raise ValueError(
            f"{next(iter(attention))} is an attention module, which takes input settings only, and no {others} "
            "settings. To quantize its projections, make them the targets."
        )
    if attention and "input" in specs:
        check_spec(specs["input"], "q")
    return specs.get("input")


def _left_with_a_warning(targets: dict[str, nn.Module], config: Config) -> dict[str, str]:
    spec, reasons = config._specs.get("weight"), {}
    for name, module in targets.items():
        weight = module._parameters.get("weight")
        if weight is not None and weight.dim() < 2 and spec is not None and spec.strategy in ("channel", "block"):
            raise ValueError(
                f"{spec.strategy} scales need two dimensions, and the weight of {name} has {weight.dim()}; take it "
                "out of the targets"
            )
        reasons[name] = "it has no weight" if weight is None else "it is no linear layer or embedding"
    for reason in dict.fromkeys(reasons.values()):
        names = grouped_names([name or "the model" for name in reasons if reasons[name] == reason])
        warnings.warn(f"Skipping the target {', '.join(names)}: {reason}", stacklevel=5)
    return reasons
