"""Casts of a matrix and its transpose to float8. The Triton kernels and the plain-torch reference give the same bits.

A compiler sees both steps as registered ops, so a compiled layer has the bits of an eager one.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import allocator, is_traced
from ..core import hardware
from ..core.grid import Grid
from ..core.library import define
from ..kernels.operands import Matrix
from ..ops import plans
from ..ops.plans import Candidate, Plan, Tensors
from . import reference
from .recipe import SCALINGS

_K_MULTIPLE = 16  # The fast GEMMs need rows of whole 16-byte words.

_Output = tuple[tuple[int, ...], torch.dtype] | None  # None stands for an output that is not wanted.


class QuantizedOperand(NamedTuple):
    codes: Tensor  # The shape is [rows, K], and K is padded with zeros.
    scales: Tensor


def find_amax(x: Tensor, scaling: str, *, sums: bool = False) -> tuple[Tensor, Tensor]:
    """Return the amax that `cast_both` takes, and x's float32 column sums, which are empty unless `sums` is set."""
    return (_amax_op if is_traced(x) else _find_amax)(x, scaling, sums)


def cast_both(
    x: Tensor,
    amax: Tensor,
    scaling: str,
    dtype: torch.dtype,
    *,
    plain: bool = True,
    transposed: bool = True,
    seed: Tensor | None = None,
) -> tuple[Any, Any]:
    """Return x and its transpose as QuantizedOperands, or None where not wanted. A `seed` rounds stochastically."""
    if not (plain or transposed):
        return None, None
    parts = (_cast_op if is_traced(x) else _cast_both)(x, amax, seed, scaling, dtype, plain, transposed)
    return QuantizedOperand(*parts[:2]) if plain else None, QuantizedOperand(*parts[-2:]) if transposed else None


def padded(size: int) -> int:
    return (size + _K_MULTIPLE - 1) // _K_MULTIPLE * _K_MULTIPLE


def _amax_outputs(x: Tensor, scaling: str, sums: bool) -> list[_Output]:
    (rows, columns), (axes, rule, _) = x.shape, SCALINGS[scaling]
    count = 0 if rule.mx_rule else 1 if axes[0].is_whole else rows + columns
    return [((count,), torch.float32), ((columns if sums else 0,), torch.float32)]


def _cast_outputs(x: Tensor, scaling: str, dtype: torch.dtype, plain: bool, transposed: bool) -> list[_Output]:
    (axes, rule, _), outputs = SCALINGS[scaling], list[_Output]()
    for (rows, k), is_wanted in (x.shape, plain), (x.shape[::-1], transposed):
        shape = (rows, padded(k))
        pair = [(shape, hardware.dtype_on(x.device, dtype)), (Grid(axes).scale_shape(shape), rule.scale_dtype)]
        outputs += pair if is_wanted else [None, None]
    return outputs


def _empty(x: Tensor, outputs: Sequence[_Output]) -> list[Tensor]:
    return [x.new_empty(output[0], dtype=output[1]) for output in outputs if output]


def _plan(fill: Callable[..., None], x: Tensor, outputs: Sequence[_Output], *, is_triton: bool = False) -> Plan:
    """The plan allocates the outputs, and passes them to `fill` after the call's tensors."""
    allocators = [allocator(*output, x.device) if output else type(None) for output in outputs]

    def run(tensors: Tensors) -> list[Tensor]:
        results = [new() for new in allocators]
        fill(*tensors, *results)
        return [result for result in results if result is not None]

    return Plan("Triton cast" if is_triton else "cast in plain torch", run, is_triton)


def _amax_candidates(settings: tuple[str, bool], tensors: Tensors) -> Iterator[Candidate]:
    (x,), scaling, has_sums = tensors, SCALINGS[settings[0]], settings[1]
    outputs = _amax_outputs(x, *settings)

    def plan() -> Plan:
        from ..kernels.cast.transposed import plan_amax

        fill = plan_amax(Matrix.of(x), x.device, scaling.axes[0].is_whole, has_sums, hardware.describe(x.device))
        return _plan(fill, x, outputs, is_triton=True)

    refusal = "an MX cast finds its own amax" if scaling.rule.mx_rule else plans.kernel_refusal(x)
    yield Candidate("triton", refusal, plan)
    yield Candidate("reference", None, lambda: _plan(functools.partial(reference.fill_amax, scaling), x, outputs))


def _cast_candidates(settings: tuple[str, torch.dtype, bool, bool], tensors: Tensors) -> Iterator[Candidate]:
    (x, _, seed), scaling = tensors, SCALINGS[settings[0]]
    outputs, dtype = _cast_outputs(x, *settings), hardware.dtype_on(x.device, settings[1])

    def plan() -> Plan:
        from ..kernels.cast.transposed import plan_cast_both

        sizes, gpu = (padded(x.shape[0]), padded(x.shape[1])), hardware.describe(x.device)
        fill = plan_cast_both(Matrix.of(x), sizes, scaling.axes[0].block, dtype, scaling.rule, gpu, seed is not None)
        return _plan(fill, x, outputs, is_triton=True)

    yield Candidate("triton", plans.kernel_refusal(x, dtype), plan)
    yield Candidate("reference", None, lambda: _plan(functools.partial(reference.fill_operands, scaling), x, outputs))


AMAX = plans.Operation(_amax_candidates, lambda tensors: "find the amax of this matrix")
CAST_BOTH = plans.Operation(_cast_candidates, lambda tensors: "cast this matrix and its transpose")


def _find_amax(x: Tensor, scaling: str, sums: bool) -> tuple[Tensor, Tensor]:
    return tuple(plans.run(AMAX, (scaling, sums), (x,)))


def _cast_both(x: Tensor, amax: Tensor, seed: Tensor | None, *settings: str | torch.dtype | bool) -> list[Tensor]:
    return plans.run(CAST_BOTH, settings, (x, amax, seed))


# Exported programs hold the names `survey` and `turned`, so the schemas keep them.
_amax_op = define(
    "survey(Tensor x, str scaling, bool sums) -> (Tensor, Tensor)",
    _find_amax,
    lambda x, *settings: tuple(_empty(x, _amax_outputs(x, *settings))),
)
_cast_op = define(
    "cast_both(Tensor x, Tensor amax, Tensor? seed, str scaling, ScalarType dtype, bool plain, bool turned)"
    " -> Tensor[]",
    _cast_both,
    lambda x, amax, seed, *settings: _empty(x, _cast_outputs(x, *settings)),
)
