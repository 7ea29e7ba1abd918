"""The parameters of a float8 layer in vLLM. All are plain tensors, which its graphs and its reloading can handle.

`weight` holds the codes. Each other tensor of the files has a placeholder of its name, through which vLLM hands it
over. The scales that kernels read are `cell_scale` and `static_scale`, which exist once the weight is loaded.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...tensor.float8_tensor import native_codes
from .shard import Shard

Loader = Callable[..., bool | None]

PARTS = "weight", "cell_scale", "static_scale"


def parameter(data: Tensor, **attributes: object) -> nn.Parameter:
    made = nn.Parameter(data, requires_grad=False)
    vars(made).update(attributes)
    return made


def create_(layer: nn.Module, prefix: str, shard: Shard, loader_for: Callable[[str], Loader], *experts: int) -> None:
    codes = torch.zeros(*experts, *shard.shape, dtype=torch.uint8).view(shard.spec.dtype)
    dims = {} if experts else {"output_dim": 0, "input_dim": 1}
    layer.register_parameter(f"{prefix}weight", parameter(codes, weight_loader=loader_for("weight"), **dims))
    for leaf in shard.source.leaves:
        layer.register_parameter(prefix + leaf, parameter(torch.zeros(1), weight_loader=loader_for(leaf)))


def finish_(layer: nn.Module, prefix: str, shard: Shard, by_row: Tensor, static: Tensor | None) -> None:
    """A reload writes in place, because CUDA graphs hold the addresses."""
    held = layer.get_parameter(f"{prefix}weight")
    codes, scale = native_codes(held.data.view(shard.spec.dtype), shard.cell_scale(by_row).to(held.device))
    if codes.dtype != shard.spec.dtype:  # This card computes in the twin format.
        held.data.view(codes.dtype).copy_(codes)
    held.data = held.data.view(codes.dtype)
    for name, values in (f"{prefix}cell_scale", scale), (f"{prefix}static_scale", static):
        if values is None:
            setattr(layer, name, None)
        elif getattr(layer, name, None) is None:
            setattr(layer, name, parameter(values.to(held.device)))
        else:
            getattr(layer, name).data.copy_(values)
