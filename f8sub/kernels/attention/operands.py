"""What the kernels between a layer's two attention products are given. This file imports without Triton."""

from typing import NamedTuple

import torch

from ...core.specs import Prologue


class Heads(NamedTuple):
    """How a row of the joint q, k and v product becomes queries and keys."""

    queries: int
    keys: int  # There are as many heads of values.
    size: int
    norm: Prologue | None = None  # It comes before RoPE, for queries and keys alike.
    is_norm_over_heads: bool = False  # Whether all heads share one mean square.
    is_interleaved: bool = False  # Whether RoPE pairs neighbouring elements, as opposed to the two halves.


class RotaryInputs(NamedTuple):
    """Kernels take it as one argument. The first three have a row for each token, and a contiguous last dimension."""

    cos: torch.Tensor | None = None  # It is as wide as the part of a head that is rotated.
    sin: torch.Tensor | None = None
    query_factor: torch.Tensor | None = None
    query_weight: torch.Tensor | None = None  # Of the norm.
    key_weight: torch.Tensor | None = None


class StepSettings(NamedTuple):
    heads: Heads
    scale: float
    soft_cap: float | None
    window: int | None  # It counts the new token.
    is_eager: bool = False  # In plain torch, scores are then rounded where transformers' eager attention rounds them.


class StaticScales(NamedTuple):
    """A float8 cache's stored scales, each one number or one for each head. Kernels take it as one argument."""

    query: torch.Tensor | None = None
    key: torch.Tensor | None = None
    value: torch.Tensor | None = None


class Slots(NamedTuple):
    """One layer's cache, as contiguous [batch, heads, capacity, ...]. Token t lies in slot (t - origin) % capacity."""

    keys: torch.Tensor
    values: torch.Tensor
    key_scales: torch.Tensor | None = None
    value_scales: torch.Tensor | None = None

    def address(self, origin: int) -> list[int]:
        """This layer's row of the table through which the step kernel finds it."""
        return [*(0 if part is None else part.data_ptr() for part in self), self.keys.shape[2], origin]


def step_header(length: int, batch: int, mask: torch.Tensor | None) -> list[int]:
    """The row of that table that all layers share. `mask` is contiguous int32, and hides cached tokens with zeros."""
    return [length, batch, *((0, 0) if mask is None else (mask.data_ptr(), mask.shape[1])), 0, 0]
