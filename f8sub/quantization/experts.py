"""A mixture's experts as one float8 weight, made from and taken apart into the linear layers that they stand for.

Here a stack is always [experts, N, K]. Its N may be cut into *sections*, gate and up, which checkpoints hold as two
layers. So each section has blocks of its own, and the stack has the finest grid that holds both.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import nn

from ..core import numerics
from ..core.formats import DENSE_DTYPES
from ..core.grid import WHOLE, Axis, Grid
from ..core.scheme import Float8Spec, QuantParams, axes_of, rule_of
from ..core.specs import Float8MMConfig
from ..models.slots import WeightSlot, expert_slots, local_part
from ..tensor.float8_tensor import Float8Tensor, fresh, native_codes
from . import parts
from .report import grouped_names

Section = tuple[torch.Tensor, torch.Tensor]  # Codes [N, K] and their scales.


def quantized(
    slot: WeightSlot, spec: Float8Spec, read: Callable[[int], torch.Tensor], device: torch.device
) -> Float8Tensor:
    """A weight-only tensor for the slot. `read` gives one expert's dense [N, K], and only one is held at a time."""
    sections = 1 if spec.strategy == "tensor" else slot.sections  # Servers want one scale for gate and up.
    experts = (
        [parts.quantize_matrix(values, spec) for values in read(index).tensor_split(sections)]
        for index in range(0 if device.type == "meta" else slot.shape[0])
    )
    return stacked(slot, spec, experts, sections, device)


def stacked(
    slot: WeightSlot, spec: Float8Spec, experts: Iterable[Sequence[Section]], sections: int, device: torch.device
) -> Float8Tensor:
    """A weight-only tensor for the slot, with exactly these values, and K contiguous."""
    (inputs, outputs), given = slot.widths, axes_of(spec, "weight")
    shape, rows = (slot.shape[0], outputs, inputs), _rows_within_sections(given[0].block, outputs, sections)
    grid = Grid((Axis(1), rows, given[1])).with_k(2)
    codes = torch.empty(shape, dtype=spec.dtype, device=device)
    scale = torch.empty(grid.scale_shape(shape), dtype=rule_of(spec).scale_dtype, device=device)
    for index, expert in enumerate(experts):
        places = zip(codes[index].tensor_split(sections), scale[index].tensor_split(sections), expert, strict=True)
        for to_codes, to_scale, (own_codes, own_scale) in places:
            to_codes.copy_(own_codes)
            cells = own_scale.reshape(Grid(given).scale_shape(own_codes.shape))
            to_scale.copy_(numerics.regrid(cells, own_codes.shape, given, grid.axes[1:]))
    if given[0].is_whole and sections > 1 and (joint := _on_rows(scale, outputs, rows, Axis(WHOLE))) is not None:
        scale, grid = joint, grid.with_axis(1, Axis(WHOLE))
    weight = fresh(*native_codes(codes, scale), grid, slot.weight.dtype, None, Float8MMConfig(), mx_rule=spec.mx_rule)
    return slot.k_last(weight)


def dequantized(weight: Float8Tensor) -> torch.Tensor:
    """Experts are converted one at a time, because all of them in float32 would be four times the weight."""
    dense = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
    for index in range(len(dense)):
        dense[index] = weight[index].dequantize()
    return dense


def keep_dense_experts(model: nn.Module, state: Mapping[str, torch.Tensor], prefix: str, *_: object) -> None:
    """A quantized state dict with dense experts runs as it was saved. Saved models name this hook."""
    if not any(isinstance(local_part(value), Float8Tensor) for value in state.values()):
        return
    names = []
    for slot in float8_stacks(model):
        saved = state.get(prefix + slot.key)
        is_dense = type(saved) in (torch.Tensor, nn.Parameter) and saved.shape == slot.shape  # type: ignore[union-attr]
        if is_dense and saved.dtype in DENSE_DTYPES:  # type: ignore[union-attr]
            setattr(slot.module, slot.attribute, nn.Parameter(dequantized(slot.weight), requires_grad=False))  # type: ignore[arg-type]
            names.append(slot.name)
    if names:
        warnings.warn(
            f"This state dict is quantized but for {', '.join(grouped_names(names))}, which therefore stay dense. To "
            "quantize them, call quantize_ again.",
            stacklevel=2,
        )


def float8_stacks(model: nn.Module) -> list[WeightSlot]:
    return [slot for slot in expert_slots(model) if isinstance(slot.weight, Float8Tensor)]


def layers_of(slot: WeightSlot, sections: int) -> list[list[tuple[torch.Tensor, dict[str, QuantParams]]]]:
    """The codes and parts of each section of each expert, all in one scheme. The inverse of `stacked`."""
    weight: Float8Tensor = slot.k_last(slot.weight.detach())  # type: ignore[assignment]
    count, outputs, inputs = weight.shape
    blocks, scale = parts.from_first_element(weight.scale, weight._grid, weight.shape)
    rows, columns, height = _rows_within_sections(blocks[1], outputs, sections), Axis(blocks[2]), outputs // sections
    scale = numerics.regrid(scale, weight.shape, list(map(Axis, blocks)), (Axis(1), rows, columns))
    scale = scale.reshape(count * sections, rows.cells(height), columns.cells(inputs))
    # Square blocks, and whole sections, that were made finer to be stacked.
    was_refined = rows != columns and rows == _rows_within_sections(columns.block, outputs, sections)
    if was_refined and not weight.mx_rule and (coarse := _on_rows(scale, height, rows, columns)) is not None:
        scale, rows = coarse, columns

    def layer(index: int, section: int) -> tuple[torch.Tensor, dict[str, QuantParams]]:
        codes, cells = weight.qdata[index].narrow(0, section * height, height), scale[index * sections + section]
        part = parts.weight_part(codes, cells, (rows.block, columns.block), weight.mx_rule)
        return codes, {"weight": part} | casts[index]

    casts = [parts.input_of(weight[index]) for index in range(count)]  # type: ignore[arg-type]
    return [[layer(index, section) for section in range(sections)] for index in range(count)]


def _rows_within_sections(block: int, outputs: int, sections: int) -> Axis:
    return Axis(block if sections == 1 else math.gcd(block, outputs // sections))


def _on_rows(scale: torch.Tensor, height: int, rows: Axis, coarser: Axis) -> torch.Tensor | None:
    """The scales of a stack in taller blocks, if that changes none of them."""
    shape, fine, coarse = (len(scale), height, scale.shape[2]), (Axis(1), rows, Axis(1)), (Axis(1), coarser, Axis(1))
    fewer = numerics.regrid(scale, shape, fine, coarse)
    return fewer if torch.equal(numerics.regrid(fewer, shape, coarse, fine), scale) else None
