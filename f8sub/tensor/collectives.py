"""The collectives that DTensor calls on its shards. They move weights, once, so each has finished when it returns."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._torch import finished_work, is_only_holder, process_group
from ..core import numerics
from ..core.formats import movable
from ..core.grid import Grid
from . import ranks, transfers
from .dispatch import implements, intercepts
from .float8_tensor import Float8Tensor, has_values
from .padding import padded_to

c10d, functional = torch.ops.c10d, torch.ops._c10d_functional
Group = dist.ProcessGroup | str  # A functional collective may get its group by name.


class _SentShard(NamedTuple):
    """A gathered tensor remembers each rank's shard as that rank sent it."""

    shape: torch.Size
    grid: Grid
    is_unset: bool


# For the codes of each gathered tensor, its parts by storage offset.
_shards_in: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, _SentShard]] = weakref.WeakKeyDictionary()


@implements(c10d.scatter_.default)
def _scatter_(op: Any, outputs: list[Any], inputs: list[Any], boxed_group: Any, root: int, *timing: Any) -> Any:
    group = dist.ProcessGroup.unbox(boxed_group)
    _deliver(outputs[0], transfers.scatter(outputs[0], inputs[0] if inputs else [], root, group), group)
    return outputs, finished_work()


@implements(c10d.broadcast_.default)
def _broadcast_(op: Any, tensors: list[Any], boxed_group: Any, root: int, *root_tensor_and_timing: Any) -> Any:
    group = dist.ProcessGroup.unbox(boxed_group)
    _deliver(tensors[0], transfers.broadcast(tensors[0], root, group), group)
    return tensors, finished_work()


def _deliver(target: Float8Tensor, received: Float8Tensor, group: dist.ProcessGroup) -> None:
    """DTensor receives every shard into a tensor with rank 0's grid, so a target takes the sender's where it can."""
    with ranks.agreeing(group, target.device, "receive a Float8Tensor"):
        if all(map(is_only_holder, target._inner_tensors)):
            filled = received._owning(target.qdata.copy_(received.qdata), received.scale, received._grid)
            target.scale, target._grid = filled.scale, filled._grid
            target.activation_scale, target._activation_grid = filled.activation_scale, filled._activation_grid
        else:
            target.copy_(received)


@implements(functional.all_gather_into_tensor.default)
def _all_gather(op: Any, tensor: Float8Tensor, group_size: int, group: Group) -> Float8Tensor:
    parts = transfers.all_gather(tensor, process_group(group))
    stacked = _joined(parts, 0)
    if len(tensor) == 1:  # Single rows are put side by side with a view, which ragged blocks do not allow.
        sizes = zip(stacked.shape[1:], stacked.block_size[1:], strict=True)
        stacked = stacked.refine([1, *(block if block == size else 1 for size, block in sizes)])
    _shards_in[stacked.qdata.untyped_storage()] = {
        rank * part.numel(): _SentShard(part.shape, part._grid, _is_unset(part)) for rank, part in enumerate(parts)
    }
    return stacked


@intercepts(torch.cat)
def _cat(function: Any, tensors: Sequence[Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    """torch gathers along a later dimension by stacking the shards along the first, then `cat(chunk(stacked))`.

    Shards with different offsets stack only on a fine grid. Back on their own, they join onto their parent's.
    """
    parts = [part for part in map(_as_sent, tensors if _shards_in else ()) if part is not None]
    if parts and len(parts) == len(tensors) and not args and set(kwargs) == {"dim"}:
        return _joined(parts, kwargs["dim"])
    return function(tensors, *args, **kwargs)


def _as_sent(tensor: Any) -> Float8Tensor | None:
    """A chunk of a gathered tensor goes back onto its sender's grid. Anything else gives None."""
    if not isinstance(tensor, Float8Tensor) or not has_values(tensor.scale) or not tensor.is_contiguous():
        return None
    part = _shards_in.get(tensor.qdata.untyped_storage(), {}).get(int(tensor.qdata.storage_offset()))
    if part is None or part.shape != tensor.shape:
        return None
    if part.is_unset and not tensor.qdata.view(torch.uint8).any():
        return torch.zeros_like(tensor)  # type: ignore[return-value]
    scale = numerics.regrid(tensor.scale, part.shape, tensor._grid.axes, part.grid.axes)
    restored = numerics.regrid(scale, part.shape, part.grid.axes, tensor._grid.axes)
    is_exact = torch.equal(movable(restored), movable(tensor.scale))
    return tensor._like(tensor.qdata, scale, part.grid) if is_exact else None


def _is_unset(part: Float8Tensor) -> bool:
    return not movable(part.scale).any() and not part.qdata.view(torch.uint8).any()


def _joined(parts: Sequence[Float8Tensor], dim: int) -> Float8Tensor:
    """This is `cat`, but the padding that stands for empty shards at the end does not make the grid finer."""
    filled = list(parts)
    while len(filled) > 1 and _is_unset(filled[-1]):
        filled.pop()
    joined = torch.ops.aten.cat.default(filled, dim)
    shape = list(joined.shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    return joined if len(filled) == len(parts) else padded_to(joined, shape)


@implements(torch.ops._dtensor.shard_dim_alltoall.default)
def _change_shard_dim(op: Any, tensor: Float8Tensor, old_dim: int, new_dim: int, group: Group) -> torch.Tensor:
    """The whole tensor is gathered, as torch does on a CPU, since the new shard's grid depends on every old one."""
    group = process_group(group)
    size = tensor.shape[new_dim] // group.size()
    return _joined(transfers.all_gather(tensor, group), old_dim).narrow(new_dim, group.rank() * size, size).clone()


@implements(functional.wait_tensor.default, functional._wrap_tensor_autograd.default)
def _already_finished(op: Any, tensor: Float8Tensor) -> Float8Tensor:
    return tensor
