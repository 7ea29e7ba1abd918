"""parallelize_module and quantize_, in either order."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torchao.quantization
from parallel_cases import (
    QUANTIZATION_NOISE,
    assert_is_shard_of,
    assert_near,
    assert_same_weights,
    each_order,
    is_last,
    linear,
    mine,
    mlp,
    on_several_ranks,
    on_two_ranks,
    on_worlds,
    parallelized,
    prepared,
)
from support import assert_exact, each_granularity, uneven
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from f8sub import Float8DynamicConfig, Float8WeightOnlyConfig, PerBlock, PerRow, PerTensor, dequantize_, quantize_

BLOCKS = PerBlock([128, 128])


def mlp_pair(mesh, config, order="shard first", **options):
    """A parallel model, and the same one in a single process."""
    whole = mlp(mesh.device_type, **options)
    quantize_(whole, config)
    return prepared(mlp(mesh.device_type, **options), config, order, lambda model: parallelized(model, mesh)), whole


def tokens(mesh, *leading, dtype=torch.float32):
    return uneven(*leading, 200, device=mesh.device_type, dtype=dtype)


def sharded_linear(layer, mesh, placements):
    layer = copy.deepcopy(layer)
    layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, placements, src_data_rank=None))
    return layer


@pytest.mark.mostly_slow(quick=1)
@each_granularity
@each_order
@pytest.mark.parametrize("hidden", [600, 601, 4], ids=["cut", "uneven", "empty shard"])
def test_mlp(mesh, granularity, order, hidden):
    model, whole = mlp_pair(mesh, Float8DynamicConfig(granularity), order, hidden=hidden, dtype=torch.bfloat16)
    assert_same_weights(model, whole)
    for mode, leading in itertools.product((torch.no_grad, torch.inference_mode), ((16,), (2, 9))):
        x = tokens(mesh, *leading, dtype=torch.bfloat16)
        with mode():
            assert_near(model(x), whole(x), QUANTIZATION_NOISE)


@pytest.mark.mostly_slow(quick=3)
@each_granularity
@each_order
def test_weight_only_output_and_input_gradient_differ_by_rounding_alone(mesh, granularity, order):
    model, whole = mlp_pair(mesh, Float8WeightOnlyConfig(granularity), order)
    x = tokens(mesh, 16).requires_grad_()
    bound = 1e-5 if mesh.device_type == "cpu" else 5e-3  # A GPU may multiply float32 as TF32.
    assert_near(model(x), whole(x), bound)
    assert_near(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (model, whole)), bound)


@pytest.mark.mostly_slow(quick=3)
@each_granularity
def test_parallelize_module_after_quantize_with_a_bias_and_full_tensor(mesh, granularity):
    """With the styles' defaults, and a source rank that alone has the weights."""
    config, device = Float8DynamicConfig(granularity), mesh.device_type
    whole, model = mlp(device), mlp(device)
    if mesh.get_local_rank() != 0:
        for parameter in model.parameters():
            parameter.data.mul_(-3)
    quantize_(whole, config)
    quantize_(model, config)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert_same_weights(model, whole)
    x = tokens(mesh, 16)
    assert_near(model(x), whole(x), QUANTIZATION_NOISE)
    assert_near(model(x * 0), whole(x * 0), QUANTIZATION_NOISE)
    assert_near(model[0](x), mine(whole[0](x), 1, mesh), 1e-5 if device == "cpu" else 2e-3)


@pytest.mark.mostly_slow(quick=1)
@each_granularity
@each_order
def test_llama(mesh, granularity, order):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 192, "intermediate_size": 420, "num_attention_heads": 6, "num_key_value_heads": 6}
    whole = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=96, num_hidden_layers=2, **sizes))
    for layer in whole.model.layers.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = uneven(*layer.weight.shape) / 200
    whole = whole.to(mesh.device_type).eval()
    styles = dict.fromkeys(["*.q_proj", "*.k_proj", "*.v_proj", "*.gate_proj", "*.up_proj"], ColwiseParallel())
    styles |= dict.fromkeys(["*.o_proj", "*.down_proj"], RowwiseParallel())
    plan = {f"model.layers.*.{name}": style for name, style in styles.items()}
    config = Float8DynamicConfig(granularity)
    model = prepared(copy.deepcopy(whole), config, order, lambda model: parallelize_module(model, mesh, plan))
    assert len(quantize_(whole, config).quantized) == 14
    assert_same_weights(model, whole)
    ids = torch.randint(96, (2, 12)).to(mesh.device_type)
    with torch.no_grad():
        assert_near(model(ids).logits, whole(ids).logits, QUANTIZATION_NOISE)


