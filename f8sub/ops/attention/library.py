"""The registered ops of a float8 cache, which choose between a kernel and plain torch.

A *cache* is four tensors of [batch, heads, keys, ...]: the keys' codes and scales, then the values'.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from ...core import hardware
from ...core.library import define
from ...kernels.attention import tiles
from .. import plans
from ..plans import Candidate, Plan, Tensors
from . import reference


def _layout_refusal(keys: Tensor, values: Tensor) -> str | None:
    size = keys.shape[3]
    if not values.shape[3] == size <= tiles.LARGEST_HEAD:
        return f"it needs keys and values of one head size, up to {tiles.LARGEST_HEAD}"
    if any(t.stride(3) != 1 or any(n % 16 for n in (size, t.data_ptr(), *t.stride()[:3])) for t in (keys, values)):
        return "it needs heads that lie in whole 16-byte vectors"
    return None


def _plan_decode(scale: float, query: Tensor, cache: Tensors, mask: Tensor | None) -> Plan:
    from ...kernels.attention.decode import plan_decode

    gpu = hardware.describe(query.device)
    launch, lacks_type = plan_decode(query, cache, mask, scale, gpu), gpu is not None and not gpu.has_float8

    def run_decode(tensors: Tensors) -> Tensor:
        query, cache, mask = tensors
        if lacks_type:
            cache = [t.view(torch.uint8) if t.dtype == torch.float8_e4m3fn else t for t in cache]
        launch(query, *cache, mask, out := query.new_empty(query.shape))
        return out

    return Plan("decode attention that reads the codes in place", run_decode, has_our_kernels=True)


def _decode_in_torch(scale: float, tensors: Tensors) -> Tensor:
    with torch.autocast(tensors[0].device.type, enabled=False):
        return reference.decode(*tensors, scale)  # type: ignore[call-arg]


def _decode_candidates(scale: float, tensors: Tensors) -> Iterator[Candidate]:
    query, (keys, _, values, _), _ = tensors
    refusal = plans.kernel_refusal(query, keys.dtype, values.dtype, only_decodes=True) or _layout_refusal(keys, values)
    yield Candidate("triton", refusal, lambda: _plan_decode(scale, *tensors))
    in_torch = functools.partial(_decode_in_torch, scale)
    yield Candidate("reference", None, lambda: Plan("attention in plain torch, on slices of the cache", in_torch))


def _append_candidates(_: None, tensors: Tensors) -> Iterator[Candidate]:
    keys, codes = tensors[0], tensors[5]

    def plan() -> Plan:
        from ...kernels.attention.append import plan_append

        launch = plan_append(tensors[:2], tensors[2:4], codes, hardware.describe(keys.device))
        return Plan("Triton append", lambda tensors: launch.run(*tensors), has_our_kernels=True)

    yield Candidate("triton", plans.kernel_refusal(keys, codes.dtype), plan)
    yield Candidate("reference", None, lambda: Plan("append in plain torch", lambda given: reference.append(*given)))


DECODE = plans.Operation(_decode_candidates, lambda tensors: "attend to this cache")
APPEND = plans.Operation(_append_candidates, lambda tensors: "append to this cache")


def _decode(
    query: Tensor,
    key_codes: Tensor,
    key_scales: Tensor,
    value_codes: Tensor,
    value_scales: Tensor,
    mask: Tensor | None,
    scale: float,
) -> Tensor:
    """Attend with [batch, heads, 1, size] queries. Scales and mask have four dimensions, which may broadcast."""
    return plans.run(DECODE, scale, (query, (key_codes, key_scales, value_codes, value_scales), mask))


def _empty_output(query: Tensor, key_codes: Tensor, key_scales: Tensor, values: Tensor, *others: object) -> Tensor:
    plans.check_devices((query, key_codes, key_scales, values, *others))  # Else a meta mask would leave it unwritten.
    return query.new_empty(*query.shape[:3], values.shape[3])


def _append(
    keys: Tensor,
    values: Tensor,
    static_key_scales: Tensor | None,
    static_value_scales: Tensor | None,
    slots: Tensor,
    *cache: Tensor,
) -> None:
    """Encode each token into its slot of a contiguous cache. Static scales are one, or one for each head."""
    plans.run(APPEND, None, (keys, values, static_key_scales, static_value_scales, slots, *cache))


def _resized(part: Tensor, capacity: int, first: int, end: int) -> Tensor:
    """A ring of another size with the tokens from `first` to `end`. Inductor cannot write to a slice of float8."""
    resized = _empty_ring(part, capacity)
    if first == 0:
        resized[:, :, :end] = part[:, :, :end]
    else:
        positions = torch.arange(first, end, device=part.device)
        resized.view(torch.uint8)[:, :, positions % capacity] = part.view(torch.uint8)[:, :, positions % part.shape[2]]
    return resized


def _empty_ring(part: Tensor, capacity: int, *_: int) -> Tensor:
    return part.new_empty(*part.shape[:2], capacity, part.shape[3])


decode = define(
    "decode(Tensor query, Tensor key_codes, Tensor key_scales, Tensor value_codes, Tensor value_scales, Tensor? mask, "
    "float scale) -> Tensor",
    _decode,
    _empty_output,
)
append = define(
    "append(Tensor keys, Tensor values, Tensor? static_key_scales, Tensor? static_value_scales, Tensor slots, "
    "Tensor(a!) key_codes, Tensor(b!) key_scales, Tensor(c!) value_codes, Tensor(d!) value_scales) -> ()",
    _append,
)
resized = define("resized(Tensor part, SymInt capacity, SymInt first, SymInt end) -> Tensor", _resized, _empty_ring)
