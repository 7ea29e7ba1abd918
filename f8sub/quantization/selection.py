"""Which of a model's layers and attention modules a config applies to, and why the others are left.

A pattern chooses modules as compressed-tensors does: by exact name, by `re:` and a regex, or by the name of a class.
"""

import functools
import re
import warnings
from collections.abc import Collection, Container, Iterable, Sequence
from typing import NamedTuple

from torch import nn

from ..core.scheme import Float8Spec, check_spec
from ..models.attention import check_observable, is_attention
from ..models.defaults import NO_LAYER, Defaults
from ..models.slots import FilterFn, WeightSlot, expert_slots, parameter_slots, slots_of, why_impossible
from ..nn.quantizer import Float8Quantizer, quantizers_of
from .config import Config, Float8DynamicConfig, Float8SchemeConfig, Float8WeightOnlyConfig, MXFP8Config
from .parts import needs_quantizers
from .report import grouped_names


class Identity(NamedTuple):
    """What a pattern can match."""

    names: Collection[str]  # Several, where a checkpoint and its model spell a name differently.
    classes: Container[str]

    @classmethod
    def of(cls, module: nn.Module, *names: str) -> "Identity":
        return cls(names, [base.__name__ for base in type(module).__mro__])


def best_match(patterns: Iterable[str], module: Identity) -> str | None:
    """A name comes before a regex, which is anchored at the start only, and a regex before a class."""
    ranked = []
    for pattern in patterns:
        if pattern in module.names:
            return pattern
        if pattern.startswith("re:") and any(re.match(pattern[3:], name) for name in module.names):
            ranked.append((0, pattern))
        elif pattern in module.classes:
            ranked.append((1, pattern))
    return min(ranked)[1] if ranked else None


def matches(patterns: Iterable[str], module: Identity) -> bool:
    return best_match(patterns, module) is not None


class Selection(NamedTuple):
    slots: list[WeightSlot]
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
    defaults = Defaults(model)

    def why_left(slot: WeightSlot, refusal: str | None) -> str | None:
        if (reason := why_impossible(slot)) and not (slot.is_quantized and applies_again(config, slot)):
            return reason
        if slot.module in ignored or _names_stack(config.ignore or (), slot):
            return "ignored"
        if targeted is not None and slot.module not in targeted and not _names_stack(config.targets, slot):
            return "not a target"
        if refusal:
            return refusal
        if slot.is_experts and needs_quantizers(slot, config._specs):
            return "experts take only schemes that a Float8Tensor holds"
        return defaults.why_left(slot) if filter_fn is None and targeted is None and not slot.is_quantized else None

    def is_chosen(module: nn.Module, name: str) -> bool:
        if module in ignored or (targeted is not None and module not in targeted):
            return False
        try:
            return targeted is not None if filter_fn is None else bool(filter_fn(module, name))
        except Exception:  # A filter that was written for linear layers can fail on another kind in any way.
            return False

    slots: list[WeightSlot] = []
    skipped: dict[str, str] = {}
    for name, module in modules.items():
        if not (own := slots_of(module, name)):
            skipped |= defaults.uncovered_weights(module, name, functools.partial(is_chosen, module, name))
        refusal = _refusal_of(filter_fn, own[0]) if own and filter_fn is not None else None
        for slot in own:
            if reason := why_left(slot, refusal):
                skipped[slot.name] = reason
            else:
                slots.append(slot)

    # A pattern that also matches a module's children is meant for them.
    matched = (_matching(model, [pattern]) for pattern in config.targets or ())
    innermost = {module for found in matched for module in found if found.isdisjoint(module.children())} - ignored
    innermost -= {child for slot in expert_slots(model) for child in slot.module.children()}  # Activations.
    others = {name: m for name, m in modules.items() if m in innermost and not slots_of(m, name)}
    attention = {name: others.pop(name) for name in list(others) if is_attention(others[name])}
    spec = _attention_spec(config, attention)
    if not isinstance(config, Float8SchemeConfig):
        attention, spec = _attention_of_preset(config, modules, slots)
    for name, module in attention.items():
        if spec is not None and not spec.dynamic:
            check_observable(name, module)
    return Selection(slots, attention, spec, skipped | _left_with_a_warning(others, config))


def _names_stack(patterns: Sequence[str], slot: WeightSlot) -> bool:
    """One module holds all the projections of its experts, so a pattern may also name one of those."""
    return slot.is_experts and matches(patterns, Identity([slot.name], ()))


def _refusal_of(filter_fn: FilterFn, slot: WeightSlot) -> str | None:
    try:
        return None if filter_fn(slot.module, slot.module_name) else "refused by filter_fn"
    except AttributeError as error:  # A filter that was written for layers with a `weight`.
        if not slot.is_experts or type(slot.module).__name__ not in str(error):
            raise
        return f"filter_fn cannot judge experts: {error}"


def _attention_of_preset(
    config: Config, modules: dict[str, nn.Module], slots: list[WeightSlot]
) -> tuple[dict[str, nn.Module], Float8Spec | None]:
    """The modules around the chosen layers get scales if the config asks. If not, applying it again clears theirs."""
    strategy = getattr(config, "attention", None)
    inside = {slot.module for slot in slots if strategy or slot.is_quantized}
    around = {name: m for name, m in modules.items() if is_attention(m) and not inside.isdisjoint(m.children())}
    if strategy and not around:
        raise ValueError("No layer to quantize lies in an attention module of transformers' kind; drop attention=")
    return around, Float8Spec(strategy, dtype=config._specs["input"].dtype) if strategy else None


def warn_of_unused_patterns(model: nn.Module, config: Config) -> None:
    if unused := unused_patterns(model, [*(config.targets or ()), *(config.ignore or ())]):
        warnings.warn(f"No module of this model matches {', '.join(map(repr, unused))}", stacklevel=3)


def unused_patterns(model: nn.Module, patterns: Iterable[str]) -> list[str]:
    stacks = expert_slots(model)
    return [p for p in patterns if not _matching(model, [p]) and not any(_names_stack([p], slot) for slot in stacks)]


def _matching(model: nn.Module, patterns: Sequence[str]) -> set[nn.Module]:
    named = model.named_modules(remove_duplicate=False) if patterns else ()
    return {m for name, m in named if matches(patterns, Identity.of(m, name)) and not isinstance(m, Float8Quantizer)}


def applies_again(config: Config, slot: WeightSlot) -> bool:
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
        reasons[name] = NO_LAYER if parameter_slots(module, name) else "it has no weight"
    for reason in dict.fromkeys(reasons.values()):
        names = grouped_names([name or "the model" for name in reasons if reasons[name] == reason])
        warnings.warn(f"Skipping the target {', '.join(names)}: {reason}", stacklevel=4)
    return reasons
