"""Counts in a config that make a model's constructor loop, bounded before it runs and while it does."""

import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook, register_module_module_registration_hook

from .documents import JsonObject, shortened
from .limits import MOST_EXPERTS, MOST_LABELS, MOST_LAYERS
from .tensor_files import Stored

_LIMITS = {"layers": MOST_LAYERS, "experts": MOST_EXPERTS, "labels": MOST_LABELS}
_COUNT = re.compile(
    r"(?P<layers>(num|n)_(\w{1,40}_)?(layers?|blocks)|(en|de)coder_layers|depths?)"
    r"|(?P<experts>(moe_)?(num|n)_(\w{1,40}_)?experts)|(?P<labels>num_labels)"
)
_SPARE_MODULES, _MODULES_PER_TENSOR, _SPARE_BUFFER_BYTES = 4096, 8, 256 << 20


def check_counts(config: JsonObject) -> None:
    """A config's own constructor makes a list or a dict of some of these lengths."""
    for key, value in config.fields.items():
        if isinstance(value, dict):
            if value and key not in ("quantization_config", "compression_config"):
                check_counts(config.child(key))
        elif (match := _COUNT.fullmatch(key)) and match.lastgroup:
            limit = _LIMITS[match.lastgroup]
            if any(type(n) is int and n > limit for n in (value if isinstance(value, list) else [value])):
                config.fail(f"{key} is {shortened(value)}, and f8sub reads only up to the limit of {limit}")


@contextmanager
def building_within(config: JsonObject, tensors: Collection[Stored]) -> Iterator[None]:
    """Stop building a model on the meta device once it outgrows its files, whichever field is the cause."""
    modules = _SPARE_MODULES + _MODULES_PER_TENSOR * len(tensors)
    room, thread = _SPARE_BUFFER_BYTES + sum(stored.nbytes for stored in tensors), threading.get_ident()

    def count_module(owner: nn.Module, name: str, module: nn.Module | None) -> None:
        nonlocal modules
        if threading.get_ident() == thread and (modules := modules - 1) < 0:
            config.fail(f"the model has far more modules than the files have tensors, only {len(tensors)}")

    def count_buffer(owner: nn.Module, name: str, buffer: torch.Tensor | None) -> None:
        nonlocal room
        if threading.get_ident() == thread and buffer is not None and (room := room - buffer.nbytes) < 0:
            where = f"{type(owner).__name__}.{name} of shape {list(buffer.shape)}"
            config.fail(f"with {where}, buffers are past the limit of {_SPARE_BUFFER_BYTES >> 20} MiB above the files")

    with register_module_module_registration_hook(count_module), register_module_buffer_registration_hook(count_buffer):
        yield
