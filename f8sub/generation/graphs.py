"""Capturing a step as a CUDA graph, and replaying it.

A graph holds no state of a call: each replay copies its inputs in and its logits out, under one lock. So threads may
take turns with it, and a call that fails half way leaves nothing behind.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

MOST_GRAPHS = 6  # For a model.
# A batch is padded to the next of these. Beyond the last, a step takes the GPU longer than its launches take the host.
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)

# Sampling holds it too, because torch's random generator refuses other threads during a capture.
lock = threading.RLock()
_last_streams: dict[torch.device, torch.cuda.Stream] = {}


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    logits: Tensor


class Graphs:
    """The graphs of one state of one model. They share one pool of memory, and the least recently used is dropped."""

    def __init__(self, fingerprint: Hashable) -> None:
        self.fingerprint = fingerprint
        self._graphs: dict[Hashable, _Graph] = {}

    def run(self, key: Hashable, step: Callable[..., Tensor], inputs: Sequence[Tensor], rows: int) -> Tensor:
        """The first `rows` of `step(*inputs)`, as new float32."""
        device = inputs[0].device
        with lock, torch.cuda.device(device):
            stream = torch.cuda.current_stream()
            if (last := _last_streams.get(device, stream)) != stream:
                stream.wait_stream(last)
            _last_streams[device] = stream
            if (graph := self._graphs.pop(key, None)) is None:
                graph = self._capture(step, inputs)
            self._graphs[key] = graph
            while len(self._graphs) > MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            for static, given in zip(graph.inputs, inputs, strict=True):
                static.copy_(given)
            graph.graph.replay()
            return graph.logits[:rows].to(torch.float32, copy=True)

    def _capture(self, step: Callable[..., Tensor], inputs: Sequence[Tensor]) -> _Graph:
        """A step may run twice, since it appends the same token to the same slot."""
        with torch.inference_mode(False), torch.no_grad():
            static = [given.clone() for given in inputs]
        graph, stream, side = (
            torch.cuda.CUDAGraph(),
            torch.cuda.current_stream(),
            side_stream(inputs[0].device, "capture"),
        )
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        side.wait_stream(stream)
        try:
            with torch.cuda.stream(side):
                step(*static)  # Kernels load, and cuBLAS makes its workspace for this stream.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    logits = step(*static)
                finally:
                    graph.capture_end()
        finally:
            stream.wait_stream(side)
        return _Graph(graph, static, logits)


@functools.cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


_by_model: weakref.WeakKeyDictionary[nn.Module, Graphs] = weakref.WeakKeyDictionary()


def graphs_of(model: nn.Module, fingerprint: Hashable) -> Graphs:
    """They are freed with the model, or when it has changed."""
    with lock:
        graphs = _by_model.get(model)
        if graphs is None or graphs.fingerprint != fingerprint:
            graphs = _by_model[model] = Graphs(fingerprint)
        return graphs


def padded_batch(batch: int) -> int | None:
    return next((size for size in BATCH_SIZES if size >= batch), None)
