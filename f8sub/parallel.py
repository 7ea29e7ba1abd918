"""Tensor parallelism on plain local tensors: cutting a weight, and two products that overlap with their collective."""

import itertools

import torch
import torch.distributed as dist

from .core import formats, hardware, numerics
from .core.grid import WHOLE, Axis, Grid
from .ops.casts import cast
from .ops.gemm.description import GemmRecipe
from .ops.static_scale import usable_scale
from .quantization.sharded import check_rank, is_dtensor, shard_span
from .tensor import Float8Tensor, ranks
from .tensor.float8_tensor import wrap
from .tensor.matmul import project, recipe_for, static_scale

__all__ = ["all_gather_matmul", "matmul_reduce_scatter", "shard"]

# Every chunk reads the whole weight again, so it needs enough rows, over all ranks, to be bound by arithmetic.
_FEWEST_ROWS_PER_CHUNK = 1024
_MOST_CHUNKS = 4


def shard(weight: torch.Tensor, dim: int, rank: int, world_size: int) -> torch.Tensor:
    """Return a rank's part of `weight` along `dim`: exact, and in memory of its own, so that `weight` can be freed.

    Parts are sized as by DTensor's `Shard`, so the last may be short or empty. Dense tensors are cut the same way.
    """
    if not isinstance(weight, torch.Tensor) or is_dtensor(weight):
        raise TypeError(f"weight must be a whole Float8Tensor or dense tensor, not a {type(weight).__name__}")
    check_rank(rank, world_size)
    return weight.detach().narrow(dim, *shard_span(weight.size(dim), rank, world_size)).clone()


