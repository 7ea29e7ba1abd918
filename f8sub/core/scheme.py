"""The scheme language of compressed-tensors, for 8-bit floats, and what it means on our grid.

A layer has up to three *parts*: "weight", "input" and "output". An attention module has "q", "k" and "v".
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Literal, NamedTuple

import torch

from .formats import MX_BLOCK, check_code_dtype
from .grid import WHOLE, Axis, Grid
from .specs import ActivationSpec, MxRule, ScaleRule, check_mx_rule

LAYER_PARTS = ("weight", "input", "output")
ATTENTION_PARTS = ("q", "k", "v")

_GROUPED = ("group", "tensor_group")
_STRATEGIES = {
    "weight": ("tensor", "channel", *_GROUPED, "block"),
    **dict.fromkeys(("input", "output"), ("tensor", "token", *_GROUPED)),
    **dict.fromkeys(ATTENTION_PARTS, ("tensor", "token", *_GROUPED, "attn_head")),
}
_ALL_STRATEGIES = tuple(dict.fromkeys(strategy for allowed in _STRATEGIES.values() for strategy in allowed))
_LARGEST_BLOCK = 1 << 24


@dataclass(frozen=True, repr=False)
class Float8Spec:
    """How one part of a layer is quantized: its weight, its input or its output.

    Args:
        strategy: What shares a scale: "tensor", "channel", "group", "tensor_group", "block", "token" or "attn_head".
        dynamic: Compute scales on every call. If False they are stored. "local" is tensor_group's dynamic.
        group_size: For "group" and "tensor_group": how many neighbours along the last dimension.
        block_structure: For "block": its rows and columns.
        symmetric: If False, each scale has a zero point.
        actorder: Group a weight's columns by the size of their inputs, which `calibrate_` finds.
        dtype: The float8 format.
        amax_lower: A lower bound on the amax from which a dynamic activation scale is computed.
        amax_upper: An upper bound on it. Larger activations saturate.
        rounds_up: Round dynamic activation scales up to a power of two.
        mx_rule: "ceil" or "floor", for groups of 32 with one-byte scales. See `MXFP8Config`.
    """

    strategy: str = "tensor"
    _: KW_ONLY
    dynamic: bool | Literal["local"] = False
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    symmetric: bool = True
    actorder: bool = False
    dtype: torch.dtype = torch.float8_e4m3fn
    amax_lower: float = 0.0
    amax_upper: float = math.inf
    rounds_up: bool = False
    mx_rule: MxRule | None = None

    def __post_init__(self) -> None:
        if isinstance(self.block_structure, list):
            object.__setattr__(self, "block_structure", tuple(self.block_structure))
        check_code_dtype(self.dtype, "dtype")
        check_mx_rule(self.mx_rule)
        if refusal := self._why_not_valid():
            raise ValueError(f"Invalid Float8Spec: {refusal}")

    def _why_not_valid(self) -> str | None:
        strategy, block = self.strategy, self.block_structure
        if strategy not in _ALL_STRATEGIES:
            return f"strategy must be one of {', '.join(_ALL_STRATEGIES)}; got {strategy!r}"
        for name in "symmetric", "actorder", "rounds_up":
            if not isinstance(getattr(self, name), bool):
                return f"{name} must be True or False; got {getattr(self, name)!r}"
        if not isinstance(self.dynamic, bool) and (self.dynamic, strategy) != ("local", "tensor_group"):
            return f'dynamic must be True, False, or "local" with tensor_group; got {self.dynamic!r} with {strategy}'
        if strategy == "token" and not self.dynamic:
            return "a token's scale cannot be static; pass dynamic=True"
        if strategy in ("channel", "block", "attn_head") and self.dynamic:
            return f"{strategy} scales cannot be dynamic; for activations, use token or group"
        if not (_is_size(self.group_size) if strategy in _GROUPED else self.group_size is None):
            return f"group and tensor_group, and only they, need a positive group_size; got {self.group_size!r}"
        is_block = isinstance(block, tuple) and len(block) == 2 and all(map(_is_size, block))
        if not (is_block if strategy == "block" else block is None):
            return f"block, and only block, needs a block_structure of two positive ints; got {block!r}"
        if self.actorder and (strategy not in _GROUPED or self.dynamic):
            return "actorder needs static groups"
        lower, upper = bounds = self.amax_lower, self.amax_upper
        are_numbers = all(isinstance(bound, Real) and not isinstance(bound, bool) for bound in bounds)
        if not (are_numbers and 0 <= lower <= min(upper, torch.finfo(torch.float32).max) and upper > 0):
            return f"the bounds must be numbers with 0 ≤ amax_lower ≤ amax_upper and amax_upper > 0; got {bounds}"
        is_mx_block = (strategy, self.group_size) == ("group", MX_BLOCK) and is_plain(self)
        if self.mx_rule is not None and (not is_mx_block or adjusts_scales(self)):
            return f'mx_rule needs "group" with group_size={MX_BLOCK}: symmetric, without actorder, bounds or rounds_up'
        if adjusts_scales(self) and not (self.dynamic and self.symmetric):
            return "amax_lower, amax_upper and rounds_up need dynamic, symmetric scales"
        return None

    def __repr__(self) -> str:
        changed = [field.name for field in fields(self)[1:] if getattr(self, field.name) != field.default]
        return f"Float8Spec({', '.join([repr(self.strategy), *(f'{n}={getattr(self, n)!r}' for n in changed)])})"


def _is_size(size: object) -> bool:
    return type(size) is int and 0 < size <= _LARGEST_BLOCK


def adjusts_scales(spec: Float8Spec) -> bool:
    return rule_of(spec) != ScaleRule(mx_rule=spec.mx_rule)


class QuantParams(NamedTuple):
    """A spec with what is stored for it, in the shapes of `stored_shape`. Any global scale is folded in."""

    spec: Float8Spec
    scale: torch.Tensor | None = None  # float32 or E8M0. None if it is dynamic, or yet to be computed.
    zero_point: torch.Tensor | None = None  # float32. value = (code - zero point) × scale.
    g_idx: torch.Tensor | None = None  # int32: each column's group.


def check_spec(spec: Float8Spec, part: str) -> None:
    """Raise a ValueError if this part cannot have `spec`."""
    allowed = _STRATEGIES[part]
    if part in ATTENTION_PARTS and not spec.dynamic:
        allowed = "tensor", "attn_head"
    subject = "attention" if part in ATTENTION_PARTS else f"a layer's {part}"
    if spec.strategy not in allowed:
        raise ValueError(f"The strategy for {subject} must be one of {', '.join(allowed)}; got {spec!r}")
    if spec.actorder and part != "weight":
        raise ValueError(f"actorder is for weights, not for {subject}")
    if spec.mx_rule is not None and part != "weight" and not spec.dynamic:
        raise ValueError(f"MX scales for {subject} cannot be static; pass dynamic=True")
    if part == "weight" and adjusts_scales(spec):
        raise ValueError("amax_lower, amax_upper and rounds_up are for activations, not for a layer's weight")


def rule_of(spec: Float8Spec) -> ScaleRule:
    return ScaleRule(float(spec.amax_lower), float(spec.amax_upper), spec.rounds_up, spec.mx_rule)


def axes_of(spec: Float8Spec, part: str) -> tuple[Axis, Axis]:
    """Return the grid of a weight [N, K], of activations [tokens, K], or, for attn_head, of [heads, all the rest]."""
    if spec.block_structure is not None:
        return Axis(spec.block_structure[0]), Axis(spec.block_structure[1])
    is_shared_by_tokens = part != "weight" and not spec.dynamic and spec.strategy != "attn_head"
    return Axis(WHOLE if spec.strategy == "tensor" or is_shared_by_tokens else 1), Axis(spec.group_size or WHOLE)


def stored_shape(spec: Float8Spec, part: str, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of the scale in a checkpoint, for a matrix as in `axes_of`."""
    rows, columns = Grid(axes_of(spec, part)).scale_shape(shape)
    if spec.strategy == "attn_head":
        return rows, 1, 1
    return (rows, columns) if part == "weight" and spec.strategy != "tensor" else (columns,)


