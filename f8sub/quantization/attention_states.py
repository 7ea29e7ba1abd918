"""Showing a transformers attention module's q, k and v to its quantizers, while they are calibrated."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..core.scheme import ATTENTION_PARTS
from . import parts

_OBSERVING_ATTENTION = "f8sub_observing"


class _ObservingConfig:
    """Stands for the config in one attention module, and sends it to `_observe_and_attend`."""

    _attn_implementation = _OBSERVING_ATTENTION

    def __init__(self, config: Any) -> None:
        self.real = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


@contextmanager
def observing_attention(attention: Any) -> Iterator[None]:
    """transformers hands q, k and v to a function from its table, after RoPE and before heads are repeated."""
    from transformers import AttentionInterface

    AttentionInterface.register(_OBSERVING_ATTENTION, _observe_and_attend)
    attention.config = _ObservingConfig(attention.config)
    try:
        yield
    finally:
        attention.config = attention.config.real


def _observe_and_attend(module: Any, *tensors: Any, **options: Any) -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    quantizers = parts.quantizers_of(module)
    for part, states in zip(ATTENTION_PARTS, tensors, strict=False):
        if part in quantizers and (observe := quantizers[part].observe) is not None:
            observe(states.transpose(0, 1).flatten(1))
    observing, module.config = module.config, module.config.real
    try:
        eager = getattr(sys.modules[type(module).forward.__module__], "eager_attention_forward", None)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(module.config._attn_implementation, eager)
        return attend(module, *tensors, **options)
    finally:
        module.config = observing
