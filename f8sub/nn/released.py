"""The classes of fused models that earlier releases pickled. They run unfused, until `fuse_` is called again."""

import torch
from torch import nn

from ..core import numerics
from ..core.specs import Prologue
from .fused import FusedLinear, Site
from .parent import WeakModule

__all__ = ["DirectLinear", "FusedLinear", "FusedMLP", "FusedRMSNorm", "GroupingConfig", "Site", "WeakModule"]

DirectLinear = nn.Linear


class FusedRMSNorm(nn.Module):
    weight: torch.Tensor
    variance_epsilon: float

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return numerics.apply_prologue(hidden_states, Prologue("rms_norm", self.variance_epsilon), self.weight)


class FusedMLP(nn.Module):
    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear
    act_fn: nn.Module

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def GroupingConfig(config: object) -> object:  # Pickles call it to rebuild an attention module's config.
    return config
