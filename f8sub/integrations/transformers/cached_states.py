"""What a float8 cache gives a model in place of its keys and values.

Under a mask, transformers may repeat keys and values for each query head before it calls SDPA, which would copy any
tensor. This stand-in only notes the new shape, and takes SDPA's call straight to the cache.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ...nn.quantizer import Float8Quantizer
from ...tensor.sdpa import attend

_NEEDS_SDPA = (
    "Only SDPA can read a Float8KVCache, and this model's attention applies {} to its cached keys or values. If it "
    'has an SDPA form, call model.set_attn_implementation("sdpa"); otherwise use one of transformers\' own caches.'
)
_NO_GRADIENT = "No gradient flows through a Float8KVCache. Run the model under torch.no_grad(), or without this cache."


class CacheView(NamedTuple):
    """One layer's cache, as one call of the model sees it."""

    cache: Sequence[torch.Tensor]  # The keys' codes and scales, then the values'.
    positions: torch.Tensor | None = None  # Each slot's position, or negative if it is empty. None means 0, 1, 2...
    length: int = 0  # The tokens so far, dropped ones too; or, in a graph, a bound on them.
    query_quantizer: Float8Quantizer | None = None
    needs_gradient: bool = False
    is_step: bool = False  # Whether the call added one token, so that further query rows can only be heads.

    def attend(
        self,
        query: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,  # Heads are always shared, since repeating them was only noted.
    ) -> torch.Tensor:
        """Run SDPA, whose arguments these are, on the cached keys and values."""
        rounded = query.detach()
        is_packed = self.is_step and query.shape[2] > 1 and not is_causal
        if is_packed:  # The decode kernel and the q scales need each head on its own.
            rounded = _unpacked(rounded)
            if attn_mask is not None and attn_mask.shape[-3:-1].numel() > 1:
                attn_mask = _unpacked(attn_mask.expand(*query.shape[:3], -1))
        if self.query_quantizer is not None:
            by_head = rounded.transpose(0, 1)
            rounded = self.query_quantizer(by_head.flatten(1)).view(by_head.shape).transpose(0, 1)
        if attn_mask is not None:
            attn_mask = self._by_slot(attn_mask)
        out = attend(rounded, self.cache, attn_mask, dropout_p, is_causal, scale)
        if is_packed:
            out = out.reshape(*query.shape[:3], -1)
        if not (torch.is_grad_enabled() and (self.needs_gradient or query.requires_grad)):
            return out
        if torch.compiler.is_compiling():
            raise RuntimeError(_NO_GRADIENT)
        return _RefusingGradient.apply(out.requires_grad_())

    def _by_slot(self, mask: torch.Tensor) -> torch.Tensor:
        if self.positions is None:
            return mask[..., : self.cache[0].shape[2]]
        if 1 < mask.shape[-1] < self.length:
            raise ValueError(
                f"A Float8KVCache needs a mask with a column for each of {self.length} tokens, also in a sliding "
                f"layer; got {mask.shape[-1]} columns"
            )
        hidden = False if mask.dtype == torch.bool else -torch.inf
        return mask[..., self.positions.clamp(0, mask.shape[-1] - 1)].masked_fill(self.positions < 0, hidden)


def _unpacked(rows: torch.Tensor) -> torch.Tensor:
    """Undo transformers' `pack_gqa`, which passes a group's query heads as the tokens of one head."""
    return rows.flatten(1, 2).unsqueeze(2)


class _RefusingGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: torch.Tensor) -> torch.Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError(_NO_GRADIENT)


class CachedStates:
    """The keys or the values of a `CacheView`. It has the methods that lie between a cache and SDPA in transformers."""

    def __init__(self, view: CacheView, is_keys: bool, dtype: torch.dtype, heads: Sequence[int] = ()) -> None:
        codes = view.cache[0 if is_keys else 2]
        self.view, self.is_keys, self.dtype, self.device = view, is_keys, dtype, codes.device
        self.shape = (codes.shape[0], *(heads or codes.shape[1:2]), *codes.shape[2:])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "CachedStates":
        return self

    def to(self, place: torch.dtype | torch.device, non_blocking: bool = False) -> "CachedStates":
        if place not in (self.dtype, self.device):
            raise NotImplementedError(_NEEDS_SDPA.format(f".to({place})"))
        return self

    def __getitem__(self, index: Any) -> "CachedStates":
        """An index may add a dimension for the repeats of each head, or take the first keys."""
        if isinstance(index, tuple) and len(index) > 2 and all(_is_all(i) for i in (*index[:2], *index[3:])):
            keys = index[2]
            if keys is None:
                return CachedStates(self.view, self.is_keys, self.dtype, (self.shape[1], 1))
            if isinstance(keys, slice) and keys.start is None and keys.step is None and self.view.positions is None:
                view = CacheView([part[:, :, keys] for part in self.view.cache], None, *self.view[2:])
                return CachedStates(view, self.is_keys, self.dtype, self.shape[1:-2])
        raise NotImplementedError(_NEEDS_SDPA.format("indexing"))

    def expand(self, *shape: int) -> "CachedStates":
        if len(self.shape) != 5 or (*shape[:2], *shape[3:]) != (*self.shape[:2], *self.shape[3:]):
            raise NotImplementedError(_NEEDS_SDPA.format("expand"))
        return CachedStates(self.view, self.is_keys, self.dtype, shape[1:3])

    def reshape(self, *shape: int) -> "CachedStates":
        if len(self.shape) != 5 or shape != (self.shape[0], self.shape[1] * self.shape[2], *self.shape[3:]):
            raise NotImplementedError(_NEEDS_SDPA.format("reshape"))
        return CachedStates(self.view, self.is_keys, self.dtype, shape[1:2])

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(_NEEDS_SDPA.format(name))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> torch.Tensor:
        if func is not F.scaled_dot_product_attention:
            raise NotImplementedError(_NEEDS_SDPA.format(getattr(func, "__name__", func)))
        return _sdpa(*args, **(kwargs or {}))


def _is_all(index: Any) -> bool:
    return isinstance(index, slice) and index.start is None and index.stop is None and index.step is None


def _sdpa(query: torch.Tensor, key: Any, value: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    if not (isinstance(key, CachedStates) and isinstance(value, CachedStates) and key.is_keys and not value.is_keys):
        raise NotImplementedError(_NEEDS_SDPA.format("SDPA with other tensors"))
    view = CacheView([*key.view.cache[:2], *value.view.cache[2:]], *key.view[1:])
    return view.attend(query, *args, **kwargs)
