"""A Float8Tensor as a module's parameter."""

import copy

import pytest
import torch
from chains import aliases
from support import assert_exact, each_granularity, quantized, uneven
from torch import nn

from f8sub import Float8DynamicConfig, Float8Tensor, PerBlock, PerRow, quantize_

BLOCKS = PerBlock([128, 128])


def dense_layer(dtype=torch.float32):
    layer = nn.Linear(200, 300, dtype=dtype)
    layer.weight.data = uneven(300, 200, dtype=dtype)
    return layer


def float8_layer(granularity=BLOCKS, dtype=torch.float32):
    layer = dense_layer(dtype)
    quantize_(layer, Float8DynamicConfig(granularity))
    return layer


def values(tensor):
    return tensor.dequantize(torch.float32).cpu()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_new_dtype_leaves_a_model_float8_inside(dtype, mode):
    layer = float8_layer()
    weight, before = layer.weight, values(layer.weight)
    with mode():
        layer.to(dtype)
    assert layer.weight is weight and isinstance(weight, nn.Parameter)
    assert (weight.dtype, weight.qdata.dtype, weight.scale.dtype) == (dtype, torch.float8_e4m3fn, torch.float32)
    assert_exact(values(weight), before)
    with torch.no_grad():
        assert layer(torch.ones(2, 200, dtype=dtype)).dtype == dtype
    assert layer.float().weight.dtype == torch.float32


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_converts_while_views_of_its_weight_are_alive(mode, device):
    layer = float8_layer()
    with mode():
        views = [layer.weight[70:], layer.weight.T, *layer.weight.chunk(2), layer.weight.data, layer.state_dict()]
    before = values(layer.weight)
    layer.half().to(device)
    assert (layer.weight.dtype, layer.weight.device.type) == (torch.float16, device.type)
    assert_exact(views[0], before[70:])


@pytest.mark.slow
def test_a_model_converts_after_it_was_compiled():
    torch.compiler.reset()
    layer, x = float8_layer(), uneven(3, 200)
    compiled = torch.compile(layer, fullgraph=True)
    with torch.no_grad():
        compiled(x)
        layer.half()
        assert_exact(compiled(x.half()), layer(x.half()))


def test_tied_weights_stay_tied():
    model = nn.Sequential(float8_layer(), float8_layer())
    model[1].weight = model[0].weight
    for converted in (model.half(), copy.deepcopy(model)):
        assert converted[0].weight is converted[1].weight


def test_to_copies_when_a_dense_tensor_would(device):
    weight = quantized(uneven(300, 200), BLOCKS)[70:].t()
    assert weight.to("cpu") is weight and weight.float() is weight
    for moved in (weight.to(device, copy=True), weight.to(device, torch.float16, non_blocking=True)):
        assert moved.device.type == moved.qdata.device.type == moved.scale.device.type == device.type
        assert not aliases(moved.qdata, weight.qdata) and not aliases(moved.scale, weight.scale)
        assert (moved.activation, moved.stride()) == (weight.activation, weight.stride())
        assert_exact(moved.cpu().float(), weight)
    moved = torch.ops.aten.to.dtype_layout(weight, dtype=torch.float16, layout=torch.strided, device=device)
    assert (moved.dtype, moved.device.type) == (torch.float16, device.type)


@pytest.mark.gpu
@each_granularity
def test_pinning(granularity):
    weight = quantized(uneven(300, 200), granularity)[70:]
    pinned = weight.pin_memory()
    assert pinned.is_pinned() and pinned.qdata.is_pinned() and pinned.scale.is_pinned() and not weight.is_pinned()
    assert_exact(pinned.to("cuda", non_blocking=True).cpu(), weight)


def test_a_fresh_tensor_is_not_pinned():
    assert not float8_layer().weight.is_pinned()


def test_share_memory():
    layer = float8_layer()
    before = values(layer.weight)
    assert not layer.weight.is_shared()
    layer.share_memory()
    assert layer.weight.is_shared() and layer.weight.qdata.is_shared() and layer.weight.scale.is_shared()
    assert_exact(layer.weight, before)


def test_deepcopy_is_an_independent_parameter():
    layer, x = float8_layer(), uneven(3, 200)
    layer.weight.output_dim = 0
    copied, expected = copy.deepcopy(layer), layer(x)
    layer.weight.zero_()
    assert isinstance(copied.weight, nn.Parameter) and copied.weight.output_dim == 0
    assert_exact(copied(x), expected)


