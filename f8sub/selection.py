"""Which of a model's layers and attention modules a config applies to, and why the others are left."""

import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from . import layers
from .config import Config, Float8DynamicConfig, Float8SchemeConfig, Float8WeightOnlyConfig, MXFP8Config
from .layers import FilterFn, Slot
from .parts import quantizers_of
from .quantizer import Float8Quantizer
from .report import grouped_names
from .scheme import Float8Spec, check_spec
from .targets import Identity, matches


class Selection(NamedTuple):
    slots: list[Slot]
    attention: dict[str, nn.Module]
    attention_spec: Float8Spec | None
    skipped: dict[str, str]

    @property
    def names(self) -> list[str]:
        return [slot.name for slot in self.slots] + (list(self.attention) if self.attention_spec else [])


def select(model: nn.Module, config: Config, filter_fn: FilterFn | None = None) -> Selection:
    modules = {name: module for name, module in model.named_modules() if not isinstance(module, Float8Quantizer)}
    ignored = {inner for module in _matching(model, config.ignore or ()) for inner in module.modules()}
    targeted = None if config.targets is None else _matching(model, config.targets)
    defaults = layers.Defaults(model)

    def why_left(slot: Slot, is_filtered_out: bool) -> str | None:
        if (reason := layers.why_impossible(slot)) and not (slot.is_quantized and applies_again(config, slot)):
            return reason
        if slot.module in ignored:
            return "ignored"
        if targeted is not None and slot.module not in targeted:
            return "not a target"
        if is_filtered_out:
            return "refused by filter_fn"
        return defaults.why_left(slot) if filter_fn is None and targeted is None and not slot.is_quantized else None

    slots: list[Slot] = []
    skipped: dict[str, str] = {}
    for name, module in modules.items():
        if not (own := layers.slots_of(module, name)):
            skipped |= defaults.uncovered_weights(module, name)
        is_filtered_out = bool(own) and filter_fn is not None and not filter_fn(module, name)
        for slot in own:
            if reason := why_left(slot, is_filtered_out):
                skipped[slot.name] = reason
            else:
                slots.append(slot)

    # A pattern that also matches a module's children is meant for them.
    matched = (_matching(model, [pattern]) for pattern in config.targets or ())
    innermost = {module for found in matched for module in found if found.isdisjoint(module.children())} - ignored
    others = {name: m for name, m in modules.items() if m in innermost and not layers.slots_of(m, name)}
    attention = {name: others.pop(name) for name in list(others) if layers.is_attention(others[name])}
    spec = _attention_spec(config, attention)
    if not isinstance(config, Float8SchemeConfig):
        attention, spec = _attention_of_preset(config, modules, slots)
    for name, module in attention.items():
        if spec is not None and not spec.dynamic and not layers.uses_attention_table(module):
            raise ValueError(f"{name} does not use transformers' attention interface, so q, k and v cannot be observed")
    return Selection(slots, attention, spec, skipped | _left_with_a_warning(others, config))


def _attention_of_preset(
    config: Config, modules: dict[str, nn.Module], slots: list[Slot]
) -> tuple[dict[str, nn.Module], Float8Spec | None]:
    """The modules around the chosen layers get scales if the config asks. If not, applying it again clears theirs."""
    strategy = getattr(config, "attention", None)
    inside = {slot.module for slot in slots if strategy or slot.is_quantized}
    around = {name: m for name, m in modules.items() if layers.is_attention(m) and not inside.isdisjoint(m.children())}
    if strategy and not around:
        raise ValueError("No layer to quantize lies in an attention module of transformers' kind; drop attention=")
    return around, Float8Spec(strategy, dtype=config._specs["input"].dtype) if strategy else None


def warn_of_unused_patterns(model: nn.Module, config: Config) -> None:
    if unused := unused_patterns(model, [*(config.targets or ()), *(config.ignore or ())]):
        warnings.warn(f"No module of this model matches {', '.join(map(repr, unused))}", stacklevel=3)


def unused_patterns(model: nn.Module, patterns: Iterable[str]) -> list[str]:
    return [pattern for pattern in patterns if not _matching(model, [pattern])]


def _matching(model: nn.Module, patterns: Sequence[str]) -> set[nn.Module]:
    named = model.named_modules(remove_duplicate=False) if patterns else ()
    return {m for name, m in named if matches(patterns, Identity.of(m, name)) and not isinstance(m, Float8Quantizer)}


def applies_again(config: Config, slot: Slot) -> bool:
    """Without targets, these presets leave what they could have made, so that each call can take other layers."""
    if not isinstance(config, Float8DynamicConfig | Float8WeightOnlyConfig | MXFP8Config) or config.targets is not None:
        return True
    has_quantizers = bool(quantizers_of(slot.module).keys() - {"weight"})
    return has_quantizers or (not slot.is_coded and getattr(slot.weight, "activation_scale", None) is not None)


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
        warnings.warn(f"Skipping the target {', '.join(names)}: {reason}", stacklevel=4)
    return reasons
