"""Products as users call them, with whichever backend is chosen. Most inputs here break some other float8 library."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_exact, each_granularity, quantized, relative_error, uneven
from torch import nn

import f8sub
from f8sub import Float8DynamicConfig, Float8MMConfig, Float8Tensor, PerBlock, PerRow, PerTensor, explain, quantize_

CAST_NOISE = 0.04  # Rounding one operand to e4m3 costs about 2.7%.
SAME_CODES = 5e-4  # Two ways to sum the same codes, with float32 output.

few_and_many_tokens = pytest.mark.parametrize("tokens", [3, 96])
each_mode = pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode], ids=["grad", "inference"])


@each_granularity
@few_and_many_tokens
def test_zero_rows_and_blocks_give_the_bias(device, granularity, tokens):
    dense, x, bias = uneven(384, 512, device=device), uneven(tokens, 512, device=device), uneven(384, device=device)
    dense[128:256] = 0
    x[1] = 0
    weight = quantized(dense, granularity)
    out = F.linear(x, weight, bias)
    assert out.isfinite().all()
    assert_exact(out[1], bias)
    assert_exact(out[:, 128:256], bias[128:256].expand(tokens, -1))
    assert_exact(F.linear(x * 0, quantized(dense * 0, granularity), bias), bias.expand(tokens, -1))


@each_mode
def test_every_calling_convention_adds_the_bias(device, mode):
    x, bias = uneven(5, 256, device=device), uneven(128, device=device) * 50
    weight = quantized(uneven(128, 256, device=device), PerRow())
    with mode():
        expected = F.linear(x, weight) + bias
        for out in (
            F.linear(x, weight, bias),
            F.linear(x, weight, bias=bias),
            F.linear(x, bias=bias, weight=weight),
            F.linear(input=x, weight=weight, bias=bias),
            F.linear(x, weight, bias[None]),
            F.linear(x, weight, bias.expand(5, -1)),
            F.linear(x, weight, bias, out=x.new_empty(0)),
            torch.ops.aten.linear(x, weight, bias),
            f8sub.linear(x, weight, bias=bias),
            torch.addmm(bias, x, weight.t()),
            bias.addmm(mat1=x, mat2=weight.T),
        ):
            assert relative_error(out, expected) < 1e-6


@each_mode
@each_granularity
def test_mm_addmm_and_matmul_are_as_for_a_dense_tensor(device, granularity, mode):
    x, addend = uneven(6, 256, device=device), uneven(6, 192, device=device) * 20
    weight = quantized(uneven(192, 256, device=device), granularity)
    product = F.linear(x, weight)
    with mode():
        for actual, expected in (
            (x @ weight.T, product),
            (torch.mm(x, weight.t()), product),
            (weight @ x.T, product.T),
            (torch.einsum("mk,nk->mn", x, weight), product),
            (torch.addmm(addend, x, weight.t(), alpha=0.5, beta=-2), 0.5 * product - 2 * addend),
            (torch.addmm(addend[0], x, weight.t(), alpha=3), 3 * product + addend[0]),
            (torch.addmm(addend * math.nan, x, weight.t(), beta=0), product),
            (torch.addmm(addend.T[:, :1], weight, x.T), product.T + addend.T[:, :1]),
            (addend.clone().addmm_(x, weight.t()), product + addend),
            (x[0] @ weight.T, F.linear(x[:1], weight)[0]),
            (weight @ x[0], F.linear(x[:1], weight)[0]),
            (weight[7] @ x[0], F.linear(x[:1], weight[7:8])[0, 0]),
        ):
            assert relative_error(actual, expected) < SAME_CODES
        for function, operands in (torch.mm, [x]), (torch.matmul, [x]), (torch.addmm, [addend * 0, x]):
            for out in torch.full_like(product, math.nan), x.new_empty(0):
                assert function(*operands, weight.t(), out=out) is out
                assert relative_error(out, product) < SAME_CODES


@each_mode
@each_granularity
@pytest.mark.parametrize("shape", [(256,), (2, 3, 256), (2, 1, 3, 256)], ids=str)
def test_leading_dimensions_contiguous_or_not(granularity, shape, mode):
    weight, bias = quantized(uneven(100, 256), granularity), torch.randn(100)
    for x in uneven(*shape), uneven(*shape[::-1]).permute(*reversed(range(len(shape)))):
        expected = F.linear(x.reshape(-1, 256), weight, bias).view(*shape[:-1], 100)
        with mode():
            assert relative_error(F.linear(x, weight, bias), expected) < 1e-6
            assert relative_error(x @ weight.T + bias, expected) < 1e-6


@each_mode
@each_granularity
def test_bmm_in_both_layouts(device, granularity, mode):
    x, dense = uneven(3, 5, 256, device=device, block=1), uneven(3, 144, 256, device=device)
    weight = quantized(dense, granularity)
    expected = torch.stack([F.linear(x[i], weight[i]) for i in range(3)])
    assert relative_error(expected, x @ weight.dequantize().mT) < CAST_NOISE
    with mode():
        assert relative_error(torch.bmm(x, weight.mT), expected) < SAME_CODES
        assert relative_error(torch.bmm(x, weight.mT.contiguous()), expected) < SAME_CODES
        assert relative_error(torch.bmm(weight, x.mT), expected.mT) < SAME_CODES
        assert relative_error(torch.baddbmm(expected, x, weight.mT, beta=2), 3 * expected) < SAME_CODES
        assert relative_error(torch.stack([x, x]) @ weight.mT, torch.stack([expected, expected])) < SAME_CODES


def test_a_weight_stored_k_by_n_casts_its_input_along_k():
    x, dense = uneven(2, 5, 96), uneven(2, 96, 40)
    stored = Float8Tensor.from_hp(dense, PerRow(1), activation=Float8DynamicConfig(PerRow()).activation)
    assert_exact(torch.bmm(x, stored), torch.bmm(x, quantized(dense.mT, PerRow()).mT))


@each_granularity
def test_both_operands_may_be_float8(device, granularity):
    weight = quantized(uneven(144, 256, device=device), granularity)
    x = Float8Tensor.from_hp(uneven(2, 4, 256, device=device, block=2), PerBlock([1, 128]))
    expected = x.dequantize().double() @ weight.dequantize().double().T
    assert relative_error(F.linear(x, weight), expected) < SAME_CODES
    assert relative_error(x @ weight.T, expected) < SAME_CODES
    assert relative_error(F.linear(x, weight.dequantize()), expected) < SAME_CODES


@each_granularity
@few_and_many_tokens
def test_float16_extremes_stay_finite(device, granularity, tokens):
    normal = torch.randn(tokens, 512, device=device)
    largest = torch.full_like(normal, 65504) * normal.sign()
    dense = torch.randn(128, 512, device=device)
    for x, values in (normal * 1e-6, dense * 100), (normal * 100, dense * 1e-6), (largest, dense * 1e-3):
        x, weight = x.half(), quantized(values.half(), granularity)
        assert relative_error(F.linear(x, weight), x.float() @ weight.dequantize(torch.float32).T) < CAST_NOISE
    assert_exact(quantized(largest.half(), granularity), largest.half())


@each_granularity
@few_and_many_tokens
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_number_spoils_its_own_scale_group_only(device, granularity, tokens, bad):
    x, weight = uneven(tokens, 512, device=device), quantized(uneven(128, 512, device=device), granularity)
    clean = F.linear(x, weight)
    x[1, 300] = bad
    out = F.linear(x, weight)
    assert not out[1].isfinite().any()
    if granularity == PerTensor():
        assert not out.isfinite().any()
    else:
        assert_exact(out[2:], clean[2:])


@each_granularity
def test_empty_operands(device, granularity):
    weight, bias = quantized(uneven(48, 256, device=device), granularity), torch.randn(48, device=device)
    assert F.linear(bias.new_empty(0, 256), weight, bias).shape == (0, 48)
    assert F.linear(bias.new_empty(2, 0, 256), weight).shape == (2, 0, 48)
    assert (bias.new_empty(0, 256) @ weight.T).shape == (0, 48)
    assert F.linear(bias.new_ones(3, 256), weight[:0]).shape == (3, 0)
    assert_exact(F.linear(bias.new_empty(3, 0), weight[:, :0], bias), bias.expand(3, -1))


@pytest.mark.mostly_slow(quick=14)
@each_granularity
@few_and_many_tokens
@pytest.mark.parametrize(
    "shape", [(1000, 768), (1710, 1280), (576, 2048), (256, 200), (256, 576), (256, 640), (256, 768)], ids=str
)
def test_awkward_shapes_are_quantized_and_right(device, granularity, tokens, shape):
    layer = nn.Linear(*shape[::-1])
    layer.weight.data = uneven(*shape)
    x = uneven(tokens, shape[1])
    quantize_(layer, Float8DynamicConfig(granularity))
    expected = layer(x)
    assert relative_error(expected, F.linear(x, layer.weight.dequantize(), layer.bias)) < CAST_NOISE
    layer, x = layer.to(device), x.to(device)
    assert relative_error(layer(x), expected) < SAME_CODES
    explanation = explain(x, layer.weight)
    assert explanation.activations.startswith("cast to float8")
    assert (explanation.backend == "reference") == (device.type == "cpu")


@few_and_many_tokens
def test_a_per_tensor_weight_of_one_block_stays_per_tensor(device, tokens):
    x, dense = uneven(tokens, 128, device=device, block=1), uneven(128, 128, device=device)
    weight = quantized(dense, PerTensor())
    expected = Float8Tensor.from_hp(x, PerTensor()).dequantize().double() @ weight.dequantize().double().T
    assert relative_error(F.linear(x, weight), expected) < SAME_CODES


@each_granularity
@few_and_many_tokens
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_output_has_the_dtype_that_a_dense_layer_gives(device, granularity, tokens, dtype):
    dense = nn.Linear(512, 128, device=device, dtype=dtype)
    layer = nn.Linear(512, 128, device=device, dtype=dtype)
    layer.load_state_dict(dense.state_dict())
    quantize_(layer, Float8DynamicConfig(granularity))
    x = torch.randn(tokens, 512, device=device, dtype=dtype)
    for autocast in contextlib.nullcontext(), torch.autocast(device.type, torch.bfloat16):
        for gradients in torch.no_grad(), torch.enable_grad():
            with autocast, gradients:
                assert layer(x).dtype == dense(x).dtype == (x @ layer.weight.T).dtype
                assert relative_error(layer(x), dense(x)) < 0.05


def test_autocast_does_not_copy_the_weight():
    weight, x = quantized(uneven(2048, 1024), PerRow()), torch.randn(1, 1024)
    with torch.profiler.profile(record_shapes=True) as profile, torch.autocast("cpu"):
        F.linear(x, weight)
        x @ weight.T
    assert any(event.name == "f8sub::linear" for event in profile.events())
    copied = [math.prod(event.input_shapes[0]) for event in profile.events() if event.name == "aten::copy_"]
    assert max(copied) < weight.numel()


@each_granularity
@few_and_many_tokens
@pytest.mark.parametrize("backend", [None, "triton"])
def test_same_sign_inputs_are_summed_precisely(device, granularity, tokens, backend):
    if backend and device.type == "cpu":
        pytest.skip("the interpreter has no tensor cores to lose precision in")
    x, dense = torch.rand(tokens, 14336, device=device), torch.rand(128, 14336, device=device)
    weight = quantized(dense, granularity, mm_config=Float8MMConfig(backend=backend))
    seen = Float8Tensor.from_hp(x, Float8DynamicConfig(granularity).granularity[0]).dequantize()
    assert relative_error(F.linear(x, weight), seen.double() @ weight.dequantize().double().T) < 0.002


@each_granularity
@pytest.mark.parametrize("shape", [(5, 200), (2, 40, 200)], ids=str)
def test_gradients_flow_as_through_the_dequantized_weight(device, granularity, shape):
    weight = quantized(uneven(300, 200, device=device), granularity)
    x, bias = uneven(*shape, device=device).requires_grad_(), torch.randn(300, device=device, requires_grad=True)
    grad = uneven(*shape[:-1], 300, device=device)
    actual = torch.autograd.grad(F.linear(x, weight, bias), (x, bias), grad)
    expected = torch.autograd.grad(F.linear(x, weight.dequantize(), bias), (x, bias), grad)
    assert max(map(relative_error, actual, expected)) < 1e-5


def test_lora_trains_on_a_frozen_float8_base(device):
    base = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(device).requires_grad_(False)
    quantize_(base, Float8DynamicConfig(PerRow()))
    down, up = torch.randn(8, 64, device=device) / 8, torch.zeros(64, 8, device=device, requires_grad=True)
    x = torch.randn(32, 64, device=device)
    target = base[1](base[0](x) + x @ down.T @ torch.randn_like(up).T)
    optimizer, losses = torch.optim.Adam([up], lr=0.1), []
    for _ in range(60):
        optimizer.zero_grad()
        loss = F.mse_loss(base[1](base[0](x) + x @ down.T @ up.T), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 20


def test_amax_bounds_set_the_activation_scale():
    x, identity = torch.tensor([[1000.0, 1.0, 1e-4, -3.0]]), torch.eye(4)
    capped = F.linear(x, quantized(identity, PerRow(), activation_value_ub=7.0))
    torch.testing.assert_close(capped, torch.tensor([[7.0, 1.0, 3 * 2.0**-15, -3.0]]))
    floored = F.linear(x, quantized(identity, PerRow(), activation_value_lb=448.0 * 1024))
    torch.testing.assert_close(floored, torch.tensor([[1024.0, 0.0, 0.0, -4.0]]))


@pytest.mark.slow
def test_a_cpu_product_holds_only_a_slice_of_the_weight():
    weight, x = quantized(torch.randn(4096, 2048), PerBlock([128, 128])), torch.randn(1, 2048)
    with torch.profiler.profile(profile_memory=True) as profile:
        F.linear(x, weight)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 0 < allocated < weight.qdata.nbytes / 2


@each_mode
def test_malformed_products_name_their_cause(mode):
    weight, x = quantized(uneven(8, 16), PerRow()), torch.randn(2, 16)
    with mode():
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            F.linear(x[:, :15], weight)
        with pytest.raises(RuntimeError, match="same dtype"):
            F.linear(x.half(), weight)
        with pytest.raises(RuntimeError, match="size"):
            F.linear(x, weight, torch.randn(7))
        with pytest.raises(RuntimeError, match="one device"):
            F.linear(x, weight.to("meta"))
        with pytest.raises(NotImplementedError, match="dequantize"):
            F.linear(x, weight, weight[:, 0])
        with pytest.raises(TypeError, match="must be a Float8Tensor"):
            f8sub.linear(x, weight.dequantize())


def test_explain_refuses_what_linear_refuses():
    weight, x = quantized(uneven(8, 16), PerRow()), torch.randn(2, 16)
    for arguments, error, cause in [
        ((x.tolist(), weight), TypeError, "tensors"),
        ((x[:, :15], weight), ValueError, r"\(2, 15\)"),
        ((x, weight, torch.randn(7)), ValueError, r"\(7,\)"),
        ((x.half(), weight), RuntimeError, "same dtype"),
        ((x, weight.to("meta")), RuntimeError, "one device"),
    ]:
        with pytest.raises(error, match=cause):
            explain(*arguments)


@each_granularity
def test_a_pending_negation_is_applied(device, granularity):
    weight = quantized(uneven(32, 64, device=device), granularity)
    x, bias = (torch.randn(shape, dtype=torch.cfloat, device=device).conj().imag for shape in [(3, 64), (32,)])
    expected = F.linear(x.resolve_neg(), weight, bias.resolve_neg())
    assert relative_error(F.linear(x, weight, bias.resolve_neg()), expected) < 1e-6
    assert relative_error(F.linear(x.resolve_neg(), weight, bias), expected) < 1e-6


@each_granularity
def test_a_huge_input_does_not_overflow_on_the_cpu(granularity):
    # Powers of two add up exactly, in whatever order the processor's BLAS takes them.
    x, weight = torch.full((2, 256), 2.0**120), torch.full((16, 256), 2.0**-20)
    y = F.linear(x, quantized(weight, granularity))
    assert relative_error(y, torch.full((2, 16), 2.0**108)) < 1e-6


def test_a_meta_product_has_the_right_shape():
    out = F.linear(torch.empty(2, 3, 16, device="meta"), quantized(torch.empty(8, 16, device="meta"), PerRow()))
    assert (out.shape, out.device.type) == ((2, 3, 8), "meta")


def test_a_model_can_be_converted_while_an_output_is_alive():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    quantize_(model, Float8DynamicConfig(PerRow()))
    out = model(torch.randn(2, 16))
    assert out.grad_fn is not None
    assert model.half()[1].weight.dtype == torch.float16


def test_a_repeated_call_notices_every_change(device):
    """Eager mode remembers each weight's last call."""
    weight = torch.nn.Parameter(quantized(uneven(64, 256, device=device), PerRow()), requires_grad=False)
    x, wide, bias = (uneven(*shape, device=device) for shape in [(2, 3, 256), (2, 3, 257), (64,)])

    def check(x, bias=None):
        expected = torch.ops.aten.linear.default(x, weight.clone(), bias)
        for _ in range(2):
            result = F.linear(x, weight, bias)
            assert result.requires_grad == expected.requires_grad
            assert_exact(result, expected)

    for arguments in [(x,), (x, bias), (x[0],), (wide[..., :256],), (wide[..., 1:],), (torch._neg_view(x),), (x,)]:
        check(*arguments)
    with torch.autocast(device.type, torch.bfloat16):
        assert F.linear(x, weight).dtype == torch.bfloat16
    with torch.no_grad():
        check(x.requires_grad_())
    check(x)
    for other in (
        quantized(uneven(64, 256, device=device), PerTensor()),
        Float8Tensor.from_hp(uneven(64, 256, device=device)),
    ):
        check(x.detach())
        weight.data = other
    check(x.detach())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_repeated_call_is_not_taken_for_a_traced_or_nested_one(without_gradients):
    from torch.fx.experimental.proxy_tensor import make_fx

    weight, x = quantized(uneven(16, 32), PerRow()), uneven(2, 32)
    expected = F.linear(x, weight)
    assert "f8sub.linear" in make_fx(lambda x: F.linear(x, weight))(x).code
    with pytest.raises((RuntimeError, NotImplementedError)):
        F.linear(torch.nested.nested_tensor([x, x[:1]]), weight)
    assert_exact(F.linear(x, weight), expected)
