"""Every code of every format, and the rule that makes codes and scales."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from support import GPUS, assert_exact, each_granularity, quantized, uneven

from f8sub import Float8Tensor, PerBlock, PerRow
from f8sub.core import hardware
from f8sub.core.formats import FORMATS, Decoder, fits_twin, to_twin

each_format = pytest.mark.parametrize("dtype", FORMATS, ids=str)


def all_codes(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


@each_format
def test_the_fast_decoder_agrees_with_torch(dtype):
    decode = Decoder(1, 1, dtype, torch.device("cpu"))
    for code in all_codes(dtype).view(256, 1, 1):
        assert_exact(decode(code) * decode.unit, code.float())


@each_format
def test_twins_keep_every_value_or_say_that_they_cannot(dtype):
    scale, fitting = torch.tensor(0.37), 0
    for code in all_codes(dtype):
        if fits_twin(code):
            twin, twin_scale = to_twin(code, scale)
            value = code.float() * scale
            assert_exact(twin.float() * twin_scale, value if value.isfinite() else torch.tensor(math.nan))
            fitting += 1
    assert 256 - fitting == {torch.float8_e4m3fnuz: 2, torch.float8_e5m2fnuz: 8}.get(dtype, 0)


@each_granularity
def test_a_tensor_is_converted_exactly_on_mi300(granularity, monkeypatch):
    weight = quantized(uneven(200, 300), granularity)
    monkeypatch.setattr(hardware, "describe", lambda device: GPUS["MI300"])
    assert weight.to("meta").qdata.dtype == torch.float8_e4m3fnuz
    arrived = Float8Tensor(weight.qdata, weight.scale, weight.block_size)
    assert arrived.qdata.dtype == torch.float8_e4m3fnuz
    assert_exact(arrived, weight)


@pytest.mark.mostly_slow(quick=1)
@each_format
def test_codes_and_scales_follow_the_rule(dtype):
    """Worked out in NumPy, and by searching all codes for the nearest, with ties to the even one."""
    largest = FORMATS[dtype].largest
    assert largest == torch.finfo(dtype).max
    dense = uneven(5, 40, block=1)
    dense[0], dense[1] = 0, torch.linspace(-largest, largest, 40).to(dtype).float() * 17 / 16
    dense[1].clamp_(-largest, largest)
    tensor = Float8Tensor.from_hp(dense, PerRow(), float8_dtype=dtype)
    finite = {
        Fraction(value): byte for byte, value in enumerate(all_codes(dtype).float().tolist()) if math.isfinite(value)
    }
    for row, codes, scale in zip(dense.numpy(), tensor.qdata.float().tolist(), tensor.scale, strict=True):
        expected = max(np.abs(row).max() * np.float32(1 / largest), np.float32(2.0**-126))
        assert scale.item() == expected
        for value, code in zip(row * (np.float32(1) / expected), codes, strict=True):
            assert code == min(finite, key=lambda near: (abs(near - Fraction(float(value))), finite[near] % 2))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_number_spoils_exactly_its_block(bad):
    dense = uneven(200, 300)
    dense[130, 5] = bad
    spoiled = torch.zeros(200, 300, dtype=torch.bool)
    spoiled[128:, :128] = True
    assert torch.equal(~Float8Tensor.from_hp(dense, PerBlock([128, 128])).dequantize().isfinite(), spoiled)
