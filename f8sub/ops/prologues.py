"""A norm or a gated activation that has no cast to be part of, with a residual added to it."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._torch import allocator
from ..core import hardware, numerics
from ..core.grid import WHOLE, Axis
from ..core.specs import Prologue
from ..kernels import tiles
from ..kernels.operands import Matrix, PrologueInputs
from . import plans
from .gemm.description import as_rows


def apply_prologue(
    x: Tensor, prologue: Prologue, norm_weight: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """No gradient flows through it."""
    parts = (part if part is None else part.contiguous() for part in (x, norm_weight, residual))
    return PROLOGUE(prologue, *parts)


def _in_torch(prologue: Prologue, x: Tensor, norm_weight: Tensor | None, residual: Tensor | None) -> Tensor:
    out = numerics.apply_prologue(x, prologue, norm_weight)
    return out if residual is None else residual + out


def _tile(prologue: Prologue, x: Tensor) -> tiles.CastTile | None:
    along_k = Axis(512 if prologue.is_gate else WHOLE)
    return tiles.for_cast(x.shape[:-1].numel(), _width(prologue, x), (Axis(1), along_k), not prologue.is_gate, False)


def _width(prologue: Prologue, x: Tensor) -> int:
    return x.shape[-1] // 2 if prologue.is_gate else x.shape[-1]


def _refusal(prologue: Prologue, x: Tensor, *others: Tensor | None) -> str | None:
    return plans.kernel_refusal(x) or (None if _tile(prologue, x) else "a row does not fit a program's registers")


def _plan(prologue: Prologue, x: Tensor, *others: Tensor | None) -> Callable[..., Tensor]:
    from ..kernels.cast.activations import plan_prologue

    width, gpu = _width(prologue, x), hardware.describe(x.device)
    launch = plan_prologue(Matrix.of(as_rows(x)), width, _tile(prologue, x), prologue, gpu)  # type: ignore[arg-type]
    new_output = allocator((*x.shape[:-1], width), x.dtype, x.device)

    def run(x: Tensor, norm_weight: Tensor | None, residual: Tensor | None) -> torch.Tensor:
        launch.run(x, PrologueInputs(norm_weight), residual, out := new_output())
        return out

    return run


PROLOGUE = plans.kernel_or_torch("apply a norm or a gated activation", _plan, _in_torch, _refusal)
