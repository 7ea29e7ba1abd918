"""Float8 attention's rounding, against dense SDPA. Run with -s to see the errors."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_cases import HARD, normal
from support import relative_error

from f8sub.ops.attention import prefill_reference

BOUND = 0.08


def attention(q, k, v, kept=None, is_causal=False, scale=None):
    mask = kept if kept is None else kept[:, None]
    return prefill_reference.attention(q, k, v, mask, 0 if is_causal else None, scale or q.shape[-1] ** -0.5)


def dense(q, k, v, kept=None, is_causal=False, scale=None):
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    mask = mask.tril() if is_causal else mask
    mask = mask if kept is None else mask & kept[:, None, None]
    return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, scale=scale, enable_gqa=True)


@pytest.mark.mostly_slow(quick=4)
@pytest.mark.parametrize("change", HARD)
def test_hard_inputs_over_32k_keys(change):
    inputs = normal(128, 32768)
    change(*inputs)
    inputs = [tensor.bfloat16() for tensor in inputs]
    error = relative_error(attention(*inputs), dense(*inputs))
    print(f"\n{change.__name__}: {error:.1%}")
    assert error <= BOUND


@pytest.mark.slow
def test_the_error_grows_with_the_spread_of_the_scores():
    q, k, v = (tensor.bfloat16() for tensor in normal(256, 32768))
    errors = [relative_error(attention(q * factor, k, v), dense(q * factor, k, v)) for factor in (1, 2, 3)]
    print("\nq times 1, 2 and 3:", *(f"{error:.1%}" for error in errors))
    assert errors[0] < BOUND < errors[1] < errors[2] < 0.12


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "head_size", "dtype"),
    [
        (300, 300, 64, torch.bfloat16),
        (129, 77, 128, torch.float16),
        (50, 391, 256, torch.bfloat16),
        (140, 128, 72, torch.float16),
        (1, 200, 64, torch.float32),
        (200, 1, 64, torch.float32),
    ],
)
def test_ragged_shapes_grouped_heads_and_strides(queries, keys, head_size, dtype, is_causal):
    inputs = normal(queries, keys, head_size, heads=6, key_heads=2, batch=2)
    q, k, v = (tensor.to(dtype).transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs)
    options = {"is_causal": is_causal, "scale": 0.05}
    out, expected = attention(q, k, v, **options), dense(q, k, v, **options)
    assert (out.dtype, out.shape) == (dtype, expected.shape)
    assert relative_error(out, expected) <= BOUND


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("filler", [math.nan, math.inf, 1e30])
def test_padding_changes_no_bit_and_a_row_without_keys_is_as_in_sdpa(filler, is_causal):
    q, k, v = normal(300, 340, 64, heads=2, batch=3)
    kept = torch.ones(3, 340, dtype=torch.bool)
    kept[0, :150], kept[1, 200:], kept[2] = False, False, False
    out, expected = attention(q, k, v, kept, is_causal=is_causal), dense(q, k, v, kept, is_causal)
    assert relative_error(out, expected) <= BOUND
    is_blind = (expected == 0).all(-1, keepdim=True)
    assert is_blind[2].all()
    assert torch.equal((out == 0).all(-1, keepdim=True), is_blind)

    unseen = (~kept | (is_causal & (torch.arange(340) >= 300)))[:, None, :, None]
    filled = q.masked_fill(is_blind, filler), k.masked_fill(unseen, filler), v.masked_fill(unseen, filler)
    assert torch.equal(attention(*filled, kept, is_causal=is_causal), out)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_empty_inputs(queries, keys):
    assert torch.equal(attention(*normal(queries, keys, 64)), torch.zeros(1, 1, queries, 64))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_number_always_shows_and_a_bad_query_spoils_only_its_row(bad):
    def spoiled(which):
        inputs = normal(200, 200, 64)
        inputs[which][0, 0, 150, 3] = bad
        return attention(*inputs, is_causal=True)[0, 0].isnan().any(-1)

    assert spoiled(0).nonzero().flatten().tolist() == [150]
    assert spoiled(1)[150:].all()
    assert spoiled(2)[150:].all()


def test_the_largest_values_stay_finite():
    q, k, v = (tensor.half() for tensor in normal(64, 64, 64))
    v.fill_(torch.finfo(v.dtype).max)
    assert relative_error(attention(q, k, v), v.float()) <= 0.01


@pytest.mark.parametrize("which", [0, 1])
def test_an_overflow_in_the_rotation_shows_as_nan(which):
    inputs = normal(64, 64, 64)
    inputs[which][0, 0, 5] = torch.finfo(torch.float32).max
    assert attention(*inputs)[0, 0, 5].isnan().all()
