"""From the joint q, k and v product to what attention takes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import allocator
from ...core import hardware, numerics
from ...kernels.attention.operands import Heads, RotaryInputs
from .. import plans


class Destination(NamedTuple):
    """Contiguous tensors that take a prompt, and may have room for more tokens."""

    out: Tensor  # [batch, tokens, q + k + v]
    keys: Tensor  # [batch, heads, tokens, size]
    values: Tensor


def split_heads(qkv: Tensor, heads: Heads) -> Sequence[Tensor]:
    """View [batch, tokens, q + k + v] as three of [batch, heads, tokens, size]."""
    return qkv.unflatten(2, (-1, heads.size)).transpose(1, 2).split([heads.queries, heads.keys, heads.keys], 1)


def rotate_in_torch(heads: Heads, qkv: Tensor, inputs: RotaryInputs, into: Destination | None) -> Tensor:
    widths = [count * heads.size for count in (heads.queries, heads.keys, heads.keys)]
    queries, keys, values = qkv.flatten(0, 1).split(widths, 1)
    queries = _rotated(queries, inputs.query_weight, heads, inputs)
    keys = _rotated(keys, inputs.key_weight, heads, inputs)
    if inputs.query_factor is not None:
        queries = queries * inputs.query_factor[:, None].to(queries.dtype)
    rotated = torch.cat([queries.flatten(1), keys.flatten(1), values], 1).view(qkv.shape)
    if into is None:
        return rotated
    tokens = qkv.shape[1]
    into.out[:, :tokens] = rotated
    _, into.keys[:, :, :tokens], into.values[:, :, :tokens] = split_heads(rotated, heads)
    return into.out


def _rotated(rows: Tensor, norm_weight: Tensor | None, heads: Heads, inputs: RotaryInputs) -> Tensor:
    states = rows if heads.is_norm_over_heads else rows.unflatten(1, (-1, heads.size))
    states = numerics.apply_prologue(states, heads.norm, norm_weight).flatten(1).unflatten(1, (-1, heads.size))
    if inputs.cos is None or inputs.sin is None:
        return states
    cos, sin, half = inputs.cos[:, None], inputs.sin[:, None], inputs.cos.shape[1] // 2
    part = states[..., : 2 * half]
    if heads.is_interleaved:
        cos, sin = cos[..., :half].repeat_interleave(2, -1), sin[..., :half].repeat_interleave(2, -1)
        turned = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-part[..., half:], part[..., :half]], -1)
    return torch.cat([(part * cos + turned * sin).to(states.dtype), states[..., 2 * half :]], -1)


def _plan(heads: Heads, qkv: Tensor, inputs: RotaryInputs, into: Destination | None) -> Callable[..., Tensor]:
    from ...kernels.attention.rotary import plan_rotate

    (batch, tokens, _), new_output = qkv.shape, allocator(qkv.shape, qkv.dtype, qkv.device)
    room, capacity = (tokens, 0) if into is None else (into.out.shape[1], into.keys.shape[2])
    launch = plan_rotate(batch, tokens, room, capacity, heads, inputs, hardware.describe(qkv.device))

    def run(qkv: Tensor, inputs: RotaryInputs, into: Destination | None) -> Tensor:
        out, keys, values = into or (new_output(), None, None)
        launch.run(qkv, inputs, out, keys, values)
        return out

    return run


# It takes contiguous [batch, tokens, q + k + v], and gives the same after the norms and RoPE. It has no gradient.
ROTATE = plans.kernel_or_torch("normalize and rotate queries and keys", _plan, rotate_in_torch)
