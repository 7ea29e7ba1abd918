"""What `quantize_` does to a layer. Configs are checked when built, and frozen."""

from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

import torch

from .formats import check_code_dtype
from .from_torchao import AOBaseConfig, Granularity
from .granularity import grid_for, normalize_for_weight, normalize_pair
from .specs import ActivationSpec, Float8MMConfig, checked_mm_config


@dataclass(frozen=True)
class Float8DynamicConfig(AOBaseConfig):
    """Float8 weights, and activations that are cast to float8 on every call.

    Args:
        granularity: `PerTensor()` (the default), `PerRow()`, `PerBlock([128, 128])`, or an (activation, weight)
            pair. It is stored as the pair.
        activation_dtype: The activations' float8 format.
        weight_dtype: The weights' float8 format.
        activation_value_lb: A lower bound on the amax from which an activation scale is computed.
        activation_value_ub: An upper bound on it. Larger activations saturate.
        mm_config: How products are computed.
    """

    granularity: Any = field(default=None, hash=False)  # A PerBlock holds a list.
    _: KW_ONLY
    activation_dtype: torch.dtype = torch.float8_e4m3fn
    weight_dtype: torch.dtype = torch.float8_e4m3fn
    activation_value_lb: float | None = None
    activation_value_ub: float | None = None
    mm_config: Float8MMConfig | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "granularity", normalize_pair(self.granularity))
        object.__setattr__(self, "mm_config", checked_mm_config(self.mm_config))
        check_code_dtype(self.activation_dtype, "activation_dtype")
        check_code_dtype(self.weight_dtype, "weight_dtype")
        _check_bounds(self.activation_value_lb, self.activation_value_ub)

    @property
    def activation(self) -> ActivationSpec:
        """For the `activation` argument of Float8Tensor's constructors."""
        tokens, k = grid_for(self.granularity[0], 2).axes
        lower, upper = self.activation_value_lb or 0, self.activation_value_ub or "inf"
        return ActivationSpec(self.activation_dtype, tokens.block, k.block, float(lower), float(upper))

    @property
    def _weight_granularity(self) -> Granularity:
        return self.granularity[1]


@dataclass(frozen=True)
class Float8WeightOnlyConfig(AOBaseConfig):
    """Float8 weights; activations are left alone.

    Args:
        granularity: `PerRow()` (the default), `PerTensor()` or `PerBlock([rows, columns])`.
        weight_dtype: The weights' float8 format.
        mm_config: How products are computed.
    """

    granularity: Any = field(default=None, hash=False)  # A PerBlock holds a list.
    _: KW_ONLY
    weight_dtype: torch.dtype = torch.float8_e4m3fn
    mm_config: Float8MMConfig | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "granularity", normalize_for_weight(self.granularity))
        object.__setattr__(self, "mm_config", checked_mm_config(self.mm_config))
        check_code_dtype(self.weight_dtype, "weight_dtype")

    @property
    def activation(self) -> None:
        return None

    @property
    def _weight_granularity(self) -> Granularity:
        return self.granularity


Config = Float8DynamicConfig | Float8WeightOnlyConfig


def _check_bounds(lower: Any, upper: Any) -> None:
    largest = torch.finfo(torch.float32).max
    for name, bound in (("activation_value_lb", lower), ("activation_value_ub", upper)):
        is_number = isinstance(bound, Real) and not isinstance(bound, bool)
        if bound is not None and not (is_number and 0 <= bound <= largest):
            raise ValueError(f"{name} must be None or a finite float32 number ≥ 0; got {bound!r}")
    if upper is not None and (upper == 0 or upper < (lower or 0)):
        raise ValueError(
            f"activation_value_ub must be above 0 and not below activation_value_lb ({lower}); got {upper}"
        )
