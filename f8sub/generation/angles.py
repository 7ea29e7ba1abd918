"""RoPE's angles for the steps to come. The model's own `rotary_emb` computes them, so every kind of RoPE works."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..models import families, reading
from .model import Model, is_from_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_AT_ONCE = 256  # Steps.


class Angles:
    """A step's *rotations* are a row for each sequence: cos and sin for each type of layer, then the query factor."""

    def __init__(self, stack: "PreTrainedModel", model: Model, last_positions: Tensor) -> None:
        """`last_positions` is [..., batch, 1], as the model's decoder takes positions."""
        self._stack, self._like = stack, model.norm.weight
        self._types = list(dict.fromkeys(layer.rope for layer in model.layers))
        self._scales_queries = any(layer.scales_queries for layer in model.layers)
        if families.STACKS[type(stack).__name__].has_three_axes:
            last_positions = last_positions.expand(3, -1, -1) if last_positions.dim() == 2 else last_positions[-3:]
        self._last = last_positions

    def cos_and_sin(self, rotations: Tensor, layer_type: str | None) -> tuple[Tensor, Tensor]:
        index = 2 * self._types.index(layer_type)
        start, middle, end = self._edges[index : index + 3]
        return rotations[:, start:middle], rotations[:, middle:end]

    def query_factor(self, rotations: Tensor) -> Tensor:
        return rotations[:, self._edges[-2] : self._edges[-2] + 1]

    def peek(self, batch: int) -> Tensor:
        """Rotations of the right layout, for which the module is not asked about a position that would change it."""
        return self._compute(self._last.max().expand(*self._last.shape[:-2], batch, 1))[0]

    def steps(self, rows: Tensor) -> Iterator[Tensor]:
        """The rotations of each next step, for these rows of the batch."""
        last = self._last[..., rows.clamp(max=self._last.shape[-2] - 1), :]
        while True:
            count = self._steps_with_equal_frequencies(last)
            yield from self._compute(last + torch.arange(1, count + 1, device=last.device))
            last = last + count

    def _compute(self, positions: Tensor) -> Tensor:
        rotary = functools.partial(self._stack.rotary_emb, self._like, positions)
        parts = [part for kind in self._types for part in (rotary() if kind is None else rotary(kind))]
        if self._scales_queries:  # It is repeated, so that rows stay 16-byte aligned.
            factor = reading.query_factor(self._stack, positions).to(self._like.dtype).to(parts[0].dtype)
            parts.append(factor[..., None].expand(-1, -1, 16))
        self._edges = [0, *torch.tensor([part.shape[-1] for part in parts], device="cpu").cumsum(0).tolist()]
        return torch.cat([part.transpose(0, 1) for part in parts], -1).contiguous()

    def _steps_with_equal_frequencies(self, last: Tensor) -> int:
        """Two kinds of RoPE choose their frequencies by the largest position that they get, and so may a user's own."""
        rotary, count = self._stack.rotary_emb, _AT_ONCE
        if not is_from_transformers(type(rotary).forward):
            return 1
        for kind in self._types:
            rope_type = rotary.rope_type if kind is None else rotary.rope_type[kind]
            if "dynamic" in rope_type:
                count = min(count, max(1, rotary.original_max_seq_len - 1 - int(last.max())))
            elif rope_type == "longrope":
                rope = rotary.config.rope_parameters if kind is None else rotary.config.rope_parameters[kind]
                left = rope["original_max_position_embeddings"] - 1 - int(last.max())
                count = min(count, left) if left > 0 else count
        return count
