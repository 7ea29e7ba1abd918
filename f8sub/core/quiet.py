"""Silencing a library for a moment."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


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
