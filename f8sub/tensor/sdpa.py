"""`F.scaled_dot_product_attention` over float8 keys and values."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .. import _torch, ops
from ..core import numerics
from ..core.grid import Axis
from ..ops.attention.reference import hides
from .dispatch import intercepts
from .float8_tensor import Float8Tensor


def attend(
    query: torch.Tensor,
    cache: Sequence[torch.Tensor],
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> torch.Tensor:
    """Run SDPA over the keys' codes and scales and the values'. Query heads share their heads in groups."""
    query = autocast(query)
    if attn_mask is not None:
        if is_causal:
            raise ValueError("Pass attn_mask or is_causal=True, not both")
        attn_mask = checked_mask(attn_mask, (*query.shape[:3], cache[0].shape[2]), query.dtype)
    needs_gradient = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (query, attn_mask))
    needs_gradient |= _torch.has_tangents()  # Else the op would give tangents of zero.
    if _is_step(query, cache) and not (is_causal or dropout_p or needs_gradient):
        return ops.decode(query, *cache, attn_mask, 1 / math.sqrt(query.shape[3]) if scale is None else scale)
    if is_causal:  # No query sees later keys, and torch's fast kernels want as many keys as queries.
        cache = [part[:, :, : query.shape[2]] for part in cache]
    keys, values = ((codes.float() * scales).to(query.dtype) for codes, scales in (cache[:2], cache[2:]))
    if attn_mask is not None:  # A slot that no query sees may hold NaN, which a weight of zero would not remove.
        unseen = hides(attn_mask).all(2).all(1)[:, None, :, None]
        keys, values = keys.masked_fill(unseen, 0), values.masked_fill(unseen, 0)
    group = query.shape[1] // max(1, keys.shape[1])
    has_grouped_kernel = attn_mask is None and query.dtype.itemsize == 2 and keys.shape[3] == values.shape[3]
    if group > 1 and not has_grouped_kernel:  # torch would hold all scores at once.
        keys, values, group = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1), 1
    return F.scaled_dot_product_attention(
        query, keys, values, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=group > 1
    )


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    dtype = _torch.autocast_dtype(tensor)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)


def is_causal_bias(mask: object) -> bool:
    """Such a mask holds no values. Importing its module would change Dynamo's tables."""
    return type(mask).__module__ == "torch.nn.attention.bias"


def checked_mask(mask: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Check the mask, and return it with as many dimensions as the scores, which have this shape."""
    mask, rank = mask if mask.dtype == torch.float32 else autocast(mask), len(shape)
    if mask.dtype not in (torch.bool, torch.float32, dtype):
        raise TypeError(f"attn_mask must be bool, float32 or of the query's dtype, {dtype}; got {mask.dtype}")
    if mask.dim() > rank or any(n != 1 and n != full for n, full in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(
            f"attn_mask of shape {tuple(mask.shape)} does not broadcast to {tuple(shape)}, which is "
            "[batch, heads, queries, keys]"
        )
    return mask if mask.dim() == rank else mask[(None,) * (rank - mask.dim())]


def _codes_and_scales(states: Any) -> tuple[torch.Tensor, ...]:
    """The result is empty unless `states` has four dimensions and one scale for each head of a token."""
    if not isinstance(states, Float8Tensor) or states.qdata.dim() != 4 or states.scale.shape[3] != 1:
        return ()
    axes = states._grid.axes
    rows = [axis if axis.is_whole else Axis(1) for axis in axes[:3]]
    return states.qdata, numerics.regrid(states.scale.float(), states.qdata.shape, axes, (*rows, axes[3]))


def _is_cache_of(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, enable_gqa: bool) -> bool:
    """Whether nothing but heads is broadcast. Other shapes are left to torch, and so are its errors."""
    batch, heads, _, head_size = keys.shape
    if query.dim() != 4 or keys.shape[:3] != values.shape[:3] or (query.shape[0], query.shape[3]) != (batch, head_size):
        return False
    return heads in (1, query.shape[1]) or (enable_gqa and heads > 0 and query.shape[1] % heads == 0)


def _cache_of(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool
) -> tuple[torch.Tensor, ...] | None:
    """The keys' codes and scales and the values', or None if `attend` cannot take these operands."""
    cache = *_codes_and_scales(key), *_codes_and_scales(value)
    is_uniform = query.dtype == key.dtype == value.dtype or _torch.is_any_autocast_enabled()
    return cache if len(cache) == 4 and is_uniform and _is_cache_of(query, cache[0], cache[2], enable_gqa) else None


def _is_step(query: torch.Tensor, cache: Sequence[torch.Tensor]) -> bool:
    return query.shape[2] == 1 and query.numel() > 0 and cache[0].numel() > 0


def decode_operands(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> tuple[torch.Tensor, tuple[torch.Tensor, ...], None]:
    """The query, the cache and the mask that SDPA gives to the decode op in an unmasked call with shared heads."""
    query = _dense(query)
    cache = _cache_of(query, key, value, enable_gqa=True)
    if cache is None or not _is_step(query, cache):
        got = ", ".join(f"{tuple(tensor.shape)} of {tensor.dtype}" for tensor in (query, key, value))
        raise ValueError(
            "A decoding step needs a query of [batch, heads, 1, head size], and Float8Tensor keys and values of its "
            "dtype, batch and head size, whose heads divide its own and whose scales do not change within a head; "
            f"got {got}. SDPA gives other operands to torch's attention, dequantized."
        )
    return autocast(query), cache, None


def _dense(tensor: Any) -> Any:
    return tensor.dequantize() if isinstance(tensor, Float8Tensor) else tensor


@intercepts(F.scaled_dot_product_attention)
def _sdpa(
    function: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    query, attn_mask = _dense(query), _dense(attn_mask)
    if is_causal_bias(attn_mask):  # It has its own handler.
        function = attn_mask._dispatch  # type: ignore[union-attr]
    elif (cache := _cache_of(query, key, value, enable_gqa)) is not None:
        return attend(query, cache, attn_mask, dropout_p, is_causal, scale)
    dense = query, _dense(key), _dense(value)
    return function(*dense, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
