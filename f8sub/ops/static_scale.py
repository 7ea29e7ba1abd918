"""Readying a static activation scale for a cast."""

import weakref
from collections.abc import Callable
from contextvars import ContextVar

import torch

from ..core.formats import FORMATS
from ..core.grid import Axis
from ..core.hardware import is_capturing
from ..kernels import only_compiles

# During calibration a static product is weight-only, and shows this its [tokens, K] input, its scale and their groups.
observer: ContextVar[Callable[[torch.Tensor, torch.Tensor, Axis], None] | None] = ContextVar("observer", default=None)

# Reading a scale waits for the GPU, so it is done once: for each storage, these are its views that were found set.
_found_set: weakref.WeakKeyDictionary[torch.UntypedStorage, set[tuple[int, int]]] = weakref.WeakKeyDictionary()


def check_again(scale: torch.Tensor) -> None:
    _found_set.pop(scale.untyped_storage(), None)


def usable_scale(scale: torch.Tensor, calibrated_for: torch.dtype, code_dtype: torch.dtype) -> torch.Tensor:
    """While a CUDA graph is being captured nothing can be read, and an unset scale makes the result NaN."""
    views, view = _found_set.setdefault(scale.untyped_storage(), set()), (scale.data_ptr(), scale.numel())
    if view not in views and not is_capturing(scale) and not only_compiles.get():
        if (scale == 0).any():
            raise RuntimeError(
                "This weight's static activation scale is not set yet. Run f8sub.calibrate_(model, batches), or load "
                "a calibrated state dict."
            )
        views.add(view)
    return for_format(scale, calibrated_for, code_dtype)


def for_format(scale: torch.Tensor, calibrated_for: torch.dtype, code_dtype: torch.dtype) -> torch.Tensor:
    if code_dtype == calibrated_for:
        return scale
    return scale * (2 if FORMATS[code_dtype].is_fnuz else 0.5)  # As in `formats.to_twin`.
