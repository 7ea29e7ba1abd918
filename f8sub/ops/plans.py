"""The one cache of plans, for GEMMs, casts and attention.

An *operation* lists the backends that could compute a call. The first that does not refuse makes a *plan*, which serves
every later call with the same settings and tensors of the same layouts.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import _torch, kernels
from ..core import hardware
from ..kernels import Refused

Tensors = tuple  # Of tensors, None and tuples of those. The first is a tensor.
Watcher = Callable[["Operation", Any, Any, Any], None]  # It gets an operation, its settings, tensors and result.

MOST_PLANS = 8192  # A server meets a new token count on most requests.


class Plan(NamedTuple):
    kernel: str  # In words, for `explain`.
    run: Callable[[Any], Any]  # It takes the call's tensors, and keeps none of them.
    has_our_kernels: bool = False


class Candidate(NamedTuple):
    backend: str
    refusal: str | None  # Why it cannot compute the call.
    plan: Callable[[], Plan]


@dataclass(frozen=True, eq=False)
class Operation:
    candidates: Callable[[Any, Any], Iterable[Candidate]]  # For a call's settings and tensors, fastest first.
    describe: Callable[[Any], str]  # What a call with these tensors does, for an error.
    snapshot: Callable[[Any], Any] = lambda tensors: tensors  # The tensors as watchers need them after the call.
    reference: Callable[..., object] | None = None

    def __call__(self, settings: Hashable, *tensors: object) -> Any:
        """A tracer gets the reference, if there is one. Such an operation needs no registered op."""
        if self.reference is not None and _torch.is_traced(tensors[0]):  # type: ignore[arg-type]
            return self.reference(settings, *tensors)
        return run_entry(self, settings, tensors)[0]


def kernel_or_torch(
    work: str,
    plan_kernel: Callable[..., Callable[..., object]],
    reference: Callable[..., object],
    refusal: Callable[..., str | None] = lambda settings, first, *others: kernel_refusal(first),
) -> Operation:
    """An operation with one Triton backend. Each function takes the settings and then the tensors, unpacked."""

    def candidates(settings: Hashable, tensors: Tensors) -> Iterator[Candidate]:
        def plan() -> Plan:
            launch = plan_kernel(settings, *tensors)
            return Plan(f"a kernel to {work}", lambda given: launch(*given), has_our_kernels=True)

        yield Candidate("triton", refusal(settings, *tensors), plan)
        yield Candidate("reference", None, lambda: Plan("plain torch", lambda given: reference(settings, *given)))

    return Operation(candidates, lambda tensors: work, reference=reference)


@dataclass(frozen=True)
class Explanation:
    """Which backend and kernel run a call, and why the others do not. Print it."""

    backend: str | None  # None if nothing can run it.
    kernel: str | None
    activations: str
    passed_over: dict[str, str]

    def __str__(self) -> str:
        choice = f"{self.backend}: {self.kernel}" if self.backend else "No backend can run this product."
        others = (f"  not {name}: {reason}" for name, reason in self.passed_over.items())
        return "\n".join([choice, f"  activations: {self.activations}", *others])


@dataclass(slots=True)
class Entry:
    """A caller may hold on to one, and skip the key while `run` is set and `fits` accepts its tensors."""

    run: Callable[[Any], Any] | None
    refused: dict[str, str]  # The backends that failed only when they ran.
    last_use: int
    fits: Callable[..., bool] | None = None


_entries: dict[Hashable, Entry] = {}
_watchers: list[Watcher] = []
_clock = itertools.count()


def run(operation: Operation, settings: Hashable, tensors: Tensors) -> Any:
    return run_entry(operation, settings, tensors)[0]


def run_entry(operation: Operation, settings: Hashable, tensors: Tensors) -> tuple[Any, Entry]:
    first = tensors[0]
    if first.is_cuda and first.get_device() != _torch.current_device():
        with torch.cuda.device(first.device):  # Plans allocate and launch on the current device.
            return run_entry(operation, settings, tensors)
    key, is_dry = (operation, settings, _layouts(tensors)), kernels.only_compiles.get()
    entry = None if is_dry else _entries.get(key)  # A plan that has run would launch its kernels.
    if entry is not None and (planned := entry.run) is not None:
        entry.last_use = next(_clock)
        try:
            return planned(tensors), entry
        except Refused:  # cuBLAS, for one, can refuse a thread for which the plan was not made.
            pass
    check_devices(tensors)
    entry = Entry(None, {} if entry is None else entry.refused, next(_clock))

    def attempt(plan: Plan) -> Any:
        planned = _watched(operation, settings, plan.run) if _watchers else plan.run
        result, entry.run = planned(tensors), planned
        return result

    backend, result, reasons = _first_that_works(operation.candidates(settings, tensors), entry.refused, attempt)
    if backend is None:
        lines = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
        raise RuntimeError(f"No backend can {operation.describe(tensors)}:{lines}")
    if len(_entries) >= MOST_PLANS:
        for stale, dropped in sorted(_entries.copy().items(), key=lambda item: item[1].last_use)[: MOST_PLANS // 8 + 1]:
            _entries.pop(stale, None)
            dropped.run = None
    if not is_dry:
        _entries[key] = entry
    return result, entry


def explain(operation: Operation, settings: Hashable, tensors: Tensors, activations: str) -> Explanation:
    """It compiles our kernels, since only that shows whether they can run, and launches none."""
    check_devices(tensors)
    entry = _entries.get((operation, settings, _layouts(tensors)))

    def attempt(plan: Plan) -> str:
        if plan.has_our_kernels and not tensors[0].is_meta and hardware.describe(tensors[0].device) is not None:
            with torch.cuda.device_of(tensors[0]), kernels.compiling_only():
                plan.run(tensors)
        return plan.kernel

    refused = {} if entry is None else dict(entry.refused)
    backend, kernel, reasons = _first_that_works(operation.candidates(settings, tensors), refused, attempt)
    return Explanation(backend, kernel, activations, reasons)


def _first_that_works(
    candidates: Iterable[Candidate], refused: dict[str, str], attempt: Callable[[Plan], Any]
) -> tuple[str | None, Any, dict[str, str]]:
    """The chosen backend, what `attempt` gave for it, and the reason against each of the others."""
    chosen, result, reasons = None, None, {}
    for backend, refusal, make_plan in candidates:
        while chosen is None and not (refusal := refusal or refused.get(backend)):
            known_failures = len(kernels.FAILURES)
            try:
                chosen, result = backend, attempt(make_plan())
            except Refused as error:  # What torch accepts and Triton compiles varies with the card and the versions.
                if len(kernels.FAILURES) == known_failures:  # Otherwise a new plan may do without the failed kernel.
                    refused[backend] = str(error)
        if backend != chosen:
            reasons[backend] = refusal or refused.get(backend) or f"{chosen} is faster here"
    return chosen, result, reasons


def _layouts(tensors: Tensors) -> Hashable:
    """All of the tensors that a plan may depend on."""
    layouts = []
    for t in tensors:
        if t is None or isinstance(t, tuple):
            layouts.append(t and _layouts(t))
        else:
            layouts.append((t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15))
    return tuple(layouts)


def forget() -> None:
    while _entries:
        _entries.popitem()[1].run = None


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Show `watcher` every call and its result. Only the plans made meanwhile know of it, so others pay nothing."""
    _watchers.append(watcher)
    forget()
    try:
        yield
    finally:
        _watchers.remove(watcher)
        forget()


def is_watched() -> bool:
    return bool(_watchers)


def _watched(operation: Operation, settings: Hashable, planned: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def run_and_show(tensors: Tensors) -> Any:
        before, result = operation.snapshot(tensors), planned(tensors)
        for watcher in tuple(_watchers):
            watcher(operation, settings, before, result)
        return result

    return run_and_show


def check_devices(tensors: Iterable[object]) -> None:
    flat = (t for part in tensors for t in (part if isinstance(part, tuple) else [part]))
    if len(devices := {str(t.device) for t in flat if isinstance(t, torch.Tensor)}) > 1:
        raise RuntimeError(f"These operands are on {' and '.join(sorted(devices))}; move them to one device")


def kernel_refusal(dense: torch.Tensor, *code_dtypes: torch.dtype, only_decodes: bool = False) -> str | None:
    """Why no Triton kernel can take this dense tensor and codes of these dtypes. Without codes, Ampere will do."""
    if (gpu := hardware.describe(dense.device)) is None:
        return "it needs a GPU"
    if dense.dtype == torch.float64 or dense.numel() == 0:
        return "it has no kernels for float64 or empty tensors"
    return kernels.refusal(gpu, *code_dtypes, only_decodes=only_decodes or not code_dtypes)
