import math
import random
from contextlib import contextmanager

import pytest
import torch
from chains import small_tensor
from support import assert_exact, each_granularity, quantized, relative_error, uneven

from f8sub import Float8Tensor, PerBlock, PerRow, PerTensor
from f8sub.core.formats import FORMATS

BLOCKS = PerBlock([128, 128])


@contextmanager
def refused(weight, error=ValueError, match="refine"):
    codes, scale = weight.qdata.view(torch.uint8).clone(), weight.scale.float().clone()
    with pytest.raises(error, match=match):
        yield
    assert_exact(weight.qdata.view(torch.uint8), codes)
    assert_exact(weight.scale.float(), scale)


@each_granularity
def test_copy_takes_the_values_and_keeps_the_targets_settings(granularity, device):
    target = quantized(uneven(300, 200, device=device), granularity)
    activation, view = target.activation, target[70:]
    source = Float8Tensor.from_hp(uneven(300, 200), granularity)
    assert target.copy_(source, non_blocking=True) is target
    assert_exact(target.cpu(), source)
    assert_exact(view.cpu(), source[70:])
    assert target.activation == activation


@each_granularity
@pytest.mark.parametrize("float8_dtype", FORMATS)
def test_a_dense_source_is_quantized_as_from_hp_does(float8_dtype, granularity):
    dense = uneven(300, 200, dtype=torch.bfloat16)
    target = Float8Tensor.from_hp(torch.ones_like(dense), granularity, float8_dtype=float8_dtype)
    assert_exact(target.copy_(dense), Float8Tensor.from_hp(dense, granularity, float8_dtype=float8_dtype))


@each_granularity
def test_merging_a_lora_delta_requantizes(granularity, device):
    weight = torch.nn.Parameter(Float8Tensor.from_hp(uneven(300, 200, device=device), granularity), False)
    delta = 100 * uneven(300, 200, device=device)
    merged = Float8Tensor.from_hp(weight.dequantize() + delta, granularity)
    weight += delta
    assert_exact(weight, merged)
    weight.data -= 0.5 * delta
    assert_exact(weight, Float8Tensor.from_hp(merged.dequantize() - 0.5 * delta, granularity))


@pytest.mark.parametrize(
    "statement",
    [
        *["w[2:5] = 7", "w[1] = d[0]", "w[2:5] += 7", "w[2:4].add_(d[0], alpha=2)", "w[2].sub_(7)", "w[::2].zero_()"],
        *["w.fill_(torch.tensor(14.0))", "w.copy_(d.long())", "w.copy_(d.double())", "w.t()[:, 3] = d[0]"],
        *["w.copy_(d[:1])", "w[:] = w[3]", "w[1:].copy_(w[:-1].clone())", "w[0].fill_(w[3, 0])"],
    ],
)
def test_ways_to_write(statement):
    """Each row is constant, and 7 times a power of two stays exact."""
    dense = torch.tensor([7.0, 14, 7, 7, 0, 28])[:, None].repeat(1, 4)
    weight = Float8Tensor.from_hp(dense)
    expected = weight.dequantize()
    for w in (weight, expected):
        exec(statement, {"w": w, "d": dense * 3, "torch": torch})
    torch.testing.assert_close(weight.dequantize(), expected, rtol=2e-7, atol=0)


def test_a_dense_target_gets_the_dequantized_values(device):
    weight = Float8Tensor.from_hp(uneven(300, 200, dtype=torch.bfloat16), BLOCKS)
    dense = torch.zeros(2, 300, 200, device=device)
    dense[1] = weight
    assert_exact(dense[1].cpu(), weight.dequantize().float())


def qkv(granularity):
    return [Float8Tensor.from_hp(uneven(n, 256) * size, granularity) for n, size in [(200, 1), (72, 4), (72, 0.25)]]


@pytest.mark.parametrize("granularity", [PerTensor(), BLOCKS])
def test_the_last_scale_does_not_win(granularity, device):
    q, k, _ = qkv(granularity)
    fused = Float8Tensor.empty((344, 256), granularity, device=device)
    fused.narrow(0, 0, 200).copy_(q)
    with refused(fused):
        fused.narrow(0, 200, 72).copy_(k)
    assert_exact(fused[:200].cpu(), q)


@each_granularity
@pytest.mark.parametrize("how", ["empty", "refine"])
def test_a_fine_destination_takes_parts_of_any_scale_and_size(how, granularity, device):
    parts = qkv(granularity)
    if how == "empty":
        fused = Float8Tensor.empty((344, 256), PerBlock([8, 128]), device=device)
        fused = fused.refine((1, 128)) if granularity == PerRow() else fused
    else:
        fused = Float8Tensor.from_hp(uneven(344, 256, device=device), granularity).refine((1, 128))
    for target, part in zip(fused.split([200, 72, 72]), parts, strict=True):
        target.copy_(part)
    assert_exact(fused.cpu(), torch.cat([part.dequantize() for part in parts]))


