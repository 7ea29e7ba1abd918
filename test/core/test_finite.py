"""Finite in, finite out: for every format, scale rule and dtype, up to the dtype's largest value."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_exact
from torch import nn

import f8sub
from f8sub import Float8Spec, Float8Tensor, PerBlock, PerRow, PerTensor
from f8sub.core import numerics
from f8sub.core.formats import FORMATS
from f8sub.core.grid import Axis
from f8sub.core.hardware import describe
from f8sub.core.specs import ScaleRule
from f8sub.ops.casts import plan_cast

DTYPES = torch.float16, torch.bfloat16, torch.float32
GRIDS = (PerTensor(), None), (PerRow(), None), (PerBlock([1, 32]), "ceil"), (PerBlock([1, 32]), "floor")
shares = st.just(1.0) | st.floats(0.8, 1.0)


def near_the_top(dtype, share):
    return (torch.linspace(-1, 1, 64, dtype=torch.float64).view(2, 32) * share * torch.finfo(dtype).max).to(dtype)


def assert_near(actual, expected, share=1 / 4):
    assert actual.isfinite().all()
    assert (actual.double() - expected.double()).abs().max() <= share * expected.double().abs().max()


@settings(max_examples=100)
@given(st.sampled_from(DTYPES), st.sampled_from(list(FORMATS)), st.sampled_from(GRIDS), shares)
def test_a_tensor_and_a_write_to_it(dtype, float8_dtype, grid, share):
    values = near_the_top(dtype, share)
    tensor = Float8Tensor.from_hp(values, grid[0], float8_dtype=float8_dtype, mx_rule=grid[1])
    assert_near(tensor.dequantize(), values)
    assert_near(tensor.zero_().add_(values).dequantize(), values)


def scheme(**input_options):
    return f8sub.Float8SchemeConfig(weight=Float8Spec("channel"), input=Float8Spec(**input_options))


CONFIGS = [
    f8sub.Float8DynamicConfig(),
    f8sub.Float8DynamicConfig(PerBlock([128, 128])),
    f8sub.Float8WeightOnlyConfig(),
    f8sub.Float8StaticConfig(),
    f8sub.MXFP8Config(),
    scheme(strategy="token", dynamic=True, rounds_up=True),
    scheme(strategy="token", dynamic=True, symmetric=False),
    f8sub.Float8SchemeConfig(weight=Float8Spec("channel", symmetric=False)),
]


@settings(max_examples=100)
@given(st.sampled_from(DTYPES), st.sampled_from(CONFIGS), shares, st.booleans())
def test_a_layer_with_large_weights_or_inputs(dtype, config, share, is_weight_large):
    large, small = near_the_top(dtype, share), torch.eye(32, dtype=dtype) / 4
    weight, x = (large, small) if is_weight_large else (small, large)
    layer = nn.Linear(32, len(weight), bias=False, dtype=dtype)
    layer.weight.data = weight.clone()
    f8sub.quantize_(layer, config)
    if isinstance(config, f8sub.Float8StaticConfig):
        f8sub.calibrate_(layer, [x])
    assert_near(layer(x), x.double() @ weight.double().T)
    f8sub.dequantize_(layer)
    assert_near(layer.weight, weight)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernel_stops_at_the_same_last_code(dtype, kernel_device):
    x, axes, rule = near_the_top(dtype, 1.0).to(kernel_device), (Axis(1), Axis(32)), ScaleRule(mx_rule="ceil")
    plan = plan_cast(x, axes, torch.float8_e4m3fn, describe(x.device), rule)
    (codes, scales), expected = plan.run(x), numerics.quantize(x, axes, torch.float8_e4m3fn, rule)
    assert plan.is_triton and codes.float().abs().max() == 240
    assert_exact((codes.float(), scales.float()), tuple(part.float() for part in expected))


def test_what_was_not_finite_stays_so():
    codes = torch.tensor([[math.inf, -math.inf, math.nan, 1], [1, 1, 1, 1]]).to(torch.float8_e5m2)
    values = Float8Tensor(codes, torch.tensor([[1e6], [math.inf]]), (1, 4), torch.float16).dequantize()
    assert values[0, [0, 1, 3]].tolist() == [math.inf, -math.inf, 65504]
    assert values[0, 2].isnan() and not values[1].isfinite().any()
