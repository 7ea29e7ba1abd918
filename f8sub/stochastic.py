"""Stochastic rounding in plain torch. An element's noise depends on the seed, its row and its column alone, so every
kernel draws the same, whatever its tiles."""

import torch

MULTIPLIERS = 0x85EBCA6B, 0xC2B2AE35  # Those of MurmurHash3's finalizer.
NOISE_BITS = 20  # A count of steps is under 16, so float32 holds this many bits beside it.
_WORD = 0xFFFFFFFF


def _mixed(word: torch.Tensor) -> torch.Tensor:
    """A bijection of 32-bit words, held in int64, in which each bit changes half of the others."""
    word = word & _WORD
    word = (word ^ word >> 16) * MULTIPLIERS[0] & _WORD
    word = (word ^ word >> 13) * MULTIPLIERS[1] & _WORD
    return word ^ word >> 16


def noise(seed: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Uniform in [0, 1)."""
    row, column = (torch.arange(size, device=seed.device) for size in (rows, columns))
    key = _mixed(_mixed(seed + MULTIPLIERS[0]) ^ seed >> 32)
    word = _mixed(_mixed(_mixed(row) ^ key)[:, None] ^ _mixed(column + _mixed(key + 1)))
    return (word >> 32 - NOISE_BITS).float() / (1 << NOISE_BITS)


def rounded(scaled: torch.Tensor, uniform: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """One of the two neighbouring values of `dtype`, the nearer the likelier. Subnormals are one step apart."""
    limits = torch.finfo(dtype)
    scaled = scaled.clamp(-limits.max, limits.max)
    binade = (scaled.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=limits.smallest_normal)
    step = binade / (8 if dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz) else 4)
    return ((scaled.abs() / step + uniform).floor() * step).copysign(scaled)
