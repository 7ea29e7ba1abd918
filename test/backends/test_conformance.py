"""One suite for all backends. The reference is held to float64 arithmetic, and the others to the reference."""

import math

import pytest
import torch
import torch.nn.functional as F
from product_cases import CASES, LARGE_CASES
from support import GPUS, relative_error

from f8sub import Float8Tensor, explain, hardware, numerics
from f8sub.tensor.products import recipe_for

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


@each_case
def test_triton(case, kernel_device):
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
def test_hoppers_large_tiles(case):
    if hardware.describe(torch.device("cuda")).capability != 90:
        pytest.skip("needs compute capability 9.0")
    assert_conforms(case, torch.device("cuda"), "gluon")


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
