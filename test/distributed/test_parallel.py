"""f8sub.parallel: shard, all_gather_matmul and matmul_reduce_scatter."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from parallel_cases import (
    QUANTIZATION_NOISE,
    assert_near,
    is_last,
    mine,
    on_several_ranks,
    on_worlds,
)
from support import assert_exact, each_granularity, quantized, static_weight, uneven
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from f8sub import Float8DynamicConfig, Float8Tensor, PerBlock, PerRow, PerTensor
from f8sub.parallel import all_gather_matmul, matmul_reduce_scatter, shard

BLOCKS = PerBlock([128, 128])
LEADING = {"one chunk": (12,), "chunks": (3078,), "3-D": (6, 5), "3-D chunks": (6, 515), "no rows": (0,)}
each_leading = pytest.mark.parametrize("leading", LEADING.values(), ids=LEADING)


def operands(mesh, granularity, leading, n=301, k=200, dtype=torch.float32, **options):
    """Rows of x differ in size, so that a scale from the wrong rank or chunk shows."""
    x = uneven(*leading, k, block=2) if all(leading) else torch.zeros(*leading, k)
    x, weight, bias = (t.to(mesh.device_type, dtype) for t in (x, uneven(n, k), 10 * torch.randn(n)))
    return x, quantized(weight, granularity, **options), bias


def rounding(mesh):
    """How much the same codes' products may differ: tensor cores keep about 14 bits, and tiles vary with the shape."""
    return 1e-5 if mesh.device_type == "cpu" else 2e-3


def summed_partials(x, weight, bias, mesh):
    pairs = ([shard(t, -1, rank, mesh.size()) for t in (x, weight)] for rank in range(mesh.size()))
    return mine(sum(F.linear(*pair) for pair in pairs) + bias, 0, mesh)


def gather_matmul(x, weight, bias, mesh):
    return all_gather_matmul(mine(x, 0, mesh), mine(weight, 0, mesh), mine(bias, 0, mesh), mesh.get_group())


def matmul_scatter(x, weight, bias, mesh):
    return matmul_reduce_scatter(mine(x, -1, mesh), mine(weight, 1, mesh), bias, mesh.get_group())


class Traffic(TorchDispatchMode):
    """The collectives that reach torch's dispatcher, with the bytes that this rank puts in, and the products."""

    def __init__(self):
        super().__init__()
        self.events, self.bytes_sent = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.bytes_sent += sum(tensor.nbytes for tensor in tree_leaves(args[1]))
            is_blocking = any(argument is False for argument in args)  # async_op is their only flag.
            self.events.append("exchange" if is_blocking else "start")
        elif op.namespace == "f8sub":
            self.events.append("multiply")
        return op(*args, **kwargs or {})


@each_granularity
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize(("size", "lengths"), [(600, [200] * 3), (301, [101, 101, 99]), (4, [2, 2, 0])])
def test_shard(granularity, dim, size, lengths):
    weight = quantized(uneven(size, size), granularity)
    for rank, expected in enumerate(weight.dequantize().split(lengths, dim)):
        part = shard(weight, dim, rank, 3)
        assert_exact(part, expected)
        assert_exact(shard(weight.dequantize(), dim, rank, 3), expected)
        assert part.activation == weight.activation
        assert part.qdata.untyped_storage().nbytes() == part.numel()


def test_bad_arguments_without_a_group():
    weight = quantized(uneven(8, 8), PerRow())
    for rank, world_size in (2, 2), (-1, 2), (0, 0), (0.0, 2):
        with pytest.raises(ValueError, match="0 ≤ rank < world_size"):
            shard(weight, 0, rank, world_size)
    with pytest.raises(IndexError, match="Dimension out of range"):
        shard(weight, 2, 0, 2)
    with pytest.raises(TypeError, match="not a Linear"):
        shard(torch.nn.Linear(8, 8), 0, 0, 2)
    with pytest.raises(RuntimeError, match="init_process_group"):
        all_gather_matmul(torch.ones(2, 8), weight)


