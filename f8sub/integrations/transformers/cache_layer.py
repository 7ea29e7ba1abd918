"""One layer of a Float8KVCache.

Token `t` lives in slot `t % capacity`. A full-attention layer has a slot for every token. A sliding one stops at its
window, and then is a ring, whose slots are matched to the mask's columns when it is read.
Rows and slots are moved as bytes, since torch cannot index float8 on every device.
"""

from contextlib import nullcontext
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin

from ... import _torch, ops
from ...core import hardware
from ...kernels.attention.operands import Slots
from ...nn.quantizer import Quantizers, cache_scale
from ...tensor import Float8Tensor
from .cached_states import CachedStates, CacheView

_E4M3 = torch.float8_e4m3fn
_SLOT_MULTIPLE = 32


class Float8Layer(CacheLayerMixin):
    is_croppable = True

    def __init__(self, max_length: int | None, window: int | None) -> None:
        self.max_length, self.window = max_length, window
        self.is_compileable, self.is_sliding = max_length is not None, window is not None
        self.is_initialized = self.record_past = False
        self.cache: list[torch.Tensor] = []
        self.length: Any = 0  # With a maximum it is a tensor, which a CUDA graph can advance.
        self._first_kept = 0  # The oldest token that was held at the last crop or move.
        self._settles_between_graphs = False

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.dtype, self.batch_size, self.is_initialized = key_states.dtype, len(key_states), True
        self.cache = _empty_cache(key_states, value_states)
        if not (torch.compiler.is_compiling() and self._settles_between_graphs):
            self._preallocate()

    def settle(self) -> None:
        """Finish preallocating. The cache calls this outside any graph, before a call of the model.

        What a CUDA graph allocates lasts only until the next one runs, and generate compiles a chunked prefill. So that
        graph allocates as a growing cache does, and its tokens move to their lasting place here.
        """
        self._settles_between_graphs = not self.is_initialized
        if self.is_initialized:
            self._preallocate()

    def _preallocate(self) -> None:
        if self.max_length is None or self._is_preallocated:
            return
        self._move_to(self._capacity_for(self.max_length))
        with _outside_inference_mode():
            self.length = torch.full((), self.length, dtype=torch.int64, device=self.device)
        self._mark_static()

    @property
    def _is_preallocated(self) -> bool:
        return isinstance(self.length, torch.Tensor)

    @property
    def device(self) -> torch.device:
        return self.cache[0].device

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, quantizers: Quantizers | None = None
    ) -> tuple[CachedStates, CachedStates]:
        quantizers, tokens = quantizers or {}, key_states.shape[2]
        for quantizer in quantizers.values():
            quantizer.check_is_set()
        start = self.room_for(tokens)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self._check_fit(key_states, value_states)
        static = [cache_scale(quantizers.get(part), key_states.shape[1], self.cache[0].dtype) for part in "kv"]
        seen = self._write(start, key_states.detach(), value_states.detach(), *static)
        self._set_length(start + tokens)
        needs_gradient = key_states.requires_grad or value_states.requires_grad
        view = CacheView(*seen, quantizers.get("q"), needs_gradient, is_step=tokens == 1)
        return CachedStates(view, True, key_states.dtype), CachedStates(view, False, key_states.dtype)

    def _write(self, start: Any, *new: Any) -> tuple[list[torch.Tensor], torch.Tensor | None, int]:
        """Store the new keys and values, and return the first three fields of their `CacheView`."""
        tokens, is_known = new[0].shape[2], not isinstance(start, torch.Tensor)
        end: Any = start + tokens if is_known else self.max_length  # An unknown length has a bound.
        self._grow(end)
        capacity, positions = self.cache[0].shape[2], self._arange(start, tokens)
        if end <= capacity:
            ops.append(*new, positions, *self.cache)
            return [part[:, :, :end] for part in self.cache] if end < capacity else self.cache, None, end
        if tokens == 1:
            ops.append(*new, positions % capacity, *self.cache)
            return self.cache, self._positions_in_ring(start + 1), end

        # The last of these tokens take slots that the first still attend to, so attention gets a copy.
        held = capacity if not is_known or start else 0
        seen = [ops.resized(part, held + tokens, 0, held) for part in self.cache]
        seen_positions = torch.cat([self._positions_in_ring(start), positions]) if held else None
        ops.append(*new, self._arange(held, tokens), *seen)
        is_kept = positions >= start + tokens - capacity
        ops.append(*new, torch.where(is_kept, positions % capacity, -1), *self.cache)
        return seen, seen_positions, end

    def reserve(self, steps: int) -> Slots:
        """Make room for steps that the caller appends itself, and then reports to `count_steps`."""
        self._grow(self.room_for(steps) + steps)
        return Slots(*self.cache[::2], *self.cache[1::2])

    def count_steps(self, length: int, written: int) -> None:
        """Hold `length` tokens. Slots were written up to the token before `written`, which a ring pays for."""
        self._first_kept = max(self._first_kept, written - self.cache[0].shape[2])
        self._set_length(length)

    def get_seq_length(self) -> Any:
        """The length is an int, but a tensor while a graph is being made that must serve every length."""
        return self.length if is_in_graph(self.length) else int(self.length)

    def room_for(self, tokens: int) -> Any:
        """Return the length, or raise if so many more tokens do not fit."""
        length = self.get_seq_length()
        known = 0 if isinstance(length, torch.Tensor) else length
        if self.max_length is not None and known + tokens > self.max_length:
            raise ValueError(
                f"This Float8KVCache holds {known} tokens, and {tokens} more would pass its max_cache_len of "
                f"{self.max_length}. Make it longer, call reset(), or leave max_cache_len out so that it grows."
            )
        return length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.room_for(query_length)  # generate asks outside its compiled step, so an overflow is caught here.
        return self.max_length or length + query_length, 0

    def get_max_length(self) -> int:
        return self.max_length or -1

    @property
    def keys(self) -> Float8Tensor | None:  # type: ignore[override]
        return self._as_tensor(*self.cache[:2]) if self.cache else None

    @property
    def values(self) -> Float8Tensor | None:  # type: ignore[override]
        return self._as_tensor(*self.cache[2:]) if self.cache else None

    def reset(self) -> None:
        """What the slots hold is never read again, so it may stay."""
        self._set_length(0)
        self._first_kept = 0
        if not self._is_preallocated:
            self.cache, self.is_initialized = [], False

    def activate_past_recording(self, recurrent_states_to_keep: int | None = None, **options: object) -> None:
        """Keep tokens that leave the window, so that any crop is possible."""
        if recurrent_states_to_keep == 1:  # `generate` will crop one token at most, for which a ring has room.
            return
        self.record_past = True
        if self.max_length is not None and self._is_preallocated:
            self._grow(self.max_length)

    def length_after_crop(self, tokens: int) -> int:
        """As in transformers, a negative number is removed from the end, and a positive one is the length to keep."""
        length = self.get_seq_length()
        remaining = min(length, tokens) if tokens > 0 else max(0, length + tokens)
        if remaining and self.window and max(0, remaining + 1 - self.window) < self.first_token():
            raise RuntimeError(
                f"Cannot crop to {remaining} tokens: a sliding layer has dropped those before {self.first_token()}. "
                "Call activate_past_recording() on the cache before filling it."
            )
        return remaining

    def crop(self, tokens_to_remove: int) -> None:
        remaining = self.length_after_crop(int(tokens_to_remove))
        self._first_kept = min(self.first_token(), remaining)
        self._set_length(remaining)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """A batch that keeps its size changes in place, since a CUDA graph knows these addresses."""
        if not self.is_initialized:
            return
        rows = torch.arange(self.batch_size, device=self.device)[beam_idx.to(self.device)]
        if len(rows) != self.batch_size:
            with _outside_inference_mode():
                self.cache = [part.view(torch.uint8)[rows].view(part.dtype) for part in self.cache]
            self.batch_size = len(rows)
            self._mark_static()
            return
        length = self.get_seq_length()
        for part in self.cache:
            filled = part.view(torch.uint8)[:, :, :length]
            filled.copy_(filled[rows])

    def offload(self) -> None:
        raise NotImplementedError("A Float8KVCache cannot be offloaded; use DynamicCache(offloading=True)")

    def __getstate__(self) -> dict[str, Any]:
        """pickle writes a float8 tensor, and then cannot read it."""
        return vars(self) | {"cache": [(part.view(torch.uint8), part.dtype) for part in self.cache]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, cache=[bits.view(dtype) for bits, dtype in state["cache"]])
        self._mark_static()

    def _check_fit(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        for states, codes in (keys, self.cache[0]), (values, self.cache[2]):
            wanted = (*codes.shape[:2], keys.shape[2], codes.shape[3])
            if tuple(states.shape) != wanted or states.device != self.device:
                raise ValueError(
                    f"This Float8KVCache takes [batch, heads, tokens, head size] = {wanted} on {self.device}; got "
                    f"{tuple(states.shape)} on {states.device}. Make a new cache for another batch size or model."
                )

    def _capacity_for(self, tokens: int) -> int:
        return tokens if self.window is None or self.record_past else min(tokens, self.window)

    def _grow(self, tokens: int) -> None:
        """Grow by a sixty-fourth, so that copies cost little beside attention's reads and few slots stand empty."""
        if self._capacity_for(tokens) <= self.cache[0].shape[2]:
            return
        slots = -(-(tokens + tokens // 64) // _SLOT_MULTIPLE) * _SLOT_MULTIPLE
        self._move_to(self._capacity_for(min(slots, self.max_length or slots)))

    def _move_to(self, capacity: int) -> None:
        first, end = self.first_token(), self.get_seq_length()
        with _outside_inference_mode():
            self.cache, self._first_kept = [ops.resized(part, capacity, first, end) for part in self.cache], first
        self._mark_static()

    def first_token(self) -> int:
        return max(self._first_kept, self.get_seq_length() - self.cache[0].shape[2]) if self.cache else 0

    def _as_tensor(self, codes: torch.Tensor, scales: torch.Tensor) -> Float8Tensor:
        first, length = self.first_token(), self.get_seq_length()
        slots = self._arange(first, length - first) % codes.shape[2] if first else slice(length)
        codes, scales = (part.view(torch.uint8)[:, :, slots].view(part.dtype) for part in (codes, scales))
        return Float8Tensor(codes, scales, (1, 1, 1, codes.shape[3]), self.dtype)

    def _positions_in_ring(self, length: Any) -> torch.Tensor:
        capacity = self.cache[0].shape[2]
        return length - 1 - (length - 1 + capacity - self._arange(0, capacity)) % capacity

    def _arange(self, start: Any, count: int) -> torch.Tensor:
        if isinstance(start, torch.Tensor):
            return start + torch.arange(count, device=self.device)
        return torch.arange(start, start + count, device=self.device)

    def _set_length(self, length: Any) -> None:
        if not self._is_preallocated:
            self.length = length
        elif isinstance(length, torch.Tensor):
            self.length.copy_(length)
        else:
            self.length.fill_(length)

    def _mark_static(self) -> None:
        """torch.compile leaves out CUDA graphs that write to their inputs, unless those never move."""
        if self._is_preallocated and not torch.compiler.is_compiling():
            for tensor in (*self.cache, self.length):
                _torch.mark_static_address(tensor)


def is_in_graph(length: Any) -> bool:
    """Whether a graph is being made, so that a length on the device cannot be looked at."""
    if torch.compiler.is_compiling():
        return True
    return isinstance(length, torch.Tensor) and hardware.is_capturing(length)


def _outside_inference_mode() -> Any:
    """A tensor that was made in inference mode could not be written to after it."""
    return nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False)


def _empty_cache(keys: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]:
    code_dtype = hardware.dtype_on(keys.device, _E4M3)
    parts = (keys.shape[3], code_dtype), (1, torch.float32), (values.shape[3], code_dtype), (1, torch.float32)
    return [keys.new_empty((*keys.shape[:2], 0, size), dtype=dtype) for size, dtype in parts]
