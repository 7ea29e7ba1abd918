import itertools

import pytest
import torch
from chains import aliases
from support import assert_exact, each_granularity, quantized, uneven
from torch.utils._python_dispatch import TorchDispatchMode

from f8sub import Float8Tensor, PerBlock, PerRow, PerTensor
from f8sub.core.formats import FORMATS

BLOCKS = PerBlock([128, 128])

MATRIX_VIEWS = [
    *["w[64:]", "w[:192]", "w[:, :192]", "w[:192][96:]", "w[1]", "w[-1]", "w[:, 130]", "w[200, 130]", "w[130:131]"],
    *["w[::2]", "w[5::3, 1::7]", "w[3::200]", "w[::128]", "w[::3][10::5]", "w[-70:-3]", "w[-999:999]"],
    *["w.chunk(2, 1)[1]", "torch.chunk(w, 2, dim=0)[1]", "w.split([100, 30, 254])[1]", "w.split(96, dim=-1)[2]"],
    *["w.tensor_split(5)[3]", "w.unbind(1)[129]", "w.narrow(-1, 100, 50)", "w.narrow(0, -10, 10)"],
    *["w.t()", "w.T", "w.mT", "w.t()[:128]", "w.transpose(-1, 0)", "w.permute(-1, 0)", "w.movedim(0, 1)"],
    *["w[None]", "w[..., None]", "w.unsqueeze(1).squeeze()", "w[130:131].squeeze(0)", "w.squeeze((0, 1))"],
    *["w.expand(3, -1, -1)", "w[130:131].expand(200, -1)", "w[:, 130:131].expand(2, -1, 7)"],
    *["w.view(3, 128, 320)", "w.view(6, 64, 320)", "w[64:].view(-1, 32, 320)", "w.view(384, 5, 64)"],
    *["w[:, :256].unflatten(1, (2, 128))", "w.t().reshape(320, 1, 384)", "w.detach()", "w.data", "w[...]"],
]
EXPERT_VIEWS = [
    *["w[1]", "w[1:3]", "w[:, 1:-1]", "w[:, :, 1:-1]", "w[2, 100:, ::3]", "w[:, 130]", "w[..., 5]", "w.unbind()[3]"],
    *["w.mT", "w.permute(2, 0, 1)", "w.chunk(2, -2)[1]", "w.mT.chunk(2, -1)[1]", "w.chunk(2, -1)[1]"],
    *["w.flatten(0, 1)", "w.flatten(0, 1).unflatten(0, (4, -1))", "w.view(2, 2, 256, 200)", "w[1:2].squeeze(0)"],
]


def check_view(expression, weight):
    view, expected = (eval(expression, {"w": w, "torch": torch}) for w in (weight, weight.dequantize()))
    assert_exact(view, expected)
    assert aliases(view.qdata, weight.qdata) and aliases(view.scale, weight.scale)
    assert (view.stride(), view.storage_offset()) == (expected.stride(), expected.storage_offset())
    assert view.is_contiguous() == expected.is_contiguous()
    assert (view.activation, view.mm_config) == (weight.activation, weight.mm_config)


@each_granularity
@pytest.mark.parametrize("expression", MATRIX_VIEWS)
def test_a_view_is_exact_and_aliases_with_true_strides(expression, granularity):
    weight = quantized(uneven(384, 320, dtype=torch.bfloat16), granularity)
    check_view(expression, weight)
    with torch.inference_mode():
        check_view(expression, weight)
        made_inside = weight.clone()
        check_view(expression, made_inside)
    check_view(expression, made_inside)


@each_granularity
@pytest.mark.parametrize("expression", EXPERT_VIEWS)
def test_views_of_expert_weights(expression, granularity):
    check_view(expression, quantized(uneven(4, 256, 200, block=2), granularity))


@pytest.mark.parametrize("float8_dtype", FORMATS)
def test_views_in_every_format(float8_dtype):
    check_view("w.t()[70:, 5::3]", Float8Tensor.from_hp(uneven(300, 200), BLOCKS, float8_dtype=float8_dtype))


def test_all_aligned_row_slices_of_a_block_weight():
    weight = Float8Tensor.from_hp(uneven(512, 256), BLOCKS)
    dense = weight.dequantize()
    bounds = list(itertools.combinations(range(0, 513, 16), 2))
    assert len(bounds) == 528
    assert [(a, b) for a, b in bounds if not torch.equal(weight[a:b].dequantize(), dense[a:b])] == []


