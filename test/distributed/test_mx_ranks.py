"""MX weights and activations, and static scales for each expert, across ranks."""

import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from parallel_cases import (
    QUANTIZATION_NOISE,
    assert_identical,
    assert_is_shard_of,
    assert_near,
    assert_same_weights,
    each_order,
    mine,
    mlp,
    on_several_ranks,
    parallelized,
    prepared,
)
from support import assert_exact, uneven
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from f8sub import Float8StaticConfig, Float8Tensor, MXFP8Config, PerBlock, quantize_
from f8sub.parallel import all_gather_matmul, matmul_reduce_scatter

FLOOR = MXFP8Config(mx_rule="floor")
PLACEMENTS = [Shard(0), Shard(1), Replicate()]


def mx(values, activation=None):
    return Float8Tensor.from_hp(values, PerBlock([1, 32]), activation=activation, mx_rule="floor")


@pytest.mark.mostly_slow(quick=1)
@on_several_ranks
def test_redistribute(mesh):
    for shape, (old, new) in itertools.product([(31, 257), (4, 4)], itertools.permutations(PLACEMENTS, 2)):
        values = uneven(*shape, block=8, device=mesh.device_type)
        values[-2:] *= 1e-37  # Byte 0 with codes under it, which is not padding.
        whole = mx(values, FLOOR.activation)
        assert_is_shard_of(distribute_tensor(whole, mesh, [old]).redistribute(placements=[new]), whole)


@on_several_ranks
@pytest.mark.parametrize("rows", [0, 12, 3078])
def test_the_parallel_products(mesh, rows):
    x, values, bias = (t.to(mesh.device_type) for t in (uneven(rows, 200, block=2), uneven(61, 200), torch.randn(61)))
    weight, group = mx(values, FLOOR.activation), mesh.get_group()
    expected = F.linear(x, weight, bias)
    for own in mine(x, 0, mesh), mx(mine(x, 0, mesh)):
        out, gathered = all_gather_matmul(own, mine(weight, 0, mesh), mine(bias, 0, mesh), group)
        assert_near(out, mine(expected, 1, mesh), 2e-3)
        assert_identical(gathered, mx(x))
    out = matmul_reduce_scatter(mine(x, 1, mesh), mine(weight, 1, mesh), bias, group)
    assert_near(out, mine(expected, 0, mesh), QUANTIZATION_NOISE)


@on_several_ranks
@each_order
@torch.no_grad()
def test_a_sharded_model_has_the_whole_ones_weights(mesh, order):
    whole, x = mlp(mesh.device_type), uneven(6, 200, device=mesh.device_type)
    quantize_(whole, FLOOR)
    model = prepared(mlp(mesh.device_type), FLOOR, order, lambda model: parallelized(model, mesh))
    assert_same_weights(model, whole)
    assert_near(model(x), whole(x), QUANTIZATION_NOISE)


@on_several_ranks
def test_a_checkpoint_of_shards_fills_one_process(mesh, tmp_path):
    device = mesh.device_type
    whole, sharded, single = mlp(device), parallelized(mlp(device), mesh), mlp("cpu").to("meta")
    for model in whole, sharded, single:
        quantize_(model, FLOOR)
    dcp.save(sharded.state_dict(), checkpoint_id=tmp_path)
    dcp.load(single.to_empty(device=device).state_dict(), checkpoint_id=tmp_path, no_dist=True)
    for index in 0, 2:
        assert_identical(single[index].weight, whole[index].weight)


@on_several_ranks
def test_each_expert_takes_its_static_scale_along(mesh):
    plain = Float8Tensor.from_hp(uneven(5, 14, 40, device=mesh.device_type))
    static = {"activation": Float8StaticConfig().activation, "activation_scale": torch.rand(5, 1).to(plain.device)}
    whole = Float8Tensor(plain.qdata, plain.scale, plain.block_size, **static)
    for dim in range(3):
        weight = distribute_tensor(whole, mesh, [Shard(dim)])
        assert_is_shard_of(weight, whole)
        assert_exact(weight.to_local().activation_scale, mine(whole, dim, mesh).activation_scale)
        assert_exact(weight.full_tensor().activation_scale, whole.activation_scale)
