"""The kernels of float8 attention, against the reference and against dense attention. Run with -s to see the errors."""

import math

import pytest
import torch
from attention_cases import HARD, normal
from support import relative_error

from f8sub import ops
from f8sub.ops import plans
from f8sub.ops.attention import prefill, prefill_reference

FROM_REFERENCE, FROM_DENSE = 0.01, 0.08


@pytest.fixture(params=["triton", "gluon"])
def attend(request, kernel_device):
    """It gives a backend's output and the reference's. Scratch memory is poisoned, so that unwritten parts show."""
    if request.param == "gluon":
        if kernel_device.type == "cpu":
            pytest.skip("Gluon has no interpreter")
        request.getfixturevalue("hopper")

    def moved(tensor):
        if tensor is None or kernel_device.type == "cpu":
            return tensor
        storage = tensor.untyped_storage().cuda()
        return tensor.new_empty(0, device="cuda").set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def both(q, k, v, mask=None, diagonal=None, scale=None):
        tensors, settings = tuple(map(moved, (q, k, v, mask))), (diagonal, scale or q.shape[-1] ** -0.5)
        plan = prefill.plan_kernels(request.param, prefill.Problem.of(q, k, *settings), tensors)
        poison = [torch.full((1 << n,), 255, dtype=torch.uint8, device=kernel_device) for n in (19, 19, 19, 24)]
        del poison
        return plan.run(tensors).cpu(), prefill_reference.attention(*tensors, *settings).cpu()

    return both


def narrow(*shape, dtype=torch.bfloat16, **heads):
    return [tensor.to(dtype) for tensor in normal(*shape, **heads)]


def assert_close(out, expected):
    """Each row is also held to a wider bound, since one bad row of many would not move the whole."""
    assert relative_error(out, expected) <= FROM_REFERENCE
    out, expected = out.double(), expected.double()
    assert ((out - expected).norm(dim=-1) <= 0.15 * expected.norm(dim=-1)).all()


@pytest.mark.mostly_slow(quick=3)
@pytest.mark.parametrize(
    ("queries", "keys", "head_size", "dtype", "diagonal"),
    [
        (129, 300, 128, torch.bfloat16, None),
        (200, 1, 128, torch.bfloat16, None),
        (1, 257, 128, torch.bfloat16, None),
        (300, 300, 128, torch.bfloat16, 0),
        (70, 391, 128, torch.bfloat16, 321),
        (400, 150, 128, torch.bfloat16, -250),
        (200, 77, 64, torch.float16, 0),
        (65, 140, 72, torch.float16, None),
        (70, 260, 256, torch.bfloat16, 100),
    ],
)
def test_ragged_shapes_grouped_heads_and_strides(attend, queries, keys, head_size, dtype, diagonal):
    inputs = narrow(queries, keys, head_size, dtype=dtype, heads=4, key_heads=2, batch=2)
    q, k, v = (tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs)
    out, expected = attend(q, k, v.contiguous(), None, diagonal, 0.07)
    assert_close(out, expected)
    assert relative_error(out, prefill.dense(q.float(), k.float(), v.float(), None, diagonal, 0.07)) <= FROM_DENSE


