"""The torch.library ops of a float8 cache, which choose between a kernel and plain torch.

A *cache* is four tensors of [batch, heads, keys, ...]: the keys' codes and scales, then the values'.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ... import kernels
from ...core import hardware
from ...kernels.attention import tiles
from . import reference

_MOST_PLANS = 512  # A growing cache needs a new one for every token, which all layers then share.
_plans: dict[Hashable, Callable[..., Any]] = {}

_library = torch.library.Library("f8sub", "FRAGMENT")
_library.define(
    "decode(Tensor query, Tensor key_codes, Tensor key_scales, Tensor value_codes, Tensor value_scales, Tensor? mask, "
    "float scale) -> Tensor"
)
_library.define(
    "append(Tensor keys, Tensor values, Tensor? static_key_scales, Tensor? static_value_scales, Tensor slots, "
    "Tensor(a!) key_codes, Tensor(b!) key_scales, Tensor(c!) value_codes, Tensor(d!) value_scales) -> ()"
)
_library.define("resized(Tensor part, SymInt capacity, SymInt first, SymInt end) -> Tensor")


def _run(plan: Callable[..., Callable[..., Any]], tensors: Sequence[Any], *settings: Hashable) -> Any:
    """`plan(tensors, *settings)(*tensors)`, with the plan remembered for all tensors of the same layout."""
    first = tensors[0]
    if first.is_cuda and first.get_device() != torch._C._cuda_getDevice():
        with torch.cuda.device(first.device):
            return _run(plan, tensors, *settings)
    layouts = [t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in tensors]
    key = plan, *settings, *layouts
    if (run := _plans.get(key)) is None:
        _check_devices(tensors)
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        run = _plans[key] = plan(tensors, *settings)
    return run(*tensors)


def _check_devices(tensors: Sequence[Any]) -> None:
    if len(devices := {str(t.device) for t in tensors if t is not None}) > 1:
        raise RuntimeError(f"Attention needs all its tensors on one device; got {', '.join(sorted(devices))}")


def _has_kernels(dense: torch.Tensor, *code_dtypes: torch.dtype, only_decodes: bool = False) -> bool:
    if not dense.is_cuda or dense.dtype == torch.float64:
        return False
    return kernels.refusal(hardware.describe(dense.device), *code_dtypes, only_decodes=only_decodes) is None


def _kernel_reads(keys: torch.Tensor, values: torch.Tensor) -> bool:
    """Whether heads are of one size, and lie in whole 16-byte vectors."""
    size = keys.shape[3]
    is_aligned = all(
        codes.stride(3) == 1 and not any(n % 16 for n in (size, codes.data_ptr(), *codes.stride()[:3]))
        for codes in (keys, values)
    )
    return is_aligned and values.shape[3] == size <= tiles.LARGEST_HEAD


def _decode_in_torch(scale: float, query: torch.Tensor, *others: Any) -> torch.Tensor:
    with torch._C._DisableAutocast():
        return reference.decode(query, others[:4], others[4], scale)


def _plan_decode(tensors: Sequence[Any], scale: float) -> Callable[..., torch.Tensor]:
    query, *cache, mask = tensors
    if not (_has_kernels(query, cache[0].dtype, cache[2].dtype, only_decodes=True) and _kernel_reads(*cache[::2])):
        return functools.partial(_decode_in_torch, scale)
    from ...kernels.attention.decode import plan_decode

    gpu = hardware.describe(query.device)
    launch = plan_decode(query, tuple(cache), mask, scale, gpu)
    lacks_type = gpu is not None and not gpu.has_float8

    def run(query: torch.Tensor, *others: Any) -> torch.Tensor:
        if lacks_type:
            others = tuple(
                t.view(torch.uint8) if t is not None and t.dtype == torch.float8_e4m3fn else t for t in others
            )
        out = query.new_empty(query.shape)
        launch(query, *others, out)
        return out

    return run


def _plan_append(tensors: Sequence[Any]) -> Callable[..., None]:
    keys, codes = tensors[0], tensors[5]
    if not _has_kernels(keys, codes.dtype):
        return reference.append
    from ...kernels.attention.append import plan_append

    return plan_append(tuple(tensors[:2]), tuple(tensors[2:4]), codes, hardware.describe(keys.device))


def _decode(*arguments: Any) -> torch.Tensor:
    """Attention of [batch, heads, 1, size] queries. Scales and mask have four dimensions, which may broadcast."""
    return _run(_plan_decode, arguments[:-1], arguments[-1])


def _empty_output(query: torch.Tensor, *others: Any) -> torch.Tensor:
    _check_devices((query, *others[:-1]))  # Else a meta mask would give a real query uninitialized memory.
    return query.new_empty(*query.shape[:3], others[2].shape[3])


def _append(*tensors: Any) -> None:
    """Encode each token into its slot of a contiguous cache. Static scales are one, or one for each head."""
    _run(_plan_append, tensors)


def _resized(part: torch.Tensor, capacity: int, first: int, end: int) -> torch.Tensor:
    """A ring of another size with the tokens from `first` to `end`. Inductor cannot write to a slice of float8."""
    resized = _empty_ring(part, capacity)
    if first == 0:
        resized[:, :, :end] = part[:, :, :end]
    else:
        positions = torch.arange(first, end, device=part.device)
        resized.view(torch.uint8)[:, :, positions % capacity] = part.view(torch.uint8)[:, :, positions % part.shape[2]]
    return resized


def _empty_ring(part: torch.Tensor, capacity: int, *_: int) -> torch.Tensor:
    return part.new_empty(*part.shape[:2], capacity, part.shape[3])


for _name, _real, _fake in (
    ("decode", _decode, _empty_output),
    ("append", _append, lambda *_: None),
    ("resized", _resized, _empty_ring),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"f8sub::{_name}", _fake, lib=_library)

decode = torch.ops.f8sub.decode.default
append = torch.ops.f8sub.append.default
resized = torch.ops.f8sub.resized.default
