"""The class that `fuse_` gives to projections that share an input. Saved models name it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ..tensor import Float8Tensor
from . import packing
from .base import ManagedLayer
from .parent import WeakModule


class Site(NamedTuple):
    """The names of a norm and a block in a decoder layer, and of the block's projections that read the norm."""

    norm: str | None
    block: str | None
    projections: tuple[str, ...]


@dataclass
class Projected:
    """Stands for an attention module's input, when a joint product has already computed its projections.

    It has a shape and no values, so code that would read it in any other way raises.
    """

    linears: Sequence[nn.Module]
    outputs: Sequence[torch.Tensor]
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]


class FusedLinear(ManagedLayer, nn.Linear, replaceable=True):
    """An nn.Linear that keeps its weight end to end with those of its siblings."""

    site: Site
    block: WeakModule

    def forward(self, input: torch.Tensor | Projected) -> torch.Tensor:
        if isinstance(input, Projected):
            return next(output for linear, output in zip(input.linears, input.outputs, strict=True) if linear is self)
        return super().forward(input)

    def _apply(self, *args: Any, **kwargs: Any) -> "FusedLinear":
        super()._apply(*args, **kwargs)
        self._pack_if_last()
        return self

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        packing.make_room_for_(self.weight, state_dict.get(f"{prefix}weight"))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._pack_if_last()

    def after_calibrate_(self) -> None:
        self._pack_if_last()

    def _pack_if_last(self) -> None:
        """`to` and `load_state_dict(assign=True)` give each projection memory of its own, one after the other."""
        children, names = self.block.children(), self.site.projections
        siblings = [module for name, module in children.items() if name in names]
        if len(names) < 2 or len(siblings) != len(names) or siblings[-1] is not self:
            return
        if all(type(module) is FusedLinear and type(module.weight) is Float8Tensor for module in siblings):
            weights, biases = [children[name].weight for name in names], [children[name].bias for name in names]
            if packing.why_apart(weights, biases) is None:
                packing.pack_(weights, biases)
