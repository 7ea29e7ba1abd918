"""The cache's ops, as kernels and in plain torch, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import GPUS

from f8sub import Float8Tensor, PerTensor, ops
from f8sub.kernels.attention import tiles
from f8sub.ops import plans
from f8sub.ops.attention import library, reference

E4M3 = torch.float8_e4m3fn


@pytest.fixture(params=["torch", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch, without_plans):
    """A device, on which the ops run as the parameter says."""
    if request.param != "torch":
        monkeypatch.setattr(library, "reference", None)
    if request.param == "interpreter":
        if torch.cuda.is_available():
            pytest.skip("Triton's interpreter is used only without a GPU")
        pytest.importorskip("interpreter").mend(monkeypatch)
        monkeypatch.setattr(plans, "kernel_refusal", lambda *_, **__: None)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


def operands(device, batch=2, heads=4, key_heads=2, length=600, size=64, dtype=torch.bfloat16, **options):
    """Scales differ by up to 8× between tokens, so that a wrong one shows."""

    def states():
        sizes = 2 ** (3 * torch.rand(batch, key_heads, length, 1, device=device) - 2)
        dense = (torch.randn(batch, key_heads, length, size, device=device) * sizes).to(dtype)
        return Float8Tensor.from_hp(dense, **options)

    return torch.randn(batch, 1, heads, size, device=device, dtype=dtype).transpose(1, 2), states(), states()


def exact(query, keys, values, mask=None, scale=None):
    batch, heads, _, size = query.shape
    keys, values = (t.qdata.double() * t.scale.double() for t in (keys, values))
    scores = query.double().reshape(batch, keys.shape[1], -1, size) @ keys.mT * (scale or size**-0.5)
    scores = scores.view(batch, heads, 1, -1)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return (scores.softmax(-1).view(batch, keys.shape[1], -1, keys.shape[2]) @ values).view(query.shape)


def assert_matches(out, expected):
    """Each head is within its dtype's rounding, plus float16's of the query and the weights."""
    error = (out.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() < torch.finfo(out.dtype).eps / 2 + 1e-3


def sdpa(query, keys, values, mask=None, **options):
    return F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True, **options)


CASES = {
    "split": {"batch": 1, "length": 1100},
    "one-key": {"length": 1},
    "128": {"size": 128, "heads": 8, "length": 130},
    "256-float16": {"size": 256, "dtype": torch.float16, "length": 300, "batch": 1},
    "96-groups-of-3": {"size": 96, "heads": 6, "length": 520, "batch": 1},
    "ungrouped-float32": {"heads": 2, "dtype": torch.float32, "length": 77},
    "group-of-40": {"heads": 40, "key_heads": 1, "length": 50, "batch": 1},
    "per-tensor-e5m2": {"granularity": PerTensor(), "float8_dtype": torch.float8_e5m2, "length": 200},
}


@pytest.mark.mostly_slow(quick=6)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_decode_matches_float64(place, case):
    given = operands(place, **case)
    assert_matches(sdpa(*given, scale=0.1), exact(*given, scale=0.1))


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("kind", ["padded", "window", "holes", "additive", "lowest"])
def test_hidden_slots_do_not_leak(place, kind):
    query, keys, values = operands(place, key_heads=1, length=1100)
    key = torch.arange(1100, device=place)
    visible = {
        "window": torch.stack([(key >= 700) & (key < 830), key == 1099]),
        "holes": torch.stack([key % 3 == 0, (key < 1000) & (key != 300)]),
    }.get(kind, torch.stack([(key >= 133) & (key < 900), key < 900]))[:, None, None]
    bias = torch.randn(visible.shape, device=place) * (kind == "additive")
    hidden = {"additive": -math.inf, "lowest": torch.finfo(torch.float32).min}
    mask = bias.masked_fill(~visible, hidden[kind]) if kind in hidden else visible
    expected = exact(query, keys, values, mask)
    for states in keys, values:
        states.qdata.view(torch.uint8).masked_fill_(~visible.mT, 0x7F)
        states.scale.masked_fill_(~visible.mT, math.nan)
    assert_matches(sdpa(query, keys, values, mask), expected)


@pytest.mark.slow
def test_a_window_far_into_a_long_split(place, monkeypatch):
    monkeypatch.setattr(tiles, "_splits", lambda *_: 2)
    given, key = operands(place, batch=1, key_heads=1, length=8500, size=128), torch.arange(8500, device=place)
    for mask in (key > 4001) & (key < 4300), key > 8400, (key == 3) | (key > 8490) & (key != 8495):
        assert_matches(sdpa(*given, mask), exact(*given, mask))
    monkeypatch.setattr(tiles, "_splits", lambda *_: 3)
    plans.forget()
    mask = (key > 6000) & (key < 6400)
    assert_matches(sdpa(*given, mask), exact(*given, mask))


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize(("heads", "size"), [(1, 64), (16, 128)])
def test_eight_warps(place, heads, size, monkeypatch):
    monkeypatch.setattr(tiles, "_splits", lambda *_: 1)
    assert tiles.for_decode(1, 2100, size, GPUS["H100"]).warps == 8
    given = operands(place, batch=1, heads=heads, key_heads=1, length=2100, size=size)
    mask = torch.arange(2100, device=place) % 7 > 0
    assert_matches(sdpa(*given, mask), exact(*given, mask))


@pytest.mark.mostly_slow(quick=3)
@pytest.mark.parametrize(("fill", "size"), [(-3e8, 1), (-1e8, 0.02), (-1e9, 1e-14), (-1e9, 1e-22), (-1e4, 1)])
def test_keys_hidden_by_a_large_finite_bias(place, fill, size):
    query, keys, values = operands(place, batch=1, length=300)
    values.scale *= size
    mask = torch.zeros(1, 1, 1, 300, device=place)
    mask[..., :130] = fill
    assert_matches(sdpa(query, keys, values, mask), exact(query, keys, values, mask))


def test_a_mask_for_each_head(place):
    given = operands(place, length=100)
    slopes = -torch.arange(4, device=place).view(4, 1, 1) * torch.arange(100, device=place) / 16
    assert_matches(sdpa(*given, slopes), exact(*given, slopes))


def test_one_key_under_a_mask(place):
    given = operands(place, length=1)
    assert_matches(sdpa(*given, torch.ones(1, 1, dtype=torch.bool, device=place)), exact(*given))


def test_a_row_without_keys_gives_zeros(place):
    mask = torch.tensor([False, True], device=place).view(2, 1, 1, 1)
    given = operands(place, key_heads=1)
    out = sdpa(*given, mask)
    assert not out[0].any()
    assert_matches(out[1], exact(*given)[1])


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize(("query_size", "value_size"), [(2.0**60, 2.0**-70), (2.0**-60, 2.0**100)])
def test_magnitudes_far_outside_float16(place, query_size, value_size):
    query, keys, values = operands(place, key_heads=1)
    keys.scale /= query_size
    values.scale *= value_size
    assert_matches(sdpa(query * query_size, keys, values), exact(query * query_size, keys, values))


@pytest.mark.mostly_slow(quick=1)
def test_a_huge_value_that_is_not_attended_to_and_zeros_that_are(place):
    query, keys, values = operands(place, key_heads=1)
    bias = torch.zeros(600, device=place)
    bias[5], values.scale[:, :, 5] = -60, 2.0**40
    values.qdata.view(torch.uint8)[:, :, 128:400], values.scale[:, :, 128:400] = 0, 2.0**-126
    assert_matches(sdpa(query, keys, values, bias), exact(query, keys, values, bias))


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize("part", ["query", "key codes", "key scales", "value codes", "value scales"])
def test_nan_stays_visible_and_local(place, part):
    query, keys, values = operands(place, key_heads=1)
    states = keys if "key" in part else values
    if "codes" in part:
        states.qdata.view(torch.uint8)[1, 0, 300, 0] = 0x7F
    else:
        (query[1, :, 0] if part == "query" else states.scale[1, :, 300])[:, 0] = math.nan
    out = sdpa(query, keys, values)
    assert out[0].isfinite().all() and out[1, :, 0, 0].isnan().all()


@pytest.mark.parametrize("static", [None, [0.004], [0.01, 0.002, 0.1]], ids=["dynamic", "tensor", "head"])
def test_append_encodes_as_numerics_does(place, static):
    keys, values = (torch.randn(2, 6, 3, size, device=place).bfloat16().transpose(1, 2) for size in (48, 64))
    keys[0, 0, 1], keys[1, 2, 2, 5], values[0, 1, 3, 0] = 0, math.inf, math.nan
    static = static and torch.tensor(static, device=place)
    cache = [torch.ones(2, 3, 8, size, device=place) for size in (48, 1, 64, 1)]
    cache[0], cache[2] = cache[0].to(E4M3), cache[2].to(E4M3)
    expected = [part.float().clone() for part in cache]
    new = *reference.encoded(keys, static, E4M3), *reference.encoded(values, static, E4M3)
    for part, tokens in zip(expected, new, strict=True):
        part[:, :, [6, 7, 0, 1]] = tokens.float()[:, :, 1:5]
    ops.append(keys, values, static, static, torch.tensor([-1, 6, 7, 0, 1, 8], device=place), *cache)
    torch.testing.assert_close([part.float() for part in cache], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_128k_keys_match_float64_and_repeat_exactly_without_a_dense_copy():
    given = operands("cuda", batch=1, heads=32, key_heads=8, length=131072, size=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = sdpa(*given)
    assert torch.cuda.max_memory_allocated() - before < given[1].qdata.numel() / 50
    assert_matches(out, exact(*given))
    assert all(torch.equal(sdpa(*given), out) for _ in range(20))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    query, keys, values = operands("cuda", batch=1, heads=4, key_heads=1, length=64, size=128)
    length = 2**24 + 64
    cache = [t.new_zeros(1, 1, length, t.shape[3]) for t in (keys.qdata, keys.scale, values.qdata, values.scale)]
    slots = torch.arange(length - 64, length, device="cuda")
    ops.append(keys.dequantize(torch.float32), values.dequantize(torch.float32), None, None, slots, *cache)
    mask = (torch.arange(length, device="cuda") >= length - 64).view(1, 1, 1, -1)
    assert_matches(ops.decode(query, *cache, mask, 128**-0.5), exact(query, keys, values))


def test_short_contexts_take_one_launch_and_long_ones_one_wave():
    card = GPUS["H100"]
    assert tiles.for_decode(8, 256, 128, card).splits == 1
    for groups, keys in (8, 32768), (128, 8192):
        assert 0.95 < groups * tiles.for_decode(groups, keys, 128, card).splits / card.processors <= 1
