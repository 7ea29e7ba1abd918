"""The saved form of a Float8Tensor: one versioned dict of plain values, which `weights_only=True` accepts.

Saved files name `f8sub.tensor.pickling.rebuild`, so it can be neither renamed nor moved. A change to the dict takes a
new version, and `rebuild` goes on reading every older one.
"""

import copyreg
from dataclasses import asdict
from typing import Any

import torch

from ..core.formats import E8M0, dtype_name, dtype_named
from ..core.grid import Axis, Grid
from ..core.specs import ActivationSpec, Float8MMConfig
from .checks import check_codes_and_scales
from .float8_tensor import Float8Tensor, StaticScale, native_codes, wrap

FORMAT_VERSION = 3


def saved_form(tensor: Float8Tensor) -> dict[str, Any]:
    attributes, static = tensor._attributes(), tensor._static
    return {
        "version": FORMAT_VERSION,
        "codes": tensor.qdata.view(torch.uint8),  # Only torch.save's zip format can load float8 itself.
        "float8_dtype": dtype_name(tensor.qdata.dtype),
        "scale": tensor.scale.view(torch.uint8) if tensor.mx_rule else tensor.scale,
        "mx_rule": tensor.mx_rule,  # Since version 3.
        **_saved_grid(tensor._grid),
        "dtype": dtype_name(tensor.dtype),
        "activation": tensor.activation and tensor.activation.to_plain(),
        "static": static and {"scale": static.scale, **_saved_grid(static.grid)},  # Since version 2.
        "mm_config": asdict(tensor.mm_config),
        "requires_grad": tensor.requires_grad,
        "is_parameter": attributes.pop("_is_param", False),
        "attributes": attributes,
    }


def _saved_grid(grid: Grid) -> dict[str, Any]:
    return {"axes": [axis._asdict() for axis in grid.axes], "shares_all": grid.shares_all}


def _grid_in(saved: dict[str, Any]) -> Grid:
    return Grid(tuple(Axis(**axis) for axis in saved["axes"]), saved["shares_all"])


def rebuild(saved: dict[str, Any]) -> Float8Tensor:
    if saved.get("version") not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"This Float8Tensor was saved in format version {saved.get('version')}, and this release of f8sub reads "
            f"versions 1 to {FORMAT_VERSION}; upgrade f8sub"
        )
    codes, mx_rule = saved["codes"].view(dtype_named(saved["float8_dtype"])), saved.get("mx_rule")
    scale = saved["scale"].view(E8M0) if mx_rule else saved["scale"]
    grid = _grid_in(saved)
    check_codes_and_scales(codes, scale, grid)
    activation = saved["activation"] and ActivationSpec.from_plain(saved["activation"])
    mm_config = Float8MMConfig(**saved["mm_config"])
    static = saved.get("static") and StaticScale(saved["static"]["scale"], _grid_in(saved["static"]))
    settings = dtype_named(saved["dtype"]), activation, mm_config, static
    codes, scale = native_codes(codes, scale)
    tensor = wrap(codes, scale, grid, *settings, mx_rule=mx_rule)
    tensor.__dict__ = saved["attributes"] | tensor.__dict__
    if saved["is_parameter"]:
        tensor._is_param = True  # type: ignore[attr-defined]
    tensor.requires_grad = saved["requires_grad"]
    return tensor


copyreg.pickle(Float8Tensor, lambda tensor: (rebuild, (saved_form(tensor),)))
torch.serialization.add_safe_globals([rebuild])
