"""Attention with both products in float8: from SDPA's arguments to those of the op."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _torch, ops
from .core.formats import DENSE_DTYPES
from .ops import plans
from .ops.attention.prefill import PREFILL, Settings, as_sdpa_takes
from .tensor import Float8Tensor
from .tensor.sdpa import autocast, checked_mask, is_causal_bias

_listeners: list[Callable[[str], None]] = []


class Call(NamedTuple):
    """SDPA's arguments. With a `diagonal`, query i sees the keys up to i + diagonal."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    diagonal: int | None
    scale: float | None
    enable_gqa: bool


def float8_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention` of dense tensors, with both products in float8. It is for inference.

    `attn_mask` may be given with `is_causal`. A call that no float8 kernel takes, such as one whose mask differs from
    query to query, runs dense SDPA, and `explain` says why.
    """
    call = read_call(query, key, value, attn_mask, is_causal, scale, enable_gqa)
    check_inference(call, dropout_p)
    if (reason := why_dense(call)) is None:
        return in_float8(call)
    note_dense(reason)
    return _dense(call)


def explain_attention(call: Call) -> plans.Explanation:
    if (reason := why_dense(call)) is not None:
        return plans.Explanation("sdpa", "torch's dense attention", "left dense", {"float8": reason})
    return explain_op(*_operands(call))


def explain_op(settings: Settings, tensors: plans.Tensors) -> plans.Explanation:
    found = plans.explain(PREFILL, settings, tensors, "q, k, v and the probabilities cast to float8")
    if found.backend == "sdpa":
        return plans.Explanation(found.backend, found.kernel, "left dense", found.passed_over)
    return found


@torch.compiler.assume_constant_result
def note_dense(reason: str) -> None:
    """torch.compile runs this while it traces, and leaves nothing of it in the graph."""
    for listener in tuple(_listeners):
        listener(reason)


@contextmanager
def watching_dense(listener: Callable[[str], None]) -> Iterator[None]:
    """Tell `listener` the reason whenever a call stays dense before it reaches the op."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def read_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Call:
    """Check the arguments, and apply autocast."""
    _check_types(query, key, value, mask)
    if scale is not None and (isinstance(scale, bool) or not isinstance(scale, (int, float, torch.SymFloat))):
        raise TypeError(f"scale must be a number or None, not {type(scale).__name__}")
    query, key, value = autocast(query), autocast(key), autocast(value)
    if not query.dtype == key.dtype == value.dtype or query.dtype not in DENSE_DTYPES:
        raise TypeError(
            "query, key and value need one dtype: bfloat16, float16, float32 or float64; got "
            f"{query.dtype}, {key.dtype} and {value.dtype}"
        )
    call = Call(query, key, value, None, 0 if is_causal else None, scale, enable_gqa)
    scores = *_leading_shape(call), query.shape[-2], key.shape[-2]
    if mask is not None and is_causal_bias(mask):
        call = call._replace(diagonal=_diagonal_of(mask, scores[-2], scores[-1], is_causal))
    elif mask is not None:
        call = call._replace(mask=checked_mask(mask, scores, query.dtype))
    if any(tensor is not None and tensor.device != query.device for tensor in call[1:4]):
        plans.check_devices(call[:4])
    return call


def _check_types(query: object, key: object, value: object, mask: object) -> None:
    for name, tensor in ("query", query), ("key", key), ("value", value), ("attn_mask", mask):
        if isinstance(tensor, Float8Tensor):
            raise TypeError(
                f"float8_attention makes its own casts, and {name} is a Float8Tensor; call dequantize() on it, or use "
                "F.scaled_dot_product_attention"
            )
        if not isinstance(tensor, Tensor) and not (tensor is None and name == "attn_mask"):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if name != "attn_mask" and isinstance(tensor, Tensor) and tensor.is_nested:
            raise TypeError(f"{name} is a nested tensor; pad it, and hide the padded keys with attn_mask")


def _leading_shape(call: Call) -> list[int]:
    """The dimensions of the output before its tokens. The last of them counts heads."""
    query, key, value = (list(tensor.shape) for tensor in call[:3])
    if min(len(query), len(key), len(value)) < 2 or query[-1] != key[-1] or key[-2] != value[-2]:
        raise _shape_error(call, "Attention needs query[..., L, E], key[..., S, E] and value[..., S, Ev]")
    rank = max(len(query), len(key), len(value))
    query, key, value = ([1] * (rank - len(shape)) + shape[:-2] for shape in (query, key, value))
    if call.enable_gqa and rank > 2:
        if any(heads != query[-1] and (heads == 0 or query[-1] % heads != 0) for heads in (key[-1], value[-1])):
            raise _shape_error(call, "With enable_gqa, the heads of key and value must divide those of query")
        key[-1] = value[-1] = query[-1]
    leading = []
    for sizes in zip(query, key, value, strict=True):
        full = [size for size in sizes if size != 1]
        if any(size != full[0] for size in full):
            raise _shape_error(call, "The batch and the heads must broadcast; grouped heads need enable_gqa=True")
        leading.append(full[0] if full else 1)
    return leading


def _shape_error(call: Call, rule: str) -> ValueError:
    return ValueError(f"{rule}; got {tuple(call.query.shape)}, {tuple(call.key.shape)} and {tuple(call.value.shape)}")


def _diagonal_of(bias: Tensor, queries: int, keys: int, is_causal: bool) -> int:
    rows, columns, variant = (getattr(bias, name) for name in ("seq_len_q", "seq_len_kv", "variant"))
    if is_causal:
        raise ValueError("Pass a causal bias or is_causal=True, not both")
    if rows != queries or columns != keys:
        raise ValueError(f"attn_mask is made for {rows} queries and {columns} keys; the call has {queries} and {keys}")
    return keys - queries if variant.name == "LOWER_RIGHT" else 0


def check_inference(call: Call, dropout_p: float) -> None:
    if dropout_p != 0:
        raise NotImplementedError(
            f"Float8 attention has no dropout, and dropout_p is {dropout_p}. Pass 0, or call model.eval()."
        )
    needs_gradient = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in call[:4])
    if needs_gradient or _torch.has_tangents():
        raise NotImplementedError(
            "No gradient flows through float8 attention. Run it under torch.no_grad(), or train with dense attention."
        )


def why_dense(call: Call) -> str | None:
    """Why the op cannot take the call. Only shapes and strides decide, so nothing waits for the device."""
    if not all(tensor is None or is_plain(tensor) for tensor in call[:4]):
        return "an operand is sharded, or another library's kind of tensor"
    if call.query.numel() == 0 or call.key.numel() == 0 or call.value.numel() == 0:
        return "there is nothing to attend to"
    key_heads = _key_heads(call)
    if any(_heads(tensor) != 1 and _heads(tensor) != key_heads for tensor in (call.key, call.value)):
        return "keys and values have different numbers of heads"
    if call.mask is not None and _varies(call.mask, -2):
        return "its mask has a row for each query, and the kernels take only a mask of keys and a causal one"
    if call.mask is not None and _varies(call.mask, -3) and _heads(call.mask) != key_heads:
        return "its mask differs between heads that share their keys"
    return None


def is_plain(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and not hasattr(type(tensor), "__tensor_flatten__")


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def _key_heads(call: Call) -> int:
    return _heads(call.key) if _heads(call.key) >= _heads(call.value) else _heads(call.value)


def _varies(mask: Tensor, dim: int) -> bool:
    return mask.dim() >= -dim and mask.shape[dim] != 1 and mask.stride(dim) != 0


def in_float8(call: Call) -> Tensor:
    settings, tensors = _operands(call)
    out, leading = ops.attention(*tensors, *settings), _leading_shape(call)
    return out if len(leading) == 2 else out.view(*leading, *out.shape[2:])


def _operands(call: Call) -> tuple[Settings, tuple[Tensor, Tensor, Tensor, Tensor | None]]:
    *batch, heads = _leading_shape(call) or [1]
    mask, key_heads = call.mask, _key_heads(call)
    if mask is not None:
        mask = mask[..., :1, :] if _varies(mask, -3) or mask.dim() == 2 else mask[..., :1, :1, :]
        mask = _in_four_dims(mask.expand(*mask.shape[:-1], call.key.shape[-2]), batch, _heads(mask))[:, :, 0]
    key, value = _in_four_dims(call.key, batch, key_heads), _in_four_dims(call.value, batch, key_heads)
    scale = 1 / math.sqrt(call.query.shape[-1]) if call.scale is None else float(call.scale)
    return Settings(call.diagonal, scale), (_in_four_dims(call.query, batch, heads), key, value, mask)


def _in_four_dims(tensor: Tensor, batch: list[int], heads: int) -> Tensor:
    if len(batch) == 1 and tensor.dim() == 4 and tensor.shape[0] == batch[0] and tensor.shape[1] == heads:
        return tensor
    return tensor.expand(*batch, heads, *tensor.shape[-2:]).reshape(-1, heads, *tensor.shape[-2:])


def _dense(call: Call) -> Tensor:
    query, key, value, mask, diagonal, scale, enable_gqa = call
    if mask is not None and value.shape[:-2] != key.shape[:-2]:
        # SDPA adds the mask to q times k in place, and the mask may have dimensions that only the values share.
        query = query.expand(*torch.broadcast_shapes(query.shape[:-2], mask.shape[:-2]), -1, -1)
    mask, is_causal = as_sdpa_takes(query, key, mask, diagonal)
    return F.scaled_dot_product_attention(query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
