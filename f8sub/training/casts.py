"""A matrix and its transpose as float8 operands: by the kernels where they run, else in plain torch, with equal bits.

A compiler sees both steps as ops, so a compiled layer has the bits of an eager one.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch._prims_common import make_contiguous_strides_for

from .. import kernels
from ..core import hardware
from ..core.grid import Grid
from ..kernels.operands import Matrix
from ..ops.allocation import allocator
from ..ops.gemm.choose import MOST_PLANS
from . import reference
from .recipe import SCALINGS

_K_MULTIPLE = 16  # The fast products need rows of whole 16-byte words.

_Result = tuple[tuple[int, ...], torch.dtype]
_plans: dict[Hashable, Callable[..., Any]] = {}

_library = torch.library.Library("f8sub", "FRAGMENT")
_library.define("survey(Tensor x, str scaling, bool sums) -> (Tensor, Tensor)")
_library.define(
    "cast_both(Tensor x, Tensor amax, Tensor? seed, str scaling, ScalarType dtype, bool plain, bool turned) -> Tensor[]"
)


class QuantizedOperand(NamedTuple):
    """One operand of a product."""

    codes: torch.Tensor  # [rows, K], with K padded with zeros.
    scales: torch.Tensor


def is_traced(x: torch.Tensor) -> bool:
    """Whether anything must see our ops. If not, they are passed by, which saves host time."""
    if torch.compiler.is_compiling() or type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_meta or x.is_neg():
        return True
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def survey(x: torch.Tensor, scaling: str, *, sums: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """What `cast_both` must know of x beforehand; and the float32 sums of its columns, or an empty tensor."""
    return (torch.ops.f8sub.survey.default if is_traced(x) else _survey)(x, scaling, sums)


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
    cast = torch.ops.f8sub.cast_both.default if is_traced(x) else _cast_both
    parts = cast(x, amax, seed, scaling, dtype, plain, turned)
    return QuantizedOperand(parts[0], parts[1]) if plain else None, QuantizedOperand(
        parts[-2], parts[-1]
    ) if turned else None


def padded(size: int) -> int:
    return (size + _K_MULTIPLE - 1) // _K_MULTIPLE * _K_MULTIPLE


def _survey_results(x: torch.Tensor, scaling: str, sums: bool) -> list[_Result]:
    (rows, columns), (axes, rule, _) = x.shape, SCALINGS[scaling]
    count = 0 if rule.mx_rule else 1 if axes[0].is_whole else rows + columns
    return [((count,), torch.float32), ((columns if sums else 0,), torch.float32)]


def _cast_results(x: torch.Tensor, scaling: str, dtype: torch.dtype, plain: bool, turned: bool) -> list[_Result]:
    (axes, rule, _), results = SCALINGS[scaling], list[_Result]()
    for rows, k in [x.shape] * plain + [x.shape[::-1]] * turned:
        shape = (rows, padded(k))
        results += [(shape, hardware.dtype_on(x.device, dtype)), (Grid(axes).scale_shape(shape), rule.scale_dtype)]
    return results


def _empty_survey(x: torch.Tensor, *settings: Any) -> tuple[torch.Tensor, ...]:
    return tuple(x.new_empty(shape, dtype=dtype) for shape, dtype in _survey_results(x, *settings))


def _empty_copies(x: torch.Tensor, amax: torch.Tensor, seed: Any, *settings: Any) -> list[torch.Tensor]:
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in _cast_results(x, *settings)]


def _survey(x: torch.Tensor, scaling: str, sums: bool) -> tuple[torch.Tensor, torch.Tensor]:
    return _run(_plan_survey, (scaling, sums), x)


def _cast_both(x: torch.Tensor, amax: torch.Tensor, seed: Any, *settings: Any) -> list[torch.Tensor]:
    return _run(_plan_cast, (*settings, seed is not None), x, amax, seed)


def _run(make_plan: Callable[..., Any], settings: tuple[Any, ...], x: torch.Tensor, *others: Any) -> Any:
    """A launch serves one layout and one set of optional tensors, so all of that is in the key of its plan."""
    if x.is_cuda and x.get_device() != torch._C._cuda_getDevice():
        with torch.cuda.device(x.device):
            return _run(make_plan, settings, x, *others)
    key = make_plan, settings, x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = make_plan(x, *settings)
    return plan(x, *others)


def _allocators(results: list[_Result], device: torch.device) -> list[Callable[[], torch.Tensor]]:
    return [allocator(shape, make_contiguous_strides_for(shape), dtype, device) for shape, dtype in results]


def _has_kernels(x: torch.Tensor, gpu: hardware.Gpu | None, *code_dtypes: torch.dtype) -> bool:
    return gpu is not None and x.numel() > 0 and x.dtype != torch.float64 and kernels.refusal(gpu, *code_dtypes) is None


def _plan_survey(x: torch.Tensor, name: str, has_sums: bool) -> Callable[..., Any]:
    scaling, gpu = SCALINGS[name], hardware.describe(x.device)
    new_amax, new_sums = _allocators(_survey_results(x, name, has_sums), x.device)
    fill: Callable[..., None] = functools.partial(reference.fill_amax, scaling=scaling)
    if scaling.rule.mx_rule is None and _has_kernels(x, gpu):
        from ..kernels.cast.transposed import Survey

        kernel = Survey(Matrix.of(x), scaling.axes[0].is_whole, has_sums, gpu)
        new_peaks, new_partial_sums = _allocators(kernel.scratch, x.device)
        fill = functools.partial(kernel.fill, new_peaks, new_partial_sums)

    def run(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        amax, sums = new_amax(), new_sums()
        fill(x, amax, sums if has_sums else None)
        return amax, sums

    return run


def _plan_cast(
    x: torch.Tensor, name: str, dtype: torch.dtype, plain: bool, turned: bool, has_seed: bool
) -> Callable[..., Any]:
    scaling, gpu = SCALINGS[name], hardware.describe(x.device)
    allocators = _allocators(_cast_results(x, name, dtype, plain, turned), x.device)
    before, after = ([] if is_wanted else [None, None] for is_wanted in (plain, turned))
    fill: Callable[..., None] = functools.partial(reference.fill_operands, scaling=scaling)
    if _has_kernels(x, gpu, dtype := hardware.native_dtype(dtype, gpu)):
        from ..kernels.cast.transposed import plan_cast_both

        sizes = padded(x.shape[0]), padded(x.shape[1])
        fill = plan_cast_both(Matrix.of(x), sizes, scaling.axes[0].block, dtype, scaling.rule, gpu, has_seed)

    def run(x: torch.Tensor, amax: torch.Tensor, seed: torch.Tensor | None) -> list[torch.Tensor]:
        parts = [new() for new in allocators]
        fill(x, amax, seed, *before, *parts, *after)
        return parts

    return run


for _name, _real, _fake in ("survey", _survey, _empty_survey), ("cast_both", _cast_both, _empty_copies):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"f8sub::{_name}", _fake, lib=_library)
