"""torch.distributed.checkpoint, loaded on another number of ranks than it was saved on."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parallel_cases import assert_identical, assert_near, assert_same_weights, mlp, on_worlds, parallelized
from support import each_granularity
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh

from f8sub import Float8DynamicConfig, PerBlock, PerRow, PerTensor, quantize_

BLOCKS = PerBlock([128, 128])
on_three_ranks = on_worlds(("gloo", "cpu", 3))


def quantized_mlp(device, granularity, mesh=None, factor=1, hidden=601):
    model = mlp("cpu", hidden).to(device)
    for parameter in model.parameters():
        parameter.data.mul_(factor)
    if mesh is not None:
        parallelized(model, mesh)
    quantize_(model, Float8DynamicConfig(granularity))
    return model


def load(model, folder, mesh=None):
    state = model.state_dict()
    dcp.load(state, checkpoint_id=folder, process_group=mesh and mesh.get_group(), no_dist=mesh is None)
    return model


def first_two(mesh):
    """None on the third rank."""
    group = dist.new_group([0, 1])
    return DeviceMesh.from_group(group, mesh.device_type) if mesh.get_local_rank() < 2 else None


@pytest.mark.slow
@on_three_ranks
@each_granularity
@pytest.mark.parametrize("hidden", [601, 4], ids=["uneven", "empty shard"])
def test_three_ranks_to_two_and_back(mesh, granularity, hidden, tmp_path):
    whole = quantized_mlp("cpu", granularity, hidden=hidden)
    dcp.save(quantized_mlp("cpu", granularity, mesh, hidden=hidden).state_dict(), checkpoint_id=tmp_path / "three")

    def loaded(mesh, folder):
        return load(quantized_mlp("meta", granularity, mesh, hidden=hidden).to_empty(device="cpu"), folder, mesh)

    if (pair := first_two(mesh)) is not None:
        model = loaded(pair, tmp_path / "three")
        assert_same_weights(model, whole)
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "two", process_group=pair.get_group())
    dist.barrier()
    assert_same_weights(loaded(mesh, tmp_path / "two"), whole)


@pytest.mark.mostly_slow(quick=1)
@each_granularity
def test_all_ranks_to_one_process_and_back(mesh, granularity, tmp_path):
    device = mesh.device_type
    whole, own_folder = quantized_mlp(device, granularity), tmp_path / str(dist.get_rank())
    dcp.save(quantized_mlp(device, granularity, mesh).state_dict(), checkpoint_id=tmp_path / "all")
    single = load(quantized_mlp("meta", granularity).to_empty(device=device), tmp_path / "all")
    for index in 0, 2:
        assert_identical(single[index].weight, whole[index].weight)
    dcp.save(single.state_dict(), checkpoint_id=own_folder, no_dist=True)
    assert_same_weights(load(quantized_mlp(device, granularity, mesh, factor=3), own_folder, mesh), whole)


@pytest.mark.slow
@on_three_ranks
@pytest.mark.parametrize("granularity", [PerTensor(), PerRow(), BLOCKS], ids=["tensor", "row", "block"])
def test_loading_over_other_weights(mesh, granularity, tmp_path):
    """A piece that covers part of a block cannot change its scale."""
    whole = quantized_mlp("cpu", granularity)
    dcp.save(quantized_mlp("cpu", granularity, mesh).state_dict(), checkpoint_id=tmp_path)
    assert_same_weights(load(quantized_mlp("cpu", granularity, mesh, factor=3), tmp_path, mesh), whole)
    if (pair := first_two(mesh)) is not None:
        assert_same_weights(load(quantized_mlp("cpu", granularity, pair), tmp_path, pair), whole)
        model = quantized_mlp("cpu", granularity, pair, factor=3)
        with pytest.raises(CheckpointException, match="Cannot write exactly"):
            load(model, tmp_path, pair)
        assert_same_weights(load(model.to_empty(device="cpu"), tmp_path, pair), whole)


@pytest.mark.slow
@on_three_ranks
def test_a_meta_model_that_is_quantized_first_needs_no_source_rank(mesh, tmp_path):
    """torch skips the scatter of a meta tensor, and leaves every rank with the grid of the first."""
    whole = quantized_mlp("cpu", BLOCKS)
    dcp.save(whole.state_dict(), checkpoint_id=tmp_path)
    model = parallelized(quantized_mlp("meta", BLOCKS), mesh, src_data_rank=None)
    assert_same_weights(load(model.to_empty(device="cpu"), tmp_path, mesh), whole)
    with pytest.raises(CheckpointException, match="Cannot write exactly"):
        load(parallelized(quantized_mlp("meta", BLOCKS), mesh).to_empty(device="cpu"), tmp_path, mesh)


@on_three_ranks
def test_a_float8_checkpoint_into_a_dense_model(mesh, tmp_path):
    whole = quantized_mlp("cpu", BLOCKS)
    dcp.save(quantized_mlp("cpu", BLOCKS, mesh).state_dict(), checkpoint_id=tmp_path)
    assert_near(load(mlp("cpu", 601), tmp_path)[2].weight, whole[2].weight.dequantize(), 0)


@on_three_ranks
def test_async_save_is_refused(mesh, tmp_path):
    """It stages a tensor through its data pointer."""
    with pytest.raises(RuntimeError, match="Float8Tensor"):
        dcp.async_save(quantized_mlp("cpu", BLOCKS, mesh).state_dict(), checkpoint_id=tmp_path).result()


@pytest.mark.slow
@on_three_ranks
@each_granularity
def test_full_state_dicts(mesh, granularity):
    whole, options = quantized_mlp("cpu", granularity), StateDictOptions(full_state_dict=True)
    state = get_model_state_dict(quantized_mlp("cpu", granularity, mesh), options=options)
    assert_identical(state["2.weight"], whole[2].weight)
    model = quantized_mlp("cpu", granularity, mesh, factor=3)
    with torch.no_grad():
        set_model_state_dict(model, state, options=options)
    assert_same_weights(model, whole)
