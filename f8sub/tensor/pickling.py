"""A tensor's metadata as versioned plain values, which `torch.load(weights_only=True)` accepts."""

from dataclasses import asdict
from typing import Any

import torch

from ..formats import dtype_name, dtype_named
from ..grid import Axis, Grid
from ..specs import ActivationSpec, Float8MMConfig

FORMAT_VERSION = 1


def to_plain(
    grid: Grid, dtype: torch.dtype, activation: ActivationSpec | None, mm_config: Float8MMConfig
) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "axes": [axis._asdict() for axis in grid.axes],
        "shares_all": grid.shares_all,
        "dtype": dtype_name(dtype),
        "activation": activation and activation.to_plain(),
        "mm_config": asdict(mm_config),
    }


def from_plain(plain: dict[str, Any]) -> tuple[Grid, torch.dtype, ActivationSpec | None, Float8MMConfig]:
    if plain.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"This Float8Tensor was saved in format version {plain.get('version')}, and this release of f8sub reads "
            f"version {FORMAT_VERSION}; upgrade f8sub"
        )
    return (
        Grid(tuple(Axis(**axis) for axis in plain["axes"]), plain["shares_all"]),
        dtype_named(plain["dtype"]),
        plain["activation"] and ActivationSpec.from_plain(plain["activation"]),
        Float8MMConfig(**plain["mm_config"]),
    )
