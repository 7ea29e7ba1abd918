"""MXFP8 on the tensor's side: its numbers, and E8M0 scales through ops, writes, files and compilers."""

import copy
import io
import math
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from chains import ALL_MOVES, Chain, matrix_chain
from support import assert_exact, relative_error, uneven
from torch import nn
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

from f8sub import Float8SchemeConfig, Float8Spec, Float8Tensor, MXFP8Config, PerBlock, quantize_
from f8sub.core.formats import E8M0, FORMATS, fits_twin, to_twin
from f8sub.core.scheme import spec_of_blocks

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BLOCKS = PerBlock([1, 32])
MODES = {"ceil": ScaleCalculationMode.RCEIL, "floor": ScaleCalculationMode.FLOOR}
each_rule = pytest.mark.parametrize("rule", MODES)
each_format = pytest.mark.parametrize("code_dtype", [E4M3, E5M2], ids=["e4m3", "e5m2"])
pytestmark = pytest.mark.usefixtures("without_gradients")


def mx(values, rule="ceil", code_dtype=E4M3, **options):
    return Float8Tensor.from_hp(values, BLOCKS, float8_dtype=code_dtype, mx_rule=rule, **options)


def mx_weight(n, k, device="cpu"):
    return mx(uneven(n, k, block=16, device=device), activation=MXFP8Config().activation)


def raw(tensor):
    return tensor.view(torch.uint8).cpu()


def assert_same_bits(actual, expected):
    assert (actual.scale.dtype, actual.mx_rule) == (E8M0, expected.mx_rule)
    assert torch.equal(raw(actual.qdata), raw(expected.qdata)) and torch.equal(raw(actual.scale), raw(expected.scale))


def blocks_under(amax):
    """A block for each amax, which stands first."""
    fractions = torch.cat([torch.ones(len(amax), 1), torch.rand(len(amax), 31) ** 4 * torch.randn(31).sign()], 1)
    return (amax.float()[:, None] * fractions).to(amax.dtype)


def torchaos_bits(values, rule, code_dtype):
    """Where its code stands for infinity, ours is the one below."""
    scale, codes = to_mx(values, code_dtype, 32, MODES[rule])
    overflows = (codes.float() * scale.float()).isinf()
    assert rule == "ceil" or not overflows.any()
    return scale, raw(codes) - overflows.to(torch.uint8)


def every_byte(code_dtype=E4M3):
    """A row for each scale byte. Codes are at most 1, so that no value overflows."""
    codes = torch.rand(256, 32).mul(2).sub(1).to(code_dtype)
    scale = torch.arange(256, dtype=torch.uint8).view(E8M0)[:, None]
    powers = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [math.nan], dtype=torch.float64)
    return Float8Tensor(codes, scale, (1, 32)), codes.double() * powers[:, None]


@each_rule
@each_format
def test_every_bf16_amax_gives_torchaos_bits(device, rule, code_dtype):
    values = blocks_under(torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16))
    scale, codes = torchaos_bits(values, rule, code_dtype)
    ours = mx(values.to(device), rule, code_dtype)
    assert torch.equal(raw(ours.scale), raw(scale)) and torch.equal(raw(ours.qdata), raw(codes))


@each_rule
@each_format
def test_float32_gives_torchaos_bits_unless_its_log2_clips(device, rule, code_dtype):
    """Just above a power of two, a float32 log2 rounds down to a whole number."""
    largest = FORMATS[code_dtype].largest
    edges = (torch.tensor([[1.0], [1.75]]) * 2.0 ** torch.arange(-126, 128)).flatten().view(torch.int32)
    near_edges = (edges[:, None] + torch.arange(-2, 60, dtype=torch.int32)).flatten()
    amax = torch.cat([near_edges, torch.randint(0x7F800000, (5000,), dtype=torch.int32)]).view(torch.float32)
    values = blocks_under(amax)
    scale, codes = torchaos_bits(values, rule, code_dtype)
    ours = mx(values.to(device), rule, code_dtype).cpu()

    excess = amax.double() / (scale.float()[:, 0].double() * largest) - 1
    clips = (excess > 0) & (rule == "ceil")
    assert torch.equal(raw(ours.scale)[:, 0], raw(scale)[:, 0] + clips)
    assert torch.equal(raw(ours.qdata)[~clips], raw(codes)[~clips])
    assert not clips.any() or excess[clips].max() < 3e-6