@each_granularity
def test_pieces_cut_inside_blocks_fill_an_unset_tensor(granularity, device):
    source = Float8Tensor.from_hp(uneven(300, 400, device=device), granularity)
    target = torch.empty_like(source)
    for rows in (slice(170, None), slice(0, 50), slice(50, 170)):
        for columns in (slice(1, None, 2), slice(0, None, 2)):
            target[rows, columns].copy_(source[rows, columns].clone())
    assert_exact(target, source)


@pytest.mark.parametrize("dim", [0, 1])
def test_an_aligned_shard_takes_new_scales(dim):
    weight, source = (Float8Tensor.from_hp(uneven(300, 300), BLOCKS) for _ in range(2))
    expected = weight.dequantize()
    for w in (weight, expected):
        w.narrow(dim, 128, 172).copy_(source.narrow(dim, 128, 172))
    assert_exact(weight, expected)


def test_a_source_on_a_finer_grid_fits_only_if_its_scales_agree():
    weight, source = (Float8Tensor.from_hp(uneven(256, 256), BLOCKS) for _ in range(2))
    assert_exact(weight.copy_(source.refine((1, 32))), source)
    with refused(weight, match="several scales.*refine"):
        weight.copy_(Float8Tensor.from_hp(uneven(256, 256), PerRow()))
    with refused(weight, match=r"offset \(64, 0\).*refine"):
        weight[:128].copy_(source[64:192])


def test_dense_values_keep_a_shared_scale_or_are_refused(device):
    weight = Float8Tensor.from_hp(uneven(256, 256, device=device), BLOCKS)
    before = weight.dequantize()
    values = torch.cat([-before[64:128], 1000 * before[128:]])
    weight[64:].copy_(values)
    assert_exact(weight[:128], torch.cat([before[:64], -before[64:128]]))
    assert relative_error(weight[128:].dequantize(), values[64:]) < 0.03
    with refused(weight):
        weight[64:] += 1000


def test_dense_values_are_not_flushed_to_zero_under_a_shared_scale():
    dense = torch.ones(8, 8)
    dense[7] = 2e-5  # Subnormal codes.
    weight = Float8Tensor.from_hp(dense, PerTensor())
    before = weight.dequantize()
    with refused(weight, match="too small.*refine"):
        weight[:4] = 1e-6
    weight[7] = -before[7]
    assert_exact(weight, torch.cat([before[:7], -before[7:]]))


@pytest.mark.parametrize("rows", [4, 8])
def test_zeros_leave_a_scale_unset(rows):
    weight, part = Float8Tensor.empty((8, 8), PerTensor()), Float8Tensor.from_hp(uneven(4, 8), PerTensor())
    weight[:rows].zero_()
    weight[4:].copy_(part)
    assert_exact(weight, torch.cat([torch.zeros(4, 8), part.dequantize()]))


@pytest.mark.parametrize("is_dense", [True, False])
def test_a_long_step_leaves_the_blocks_that_it_skips(is_dense):
    weight = Float8Tensor.from_hp(uneven(40, 4, block=4), PerBlock([4, 4]))
    expected = weight.dequantize()
    source = weight[1::9].clone()
    source.qdata.copy_(-source.qdata.float())
    source.scale[1] = 5.0  # No element of the view uses this scale.
    weight[1::9].copy_(source.dequantize() if is_dense else source)
    expected[1::9] *= -1
    assert_exact(weight, expected)


def test_source_and_target_may_overlap():
    weight = Float8Tensor.from_hp(uneven(9, 8, block=1))
    expected = weight.dequantize()[:-1]
    assert_exact(weight[1:].copy_(weight[:-1]), expected)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_number_stays_in_its_block(bad):
    dense = uneven(256, 256)
    dense[130, 5] = bad
    spoilt = torch.zeros(256, 256, dtype=torch.bool)
    spoilt[128:, :128] = True
    weight = Float8Tensor.from_hp(dense, BLOCKS)
    for tensor in (weight, torch.empty_like(weight).copy_(dense), torch.empty_like(weight).copy_(weight)):
        assert torch.equal(~tensor.dequantize().isfinite(), spoilt)
    assert torch.equal(torch.cat([weight[100:, 3::5], weight[[0], 3::5]]).dequantize()[:-1].isnan(), spoilt[100:, 3::5])
    weight[130:].copy_(weight[130:].clone())  # A NaN scale agrees with itself.


