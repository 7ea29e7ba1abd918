"""Quantizing and dequantizing on a grid, in plain torch. These functions define f8sub's numbers."""

import math
import struct
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from .formats import E8M0, FORMATS, SMALLEST_SCALE, movable, stored
from .grid import Axis, Grid
from .specs import MxRule, Prologue, ScaleRule

PLAIN_RULE = ScaleRule()
MULTIPLIERS = 0x85EBCA6B, 0xC2B2AE35  # Those of MurmurHash3's finalizer.
NOISE_BITS = 20  # A count of steps is under 16, so float32 holds this many bits beside it.
_WORD = 0xFFFFFFFF


def cells_at(axis: Axis, index: torch.Tensor) -> torch.Tensor:
    """This is `axis.cell(index)`, measured from each element's middle.

    Where Inductor sees `i // block`, it makes a CPU loop into one over whole blocks, and leaves a short one unwritten.
    """
    return index * 0 if axis.is_whole else (index * (2 * axis.step) + (2 * axis.offset + 1)) // (2 * axis.block)


def first_elements(axis: Axis, size: int, device: torch.device) -> torch.Tensor:
    """Return the index of each cell's first element. A cell that a long step skips gets the next element."""
    cells = torch.arange(axis.cells(size), device=device)
    if axis.is_per_element:
        return cells
    return ((cells * axis.block - axis.offset + axis.step - 1) // axis.step).clamp(min=0)


def regrid(scale: torch.Tensor, shape: Sequence[int], old: Sequence[Axis], new: Sequence[Axis]) -> torch.Tensor:
    """Each new cell gets the scale of its first element. The result may be `scale` itself."""
    if 0 in shape:
        return stored(movable(scale).new_zeros(Grid(tuple(new)).scale_shape(shape)), scale.dtype)
    for dim, (size, source, target) in enumerate(zip(shape, old, new, strict=True)):
        if source.geometry != target.geometry:
            cells = cells_at(source, first_elements(target, size, scale.device))
            scale = stored(movable(scale).index_select(dim, cells), scale.dtype)
    return scale


def spread(scale: torch.Tensor, shape: Sequence[int], axes: Sequence[Axis]) -> torch.Tensor:
    """Every element gets its scale, in a tensor that broadcasts to `shape`."""
    for dim in reversed(range(len(axes))):  # Innermost first: later gathers then copy whole rows.
        if not axes[dim].is_per_element and scale.shape[dim] != 1:
            scale = scale.index_select(dim, cells_at(axes[dim], torch.arange(shape[dim], device=scale.device)))
    return scale


def cell_amax(values: torch.Tensor, axes: Sequence[Axis]) -> torch.Tensor:
    """Return the largest magnitude in each cell, in float32; NaN where the cell holds one."""
    scale_shape = [axis.cells(size) for axis, size in zip(axes, values.shape, strict=True)]
    if values.numel() == 0:
        return values.new_zeros(scale_shape, dtype=torch.float32)
    amax = values.abs()
    for dim in reversed(range(len(axes))):
        amax = _amax_along(amax, dim, axes[dim], scale_shape[dim])
    return amax.float()


def _amax_along(magnitudes: torch.Tensor, dim: int, axis: Axis, cells: int) -> torch.Tensor:
    if axis.is_per_element:
        return magnitudes
    if cells == 1:
        return magnitudes.amax(dim, keepdim=True)
    lines = magnitudes.movedim(dim, -1)
    size = lines.shape[-1]
    if axis.step != 1:
        cell_of = cells_at(axis, torch.arange(size, device=lines.device)).expand_as(lines)
        return lines.new_zeros(*lines.shape[:-1], cells).scatter_reduce_(-1, cell_of, lines, "amax").movedim(-1, dim)
    if size != cells * axis.block:
        lines = F.pad(lines, (axis.offset, cells * axis.block - axis.offset - size))
    return lines.unflatten(-1, (cells, axis.block)).amax(-1).movedim(-1, dim)


def scale_for(amax: torch.Tensor, dtype: torch.dtype, rule: ScaleRule = PLAIN_RULE) -> torch.Tensor:
    """The scale that maps `amax`, held within the rule's bounds, to the largest code. NaN unless `amax` is finite."""
    bounded = amax.clamp(rule.amax_lower, rule.amax_upper)
    if rule.mx_rule is not None:
        return mx_scale_for(torch.where(amax.isfinite(), bounded, math.nan), dtype, rule.mx_rule)
    scale = (bounded * (1 / FORMATS[dtype].largest)).clamp(min=SMALLEST_SCALE)
    if rule.rounds_up:
        scale = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return torch.where(amax.isfinite(), scale, math.nan).contiguous()


def mx_scale_for(amax: torch.Tensor, dtype: torch.dtype, rule: MxRule) -> torch.Tensor:
    """Under "floor", `amax` gets the largest code's exponent, and may clip. "ceil" then doubles the scale."""
    largest = struct.unpack("i", struct.pack("f", FORMATS[dtype].largest))[0]
    bits = amax.view(torch.int32)
    exponents = (bits >> 23) - (largest >> 23) if rule == "floor" else (bits - largest + 0x7FFFFF) >> 23
    powers = ((exponents + 127).clamp(min=0) << 23).view(torch.float32)
    return torch.where(amax.isfinite(), powers, math.nan).contiguous().to(E8M0)


def reciprocal(scale: torch.Tensor, rule: ScaleRule) -> torch.Tensor:
    """A cast multiplies its values by this."""
    if scale.dtype != E8M0:
        return scale.reciprocal()
    # Byte 0 is subnormal in float32, and its blocks underflow, in the ways that torchao's do.
    powers = scale.float()
    return torch.where(powers < SMALLEST_SCALE, 1 / SMALLEST_SCALE if rule.mx_rule == "floor" else 1, 1 / powers)


def encode(
    values: torch.Tensor, scale: torch.Tensor, axes: Sequence[Axis], dtype: torch.dtype, rule: ScaleRule = PLAIN_RULE
) -> torch.Tensor:
    """Under a NaN scale the codes are zero, so that every backend agrees on their bits."""
    largest = FORMATS[dtype].largest
    scaled = values.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if rule.mx_rule == "ceil":
        scaled.clamp_(-last_finite(values.dtype), last_finite(values.dtype))
    scaled *= spread(reciprocal(scale, rule), values.shape, axes)
    return scaled.nan_to_num_(0.0).clamp_(-largest, largest).to(dtype)


def quantize(
    values: torch.Tensor,
    axes: Sequence[Axis],
    dtype: torch.dtype,
    rule: ScaleRule = PLAIN_RULE,
    static_scale: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and the scales are both contiguous.

    A `static_scale` has one entry for each cell of the last axis. It cannot turn NaN for a bad number, so the code
    does, as it also does where that scale is unset.
    """
    if static_scale is None:
        scale = scale_for(cell_amax(values, axes), dtype, rule)
        return encode(values, scale, axes, dtype, rule), scale
    scale = static_scale.expand(Grid(tuple(axes)).scale_shape(values.shape)).contiguous()
    is_good = values.float().isfinite() & spread(scale > 0, values.shape, axes)
    codes = encode(values, scale, axes, dtype).view(torch.uint8)
    return codes.masked_fill_(~is_good, FORMATS[dtype].nan_byte).view(dtype), scale


def dequantize(
    codes: torch.Tensor, scale: torch.Tensor, axes: Sequence[Axis], dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    scale = scale.float()
    values = codes.float().mul_(spread(scale + scale * 0, codes.shape, axes))  # An infinite scale becomes NaN.
    values = saturated(values, dtype)
    return (
        values if codes.dtype != torch.float8_e5m2 else torch.where(codes.to(dtype).isinf(), values * math.inf, values)
    )


def saturated(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounding to a code can carry a finite value past the largest of its dtype. It stops there instead."""
    return values.clamp_(-_largest(dtype), _largest(dtype)).to(dtype)


def last_finite(dtype: torch.dtype) -> float:
    """Under a power-of-two scale, this rounds to the last code whose value the dtype can hold, in every format."""
    return 0.92 * _largest(dtype)


def _largest(dtype: torch.dtype) -> float:
    """All arithmetic here is in float32."""
    return torch.finfo(torch.float32 if dtype == torch.float64 else dtype).max


def apply_prologue(x: torch.Tensor, prologue: Prologue | None, norm_weight: torch.Tensor | None) -> torch.Tensor:
    """A norm of x, or an activation of its left half times its right half, rounded where transformers rounds.

    "rms_norm" is Llama's, which rounds before it applies the weight. "rms_norm_float32" is OLMo's, which rounds once,
    as does Gemma's "rms_norm_plus_one". The GELU is the tanh form.
    """
    if prologue is None:
        return x
    if prologue.is_gate:
        gate, up = x.chunk(2, -1)
        return (F.silu(gate) if prologue.kind == "silu_mul" else F.gelu(gate, approximate="tanh")) * up
    values = x.float()
    normalized = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + prologue.eps)
    if norm_weight is None:
        return normalized.to(x.dtype)
    if prologue.kind == "rms_norm":
        return normalized.to(x.dtype) * norm_weight
    gain = norm_weight.float() + 1.0 if prologue.kind == "rms_norm_plus_one" else norm_weight
    return (normalized * gain).to(x.dtype)


def _mixed(word: torch.Tensor) -> torch.Tensor:
    """This is a bijection of 32-bit words, held in int64, in which each bit changes half of the others."""
    word = word & _WORD
    word = (word ^ word >> 16) * MULTIPLIERS[0] & _WORD
    word = (word ^ word >> 13) * MULTIPLIERS[1] & _WORD
    return word ^ word >> 16


def noise(seed: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """The noise is uniform in [0, 1). It depends on the seed, row and column alone, so every kernel draws the same."""
    row, column = (torch.arange(size, device=seed.device) for size in (rows, columns))
    key = _mixed(_mixed(seed + MULTIPLIERS[0]) ^ seed >> 32)
    word = _mixed(_mixed(_mixed(row) ^ key)[:, None] ^ _mixed(column + _mixed(key + 1)))
    return (word >> 32 - NOISE_BITS).float() / (1 << NOISE_BITS)


def rounded_stochastically(scaled: torch.Tensor, uniform: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each value goes to one of its two neighbours in `dtype`, more likely to the nearer one."""
    limits = torch.finfo(dtype)
    scaled = scaled.clamp(-limits.max, limits.max)
    binade = (scaled.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=limits.smallest_normal)
    step = binade / (8 if dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz) else 4)
    return ((scaled.abs() / step + uniform).floor() * step).copysign(scaled)
