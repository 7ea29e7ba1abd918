"""Putting quantized parts on a model's layers, and reading them back: where schemes and checkpoints meet a model.

A weight and its input go into a Float8Tensor where one can hold them. Every other part becomes a child module, named
like `output_quantizer` or `k_quantizer`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import ops
from ..core import numerics
from ..core.grid import WHOLE, Axis, Grid
from ..core.scheme import (
    Float8Spec,
    QuantParams,
    activation_of,
    axes_of,
    is_plain,
    spec_of_activation,
    spec_of_blocks,
    stored_shape,
)
from ..core.specs import Float8MMConfig, MxRule, checked_mm_config
from ..models.attention import head_counts
from ..models.slots import WeightSlot, device_of, local_part
from ..nn import simulated
from ..nn.quantizer import Float8Quantizer, quantizers_of, update_hook_
from ..ops.gemm.description import why_x_stays_dense
from ..tensor.float8_tensor import Float8Tensor, fresh, native_codes

Parts = Mapping[str, QuantParams]


def quantize_matrix(values: torch.Tensor, spec: Float8Spec) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and scales of a dense [N, K] weight."""
    return ops.quantize(values, [axis.block for axis in axes_of(spec, "weight")], spec.dtype, spec.mx_rule)


def float8_weight(
    codes: torch.Tensor, part: QuantParams, dtype: torch.dtype, is_transposed: bool = False
) -> Float8Tensor:
    """The result is weight-only. Kernels want K to be contiguous, so a [K, N] weight's codes are laid out anew."""
    grid = Grid(axes_of(part.spec, "weight")).with_k(0 if is_transposed else 1)
    scale = part.scale.to(codes.device).reshape(grid.scale_shape(codes.shape))  # type: ignore[union-attr]
    if is_transposed:
        codes, scale = codes.view(torch.uint8).t().contiguous().t().view(codes.dtype), scale.t().contiguous().t()
    return fresh(*native_codes(codes, scale), grid, dtype, None, Float8MMConfig(), mx_rule=part.spec.mx_rule)


def can_cast(k_axis: Axis, spec: Float8Spec) -> bool:
    """Whether a product with a weight of this grid along K can quantize its input so."""
    return is_plain(spec) and why_x_stays_dense(k_axis._replace(is_k=True), activation_of(spec)) is None


def with_input(weight: Float8Tensor, part: QuantParams | None, mm_config: Float8MMConfig | None) -> Float8Tensor:
    """The result shares the codes and scales. It is weight-only if `part` is None, or more than a GEMM can do."""
    k_dim, activation, scale = weight._grid.k_dim, None, None
    if part is not None and k_dim is not None and can_cast(weight._grid.axes[k_dim], part.spec):
        activation, scale = activation_of(part.spec), None if part.scale is None else part.scale.to(weight.device)
        if weight.dim() == 3 and activation.is_static and scale is None:  # Each expert meets tokens of its own.
            cells = Axis(activation.k_block).cells(weight.shape[k_dim])
            scale = torch.zeros(len(weight), cells, dtype=torch.float32, device=weight.device)
    settings = weight.dtype, activation, checked_mm_config(mm_config), scale
    return fresh(weight.qdata, weight.scale, weight._grid, *settings, mx_rule=weight.mx_rule)


def code_weight_(slot: WeightSlot, part: QuantParams, codes: torch.Tensor | None = None) -> None:
    """Give a layer a weight with zero points or a column order: `codes`, or else its own weight, quantized."""
    simulated.code_weight_(slot.module, Float8Quantizer("weight", part, slot.shape, slot.weight.device), codes)


