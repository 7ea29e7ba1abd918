"""RoPE's angles for the steps to come. The model's own `rotary_emb` computes them, so every kind of RoPE works."""

import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..models import families, reading
from .model import Model, is_from_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_AT_ONCE = 256  # Steps.


class Rotations(NamedTuple):
    """Each tensor has a row for each token."""

    cos_and_sin: Mapping[str | None, tuple[Tensor, Tensor]]  # By the type of layer.
    query_factor: Tensor | None


class Angles:
    """A step's rotations are *joined* side by side in one tensor, so that one copy gives them to a CUDA graph."""

    def __init__(self, stack: "PreTrainedModel", model: Model, last_positions: Tensor) -> None:
        """`last_positions` is [..., batch, 1], as the model's decoder takes positions."""
        self._stack, self._like = stack, model.norm.weight
        self._types = list(dict.fromkeys(layer.rope for layer in model.layers))
        self._scales_queries = any(layer.scales_queries for layer in model.layers)
        if families.STACKS[type(stack).__name__].has_three_axes:
            last_positions = last_positions.expand(3, -1, -1) if last_positions.dim() == 2 else last_positions[-3:]
        self._last = last_positions

    def split(self, joined: Tensor) -> Rotations:
        parts = joined.split(self._widths, 1)
        pairs = {kind: (parts[2 * index], parts[2 * index + 1]) for index, kind in enumerate(self._types)}
        return Rotations(pairs, parts[-1][:, :1] if self._scales_queries else None)

    def of_prompt(self, positions: Tensor, batch: int) -> Rotations:
        return self.split(self._compute(positions.to(self._like.device)).expand(batch, -1, -1).flatten(0, 1))

    def peek(self, batch: int) -> Tensor:
        """Rotations of the right layout, for which the module is not asked about a position that would change it."""
        return self._compute(self._last.max().expand(*self._last.shape[:-2], batch, 1))[:, 0]

    def steps(self, rows: Tensor) -> Iterator[Tensor]:
        """The rotations of each next step, for these rows of the batch."""
        last = self._last[..., rows.clamp(max=self._last.shape[-2] - 1), :]
        while True:
            count = self._steps_with_equal_frequencies(last)
            joined = self._compute(last + torch.arange(1, count + 1, device=last.device)).transpose(0, 1).contiguous()
            yield from (joined[step] for step in range(count))
            last = last + count

    def _compute(self, positions: Tensor) -> Tensor:
        rotary = functools.partial(self._stack.rotary_emb, self._like, positions)
        parts = [part for kind in self._types for part in (rotary() if kind is None else rotary(kind))]
        if self._scales_queries:  # It is repeated, so that rows stay 16-byte aligned.
            factor = reading.query_factor(self._stack, positions).to(self._like.dtype).to(parts[0].dtype)
            parts.append(factor[..., None].expand(-1, -1, 16))
        self._widths = [part.shape[-1] for part in parts]
        return torch.cat(parts, -1).contiguous()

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
