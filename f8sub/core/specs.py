"""The frozen settings that a weight carries: how its input is cast, and how the product is computed."""

import math
from dataclasses import KW_ONLY, asdict, dataclass, fields
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import torch

from .formats import E8M0, dtype_name, dtype_named

BACKEND_NAMES = ("reference", "scaled_mm", "triton", "gluon")
MxRule = Literal["ceil", "floor"]
PrologueKind = Literal["rms_norm", "rms_norm_float32", "rms_norm_plus_one", "silu_mul", "gelu_mul"]


Self = TypeVar("Self")


class _Immutable:
    def __deepcopy__(self: Self, memo: object) -> Self:
        """Before every compiled call, torch compares each weight's settings with a copy. Identity is quickest."""
        return self


@dataclass(frozen=True)
class Float8MMConfig(_Immutable):
    """How products are computed.

    Args:
        emulate: Compute in float32, on any device, from the same codes and scales.
        use_fast_accum: Allow the tensor cores' low-precision accumulator, which can lose 10% on same-sign data.
        pad_inner_dim: Zero-pad K on each call where that lets `torch._scaled_mm` take the product.
        backend: Use "reference", "scaled_mm", "triton" or "gluon", and raise where it cannot run. None chooses.
    """

    emulate: bool = False
    use_fast_accum: bool = False
    pad_inner_dim: bool = False
    _: KW_ONLY
    backend: str | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is bool and not isinstance(value := getattr(self, field.name), bool):
                raise ValueError(f"{field.name} must be True or False; got {value!r}")
        if self.backend is not None and self.backend not in BACKEND_NAMES:
            raise ValueError(f"backend must be None or one of {', '.join(BACKEND_NAMES)}; got {self.backend!r}")
        if self.emulate and self.backend not in (None, "reference"):
            raise ValueError(f"emulate=True runs the reference backend; drop it or backend={self.backend!r}")


class ScaleRule(NamedTuple):
    """How a scale follows from its amax."""

    amax_lower: float = 0.0
    amax_upper: float = math.inf
    rounds_up: bool = False  # To a power of two.
    mx_rule: MxRule | None = None  # Scales are E8M0. See `numerics.mx_scale_for`.

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float32 if self.mx_rule is None else E8M0


@dataclass(frozen=True)
class ActivationSpec(_Immutable):
    """How a product casts its dense [tokens, K] operand. Blocks are as in `grid.Axis`."""

    dtype: torch.dtype
    token_block: int
    k_block: int
    amax_lower: float = 0.0
    amax_upper: float = math.inf
    rounds_up: bool = False
    is_static: bool = False  # The weight holds the scales, which all tokens share.
    mx_rule: MxRule | None = None

    @property
    def rule(self) -> ScaleRule:
        return ScaleRule(self.amax_lower, self.amax_upper, self.rounds_up, self.mx_rule)

    def to_plain(self) -> dict[str, Any]:
        return asdict(self) | {"dtype": dtype_name(self.dtype)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "ActivationSpec":
        settings: dict[str, Any] = plain | {"dtype": dtype_named(plain["dtype"])}
        return cls(**settings)


@dataclass(frozen=True)
class Prologue:
    """Work that a cast does on its input first, to save a pass through memory. See `numerics.apply_prologue`."""

    kind: PrologueKind
    eps: float = 0.0

    @property
    def is_gate(self) -> bool:
        """Whether it is a gated activation, which halves the width. The others are norms."""
        return self.kind in ("silu_mul", "gelu_mul")


def check_mx_rule(rule: object, *, is_optional: bool = True) -> None:
    if rule not in get_args(MxRule) and not (is_optional and rule is None):
        raise ValueError(f'mx_rule must be {"None, " if is_optional else ""}"ceil" or "floor"; got {rule!r}')


def is_emulated(mm_config: Float8MMConfig) -> bool:
    """Tell whether products run in float32, and so need no float8 hardware."""
    return mm_config.emulate or mm_config.backend == "reference"


def checked_mm_config(mm_config: object) -> Float8MMConfig:
    if mm_config is None:
        return Float8MMConfig()
    if not isinstance(mm_config, Float8MMConfig):
        raise ValueError(f"mm_config must be None or an f8sub.Float8MMConfig; got {type(mm_config)}")
    return mm_config
