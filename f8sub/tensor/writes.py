"""Writes: exact or refused, and never changing a value outside their target."""

import warnings
from typing import Any

import torch

from .._torch import is_alias_of, name_e8m0_for_inductor
from ..core.formats import DENSE_DTYPES, holds_codes
from . import aliases, static_scales, unwrapped
from .dispatch import aten, implements, unsupported
from .fitting import fit
from .float8_tensor import Float8Tensor, has_values

_STAYS_DENSE = (
    "A dense parameter was filled from a Float8Tensor, and stays dense. Call quantize_ before loading a float8 state "
    "dict, and again after diffusers' fuse_qkv_projections."
)
_DRIFTS = (
    "Each write to a Float8Tensor rounds it anew, so subtracting does not undo an addition: merging and unmerging a "
    "LoRA makes the weight drift by a few percent each time. Leave the adapter unmerged, or load the weights again."
)


@implements(aten.copy_.default)
def _copy_(op: Any, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(target, Float8Tensor):
        if holds_codes(target.dtype):
            raise ValueError(
                f"A plain {target.dtype} tensor has no scales, so it cannot hold a Float8Tensor. Copy qdata and scale "
                "each to its own place, or call dequantize() first. Nothing was changed."
            )
        if type(target) is torch.nn.Parameter and isinstance(source, Float8Tensor) and has_values(source.qdata):
            warnings.warn(_STAYS_DENSE, stacklevel=1)
        return op(target, source.dequantize(), non_blocking)
    return _write(target, source if isinstance(source, Float8Tensor) else _as_values(source, target), non_blocking)


@implements(aten.add_.Tensor, aten.sub_.Tensor, aten.add_.Scalar, aten.sub_.Scalar)
def _add_(op: Any, target: torch.Tensor, delta: Any, *args: Any, **alpha: Any) -> torch.Tensor:
    if not isinstance(target, Float8Tensor) or isinstance(delta, Float8Tensor):
        raise unsupported("Adding a Float8Tensor")
    if isinstance(delta, torch.Tensor):
        check_values(delta)
        if op is aten.sub_.Tensor and delta.dim() > 1 and has_values(target.qdata):
            warnings.warn(_DRIFTS, stacklevel=1)
    return _write(target, op(target.dequantize(torch.float32), delta, *args, **alpha))


@implements(aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def _fill_(op: Any, target: torch.Tensor, value: Any = 0) -> torch.Tensor:
    if isinstance(value, torch.Tensor) and value.dim() != 0:
        raise RuntimeError(f"fill_ takes a number or a tensor with 0 dimensions, not {value.dim()}; use copy_")
    return _copy_(aten.copy_.default, target, value)


def check_values(source: torch.Tensor) -> None:
    if holds_codes(source.dtype):
        raise ValueError(
            f"A plain {source.dtype} tensor holds codes without their scales, so it cannot be written into a "
            "Float8Tensor. Nothing was changed. Load a float8 checkpoint with f8sub.load_pretrained or "
            "f8sub.open_checkpoint, or write Float8Tensor(codes, scale, block_size). If the codes need no scale, "
            "write codes.float()."
        )


def check_write(target: Float8Tensor, source: Float8Tensor) -> None:
    """Raise as `copy_` would, and change nothing. Wrong shapes are left to torch, and shared scales to their owner."""
    if source.shape == target.shape and target.numel() != 0:
        fit(target, source)
        if (static := target._static) and not static.grid.shares:
            static_scales.after_write(target, source)


def _as_values(source: torch.Tensor | float, target: Float8Tensor) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return target.scale.new_full((), source, dtype=torch.float32)
    check_values(source)
    if source.is_complex():
        raise unsupported("Writing complex values")
    return source.to(target.device, source.dtype if source.dtype in DENSE_DTYPES else torch.float32)


def _write(target: Float8Tensor, source: torch.Tensor, non_blocking: bool = False) -> Float8Tensor:
    source = source.expand(target.shape)
    if target.numel() == 0:
        return target
    unwrapped.note_write(target.qdata)
    if target.mx_rule and type(target.scale) is not torch.Tensor:
        name_e8m0_for_inductor()
    codes, scale = fit(target, source)
    static_scale = static_scales.after_write(target, source)
    if is_alias_of(codes, target.qdata):  # The two may overlap.
        codes, scale = codes.clone(), scale.clone()
    # The codes go first: if torch refuses the target, nothing has changed.
    for part, value in zip(target._inner_tensors, (codes, scale, static_scale), strict=False):
        if value is not None:
            part.copy_(value, non_blocking)
            aliases.note_write(part)
    return target
