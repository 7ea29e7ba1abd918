"""Sending Float8Tensors between ranks. Each rank has a grid of its own, so the grid travels with codes and scales."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from ..core.formats import movable
from ..core.grid import Grid
from . import ranks, static_scales
from .dispatch import unsupported
from .float8_tensor import Float8Tensor, has_values


def all_gather(tensor: Float8Tensor, group: dist.ProcessGroup) -> list[Float8Tensor]:
    grids, size = _exchange_grids("gather", tensor, [tensor], group)
    payloads = ranks.gather_stacked(_packed(tensor, size), group)
    carriers = all_gather(_carrier(tensor), group) if tensor._static else [None] * len(grids)
    return [_unpacked(payloads[rank], tensor, grid, carriers[rank]) for rank, grid in enumerate(grids)]


def scatter(like: Float8Tensor, parts: Sequence[Float8Tensor], root: int, group: dist.ProcessGroup) -> Float8Tensor:
    """Each rank gets its part. Only the root has `parts`."""
    grids, size = _exchange_grids("scatter", like, parts, group)
    payload = like.qdata.new_empty(size, dtype=torch.uint8)
    if size:
        dist.scatter(payload, [_packed(part, size) for part in parts], group=group, group_src=root)
    carrier = like._static and scatter(_carrier(like), [_carrier(part) for part in parts], root, group)
    return _unpacked(payload, like, grids[group.rank()], carrier)


def broadcast(tensor: Float8Tensor, root: int, group: dist.ProcessGroup) -> Float8Tensor:
    is_root = group.rank() == root
    (grid,), size = _exchange_grids("broadcast", tensor, [tensor] if is_root else [], group)
    payload = _packed(tensor, size) if is_root else tensor.qdata.new_empty(size, dtype=torch.uint8)
    if size:
        dist.broadcast(payload, group=group, group_src=root)
    return _unpacked(payload, tensor, grid, tensor._static and broadcast(_carrier(tensor), root, group))


def _carrier(tensor: Any) -> Float8Tensor:
    """A static activation scale travels after its weight, in the same way."""
    return static_scales.carrier(tensor, tensor._static)


def _exchange_grids(
    verb: str, like: Float8Tensor, sent: Sequence[Float8Tensor], group: dist.ProcessGroup
) -> tuple[list[Grid], int]:
    """Return the grid of each tensor that any rank sends, and a message size in bytes that holds any of them."""
    if isinstance(like, Float8Tensor) and not has_values(like.scale):
        raise NotImplementedError(
            f"Cannot {verb} a Float8Tensor on the meta device or in a compiled or captured graph, because the ranks "
            "must read each other's grids. Redistribute it outside the graph."
        )
    with ranks.agreeing(group, like.device, f"{verb} a Float8Tensor") as facts:
        if not all(isinstance(tensor, Float8Tensor) for tensor in (like, *sent)):
            raise unsupported("Mixing float8 and dense tensors in a collective")
        facts.update(_shared_facts(like))
        for tensor in sent:
            if (theirs := _shared_facts(tensor)) != (ours := _shared_facts(like)):
                raise ValueError(f"a part has {theirs}, but the output has {ours}; allocate that with empty_like")
        if verb == "scatter" and len(sent) not in (0, group.size()):
            raise ValueError(f"there are {len(sent)} parts for {group.size()} ranks; give one for each")
    plain_by_rank = ranks.gather_plain([tensor._grid.axes for tensor in sent], group, like.device)
    grids = [Grid.from_plain(axes, shares_all=False).unshared() for plain in plain_by_rank for axes in plain]
    return grids, like.numel() + like.scale.itemsize * max(math.prod(grid.scale_shape(like.shape)) for grid in grids)


def _shared_facts(tensor: Float8Tensor) -> dict[str, object]:
    return {
        "the shape": tuple(tensor.shape),
        "the float8 format": tensor.qdata.dtype,
        "the dtype": tensor.dtype,
        "the activation spec": tensor.activation,
        "the mm_config": tensor.mm_config,
        "the mx_rule": tensor.mx_rule,
        "whether each expert has a static scale": static_scales.is_per_expert(tensor._static),
    }


def _packed(tensor: Float8Tensor, size: int) -> torch.Tensor:
    """A message is bytes, since few backends know float8: the codes, the scales, and then padding."""
    scale = movable(tensor.scale)
    scales = scale.new_empty(scale.numel()).copy_(scale.flatten()).view(torch.uint8)
    codes = tensor.qdata.view(torch.uint8).flatten()
    return torch.cat([codes, F.pad(scales, (0, size - len(codes) - len(scales)))])


def _unpacked(payload: torch.Tensor, like: Float8Tensor, grid: Grid, carrier: Any) -> Float8Tensor:
    scale = like.scale.new_empty(grid.scale_shape(like.shape))
    codes, scales = payload[: like.numel()], payload[like.numel() :]
    scale.view(-1).view(torch.uint8).copy_(scales[: scale.nbytes])
    static = None if carrier is None else static_scales.of_carrier(carrier)
    return like._like(codes.view(like.qdata.dtype).view(like.shape), scale, grid, static=static)
