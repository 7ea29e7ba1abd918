"""Quantizing weights that are DTensors, to the very codes and scales that the whole weight would get."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
import torch.distributed as dist
from torch import nn

from ..core import numerics
from ..core.grid import Grid
from ..core.scheme import axes_of, rule_of
from ..core.specs import checked_mm_config
from ..models.slots import WeightSlot, local_part
from ..tensor.float8_tensor import native_codes, wrap
from ..tensor.ranks import common_refusal
from .config import Config

if TYPE_CHECKING or dist.is_available():
    from torch.distributed.tensor import DTensor, Replicate, Shard


def is_dtensor(tensor: torch.Tensor) -> "TypeGuard[DTensor]":
    return dist.is_available() and isinstance(tensor, DTensor)


def check_rank(rank: int, world_size: int) -> None:
    if type(rank) is not int or type(world_size) is not int or not 0 <= rank < world_size:
        raise ValueError(f"rank and world_size must be ints with 0 ≤ rank < world_size; got {rank!r}, {world_size!r}")


def shard_span(size: int, rank: int, world_size: int) -> tuple[int, int]:
    """The start and length of a rank's shard, as DTensor cuts it: the last ones may be short or empty."""
    full_length = -(-size // world_size)
    start = min(rank * full_length, size)
    return start, min(full_length, size - start)


def problem_with_sharding(slot: WeightSlot) -> str | None:
    weight = slot.weight
    if not is_dtensor(weight):
        return None
    if getattr(slot.module, "_is_fsdp_managed_module", False):
        return "FSDP manages its weight, and cannot gather a float8 one; shard it with parallelize_module"
    if any(type(placement) not in (Shard, Replicate) for placement in weight.placements):
        return f"its weight is placed as {weight.placements}; redistribute it to Shard or Replicate"
    shape, expected = tuple(local_part(weight).shape), tuple(length for _, length in _local_spans(weight))
    if shape != expected:
        return (
            f"its shard has shape {shape}, where {weight.placements} of {tuple(weight.shape)} means {expected}; cut "
            "it as torch.chunk does, and give DTensor.from_local the whole shape and stride"
        )
    return None


def problem_on_any_rank(
    model: nn.Module, slots: Sequence[WeightSlot], config: Config, problem: str | None
) -> str | None:
    """This rank's `problem`, another's, or a disagreement that would make them run different collectives."""
    devices = {group: parameter.device for parameter in model.parameters() for group in _groups(parameter)}
    for group, device in devices.items():  # News spreads along one dimension of the mesh at a time.
        facts: dict[str, object] = {"the config": config}
        for slot in slots:
            if is_dtensor(weight := slot.weight) and group in _groups(weight):
                layout = tuple(weight.shape), weight.dtype, weight.placements, weight.device.type
                facts[f"the weight to quantize in {slot.name}"] = layout
        problem = common_refusal(group, device, "quantize the model", problem, facts)
    return problem


def quantized(weight: "DTensor", config: Config, is_transposed: bool) -> "DTensor":
    """Only amaxes travel: the ranks that share a block take the largest of theirs."""
    values, shape, spans = local_part(weight).detach(), list(weight.shape), _local_spans(weight)
    if is_transposed:
        values, shape, spans = values.t(), shape[::-1], spans[::-1]
    spec = config._specs["weight"]
    whole_grid = Grid(axes_of(spec, "weight")).with_k(1)
    cuts = [axis.cut(size, *span, 1) for axis, size, span in zip(whole_grid.axes, shape, spans, strict=True)]
    axes, cells = zip(*cuts, strict=True)

    amax = values.new_zeros(whole_grid.scale_shape(shape), dtype=torch.float32)
    amax[cells] = numerics.cell_amax(values, axes)
    for group, placement in zip(_groups(weight), weight.placements, strict=True):
        if placement.is_shard() and not amax.is_meta and amax.numel():
            dist.all_reduce(amax, dist.ReduceOp.MAX, group)

    scale = numerics.scale_for(amax[cells], spec.dtype, rule_of(spec))
    codes, scale = native_codes(numerics.encode(values, scale, axes, spec.dtype, rule_of(spec)), scale)
    settings = config.activation, checked_mm_config(config.mm_config)
    local = wrap(codes, scale, Grid(axes).unshared(), weight.dtype, *settings, mx_rule=spec.mx_rule)
    return with_local(weight, local.t() if is_transposed else local, is_transposed)


def with_local(weight: "DTensor", local: torch.Tensor, is_transposed: bool = False) -> "DTensor":
    """`weight`, with another shard in place of this rank's."""
    dense = torch.empty(weight.shape[::-1] if is_transposed else weight.shape, device="meta")
    stride = dense.stride()[::-1] if is_transposed else dense.stride()
    return DTensor.from_local(local, weight.device_mesh, weight.placements, shape=weight.shape, stride=stride)


def _groups(tensor: torch.Tensor) -> "list[dist.ProcessGroup]":
    is_member = is_dtensor(tensor) and tensor.device_mesh.get_coordinate() is not None
    return tensor.device_mesh.get_all_groups() if is_member else []  # type: ignore[attr-defined]


def _local_spans(weight: "DTensor") -> list[tuple[int, int]]:
    mesh, spans = weight.device_mesh, [(0, size) for size in weight.shape]
    for mesh_dim, placement in enumerate(weight.placements):
        if isinstance(placement, Shard):
            outer_start, size = spans[placement.dim]
            start, length = shard_span(size, mesh.get_local_rank(mesh_dim), mesh.size(mesh_dim))
            spans[placement.dim] = outer_start + start, length
    return spans
