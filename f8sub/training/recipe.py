"""The settings of a training layer. Saved models name `TrainingRecipe`, so it cannot move."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch

from ..core.formats import MX_BLOCK, check_code_dtype
from ..core.grid import WHOLE, Axis
from ..core.specs import Float8MMConfig, ScaleRule, checked_mm_config


class OperandScaling(NamedTuple):
    axes: tuple[Axis, Axis]  # They apply to every operand, laid out as [rows, K].
    rule: ScaleRule
    gradient_dtype: torch.dtype  # One scale for a whole gradient needs the wider range of e5m2.


SCALINGS = {
    "tensorwise": OperandScaling((Axis(WHOLE), Axis(WHOLE)), ScaleRule(), torch.float8_e5m2),
    "rowwise": OperandScaling((Axis(1), Axis(WHOLE)), ScaleRule(), torch.float8_e4m3fn),
    "mxfp8": OperandScaling((Axis(1), Axis(MX_BLOCK)), ScaleRule(mx_rule="ceil"), torch.float8_e4m3fn),
}


@dataclass(frozen=True)
class TrainingRecipe:
    """How a layer casts and multiplies.

    Args:
        scaling: "tensorwise", "rowwise" or "mxfp8".
        activation_dtype: The input's float8 format.
        weight_dtype: The weight's float8 format.
        gradient_dtype: The format of the output's gradient. The default is e5m2 for "tensorwise", and otherwise e4m3.
        stochastic_rounding: Round the output's gradient stochastically, with seeds from torch's generator.
        use_main_grad: Add the weight's gradient to the float32 tensor `weight.main_grad`, and leave `weight.grad`.
            Eval mode, and other uses of a tied weight, still write to `weight.grad`.
        mm_config: How products are computed. Its `use_fast_accum` applies to the forward product alone.
    """

    scaling: str = "tensorwise"
    _: KW_ONLY
    activation_dtype: torch.dtype = torch.float8_e4m3fn
    weight_dtype: torch.dtype = torch.float8_e4m3fn
    gradient_dtype: torch.dtype = None  # type: ignore[assignment]
    stochastic_rounding: bool = False
    use_main_grad: bool = False
    mm_config: Float8MMConfig = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if not isinstance(self.scaling, str) or self.scaling not in SCALINGS:
            raise ValueError(f"The scaling must be one of {', '.join(map(repr, SCALINGS))}; got {self.scaling!r}")
        if self.gradient_dtype is None:
            object.__setattr__(self, "gradient_dtype", SCALINGS[self.scaling].gradient_dtype)
        object.__setattr__(self, "mm_config", checked_mm_config(self.mm_config))
        for name in "activation_dtype", "weight_dtype", "gradient_dtype":
            check_code_dtype(getattr(self, name), name)
        for name in "stochastic_rounding", "use_main_grad":
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False; got {value!r}")


_BY_NAME = {name: TrainingRecipe(name) for name in SCALINGS}


def checked_recipe(recipe: object) -> TrainingRecipe:
    if isinstance(recipe, TrainingRecipe):
        return recipe
    if not isinstance(recipe, str) or recipe not in _BY_NAME:
        raise ValueError(f"recipe must be a TrainingRecipe or one of {', '.join(map(repr, SCALINGS))}; got {recipe!r}")
    return _BY_NAME[recipe]