@each_rule
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_number_spoils_its_block_alone(device, rule, bad):
    values = uneven(2, 70, device=device)
    values[1, 40], values[0, :32] = bad, 0
    tensor = mx(values, rule)
    assert (raw(tensor.scale)[0, 0], raw(tensor.scale)[1, 1]) == (0, 255)
    is_nan = tensor.dequantize().isnan()
    assert is_nan[1, 32:64].all() and is_nan.sum() == 32


@each_rule
def test_a_ragged_block_is_quantized_as_if_padded(rule):
    values = uneven(5, 77, block=8)
    assert_same_bits(mx(values, rule), mx(F.pad(values, (0, 19)), rule)[:, :77])


@each_format
def test_every_scale_byte_dequantizes_and_multiplies(device, code_dtype):
    weight, expected = every_byte(code_dtype)
    weight = weight.to(device)
    assert_exact(weight.dequantize().cpu(), expected.float())
    assert_exact(F.embedding(torch.arange(256, device=device), weight).cpu(), expected.float())
    if device.type == "cpu":  # The conformance suite has the kernels.
        assert_exact(F.linear(torch.eye(32), weight), expected.float().t())
        assert_exact(F.linear(weight, Float8Tensor.from_hp(torch.eye(32), BLOCKS, mx_rule="ceil")), expected.float())


def test_every_scale_byte_survives_files_copies_and_writes(device):
    weight, file = every_byte()[0].to(device), io.BytesIO()
    torch.save(weight, file)
    file.seek(0)
    for copied in (
        torch.load(file, weights_only=True),
        pickle.loads(pickle.dumps(weight)),
        copy.deepcopy(weight),
        weight.half(),
        weight.t().contiguous().t(),
        torch.cat([weight[:100], weight[100:]]),
        weight[torch.arange(256, device=device)],
        torch.empty_like(weight).copy_(weight),
    ):
        assert_same_bits(copied, weight)
    wide = Float8Tensor.empty(weight.shape, device=device).copy_(weight)
    assert_exact(wide, weight)
    assert_same_bits(torch.empty_like(weight).copy_(wide), weight)


@pytest.mark.parametrize("code_dtype", FORMATS)
def test_twins_move_the_byte_by_one_where_it_can_move(code_dtype):
    weight, expected = every_byte(code_dtype)
    stuck = 0 if FORMATS[code_dtype].is_fnuz else 254
    assert [byte for byte in range(256) if not fits_twin(weight.qdata[byte], weight.scale[byte])] == [stuck]
    codes, scale = to_twin(weight.qdata, weight.scale)
    fits = torch.arange(256) != stuck
    assert scale.dtype == E8M0
    assert_exact((codes.double() * scale.float().double())[fits], expected[fits])


@pytest.mark.parametrize("seed", range(8))
def test_chains_on_real_blocks(device, seed):
    torch.manual_seed(seed)
    Chain(mx(uneven(3, 10, 100, block=4, device=device)), random.Random(seed)).run(ALL_MOVES, 10)
    weight = matrix_chain(mx_weight(96, 200, device), seed)
    x = uneven(5, weight.shape[1], device=device)
    assert relative_error(F.linear(x, weight), F.linear(x, weight.dequantize())) < 0.05


def test_a_product_casts_its_input_by_the_rule():
    x = uneven(7, 100, block=8)
    for rule in MODES:
        weight = mx(uneven(9, 100), rule, activation=MXFP8Config(mx_rule=rule).activation)
        assert relative_error(F.linear(x, weight), F.linear(mx(x, rule).dequantize(), weight.dequantize())) < 1e-6


