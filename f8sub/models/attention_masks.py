"""transformers' masks, taken apart into a mask of keys and a diagonal without reading them.

Each mask stays the tensor that SDPA would get, and carries a note of its parts. So a layer that is not switched can use
it, and a model that reworks its mask makes a tensor without the note, which goes to dense attention.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _torch

_NOTE = "f8sub_parts"


@dataclass(frozen=True)
class _Parts:
    keys: Tensor | None  # [batch, 1, 1, keys]
    diagonal: int | None
    version: int | None  # That of the mask when it was made. A compiled graph cannot read it.


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    **options: object,
) -> Tensor | None:
    """The mask function of our attention implementation."""
    from transformers.masking_utils import (
        ALL_MASK_ATTENTION_FUNCTIONS,
        bidirectional_mask_function,
        causal_mask_function,
        prepare_padding_mask,
        sdpa_mask,
    )
    from transformers.utils.import_utils import is_tracing

    make: Callable[..., Tensor | None] = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]

    def dense_mask() -> Tensor | None:
        sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
        return make(**sizes, q_offset=q_offset, kv_offset=kv_offset, attention_mask=attention_mask, **options)

    if q_length == 1 or make is not sdpa_mask or (isinstance(q_offset, Tensor) and is_tracing(q_offset)):
        return dense_mask()
    start = int(q_offset) if isinstance(q_offset, Tensor) else q_offset  # SDPA's function reads it on the host too.
    function, window = options.get("mask_function", causal_mask_function), options.get("local_size")
    # A window's function has no name. transformers allows SDPA to skip its mask only where nothing is laid over it.
    is_wide = isinstance(window, int) and start + q_length <= window and kv_offset + kv_length <= window
    is_causal = function is causal_mask_function or (is_wide and options.get("allow_is_causal_skip"))
    sees_all = function is bidirectional_mask_function
    if not (is_causal or sees_all or (is_wide and options.get("allow_is_bidirectional_skip"))):
        return dense_mask()

    if torch.compiler.is_compiling():
        mask, version = dense_mask(), None
    else:
        with torch.inference_mode(False):  # A tensor of inference mode does not count the writes to it.
            mask = dense_mask()
        version = None if mask is None else _torch.version_of(mask)
    if mask is not None:
        keys = prepare_padding_mask(attention_mask, kv_length, kv_offset)
        keys = (
            None if keys is None else keys[:, None, None, kv_offset : kv_offset + kv_length].to(torch.bool, copy=True)
        )
        setattr(mask, _NOTE, _Parts(keys, start - kv_offset if is_causal else None, version))
    return mask


def parts_of(mask: Tensor, queries: int, keys: int) -> tuple[Tensor | None, int | None]:
    """A mask and a diagonal that together mean the same. A mask without a valid note comes back whole."""
    parts: _Parts | None = getattr(mask, _NOTE, None)
    if parts is None or mask.shape[2] != queries or mask.shape[3] != keys:
        return mask, None
    if not torch.compiler.is_compiling() and parts.version is not None:
        return (parts.keys, parts.diagonal) if _torch.version_of(mask) == parts.version else (mask, None)
    _check_on_device(mask, parts)
    return parts.keys, parts.diagonal


def _check_on_device(mask: Tensor, parts: _Parts) -> None:
    """A graph cannot tell whether the mask was written to, nor choose by its values. It can only refuse."""
    expected = mask.new_ones(mask.shape[2:])
    expected = expected if parts.diagonal is None else expected.tril(parts.diagonal)
    _torch.assert_async(
        (mask == (expected if parts.keys is None else expected & parts.keys)).all(),
        "An attention mask was changed in place, which compiled float8 attention cannot follow. Change a clone of it.",
    )
