"""Checking float8 products while a program runs."""

import math
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any, Literal

import torch
from torch import nn

from ..core.hardware import is_capturing
from ..core.rows import RowProgram
from ..ops import plans
from ..ops.attention.library import DECODE
from ..ops.attention.prefill import PREFILL, Settings
from ..ops.attention.step import STEP
from ..ops.gemm.choose import GEMM
from ..ops.rows import ROW_CAST
from ..ops.static_scale import observer
from ..sdpa import watching_dense
from .attention import attending_layer, compared_prefill, why_op_stayed_dense
from .calls import following_calls
from .graphs import watching_replays
from .recompute import SharedCasts, compared_attention, compared_pieces
from .report import Tally, VerifyReport
from .weights import Layer, Weights

_ATTENTION = Layer("attention over a float8 cache")
_STORED = Layer("values that a folded cast stores")


@contextmanager
def verify(
    model: nn.Module | None = None,
    *,
    against: Literal["reference", "bf16"] = "reference",
    original: nn.Module | Mapping[str, torch.Tensor] | None = None,
    tolerance: float | None = None,
) -> Iterator[VerifyReport]:
    """Recompute on the CPU every float8 product and attention in the block, on any thread, and report their errors.

    The report is filled when the block ends, even by an exception.

    Args:
        model: The quantized model, which gives the layers their names.
        against: "reference" uses the same codes and scales, and so checks the kernels. "bf16" uses the unquantized
            inputs, and so measures what quantizing costs.
        original: For "bf16", the dense model or its state dict. Without it, weights are dequantized.
        tolerance: When the block ends, raise a RuntimeError if a layer's error is above this, or if the check was
            incomplete.
    """
    _check_arguments(model, against, original, tolerance)
    checker, report = _Checker(model, Weights(model, original), against), VerifyReport(against)
    try:
        with (
            plans.watching(checker.see_call),
            watching_dense(checker.see_dense),
            watching_replays(checker.see_replay),
            following_calls(),
        ):
            yield report
    finally:
        checker.fill(report)
    if tolerance is not None:
        _enforce(report, tolerance)
    elif report.unchecked:
        warnings.warn(f"f8sub.verify: {' '.join(report.unchecked)}", RuntimeWarning, stacklevel=3)


def _check_arguments(model: object, against: object, original: object, tolerance: object) -> None:
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"model must be an nn.Module or None, not {type(model).__name__}; give against= by keyword")
    if against not in ("reference", "bf16"):
        raise ValueError(f'against must be "reference" or "bf16"; got {against!r}')
    if not isinstance(original, nn.Module | Mapping | None):
        raise TypeError(f"original must be an nn.Module or a state dict, not {type(original).__name__}")
    if original is not None and (model is None or against != "bf16"):
        raise ValueError('original needs the quantized model and "bf16": verify(model, against="bf16", original=...)')
    is_number = isinstance(tolerance, Real) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):  # type: ignore[operator]
        raise ValueError(f"tolerance must be None or a finite number ≥ 0, such as 0.02 for 2%; got {tolerance!r}")


def _enforce(report: VerifyReport, tolerance: float) -> None:
    faults = report.unchecked
    if failed := [layer for layer in report.layers if not layer.error <= tolerance]:
        worst = failed[0]
        faults = [
            f"{worst.name} has an error of {worst.error:.3g} against {report.against}, above the tolerance of "
            f"{tolerance}. {len(failed)} of {len(report.layers)} layers are above it; print the report to see them.",
            *faults,
        ]
    if faults:
        raise RuntimeError(" ".join(faults))


class _Checker:
    """It only records. To raise from inside a product would spoil a graph's capture, or fail an unrelated thread."""

    def __init__(self, model: nn.Module | None, weights: Weights, against: str) -> None:
        self._model, self._weights, self._against = model, weights, against
        self._dense: dict[tuple[str, str], None] = {}  # A set that keeps its order.
        self._tallies: defaultdict[Layer, Tally] = defaultdict(Tally)
        self._in_graphs: Counter[str] = Counter()
        self._shared_casts = SharedCasts()
        self._lock = threading.Lock()

    def see_call(self, operation: plans.Operation, settings: Any, tensors: Any, out: torch.Tensor) -> None:
        if operation is ROW_CAST and not is_capturing(out[0]):
            self._see_shared_cast(settings, tensors, tuple(out))
        reads_codes = operation is DECODE or (operation is STEP and tensors[-1].slots.key_scales is not None)
        is_checked = operation in (GEMM, PREFILL) or (reads_codes and self._against == "reference")
        if not is_checked or observer.get() is not None or out.numel() == 0:  # Calibration runs products of its own.
            return
        with self._lock, torch.no_grad(), torch.autocast("cpu", enabled=False):
            if is_capturing(out):
                self._in_graphs["captured product(s)"] += 1
                return
            if operation is PREFILL:
                self._see_prefill(settings, tensors, out)
                return
            if reads_codes:
                compared = compared_attention(operation, settings, tensors, out)
                self._tallies[_ATTENTION].add(*compared, view=out.shape[1:])
                return
            settings, tensors = self._shared_casts.undone(settings, tensors)
            for piece, actual, expected in compared_pieces(settings, tensors, out, self._against, self._weights):
                self._tallies[piece.layer].add(actual, expected, piece.view)

    def _see_shared_cast(self, program: RowProgram, inputs: plans.Tensors, results: plans.Tensors) -> None:
        """No product would show a wrong residual stream, since each is judged on the input that it got."""
        with self._lock, torch.no_grad():
            for index, (actual, expected) in enumerate(self._shared_casts.note(program, inputs, results)):
                if observer.get() is None and actual.numel():
                    self._tallies[_STORED].add(actual, expected, view=(program, index))

    def _see_prefill(self, settings: Settings, tensors: plans.Tensors, out: torch.Tensor) -> None:
        layer = attending_layer(self._model)
        if (reason := why_op_stayed_dense(settings, tensors)) is not None:
            self._dense[layer.name, reason] = None
        else:
            compared = compared_prefill(settings, tensors, out, self._against)
            self._tallies[layer].add(*compared, view=compared[0].shape[1])

    def see_dense(self, reason: str) -> None:
        with self._lock:
            self._dense[attending_layer(self._model).name, reason] = None

    def see_replay(self) -> None:
        with self._lock:
            self._in_graphs["replay(s)"] += 1

    def fill(self, report: VerifyReport) -> None:
        with self._lock:
            layers = [tally.result(layer, self._against) for layer, tally in self._tallies.items()]
            counts = " and ".join(f"{count} {what}" for what, count in self._in_graphs.items())
            report.dense_attention = tuple(self._dense)
        report.layers = sorted(layers, key=lambda layer: -layer.error)
        if counts:
            report.unchecked.append(
                f"CUDA graphs cannot be checked, and the block had {counts}. Run it without graphs, such as under "
                'torch.compiler.set_stance("force_eager").'
            )
        elif not layers:
            report.unchecked.append("No float8 product was checked. Run the quantized model inside the block.")
