"""Attention over float8 together with torch's bias objects, autocast, forward-mode gradients and graphs."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa

from f8sub import Float8Tensor
from f8sub.ops.attention import reference


def operands(tokens):
    return torch.randn(2, 4, tokens, 32), *(Float8Tensor.from_hp(torch.randn(2, 2, 24, 32)) for _ in "kv")


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_torchs_causal_biases(tokens, bias):
    (query, keys, values), options = operands(tokens), {"attn_mask": bias(tokens, 24), "enable_gqa": True}
    expected = sdpa(query, keys.dequantize(), values.dequantize(), **options)
    assert torch.equal(sdpa(query, keys, values, **options), expected)


@pytest.mark.parametrize("tokens", [1, 5])
def test_autocast_casts_the_mask(tokens):
    given, mask = operands(tokens), torch.randn(tokens, 24).half()
    with torch.autocast("cpu", torch.bfloat16):
        out = sdpa(*given, mask, enable_gqa=True)
    assert torch.equal(out, sdpa(*(part.bfloat16() for part in (*given, mask)), enable_gqa=True))


def test_the_query_carries_its_tangent():
    def tangent(query, *states, **options):
        return torch.func.jvp(lambda query: sdpa(query, *states, **options), (query,), (query,))[1]

    query, keys, values = operands(1)
    with sdpa_kernel(SDPBackend.MATH):
        expected = tangent(query, keys.dequantize(), values.dequantize(), enable_gqa=True)
        torch.testing.assert_close(tangent(query, keys, values, enable_gqa=True), expected)


@pytest.mark.parametrize("slots", [[], [-1, 4], [4, 3, -1, 0]], ids=str)
def test_appending_in_plain_torch_never_looks_at_a_value(slots):
    """Ampere runs it inside CUDA graphs. Meta tensors have no values to look at."""
    states, slots = torch.randn(1, 2, len(slots), 16), torch.tensor(slots, dtype=torch.int64)
    old = Float8Tensor.from_hp(torch.randn(1, 2, 4, 16))
    cache, expected = [part.clone() for part in (old.qdata, old.scale) * 2], old.dequantize()
    reference.append(*(t if t is None else t.to("meta") for t in (states, states, None, None, slots, *cache)))
    reference.append(states, states, None, None, slots, *cache)
    fits = (slots >= 0) & (slots < 4)
    expected[:, :, slots[fits]] = Float8Tensor.from_hp(states).dequantize()[:, :, fits]
    assert torch.equal(cache[2].float() * cache[3], expected)