def test_other_scales_are_not_joined_and_are_written_only_if_exact():
    values = uneven(4, 64)
    weight, plain = mx(values), Float8Tensor.from_hp(values, BLOCKS)
    for other in plain, mx(values, "floor"):
        with pytest.raises(ValueError, match="differ in mx_rule"):
            torch.cat([weight, other])
    with pytest.raises(ValueError, match="MX scales cannot hold.*dequantize"):
        weight.copy_(plain)
    assert_same_bits(weight, mx(values))
    assert_exact(plain.copy_(weight), weight)


@each_rule
def test_a_dense_write_is_from_hp(device, rule):
    values = uneven(6, 77, block=8, dtype=torch.bfloat16, device=device)
    values[0], values[1], values[2, 3] = 0, values[1] * 1e-37, math.inf
    expected = mx(values, rule)
    empty = Float8Tensor.empty(values.shape, BLOCKS, dtype=values.dtype, device=device, mx_rule=rule)
    assert not empty.dequantize().any() and f"mx_rule={rule!r}" in repr(empty)
    assert_same_bits(empty.clone().copy_(values), expected)
    empty.data = values
    assert_same_bits(empty, expected)


@each_rule
@pytest.mark.parametrize("weight_only", [False, True])
def test_loading_dense_weights_equals_quantizing_them(rule, weight_only):
    config = MXFP8Config(mx_rule=rule, weight_only=weight_only)
    model, loaded = nn.Sequential(nn.Linear(100, 48)), nn.Sequential(nn.Linear(100, 48, device="meta"))
    quantize_(loaded, config)
    loaded.to_empty(device="cpu").load_state_dict(model.state_dict())
    quantize_(model, config)
    assert model[0].weight.mx_rule == rule
    assert_same_bits(loaded[0].weight, model[0].weight)


@pytest.mark.parametrize("is_inference", [False, True])
def test_pieces_that_cut_blocks_fill_an_empty_tensor(device, is_inference):
    values = uneven(4, 100, block=8, device=device)
    values[1], values[2] = 0, values[2] * 1e-37
    with torch.inference_mode(is_inference):
        source = mx(values, "floor")
        target = torch.empty_like(source)
        for columns in slice(40, 75), slice(0, 40), slice(75, 100):
            target[:, columns].copy_(source[:, columns].clone())
    assert_same_bits(target, source)


def test_byte_0_is_set_while_any_code_under_it_is_not_zero(device):
    values = torch.zeros(2, 32, device=device)
    values[0, 20:] = 1e-37
    weight = mx(values, "floor")
    before, ones = weight.dequantize(), torch.ones(10, device=device)
    assert not raw(weight.scale).any() and before.any()
    for source in ones, mx(ones[None])[0]:
        for view in weight[0, :10], weight[0, :20][:10], pickle.loads(pickle.dumps(weight[0, :10])):
            with pytest.raises(ValueError, match="shares a scale"):
                view.copy_(source)
    weight[1, :10] = before[1, :10] = ones
    assert_exact(weight, before)


@pytest.mark.slow
def test_simulated_inputs_and_outputs_round_as_from_hp():
    spec = Float8Spec("group", group_size=32, dynamic=True, mx_rule="floor")
    model, x = nn.Sequential(nn.Linear(70, 40)), uneven(3, 70, block=8)
    x[0, :32] = 0
    expected = mx(model(mx(x, "floor").dequantize()), "floor").dequantize()
    quantize_(model, Float8SchemeConfig(input=spec, output=spec))
    assert_exact(model(x), expected)
    assert relative_error(torch.compile(model, fullgraph=True)(x), expected) < 1e-6


def rearrange(x, ids, weight):
    joined = torch.cat([weight[8:, 40:], weight[ids, 40:]])
    parts = (
        weight.t().contiguous(),
        weight.t().clone(),
        weight.refine((1, 16)),
        weight[3:, 5:],
        torch.zeros_like(weight),
    )
    products = F.linear(x[:, 40:], joined), F.linear(mx(x), weight), torch.bmm(x[None], weight[None].mT)
    return *products, F.embedding(ids, weight), weight.dequantize(), joined, mx(x), *parts


