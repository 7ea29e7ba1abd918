"""Room in a transformers cache for a run of steps, which is a *span*. The step kernel appends to it directly."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..kernels.attention.operands import Slots, step_header
from .model import Model
from .step import Memory

if TYPE_CHECKING:
    from transformers import Cache
    from transformers.cache_utils import CacheLayerMixin

_SHORTEST_SPAN = 256  # Each span copies the cache, which so many steps make up for.


class Prompt(NamedTuple):
    """Keys and values of which the cache knows nothing yet, in slots with room for the first span."""

    tokens: int
    slots: list[Slots]


class _Room(NamedTuple):
    slots: Slots
    origin: int  # The token that lies in the first slot.


class Spans:
    """The cache learns of a span's tokens only at its end.

    Telling a layer allocates nothing and may be repeated, so `finish` makes the layers agree after an error anywhere.
    """

    def __init__(
        self, cache: "Cache", model: Model, mask: Tensor | None, batch: int, most_steps: int, prompt: Prompt | None
    ) -> None:
        self._layers, self._windows = cache.layers, [layer.settings.window for layer in model.layers]
        self._batch, self._prompt = batch, prompt.tokens if prompt else int(cache.get_seq_length())
        limits = [_limit(layer, window) for layer, window in zip(self._layers, self._windows, strict=True)]
        self._limit = min(filter(None, limits), default=None)
        self._end = min(self._prompt + most_steps, self._limit or self._prompt + most_steps)
        self._length = self._prompt  # It counts each step that has begun.
        self._slots = prompt.slots if prompt else []
        self._rooms = {index: _Room(slots, 0) for index, slots in enumerate(self._slots)}
        self._tables: list[Tensor] = []  # One for each step that is left in this span, from the last.
        mask = None if mask is None else (mask[:, : self._prompt] != 0).expand(batch, -1).int().contiguous()
        self.memory = Memory(self._slots, mask)

    @property
    def has_room(self) -> bool:
        return self._limit is None or self._length < self._limit

    def next_table(self) -> Tensor:
        """Begin a step. All earlier ones count as accepted."""
        if not self.has_room:
            raise ValueError(f"This cache is full at {self._limit} tokens. Give it a larger max_cache_len.")
        if not self._tables:
            self._begin_span()
        self._length += 1
        return self._tables.pop()

    def finish(self, accepted: int) -> None:
        """Tell the cache of the first `accepted` steps of all spans. One more may have run ahead in vain."""
        length = min(self._prompt + accepted, self._length)
        try:
            self._tell_all(length)
        except BaseException:  # An interrupt must not leave the layers with different lengths.
            self._tell_all(length)
            raise
        if any(int(self._layers[index].get_seq_length()) != length for index in self._rooms):
            raise RuntimeError("f8sub does not know how this release of transformers counts a cache's tokens.")

    def _tell_all(self, length: int) -> None:
        for index, room in self._rooms.items():
            _tell(self._layers[index], room, length, self._length)

    def _begin_span(self) -> None:
        length = self._length
        steps = span_length(length, self._end - length)
        if length > self._prompt or not self._rooms:
            self._slots.clear()
            for index, layer in enumerate(self._layers):  # One at a time, so that only one layer is ever held twice.
                if index in self._rooms:
                    _tell(layer, self._rooms[index], length, length)
                self._rooms[index] = room = _reserve(layer, length, steps, self._windows[index])
                self._slots.append(room.slots)
        addresses = (slots.address(origin) for slots, origin in self._rooms.values())
        tables = torch.tensor([step_header(length, self._batch, self.memory.mask), *addresses], device="cpu")
        tables = tables.repeat(steps, 1, 1)
        tables[:, 0, 0] += torch.arange(steps, device="cpu")
        self._tables = list(tables.to(self._slots[0].keys.device, non_blocking=True).unbind())[::-1]


def span_length(cached: int, most_steps: int) -> int:
    return max(1, min(most_steps, max(_SHORTEST_SPAN, cached // 16)))


def _limit(layer: "CacheLayerMixin", window: int | None) -> int | None:
    """The most tokens that a layer can take. A static sliding layer that holds a whole window rolls for ever."""
    most = getattr(layer, "max_cache_len", None)
    if most is not None and layer.is_sliding and most >= (window or most + 1):
        return None
    return most or getattr(layer, "max_length", None)


def _reserve(layer: "CacheLayerMixin", length: int, steps: int, window: int | None) -> _Room:
    """Slots with the tokens so far, and room for `steps` more."""
    if hasattr(layer, "reserve"):
        slots, origin, oldest = layer.reserve(steps), 0, layer.first_token()
    else:
        held = min(length, layer.keys.shape[2])
        slots = Slots(_with_room(layer, "keys", held, steps), _with_room(layer, "values", held, steps))
        origin = oldest = length - held
    if oldest > max(0, length + 1 - (window or length + 1)):
        raise ValueError("This cache has dropped tokens that the model attends to. Make it from the model's config.")
    return _Room(slots, origin)


def _with_room(layer: "CacheLayerMixin", name: str, held: int, steps: int) -> Tensor:
    states: Tensor = getattr(layer, name)
    if states.shape[2] >= held + steps and states.is_contiguous():  # It is static.
        return states
    larger = states.new_empty(*states.shape[:2], held + steps, states.shape[3])
    filled = larger.narrow(2, 0, held).copy_(states.narrow(2, 0, held))
    if not layer.is_compileable:
        setattr(layer, name, filled)  # This frees the smaller tensor.
    return larger


def _tell(layer: "CacheLayerMixin", room: _Room, length: int, written: int) -> None:
    """Leave a layer as its own `update` would at `length` tokens. That needs memory, and can fail half way."""
    if hasattr(layer, "reserve"):
        layer.count_steps(length, written)
        return
    keys, values, end = room.slots.keys, room.slots.values, length - room.origin
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    if layer.is_compileable:
        held = min(end, layer.max_cache_len)
        for own, states in (layer.keys, keys), (layer.values, values):
            if own is not states:
                own.narrow(2, 0, held).copy_(states.narrow(2, end - held, held))
        layer.cumulative_length.fill_(held)
        if layer.is_sliding:
            layer.cumulative_length_int = length
    else:
        held = min(end, layer.sliding_window - 1) if layer.is_sliding and not layer.record_past else end
        layer.keys, layer.values = (states.narrow(2, end - held, held) for states in (keys, values))
        if layer.is_sliding:
            layer.cumulative_length = length
