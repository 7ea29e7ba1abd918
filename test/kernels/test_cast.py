"""The Triton cast gives the reference's codes and scales, bit for bit."""

import math
from typing import get_args

import pytest
import torch
from support import relative_error, uneven

from f8sub import Float8Tensor, PerBlock, PerRow, PerTensor
from f8sub.core import hardware, numerics
from f8sub.core.grid import WHOLE, Axis
from f8sub.core.numerics import PLAIN_RULE
from f8sub.core.specs import Prologue, PrologueKind, ScaleRule
from f8sub.kernels.operands import NO_PROLOGUE, PrologueInputs
from f8sub.ops.casts import plan_cast

GRIDS = {
    "tensor": (Axis(WHOLE), Axis(WHOLE)),
    "row": (Axis(1), Axis(WHOLE)),
    "1x128": (Axis(1), Axis(128)),
    "1x128-from-40": (Axis(1), Axis(128, 40)),
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about NaN.
each_grid = pytest.mark.parametrize("axes", GRIDS.values(), ids=GRIDS)


def assert_casts_like_reference(x, axes, dtype=torch.float8_e4m3fn, rule=PLAIN_RULE, static=None, **layout):
    plan = plan_cast(x, axes, dtype, hardware.describe(x.device), rule, is_static=static is not None, **layout)
    assert plan.is_triton
    expected_codes, expected_scales = numerics.quantize(x.cpu(), axes, dtype, rule, static)
    for _ in range(2):  # The second call skips Triton's JIT.
        codes, scales = (
            part.cpu() for part in plan.run(x, NO_PROLOGUE, static if static is None else static.to(x.device))
        )
        assert scales.dtype == expected_scales.dtype
        torch.testing.assert_close(
            scales[: len(expected_scales)].float(), expected_scales.float(), rtol=0, atol=0, equal_nan=True
        )
        assert torch.equal(codes[: len(x)].view(torch.uint8), expected_codes.view(torch.uint8))


@pytest.mark.mostly_slow(quick=4)
@each_grid
@pytest.mark.parametrize("prologue", [Prologue(kind, 0.5) for kind in get_args(PrologueKind)], ids=lambda p: p.kind)
@pytest.mark.mostly_slow(quick=3)
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_prologue_gives_the_codes_of_its_separate_result(kernel_device, axes, prologue, tokens):
    """Sums and exponentials may differ in their last float32 bit, which on rare elements tips a rounding."""
    x, norm_weight = uneven(tokens, 1400, dtype=torch.bfloat16, block=64), torch.randn(1400, dtype=torch.bfloat16)
    expected = numerics.quantize(numerics.apply_prologue(x, prologue, norm_weight), axes, torch.float8_e4m3fn)
    x, norm_weight = x.to(kernel_device), norm_weight.to(kernel_device)
    plan = plan_cast(x, axes, torch.float8_e4m3fn, hardware.describe(kernel_device), prologue=prologue)
    assert plan.is_triton
    codes, scales = (part.cpu() for part in plan.run(x, PrologueInputs(norm_weight)))
    assert (scales == expected[1]).float().mean() > 0.99
    assert (codes.float() == expected[0].float()).float().mean() > 0.998
    assert relative_error(numerics.dequantize(codes, scales, axes), numerics.dequantize(*expected, axes)) < 3e-3


@pytest.mark.mostly_slow(quick=4)
@each_grid
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 4096), torch.bfloat16), ((3, 577), torch.float16), ((70, 576), torch.float32), ((5, 1), torch.bfloat16)],
    ids=str,
)
def test_shapes_and_dtypes(kernel_device, axes, shape, dtype):
    assert_casts_like_reference(uneven(*shape, dtype=dtype, device=kernel_device, block=32), axes)


@each_grid
def test_e5m2_with_bounds_on_a_transposed_input(kernel_device, axes):
    x = uneven(300, 9, device=kernel_device, block=2).t()
    assert_casts_like_reference(x, axes, torch.float8_e5m2, rule=ScaleRule(8.0, 20.0))


