"""The names that f8sub shares with torchao, imported without its warnings about extensions we do not use."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch  # noqa: F401  # First, so that torch's own warnings and filters are left as they are.

__all__ = ["AOBaseConfig", "Granularity", "PerBlock", "PerRow", "PerTensor", "register_quantize_module_handler"]


@contextmanager
def quietly() -> Iterator[None]:
    """Drop warnings, logged or raised, and then restore the filters."""
    disabled_before = logging.root.manager.disable
    logging.disable(max(logging.WARNING, disabled_before))
    try:
        with warnings.catch_warnings(record=True):
            yield
    finally:
        logging.disable(disabled_before)


with quietly():
    from torchao.core.config import AOBaseConfig
    from torchao.quantization.granularity import Granularity, PerBlock, PerRow, PerTensor
    from torchao.quantization.transform_module import register_quantize_module_handler