on_compiling_worlds = on_worlds(("gloo", "cpu", 2), ("nccl", "cuda", 1), ("gloo", "cuda", 2))


@pytest.mark.slow
@on_compiling_worlds
@torch.no_grad()
def test_compile(mesh):
    model, _ = mlp_pair(mesh, Float8DynamicConfig(BLOCKS), "quantize first")
    model[1] = nn.Identity()  # Inductor rounds GELU differently, which moves some activations to the next code.
    compiled = torch.compile(model, fullgraph=True)
    for count in 16, 24:
        x = tokens(mesh, count)
        assert_near(compiled(x), model(x), 1e-5)


@pytest.mark.slow
@on_compiling_worlds
@torch.no_grad()
def test_no_rank_or_model_gets_anothers_compiled_graph(mesh):
    """They differ only inside their DTensors, where the key of torch's cache does not look."""
    x = DTensor.from_local(tokens(mesh, 16), mesh, [Replicate()])
    compiled = torch.compile(lambda x, weight: x @ weight.t(), fullgraph=True)
    for config in Float8DynamicConfig(BLOCKS), Float8WeightOnlyConfig(BLOCKS):
        weight = mlp_pair(mesh, config)[0][0].weight
        for turn in range(mesh.size()):  # In turns, so that each finds what the last left in the cache.
            if turn == mesh.get_local_rank():
                assert_near(compiled(x, weight).to_local(), x.to_local() @ weight.to_local().t(), 1e-5)
            dist.barrier()


@on_worlds(("gloo", "cpu", 2))
def test_gathering_a_weight_inside_a_graph_is_refused(mesh):
    weight = mlp_pair(mesh, Float8DynamicConfig(BLOCKS))[0][0].weight
    with pytest.raises(Exception, match="Redistribute it outside the graph"):
        torch.compile(lambda weight: weight.full_tensor(), fullgraph=True, backend="aot_eager")(weight)


@each_granularity
def test_dequantize(mesh, granularity):
    model, whole = mlp_pair(mesh, Float8DynamicConfig(granularity), hidden=601)
    dequantize_(model)
    dequantize_(whole)
    for index in 0, 1:
        assert type(model[2 * index].weight.to_local()) is torch.Tensor
        assert_exact(model[2 * index].weight.to_local(), mine(whole[2 * index].weight, index, mesh))
    x = tokens(mesh, 16)
    assert_near(model(x), whole(x), 1e-5)


def test_copying_and_changing_the_dtype(mesh):
    model, whole = mlp_pair(mesh, Float8DynamicConfig(BLOCKS), "quantize first", hidden=601)
    assert_same_weights(copy.deepcopy(model), whole)
    assert_same_weights(model.half(), whole.half())


@pytest.mark.mostly_slow(quick=3)
@each_granularity
@pytest.mark.parametrize("dim", [0, 1])
def test_conv1d(mesh, granularity, dim):
    whole = pytest.importorskip("transformers.pytorch_utils").Conv1D(301, 420).to(mesh.device_type)
    whole.weight.data = uneven(420, 301, device=mesh.device_type)
    layer = sharded_linear(whole, mesh, [Shard(dim)])
    layer.bias = nn.Parameter(distribute_tensor(whole.bias.detach(), mesh, [Replicate()]))
    for each in layer, whole:
        quantize_(each, Float8DynamicConfig(granularity))
    assert_is_shard_of(layer.weight, whole.weight)
    assert layer.weight.to_local().stride(0) == 1
    assert_is_shard_of(distribute_tensor(whole.weight, mesh, [Shard(dim)]), whole.weight)
    x = uneven(16, 420, device=mesh.device_type)
    with torch.no_grad():
        out = layer(distribute_tensor(x, mesh, [Shard(1) if dim == 0 else Replicate()]))
    if out.placements[0].is_partial():
        assert_near(out.full_tensor(), whole(x), QUANTIZATION_NOISE)
    else:
        assert_near(out.to_local(), mine(whole(x), 1, mesh), QUANTIZATION_NOISE)


@pytest.mark.mostly_slow(quick=1)
@each_granularity
def test_two_dimensional_meshes(square_mesh, granularity):
    dense, config = linear(301, 421, "cpu"), Float8DynamicConfig(granularity)
    whole = copy.deepcopy(dense)
    quantize_(whole, config)
    for placements in itertools.product([Shard(0), Shard(1), Replicate()], repeat=2):
        layer = sharded_linear(dense, square_mesh, placements)
        quantize_(layer, config)
        assert_is_shard_of(layer.weight, whole.weight)