@pytest.mark.slow
@each_grid
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_finite_bfloat16(kernel_device, axes, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    x = torch.where(values.isfinite(), values, 0).view(64, 1024)
    assert_casts_like_reference(x.to(kernel_device), axes, dtype)


@pytest.mark.mostly_slow(quick=2)
@each_grid
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("tokens", [4, 130])
def test_bad_numbers_survive_an_upper_bound(kernel_device, axes, bad, tokens):
    x = uneven(tokens, 300, device=kernel_device)
    x[1] = 0
    x[2, 200] = bad
    assert_casts_like_reference(x, axes, rule=ScaleRule(0.0, 3.0))


@pytest.mark.mostly_slow(quick=2)
@each_grid
def test_scales_rounded_up_to_a_power_of_two(kernel_device, axes):
    x = uneven(70, 300, device=kernel_device, block=2)
    x[3, 5] = math.inf
    assert_casts_like_reference(x, axes, rule=ScaleRule(rounds_up=True))


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("axes", [GRIDS[name] for name in GRIDS if name != "row"], ids=str)
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_static_scale_saturates_and_keeps_bad_numbers(kernel_device, axes, dtype, tokens):
    x = uneven(tokens, 700, dtype=torch.bfloat16, device=kernel_device)
    x[0, :4] = torch.tensor([math.nan, -math.inf, 1e30, -1e30])
    static = torch.rand(axes[1].cells(700)) / 100
    assert_casts_like_reference(x, axes, dtype, static=static)
    assert_casts_like_reference(x, axes, dtype, static=static.index_fill(0, torch.tensor(0), 0))


def test_padded_rows_with_column_major_scales(kernel_device):
    x = uneven(7, 512, dtype=torch.bfloat16, device=kernel_device)
    assert_casts_like_reference(x, GRIDS["1x128"], is_for_blocks=True)


def test_the_longest_row_that_fits_in_registers(kernel_device):
    assert_casts_like_reference(uneven(2, 53248, dtype=torch.bfloat16, device=kernel_device), GRIDS["row"])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 5, 300), (2, 70000), (4096, 4096)], ids=str)
@pytest.mark.parametrize(
    "granularity", [PerTensor(), PerRow(), PerRow(0), PerBlock([1, 128]), PerBlock([128, 128])], ids=str
)
def test_from_hp_is_the_same_on_a_gpu(shape, granularity):
    dense = uneven(*shape, dtype=torch.bfloat16)
    on_cpu, on_gpu = Float8Tensor.from_hp(dense, granularity), Float8Tensor.from_hp(dense.cuda(), granularity)
    assert torch.equal(on_gpu.scale.cpu(), on_cpu.scale)
    assert torch.equal(on_gpu.qdata.cpu().view(torch.uint8), on_cpu.qdata.view(torch.uint8))


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("mx_rule", ["ceil", "floor"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_mx_at_every_exponent(kernel_device, mx_rule, dtype):
    x = (torch.randn(264, 72).clamp(-1.9, 1.9) * 2.0 ** torch.arange(-136.0, 128)[:, None]).bfloat16()
    x[140, 0], x[141, 33], x[142], x[143, :32] = math.inf, math.nan, 0, 1.75
    axes, rule, gpu = (Axis(1), Axis(32)), ScaleRule(mx_rule=mx_rule), hardware.describe(kernel_device)
    assert_casts_like_reference(x.to(kernel_device), axes, dtype, rule)
    decoded, _ = plan_cast(x.to(kernel_device), axes, dtype, gpu, rule, decodes=True).run(x.to(kernel_device))
    expected = numerics.dequantize(*numerics.quantize(x, axes, dtype, rule), axes)
    torch.testing.assert_close(decoded.cpu(), expected.bfloat16(), rtol=0, atol=0, equal_nan=True)
