"""The registered op of float8 attention for many queries, and its backends."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import kernels
from ...core import hardware
from ...core.library import define
from ...kernels.attention.prefill.operands import CODES, KEY_BLOCK, WIDTHS, Problem
from .. import plans
from ..plans import Candidate, Plan, Tensors
from . import prefill_reference


class Settings(NamedTuple):
    diagonal: int | None
    scale: float


def as_sdpa_takes(query: Tensor, key: Tensor, mask: Tensor | None, diagonal: int | None) -> tuple[Tensor | None, bool]:
    """SDPA's `attn_mask` and `is_causal` for a mask and a diagonal. It has no argument for both, or for an offset."""
    is_causal = mask is None and diagonal is not None and bool(diagonal == 0)
    if diagonal is not None and not is_causal:
        sees = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril(diagonal)
        mask = sees if mask is None else torch.where(sees, mask, False if mask.dtype == torch.bool else -math.inf)
    return mask, is_causal


def dense(
    query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None, diagonal: int | None, scale: float
) -> Tensor:
    """What the op computes, without float8."""
    mask = None if key_mask is None else key_mask[:, :, None]
    group = query.shape[1] // max(1, key.shape[1])
    if mask is not None and mask.shape[1] > 1:
        mask = mask.repeat_interleave(group, 1)
    mask, is_causal = as_sdpa_takes(query, key, mask, diagonal)
    if group > 1 and (mask is not None or query.dtype.itemsize > 2):  # torch would hold all scores at once.
        key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
    return F.scaled_dot_product_attention(query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=group > 1)


def _shape_refusal(problem: Problem, query: Tensor, key: Tensor, value: Tensor) -> str | None:
    if not query.numel() or not problem.keys:
        return "there is nothing to attend to"
    if not value.shape[3] == problem.head_size <= WIDTHS[-1]:
        return f"it needs keys and values of one head size, up to {WIDTHS[-1]}"
    return None


def _card_refusal(query: Tensor) -> str | None:
    """The ways out that `float8_refusal` names are settings of a weight, and attention has none."""
    gpu = hardware.describe(query.device)
    if gpu is None or hardware.float8_refusal(gpu, CODES) is None:
        return None
    return (
        f"{gpu} has no arithmetic for {CODES}, which needs compute capability 8.9 or MI350 and later: use such a "
        "card, or keep the dense attention that runs instead"
    )


def _kernel_refusal(problem: Problem, query: Tensor) -> str | None:
    if query.dtype.itemsize != 2:
        return "it needs bfloat16 or float16"
    if problem.batch * problem.heads * max(problem.queries, problem.keys + KEY_BLOCK) >= 1 << 29:
        return "it counts the tokens of all heads in 32 bits"
    return None


def _hopper_refusal(query: Tensor) -> str | None:
    gpu = hardware.describe(query.device)
    return "it needs compute capability 9.0" if gpu is None or gpu.capability != 90 else kernels.gluon_failure()


def plan_kernels(backend: str, problem: Problem, tensors: Tensors) -> Plan:
    from ...kernels.attention.prefill.cast import plan_casts

    if backend == "gluon":
        from ...kernels.attention.prefill.hopper import plan_attention
    else:
        from ...kernels.attention.prefill.portable import plan_attention

    query, key, value, key_mask = tensors
    gpu = hardware.describe(query.device)
    cast = plan_casts(problem, query, key, value, key_mask, gpu, in_thread_order=backend == "gluon")
    name, launch = plan_attention(problem, _empty_output(query, key, value), gpu)  # type: ignore[arg-type]

    def run(tensors: Tensors) -> Tensor:
        codes, factors = cast(*tensors)
        launch.run(*codes, factors, out := _empty_output(*tensors[:3]))
        return out

    return Plan(f"Triton casts, then {name}", run, has_our_kernels=True)


def _in_torch(name: str, attend: Callable[..., Tensor], settings: Settings) -> Plan:
    def run(tensors: Tensors) -> Tensor:
        with torch.autocast(tensors[0].device.type, enabled=False):
            out, laid_out = attend(*tensors, *settings), _empty_output(*tensors[:3])
        return out if out.stride() == laid_out.stride() else laid_out.copy_(out)

    return Plan(name, run)


def _candidates(settings: Settings, tensors: Tensors) -> Iterator[Candidate]:
    query, key, value, _ = tensors
    problem = Problem.of(query, key, *settings)
    shapes = _shape_refusal(problem, query, key, value)
    refusal = shapes or _card_refusal(query) or plans.kernel_refusal(query) or _kernel_refusal(problem, query)
    yield Candidate("gluon", refusal or _hopper_refusal(query), lambda: plan_kernels("gluon", problem, tensors))
    yield Candidate("triton", refusal, lambda: plan_kernels("triton", problem, tensors))
    yield Candidate(
        "reference",
        shapes or (None if query.is_cpu else "off the CPU it is slower than dense attention"),
        lambda: _in_torch("float8 attention in plain torch", prefill_reference.attention, settings),
    )
    yield Candidate("sdpa", None, lambda: _in_torch("torch's dense attention", dense, settings))


PREFILL = plans.Operation(_candidates, lambda tensors: "attend with these queries")


def _attention(
    query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None, diagonal: int | None, scale: float
) -> Tensor:
    """q, k and v are [batch, heads, tokens, size], and a group of query heads may share a head of k and v.

    `key_mask` is [batch or 1, key heads or 1, keys]. It keeps keys or is added to their scores, as in SDPA. With
    `diagonal`, query i sees the keys up to i + diagonal. A query that sees no key gives zeros.
    """
    return plans.run(PREFILL, Settings(diagonal, scale), (query, key, value, key_mask))


def _empty_output(query: Tensor, key: Tensor, value: Tensor, *others: object) -> Tensor:
    """Where q has its tokens before its heads, so has the output, which the next linear then reads without a copy."""
    batch, heads, queries, _ = query.shape
    if query.stride(1) < query.stride(2):
        return query.new_empty(batch, queries, heads, value.shape[3]).transpose(1, 2)
    return query.new_empty(batch, heads, queries, value.shape[3])


def _traced_output(query: Tensor, key: Tensor, value: Tensor, *others: object) -> Tensor:
    plans.check_devices((query, key, value, *others))  # Else a meta key would leave a real output unwritten.
    return _empty_output(query, key, value)


attention = define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? key_mask, SymInt? diagonal, float scale) -> Tensor",
    _attention,
    _traced_output,
)