def write(values, weight):
    weight[2:6, 32:].copy_(values)
    weight[8:12].copy_(weight[2:6])
    weight[13, 32:].add_(values[0])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_ops_give_eager_bits(device, backend):
    torch.compiler.reset()
    weight = mx_weight(16, 100, device)
    weight[0], weight[1, 64:] = 0, math.nan
    arguments = uneven(5, 100, device=device), torch.tensor([3, 0, 1], device=device), weight
    results = torch.compile(rearrange, fullgraph=True, backend=backend)(*arguments)
    for actual, expected in zip(results, rearrange(*arguments), strict=True):
        (assert_same_bits if isinstance(expected, Float8Tensor) else assert_exact)(actual, expected)

    values, written = uneven(4, 68, device=device), weight.clone()
    torch.compile(write, fullgraph=True, backend=backend)(values, written)
    write(values, weight)
    assert_same_bits(written, weight)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["ceil", None])
def test_inductor_reaches_the_short_block_of_a_single_row(rule):
    def read(row, column):
        gathered = F.embedding(torch.arange(100), column), column[torch.arange(100)].dequantize()
        return row.dequantize(), row.refine((1, 1)).scale.float(), *gathered

    torch.compiler.reset()
    values = uneven(1, 100, block=8)
    row = Float8Tensor.from_hp(values, BLOCKS, mx_rule=rule)
    column = Float8Tensor.from_hp(values.view(100, 1), PerBlock([32, 1]), mx_rule=rule)
    for index, expected in enumerate(read(row, column)):  # One graph each, or their loops would be fused.
        assert_exact(torch.compile(lambda *pair, i=index: read(*pair)[i], fullgraph=True)(row, column), expected)


def test_an_exported_layer_runs_for_any_token_count():
    layer = nn.Linear(100, 16)
    layer.weight = nn.Parameter(mx_weight(16, 100), requires_grad=False)
    program = torch.export.export(layer, (uneven(5, 100),), dynamic_shapes=[{0: torch.export.Dim("tokens")}])
    x = uneven(9, 100)
    assert_exact(program.run_decompositions().module()(x), layer(x))


def test_a_spec_says_mx_only_for_its_blocks():
    assert spec_of_blocks((1, 32), (8, 64), E4M3, "floor") == MXFP8Config(mx_rule="floor")._specs["weight"]
    assert spec_of_blocks((1, 8), (8, 64), E4M3, "floor") == Float8Spec("group", group_size=8)


GROUPS = {"strategy": "group", "group_size": 32, "mx_rule": "ceil"}
MISTAKES = {
    '"ceil" or "floor"; got None': lambda: MXFP8Config(mx_rule=None),
    "got 'up'": lambda: mx(torch.ones(2, 32), "up"),
    "got 1": lambda: Float8Tensor.empty((2, 32), BLOCKS, mx_rule=1),
    "got 'even'": lambda: Float8Spec(**GROUPS | {"mx_rule": "even"}),
    "weight_only must be": lambda: MXFP8Config(weight_only="yes"),
    "weight_dtype must be": lambda: MXFP8Config(weight_dtype=E8M0),
    "mm_config must be": lambda: MXFP8Config(mm_config=True),
    "group_size=32": lambda: Float8Spec(**GROUPS | {"group_size": 64}),
    "symmetric": lambda: Float8Spec(**GROUPS, symmetric=False),
    "bounds": lambda: Float8Spec(**GROUPS, dynamic=True, amax_upper=3),
    "cannot be static": lambda: Float8SchemeConfig(input=Float8Spec(**GROUPS)),
    "MX bytes as scale.view": lambda: Float8Tensor(torch.ones(2).to(E4M3), torch.ones(1, dtype=torch.uint8), (2,)),
    "these are torch.float32": lambda: Float8Tensor(torch.ones(2).to(E4M3), torch.ones(1), (2,), mx_rule="ceil"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()
