"""From the joint q, k and v product to what attention takes."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._torch import allocator
from ...core import hardware, numerics
from ...kernels.attention.operands import Heads, RotaryInputs
from .. import plans


def split_and_rotate(qkv: Tensor, heads: Heads, inputs: RotaryInputs) -> tuple[Tensor, Tensor, Tensor]:
    """Make [batch, tokens, q + k + v] into three of [batch, heads, tokens, size]. No gradient flows through it."""
    rotated = ROTATE(heads, qkv.contiguous(), inputs).transpose(1, 2)
    values = qkv.unflatten(2, (-1, heads.size))[:, :, heads.queries + heads.keys :]
    return rotated[:, : heads.queries], rotated[:, heads.queries :], values.transpose(1, 2)


def rotate_in_torch(heads: Heads, qkv: Tensor, inputs: RotaryInputs) -> Tensor:
    """Give [batch, tokens, query heads + key heads, size]."""
    queries, keys, _ = qkv.flatten(0, 1).split([n * heads.size for n in (heads.queries, heads.keys, heads.keys)], 1)
    queries, keys = (
        _rotated(queries, inputs.query_weight, heads, inputs),
        _rotated(keys, inputs.key_weight, heads, inputs),
    )
    if inputs.query_factor is not None:
        queries = queries * inputs.query_factor[:, None].to(queries.dtype)
    return torch.cat([queries, keys], 1).unflatten(0, qkv.shape[:2])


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


def _plan(heads: Heads, qkv: Tensor, inputs: RotaryInputs) -> Callable[..., Tensor]:
    from ...kernels.attention.rotary import plan_rotate

    launch = plan_rotate(qkv.shape[:2].numel(), heads, inputs, hardware.describe(qkv.device))
    new_output = allocator((*qkv.shape[:2], heads.queries + heads.keys, heads.size), qkv.dtype, qkv.device)

    def run(qkv: Tensor, inputs: RotaryInputs) -> Tensor:
        launch.run(qkv, inputs, out := new_output())
        return out

    return run


ROTATE = plans.kernel_or_torch("normalize and rotate queries and keys", _plan, rotate_in_torch)