@pytest.mark.mostly_slow(quick=7)
@each_granularity
@each_leading
def test_all_gather_matmul_is_the_product_of_one_process(mesh, granularity, leading):
    x, weight, bias = operands(mesh, granularity, leading)
    out, gathered = gather_matmul(x, weight, bias, mesh)
    assert_near(out, mine(F.linear(x, weight, bias), -1, mesh), rounding(mesh))
    expected = Float8Tensor.from_hp(x, Float8DynamicConfig(granularity).granularity[0])
    assert isinstance(gathered, Float8Tensor)
    assert_exact(gathered, expected)
    assert x.numel() == 0 or gathered.scale.shape == expected.scale.shape
    assert_near(F.linear(gathered, weight), F.linear(x, weight), rounding(mesh))


@pytest.mark.mostly_slow(quick=5)
@each_granularity
@each_leading
def test_matmul_reduce_scatter_sums_the_partial_products(mesh, granularity, leading):
    x, weight, bias = operands(mesh, granularity, leading, n=136, k=421)
    out = matmul_scatter(x, weight, bias, mesh)
    assert_near(out, summed_partials(x, weight, bias, mesh), rounding(mesh))
    assert_near(out, mine(F.linear(x, weight, bias), 0, mesh), QUANTIZATION_NOISE)


@each_granularity
@pytest.mark.parametrize("rows", [12, 3078])
def test_empty_shards(mesh, granularity, rows):
    x, weight, bias = operands(mesh, granularity, (rows,), n=1, k=1)
    assert_near(gather_matmul(x, weight, bias, mesh)[0], mine(F.linear(x, weight, bias), 1, mesh), rounding(mesh))
    assert_near(matmul_scatter(x, weight, bias, mesh), mine(F.linear(x, weight, bias), 0, mesh), rounding(mesh))


@pytest.mark.parametrize("rows", [12, 3078])
def test_weight_only_activations_stay_dense(mesh, rows):
    x, weight, bias = operands(mesh, BLOCKS, (rows,))
    weight = Float8Tensor.from_hp(weight.dequantize(), BLOCKS)
    out, gathered = gather_matmul(x, weight, bias, mesh)
    assert type(gathered) is torch.Tensor and torch.equal(gathered, x)
    assert_near(out, mine(F.linear(x, weight, bias), 1, mesh), rounding(mesh))
    assert_near(matmul_scatter(x, weight, bias, mesh), mine(F.linear(x, weight, bias), 0, mesh), rounding(mesh))


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize("granularity", [PerTensor(), PerRow(), PerBlock([1, 128])], ids=["tensor", "row", "block"])
def test_activations_that_are_already_float8(mesh, granularity):
    x, weight, bias = operands(mesh, PerRow(), (6, 515))
    x = Float8Tensor.from_hp(x, granularity)
    out, gathered = gather_matmul(x, weight, bias, mesh)
    assert_exact(gathered, x)
    assert_near(out, mine(F.linear(x, weight, bias), -1, mesh), rounding(mesh))
    assert_near(matmul_scatter(x, weight, bias, mesh), mine(F.linear(x, weight, bias), 0, mesh), rounding(mesh))


def test_gathered_activations_take_the_weights_offset_along_k(mesh):
    x, weight, bias = operands(mesh, BLOCKS, (12,), k=400)
    x, weight = x[:, 100:], weight[:, 100:]
    out, gathered = gather_matmul(x, weight, bias, mesh)
    assert gathered.block_offset == (0, 100)
    assert_near(out, mine(F.linear(x, weight, bias), 1, mesh), rounding(mesh))


@each_granularity
def test_activation_formats_and_bounds(mesh, granularity):
    options = {"activation_dtype": torch.float8_e5m2, "activation_value_lb": 1.0, "activation_value_ub": 4.0}
    x, weight, bias = operands(mesh, granularity, (12,), **options)
    out, gathered = gather_matmul(x, weight, bias, mesh)
    assert gathered.qdata.dtype == torch.float8_e5m2
    assert_near(out, mine(F.linear(x, weight, bias), 1, mesh), rounding(mesh))


