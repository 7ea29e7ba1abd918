"""The names under which a checkpoint holds a model's experts: one linear layer for each expert and section."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ...models.slots import WeightSlot, expert_slots
from ...models.tables import EXPERTS, JOINED_WEIGHTS, STACKING_STEPS

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightTransform

_EXPERT_LAYER = re.compile(r"(?P<prefix>.+)\.(?P<index>0|[1-9]\d{0,8})(\.(?P<leaf>[^.\d][^.]*))?")


class Stack(NamedTuple):
    slot: WeightSlot
    leaves: list[str]  # The last part of each section's name, such as w1 and w3.
    converter: "WeightTransform | None"  # transformers' rule for stacking such layers, if it has one.

    @property
    def key(self) -> str:
        return self.slot.key

    @property
    def layer_shape(self) -> tuple[int, int]:
        inputs, outputs = self.slot.widths
        return outputs // len(self.leaves), inputs

    def names(self, prefix: str) -> list[list[str]]:
        """The layers' names in the files, by expert and section. `prefix` stands for the module."""
        experts = range(self.slot.shape[0])
        return [[f"{prefix}.{index}.{leaf}".removesuffix(".weight") for leaf in self.leaves] for index in experts]


def stacks_of(model: "PreTrainedModel") -> dict[str, Stack]:
    """The model's stacks of experts, by their keys in the state dict."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    slots = expert_slots(model)
    rules = [rule for rule in get_model_conversion_mapping(model) if _only_stacks(rule)] if slots else []
    return {stack.key: stack for stack in (_stack(slot, rules) for slot in slots)}


def _only_stacks(rule: "WeightTransform") -> bool:
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in getattr(rule, "operations", ())]
    return steps in STACKING_STEPS


def _stack(slot: WeightSlot, rules: list["WeightTransform"]) -> Stack:
    plain = Stack(slot, _plain_leaves(slot), None)
    for rule in () if slot.is_transposed else rules:
        leaves = [pattern.replace("\\", "").split(".")[-2] for pattern in rule.source_patterns]
        if rule.rename_source_key(f"{slot.module_name}.0.{leaves[0]}.weight")[0] == plain.key:
            return Stack(slot, leaves, rule)
    return plain


def _plain_leaves(slot: WeightSlot) -> list[str]:
    return list(JOINED_WEIGHTS[slot.attribute]) if slot.sections > 1 else [slot.attribute]


def stack_holding(
    name: str, stacks: dict[str, Stack], key_of: Callable[[str], tuple[str | None, bool]]
) -> tuple[Stack, str] | None:
    """The stack that a layer of the files belongs to, with the leaves that the files use, and the layer's prefix."""
    if not stacks or (match := _EXPERT_LAYER.fullmatch(name)) is None:
        return None
    keys = (key_of(f"{match['prefix']}.{attribute}")[0] for attribute in EXPERTS.weights)
    for stack in (stacks[key] for key in keys if key in stacks):
        for leaves in stack.leaves, _plain_leaves(stack.slot), [stack.slot.attribute]:
            if (match["leaf"] or "weight") in leaves:
                return stack._replace(leaves=leaves), match["prefix"]
    return None
