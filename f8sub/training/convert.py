"""Turning a model's linear layers into trainable float8 ones."""

from dataclasses import dataclass

from torch import nn

from ..core import hardware
from ..core.specs import is_emulated
from ..models.defaults import Defaults
from ..models.slots import FilterFn, WeightSlot, check_model, slots_of, why_impossible
from ..quantization.report import grouped_names, grouped_notes
from ..quantization.sharded import is_dtensor
from .linear import Float8Linear
from .recipe import TrainingRecipe, checked_recipe

MIN_FEATURES = 4096  # The smallest square layer that wins in eager mode in bench/training.py, on an H100.


@dataclass(frozen=True, repr=False)
class ConvertReport:
    """Print it for a summary.

    Attributes:
        converted: The names of the layers that now train in float8.
        skipped: The reason for each layer that was left as it was, by name.
    """

    converted: list[str]
    skipped: dict[str, str]

    def __repr__(self) -> str:
        lines = [f"Converted {len(self.converted)} of {len(self.converted) + len(self.skipped)} layers"]
        lines += [f"  converted {names}" for names in grouped_names(self.converted)]
        return "\n".join(lines + grouped_notes("skipped", self.skipped))


def convert_(
    model: nn.Module,
    recipe: str | TrainingRecipe = "tensorwise",
    min_features: int = MIN_FEATURES,
    filter_fn: FilterFn | None = None,
) -> ConvertReport:
    """Make, in place, a model's nn.Linear layers into Float8Linear layers. Parameters and hooks stay as they are.

    Args:
        recipe: "tensorwise", "rowwise", "mxfp8" or a TrainingRecipe.
        min_features: A layer with fewer inputs or outputs stays dense, since its casts would cost more than they save.
        filter_fn: Given (module, name), whether to convert a layer that is large enough. Without it, output heads,
            tied weights and mixture-of-experts routers stay dense.
    """
    check_model(model)
    recipe = checked_recipe(recipe)
    if type(min_features) is not int or min_features < 0:
        raise ValueError(f"min_features must be an int, 0 or more; got {min_features!r}")
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be None or a function of (module, name); got {filter_fn!r}")
    defaults = Defaults(model)

    def why_not_convert(slot: WeightSlot) -> str | None:
        if reason := _why_not_convertible(slot):
            return reason
        if min(slot.widths) < min_features:
            return f"a side is under min_features={min_features}"
        if filter_fn is None:
            return defaults.why_left(slot)
        return None if filter_fn(slot.module, slot.module_name) else "refused by filter_fn"

    slots = [slot for name, module in model.named_modules() for slot in slots_of(module, name)]
    reasons = {slot: why_not_convert(slot) for slot in slots if not slot.is_embedding}
    chosen = [slot for slot, reason in reasons.items() if reason is None]
    for slot in chosen:
        gpu = hardware.describe(slot.weight.device)
        if gpu is not None and not gpu.has_float8 and not is_emulated(recipe.mm_config):
            raise ValueError(
                f"Cannot convert {slot.name}: {gpu} has no float8 arithmetic; train in bfloat16, or give the recipe "
                "mm_config=Float8MMConfig(emulate=True). The model is unchanged."
            )
    report = ConvertReport([slot.name for slot in chosen], {slot.name: why for slot, why in reasons.items() if why})
    for slot in chosen:
        slot.module.__class__ = Float8Linear
        slot.module.recipe = recipe  # type: ignore[assignment]
    return report


def _why_not_convertible(slot: WeightSlot) -> str | None:
    if reason := why_impossible(slot):
        return reason
    if type(slot.module) not in (nn.Linear, Float8Linear):
        return f"it is a {type(slot.module).__name__}, not a plain nn.Linear"
    if "forward" in vars(slot.module):
        return "its forward has been replaced; convert it first"
    return "its weight is sharded; convert before sharding" if is_dtensor(slot.weight) else None