@each_granularity
def test_a_nan_reaches_as_far_as_in_one_process(mesh, granularity):
    x, weight, bias = operands(mesh, granularity, (12,))
    x[-1, 0] = torch.nan
    out, _ = gather_matmul(x, weight, bias, mesh)
    assert out.isnan().any() and torch.equal(out.isnan(), mine(F.linear(x, weight, bias), 1, mesh).isnan())


@on_worlds(("gloo", "cpu", 2), ("gloo", "cuda", 2))
def test_partial_products_are_summed_before_rounding(mesh):
    """The first rank's product, 4096 + 1, is no bfloat16, and the second's cancels all but the 1."""
    x = torch.zeros(2, 128, dtype=torch.bfloat16, device=mesh.device_type)
    x[:, 0], x[:, 32], x[:, 64] = 4096, 1, -4096
    weight = Float8Tensor(torch.ones_like(x).to(torch.float8_e4m3fn), x.new_ones(2, 1).float(), (1, 128), x.dtype)
    assert_exact(matmul_scatter(x, weight, x.new_full((2,), 2), mesh), x.new_full((1, 2), 3))


def test_modes(mesh):
    x, weight, bias = operands(mesh, PerRow(), (12,), k=192)
    for mode in torch.inference_mode, lambda: torch.autocast(mesh.device_type, torch.bfloat16):
        with mode():
            expected = F.linear(x, weight, bias)
            assert_near(gather_matmul(x, weight, bias, mesh)[0], mine(expected, 1, mesh), 2**-8)
            assert_near(matmul_scatter(x, weight, bias, mesh), mine(expected, 0, mesh), QUANTIZATION_NOISE)


@pytest.mark.slow
def test_under_compile(mesh):
    x, weight, _ = operands(mesh, PerRow(), (12,))
    x, columns, rows = (
        mine(x, 0, mesh),
        mine(weight, 0, mesh),
        mine(quantized(weight.dequantize().t(), PerRow()), 1, mesh),
    )

    def block(x):
        return matmul_reduce_scatter(all_gather_matmul(x, columns)[0].relu(), rows)

    assert_exact(torch.compile(block, backend="aot_eager")(x), block(x))


def test_subgroups(square_mesh):
    row = square_mesh["second"]
    torch.manual_seed(square_mesh.get_local_rank("first"))
    x, weight, bias = operands(row, PerTensor(), (12,))
    assert_near(gather_matmul(x, weight, bias, row)[0], mine(F.linear(x, weight, bias), 1, row), rounding(row))
    assert_near(matmul_scatter(x, weight, bias, row), summed_partials(x, weight, bias, row), rounding(row))


@pytest.mark.parametrize(
    ("granularity", "scales"), [(PerTensor(), 1), (PerRow(), 1536), (BLOCKS, 1536 * 4)], ids=["tensor", "row", "block"]
)
def test_all_gather_matmul_sends_half_the_bytes_of_bfloat16(mesh, granularity, scales):
    x, weight, _ = operands(mesh, granularity, (1536,), n=16, k=512, dtype=torch.bfloat16)
    with Traffic() as traffic:
        all_gather_matmul(x, weight)
    assert traffic.bytes_sent == x.numel() + 4 * scales + 16, traffic.bytes_sent
    assert traffic.bytes_sent < 0.52 * x.nbytes


def test_transfers_are_under_way_during_products(mesh):
    x, weight, _ = operands(mesh, PerRow(), (4608,), n=16, k=32)
    with Traffic() as traffic:
        all_gather_matmul(x, weight)
    assert traffic.events == ["exchange"] + ["start"] * 5 + ["multiply"] * 4, traffic.events
    with Traffic() as traffic:
        matmul_reduce_scatter(x, weight)
    assert traffic.events == ["multiply", "exchange", "start"] + ["multiply", "start"] * 3, traffic.events


