"""A float8 output is the product's float32 result, quantized."""

import math

import pytest
import torch
import torch.nn.functional as F
from gemm_cases import LARGE_OUTPUT_CASES, OUTPUT_CASES, Case
from support import assert_exact, quantized, relative_error, uneven

from f8sub import Float8MMConfig, Float8Tensor, MXFP8Config, PerBlock, PerRow, PerTensor, linear
from f8sub.core import numerics
from f8sub.tensor.matmul import project

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter, about NaN.


def assert_conforms(case, device, backend):
    """Sums differ in their last bits, which tips a few roundings to the neighbouring code."""
    operands = case.build(device, backend)
    actual, expected = case.call(*operands), case.call(*case.build("cpu", "reference"))
    assert (actual.shape, actual.dtype, actual.block_size) == (expected.shape, expected.dtype, expected.block_size)
    assert (actual.qdata.dtype, actual.scale.dtype) == (expected.qdata.dtype, expected.scale.dtype)
    scale_error = (actual.scale.cpu().float() / expected.scale.float() - 1).abs()
    assert (scale_error < 2e-3).float().mean() > 0.995
    assert (actual.qdata.cpu().float() == expected.qdata.float()).float().mean() > 0.97
    assert relative_error(actual.dequantize(torch.float32), expected.dequantize(torch.float32)) < 0.015
    assert_exact(case.call(*operands), actual)


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize("name", OUTPUT_CASES)
def test_triton(name, kernel_device):
    assert_conforms(OUTPUT_CASES[name], kernel_device, "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE_OUTPUT_CASES)
def test_hopper(name, hopper):
    assert_conforms(LARGE_OUTPUT_CASES[name], "cuda", "gluon")


@pytest.mark.parametrize(("group", "mx_rule"), [(16, None), (32, None), (128, None), (32, "ceil"), (32, "floor")])
def test_the_reference_quantizes_the_float32_result(group, mx_rule):
    x, weight, bias = Case("row", 9, 200, 64).build("cpu", None)
    actual = linear(x, weight, bias, out_group_size=group, out_mx_rule=mx_rule)
    expected = Float8Tensor.from_hp(project(x, weight, bias, torch.float32), PerBlock([1, group]), mx_rule=mx_rule)
    assert actual.dtype == x.dtype and actual.block_size == (1, group)
    assert_exact(actual.dequantize(torch.float32), expected.dequantize(torch.float32))


@pytest.fixture(params=["reference", "few tokens", "many tokens"])
def passing(request, kernel_device):
    """`linear` for a product that is exactly `values` in each of many rows, since it is all bias."""
    is_gpu = kernel_device.type == "cuda"
    backend = "reference" if request.param == "reference" else None if is_gpu else "triton"
    rows = 64 if request.param == "few tokens" else 4200 if is_gpu else 200

    def run(values, **options):
        zeros = torch.zeros(len(values), 32, device=kernel_device)
        weight = quantized(zeros, PerRow(), mm_config=Float8MMConfig(backend=backend))
        return linear(zeros.new_ones(rows, 32), weight, values.to(kernel_device), **options).cpu()

    return run


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_stochastic_rounding_is_unbiased_subnormals_included(passing, dtype):
    codes = torch.arange(0x7F if dtype == E4M3 else 0x7C, dtype=torch.uint8).view(dtype).float()
    between = torch.arange(256) % (len(codes) - 1)  # Every gap, from that above zero on, with both signs.
    low, high, sign = codes[between], codes[between + 1], torch.arange(256) // 128 * -2 + 1
    values = torch.lerp(low, high, 0.1 + 0.8 * torch.rand(256))
    draws = [passing(values * sign / 4, out_scale=0.25, out_float8_dtype=dtype, seed=seed) for seed in range(4)]
    rounded = torch.cat([draw.qdata.float() for draw in draws]) * sign
    assert ((rounded == low) | (rounded == high)).all()
    chance = (values - low) / (high - low)
    z = ((rounded == high).double().mean(0) - chance) / (chance * (1 - chance) / len(rounded)).sqrt()
    subnormal = high <= torch.finfo(dtype).smallest_normal
    assert z.abs().max() < 4.5 and 0.7 < z.square().mean() < 1.3
    assert abs(z.sum()) < 4 * math.sqrt(256) and abs(z[subnormal].sum()) < 4 * subnormal.sum().sqrt()


@pytest.mark.mostly_slow(quick=1)
def test_a_seed_gives_the_same_codes_on_every_backend(passing):
    values, seed = torch.randn(256), 2**63 + 12345
    result = passing(values, out_group_size=32, seed=seed)
    assert_exact(passing(values, out_group_size=32, seed=seed), result)
    for other in seed + 1, seed + 2**32:
        assert (
            passing(values, out_group_size=32, seed=other).qdata.float() != result.qdata.float()
        ).float().mean() > 0.2
    uniform = numerics.noise(torch.tensor(seed - 2**64), *result.shape)
    scaled = values * result.scale.repeat_interleave(32, 1).reciprocal()
    assert torch.equal(result.qdata.float(), numerics.rounded_stochastically(scaled, uniform, E4M3))


def test_noise_is_uniform_and_uncorrelated_between_neighbours_and_seeds():
    noise = torch.stack([numerics.noise(torch.tensor(seed), 128, 128) for seed in range(16)])
    counts = noise.histc(64, 0, 1)
    assert ((counts - counts.mean()).square() / counts.mean()).sum() < 110  # χ² with 63 degrees, at p = 0.0002.
    for shift in (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, -1, 0), (1, 0, 1), (0, 1, 1):
        correlation = ((noise - 0.5) * (noise.roll(shift, (0, 1, 2)) - 0.5)).mean() * 12
        assert abs(correlation) < 4 / math.sqrt(noise.numel())


@pytest.mark.parametrize("seed", [None, 3])
def test_bad_numbers_stay_visible_and_local(passing, seed):
    values = torch.full((64,), 1000.0)
    values[3], values[20], values[48:] = math.inf, math.nan, 0
    given = passing(values, out_scale=1, seed=seed).dequantize()
    assert_exact(given, torch.where(values.isfinite(), values.clamp(max=448), math.nan).expand_as(given))
    groups = passing(values, out_group_size=16, seed=seed).dequantize()
    assert groups[:, :32].isnan().all() and groups[:, 32:48].isfinite().all() and not groups[:, 48:].any()


def test_a_given_scale_is_copied(passing, kernel_device):
    scale = torch.tensor(0.5, device=kernel_device)
    result = passing(torch.ones(32), out_scale=scale)
    assert result.block_size == result.shape and result.scale.item() == 0.5
    scale.zero_()
    assert (result.dequantize() == 1).all()
    assert passing(torch.ones(32), out_scale=scale).dequantize().isnan().all()


OPTIONS = [{"out_scale": 2.0}, {"out_group_size": 16, "seed": 1}, {"out_group_size": 128}]
OPTIONS += [{"out_group_size": 32, "out_mx_rule": "ceil"}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("tokens", [(), (0,), (3, 301)], ids=str)
def test_the_next_product_takes_it(device, options, tokens):
    settings = {"dtype": torch.bfloat16, "device": device}
    hidden = linear(uneven(*tokens, 64, **settings), quantized(uneven(256, 64, **settings), PerRow()), **options)
    assert hidden.shape == (*tokens, 256)
    dense = uneven(1280, 256, **settings)
    mx = Float8Tensor.from_hp(dense, PerBlock([1, 32]), mx_rule="ceil", activation=MXFP8Config().activation)
    for weight in quantized(dense, PerTensor()), quantized(dense, PerBlock([128, 128])), mx:
        expected = F.linear(hidden.dequantize(torch.float64), weight.dequantize(torch.float64))
        assert relative_error(linear(hidden, weight), expected) < 2**-8 + 4e-4


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_compiled(device, options):
    first, second = (quantized(uneven(128, 128, device=device), PerRow()) for _ in range(2))

    def both(x):
        hidden = linear(x, first, **options)
        return hidden, linear(hidden, second)

    compiled = torch.compile(both, fullgraph=True, backend="inductor" if options == OPTIONS[-1] else "aot_eager")
    for tokens in 3, 5:
        x = uneven(2, tokens, 128, device=device)
        for actual, expected in zip(compiled(x), both(x), strict=True):
            assert type(actual) is type(expected)
            assert_exact(actual, expected)
    torch.compiler.reset()


def test_autocast_sets_the_dtype():
    x, weight, bias = Case("row", 3, 32, 64, torch.float32).build("cpu", None)
    with torch.autocast("cpu"):
        result = linear(x.requires_grad_(), weight, bias, out_group_size=32)
    assert_exact(result, linear(x.bfloat16(), weight.bfloat16(), bias.bfloat16(), out_group_size=32))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "either out_scale or out_group_size"),
        ({"out_scale": 1.0, "out_group_size": 32}, "not both"),
        ({"out_group_size": 64}, "one of"),
        ({"out_group_size": 16, "out_mx_rule": "ceil"}, "out_group_size=32"),
        ({"out_group_size": 16, "out_float8_dtype": torch.float16}, "out_float8_dtype"),
        ({"out_group_size": 16, "seed": 1.5}, "seed must be"),
        ({"out_group_size": 16, "seed": 2**64}, "seed must be"),
        *(({"out_scale": scale}, "out_scale must be") for scale in (0, -1.0, math.nan, "1", torch.ones(2))),
    ],
    ids=str,
)
def test_bad_options_say_what_is_wrong(options, message):
    with pytest.raises(ValueError, match=message):
        linear(*Case("row", 3, 32, 64).build("cpu", None), **options)