def is_plain(spec: Float8Spec) -> bool:
    """Tell whether value = code × scale on a grid, which is all that a Float8Tensor can say."""
    return spec.symmetric and not spec.actorder


def activation_of(spec: Float8Spec) -> ActivationSpec:
    tokens, k = axes_of(spec, "input")
    return ActivationSpec(spec.dtype, tokens.block, k.block, **rule_of(spec)._asdict(), is_static=not spec.dynamic)


def spec_of_activation(activation: ActivationSpec) -> Float8Spec:
    strategy = "group" if activation.k_block else "token" if activation.token_block else "tensor"
    return Float8Spec(
        strategy,
        dynamic=not activation.is_static,
        group_size=activation.k_block or None,
        dtype=activation.dtype,
        **activation.rule._asdict(),
    )


def spec_of_blocks(
    blocks: Sequence[int], shape: Sequence[int], dtype: torch.dtype, mx_rule: MxRule | None = None
) -> Float8Spec:
    """Return the plainest spec for a weight with these `Axis.block`s. Only groups of 32 keep their `mx_rule`."""
    rows, columns = blocks
    if columns == WHOLE and rows in (WHOLE, 1):
        return Float8Spec("channel" if rows else "tensor", dtype=dtype)
    if rows == 1:
        return Float8Spec("group", group_size=columns, dtype=dtype, mx_rule=mx_rule if columns == MX_BLOCK else None)
    return Float8Spec("block", block_structure=(rows or max(shape[0], 1), columns or max(shape[1], 1)), dtype=dtype)