@pytest.mark.mostly_slow(quick=1)
@on_several_ranks
def test_one_ranks_mistake_is_an_error_on_all(mesh):
    x, weight, bias = operands(mesh, BLOCKS, (6,), n=8, k=256)
    whole = distribute_tensor(weight, mesh, [Shard(0)])
    both, gather, scatter = [all_gather_matmul, matmul_reduce_scatter], [all_gather_matmul], [matmul_reduce_scatter]
    other_offset = quantized(uneven(8, 320, device=x.device), BLOCKS)[:, 64:]
    mistakes = [
        (both, "disagree on the shape", (x.repeat(2, 1), weight, bias)),
        (both, "disagree on the shape", (x[:0], weight, bias)),
        (both, "disagree on the dtype", (x.half(), weight.half(), bias.half())),
        (both, "the dtypes differ", (x.half(), weight, bias)),
        (both, "the shapes must be", (x[:, 1:], weight, bias)),
        (both, "the shapes must be", (x[0], weight, bias)),
        (both, "the shapes must be", (x, weight, bias[1:])),
        (both, "must be a Float8Tensor", (x, weight.dequantize(), bias)),
        (both, "to_local", (x, whole, bias)),
        (both, "not a NoneType", (None, weight, bias)),
        (both, "move them to one device", (x.to("meta"), weight, bias)),
        (both, "no_grad", (x.clone().requires_grad_(), weight, bias)),
        (gather, "disagree on the activation spec", (x, quantized(weight.dequantize(), PerRow()), bias)),
        (gather, "disagree on the activations' grid", (x, other_offset, bias)),
        (scatter, "disagree on the shape", (x, weight[:4], bias[:4])),
        (scatter, "disagree on whether there is a bias", (x, weight, None)),
        (scatter, "cannot divide", (x[:5], weight, bias)),
    ]
    for functions, message, mistaken in mistakes:
        for function, culprit in itertools.product(functions, (0, mesh.size() - 1)):
            with pytest.raises(ValueError, match=message):
                function(*mistaken if mesh.get_local_rank() == culprit else (x, weight, bias))
    with pytest.raises(ValueError, match="cannot divide the first dimension of x, 5; pad it$"):
        matmul_reduce_scatter(x[:5], weight)
    with pytest.raises(ValueError, match="disagree on which operation"):
        both[is_last(mesh)](x, weight)
    with pytest.raises(TypeError, match="mesh.get_group"):
        all_gather_matmul(x, weight, None, mesh)
    assert_near(gather_matmul(x, weight, bias, mesh)[0], mine(F.linear(x, weight, bias), 1, mesh), rounding(mesh))


@on_worlds(("nccl", "cuda", 1))
def test_cuda_graph(mesh):
    x, weight, bias = operands(mesh, PerRow(), (16,), n=256, k=256, dtype=torch.bfloat16)

    def block():
        return matmul_reduce_scatter(all_gather_matmul(x, weight, bias)[0], weight, bias)

    block()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        out = block()
    x.mul_(3)
    graph.replay()
    assert_exact(out, block())


@pytest.mark.mostly_slow(quick=4)
@pytest.mark.parametrize("group_size", [None, 64])
@pytest.mark.parametrize("tokens", [12, 3078])
def test_static_scales(mesh, group_size, tokens):
    x, _, bias = operands(mesh, PerRow(), (tokens,))
    weight = static_weight(301, 200, group_size).to(x.device)
    expected = F.linear(x, weight, bias)
    assert_near(gather_matmul(x, weight, bias, mesh)[0], mine(expected, -1, mesh), rounding(mesh))
    assert_near(matmul_scatter(x, weight, bias, mesh), mine(expected, 0, mesh), rounding(mesh))


@on_several_ranks
def test_ranks_must_agree_on_a_static_scale(mesh):
    x, _, bias = operands(mesh, PerRow(), (12,))
    weight = static_weight(301, 200).to(x.device)
    weight.activation_scale.mul_(1 + is_last(mesh))
    with pytest.raises(ValueError, match="static activation scale"):
        gather_matmul(x, weight, bias, mesh)
