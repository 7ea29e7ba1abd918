"""Choosing a backend for a product, and remembering the choice."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ...core import hardware, numerics
from ...kernels import Refused
from ..static_scale import observer, usable_scale
from . import gluon, reference, scaled_mm, triton
from .description import Backend, Gemm, GemmRecipe, Operands, Plan, as_rows, check_devices, rows_by_expert

Run = Callable[[Operands], torch.Tensor]
Watcher = Callable[[GemmRecipe, Operands, torch.Tensor], None]

BACKENDS: dict[str, Backend] = {"reference": reference, "scaled_mm": scaled_mm, "triton": triton, "gluon": gluon}

MOST_PLANS = 8192  # A server meets a new token count on most requests.
_plans: dict[Hashable, Run] = {}
_refused_when_run: dict[Hashable, dict[str, str]] = {}
last_calls: dict[int, Any] = {}  # Plans that `tensor.eager` has remembered, by the id of a weight.
_watchers: list[Watcher] = []


@dataclass(frozen=True)
class Explanation:
    """Which backend and kernel run a product, and why the others do not. Print it."""

    backend: str | None  # None if nothing can run it.
    kernel: str | None
    activations: str
    passed_over: dict[str, str]

    def __str__(self) -> str:
        choice = f"{self.backend}: {self.kernel}" if self.backend else "No backend can run this product."
        others = (f"  not {name}: {reason}" for name, reason in self.passed_over.items())
        return "\n".join([choice, f"  activations: {self.activations}", *others])


def _fastest_first(gemm: Gemm) -> list[str]:
    if scaled_mm.is_fastest(gemm):
        return ["scaled_mm", "gluon", "triton", "reference"]
    portable = ["triton", "scaled_mm"] if triton.is_faster(gemm) else ["scaled_mm", "triton"]
    return ["gluon", *portable, "reference"]


def _verdicts(gemm: Gemm) -> Iterator[tuple[str, str | None]]:
    """Every backend, fastest first, with its reason for not running the product."""
    config, is_cpu = gemm.recipe.mm_config, gemm.operands.weight.is_cpu
    is_empty = 0 in gemm.mnk
    forced = "reference" if config.emulate or is_empty else config.backend
    refused = _refused_when_run.get(_layout_key(gemm.recipe, gemm.operands), {})
    for name in _fastest_first(gemm):
        if forced not in (None, name):
            yield name, "there is nothing to multiply" if is_empty else f"mm_config asks for {forced}"
        elif forced is None and (name == "reference") != is_cpu:
            yield name, "it needs a GPU" if is_cpu else "off the CPU it is slow, and needs emulate=True"
        else:
            yield name, refused.get(name) or BACKENDS[name].refusal(gemm)


def choose(gemm: Gemm) -> tuple[str | None, dict[str, str]]:
    """The backend that runs `gemm`, and the reason against each of the others."""
    verdicts = dict(_verdicts(gemm))
    chosen = next((name for name, reason in verdicts.items() if reason is None), None)
    return chosen, {name: reason or f"{chosen} is faster here" for name, reason in verdicts.items() if name != chosen}


def explain_gemm(gemm: Gemm, activations: str) -> Explanation:
    name, passed_over = choose(gemm)
    return Explanation(name, name and BACKENDS[name].plan(gemm).kernel, activations, passed_over)


def _layout_key(recipe: GemmRecipe, operands: Operands) -> Hashable:
    """Everything that a plan may depend on."""
    return recipe, *[t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in operands]


def run_gemm(recipe: GemmRecipe, operands: Operands) -> torch.Tensor:
    """x · weightᵀ + bias. A dense x may have any leading dimensions."""
    if operands.weight.is_cuda and operands.weight.get_device() != torch._C._cuda_getDevice():
        with torch.cuda.device(operands.weight.device):  # Plans allocate and launch on the current device.
            return run_gemm(recipe, operands)
    key = _layout_key(recipe, operands)
    run = _plans.get(key)
    if run is not None:
        try:
            return run(operands)
        except Refused:  # cuBLAS, for one, can refuse a thread for which the plan was not made.
            pass
    check_devices(operands)
    if len(_plans) >= MOST_PLANS:
        forget_plans()
    return _plan_and_run(recipe, operands, key)


def known_plan(recipe: GemmRecipe, operands: Operands) -> Run | None:
    return _plans.get(_layout_key(recipe, operands))


def forget_plans() -> None:
    for cache in _plans, _refused_when_run, last_calls:
        cache.clear()


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Show `watcher` every product and its result. Only the plans made meanwhile know of it, so others pay nothing."""
    _watchers.append(watcher)
    forget_plans()
    try:
        yield
    finally:
        _watchers.remove(watcher)
        forget_plans()


def _run_watched(recipe: GemmRecipe, run: Run, operands: Operands) -> torch.Tensor:
    before = operands if operands.total is None else operands._replace(total=operands.total.clone())
    out = run(operands)
    for watcher in tuple(_watchers):
        watcher(recipe, before, out)
    return out


def _plan_and_run(recipe: GemmRecipe, operands: Operands, key: Hashable) -> torch.Tensor:
    x, gpu = operands.x, hardware.describe(operands.weight.device)
    gemm = Gemm(recipe, operands._replace(x=as_rows(x)), gpu, tuple(x.shape[:-1]))
    while True:
        name, reasons = choose(gemm)
        if name is None:
            m, n, k = gemm.mnk
            lines = "".join(f"\n  {backend}: {reason}" for backend, reason in reasons.items())
            raise RuntimeError(f"No backend can multiply {m}×{k} activations by this {n}×{k} float8 weight:{lines}")
        try:
            run = _adapted(BACKENDS[name].plan(gemm), gemm, x)
            out = run(operands)
        except Refused as refusal:  # What torch accepts and Gluon compiles varies with the card and the versions.
            _refused_when_run.setdefault(_layout_key(recipe, gemm.operands), {})[name] = str(refusal)
        else:
            _plans[key] = run
            return out


def _adapted(plan: Plan, gemm: Gemm, x: torch.Tensor) -> Run:
    """The plan, for operands as `run_gemm` gets them. Flattening x and back takes host time, and is often needless."""
    recipe, code_dtype, out_shape = gemm.recipe, gemm.x_dtype, gemm.out_shape

    def on_rows(operands: Operands) -> torch.Tensor:
        return plan.run(operands._replace(x=as_rows(operands.x))).view(out_shape)

    run = plan.run if x.dim() == 2 or (plan.keeps_token_shape and x.is_contiguous()) else on_rows
    run = functools.partial(_run_watched, recipe, run) if _watchers else run
    return functools.partial(_run_static, recipe, code_dtype, run) if recipe.is_static and 0 not in gemm.mnk else run


def _run_static(recipe: Any, code_dtype: torch.dtype, run: Run, operands: Any) -> torch.Tensor:
    observe = observer.get()
    if observe is None:
        return run(operands._replace(x_scale=usable_scale(operands.x_scale, recipe.cast.dtype, code_dtype)))
    x = numerics.apply_prologue(operands.x, recipe.prologue, operands.norm_weight)
    if operands.offsets is None:
        observe(as_rows(x), operands.x_scale, recipe.x_axes[1])
    else:
        for expert, rows in rows_by_expert(operands.offsets, len(x)):
            observe(x[rows], operands.x_scale[expert], recipe.x_axes[1])
    weight_only = recipe._replace(x_axes=None, cast=None, prologue=None)
    return run_gemm(weight_only, operands._replace(x=x, x_scale=None, norm_weight=None))
