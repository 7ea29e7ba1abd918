"""Taking tokens to their experts and back, with no wait for the host. All tensors are contiguous.

`choices` is [tokens, top_k]. Sorted by expert, each has a row, which is its *place*.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import hardware
from . import plans


class Routing(NamedTuple):
    """The largest `top_k` of a softmax."""

    top_k: int
    normalizes: bool
    weight_dtype: torch.dtype


def _choose_in_torch(routing: Routing, logits: Tensor) -> tuple[Tensor, Tensor]:
    weights, choices = logits.softmax(-1, dtype=torch.float32).topk(routing.top_k, -1)
    return (weights / weights.sum(-1, keepdim=True) if routing.normalizes else weights).to(
        routing.weight_dtype
    ), choices


def _plan_choose(routing: Routing, logits: Tensor) -> Callable[..., tuple[Tensor, Tensor]]:
    from ..kernels.experts import plan_choose

    launch = plan_choose(len(logits), logits.shape[1], *routing[:2], hardware.describe(logits.device))
    shape = len(logits), routing.top_k

    def run(logits: Tensor) -> tuple[Tensor, Tensor]:
        outputs = logits.new_empty(shape, dtype=routing.weight_dtype), logits.new_empty(shape, dtype=torch.int64)
        launch.run(logits, *outputs)
        return outputs

    return run


def _spread_in_torch(experts: int, x: Tensor, choices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    owners, order = torch.where((choices >= 0) & (choices < experts), choices, experts).flatten().sort(stable=True)
    offsets = torch.searchsorted(owners, torch.arange(experts, device=x.device), right=True, out_int32=True)
    return x[order // choices.shape[1]], order.argsort().view(choices.shape).int(), offsets


def _plan_spread(experts: int, x: Tensor, choices: Tensor) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    from ..kernels.experts import plan_sort, plan_spread

    gpu = hardware.describe(x.device)
    sort, spread = plan_sort(choices.numel(), experts, gpu), plan_spread(len(x), x.shape[1], choices.shape[1], gpu)

    def run(x: Tensor, choices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        places, offsets = x.new_empty(choices.shape, dtype=torch.int32), x.new_empty(experts, dtype=torch.int32)
        sort.run(choices, places, offsets)
        spread.run(x, places, rows := x.new_empty(choices.numel(), x.shape[1]))
        return rows, places, offsets

    return run


def _sum_in_torch(_: None, rows: Tensor, places: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    total = (rows[places] * weights[..., None]).sum(1).to(rows.dtype)
    return total if residual is None else residual + total


def _plan_sum(_: None, rows: Tensor, places: Tensor, *others: Tensor | None) -> Callable[..., Tensor]:
    from ..kernels.experts import plan_sum

    launch = plan_sum(len(places), rows.shape[1], places.shape[1], hardware.describe(rows.device))

    def run(rows: Tensor, places: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        launch.run(rows, places, weights, residual, out := rows.new_empty(len(places), rows.shape[1]))
        return out

    return run


# From a router's logits, each token's weights and choices.
CHOOSE = plans.kernel_or_torch("choose each token's experts", _plan_choose, _choose_in_torch)
# From x and its choices: a row of x for each choice, sorted; their places; and where each expert's rows end.
SPREAD = plans.kernel_or_torch("sort tokens by expert", _plan_spread, _spread_in_torch)
# From those rows, the places, weights of the rows' dtype or float32, and a residual: each token's weighted sum.
SUM = plans.kernel_or_torch("sum the outputs of each token's experts", _plan_sum, _sum_in_torch)