@pytest.mark.parametrize(
    ("granularity", "expression", "block_size", "block_offset", "scale_shape"),
    [
        (PerRow(), "w.t()", (320, 1), (0, 0), (1, 384)),
        (PerRow(), "w[None, 3:9, :50]", (1, 1, 50), (0, 0, 0), (1, 6, 1)),
        (PerRow(0), "w[:100, 20:]", (100, 1), (0, 0), (1, 300)),
        (PerTensor(), "w[None, 3:9, :50]", (1, 6, 50), (0, 0, 0), (1, 1, 1)),
        (BLOCKS, "w[192:, 100:130]", (128, 128), (64, 100), (2, 2)),
        (BLOCKS, "w[64::2]", (64, 128), (32, 0), (3, 3)),
        (BLOCKS, "w[64::3]", (1, 128), (0, 0), (3, 3)),
    ],
)
def test_the_grid_that_a_view_reports(granularity, expression, block_size, block_offset, scale_shape):
    view = eval(expression, {"w": Float8Tensor.from_hp(uneven(384, 320), granularity)})
    assert (view.block_size, view.block_offset, view.scale.shape) == (block_size, block_offset, scale_shape)


def test_a_reshape_that_no_grid_describes_names_a_way_out_that_works():
    weight = Float8Tensor.from_hp(uneven(256, 256), BLOCKS)
    with pytest.raises(ValueError, match=r"refine\(\).*dequantize\(\)"):
        weight.reshape(-1)
    assert_exact(weight.refine((1, 128)).reshape(-1), weight.dequantize().reshape(-1))


@pytest.mark.parametrize("copy", [torch.clone, torch.empty_like, lambda w: w.half(), lambda w: w[[1, 0]]])
def test_a_copy_of_transposed_experts_can_still_be_flattened(copy):
    experts = copy(Float8Tensor.from_hp(uneven(2, 256, 384), BLOCKS).mT).mT
    assert_exact(experts.reshape(512, 384), experts.dequantize().reshape(512, 384))


@pytest.mark.parametrize(
    "expression",
    ["w[8]", "w[::-1]", "w.narrow(0, 5, 9)", "w.view(7, 7)", "w.t().view(48)", "w.permute(0, 0)", "w.expand(3, 3)"],
)
def test_bad_arguments_raise_what_a_dense_tensor_raises(expression):
    dense = uneven(8, 6)
    with pytest.raises((IndexError, RuntimeError, ValueError)) as expected:
        eval(expression, {"w": dense})
    with pytest.raises(expected.type):
        eval(expression, {"w": Float8Tensor.from_hp(dense, PerTensor())})


@each_granularity
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0), (1, 1), (1, 200), (200, 1), (2, 0, 3)])
def test_empty_and_size_one_dimensions(shape, granularity):
    weight = Float8Tensor.from_hp(uneven(*shape), granularity)
    for expression in [
        *["w.mT", "w[1:]", "w[:0]", "w[9:3]", "w[..., ::2]", "w.squeeze()", "w.flatten()", "w.chunk(2)[0]"],
        *["w.expand(0, *w.shape)", "w.clone()", "torch.cat([w, w])", "torch.stack([w, w], 1)", "w[[]]"],
        *["w.clone().copy_(w)", "w.clone().add_(0).zero_()", "w[:0].reshape(0, 4)"],
    ]:
        assert_exact(*(eval(expression, {"w": w, "torch": torch}) for w in (weight, weight.dequantize())))


def test_a_tensor_without_dimensions():
    scalar = Float8Tensor.from_hp(torch.tensor(3.5), PerTensor())
    assert (scalar.block_size, scalar.dequantize().item()) == ((), 3.5)
    for expression in [
        *["w.t()", "w.transpose(0, -1)", "w.squeeze()", "w.squeeze(0)", "w[None]", "w.expand(2, 3)", "w.view(1, 1)"],
        *["w.clone().fill_(7)", "torch.stack([w, w])", "w.index_select(0, torch.tensor([0]))", "w[True]"],
    ]:
        assert_exact(*(eval(expression, {"w": w, "torch": torch}) for w in (scalar, scalar.dequantize())))


class Recorder(TorchDispatchMode):
    """The ops that run on codes and scales."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if Float8Tensor in types:
            return NotImplemented
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


@each_granularity
def test_a_view_costs_the_same_whatever_the_size(granularity):
    runs = []
    for size in (512, 2**28):
        weight = Float8Tensor.empty((size, size), granularity, device="meta")
        with Recorder() as recorder:
            weight.view(-1, 64, size)[1:, 3, 70::3].t().chunk(2)[1][None].expand(2, -1, -1)
        assert recorder.ops and all(op.is_view for op in recorder.ops)
        runs.append(recorder.ops)
    assert runs[0] == runs[1]


@each_granularity
def test_clone_frees_a_shard_from_its_parent(granularity):
    shard = Float8Tensor.from_hp(uneven(1024, 512), granularity)[192:300, 100:]
    clone = shard.clone()
    assert_exact(clone, shard)
    assert all(part.untyped_storage().nbytes() == part.nbytes for part in (clone.qdata, clone.scale))
    assert shard._grid.shares and not clone._grid.shares
