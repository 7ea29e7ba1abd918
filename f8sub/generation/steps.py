"""The steps of one call of `generate`, each replayed from a CUDA graph where it can be."""

import functools
import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .. import kernels
from ..core import hardware
from ..core.specs import is_emulated
from ..ops import plans
from ..ops.attention.step import kernel_refusal
from ..ops.static_scale import observer
from ..tensor import Float8Tensor
from . import graphs
from .angles import Angles
from .caches import Spans
from .model import Model, fingerprint
from .step import compile_ahead, run_step

if TYPE_CHECKING:
    from transformers import Cache

_STEP_KERNELS = "attend_step", "combine"
# For each model, the kinds of call whose kernels have been compiled ahead.
_compiled: weakref.WeakKeyDictionary[nn.Module, set[tuple[int, torch.dtype]]] = weakref.WeakKeyDictionary()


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
    def __init__(self, module: nn.Module, model: Model, cache: object, positions: Tensor, batch: int) -> None:
        self._module, self._model, self._batch = module, model, batch
        self._device, self._stored = model.norm.weight.device, stored_dtype(model, cache)
        self._angles = Angles(module.get_decoder(), model, positions[..., -1:].to(self._device))  # type: ignore[operator]
        self.uses_graphs = why_no_graphs(model, batch, self._stored) is None
        self._padded = (graphs.padded_batch(batch) or batch) if self.uses_graphs else batch
        self._spans: Spans | None = None

    def compile_ahead(self, prompt: torch.Size) -> None:
        kinds = _compiled.setdefault(self._module, set())
        if self.uses_graphs and not kernels.FAILURES and (self._padded, self._stored) not in kinds:
            compile_ahead(self._model, self._angles, prompt, self._padded, self._stored)
            kinds.add((self._padded, self._stored))

    def begin(self, cache: "Cache", mask: Tensor | None, most_steps: int) -> None:
        """Take over a cache that holds the prompt."""
        self._spans = Spans(
            cache, self._model, None if mask is None else mask.to(self._device), self._batch, most_steps
        )
        self._rows = torch.arange(self._padded, device=self._device).clamp(max=self._batch - 1)
        self._rotations = self._angles.steps(self._rows)
        self._step = functools.partial(run_step, self._model, self._spans.memory, self._angles)
        self._graphs = None
        self._held: list[Tensor] = []  # No weight may be freed while a graph can still read it.
        self.uses_graphs &= not kernels.has_failed(*_STEP_KERNELS)
        if self.uses_graphs:
            self._graphs = graphs.graphs_of(self._module, fingerprint(self._model, self._held))

    @property
    def runs_ahead(self) -> bool:
        """Whether to launch a step that may be in vain. Without a graph it would cost the host's time."""
        return self.uses_graphs and self._spans is not None and self._spans.has_room

    def run(self, tokens: Tensor) -> Tensor:
        """Append a token for each sequence, and give the float32 logits that follow."""
        if self._spans is None:
            raise RuntimeError("No cache has been taken over")
        tokens = tokens.to(self._device)
        inputs = tokens if self._padded == self._batch else tokens[self._rows], next(self._rotations)
        table = self._spans.next_table()
        if self._graphs is None:
            return self._step(*inputs, table)[: self._batch].float()
        return self._graphs.run((self._padded, self._stored), self._step, (*inputs, table), self._batch)

    def finish(self, accepted: int) -> None:
        """Leave the cache with the tokens of the first `accepted` steps."""
        if self._spans is not None:
            self._spans.finish(accepted)
