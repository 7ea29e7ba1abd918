"""Float8Tensors inside DTensors: distributing, gathering and redistributing."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parallel_cases import assert_identical, assert_is_shard_of, is_last, mine, on_several_ranks
from support import assert_exact, each_granularity, quantized, static_weight, uneven
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from f8sub import Float8Tensor, PerBlock, PerRow, PerTensor

BLOCKS = PerBlock([128, 128])
PLACEMENTS = [Shard(0), Shard(1), Replicate()]
SHAPES = {"aligned": (768, 768), "cut": (300, 420), "uneven": (301, 257), "empty shard": (4, 4)}


def weight_on(mesh, granularity, *shape):
    return quantized(uneven(*shape, device=mesh.device_type), granularity)


@pytest.mark.mostly_slow(quick=1)
@each_granularity
@pytest.mark.parametrize("source", [0, None])
def test_distribute_and_gather(mesh, granularity, source):
    for shape, placement in itertools.product(SHAPES.values(), PLACEMENTS):
        whole = weight_on(mesh, granularity, *shape)
        assert_is_shard_of(distribute_tensor(whole.clone(), mesh, [placement], src_data_rank=source), whole)


@pytest.mark.mostly_slow(quick=3)
@each_granularity
def test_only_the_source_needs_the_values(mesh, granularity):
    for placement in PLACEMENTS:
        whole, other = (weight_on(mesh, granularity, 301, 257) for _ in range(2))
        held = whole.clone() if is_last(mesh) else other
        assert_is_shard_of(distribute_tensor(held, mesh, [placement], src_data_rank=mesh.size() - 1), whole)


@pytest.mark.mostly_slow(quick=2)
@each_granularity
def test_single_rows_and_columns(mesh, granularity):
    for shape, dim in itertools.product([(1, 300), (300, 1), (2, 300)], (0, 1)):
        whole = weight_on(mesh, granularity, *shape)
        assert_exact(distribute_tensor(whole, mesh, [Shard(dim)]).full_tensor(), whole)


@pytest.mark.mostly_slow(quick=3)
@each_granularity
def test_expert_weights(mesh, granularity):
    whole = weight_on(mesh, granularity, 4, 150, 260)
    for dim in range(3):
        assert_is_shard_of(distribute_tensor(whole, mesh, [Shard(dim)]), whole)


@pytest.mark.slow
@each_granularity
def test_redistribute(mesh, granularity):
    for shape, (old, new) in itertools.product(SHAPES.values(), itertools.permutations(PLACEMENTS, 2)):
        whole = weight_on(mesh, granularity, *shape)
        assert_is_shard_of(distribute_tensor(whole, mesh, [old]).redistribute(placements=[new]), whole)


@each_granularity
def test_the_op_that_changes_the_sharded_dimension_on_a_gpu(mesh, granularity):
    whole = weight_on(mesh, granularity, 300, 420)
    for old, new in (0, 1), (1, 0):
        moved = torch.ops._dtensor.shard_dim_alltoall(mine(whole, old, mesh), old, new, mesh.get_group().group_name)
        assert_identical(moved, mine(whole, new, mesh))


@pytest.mark.slow
@each_granularity
def test_two_dimensional_meshes(square_mesh, granularity):
    for placements in itertools.product(PLACEMENTS, repeat=2):
        whole, other = (weight_on(square_mesh, granularity, 301, 421) for _ in range(2))
        held = whole.clone() if dist.get_rank() == 0 else other
        assert_is_shard_of(distribute_tensor(held, square_mesh, placements), whole)


@each_granularity
def test_shards_that_were_quantized_apart_gather_exactly(mesh, granularity):
    parts = [quantized(uneven(100, 200, device=mesh.device_type) * 4**rank, granularity) for rank in range(mesh.size())]
    for dim in 0, 1:
        gathered = DTensor.from_local(parts[mesh.get_local_rank()], mesh, [Shard(dim)]).full_tensor()
        assert_exact(gathered, torch.cat([part.dequantize() for part in parts], dim))


def test_under_inference_mode(mesh):
    whole = weight_on(mesh, BLOCKS, 301, 257)
    with torch.inference_mode():
        for placement in PLACEMENTS:
            assert_is_shard_of(distribute_tensor(whole.clone(), mesh, [placement]), whole)


def test_a_nan_stays_in_its_block(mesh):
    dense = uneven(301, 420, device=mesh.device_type)
    dense[150, 200] = torch.nan
    whole = quantized(dense, BLOCKS)
    for dim in 0, 1:
        assert_exact(distribute_tensor(whole, mesh, [Shard(dim)]).full_tensor(), whole)


@on_several_ranks
def test_ranks_that_disagree_all_raise(mesh):
    odd_ones = {
        "the shape": weight_on(mesh, PerRow(), 12, 32),
        "the float8 format": quantized(
            uneven(6, 32, device=mesh.device_type), PerRow(), weight_dtype=torch.float8_e5m2
        ),
        "the activation spec": weight_on(mesh, PerTensor(), 6, 32),
    }
    usual = weight_on(mesh, PerRow(), 6, 32)
    for (fact, odd), placement in itertools.product(odd_ones.items(), PLACEMENTS):
        with pytest.raises(ValueError, match=f"ranks disagree on {fact}"):
            distribute_tensor(odd if is_last(mesh) else usual, mesh, [placement])


@on_several_ranks
def test_receiving_into_a_view_is_exact_or_refused_on_all_ranks(mesh):
    sent, parent = (weight_on(mesh, BLOCKS, 256, 128) for _ in range(2))
    before, is_root = parent.clone(), mesh.get_local_rank() == 0
    with pytest.raises(ValueError, match="refine"):
        dist.broadcast((sent if is_root else parent)[:64], src=0)
    assert_exact(parent, before)
    dist.broadcast((sent if is_root else parent)[:128], src=0, async_op=True).wait()
    assert_exact(parent, before if is_root else torch.cat([sent[:128], before[128:]]))


def test_gathering_on_the_meta_device_is_refused(mesh):
    part = Float8Tensor.empty((8, 8), device="meta")
    with pytest.raises(NotImplementedError, match="must read each other's grids"):
        torch.ops._c10d_functional.all_gather_into_tensor(part, mesh.size(), mesh.get_group().group_name)


@each_granularity
def test_padding(granularity):
    weight = quantized(uneven(300, 300), granularity)[70:, 100:]
    assert_exact(F.pad(weight, (0, 200, 0, 3)), F.pad(weight.dequantize(), (0, 200, 0, 3)))
    for widths, value in ((1, 0), 0), ((0, -1), 0), ((0, 1), 1):
        with pytest.raises(NotImplementedError, match="dequantize"):
            F.pad(weight, widths, value=value)


def test_new_tensors_are_empty_or_refused():
    weight = quantized(uneven(8, 8), PerRow())
    assert_identical(weight.new_zeros(0, 8), weight[:0])
    with pytest.raises(NotImplementedError, match="torch.zeros"):
        weight.new_zeros(2, 8)


@pytest.mark.parametrize("group_size", [None, 64])
def test_a_static_scale_travels_with_its_shard(mesh, group_size):
    whole, other = (static_weight(301, 257, group_size).to(mesh.device_type) for _ in range(2))
    for placement in PLACEMENTS:
        held = whole.clone() if is_last(mesh) else other.clone()
        weight = distribute_tensor(held, mesh, [placement], src_data_rank=mesh.size() - 1)
        local, expected = weight.to_local(), mine(whole, placement.dim, mesh) if placement.is_shard() else whole
        x = uneven(3, local.shape[1], device=mesh.device_type)
        assert_exact(F.linear(x, local), F.linear(x, expected))
        if group_size and placement == Shard(1) and mesh.size() > 1:
            with pytest.raises(ValueError, match="static activation scale"):
                weight.full_tensor()
        else:
            assert_exact(weight.full_tensor().activation_scale, whole.activation_scale)
