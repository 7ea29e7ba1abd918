"""The cast that writes a matrix and its transpose: the reference against `numerics`, the kernels against that."""

import pytest
import torch
from fresh_python import compiled_kernels
from support import assert_exact, relative_error, uneven

from f8sub.core import hardware, numerics
from f8sub.kernels.operands import Matrix
from f8sub.ops import plans
from f8sub.training import casts, reference
from f8sub.training.recipe import SCALINGS

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
each_scaling = pytest.mark.parametrize("scaling", SCALINGS)


def both(x, scaling, dtype=E4M3, **options):
    return casts.cast_both(x, casts.find_amax(x, scaling)[0], scaling, dtype, **options)


def assert_same_bits(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        if one.dtype == torch.float32:
            assert_exact(one.cpu(), other)
        else:
            assert one.dtype == other.dtype
            assert_exact(one.cpu().view(torch.uint8), other.view(torch.uint8))


def by_kernels(x, scaling, dtype, seed, device):
    """On a CPU the ops choose plain torch, so the interpreter's launches are made here."""
    x = x[:1].to(device).expand_as(x) if x.stride(0) == 0 else x.to(device)
    seed = None if seed is None else seed.to(device)
    if x.is_cuda:
        amax, sums = casts.find_amax(x, scaling, sums=True)
        return casts.cast_both(x, amax, scaling, dtype, seed=seed), sums
    from f8sub.kernels.cast import transposed

    (axes, rule, _), (amax, sums) = SCALINGS[scaling], casts.find_amax(x, scaling, sums=True)
    if rule.mx_rule is None:
        transposed.plan_amax(Matrix.of(x), device, axes[0].is_whole, True, None)(x, amax.fill_(-1), sums.fill_(-1))
    parts = casts._empty(x, casts._cast_outputs(x, scaling, dtype, True, True))
    for part in parts:
        part.view(torch.uint8).fill_(0x55)
    padded = tuple(map(casts.padded, x.shape))
    transposed.plan_cast_both(Matrix.of(x), padded, axes[0].block, dtype, rule, None)(x, amax, seed, *parts)
    return (parts[:2], parts[2:]), sums


@each_scaling
def test_each_copy_is_what_inference_would_cast_padded_with_zeros(scaling):
    x, (axes, rule, _) = uneven(37, 70, block=3), SCALINGS[scaling]
    for copy, values, width in zip(both(x, scaling), (x, x.t()), (80, 48), strict=True):
        k = values.shape[1]
        assert copy.codes.shape == (len(values), width) and copy.codes.is_contiguous()
        assert_same_bits((copy.codes[:, :k], copy.scales), numerics.quantize(values, axes, E4M3, rule))
        assert not copy.codes.view(torch.uint8)[:, k:].any()


def with_bad_numbers():
    x = uneven(70, 100, block=3)
    x[3, 5], x[69, 99], x[10], x[:, 40], x[32:64, 64:96] = torch.nan, -torch.inf, 0, 0, 1e-39
    return x


CASES = {
    "aligned": pytest.param(
        lambda: uneven(288, 528, dtype=torch.bfloat16, block=3), E4M3, None, marks=pytest.mark.slow
    ),
    "aligned-float32": pytest.param(lambda: uneven(288, 528, block=3), E4M3, None, marks=pytest.mark.slow),
    "ragged-stochastic": (lambda: uneven(301, 131, dtype=torch.float16, block=3).t(), E5M2, -(2**40) - 5),
    "aligned-transposed": (lambda: uneven(256, 96, dtype=torch.bfloat16, block=3).t(), E5M2, None),
    "expanded": (lambda: uneven(1, 256, dtype=torch.bfloat16, block=3).expand(96, 256), E5M2, None),
    "bad-numbers": (with_bad_numbers, E4M3, None),
}


@each_scaling
@pytest.mark.parametrize(("make", "dtype", "seed"), CASES.values(), ids=CASES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.mostly_slow(quick=4)
def test_the_kernels_give_the_bits_of_the_reference(kernel_device, scaling, make, dtype, seed):
    x, seed = make(), None if seed is None else torch.tensor([seed])
    dtype = hardware.dtype_on(kernel_device, dtype)
    copies, sums = by_kernels(x, scaling, dtype, seed, kernel_device)
    for actual, expected in zip(copies, both(x, scaling, dtype, seed=seed), strict=True):
        assert_same_bits(actual, expected)
    torch.testing.assert_close(sums.cpu(), x.float().sum(0), rtol=1e-5, atol=1e-3, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise"])
def test_the_amax_of_more_tiles_than_are_reduced_at_once(scaling):
    x = torch.randn(16896, 17408, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 9
    amax, sums = casts.find_amax(x, scaling, sums=True)
    expected = [x.abs().amax().view(1)] if scaling == "tensorwise" else [x.abs().amax(1), x.abs().amax(0)]
    assert_exact(amax, torch.cat(expected).float())
    assert relative_error(sums, x.sum(0, dtype=torch.float32)) < 1e-5


@each_scaling
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_one_copy_alone_is_the_same(device, scaling, dtype):
    x = uneven(288, 528, dtype=dtype, device=device, block=3)
    plain, transposed = both(x.cpu(), scaling)
    assert_same_bits(both(x, scaling, transposed=False)[0], plain)
    assert_same_bits(both(x, scaling, plain=False)[1], transposed)


@each_scaling
def test_the_triton_plans_fill_one_copy_alone(kernel_device, without_plans, monkeypatch, scaling):
    x, dtype = uneven(37, 70, block=3), hardware.dtype_on(kernel_device, E4M3)
    plain, transposed = both(x, scaling, dtype)
    plans.forget()
    monkeypatch.setattr(plans, "kernel_refusal", lambda *_: None)  # It would refuse the interpreter's CPU tensors.
    monkeypatch.delattr(reference, "fill_operands")
    assert_same_bits(both(x.to(kernel_device), scaling, dtype, transposed=False)[0], plain)
    assert_same_bits(both(x.to(kernel_device), scaling, dtype, plain=False)[1], transposed)


@each_scaling
def test_stochastic_rounding_has_no_bias(scaling):
    x, axes = uneven(32, 32, block=3), SCALINGS[scaling].axes
    draws = [both(x, scaling, E5M2, seed=torch.tensor([seed])) for seed in range(100)]
    for side, expected in enumerate([x, x.t()]):
        mean = torch.stack([numerics.dequantize(*draw[side], axes) for draw in draws]).mean(0)
        assert relative_error(mean, expected) < 0.012  # One draw is off by 0.07, and rounding to nearest by 0.05.


@each_scaling
def test_the_ops_describe_their_results_to_compilers(scaling):
    x, checks = torch.randn(5, 40), ("test_faketensor",)
    torch.library.opcheck(torch.ops.f8sub.survey.default, (x, scaling, True), test_utils=checks)
    arguments = x, casts.find_amax(x, scaling)[0], None, scaling, E4M3, True, True
    torch.library.opcheck(torch.ops.f8sub.cast_both.default, arguments, test_utils=checks)


@pytest.mark.slow
@pytest.mark.usefixtures("each_triton")
@pytest.mark.parametrize("card", ["H100", "MI300"])
def test_the_kernels_compile_and_move_whole_words(card):
    compiled = compiled_kernels("compile_casts.py", card)
    assert [kernel["kernel"] for kernel in compiled] == ["amax_of_tiles", "reduce_amax", "cast_both"] * 2 + [
        "cast_both"
    ]
    if card == "H100":
        assert not any(kernel["spilled"] for kernel in compiled)
        # Two copies of one byte for each bfloat16 that is read.
        assert all(kernel["st"] == kernel["ld"] > 0 for kernel in compiled if kernel["kernel"] == "cast_both")