@torch.compiler.disable
def all_gather_matmul(
    x: torch.Tensor, weight: Float8Tensor, bias: torch.Tensor | None = None, group: "dist.ProcessGroup | None" = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`linear(gathered, weight, bias)` and `gathered`, which is every rank's `x`, concatenated along dimension 0.

    Each rank quantizes its own `x`, to the codes that one process would give it, and `gathered` is a Float8Tensor.
    For a weight that leaves activations dense, they travel dense and `gathered` is dense.

    Args:
        x: [M / ranks, ..., K], of one shape on all ranks.
        weight: [N on this rank, K].
        bias: [N on this rank].
        group: By default, all ranks.
    """
    group = _checked_group(group)
    with ranks.agreeing(group, _device_of(weight, x), "run all_gather_matmul") as facts:
        rows, bias = _checked_operands(x, weight, bias, group)
        recipe = recipe_for(rows, weight, rows.dtype)
        facts["the shape of x"], facts["the dtype"], facts["the device"] = tuple(x.shape), rows.dtype, x.device.type
        facts["the activation spec"] = recipe.cast
        facts["the activations' grid along K"] = recipe.x_axes and recipe.x_axes[1]
        facts["the float8 format"] = _code_dtype(rows, recipe)
        facts["the mx_rule of x"] = rows.mx_rule if isinstance(rows, Float8Tensor) else None
        static = _static_scale(rows, recipe, weight)
        facts["the static activation scale"] = None if static is None else static.tolist()

    has_one_scale = recipe.cast is not None and recipe.cast.token_block == WHOLE and static is None
    own = _cast_on_common_scale(rows, recipe, group) if has_one_scale else _cast(rows, recipe, static)
    chunks = _chunks(len(rows), group.size())
    gathered, transfers = _start_all_gather(own, chunks, group)
    outputs = []
    for chunk, pending in zip(chunks, transfers, strict=True):
        _wait(pending)
        out = project(_of_every_rank(gathered, chunk, group.size()), weight, bias, rows.dtype)
        outputs.append(out.unflatten(0, (group.size(), chunk.stop - chunk.start)))
    leading = (len(x) * group.size(), *x.shape[1:-1])
    return _joined(outputs, 1).view(*leading, len(weight)), gathered.view(*leading, x.shape[-1])


@torch.compiler.disable
def matmul_reduce_scatter(
    x: torch.Tensor, weight: Float8Tensor, bias: torch.Tensor | None = None, group: "dist.ProcessGroup | None" = None
) -> torch.Tensor:
    """This rank's share, along dimension 0, of the sum over all ranks of `linear(x, weight)`, plus `bias`.

    Products are summed in float32 and rounded once. Each rank scales its own activations.

    Args:
        x: [M, ..., K on this rank]. The number of ranks must divide M.
        weight: [N, K on this rank].
        bias: [N], the whole of it on every rank.
        group: By default, all ranks.
    """
    group = _checked_group(group)
    with ranks.agreeing(group, _device_of(weight, x), "run matmul_reduce_scatter") as facts:
        rows, bias = _checked_operands(x, weight, bias, group)
        if len(x) % group.size():
            raise ValueError(f"{group.size()} ranks cannot divide the first dimension of x, {len(x)}; pad it")
        facts["the shape of the product"] = (*x.shape[:-1], len(weight))
        facts["the dtype"], facts["the device"] = rows.dtype, x.device.type
        facts["whether there is a bias"] = bias is not None

        chunks = _chunks(len(rows) // group.size(), group.size())
        if len(chunks) > 1:  # Cast first, so that no scale depends on the chunks.
            recipe = recipe_for(rows, weight, rows.dtype)
            rows = _cast(rows, recipe, _static_scale(rows, recipe, weight))
        partials = (project(_of_every_rank(rows, chunk, group.size()), weight, None, torch.float32) for chunk in chunks)
        first = next(partials)  # Here, so that every rank hears if one has no kernel for its shard.

    sums = [_start_reduce_scatter(partial, group) for partial in itertools.chain([first], partials)]
    finished = []
    for total, pending in sums:
        _wait(pending)
        finished.append((total if bias is None else total.add_(bias)).to(rows.dtype))
    return _joined(finished, 0).view(len(x) // group.size(), *x.shape[1:-1], len(weight))


def _checked_group(group: "dist.ProcessGroup | None") -> "dist.ProcessGroup":
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("There is no process group; call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a ProcessGroup that this rank belongs to, such as mesh.get_group(); got {group!r}"
        )
    return group


def _device_of(*operands: object) -> torch.device:
    return next((operand.device for operand in operands if isinstance(operand, torch.Tensor)), torch.device("cpu"))


def _checked_operands(
    x: torch.Tensor, weight: Float8Tensor, bias: torch.Tensor | None, group: "dist.ProcessGroup"
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """x becomes a matrix, and both take the result's dtype. A float8 x gets scales for each row."""
    if not isinstance(weight, Float8Tensor):
        raise TypeError(f"weight must be a Float8Tensor, not {type(weight).__name__}; see shard(), or use to_local()")
    operands = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    for name, operand in operands.items():
        if not isinstance(operand, torch.Tensor) or is_dtensor(operand):
            raise TypeError(f"{name} must be this rank's own tensor, not a {type(operand).__name__}")
        if operand.device != weight.device:
            raise ValueError(f"{name} is on {operand.device} and weight on {weight.device}; move them to one device")
    if x.device.type not in (types := ranks.device_types(group)):
        raise ValueError(f"the group cannot send tensors on {x.device}; move them to {' or '.join(types)}")
    fits_bias = bias is None or (bias.shape == weight.shape[:1] and not isinstance(bias, Float8Tensor))
    if x.dim() < 2 or weight.dim() != 2 or x.shape[-1] != weight.shape[1] or not fits_bias:
        shapes = ", ".join(f"{name} {tuple(operand.shape)}" for name, operand in operands.items())
        raise ValueError(f"the shapes must be x [M, ..., K], weight [N, K] and a dense bias [N]; got {shapes}")
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError("x requires a gradient, and none flows here; use torch.no_grad(), or parallelize_module")

    dtype = weight.dtype
    if torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
    elif any(operand.dtype != dtype for operand in operands.values()):
        dtypes = ", ".join(f"{name} {operand.dtype}" for name, operand in operands.items())
        raise ValueError(f"the dtypes differ: {dtypes}; convert them with .to(dtype), or use autocast")
    if isinstance(x, Float8Tensor):
        x = x.refine([1] * (x.dim() - 1) + [x.block_size[-1]])
    return x.detach().to(dtype).flatten(0, -2), None if bias is None else bias.detach().to(dtype)


def _code_dtype(rows: torch.Tensor, recipe: GemmRecipe) -> torch.dtype | None:
    if recipe.cast is not None:
        return hardware.dtype_on(rows.device, recipe.cast.dtype)
    return rows.qdata.dtype if isinstance(rows, Float8Tensor) else None


def _static_scale(rows: torch.Tensor, recipe: GemmRecipe, weight: Float8Tensor) -> torch.Tensor | None:
    scale, spec = static_scale(recipe, weight), recipe.cast
    if scale is None or spec is None:
        return None
    return usable_scale(scale, spec.dtype, hardware.dtype_on(rows.device, spec.dtype))


def _cast(rows: torch.Tensor, recipe: GemmRecipe, static: torch.Tensor | None = None) -> torch.Tensor:
    """The rows are quantized as the GEMM would quantize them."""
    spec, axes, dtype = recipe.cast, recipe.x_axes, _code_dtype(rows, recipe)
    if spec is None or axes is None or dtype is None:
        return rows
    codes, scale = cast(rows, axes, dtype, spec.rule, static)
    return wrap(codes, scale, Grid(axes).with_k(1), rows.dtype, None, recipe.mm_config, mx_rule=spec.mx_rule)


def _cast_on_common_scale(rows: torch.Tensor, recipe: GemmRecipe, group: "dist.ProcessGroup") -> torch.Tensor:
    """One more row, of the largest magnitude on any rank, makes every rank's cast choose the same scale."""
    own_amax = numerics.cell_amax(rows, (Axis(WHOLE), Axis(WHOLE)))
    amax = ranks.gather_stacked(own_amax, group).amax()  # Unlike all_reduce, this is sure to keep a NaN.
    return _cast(torch.cat([rows, amax.to(rows.dtype).expand(1, rows.shape[1])]), recipe)[:-1]


def _chunks(rows_per_rank: int, world_size: int) -> list[slice]:
    count = max(1, min(rows_per_rank * world_size // _FEWEST_ROWS_PER_CHUNK, _MOST_CHUNKS, rows_per_rank))
    edges = [rows_per_rank * index // count for index in range(count + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def _by_rank(rows: torch.Tensor, world_size: int) -> torch.Tensor:
    return rows.unflatten(0, (world_size, len(rows) // world_size))


def _of_every_rank(rows: torch.Tensor, chunk: slice, world_size: int) -> torch.Tensor:
    """The same chunk of each rank's share of `rows`, as one matrix."""
    if chunk == slice(0, len(rows) // world_size):
        return rows
    return _by_rank(rows, world_size)[:, chunk].flatten(0, 1)


def _start_all_gather(
    own: torch.Tensor, chunks: list[slice], group: "dist.ProcessGroup"
) -> tuple[torch.Tensor, list[list["dist.Work"]]]:
    """Return the matrix that will hold every rank's rows, and the transfers that each chunk of it must wait for."""
    transfers: list[list[dist.Work]] = [[] for _ in chunks]

    def start(sent: torch.Tensor, spans: list[slice]) -> torch.Tensor:
        received = sent.new_empty(group.size() * len(sent), sent.shape[1])
        for pending, span in zip(transfers, spans if sent.numel() else [], strict=False):
            places = list(_by_rank(received, group.size())[:, span])
            pending.append(dist.all_gather(places, sent[span].contiguous(), group, async_op=True))
        return received

    if not isinstance(own, Float8Tensor):
        return start(own, chunks), transfers
    scale = own.scale
    if not own._grid.axes[0].is_whole:
        scale = formats.stored(start(formats.movable(scale), [slice(None)]), scale.dtype)
    codes = start(own.qdata.view(torch.uint8), chunks).view(own.qdata.dtype)
    return own._like(codes, scale, own._grid.unshared()), transfers


def _start_reduce_scatter(partial: torch.Tensor, group: "dist.ProcessGroup") -> tuple[torch.Tensor, list["dist.Work"]]:
    total = partial.new_empty(len(partial) // group.size(), partial.shape[1])
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)  # Renamed in later torch.
    return total, [reduce_scatter(total, partial, group=group, async_op=True)] if total.numel() else []


def _wait(transfers: list["dist.Work"]) -> None:
    for transfer in transfers:
        transfer.wait()


def _joined(pieces: list[torch.Tensor], dim: int) -> torch.Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
