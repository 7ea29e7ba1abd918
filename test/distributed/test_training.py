"""Training on several ranks: the sequence-parallel layers, DDP and FSDP."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parallel_cases import on_worlds
from support import assert_exact, relative_error, uneven
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import f8sub
from f8sub.parallel import shard
from f8sub.tensor import ranks
from f8sub.training import ColumnParallelLinear, Float8Linear, RowParallelLinear, TrainingRecipe, convert_

each_recipe = pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "mxfp8"])
each_kind = pytest.mark.parametrize("kind", ["column", "row"])
on_two_ranks = on_worlds(("gloo", "cpu", 2))


def step(layer, x, grad, input_grad=True):
    x = x.detach().requires_grad_(input_grad)
    layer.zero_grad()
    out = layer(x).mul_(1)
    out.backward(grad.to(out.dtype))
    return [out.detach(), x.grad, layer.weight.grad, layer.bias.grad]


def split_case(mesh, kind, recipe):
    """The whole dense layer with its x and gradient; the same for this rank; and what cuts whole results likewise."""
    dense = nn.Linear(100, 76, device=mesh.device_type)
    x, grad = (uneven(26, 3, width, block=4, device=mesh.device_type) for width in (100, 76))
    dims = (-1, 0, 0, 0) if kind == "column" else (0, -1, 1, None)

    def cut(whole):
        place = mesh.get_local_rank(), mesh.size()
        return [t if dim is None else shard(t, dim, *place) for t, dim in zip(whole, dims, strict=True)]

    own_grad, own_x, weight, bias = cut([grad, x, dense.weight, dense.bias])
    layer_class = ColumnParallelLinear if kind == "column" else RowParallelLinear
    layer = layer_class(*weight.shape[::-1], device=mesh.device_type, recipe=recipe)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return (dense, x, grad), (layer, own_x, own_grad), cut


def errors(actual, expected):
    return [relative_error(*pair) for pair in zip(actual, expected, strict=True)]


@on_worlds(("gloo", "cpu", 2), ("nccl", "cuda", 1))
@each_kind
@each_recipe
def test_results_are_near_the_whole_dense_layers(mesh, kind, scaling):
    whole, own, cut = split_case(mesh, kind, scaling)
    *products, bias = errors(step(*own), cut(step(*whole)))
    assert all(0.01 < error < 0.09 for error in products) and bias < 1e-5, (products, bias)


@on_two_ranks
@each_kind
def test_with_equal_scales_the_results_are_one_processes(mesh, kind):
    whole, own, cut = split_case(mesh, kind, "tensorwise")
    for layer, x, grad in whole, own:
        for tensor, bound in (layer.weight.data, 0.05), (x, 1), (grad, 1):
            tensor.clamp_(-bound, bound)
    convert_(whole[0], min_features=0)
    assert max(errors(step(*own), cut(step(*whole)))) < 1e-5


@on_two_ranks
@each_recipe
@pytest.mark.parametrize(("kind", "gathered"), [("column", [[(13 * 3, 100)], []]), ("row", [[], [(13 * 3, 76)]])])
def test_a_step_gathers_one_matrix_once_and_in_float8(mesh, scaling, kind, gathered):
    layer, x, grad = split_case(mesh, kind, scaling)[1]

    def matrices(spy):
        sent = [call.args[1] for call in spy.call_args_list if call.args[1].numel() > 1000]
        assert all(matrix.element_size() == 1 for matrix in sent)
        return [tuple(matrix.shape) for matrix in sent]

    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as in_forward:
        out = layer(x.requires_grad_())
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as in_backward:
        out.backward(grad)
    assert [matrices(in_forward), matrices(in_backward)] == gathered


@on_two_ranks
@each_kind
def test_options_frozen_inputs_and_autocast(mesh, kind):
    whole, (layer, x, grad), cut = split_case(mesh, kind, TrainingRecipe("rowwise", use_main_grad=True))
    expected = cut(step(*whole))
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    assert step(layer, x, grad)[2] is None and step(layer, x, grad, input_grad=False)[1] is None
    assert relative_error(layer.weight.main_grad / 2, expected[2]) < 0.09

    layer.recipe = TrainingRecipe("rowwise", stochastic_rounding=True)
    assert max(errors(step(layer, x, grad), expected)) < 0.09
    layer.recipe = TrainingRecipe("rowwise")
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x.requires_grad_())
    out.backward(grad.bfloat16())
    assert out.dtype == torch.bfloat16 and max(errors([out, x.grad], expected[:2])) < 0.09
    layer.weight.requires_grad_(False)
    assert relative_error(step(layer, x, grad)[1], expected[1]) < 0.09


@on_two_ranks
@each_kind
def test_eval_mode_is_dense_and_quantize_keeps_the_collective(mesh, kind):
    whole, (layer, x, grad), cut = split_case(mesh, kind, "tensorwise")
    expected = cut(step(*whole))
    assert max(errors(step(layer.eval(), x, grad), expected)) < 1e-5
    with pytest.raises(ValueError, match="needs a plain nn.Linear"):
        f8sub.quantize_(layer, f8sub.Float8SchemeConfig(f8sub.Float8Spec(symmetric=False)))
    f8sub.quantize_(layer, f8sub.Float8DynamicConfig())
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    with torch.no_grad():
        assert 0.01 < relative_error(torch.load(file, weights_only=False)(x), expected[0]) < 0.06


@on_two_ranks
@each_kind
def test_a_wrong_input_on_one_rank_is_an_error_on_all(mesh, kind):
    layer, x, _ = split_case(mesh, kind, "rowwise")[1]
    with pytest.raises(ValueError, match=r"the shapes must be.*\(on rank 1\)"):
        layer(x[..., 1:] if mesh.get_local_rank() else x)


def own_batch(mesh):
    torch.manual_seed(1 + mesh.get_local_rank())
    return torch.randn(20, 48, device=mesh.device_type)


@on_two_ranks
def test_a_fresh_row_layer_has_one_bias_and_its_copy_shares_the_group(mesh):
    x, layer = own_batch(mesh), RowParallelLinear(48, 8, group=mesh.get_group())
    assert_exact(*ranks.gather_stacked(layer.bias.detach(), layer.group))
    twin = copy.deepcopy(layer)
    assert twin.group is layer.group and twin.weight is not layer.weight
    assert_exact(twin(x), layer(x))


@pytest.mark.slow
@on_two_ranks
@pytest.mark.parametrize("wrapper", ["ddp", "compiled ddp", "fsdp"])
def test_data_parallel_gradients_are_the_mean_of_each_ranks(mesh, wrapper):
    alone = nn.Sequential(Float8Linear(48, 64), nn.ReLU(), Float8Linear(64, 32, recipe="rowwise"))
    model, x = copy.deepcopy(alone), own_batch(mesh)
    if wrapper == "fsdp":
        for module in model[0], model[2], model:
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model)
        model = torch.compile(model, backend="aot_eager") if wrapper == "compiled ddp" else model
    for each in [model, alone] * 2:
        each(x).square().sum().backward()
    for shared, own in zip(model.parameters(), alone.parameters(), strict=True):
        actual = shared.grad.full_tensor() if wrapper == "fsdp" else shared.grad
        assert relative_error(actual, ranks.gather_stacked(own.grad, mesh.get_group()).mean(0)) < 1e-6


@on_two_ranks
def test_what_would_lose_gradients_is_refused(mesh):
    layer = Float8Linear(48, 32, recipe=TrainingRecipe(use_main_grad=True))
    layer.weight.main_grad = torch.zeros(32, 48)
    with pytest.raises(RuntimeError, match="would miss main_grad"):
        DistributedDataParallel(layer)(own_batch(mesh))
    outer = nn.Sequential(layer)
    outer.forward = lambda x: checkpoint(layer, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="would miss main_grad"):
        DistributedDataParallel(outer)(own_batch(mesh).requires_grad_())
    assert_exact(layer.weight.main_grad, torch.zeros(32, 48))
    with pytest.raises(TypeError, match="is a DTensor; for tensor parallelism"):
        parallelize_module(Float8Linear(48, 32), mesh, ColwiseParallel())(own_batch(mesh))
    report = convert_(parallelize_module(nn.Linear(48, 32), mesh, ColwiseParallel()), min_features=0)
    assert report.skipped == {"Linear": "its weight is sharded; convert before sharding"}
