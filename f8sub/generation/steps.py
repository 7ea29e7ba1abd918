"""The steps of one call of `generate`, each replayed from a CUDA graph where it can be."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import kernels
from ..core import hardware
from ..core.specs import is_emulated
from ..ops import plans
from ..ops.attention.step import kernel_refusal
from ..ops.static_scale import observer
from ..tensor import Float8Tensor
from . import graphs
from .angles import Angles
from .caches import Prompt, Spans, span_length
from .model import Model, fingerprint
from .prompt import run_prompt
from .step import run_step
from .warm_up import warm_up

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

_STEP_KERNELS = "attend_step", "combine"


def stored_dtype(model: Model, cache: object) -> torch.dtype:
    weight = model.norm.weight
    is_float8 = type(cache).__name__ == "Float8KVCache"
    return hardware.dtype_on(weight.device, torch.float8_e4m3fn) if is_float8 else weight.dtype


def why_no_graphs(model: Model, batch: int, stored: torch.dtype) -> str | None:
    if not model.norm.weight.is_cuda:
        return "the model is not on a GPU"
    if graphs.padded_batch(batch) is None:
        return f"a batch of more than {graphs.BATCH_SIZES[-1]} would gain nothing from them"
    if plans.is_watched() or observer.get() is not None:
        return "verify or calibrate_ must see each product"
    for size in {layer.settings.heads.size for layer in model.layers}:
        if refusal := kernel_refusal(size, model.norm.weight, stored):
            return f"the step kernel cannot run: {refusal}"
    if kernels.has_failed(*_STEP_KERNELS):
        return "the step kernel does not compile"
    experts = (layer.mlp.experts for layer in model.layers if hasattr(layer.mlp, "experts"))
    if any(is_emulated(weight.mm_config) for stack in experts for weight in (stack.gate_up, stack.down)):
        return "emulated experts wait for the device"
    if type(model.embedding.weight) is Float8Tensor:
        return "a float8 embedding waits for the device"
    return None


class Steps:
    def __init__(self, module: "PreTrainedModel", model: Model, cache: "Cache", positions: Tensor, batch: int) -> None:
        self._module, self._model, self._cache, self._batch = module, model, cache, batch
        self._device, self._stored = model.norm.weight.device, stored_dtype(model, cache)
        self._angles = Angles(module.get_decoder(), model, positions[..., -1:].to(self._device))
        self._uses_graphs = why_no_graphs(model, batch, self._stored) is None
        self._padded = (graphs.padded_batch(batch) or batch) if self._uses_graphs else batch
        self._spans: Spans | None = None
        self._graphs: graphs.Graphs | None = None
        self._held: list[Tensor] = []  # No weight may be freed while a graph can still read it.

    def warm_up(self, tokens: int) -> None:
        if self._uses_graphs:
            prompt = torch.Size([self._batch, tokens])
            warm_up(self._module, self._model, self._angles, prompt, self._padded, self._stored)

    def run_prompt(self, ids: Tensor, positions: Tensor, most_steps: int) -> Tensor:
        """Take over an empty cache, and give the float32 logits that follow a plain prompt."""
        tokens, rotations = ids.shape[1], self._angles.of_prompt(positions, self._batch)
        capacity = tokens + span_length(tokens, most_steps)
        logits, slots = run_prompt(self._model, ids.to(self._device), rotations, capacity, self._uses_graphs)
        self._spans = Spans(self._cache, self._model, None, self._batch, most_steps, Prompt(tokens, slots))
        return logits.float()

    def take_over(self, cache: "Cache", mask: Tensor | None, most_steps: int) -> None:
        """The model's own forward has put the prompt into the cache."""
        mask = None if mask is None else mask.to(self._device)
        self._spans = Spans(cache, self._model, mask, self._batch, most_steps, None)

    @property
    def runs_ahead(self) -> bool:
        """Whether to launch a step that may be in vain. Without a graph it would cost the host's time."""
        return self._uses_graphs and self._spans is not None and self._spans.has_room

    @functools.cached_property
    def _rows(self) -> Tensor:
        return torch.arange(self._padded, device=self._device).clamp(max=self._batch - 1)

    @functools.cached_property
    def _rotations(self) -> Iterator[Tensor]:
        return self._angles.steps(self._rows)

    def run(self, tokens: Tensor) -> Tensor:
        """Append a token for each sequence, and give the float32 logits that follow."""
        if self._spans is None:
            raise RuntimeError("No cache has been taken over")
        tokens, step = (
            tokens.to(self._device),
            functools.partial(run_step, self._model, self._spans.memory, self._angles),
        )
        tokens = tokens if self._padded == self._batch else tokens[self._rows]
        inputs = tokens, next(self._rotations), self._spans.next_table()
        if self._graphs is None and self._uses_graphs and not kernels.has_failed(*_STEP_KERNELS):
            self._graphs = graphs.graphs_of(self._module, fingerprint(self._model, self._held))
        if self._graphs is None:
            return step(*inputs)[: self._batch].float()
        return self._graphs.run((self._padded, self._stored), step, inputs, self._batch)

    def finish(self, accepted: int) -> None:
        """Leave the cache with the tokens of the prompt, and of the first `accepted` steps."""
        if self._spans is not None:
            self._spans.finish(max(accepted, 0))
