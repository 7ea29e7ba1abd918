"""Models and comparisons for tests that run on every rank. All ranks start from one seed."""

import socket

import pytest
import torch
from support import assert_exact, relative_error, uneven
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from f8sub import Float8Tensor, quantize_
from f8sub.parallel import shard

QUANTIZATION_NOISE = 0.06  # Two roundings of the same activations to e4m3 differ by about 4%.


def loopback_only():
    """Environment variables that keep the ranks' traffic on this machine."""
    name = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name, "NCCL_IB_DISABLE": "1"}


def on_worlds(*worlds):
    """For slow tests, and for those that need a second rank."""
    marks = {"cpu": (), "cuda": pytest.mark.gpu}
    params = [pytest.param(world, id="-".join(map(str, world)), marks=marks[world[1]]) for world in worlds]
    return pytest.mark.parametrize("mesh", params, indirect=True)


on_two_ranks = on_worlds(("gloo", "cpu", 2), ("gloo", "cuda", 2))
on_several_ranks = on_worlds(("gloo", "cpu", 2), ("gloo", "cpu", 3), ("gloo", "cuda", 2))


def is_last(mesh):
    return mesh.get_local_rank() == mesh.size() - 1


def mine(tensor, dim, mesh):
    return shard(tensor, dim, mesh.get_local_rank(), mesh.size())


def linear(n, k, device, dtype=torch.float32):
    layer = nn.Linear(k, n)
    layer.weight.data, layer.bias.data = uneven(n, k) / k**0.5, torch.randn(n)
    return layer.to(device, dtype)


def mlp(device, hidden=600, dtype=torch.float32):
    """Two or three shards of 600 all cut through blocks."""
    torch.manual_seed(1)
    return nn.Sequential(linear(hidden, 200, device, dtype), nn.GELU(), linear(136, hidden, device, dtype))


def parallelized(model, mesh, **options):
    """Activations stay DTensors between the layers: a local one cannot tell that it is an uneven shard."""
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel(input_layouts=Shard(-1))}
    return parallelize_module(model, mesh, plan, **options)


def prepared(model, config, order, parallelize):
    if order == "quantize first":
        quantize_(model, config)
    parallelize(model)
    quantize_(model, config)
    return model


each_order = pytest.mark.parametrize("order", ["quantize first", "shard first"])


def assert_identical(actual, expected):
    """The same codes and scales on the same grid."""
    assert isinstance(actual, Float8Tensor), type(actual)
    assert_exact(actual, expected)
    assert (actual.activation, actual.mx_rule) == (expected.activation, expected.mx_rule)
    assert torch.equal(actual.qdata.view(torch.uint8), expected.qdata.view(torch.uint8))
    if expected.numel():
        assert (actual.block_size, actual.block_offset) == (expected.block_size, expected.block_offset), repr(actual)
        assert_exact(actual.scale.float(), expected.scale.float())


def assert_is_shard_of(weight, whole):
    assert isinstance(weight, DTensor), type(weight)
    expected, mesh = whole, weight.device_mesh
    for mesh_dim, placement in enumerate(weight.placements):
        if placement.is_shard():
            expected = shard(expected, placement.dim, mesh.get_local_rank(mesh_dim), mesh.size(mesh_dim))
    assert_identical(weight.to_local(), expected)
    assert_identical(weight.full_tensor(), whole)


def assert_same_weights(model, whole_model):
    for name, whole in whole_model.named_parameters():
        if isinstance(whole, Float8Tensor):
            assert_is_shard_of(model.get_parameter(name), whole)


def assert_near(actual, expected, bound):
    assert actual.dtype == expected.dtype, (actual.dtype, expected.dtype)
    error = relative_error(actual, expected)
    assert error <= bound, error
