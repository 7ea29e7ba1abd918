"""Counts in a config that make a model's constructor loop, bounded before it runs and while it does."""

import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook, register_module_module_registration_hook

from . import limits
from .dialects import CONFIG_KEYS
from .documents import JsonObject, shortened
from .tensor_files import Stored

_LIMITS = {"layers": limits.MOST_LAYERS, "experts": limits.MOST_EXPERTS, "labels": limits.MOST_LABELS}
_COUNT = re.compile(
    r"(?P<layers>(num|n)_(\w{1,40}_)?(layers?|blocks)|(en|de)coder_layers|depths?)"
    r"|(?P<experts>(moe_)?(num|n)_(\w{1,40}_)?experts)|(?P<labels>num_labels)"
)
_SPARE_MODULES, _MODULES_PER_TENSOR, _SPARE_BUFFER_BYTES = 4096, 8, 256 << 20


def check_counts(config: JsonObject) -> None:
    """transformers copies a config many times over, and makes lists and dicts of the lengths that it names."""
    waiting: list[tuple[str, object]] = [("text_config", config.fields)]
    values = containers = 0
    while waiting:
        key, node = waiting.pop()
        if type(node) is int and (match := _COUNT.fullmatch(key)) and node > (limit := _LIMITS[match.lastgroup or ""]):
            config.fail(f"{key} is {shortened(node)}, past the limit of {limit:,}")
        if not isinstance(node, dict | list) or key in CONFIG_KEYS:
            continue
        if key.endswith("config") and len(node) > limits.MOST_FIELDS:
            config.fail(f"a model has {len(node):,} fields, past the limit of {limits.MOST_FIELDS:,}")
        values, containers = values + len(node), containers + 1
        if values > limits.MOST_MODEL_VALUES or containers > limits.MOST_MODEL_CONTAINERS:
            limit_text = f"{limits.MOST_MODEL_VALUES:,} values or {limits.MOST_MODEL_CONTAINERS:,} lists and objects"
            config.fail(f"with {shortened(key)}, it is past the limit of {limit_text}")
        waiting += node.items() if isinstance(node, dict) else ((key, item) for item in node)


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