def needs_quantizers(slot: WeightSlot, specs: Mapping[str, Float8Spec]) -> bool:
    """Whether one Float8Tensor cannot hold all that these specs mean for the layer. A float8 weight is kept."""
    if slot.is_coded or "output" in specs:
        return True
    weight, spec, cast = local_part(slot.weight), specs.get("weight"), None if slot.is_embedding else specs.get("input")
    if isinstance(weight, Float8Tensor):
        return cast is not None and not can_cast(weight._grid.axes[weight._grid.k_dim or 0], cast)
    if spec is None:
        return cast is not None
    return not is_plain(spec) or (cast is not None and not can_cast(axes_of(spec, "weight")[1], cast))


def set_activations_(slot: WeightSlot, parts: Parts) -> None:
    """Replace a layer's quantizers with one for each activation in `parts` that its weight does not already cast."""
    layer: Any = slot.module
    clear_activations_(layer)
    weight, (inputs, outputs) = local_part(layer.codes if slot.is_coded else slot.weight), slot.widths
    if "input" in parts and not slot.is_embedding and getattr(weight, "activation", None) is None:
        layer.input_quantizer = Float8Quantizer("input", parts["input"], (1, inputs), weight.device)
    if "output" in parts:
        layer.output_quantizer = Float8Quantizer("output", parts["output"], (1, outputs), weight.device)
    simulated.update_class_(layer)


def set_attention_(attention: nn.Module, parts: Parts) -> None:
    clear_activations_(attention)
    device, heads = device_of(attention), head_counts(attention)
    for name, part in parts.items():
        setattr(attention, f"{name}_quantizer", Float8Quantizer(name, part, (heads.get(name, 1), 1), device))
    update_hook_(attention)


def clear_activations_(module: nn.Module) -> None:
    for name in quantizers_of(module).keys() - {"weight"}:
        delattr(module, f"{name}_quantizer")
    update_hook_(module)
    simulated.update_class_(module)


def parts_of(module: nn.Module) -> dict[str, QuantParams]:
    """All that is quantized in this module itself, but for experts. A scale that awaits calibration is zero."""
    parts = {name: QuantParams(q.spec, q.scale, q.zero_point, q.g_idx) for name, q in quantizers_of(module).items()}
    weight = module._parameters.get("weight")
    if not isinstance(weight, Float8Tensor) or weight.dim() != 2:
        return parts
    blocks, scale = from_first_element(weight.scale, weight._grid, weight.shape)
    parts["weight"] = weight_part(weight.qdata, scale, blocks, weight.mx_rule)
    return parts if isinstance(module, nn.Embedding) else parts | input_of(weight)


def weight_part(codes: torch.Tensor, scale: torch.Tensor, blocks: Sequence[int], mx_rule: MxRule | None) -> QuantParams:
    spec = spec_of_blocks(blocks, codes.shape, codes.dtype, mx_rule)
    return QuantParams(
        spec, (scale if spec.mx_rule else scale.float()).reshape(stored_shape(spec, "weight", codes.shape))
    )


def input_of(weight: Float8Tensor) -> dict[str, QuantParams]:
    """The input that a product with this matrix quantizes, if it does."""
    activation, static, k_dim = weight.activation, weight._static, weight._grid.k_dim
    if activation is None or k_dim is None or why_x_stays_dense(weight._grid.axes[k_dim], activation):
        return {}
    if static is None:
        return {"input": QuantParams(spec_of_activation(activation))}
    (block,), scale = from_first_element(static.scale, static.grid, [weight.shape[k_dim]])
    spec = Float8Spec("group" if block else "tensor", group_size=block or None, dtype=activation.dtype)
    return {"input": QuantParams(spec, scale)}


def from_first_element(scale: torch.Tensor, grid: Grid, shape: Sequence[int]) -> tuple[list[int], torch.Tensor]:
    """The same scales in blocks without an offset or a step, which a shard may have and a scheme cannot."""
    blocks = [WHOLE if a.is_whole else math.gcd(a.block, a.offset) if a.step == 1 else 1 for a in grid.axes]
    return blocks, numerics.regrid(scale, shape, grid.axes, [Axis(block) for block in blocks])
