"""Following which modules each thread is calling, by global module hooks that leave nothing in a compiled graph."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .. import _torch
from ..nn.base import OWN_HOOK_ID

_lock, _open_blocks = threading.Lock(), 0
_stacks: dict[int, list[nn.Module]] = {}  # By thread.


def running_modules() -> list[nn.Module]:
    """The modules that this thread is calling, outermost first."""
    return _stacks.setdefault(threading.get_ident(), [])


def _enter(module: nn.Module, args: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        running_modules().append(module)


def _leave(module: nn.Module, args: object, output: object) -> None:
    if not torch.compiler.is_dynamo_compiling() and running_modules()[-1:] == [module]:
        running_modules().pop()


_torch.never_compile(_enter, _leave)


@contextmanager
def following_calls() -> Iterator[None]:
    """`register_module_forward_hook` takes a new key each time, for which Dynamo would compile again in every block."""
    global _open_blocks
    with _lock:
        _open_blocks += 1
        _torch.global_pre_hooks[OWN_HOOK_ID], _torch.global_hooks[OWN_HOOK_ID] = _enter, _leave
        _torch.global_hooks_always_called[OWN_HOOK_ID] = True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
            yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _stacks.clear()
                for table in _torch.global_pre_hooks, _torch.global_hooks, _torch.global_hooks_always_called:
                    del table[OWN_HOOK_ID]
