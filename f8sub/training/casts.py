"""A matrix and its transpose as float8 operands: by the kernels where they run, else in plain torch, with equal bits.

Both steps are torch.library ops, so a compiled layer has the bits of an eager one.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import hardware, kernels
from ..grid import Grid
from ..kernels.operands import Matrix
from . import reference
from .recipe import SCALINGS

_K_MULTIPLE = 16  # The fast products need rows of whole 16-byte words.
_MOST_PLANS = 4096

_library = torch.library.Library("f8sub", "FRAGMENT")
_library.define("survey(Tensor x, str scaling, bool sums) -> (Tensor, Tensor)")
_library.define(
    "cast_both(Tensor x, Tensor amax, Tensor? seed, str scaling, ScalarType dtype, bool plain, bool turned) -> Tensor[]"
)


class Copy(NamedTuple):
    """One operand of a product."""

    codes: torch.Tensor  # [rows, K], with K padded with zeros.
    scales: torch.Tensor


def survey(x: torch.Tensor, scaling: str, *, sums: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """What `cast_both` must know of x beforehand; and the float32 sums of its columns, or an empty tensor."""
    return torch.ops.f8sub.survey.default(x, scaling, sums)


def cast_both(
    x: torch.Tensor,
    amax: torch.Tensor,
    scaling: str,
    dtype: torch.dtype,
    *,
    plain: bool = True,
    turned: bool = True,
    seed: torch.Tensor | None = None,
) -> tuple[Any, Any]:
    """A Copy of x and one of its transpose, or None for one that is not wanted. A `seed` rounds stochastically."""
    if not (plain or turned):
        return None, None
    parts = torch.ops.f8sub.cast_both.default(x, amax, seed, scaling, hardware.dtype_on(x.device, dtype), plain, turned)
    return Copy(*parts[:2]) if plain else None, Copy(*parts[-2:]) if turned else None


def padded(size: int) -> int:
    return (size + _K_MULTIPLE - 1) // _K_MULTIPLE * _K_MULTIPLE


def _empty_survey(x: torch.Tensor, scaling: str, sums: bool) -> tuple[torch.Tensor, torch.Tensor]:
    (rows, columns), (axes, rule, _) = x.shape, SCALINGS[scaling]
    count = 0 if rule.mx_rule else 1 if axes[0].is_whole else rows + columns
    return x.new_empty(count, dtype=torch.float32), x.new_empty(columns if sums else 0, dtype=torch.float32)


def _empty_copies(
    x: torch.Tensor, amax: torch.Tensor, seed: Any, scaling: str, dtype: torch.dtype, plain: bool, turned: bool
) -> list[torch.Tensor]:
    (axes, rule, _), parts = SCALINGS[scaling], []
    for rows, k in [x.shape] * plain + [x.shape[::-1]] * turned:
        shape = (rows, padded(k))
        parts += [x.new_empty(shape, dtype=dtype), x.new_empty(Grid(axes).scale_shape(shape), dtype=rule.scale_dtype)]
    return parts


def _survey(x: torch.Tensor, scaling: str, sums: bool) -> tuple[torch.Tensor, torch.Tensor]:
    amax, totals = _empty_survey(x, scaling, sums)
    _run(_plan_survey, (scaling, sums), x, amax, totals if sums else None)
    return amax, totals


def _cast_both(
    x: torch.Tensor, amax: torch.Tensor, seed: Any, scaling: str, dtype: torch.dtype, plain: bool, turned: bool
) -> list[torch.Tensor]:
    parts, absent = _empty_copies(x, amax, seed, scaling, dtype, plain, turned), [None, None]
    outputs = [*(parts[:2] if plain else absent), *(parts[-2:] if turned else absent)]
    _run(_plan_cast, (scaling, dtype, seed is not None, plain, turned), x, amax, seed, *outputs)
    return parts


def _run(plan: Callable[..., Callable[..., None]], settings: tuple[Any, ...], x: torch.Tensor, *others: Any) -> None:
    """A launch serves one layout and one set of optional tensors, so all of that is in the key of its plan."""
    if x.is_cuda and x.get_device() != torch._C._cuda_getDevice():
        with torch.cuda.device(x.device):
            return _run(plan, settings, x, *others)
    return plan(Matrix.of(x), x.device, x.data_ptr() & 15, *settings)(x, *others)


def _has_kernels(x: Matrix, gpu: hardware.Gpu | None, *code_dtypes: torch.dtype) -> bool:
    is_usual = x.rows > 0 and x.columns > 0 and x.dtype != torch.float64
    return gpu is not None and is_usual and kernels.refusal(gpu, *code_dtypes) is None


@functools.lru_cache(maxsize=_MOST_PLANS)
def _plan_survey(x: Matrix, device: torch.device, alignment: int, name: str, sums: bool) -> Callable[..., None]:
    scaling, gpu = SCALINGS[name], hardware.describe(device)
    if scaling.rule.mx_rule or not _has_kernels(x, gpu):
        return functools.partial(reference.fill_survey, scaling=scaling)
    from ..kernels.transposing import Survey

    return Survey(x, scaling.axes[0].is_whole, sums, gpu).fill


@functools.lru_cache(maxsize=_MOST_PLANS)
def _plan_cast(
    x: Matrix, device: torch.device, alignment: int, name: str, dtype: torch.dtype, has_seed: bool, *copies: bool
) -> Callable[..., None]:
    scaling, gpu = SCALINGS[name], hardware.describe(device)
    if not _has_kernels(x, gpu, dtype):
        return functools.partial(reference.fill_copies, scaling=scaling)
    from ..kernels.transposing import plan_cast_both

    sizes = padded(x.rows), padded(x.columns)
    return plan_cast_both(x, sizes, scaling.axes[0].block, dtype, scaling.rule, gpu, has_seed)


for _name, _real, _fake in ("survey", _survey, _empty_survey), ("cast_both", _cast_both, _empty_copies):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"f8sub::{_name}", _fake, lib=_library)
