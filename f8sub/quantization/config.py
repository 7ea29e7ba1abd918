"""What `quantize_` does to a layer. Configs are checked when built, and frozen."""

import math
import re
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torchao.core.config import AOBaseConfig

from ..core.formats import MX_BLOCK, check_code_dtype
from ..core.granularity import PerBlock, PerRow, PerTensor, grid_for, normalize_for_weight, normalize_pair
from ..core.scheme import (
    LAYER_PARTS,
    Float8Spec,
    activation_of,
    check_spec,
    is_plain,
    spec_of_activation,
    spec_of_blocks,
)
from ..core.specs import ActivationSpec, Float8MMConfig, MxRule, check_mx_rule, checked_mm_config


class F8subPair(NamedTuple):
    """torchao's `config_to_dict` refuses a plain tuple. Pickled and serialized configs name this class."""

    first: object
    second: object

    def __repr__(self) -> str:
        return repr(tuple(self))


@dataclass(frozen=True, kw_only=True)
class Config(AOBaseConfig):
    """What every config takes.

    Args:
        targets: Module names, "re:" and a regex, or classes. None leaves the choice to `quantize_`.
        ignore: The same, for modules that stay as they are, with all that is inside them.
        mm_config: How products are computed.
    """

    mm_config: Float8MMConfig | None = None
    targets: Any = field(default=None, hash=False)  # Lists, because torchao cannot serialize a tuple.
    ignore: Any = field(default=None, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "mm_config", checked_mm_config(self.mm_config))
        for role in "targets", "ignore":
            if (patterns := getattr(self, role)) is not None:
                object.__setattr__(self, role, list(checked_patterns(patterns, role)))

    @property
    def _specs(self) -> dict[str, Float8Spec]:
        """For each part of a layer that is quantized."""
        raise NotImplementedError

    @property
    def activation(self) -> ActivationSpec | None:
        """For the `activation` argument of Float8Tensor's constructors."""
        spec = self._specs.get("input")
        if spec is not None and (not is_plain(spec) or spec.strategy == "attn_head"):
            raise ValueError(f"A Float8Tensor cannot cast its input as {spec!r}; give this config to quantize_")
        return None if spec is None else activation_of(spec)


@dataclass(frozen=True)
class Float8SchemeConfig(Config):
    """The general form, with a `Float8Spec` for each part of a layer. A part without one stays dense.

    On an attention module, `input` is for its queries, keys and values. See `Config` for the keywords.
    """

    weight: Float8Spec | None = None
    input: Float8Spec | None = None
    output: Float8Spec | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for part, spec in self._specs.items():
            if not isinstance(spec, Float8Spec):
                raise ValueError(f"{part} must be None or a Float8Spec; got {spec!r}")
            check_spec(spec, "q" if (part, spec.strategy) == ("input", "attn_head") else part)
        if self.weight is not None and (block := self.weight.block_structure):
            object.__setattr__(self, "weight", replace(self.weight, block_structure=F8subPair(*block)))  # type: ignore[arg-type]
        if self.targets is None and not self._specs:
            raise ValueError("Give a weight, input or output spec; or give targets, to clear their activation settings")

    @property
    def _specs(self) -> dict[str, Float8Spec]:
        return {part: spec for part in LAYER_PARTS if (spec := getattr(self, part)) is not None}


@dataclass(frozen=True)
class Float8DynamicConfig(Config):
    """Float8 weights, and activations that are cast to float8 on every call. See `Config` for more keywords.

    Args:
        granularity: `PerTensor()` (the default), `PerRow()`, `PerGroup(n)`, `PerBlock([128, 128])`, or an
            (activation, weight) pair. It is stored as the pair.
        activation_dtype: The activations' float8 format.
        weight_dtype: The weights' float8 format.
        activation_value_lb: A lower bound on the amax from which an activation scale is computed.
        activation_value_ub: An upper bound on it. Larger activations saturate.
    """

    granularity: Any = field(default=None, hash=False)  # A PerBlock holds a list.
    _: KW_ONLY
    activation_dtype: torch.dtype = torch.float8_e4m3fn
    weight_dtype: torch.dtype = torch.float8_e4m3fn
    activation_value_lb: float | None = None
    activation_value_ub: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "granularity", F8subPair(*normalize_pair(self.granularity)))
        check_code_dtype(self.activation_dtype, "activation_dtype")
        check_code_dtype(self.weight_dtype, "weight_dtype")
        _check_bounds(self.activation_value_lb, self.activation_value_ub)

    @property
    def activation(self) -> ActivationSpec:
        tokens, k = grid_for(self.granularity[0], 2).axes
        lower, upper = self.activation_value_lb or 0, self.activation_value_ub or math.inf
        return ActivationSpec(self.activation_dtype, tokens.block, k.block, float(lower), float(upper))

    @property
    def _specs(self) -> dict[str, Float8Spec]:
        weight = _weight_spec(self.granularity[1], self.weight_dtype)
        return {"weight": weight, "input": spec_of_activation(self.activation)}