@pytest.mark.mostly_slow(quick=1)
@each_order
def test_built_under_inference_mode(mesh, order):
    with torch.inference_mode():
        model, whole = mlp_pair(mesh, Float8DynamicConfig(BLOCKS), order, hidden=601)
        assert_same_weights(model, whole)
        x = tokens(mesh, 16)
        assert_near(model(x), whole(x), QUANTIZATION_NOISE)


@on_worlds(("gloo", "cpu", 3))
@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
def test_embedding(mesh, style):
    whole, ids = nn.Embedding.from_pretrained(uneven(300, 420)), torch.randint(300, (2, 9))
    layer = parallelize_module(copy.deepcopy(whole), mesh, style(input_layouts=Replicate(), output_layouts=Replicate()))
    for each in layer, whole:
        quantize_(each, Float8WeightOnlyConfig(BLOCKS), lambda *_: True)
    assert_is_shard_of(layer.weight, whole.weight)
    assert_exact(layer(ids) + 0, whole(ids))


def test_other_blocks_and_formats(mesh):
    model, whole = mlp_pair(mesh, Float8WeightOnlyConfig(PerBlock([7, 48]), weight_dtype=torch.float8_e5m2))
    assert_same_weights(model, whole)


def test_torchao_quantize(mesh):
    config = Float8DynamicConfig(BLOCKS)
    model, whole = parallelized(mlp(mesh.device_type), mesh), mlp(mesh.device_type)
    torchao.quantization.quantize_(model, config)
    quantize_(whole, config)
    assert_same_weights(model, whole)


def test_the_report_counts_this_ranks_bytes(mesh):
    layer = sharded_linear(linear(600, 200, mesh.device_type), mesh, [Shard(0)])
    report, rows = quantize_(layer, Float8DynamicConfig(PerRow())), 600 // mesh.size()
    assert (report.bytes_before, report.bytes_after) == (rows * 800 + 2400, rows * 204 + 2400)


def assert_refused(model, message, config=None, filter_fn=None):
    before = list(model.parameters())
    with pytest.raises(ValueError, match=message):
        quantize_(model, config or Float8DynamicConfig(PerRow()), filter_fn)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


def test_a_nan_on_one_rank_is_an_error_on_all(mesh):
    model = parallelized(mlp(mesh.device_type), mesh)
    if is_last(mesh):
        model[2].weight.detach().to_local()[3, 5] = torch.nan
    where = f".*on rank {mesh.size() - 1}" if mesh.size() > 1 else ""
    assert_refused(model, f"Cannot quantize 2: its weight holds NaN{where}.*unchanged")


def test_a_nan_reaches_every_rank_of_a_two_dimensional_mesh(square_mesh):
    layer = sharded_linear(linear(8, 8, "cpu"), square_mesh, [Replicate(), Shard(1)])
    if dist.get_rank() == 3:
        layer.weight.detach().to_local()[0, 0] = torch.inf
    assert_refused(layer, r"NaN or infinity.*\(on rank 3\)\.")


@on_several_ranks
def test_ranks_that_disagree_all_raise(mesh):
    model = parallelized(mlp(mesh.device_type), mesh)
    assert_refused(model, "disagree on the config", Float8DynamicConfig(PerRow() if is_last(mesh) else PerTensor()))
    assert_refused(model, "disagree on the weight to quantize in 0", filter_fn=lambda *_: not is_last(mesh))


@on_two_ranks
def test_shardings_that_cannot_be_quantized(mesh):
    layer = linear(10, 8, mesh.device_type)
    dense = layer.weight.detach()
    layer.weight = nn.Parameter(DTensor.from_local(dense, mesh, [Partial()]))
    assert_refused(layer, "redistribute it to Shard or Replicate")
    own_cut = dense[3:] if is_last(mesh) else dense[:3]
    layer.weight = nn.Parameter(DTensor.from_local(own_cut, mesh, [Shard(0)], shape=dense.shape, stride=(8, 1)))
    assert_refused(layer, "cut it as torch.chunk does")


@on_worlds(("gloo", "cpu", 2))
def test_fsdp_is_refused(mesh):
    assert_refused(fully_shard(mlp("cpu"), mesh=mesh), "FSDP.*parallelize_module")
    model = mlp("cpu")
    quantize_(model, Float8DynamicConfig(PerRow()))
    with pytest.raises(NotImplementedError, match="no float8 meaning"):
        fully_shard(model, mesh=mesh)
