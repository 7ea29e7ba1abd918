"""The GEMM as an operation: its backends, fastest first."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from ...core import hardware, numerics
from ...kernels.operands import NO_PROLOGUE
from .. import plans
from ..plans import Candidate, Plan
from ..static_scale import observer, usable_scale
from . import gluon, reference, scaled_mm, triton
from .description import Gemm, GemmRecipe, Operands, as_rows, rows_by_expert


class Backend(Protocol):
    def refusal(self, gemm: Gemm) -> str | None:
        """Why this backend cannot compute `gemm` correctly, or None."""

    def plan(self, gemm: Gemm) -> Plan:
        """The plan takes operands with x as a matrix, and returns a contiguous [M, N] tensor."""


BACKENDS: dict[str, Backend] = {"reference": reference, "scaled_mm": scaled_mm, "triton": triton, "gluon": gluon}


def run_gemm(recipe: GemmRecipe, operands: Operands) -> torch.Tensor:
    """Compute epilogue(prologue(x) · weightᵀ). A dense x may have any leading dimensions."""
    return plans.run_entry(GEMM, recipe, operands)[0]


def _fastest_first(gemm: Gemm) -> list[str]:
    if scaled_mm.is_fastest(gemm):
        return ["scaled_mm", "gluon", "triton", "reference"]
    portable = ["triton", "scaled_mm"] if triton.is_faster(gemm) else ["scaled_mm", "triton"]
    return ["gluon", *portable, "reference"]


def _candidates(recipe: GemmRecipe, operands: Operands) -> Iterator[Candidate]:
    x, config, is_cpu = operands.x, recipe.mm_config, operands.weight.is_cpu
    gemm = Gemm(recipe, operands._replace(x=as_rows(x)), hardware.describe(x.device), tuple(x.shape[:-1]))
    is_empty = 0 in gemm.mnk
    forced = "reference" if config.emulate or is_empty else config.backend
    for name in _fastest_first(gemm):
        if forced not in (None, name):
            refusal: str | None = "there is nothing to multiply" if is_empty else f"mm_config asks for {forced}"
        elif forced is None and (name == "reference") != is_cpu:
            refusal = "it needs a GPU" if is_cpu else "off the CPU it is slow, and needs emulate=True"
        else:
            refusal = BACKENDS[name].refusal(gemm)
        yield Candidate(name, refusal, functools.partial(_plan, BACKENDS[name], gemm, x))


def _plan(backend: Backend, gemm: Gemm, x: torch.Tensor) -> Plan:
    """Adapt the backend's plan to x as it is given. Flattening it and back takes host time, and is often needless."""
    plan, recipe, out_shape = backend.plan(gemm), gemm.recipe, gemm.out_shape

    def on_rows(operands: Operands) -> torch.Tensor:
        return plan.run(operands._replace(x=as_rows(operands.x))).view(out_shape)

    run = plan.run if x.dim() == 2 or (plan.has_our_kernels and x.is_contiguous()) else on_rows
    is_static = recipe.is_static and 0 not in gemm.mnk
    return plan._replace(run=functools.partial(_run_static, recipe, gemm.x_dtype, run) if is_static else run)


def _run_static(recipe: Any, code_dtype: torch.dtype, run: Callable[[Operands], torch.Tensor], operands: Any) -> Any:
    observe = observer.get()
    if observe is None:
        return run(operands._replace(x_scale=usable_scale(operands.x_scale, recipe.cast.dtype, code_dtype)))
    x = numerics.apply_prologue(operands.x, recipe.prologue, *operands.prologue)
    if operands.offsets is None:
        observe(as_rows(x), operands.x_scale, recipe.x_axes[1])
    else:
        for expert, rows in rows_by_expert(operands.offsets, len(x)):
            observe(x[rows], operands.x_scale[expert], recipe.x_axes[1])
    weight_only = recipe._replace(x_axes=None, cast=None, prologue=None)
    return run_gemm(weight_only, operands._replace(x=x, x_scale=None, prologue=NO_PROLOGUE))


def _describe(operands: Operands) -> str:
    n, k = operands.weight.shape[-2:]
    return f"multiply {operands.x.shape[:-1].numel()}×{k} activations by this {n}×{k} float8 weight"


def _snapshot(operands: Operands) -> Operands:
    """A residual may be overwritten by the result."""
    residual = operands.epilogue.residual
    epilogue = operands.epilogue._replace(residual=residual if residual is None else residual.clone())
    return operands._replace(epilogue=epilogue, out=None)


GEMM = plans.Operation(_candidates, _describe, _snapshot)
