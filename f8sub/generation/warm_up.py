"""Compiling the kernels of a first call side by side. One after the other, each would take a second or two."""

import weakref

import torch
from torch import nn

from .. import kernels
from ..kernels.attention.operands import Slots
from .angles import Angles
from .model import Model
from .prompt import run_prompt
from .step import Memory, run_step

# For each model, the kinds of step whose kernels have been compiled.
_compiled: weakref.WeakKeyDictionary[nn.Module, set[tuple[int, torch.dtype]]] = weakref.WeakKeyDictionary()


def warm_up(
    module: nn.Module, model: Model, angles: Angles, prompt: torch.Size, batch: int, stored: torch.dtype
) -> None:
    """Compile for a prompt of [batch, tokens], and for a step of the padded `batch`. No kernel of ours is launched."""
    done = _compiled.setdefault(module, set())
    if kernels.FAILURES or (batch, stored) in done:
        return
    kinds = {(type(layer.mlp), layer.attention.has_rope): layer for layer in model.layers}
    layers, weight = [*kinds.values(), model.layers[-1]._replace()], model.embedding.weight
    model, joined = model._replace(layers=layers), angles.peek(batch)
    codes, scales = weight.new_empty(0, dtype=stored), weight.new_empty(0, dtype=torch.float32)
    slots = Slots(codes, codes, *[scales if stored.itemsize == 1 else None] * 2)
    ids, tokens, table = (weight.new_zeros(size, dtype=torch.int64) for size in (prompt, batch, (1 + len(layers), 6)))
    with kernels.compiling_ahead():
        run_step(model, Memory([slots] * len(layers), None), angles, tokens, joined, table)
        run_prompt(model, ids, angles.split(joined[:1].repeat(prompt.numel(), 1)), prompt[1], is_tuned=True)
    done.add((batch, stored))