def test_deepcopy_keeps_a_view_on_its_parent():
    weight = Float8Tensor.from_hp(uneven(300, 200), BLOCKS)
    parent, shard = copy.deepcopy([weight, weight[70:]])
    with pytest.raises(ValueError, match="refine"):
        shard.fill_(1e6)
    assert_exact(parent.fill_(7)[70:], shard)


def test_a_shallow_copy_aliases():
    weight = float8_layer().weight
    assert_exact(copy.copy(weight).fill_(7), weight)
    dense = weight.dequantize()
    pairs = [(weight, weight.clone()), (weight, dense), (dense, weight)]
    assert [torch._has_compatible_shallow_copy_type(*pair) for pair in pairs] == [True, False, False]


def test_assigning_data_takes_effect(device):
    layer, other = float8_layer(), float8_layer(PerRow(), torch.bfloat16).weight[:70].to(device)
    layer.weight.data = other
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device) == (other.shape, other.dtype, other.device)
    assert isinstance(layer.weight, nn.Parameter) and layer.weight.activation == other.activation
    assert_exact(layer.weight, other)
    layer.weight.data = layer.weight.data.cpu()
    assert layer.weight.is_cpu and layer.weight.qdata.is_cpu


def test_dense_data_is_quantized_into_new_memory():
    weight, dense = float8_layer().weight, uneven(300, 200, dtype=torch.bfloat16)
    old, before = weight.data, values(weight)
    weight.data = dense
    assert_exact(weight, Float8Tensor.from_hp(dense, BLOCKS))
    assert_exact(old, before)
    with pytest.raises(ValueError, match="same shape"):
        weight.data = dense[:5]


@each_granularity
@pytest.mark.parametrize("assign", [False, True])
def test_a_float8_state_dict_loads_into_a_float8_model(assign, granularity):
    source, target, x = float8_layer(granularity), float8_layer(granularity), uneven(3, 200)
    target.load_state_dict(source.state_dict(), assign=assign)
    assert_exact(target(x), source(x))
    assert aliases(target.weight.qdata, source.weight.qdata) == assign


@pytest.mark.parametrize("assign", [False, True])
def test_a_float8_state_dict_loads_into_a_dense_model(assign):
    source, target = float8_layer(), dense_layer()
    target.load_state_dict(source.state_dict(), assign=assign)
    assert isinstance(target.weight, Float8Tensor) == assign
    assert_exact(target.weight.detach(), source.weight)
    x = uneven(3, 200).requires_grad_()
    (gradient,) = torch.autograd.grad(target(x).sum(), x)
    torch.testing.assert_close(gradient[0], values(source.weight).sum(0), rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        shard = target.weight[70:]
    assert target.half().weight.dtype != shard.dtype


@pytest.mark.parametrize("assign", [False, True])
def test_a_dense_state_dict_loads_into_a_float8_model(assign):
    source, target = dense_layer(torch.bfloat16), float8_layer(dtype=torch.bfloat16)
    target.load_state_dict(source.state_dict(), assign=assign)
    assert isinstance(target.weight, Float8Tensor) != assign
    assert_exact(target.weight, source.weight.detach() if assign else Float8Tensor.from_hp(source.weight, BLOCKS))


def test_a_state_dict_on_a_grid_that_does_not_fit_is_refused():
    with pytest.raises(RuntimeError, match="refine"):
        float8_layer(BLOCKS).load_state_dict(float8_layer(PerRow()).state_dict())


@each_granularity
def test_a_model_quantized_on_meta_is_filled_later(granularity, device):
    source = float8_layer(granularity)
    with torch.device("meta"):
        layer = nn.Linear(200, 300)
    quantize_(layer, Float8DynamicConfig(granularity))
    assert copy.deepcopy(layer).weight[70:].dequantize().is_meta
    layer.to_empty(device=device)
    assert not layer.weight.scale.any()
    layer.load_state_dict(source.state_dict())
    assert_exact(layer.weight.cpu(), source.weight)
    assert layer.to("meta").weight.scale.is_meta


def test_quantizing_twice_changes_nothing():
    layer = float8_layer()
    weight = layer.weight
    assert "already" in str(quantize_(layer, Float8DynamicConfig(PerRow())))
    assert layer.weight is weight


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_safetensors_is_refused_with_the_way_out(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    with pytest.raises(RuntimeError, match=r"torch\.save.*dequantize_"):
        safetensors.save_file(float8_layer().state_dict(), tmp_path / "model.safetensors")
