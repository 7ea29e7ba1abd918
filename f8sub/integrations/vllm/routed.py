"""The op that runs vLLM's routed experts. It takes plain tensors, since vLLM cannot save a graph that makes others."""

import functools
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from ...core.grid import Grid
from ...core.library import define
from ...core.specs import Prologue
from ...nn import decoder
from ...ops.gemm.description import recipe_from_text
from ...tensor.float8_tensor import Float8Tensor, StaticScale, wrap


def _exact_gelu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.gelu(gate) * up


# By vLLM's names. Experts of the last four kinds have no gate projection.
ACTIVATIONS: dict[str, decoder.Gate] = {
    "silu": Prologue("silu_mul"),
    "gelu_tanh": Prologue("gelu_mul"),
    "gelu": _exact_gelu_mul,
    "silu_no_mul": F.silu,
    "gelu_no_mul": F.gelu,
    "gelu_tanh_no_mul": functools.partial(F.gelu, approximate="tanh"),
    "relu2_no_mul": lambda x: F.relu(x).square(),
}


def weight_of(codes: Tensor, scale: Tensor, static: Tensor | None, text: str) -> Float8Tensor:
    """The weight, or the stack of weights, whose product has this recipe."""
    recipe = recipe_from_text(text)
    grid = Grid(recipe.weight_axes).with_k(1)
    input_scale = None if static is None or recipe.x_axes is None else StaticScale(static, Grid(recipe.x_axes[1:]))
    settings = recipe.out_dtype, recipe.cast, recipe.mm_config, input_scale
    return wrap(codes.detach(), scale.detach(), grid if codes.dim() == 2 else grid.insert(0), *settings)


def _routed_experts(
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
    codes: Sequence[Tensor],
    scales: Sequence[Tensor],
    static_scales: Sequence[Tensor | None],
    recipes: Sequence[str],
    activation: str,
) -> Tensor:
    """Each list has gate_up's entry and then down's. A choice of -1 adds nothing."""
    gate_up, down = map(weight_of, codes, scales, static_scales, recipes)
    return decoder.run_experts(x, decoder.Experts(gate_up, ACTIVATIONS[activation], down), choices, weights)


routed_experts = define(
    "routed_experts(Tensor x, Tensor choices, Tensor weights, Tensor[] codes, Tensor[] scales, "
    "Tensor?[] static_scales, str[] recipes, str activation) -> Tensor",
    _routed_experts,
    lambda x, *others: x.new_empty(x.shape),
)
