"""What a float8 cache gives a model in place of its keys and values.

Under a mask, transformers repeats keys and values for each query head before it calls SDPA. Any tensor would be copied
by that. This stand-in only notes the new shape, and takes SDPA's call straight to the cache.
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

    cache: Sequence[torch.Tensor]  # See `ops`.
    positions: torch.Tensor | None = None  # Of each slot's token, negative if it has none. None means 0, 1, 2...
    length: int = 0  # The tokens so far, dropped ones too; or, in a graph, a bound on them.
    query_quantizer: Float8Quantizer | None = None
    needs_gradient: bool = False

    def attend(
        self, query: torch.Tensor, attn_mask: torch.Tensor | None = None, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """It takes SDPA's arguments, less the keys and values."""
        kwargs.pop("enable_gqa", None)  # Heads are always shared, since repeating them was only noted.
        rounded = query.detach()
        if self.query_quantizer is not None:
            by_head = rounded.transpose(0, 1)
            rounded = self.query_quantizer(by_head.flatten(1)).view(by_head.shape).transpose(0, 1)
        if attn_mask is not None:
            attn_mask = self._by_slot(attn_mask)
        out = attend(rounded, self.cache, attn_mask, *args, **kwargs)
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


class _RefusingGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: torch.Tensor) -> torch.Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError(_NO_GRADIENT)


class CachedStates:
    """The keys or the values of a `CacheView`. It has the methods that lie between a cache and SDPA in transformers."""

    def __init__(self, reading: CacheView, is_keys: bool, dtype: torch.dtype, heads: Sequence[int] = ()) -> None:
        codes = reading.cache[0 if is_keys else 2]
        self.reading, self.is_keys, self.dtype, self.device = reading, is_keys, dtype, codes.device
        self.shape = (codes.shape[0], *(heads or codes.shape[1:2]), *codes.shape[2:])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "CachedStates":
        return self

    def to(self, place: Any) -> "CachedStates":
        if place not in (self.dtype, self.device):
            raise NotImplementedError(_NEEDS_SDPA.format(f".to({place})"))
        return self

    def __getitem__(self, index: Any) -> "CachedStates":
        """A new dimension for the repeats of each head, or the first keys."""
        if isinstance(index, tuple) and len(index) > 2 and all(_is_all(i) for i in (*index[:2], *index[3:])):
            keys = index[2]
            if keys is None:
                return CachedStates(self.reading, self.is_keys, self.dtype, (self.shape[1], 1))
            if isinstance(keys, slice) and keys.start is None and keys.step is None and self.reading.positions is None:
                reading = CacheView([part[:, :, keys] for part in self.reading.cache], None, *self.reading[2:])
                return CachedStates(reading, self.is_keys, self.dtype, self.shape[1:-2])
        raise NotImplementedError(_NEEDS_SDPA.format("indexing"))

    def expand(self, *shape: int) -> "CachedStates":
        if len(self.shape) != 5 or (*shape[:2], *shape[3:]) != (*self.shape[:2], *self.shape[3:]):
            raise NotImplementedError(_NEEDS_SDPA.format("expand"))
        return CachedStates(self.reading, self.is_keys, self.dtype, shape[1:3])

    def reshape(self, *shape: int) -> "CachedStates":
        if len(self.shape) != 5 or shape != (self.shape[0], self.shape[1] * self.shape[2], *self.shape[3:]):
            raise NotImplementedError(_NEEDS_SDPA.format("reshape"))
        return CachedStates(self.reading, self.is_keys, self.dtype, shape[1:2])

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
    reading = CacheView([*key.reading.cache[:2], *value.reading.cache[2:]], *key.reading[1:])
    return reading.attend(query, *args, **kwargs)