@dataclass(frozen=True)
class Float8WeightOnlyConfig(Config):
    """Float8 weights; activations are left alone. See `Config` for more keywords.

    Args:
        granularity: `PerRow()` (the default), `PerTensor()`, `PerGroup(n)` or `PerBlock([rows, columns])`.
        weight_dtype: The weights' float8 format.
    """

    granularity: Any = field(default=None, hash=False)
    _: KW_ONLY
    weight_dtype: torch.dtype = torch.float8_e4m3fn

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "granularity", normalize_for_weight(self.granularity))
        check_code_dtype(self.weight_dtype, "weight_dtype")

    @property
    def _specs(self) -> dict[str, Float8Spec]:
        return {"weight": _weight_spec(self.granularity, self.weight_dtype)}


@dataclass(frozen=True)
class Float8StaticConfig(Config):
    """Float8 weights, and one scale for each layer's input, which `calibrate_` sets. See `Config` for more keywords.

    Args:
        granularity: For weights: `PerTensor()` (the default), `PerRow()`, `PerGroup(n)` or `PerBlock([rows, columns])`.
        activation_dtype: The activations' float8 format.
        weight_dtype: The weights' float8 format.
        attention: "tensor" or "attn_head", to also calibrate scales for attention's queries, keys and values.
    """

    granularity: Any = field(default=None, hash=False)
    _: KW_ONLY
    activation_dtype: torch.dtype = torch.float8_e4m3fn
    weight_dtype: torch.dtype = torch.float8_e4m3fn
    attention: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "granularity", normalize_for_weight(self.granularity or PerTensor()))
        check_code_dtype(self.activation_dtype, "activation_dtype")
        check_code_dtype(self.weight_dtype, "weight_dtype")
        if self.attention not in (None, "tensor", "attn_head"):
            raise ValueError(f'attention must be None, "tensor" or "attn_head"; got {self.attention!r}')

    @property
    def _specs(self) -> dict[str, Float8Spec]:
        weight = _weight_spec(self.granularity, self.weight_dtype)
        return {"weight": weight, "input": Float8Spec(dtype=self.activation_dtype)}


@dataclass(frozen=True, kw_only=True)
class MXFP8Config(Config):
    """Weights and activations in blocks of 32 along K, each with a one-byte scale. See `Config` for more keywords.

    Args:
        mx_rule: "ceil" rounds a scale up, so that nothing is clipped. "floor" is the OCP specification's rule.
        weight_only: Leave activations alone.
        activation_dtype: The activations' float8 format.
        weight_dtype: The weights' float8 format.
    """

    mx_rule: MxRule = "ceil"
    weight_only: bool = False
    activation_dtype: torch.dtype = torch.float8_e4m3fn
    weight_dtype: torch.dtype = torch.float8_e4m3fn

    def __post_init__(self) -> None:
        super().__post_init__()
        check_mx_rule(self.mx_rule, is_optional=False)
        if not isinstance(self.weight_only, bool):
            raise ValueError(f"weight_only must be True or False; got {self.weight_only!r}")
        check_code_dtype(self.activation_dtype, "activation_dtype")
        check_code_dtype(self.weight_dtype, "weight_dtype")

    @property
    def _specs(self) -> dict[str, Float8Spec]:
        blocks: dict[str, Any] = {"strategy": "group", "group_size": MX_BLOCK, "mx_rule": self.mx_rule}
        cast = {} if self.weight_only else {"input": Float8Spec(**blocks, dynamic=True, dtype=self.activation_dtype)}
        return {"weight": Float8Spec(**blocks, dtype=self.weight_dtype)} | cast


CONFIGS = Float8DynamicConfig, Float8WeightOnlyConfig, Float8StaticConfig, MXFP8Config, Float8SchemeConfig

# The names by which a command line asks for a config.
GRANULARITIES = {"tensor": PerTensor(), "row": PerRow(), "block": PerBlock([128, 128])}
SCHEMES = [*GRANULARITIES, "mxfp8"]


def named_config(scheme: str, weight_only: bool) -> Config:
    if scheme == "mxfp8":
        return MXFP8Config(weight_only=weight_only)
    return (Float8WeightOnlyConfig if weight_only else Float8DynamicConfig)(GRANULARITIES[scheme])


def check_config(config: object) -> None:
    if not isinstance(config, CONFIGS):
        names = ", ".join(f"{kind.__qualname__}(...)" for kind in CONFIGS)
        raise TypeError(f"config must be an f8sub {names}; got {config!r}")


def checked_patterns(patterns: object, role: str) -> tuple[str, ...]:
    """A class stands for its name, and one pattern for a list of it."""
    given: Any = patterns if isinstance(patterns, list | tuple) else [patterns]
    checked = tuple(pattern.__name__ if isinstance(pattern, type) else pattern for pattern in given)
    for pattern in checked:
        if not isinstance(pattern, str):
            raise ValueError(f'{role} must be module names, "re:" and a regex, or classes; got {pattern!r}')
        try:
            re.compile(pattern[3:] if pattern.startswith("re:") else "")
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"{pattern!r} in {role} is not a valid regex: {error}") from error
    return checked


def _weight_spec(granularity: object, dtype: torch.dtype) -> Float8Spec:
    return spec_of_blocks([axis.block for axis in grid_for(granularity, 2).axes], (1, 1), dtype)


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
