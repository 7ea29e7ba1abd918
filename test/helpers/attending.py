"""Seeing which calls reach the op of float8 attention."""

from contextlib import contextmanager
from typing import NamedTuple

import torch

from f8sub.ops import plans
from f8sub.ops.attention.prefill import PREFILL

BOUND = 0.08  # From dense attention.


class Seen(NamedTuple):
    queries: int
    keys: int
    has_mask: bool
    diagonal: int | None


@contextmanager
def op_calls():
    calls = []

    def watch(operation, settings, tensors, out):
        if operation is PREFILL:
            calls.append(Seen(tensors[0].shape[2], tensors[1].shape[2], tensors[3] is not None, settings.diagonal))

    with plans.watching(watch):
        yield calls


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)
