"""torchao's float8 tensors, as ours over the same codes and scales."""

import math

import torch
from torch import nn
from torchao.quantization import Float8Tensor as TorchaoFloat8Tensor
from torchao.utils import TorchAOBaseTensor

from ..core.formats import E8M0, FORMATS, MX_BLOCK
from ..core.granularity import grid_for
from ..core.grid import WHOLE, Axis, Grid
from ..core.specs import ActivationSpec
from ..tensor.checks import check_codes_and_scales
from ..tensor.float8_tensor import Float8Tensor, fresh, native_codes
from .torchao_configs import MX_RULES, mm_config_of


def as_ours(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that is not torchao's stays as it is."""
    if not isinstance(tensor, TorchAOBaseTensor):
        return tensor
    if isinstance(tensor, TorchaoFloat8Tensor):
        return _from_float8(tensor)
    if type(tensor).__name__ == "MXTensor" and tensor.elem_dtype in FORMATS and tensor.block_size == MX_BLOCK:
        return _from_mx(tensor)
    raise ValueError(
        f"f8sub reads torchao's Float8Tensor, and its MXTensor of float8 in {MX_BLOCK}s, but not this "
        f"{type(tensor).__name__}; call dequantize() on it first"
    )


def _from_float8(theirs: TorchaoFloat8Tensor) -> Float8Tensor:
    codes, cast, activation = theirs.qdata, theirs.act_quant_kwargs, None
    if cast is not None:
        tokens, k = grid_for(cast.granularity, 2).axes
        bounds = float(cast.hp_value_lb or 0), float(cast.hp_value_ub or math.inf)
        activation = ActivationSpec(cast.float8_dtype, tokens.block, k.block, *bounds)
    blocks = list(theirs.block_size or codes.shape)
    if blocks[-1] == codes.shape[-1] and not (activation and activation.k_block):  # Rows, or one scale for all.
        blocks = [WHOLE if block == size else block for block, size in zip(blocks, codes.shape, strict=True)]
    grid = Grid(tuple(map(Axis, blocks))).with_k(codes.dim() - 1)
    scale = theirs.scale.float().reshape(grid.scale_shape(codes.shape))
    check_codes_and_scales(codes, scale, grid)
    mm_config = mm_config_of(theirs.mm_config, theirs.kernel_preference)
    return fresh(*native_codes(codes, scale), grid, theirs.dtype, activation, mm_config)


def _from_mx(theirs: TorchAOBaseTensor) -> Float8Tensor:
    from torchao.prototype.mx_formats.utils import from_blocked

    codes, scale, cast, activation = theirs.qdata, theirs.scale.view(E8M0), theirs.act_quant_kwargs, None
    if not codes.is_contiguous():
        raise ValueError("f8sub reads torchao's MXTensor only as it was made, not transposed or sliced")
    if cast is not None:
        if cast.scaling_mode.name not in MX_RULES:
            raise ValueError(f"f8sub cannot honour scaling_mode={cast.scaling_mode}; it has {' and '.join(MX_RULES)}")
        activation = ActivationSpec(cast.elem_dtype, 1, MX_BLOCK, mx_rule=MX_RULES[cast.scaling_mode.name])
    rows, groups = codes.shape[:-1], codes.shape[-1] // MX_BLOCK
    scale = (from_blocked(scale, rows.numel(), groups) if theirs.is_swizzled_scales else scale).reshape(*rows, groups)
    blocks, mm_config = [1] * len(rows) + [MX_BLOCK], mm_config_of(None, theirs.kernel_preference)
    return Float8Tensor(codes, scale.contiguous(), blocks, theirs.dtype, activation=activation, mm_config=mm_config)


def translate_(state: dict[str, torch.Tensor], prefix: str) -> set[str]:
    """Make torchao's tensors in a state dict ours, which `assign=True` needs. The result has their keys."""
    keys = {key for key, tensor in state.items() if key.startswith(prefix) and isinstance(tensor, TorchAOBaseTensor)}
    state.update({key: as_ours(state[key]) for key in keys})
    return keys


def adopt_(model: nn.Module, state: dict[str, torch.Tensor], prefix: str, keys: set[str]) -> None:
    """The dense layers among `keys` become float8.

    torchao also quantizes output heads. Writing the values of one would round an embedding that is tied to it.
    """
    for name, module in model.named_modules(prefix=prefix[:-1], remove_duplicate=False) if keys else ():
        for attribute, held in list(module._parameters.items()):
            key = f"{name}.{attribute}".removeprefix(".")
            if type(held) is nn.Parameter and key in keys and held.shape == state[key].shape:
                weight = state[key].to(held.device, held.dtype, copy=True)
                setattr(module, attribute, nn.Parameter(weight, requires_grad=False))
