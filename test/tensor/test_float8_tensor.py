import numpy as np
import pytest
import torch
import torch.nn.functional as F
from chains import aliases
from support import assert_exact, each_granularity, quantized, relative_error, uneven

from f8sub import Float8DynamicConfig, Float8Tensor, PerBlock, PerRow, PerTensor
from f8sub.core.formats import FORMATS

BLOCKS = PerBlock([128, 128])
CODES = torch.tensor([[1.0, 2, 3], [4, 5, 6], [7, 8, -9]]).to(torch.float8_e4m3fn)
SCALE = torch.tensor([[1.0, 10], [100, 1000]])


def test_a_value_is_its_code_times_its_scale():
    ragged = Float8Tensor(CODES, SCALE, (2, 2))
    assert ragged.dequantize().tolist() == [[1, 2, 30], [4, 5, 60], [700, 800, -9000]]
    assert aliases(ragged.qdata, CODES) and aliases(ragged.scale, SCALE)
    assert (ragged.dtype, ragged.activation, torch.dequantize(ragged).dtype) == (torch.float32, None, torch.float32)
    offset = Float8Tensor(CODES, SCALE, [2, 2], torch.float16, block_offset=[1, 0])
    assert offset.dequantize().tolist() == [[1, 2, 30], [400, 500, 6000], [700, 800, -9000]]
    assert (offset.dequantize().dtype, offset.dequantize(torch.float64).dtype) == (torch.float16, torch.float64)


@each_granularity
@pytest.mark.parametrize("index", [np.s_[:], np.s_[70:, 130:], np.s_[6::4], np.s_[:0], np.s_[5], np.s_[5, 5]], ids=str)
def test_the_public_attributes_rebuild_a_tensor(index, granularity):
    w = Float8Tensor.from_hp(uneven(300, 300), granularity)[index]
    assert_exact(Float8Tensor(w.qdata, w.scale, w.block_size, block_offset=w.block_offset), w)
    assert_exact(w.refine(w.block_size), w)


