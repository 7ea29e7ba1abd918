"""The saved form of a Float8Tensor: one versioned dict of plain values, which `weights_only=True` accepts.

Saved files name `f8sub.tensor.pickling.rebuild`, so it can be neither renamed nor moved. A change to the dict takes a
new version, and `rebuild` goes on reading every older one.
"""

from dataclasses import asdict
from typing import Any

import torch

from ..formats import dtype_name, dtype_named
from ..grid import Axis, Grid
from ..specs import ActivationSpec, Float8MMConfig
from .checks import check_parts
from .float8_tensor import Float8Tensor, native_codes, wrap

FORMAT_VERSION = 1


def saved_form(tensor: Float8Tensor) -> dict[str, Any]:
    attributes = tensor._attributes()
    return {
        "version": FORMAT_VERSION,
        "codes": tensor.qdata.view(torch.uint8),  # Only torch.save's zip format can load float8 itself.
        "float8_dtype": dtype_name(tensor.qdata.dtype),
        "scale": tensor.scale,
        "axes": [axis._asdict() for axis in tensor._grid.axes],
        "shares_all": tensor._grid.shares_all,
        "dtype": dtype_name(tensor.dtype),
        "activation": tensor.activation and tensor.activation.to_plain(),
        "mm_config": asdict(tensor.mm_config),
        "requires_grad": tensor.requires_grad,
        "is_parameter": attributes.pop("_is_param", False),
        "attributes": attributes,
    }


def rebuild(saved: dict[str, Any]) -> Float8Tensor:
    if saved.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"This Float8Tensor was saved in format version {saved.get('version')}, and this release of f8sub reads "
            f"version {FORMAT_VERSION}; upgrade f8sub"
        )
    codes, scale = saved["codes"].view(dtype_named(saved["float8_dtype"])), saved["scale"]
    grid = Grid(tuple(Axis(**axis) for axis in saved["axes"]), saved["shares_all"])
    check_parts(codes, scale, grid)
    activation = saved["activation"] and ActivationSpec.from_plain(saved["activation"])
    mm_config = Float8MMConfig(**saved["mm_config"])
    tensor = wrap(*native_codes(codes, scale), grid, dtype_named(saved["dtype"]), activation, mm_config)
    tensor.__dict__ = saved["attributes"] | tensor.__dict__
    if saved["is_parameter"]:
        tensor._is_param = True  # type: ignore[attr-defined]
    tensor.requires_grad = saved["requires_grad"]
    return tensor


torch.serialization.add_safe_globals([rebuild])
