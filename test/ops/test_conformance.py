"""One suite for all backends. The reference is held to float64 arithmetic, and the others to the reference."""

import math

import pytest
import torch
import torch.nn.functional as F
from gemm_cases import CASES, E4M3, LARGE_CASES
from support import GPUS, assert_exact, relative_error, uneven

from f8sub import Float8MMConfig, Float8Tensor, MXFP8Config, explain, ops
from f8sub.core import hardware, numerics
from f8sub.kernels.operands import Epilogue
from f8sub.ops.gemm.choose import run_gemm
from f8sub.ops.gemm.description import Operands
from f8sub.tensor.matmul import project, recipe_for

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

# Rounding the output, and on grids too fine for float8 also the operands, costs up to this much.
ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-20}
ACCUMULATION = {False: 4e-4, True: 3e-3}  # In a tensor core, by `use_fast_accum`.


def assert_conforms(case, device, backend):
    x, weight, bias = case.build(device, backend)
    assert explain(x, weight, bias).backend == backend
    actual = F.linear(x, weight, bias)
    expected = F.linear(*case.build("cpu", "reference"))
    assert actual.dtype == case.dtype
    assert actual.is_contiguous()
    accumulation = ACCUMULATION[weight.mm_config.use_fast_accum] if device.type == "cuda" else 0
    bound = ROUNDING[case.dtype] + accumulation
    assert relative_error(actual, expected) < bound
    worst_element = (actual.cpu().double() - expected.double()).abs().max() / expected.double().abs().max()
    assert worst_element < 2 * bound
    assert torch.equal(F.linear(x, weight, bias), actual)  # The second call takes the cached plan.


@each_case
def test_reference_matches_float64(case):
    x, weight, bias = case.build("cpu", "reference")
    recipe = recipe_for(x, weight, case.dtype)
    if isinstance(x, Float8Tensor):
        seen = x.dequantize(torch.float64)
    elif recipe.cast is None:
        seen = x
    else:
        codes, scale = numerics.quantize(x, recipe.x_axes, recipe.cast.dtype, recipe.cast.rule, weight.activation_scale)
        seen = numerics.dequantize(codes, scale, recipe.x_axes)
    expected = F.linear(seen.double(), weight.dequantize(torch.float64), None if bias is None else bias.double())
    assert relative_error(F.linear(x, weight, bias), expected) < ROUNDING[case.dtype]


@pytest.mark.gpu
@each_case
def test_reference_on_a_gpu(case):
    assert_conforms(case, torch.device("cuda"), "reference")


@pytest.mark.mostly_slow(quick=8)
@each_case
def test_triton(case, kernel_device):
    if kernel_device.type == "cpu" and case.granularity == "mx" and case.k >= 2048:
        pytest.skip("steps of 32 make a long K too slow for the interpreter")
    assert_conforms(case, kernel_device, "triton")


@pytest.mark.gpu
@each_case
@pytest.mark.parametrize("backend", ["scaled_mm", "gluon"])
def test_a_specialized_backend_is_right_or_raises(case, backend):
    x, weight, bias = case.build("cuda", backend)
    if explain(x, weight, bias).backend is None:
        with pytest.raises(RuntimeError, match="No backend"):
            F.linear(x, weight, bias)
    else:
        assert_conforms(case, torch.device("cuda"), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE_CASES.values(), ids=LARGE_CASES)
def test_hoppers_large_tiles(case, hopper):
    assert_conforms(case, torch.device("cuda"), "gluon")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["row-weight-only-few", "block-weight-only-many", "e5m2-weight-only"])
def test_decoding_without_a_float8_type(name, kernel_device, monkeypatch, without_plans):
    """What Ampere runs."""
    case = CASES[name]
    x, weight, bias = case.build(kernel_device, "triton")
    weight.qdata[3, 5] = math.nan
    expected = F.linear(x.cpu().double(), weight.dequantize(torch.float64).cpu(), bias.cpu().double())
    monkeypatch.setattr(hardware, "describe", lambda device: GPUS["A100"])
    actual = F.linear(x, weight, bias)
    assert actual[:, 3].isnan().all()
    assert relative_error(actual[:, 4:], expected[:, 4:]) < ROUNDING[case.dtype]


