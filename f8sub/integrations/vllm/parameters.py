"""The parameters of a float8 layer in vLLM. All are plain tensors, which its graphs and its reloading can handle.

`weight` holds the codes. Each other tensor of the files has a placeholder of its name, through which vLLM hands it
over. The scales that kernels read are `cell_scale` and `static_scale`, which exist once the weight is loaded.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .incoming import IncomingWeight

Loader = Callable[..., bool | None]

PARTS = "weight", "cell_scale", "static_scale"


def parameter(data: Tensor, **attributes: object) -> nn.Parameter:
    made = nn.Parameter(data, requires_grad=False)
    vars(made).update(attributes)
    return made


def create_(
    layer: nn.Module,
    prefix: str,
    weight: IncomingWeight,
    shape: Sequence[int],
    loader_for: Callable[[str], Loader],
    **attributes: object,
) -> None:
    codes = torch.zeros(shape, dtype=torch.uint8).view(weight.spec.dtype)
    layer.register_parameter(f"{prefix}weight", parameter(codes, weight_loader=loader_for("weight"), **attributes))
    for leaf in weight.source.leaves:
        layer.register_parameter(prefix + leaf, parameter(torch.zeros(1), weight_loader=loader_for(leaf)))


def finish_(layer: nn.Module, prefix: str, weight: IncomingWeight, by_row: Tensor, static: Tensor | None) -> None:
    """A reload writes in place, because CUDA graphs hold the addresses."""
    held = layer.get_parameter(f"{prefix}weight")
    codes, scale = weight.finish(held.data.view(weight.spec.dtype), by_row)
    if codes.dtype != weight.spec.dtype:  # This card computes in the twin format.
        held.data.view(torch.uint8).copy_(codes.view(torch.uint8))
    held.data = held.data.view(codes.dtype)
    for name, values in (f"{prefix}cell_scale", scale), (f"{prefix}static_scale", static):
        if values is None:
            setattr(layer, name, None)
        elif getattr(layer, name, None) is None:
            setattr(layer, name, parameter(values.to(held.device)))
        else:
            getattr(layer, name).data.copy_(values)
