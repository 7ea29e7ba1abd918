"""Room in a transformers cache for a run of steps, which is a *span*. The step kernel appends to it directly."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..kernels.attention.operands import Slots, step_header
from .model import Model
from .step import Memory

if TYPE_CHECKING:
    from transformers import Cache

_SHORTEST_SPAN = 256  # Each span copies the cache twice, which so many steps make up for.


class Spans:
    """The cache learns of a span's tokens only at its end, through its own `update`."""

    def __init__(self, cache: "Cache", model: Model, mask: Tensor | None, batch: int, most_steps: int) -> None:
        self._layers, self._windows = cache.layers, [layer.settings.window for layer in model.layers]
        self._batch, self._length = batch, int(cache.get_seq_length())  # The length is that before this span.
        limits = [_limit(layer, window) for layer, window in zip(self._layers, self._windows, strict=True)]
        self._limit = min(filter(None, limits), default=None)
        self._end = min(self._length + most_steps, self._limit or self._length + most_steps)
        self._prompt = self._length
        self._slots: list[Slots] = []
        self._origins: list[int] = []
        self._starts = [-1] * len(self._layers)  # The length at which each layer's open span began.
        self._tables: tuple[Tensor, ...] = ()
        self._begun = 0  # Steps of this span.
        mask = None if mask is None else (mask[:, : self._length] != 0).expand(batch, -1).int().contiguous()
        self.memory = Memory(self._slots, mask)

    @property
    def has_room(self) -> bool:
        return self._limit is None or self._length + self._begun < self._limit

    def next_table(self) -> Tensor:
        """Begin a step. All earlier ones count as accepted."""
        if not self.has_room:
            raise ValueError(f"This cache is full at {self._limit} tokens. Give it a larger max_cache_len.")
        if self._begun == len(self._tables):
            self._begin_span()
        self._begun += 1
        return self._tables[self._begun - 1]

    def finish(self, accepted: int) -> None:
        """Tell the cache of the first `accepted` steps of all spans. One more may have run ahead in vain."""
        for index in range(len(self._slots)):
            self._commit(index, min(self._begun, self._prompt + accepted - self._length))

    def _begin_span(self) -> None:
        length = self._length + self._begun
        steps = max(1, min(self._end - length, max(_SHORTEST_SPAN, length // 16)))
        for index, layer in enumerate(self._layers):  # One at a time, so that only one layer is ever held twice.
            if self._begun:
                self._commit(index, self._begun)
            slots, origin = _reserve(layer, length, steps, self._windows[index])
            self._slots[index : index + 1], self._origins[index : index + 1] = [slots], [origin]
            self._starts[index] = length
        self._length, self._begun = length, 0
        rows = [step_header(length, self._batch, self.memory.mask), *map(Slots.address, self._slots, self._origins)]
        tables = torch.tensor(rows, device="cpu").repeat(steps, 1, 1)
        tables[:, 0, 0] += torch.arange(steps, device="cpu")
        self._tables = tables.to(self._slots[0].keys.device, non_blocking=True).unbind()

    def _commit(self, index: int, accepted: int) -> None:
        layer, slots, start = self._layers[index], self._slots[index], self._length - self._origins[index]
        if self._starts[index] != self._length:  # An error came after this layer's span had been committed.
            return
        self._starts[index] = -1
        if slots.key_scales is not None:
            layer.count_steps(accepted, self._begun)
        elif accepted:
            layer.update(*(part[:, :, start : start + accepted].clone() for part in (slots.keys, slots.values)))
        self._slots[index] = Slots(*(part if part is None else part.new_empty(0) for part in slots))


def _limit(layer: object, window: int | None) -> int | None:
    """The most tokens that a layer can take. A static sliding layer that holds a whole window rolls for ever."""
    most = getattr(layer, "max_cache_len", None)
    if most is not None and layer.is_sliding and most >= (window or most + 1):  # type: ignore[attr-defined]
        return None
    return most or getattr(layer, "max_length", None)


def _reserve(layer: object, length: int, steps: int, window: int | None) -> tuple[Slots, int]:
    """Slots with the tokens so far and room for `steps` more, and the token that lies in the first."""
    if hasattr(layer, "reserve"):
        slots, origin, oldest = layer.reserve(steps), 0, layer.first_token()  # type: ignore[attr-defined]
    else:
        held = min(length, layer.keys.shape[2])  # type: ignore[attr-defined]
        slots = Slots(_with_room(layer, "keys", held, steps), _with_room(layer, "values", held, steps))
        origin = oldest = length - held
    if oldest > max(0, length + 1 - (window or length + 1)):
        raise ValueError("This cache has dropped tokens that the model attends to. Make it from the model's config.")
    return slots, origin


def _with_room(layer: object, name: str, held: int, steps: int) -> Tensor:
    states = getattr(layer, name)
    if states.shape[2] >= held + steps and states.is_contiguous():  # It is static.
        return states
    larger = states.new_empty(*states.shape[:2], held + steps, states.shape[3])
    filled = larger.narrow(2, 0, held).copy_(states.narrow(2, 0, held))
    if not layer.is_compileable:  # type: ignore[attr-defined]
        setattr(layer, name, filled)  # This frees the smaller tensor.
    return larger