@pytest.mark.parametrize("name", ["mx-many-tokens", "mx-ragged-few", "mx-row-shard", "mx-floor-e5m2", "given-mx-codes"])
def test_the_layout_of_blackwells_mx_scales(name, kernel_device, monkeypatch, without_plans):
    if kernel_device.type == "cuda":
        pytest.skip("only the interpreter can stand for another card")
    operands, expected = CASES[name].build("cpu", "triton"), F.linear(*CASES[name].build("cpu", "reference"))
    monkeypatch.setattr(hardware, "describe", lambda device: GPUS["B200"])
    monkeypatch.setattr(hardware.Gpu, "has_dependent_launch", False)
    assert "MX tensor cores" in explain(*operands).kernel
    assert relative_error(F.linear(*operands), expected) < ROUNDING[expected.dtype]


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [3, 2200])
@pytest.mark.parametrize("activation", [None, MXFP8Config().activation], ids=["weight-only", "cast"])
def test_kernels_read_every_mx_scale_byte(kernel_device, tokens, activation):
    """Row b of the weight is 2^(b - 127) times the code that keeps it a normal number, in one of four blocks."""
    is_gpu, byte = kernel_device.type == "cuda", torch.arange(256)
    codes, scale = torch.zeros(256, 128), torch.full((256, 4), 127, dtype=torch.uint8)
    codes[byte, byte % 4 * 32], scale[byte, byte % 4] = torch.where(byte < 128, 4, 0.25), byte.to(torch.uint8)
    parts = codes.to(E4M3), scale.view(torch.float8_e8m0fnu)
    settings = {"activation": activation, "mm_config": Float8MMConfig(backend=None if is_gpu else "triton")}
    weight = Float8Tensor(*parts, (1, 32), torch.bfloat16, **settings).to(kernel_device)
    out = F.linear(
        torch.ones(tokens if is_gpu else min(tokens, 70), 128, dtype=torch.bfloat16, device=kernel_device), weight
    )
    expected = (codes.sum(1).double() * 2.0 ** (byte - 127.0).double()).bfloat16().masked_fill(byte == 255, math.nan)
    assert_exact(out.cpu(), expected.expand_as(out))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["row-folded", "tensor-ragged-many", "row-several-tiles-each", "mx-tiles-of-128"])
def test_adding_in_place(name, kernel_device):
    is_gpu = kernel_device.type == "cuda"
    case = CASES.get(name) or LARGE_CASES[name]
    x, weight, _ = case.build(kernel_device, None if is_gpu else "triton" if name in CASES else "reference")
    total = uneven(len(x), len(weight), device=kernel_device)
    expected = total + project(x, weight, None, torch.float32)
    ops.add_linear_(total, x, None, weight.qdata, weight.scale, recipe_for(x, weight, torch.float32).to_text())
    assert relative_error(total, expected) < ROUNDING[torch.float32]


RESIDUAL_CASES = ["row-folded", "row-ragged-few", "block-ragged-many", "row-weight-only-few", "row-weight-only-many"]


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("name", [*RESIDUAL_CASES, *(pytest.param(n, marks=pytest.mark.gpu) for n in LARGE_CASES)])
def test_a_residual_is_added_to_the_rounded_product(name, kernel_device):
    case = CASES.get(name) or LARGE_CASES[name]
    x, weight, bias = case.build(
        kernel_device, "gluon" if name in LARGE_CASES else None if kernel_device.type == "cuda" else "triton"
    )
    if isinstance(x, Float8Tensor):
        x = x.dequantize()
    product = F.linear(x, weight, bias)
    residual = torch.randn_like(product) * product.float().std().item()
    operands = Operands(x, weight.activation_scale, weight.qdata, weight.scale, Epilogue(bias, residual))
    for _ in range(2):
        assert_exact(run_gemm(recipe_for(x, weight, x.dtype), operands), residual + product)
    if name in RESIDUAL_CASES:
        scaled = Epilogue(bias, residual, factor=torch.tensor([0.22], device=kernel_device))
        out = run_gemm(recipe_for(x, weight, x.dtype), operands._replace(epilogue=scaled))
        assert_exact(out, residual + product * 0.22)
