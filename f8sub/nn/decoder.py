"""What a fused decoder layer computes, on plain descriptions of its weights. No gradient flows through it.

x += o(attend(qkv(norm(x))))          each norm is the prologue of a cast, and each += the epilogue of a product
x += down(gate(gate_up(norm(x))))     as is the gated activation
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.specs import Prologue
from ..ops import experts as routing
from ..ops.prologues import apply_prologue
from ..tensor import Float8Tensor
from . import joint

Gate = Prologue | Callable[[Tensor], Tensor]  # From the joint gate and up product to the input of down.


class Norm(NamedTuple):
    prologue: Prologue
    weight: Tensor


class Linears(NamedTuple):
    """Layers that share an input."""

    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]


class Residual(NamedTuple):
    """How a branch meets the residual stream: x + factor × after(branch(before(x)))."""

    before: Norm | None = None
    after: Norm | None = None
    factor: float = 1.0


class Mlp(NamedTuple):
    gate_up: Linears
    gate: Gate
    down: Linears


class Experts(NamedTuple):
    gate_up: Float8Tensor  # [experts, N, K]
    gate: Gate
    down: Float8Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class Mixture(NamedTuple):
    router: Tensor
    routing: routing.Routing
    experts: Experts


def attention_block(
    x: Tensor, stream: Residual, qkv: Linears, attend: Callable[[Tensor], Tensor], o: Linears
) -> Tensor:
    return add_projection(x, stream, attend(project(x, qkv, *stream.before or ())), o)


def mlp_block(x: Tensor, stream: Residual, mlp: Mlp | Mixture) -> Tensor:
    if isinstance(mlp, Mixture):
        rows = normalize(x, stream.before).flatten(0, -2)
        weights, choices = routing.CHOOSE(mlp.routing, F.linear(rows, mlp.router))
        if stream.after is None and stream.factor == 1:
            return run_experts(rows, mlp.experts, choices, weights, x.flatten(0, -2).contiguous()).view(x.shape)
        return add(x, stream, run_experts(rows, mlp.experts, choices, weights).view(x.shape))
    hidden, prologue = _gated(project(x, mlp.gate_up, *stream.before or ()), mlp.gate)
    return add_projection(x, stream, hidden, mlp.down, prologue)


def run_mlp(x: Tensor, mlp: Mlp) -> Tensor:
    hidden, prologue = _gated(project(x, mlp.gate_up), mlp.gate)
    return project(hidden, mlp.down, prologue)


def run_experts(
    x: Tensor, experts: Experts, choices: Tensor, weights: Tensor, residual: Tensor | None = None
) -> Tensor:
    """x is [tokens, K], and the choices and their weights are [tokens, top_k]."""
    rows, places, offsets = routing.SPREAD(experts.down.shape[0], x.contiguous(), choices.contiguous())
    rows = _with_bias(joint.project_by_expert(rows, experts.gate_up, offsets), experts.gate_up_bias, offsets)
    hidden, prologue = _gated(rows, experts.gate)
    rows = _with_bias(joint.project_by_expert(hidden, experts.down, offsets, prologue), experts.down_bias, offsets)
    weights = weights if weights.dtype == x.dtype else weights.float()
    return routing.SUM(None, rows, places, weights.contiguous(), residual)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else apply_prologue(x, *norm)


def add(x: Tensor, stream: Residual, branch: Tensor) -> Tensor:
    if stream.after is not None and stream.factor == 1:
        return apply_prologue(branch, *stream.after, residual=x)
    return joint.added(x, normalize(branch, stream.after), stream.factor)


def project(
    x: Tensor,
    linears: Linears,
    prologue: Prologue | None = None,
    norm_weight: Tensor | None = None,
    residual: Tensor | None = None,
    factor: float = 1.0,
) -> Tensor:
    """Compute residual + factor × linears(prologue(x)), with the layers' outputs side by side."""
    if all(type(weight) is Float8Tensor for weight in linears.weights):
        return joint.project(x, *linears, prologue, norm_weight, residual, factor)  # type: ignore[arg-type]
    x = x if prologue is None else apply_prologue(x, prologue, norm_weight)
    outputs = [F.linear(x, weight, bias) for weight, bias in zip(*linears, strict=True)]
    return joint.added(residual, outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1), factor)


def add_projection(
    x: Tensor, stream: Residual, hidden: Tensor, last: Linears, prologue: Prologue | None = None
) -> Tensor:
    if stream.after is None:
        return project(hidden, last, prologue, None, x, stream.factor)
    return add(x, stream, project(hidden, last, prologue))


def _gated(gate_up: Tensor, gate: Gate) -> tuple[Tensor, Prologue | None]:
    """The input of the next product, and what is left for its cast to do."""
    return (gate_up, gate) if isinstance(gate, Prologue) else (gate(gate_up), None)


def _with_bias(rows: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
    """Rows that follow the last expert's get none."""
    if bias is None:
        return rows
    index = torch.arange(len(rows), dtype=offsets.dtype, device=rows.device)
    return rows + F.pad(bias, (0, 0, 0, 1))[torch.searchsorted(offsets, index, right=True)]