def test_uneven_cells_are_not_reported_as_blocks():
    """As blocks of 128 at offset 100, these two scales would fit, and go to the wrong rows."""
    w = Float8Tensor.from_hp(uneven(250, 128), BLOCKS)[100::3]
    with pytest.raises(ValueError, match="need a scale of shape"):
        Float8Tensor(w.qdata, w.scale, w.block_size, block_offset=w.block_offset)
    assert w.refine(w.block_size).scale.shape == (50, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qdata": CODES.float()}, "qdata's dtype must be one of"),
        ({"scale": SCALE.bfloat16()}, r"scale.float\(\)"),
        ({"scale": SCALE.to("meta")}, "one device"),
        ({"scale": SCALE.flatten()}, r"need a scale of shape \(2, 2\)"),
        ({"scale": SCALE[:1].expand(2, 2)}, r"scale.contiguous\(\)"),
        ({"block_size": (1, 3)}, r"need a scale of shape \(3, 1\)"),
        *[({"block_size": bad}, "block_size needs an int") for bad in (2, (2,), (2, 0), (2, -1), (2, 2.0), (2, True))],
        ({"block_offset": (2, 0)}, "inside block_size"),
        ({"block_offset": (-1, 0)}, "block_offset needs an int"),
        ({"dtype": torch.int8}, "dense dtype"),
        ({"activation": PerRow()}, "activation must be"),
        ({"mm_config": "fast"}, "mm_config must be"),
    ],
)
def test_the_constructor_names_what_is_wrong(changes, message):
    with pytest.raises(ValueError, match=message):
        Float8Tensor(**{"qdata": CODES, "scale": SCALE, "block_size": (2, 2)} | changes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Float8Tensor(CODES, 1.0, (3, 3)), TypeError, "must be tensors"),
        (lambda: Float8Tensor.from_hp([1.0]), TypeError, "torch.Tensor"),
        (lambda: Float8Tensor.from_hp(SCALE.long()), ValueError, "dense dtype"),
        (lambda: Float8Tensor.from_hp(SCALE, "row"), ValueError, "Invalid granularity"),
        (lambda: Float8Tensor.from_hp(SCALE, PerRow(2)), ValueError, "Invalid granularity"),
        (lambda: Float8Tensor.from_hp(SCALE, float8_dtype=torch.int8), ValueError, "float8_dtype"),
        (lambda: Float8Tensor.from_hp(Float8Tensor.from_hp(SCALE)), ValueError, "already quantized"),
        (lambda: Float8Tensor.from_hp(SCALE).dequantize(torch.int8), ValueError, "dtype must be"),
        (lambda: Float8Tensor.empty(3), ValueError, "size must be"),
        (lambda: Float8Tensor.empty((3, -1)), ValueError, "size must be"),
        (lambda: Float8Tensor.empty((256, 256), BLOCKS).refine((48, 128)), ValueError, "must divide"),
        (lambda: Float8Tensor.empty((256, 256), BLOCKS).refine((256, 128)), ValueError, "must divide"),
        (lambda: Float8Tensor.empty((256, 256), BLOCKS).refine((64,)), ValueError, "each dimension"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@each_granularity
@pytest.mark.parametrize("float8_dtype", FORMATS)
def test_from_hp_is_close_in_every_format(float8_dtype, granularity):
    dense = uneven(300, 200, dtype=torch.bfloat16).requires_grad_()
    weight = Float8Tensor.from_hp(dense, granularity, float8_dtype=float8_dtype)
    assert (weight.qdata.dtype, weight.scale.dtype, weight.dtype) == (float8_dtype, torch.float32, torch.bfloat16)
    assert not weight.requires_grad
    assert relative_error(weight.dequantize(), dense) < (0.03 if "e4m3" in str(float8_dtype) else 0.06)


def test_per_row_reduces_the_dimension_that_it_names():
    dense = uneven(3, 20, 30, block=1)
    columns = Float8Tensor.from_hp(dense, PerRow(-2))
    assert (columns.block_size, columns.scale.shape) == ((1, 20, 1), (3, 1, 30))
    assert_exact(columns, Float8Tensor.from_hp(dense.mT, PerRow()).mT)


def test_empty_reads_as_zeros_and_has_the_settings_asked_for(device):
    activation = Float8DynamicConfig(BLOCKS).activation
    weight = Float8Tensor.empty((3, 200, 130), BLOCKS, dtype=torch.float16, device=device, activation=activation)
    assert (weight.block_size, weight.activation) == ((1, 128, 128), activation)
    assert_exact(weight, torch.zeros(3, 200, 130, dtype=torch.float16, device=device))
    assert_exact(weight.scale, torch.zeros(3, 2, 2, device=device))


@each_granularity
@pytest.mark.parametrize("block_size", [(1, 1), (1, 128), (64, 32)])
def test_refine_is_an_exact_copy(block_size, granularity):
    shard = quantized(uneven(300, 400), granularity)[70:, 100:]
    block_size = (1, block_size[1]) if granularity == PerRow() else block_size
    refined = shard.refine(block_size)
    assert_exact(refined, shard)
    assert (refined.block_size, refined.activation) == (block_size, shard.activation)
    assert not aliases(refined.qdata, shard.qdata) and not aliases(refined.scale, shard.scale)


def test_repr_is_one_line():
    assert repr(quantized(uneven(300, 200, dtype=torch.bfloat16), BLOCKS)[70:]) == (
        "Float8Tensor(shape=(230, 200), float8_e4m3fn as bfloat16, block_size=(128, 128), block_offset=(70, 0), "
        "dynamic, device=cpu)"
    )
    assert f"{Float8Tensor.empty((), PerTensor(), device='meta')}" == (
        "Float8Tensor(shape=(), float8_e4m3fn as float32, block_size=(), weight-only, device=meta)"
    )


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize(
    "expression",
    [
        *["w + 1", "d * w", "-w", "w.sum()", "w.abs().max()", "w == w", "torch.equal(w, w)", "w.isnan()", "w.mul_(2)"],
        *["d.add_(w)", "w.add_(w)", "F.relu(w)", "F.softmax(w, 0)", "F.layer_norm(d, (4, 4), w)", "w.normal_()"],
        *["w.flip(0)", "w.diagonal()", "w.t_()", "w.resize_(2)", "w.view(torch.int32)", "w.long()", "w.to(w.qdata)"],
        *["torch.cat([w, d])", "d[w]", "w.__setitem__([0, 2], 1.0)", "w.copy_(d * 1j)", "torch.add(d, d, out=w)"],
        *["w[0, 0].item()", "bool(w[0, 0])", "w.tolist()", "w.numpy()", "np.asarray(w)", "torch.from_dlpack(w)"],
        *["int(w.data_ptr())", "w.untyped_storage().data_ptr()", "F.conv2d(d[None], w[None, None])"],
        *["F.embedding(torch.tensor([0]), w, max_norm=1.0)", "torch.cat([w, w], out=d)"],
    ],
)
def test_an_op_without_a_float8_meaning_names_dequantize(expression, is_inference):
    dense = uneven(4, 4)
    names = {"w": Float8Tensor.from_hp(dense), "d": dense, "torch": torch, "F": F, "np": np}
    with torch.inference_mode(is_inference), pytest.raises(RuntimeError, match=r"dequantize\(\)"):
        eval(expression, names)
