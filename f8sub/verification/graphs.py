"""Noticing CUDA graphs. Nothing can be read during a capture, and a replay runs none of f8sub's Python."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_listeners: list[Callable[[], None]] = []
_lock = threading.Lock()
_plain_replay = torch.cuda.CUDAGraph.replay


def _announced_replay(self: torch.cuda.CUDAGraph) -> None:
    for listener in tuple(_listeners):
        listener()
    _plain_replay(self)


@contextmanager
def watching_replays(listener: Callable[[], None]) -> Iterator[None]:
    """torch has no hook for a replay, so its method is wrapped for as long as anyone listens."""
    global _plain_replay
    with _lock:
        if not _listeners:
            _plain_replay = torch.cuda.CUDAGraph.replay
            torch.cuda.CUDAGraph.replay = _announced_replay  # type: ignore[method-assign]
        _listeners.append(listener)
    try:
        yield
    finally:
        with _lock:
            _listeners.remove(listener)
            if not _listeners:
                torch.cuda.CUDAGraph.replay = _plain_replay  # type: ignore[method-assign]