def test_inputs_with_no_alignment(attend):
    q, k, v = narrow(70, 130, 65)
    assert_close(*attend(q[..., 1:], k.mT.contiguous().mT[..., 1:], v[..., :64]))


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("diagonal", [None, 0])
@pytest.mark.parametrize("filler", [math.nan, 1e30])
def test_padding_changes_no_bit(attend, filler, diagonal):
    q, k, v = narrow(200, 290, 64, batch=3)
    kept = torch.ones(3, 1, 290, dtype=torch.bool)
    kept[0, :, :150], kept[1, :, 100:], kept[2] = False, False, False
    out, expected = attend(q, k, v, kept, diagonal)
    assert_close(out, expected)
    is_blind, unseen = (expected == 0).all(-1, keepdim=True), ~kept[..., None]
    filled = q.masked_fill(is_blind, filler), k.masked_fill(unseen, filler), v.masked_fill(unseen, filler)
    assert torch.equal(attend(*filled, kept, diagonal)[0], out)


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("low", [-math.inf, torch.finfo(torch.bfloat16).min, -1e4])
def test_additive_masks(attend, low):
    """In the last sequence every key has the low value."""
    q, k, v = narrow(70, 290, 64, heads=2, key_heads=2, batch=3)
    mask = torch.randn(3, 2, 290).bfloat16()
    mask[0, 0, :150], mask[1, :, 100:], mask[2] = low, low, low
    out, expected = attend(q, k, v, mask)
    assert_close(out, expected)
    dense = prefill.dense(q.float(), k.float(), v.float(), mask.float(), None, 0.125)
    for ours, theirs in zip(out.float(), dense, strict=True):
        assert (ours - theirs).norm() <= FROM_DENSE * theirs.norm()


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("which", range(3))
def test_a_bad_number_shows(attend, which, bad):
    inputs = narrow(200, 200, 64)
    inputs[which][0, 0, 150, 3] = bad
    spoiled = attend(*inputs, None, 0)[0][0, 0].isnan().any(-1)
    assert spoiled[150:].all() if which else spoiled.nonzero().flatten().tolist() == [150]


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("sizes", [(1e-30, 1e-30, 1e-30), (0, 1, 0), (1e30, 1, 1e-20), (1, 1e-25, 7e37)])
def test_blocks_of_values_of_any_size(attend, sizes):
    q, k, v = narrow(384, 384, 64)
    v = (v.clamp(-4, 4) * torch.tensor(sizes).repeat_interleave(128)[:, None]).bfloat16()
    out, expected = attend(q, k, v, None, 0)
    assert_close(out.double(), expected.double())


def test_scores_past_the_limit_give_nan(attend):
    q, k, v = narrow(64, 200, 64)
    assert all(out.isnan().all() for out in attend(q * 3000, k * 3000, v))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_device", ["cuda"], indirect=True)
class TestOnAGpu:
    @pytest.mark.parametrize("change", HARD)
    def test_hard_inputs_over_32k_keys(self, attend, change):
        inputs = normal(1024, 32768)
        change(*inputs)
        inputs = [tensor.bfloat16() for tensor in inputs]
        out, expected = attend(*inputs)
        dense = prefill.dense(*(tensor.cuda().float() for tensor in inputs), None, None, 128**-0.5).cpu()
        errors = relative_error(out, expected), relative_error(out, dense)
        print(f"\n{change.__name__}: {errors[0]:.2%} from the reference, {errors[1]:.1%} from dense")
        assert errors[0] <= FROM_REFERENCE and errors[1] <= FROM_DENSE

    @pytest.mark.parametrize(("queries", "keys", "diagonal"), [(1111, 1111, 0), (900, 100, None), (900, 1300, -500)])
    def test_programs_that_take_many_tiles(self, attend, queries, keys, diagonal):
        inputs = narrow(queries, keys, heads=36, key_heads=18, batch=3)
        out, expected = attend(*inputs, None, diagonal)
        assert_close(out, expected)
        assert torch.equal(attend(*inputs, None, diagonal)[0], out)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("dtype", "size", "backend"),
    [(torch.float16, 64, "gluon"), (torch.float32, 64, "sdpa"), (torch.float16, 272, "sdpa")],
)
def test_the_op_picks_its_backend(dtype, size, backend):
    tensors = *(tensor.cuda() for tensor in narrow(200, 200, size, dtype=dtype)), None
    assert plans.explain(prefill.PREFILL, prefill.Settings(0, 0.1), tensors, "").backend == backend
    assert relative_error(ops.attention(*tensors, 0, 0.1), prefill.dense(*tensors, 0, 0.1)) <= FROM_DENSE
