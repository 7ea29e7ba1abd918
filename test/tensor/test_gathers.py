import pytest
import torch
import torch.nn.functional as F
from chains import aliases
from support import assert_exact, each_granularity, quantized, uneven

from f8sub import Float8MMConfig, Float8Tensor, PerBlock, PerRow, PerTensor
from f8sub.core.formats import FORMATS

BLOCKS = PerBlock([128, 128])

GATHERS = [
    *["w.index_select(0, i % 3)", "w.index_select(1, i)", "w.index_select(-1, i.int())", "w.index_select(1, i[:0])"],
    *["w.index_select(1, i[1])", "w[[2, 0, -1]]", "w[:, i]", "w[:, -i]", "w[..., i.view(2, 2)]", "w[:, i.cpu()]"],
    *["w[i % 3, i]", "w[i % 3, :, i]", "w[:, i[:, None], i]", "w[i % 3, i, i]", "w[1, i, 70:]", "w[:, 5::3][:, i % 9]"],
    *["w[:, rows]", "w[mask]", "w[..., None][mask, i[1:2]]", "w[1].t()[:, rows]", "w[1, 70:, 9:].t().contiguous()"],
    *["torch.cat([w, w[:1]])", "torch.cat([w[0], w[1]])", "torch.cat([w[0, :100], w[1, 70:], w[2, ::3]])"],
    *["torch.cat([w[0, 5:], w[1, :-5]], -1)", "torch.cat([w[0, :0], w[1]])", "torch.hstack([w[0], w[1]])"],
    *["torch.stack([w[2], w[0]])", "torch.stack([w[2, 5:], w[0, :-5]], -1)", "torch.stack(w.unbind(1), 1)"],
]


@each_granularity
@pytest.mark.parametrize("expression", GATHERS)
def test_a_gather_is_an_exact_copy(expression, granularity, device):
    weight = quantized(uneven(3, 260, 200, block=2, device=device), granularity)
    mask = torch.rand(3, 260, device=device) < 0.3
    names = {"torch": torch, "i": torch.tensor([199, 0, 128, 127], device=device), "mask": mask, "rows": mask[0]}
    result, expected = (eval(expression, names | {"w": w}) for w in (weight, weight.dequantize()))
    assert_exact(result, expected)
    assert result.activation == weight.activation and not result._grid.shares
    assert not aliases(result.qdata, weight.qdata) and not aliases(result.scale, weight.scale)


@pytest.mark.parametrize("float8_dtype", FORMATS)
def test_gathers_in_every_format(float8_dtype):
    weight = Float8Tensor.from_hp(uneven(200, 200), BLOCKS, float8_dtype=float8_dtype)
    assert_exact(*(torch.cat([w[[150, 3]], w[70:]]) for w in (weight, weight.dequantize())))


@pytest.mark.parametrize("index", [torch.tensor([8]), torch.tensor([-9]), torch.ones(5, dtype=torch.bool)])
@each_granularity
def test_an_index_that_does_not_fit_raises(index, granularity):
    with pytest.raises(IndexError):
        Float8Tensor.from_hp(uneven(8, 6), granularity)[index]


@each_granularity
def test_embedding_gives_dense_rows(granularity, device):
    weight = Float8Tensor.from_hp(uneven(300, 200, dtype=torch.bfloat16, device=device), granularity)
    tokens = torch.tensor([[299, 0, 128], [5, 5, 127]], device=device)
    for ids in (tokens, tokens[0, 0], tokens[:0], tokens.t().int()):
        rows = F.embedding(ids, weight, padding_idx=0)
        assert type(rows) is torch.Tensor
        assert_exact(rows, F.embedding(ids, weight.dequantize()))


@pytest.mark.parametrize(
    ("granularity", "rows", "block_size"),
    [
        (PerTensor(), (256, 64, 64), (64, 256)),
        (PerRow(), (256, 64, 64), (1, 256)),
        (BLOCKS, (256, 128, 100), (128, 128)),
        (BLOCKS, (192, 64, 64), (64, 128)),
    ],
)
def test_cat_keeps_each_part_on_its_own_scales(granularity, rows, block_size):
    parts = [quantized(uneven(n, 256) * size, granularity) for n, size in zip(rows, (1, 4, 0.25), strict=True)]
    fused = torch.cat(parts)
    assert_exact(fused, torch.cat([part.dequantize() for part in parts]))
    assert fused.block_size == block_size


@each_granularity
@pytest.mark.parametrize("dim", [0, 1])
def test_shards_go_back_onto_their_parents_grid(dim, granularity):
    weight = quantized(uneven(300, 400), granularity)
    joined = torch.cat([shard.clone() for shard in weight.chunk(7, dim)], dim)
    assert joined._grid == weight._grid
    assert_exact(joined, weight)


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda dense: Float8Tensor.from_hp(dense), "activation spec"),
        (lambda dense: quantized(dense, PerRow(), weight_dtype=torch.float8_e5m2), "float8 format"),
        (lambda dense: quantized(dense, PerRow(), mm_config=Float8MMConfig(emulate=True)), "mm_config"),
        (lambda dense: quantized(dense, PerRow()).half(), "dtype"),
        (lambda dense: quantized(dense, PerRow()).t(), "K axis"),
    ],
)
def test_parts_with_different_settings_are_not_joined(other, cause, join):
    dense = uneven(8, 8)
    with pytest.raises(ValueError, match=f"differ in {cause}"):
        join([quantized(dense, PerRow()), other(dense)])


def test_an_empty_part_has_no_say_in_the_settings():
    weight = quantized(uneven(8, 8), PerRow())
    joined = torch.cat([weight[:0].reshape(0, 8), weight])
    assert (joined._grid, joined.activation) == (weight._grid, weight.activation)


def test_stack_needs_one_shape():
    weight = Float8Tensor.from_hp(uneven(8, 8))
    with pytest.raises(RuntimeError, match="one shape"):
        torch.stack([weight, weight[1:]])
