"""Checks on what users pass to Float8Tensor's constructors."""

from collections.abc import Sequence

import torch

from ..core import formats
from ..core.grid import WHOLE, Axis, Grid
from ..core.specs import ActivationSpec, Float8MMConfig, MxRule, check_mx_rule, checked_mm_config


def checked_settings(
    dtype: torch.dtype, activation: ActivationSpec | None, mm_config: Float8MMConfig | None
) -> tuple[torch.dtype, ActivationSpec | None, Float8MMConfig]:
    formats.check_dense_dtype(dtype, "The dense dtype")
    if activation is not None and not isinstance(activation, ActivationSpec):
        raise ValueError(f"activation must be None, or the .activation of a config or Float8Tensor; got {activation!r}")
    return dtype, activation, checked_mm_config(mm_config)


def check_per_dimension(values: Sequence[int], role: str, shape: Sequence[int], smallest: int) -> None:
    """An empty dimension may also have 0, which is what `block_size` reports for it."""
    is_valid = isinstance(values, list | tuple) and len(values) == len(shape)
    if not is_valid or any(
        not isinstance(value, int | torch.SymInt) or isinstance(value, bool) or (value < smallest and value != size)
        for value, size in zip(values, shape, strict=True)
    ):
        raise ValueError(f"{role} needs an int ≥ {smallest} for each dimension of shape {tuple(shape)}; got {values!r}")


def checked_grid(
    qdata: torch.Tensor, scale: torch.Tensor, block_size: Sequence[int], block_offset: Sequence[int] | None
) -> Grid:
    if not isinstance(qdata, torch.Tensor) or not isinstance(scale, torch.Tensor):
        raise TypeError("qdata and scale must be tensors; to quantize a dense tensor, use Float8Tensor.from_hp")
    block_offset = [0] * qdata.dim() if block_offset is None else block_offset
    check_per_dimension(block_size, "block_size", qdata.shape, smallest=1)
    check_per_dimension(block_offset, "block_offset", qdata.shape, smallest=0)
    if any(offset and offset >= block for offset, block in zip(block_offset, block_size, strict=True)):
        raise ValueError(f"block_offset {tuple(block_offset)} must lie inside block_size {tuple(block_size)}")
    axes = (
        Axis(WHOLE) if block != 1 and block == size and offset == 0 else Axis(int(block), int(offset))
        for size, block, offset in zip(qdata.shape, block_size, block_offset, strict=True)
    )
    grid = Grid(tuple(axes)).with_k(qdata.dim() - 1)
    check_codes_and_scales(qdata, scale, grid)
    return grid


def check_codes_and_scales(qdata: torch.Tensor, scale: torch.Tensor, grid: Grid) -> None:
    formats.check_code_dtype(qdata.dtype, "qdata's dtype")
    if scale.dtype not in (torch.float32, formats.E8M0):
        way_out = f"MX bytes as scale.view({formats.E8M0})" if scale.dtype == torch.uint8 else "scale.float()"
        raise ValueError(f"scale must be float32 or float8_e8m0fnu, not {scale.dtype}; pass {way_out}")
    if scale.device != qdata.device:
        raise ValueError(f"qdata is on {qdata.device} and scale on {scale.device}; move them to one device")
    if scale.shape != (expected := grid.scale_shape(qdata.shape)):
        raise ValueError(
            f"Codes of shape {tuple(qdata.shape)} in blocks of {grid.block_size(qdata.shape)} need a scale of shape "
            f"{expected}; got {tuple(scale.shape)}"
        )
    is_expanded = any(scale.stride(d) == 0 and qdata.stride(d) != 0 and scale.shape[d] > 1 for d in range(scale.dim()))
    if is_expanded and qdata.numel() != 0:
        raise ValueError("scale is expanded, so a write to one block would change others; pass scale.contiguous()")


def checked_mx_rule(rule: MxRule | None, scale: torch.Tensor, activation: ActivationSpec | None) -> MxRule | None:
    """E8M0 scales always have a rule: by default the activations', or else "ceil"."""
    if scale.dtype == formats.E8M0:
        check_mx_rule(rule)
        return rule or (None if activation is None else activation.mx_rule) or "ceil"
    if rule is not None:
        raise ValueError(f"mx_rule is for scales of {formats.E8M0}, and these are {scale.dtype}; leave it out")
    return None


def checked_activation_scale(
    scale: torch.Tensor | None, activation: ActivationSpec | None, qdata: torch.Tensor, grid: Grid
) -> torch.Tensor | None:
    """A static activation has a vector of scales, by default zeros, or a vector for each expert."""
    if activation is None or not activation.is_static:
        if scale is not None:
            raise ValueError("activation_scale needs a static activation, such as Float8StaticConfig().activation")
        return None
    cells = Axis(activation.k_block).cells(1 if grid.k_dim is None else qdata.shape[grid.k_dim])
    if scale is None:
        return qdata.new_zeros(cells, dtype=torch.float32)
    per_expert = (len(qdata), cells) if qdata.dim() == 3 and grid.k_dim != 0 else None
    if isinstance(scale, torch.Tensor) and (scale.dtype, scale.device) == (torch.float32, qdata.device):
        if scale.shape == per_expert:
            return scale.detach().contiguous()
        if scale.numel() == cells:
            return scale.detach().reshape(cells)
    rows = f", or have shape {per_expert} for a row per expert" if per_expert else ""
    raise ValueError(f"activation_scale must be {cells} float32 value(s) on {qdata.device}{rows}; got {scale!r}")