@pytest.mark.parametrize("is_unset", [True, False])
@pytest.mark.parametrize("is_dense", [True, False])
def test_a_bad_number_does_not_reach_outside_the_target(is_dense, is_unset):
    weight = Float8Tensor.from_hp(uneven(8, 8), PerTensor())
    weight = torch.empty_like(weight) if is_unset else weight
    source = torch.full((4, 8), math.nan)
    with refused(weight):
        weight[:4].copy_(source if is_dense else Float8Tensor.from_hp(source, PerTensor()))


@pytest.mark.parametrize("float8_dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_codes_cross_formats_only_where_that_is_exact(float8_dtype):
    source = Float8Tensor.from_hp(uneven(8, 8), float8_dtype=float8_dtype)
    twin = Float8Tensor.empty((8, 8), float8_dtype=FORMATS[float8_dtype].twin)
    assert_exact(twin.copy_(source), source)
    assert_exact(torch.empty_like(source).copy_(twin), source)
    with refused(source, match="cannot hold"):
        source.copy_(twin.copy_(uneven(8, 8)))  # Now it uses the codes that only fnuz has.
    other = torch.float8_e5m2 if float8_dtype == torch.float8_e4m3fn else torch.float8_e4m3fn
    with refused(source, match="dequantize"):
        source.copy_(Float8Tensor.from_hp(uneven(8, 8), float8_dtype=other))


@pytest.mark.parametrize(
    "statement",
    [
        *["w.copy_(torch.ones(3, 8))", "w.copy_(w[:3])", "w.add_(torch.ones(2, 8, 8))", "w.fill_(torch.ones(8))"],
        *["w[:1].expand(8, 8).copy_(torch.ones(8, 8))", "w.copy_(w.to('meta'))", "w.copy_(torch.ones(8).to('meta'))"],
    ],
)
def test_a_write_that_a_dense_tensor_refuses_changes_nothing(statement):
    weight = Float8Tensor.from_hp(uneven(8, 8))
    with refused(weight, RuntimeError, match=None):
        exec(statement, {"w": weight, "torch": torch})


def test_writes_into_a_meta_tensor_do_nothing():
    weight, source = Float8Tensor.empty((256, 256), BLOCKS, device="meta"), uneven(100, 256)
    assert weight[:100].copy_(source).copy_(Float8Tensor.from_hp(source)).add_(1).is_meta


def test_writes_under_inference_mode_reach_a_weight_made_outside():
    weight, source = (Float8Tensor.from_hp(uneven(8, 8)) for _ in range(2))
    with torch.inference_mode():
        weight[:4].copy_(source[:4])
        weight[4:] = source[4:]
    assert_exact(weight, source)


def test_autograd_notices_a_write_through_a_view():
    weight = Float8Tensor.from_hp(uneven(8, 8))
    out = torch.ones(2, 8, requires_grad=True) @ weight
    weight[:4].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


CODE_DTYPES = [*FORMATS, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]
WRITES = [
    *["t.copy_(c)", "t[...] = c", "t.data = c", "t.data.copy_(c)", "t.add_(c)", "t.sub_(c)", "t += c", "t.data -= c"],
    *["t.fill_(one)", "t.copy_(one)", "t.add_(one)", "t[...] = one", "t.copy_(torch.nn.Parameter(c, False))"],
]


@pytest.mark.parametrize("write", WRITES)
def test_codes_are_never_taken_for_values(write):
    rng = random.Random(write)
    for dtype in CODE_DTYPES * 2:
        weight = small_tensor(rng, rng.choice([None, "ceil", "floor"]))
        target = rng.choice([weight, weight[-1], weight[len(weight) // 2 :], weight.transpose(0, -1)[::2]])
        codes = torch.randint(1, 0x78, target.shape, dtype=torch.uint8)
        names = {"t": target, "c": codes.view(dtype), "one": codes.flatten()[0].view(dtype), "torch": torch}
        with refused(weight, match="without their scales.*load_pretrained"):
            exec(write, names)


def test_values_are_never_taken_for_codes():
    weight, other = (Float8Tensor.from_hp(uneven(8, 8)) for _ in range(2))
    with refused(weight, match="qdata and scale"):
        weight.qdata.copy_(other)


def test_a_compiled_write_refuses_codes():
    weight = Float8Tensor.from_hp(uneven(8, 8))
    with refused(weight, RuntimeError, "without their scales"):
        torch.compile(lambda w, c: w.copy_(c), backend="aot_eager", fullgraph=True)(weight, weight.qdata.clone())
