"""A rank's part of a weight is exact, for any blocks, sections and cut."""

import pytest
import torch
from folders import CHANNEL, UP, Fixture, args, compressed
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_exact, uneven

from f8sub import Float8Spec, Float8StaticConfig, Float8Tensor, Float8WeightOnlyConfig, PerBlock, PerRow, PerTensor
from f8sub.checkpoint.documents import JsonObject
from f8sub.core.grid import Axis
from f8sub.integrations.vllm.incoming import IncomingWeight, Scales
from f8sub.integrations.vllm.request import requested_config
from f8sub.integrations.vllm.routed import weight_of
from f8sub.integrations.vllm.shard import Shard, Span
from f8sub.integrations.vllm.sources import DenseFolder, Float8Folder, Layer, Source
from f8sub.ops.gemm.description import recipe_from_text

CPU = torch.device("cpu")
GRANULARITIES = [PerTensor(), PerRow(), PerBlock([16, 16]), PerBlock([8, 24]), PerBlock([1, 32])]


@settings(max_examples=60)
@given(st.sampled_from(GRANULARITIES), st.lists(st.integers(1, 24), min_size=1, max_size=3), st.data())
def test_any_cut(granularity, heights, data):
    ranks, width, cuts_rows = data.draw(st.tuples(st.integers(1, 3), st.integers(1, 40), st.booleans()))
    rank = data.draw(st.integers(0, ranks - 1))
    columns = Span(0, width, width) if cuts_rows else Span(rank * width, width, ranks * width)
    source = Source("layer", Float8WeightOnlyConfig(granularity)._specs)
    incoming, shard = (
        IncomingWeight(source, columns.total, True),
        Shard(source, heights, cuts_rows and ranks > 1, columns),
    )

    def own_rows(whole):
        return whole.chunk(ranks)[rank] if cuts_rows else whole

    sections = [uneven(height * (ranks if cuts_rows else 1), columns.total, block=8) for height in heights]
    codes = torch.cat([own_rows(incoming.receive(i, "weight", dense, CPU)) for i, dense in enumerate(sections)])
    by_row = torch.cat([own_rows(shard.by_row(scales)) for scales in incoming.take_scales().values()])
    held = weight_of(columns.of(codes, 1), shard.cell_scale(by_row), None, shard.recipe(torch.float32))
    expected = [own_rows(Float8Tensor.from_hp(dense, granularity).dequantize()) for dense in sections]
    assert_exact(held, columns.of(torch.cat(expected), 1))


def test_static_groups_are_cut_and_joined_layers_take_the_largest():
    specs = {"weight": Float8Spec("channel"), "input": Float8Spec("group", group_size=64)}
    shard = Shard(Source("layer", specs), [1, 1], False, Span(96, 96, 192))
    sections = [Scales(1, torch.ones(1, 1), torch.tensor(inputs)) for inputs in ([9.0, 2, 3], [9.0, 4, 1])]
    with pytest.warns(UserWarning, match="take the largest"):
        assert shard.static_scale(sections).tolist() == [4, 3]
    assert recipe_from_text(shard.recipe(torch.float32)).x_axes[1] == Axis(64, offset=32)


@pytest.fixture
def stored(tmp_path):
    fixture = Fixture.float8(compressed(args("channel")), CHANNEL)
    folder = Float8Folder(fixture.write(tmp_path))
    weight = IncomingWeight(folder.source(Layer(UP, [UP])), 192, is_from_files=True)
    return folder, weight, fixture.tensors[f"{UP}.weight"], fixture.tensors[f"{UP}.weight_scale"]


def test_a_scale_may_come_first_and_its_buffer_be_used_again(stored):
    _, weight, codes, scale = stored
    weight.receive(None, "weight_scale", buffer := scale.clone(), CPU)
    buffer.zero_()
    assert weight.receive(None, "weight", codes, CPU) is codes
    assert_exact(weight.take_scales()[None].weight, scale)


def test_codes_without_scales_and_dense_values_for_codes_are_refused(stored):
    _, weight, codes, _ = stored
    with pytest.raises(ValueError, match=r"was given bfloat16 of shape \[320, 192\]"):
        weight.receive(None, "weight", codes.bfloat16(), CPU)
    weight.receive(None, "weight", codes, CPU)
    with pytest.raises(ValueError, match="was loaded without its weight_scale"):
        weight.take_scales()


def test_a_float8_layer_that_vllm_keeps_dense_is_refused_only_in_this_ranks_blocks(stored):
    with pytest.raises(ValueError, match=r"vLLM keeps model\.layers\.0\.mlp\.down_proj") as refusal:
        stored[0].check_all_taken()
    assert "layers.1" not in str(refusal.value)


def test_layers_and_patterns_are_found_under_the_prefixes_of_a_vision_language_model(stored):
    for folder, is_float8 in (stored[0], True), (DenseFolder(Float8WeightOnlyConfig(ignore=[UP])), False):
        folder.rename(lambda name: name.replace("model.", "language_model.model.", 1))
        name = f"language_model.{UP}"
        assert (folder.source(Layer(name, [name])) is not None) == is_float8


def test_a_dense_folder_refuses_another_width_codes_and_nan():
    weight = IncomingWeight(Source("layer", {"weight": Float8Spec()}), 8, is_from_files=True)
    with pytest.raises(ValueError, match=r"a weight of \[4, 16\], but vLLM reads the config to mean 8 columns"):
        weight.receive(None, "weight", torch.ones(4, 16), CPU)
    with pytest.raises(ValueError, match="from dense weights, and was given float8_e4m3fn"):
        weight.receive(None, "weight", torch.ones(4, 8).to(torch.float8_e4m3fn), CPU)
    with pytest.raises(ValueError, match="holds NaN or infinity"):
        weight.receive(None, "weight", torch.full((4, 8), torch.nan), CPU)


def test_a_dense_folder_refuses_static_scales_and_half_of_a_joined_weight():
    with pytest.raises(ValueError, match="f8sub quantize --calibration"):
        DenseFolder(Float8StaticConfig())
    with pytest.raises(ValueError, match="must take all of them or none"):
        DenseFolder(Float8WeightOnlyConfig(ignore="re:.*up")).source(Layer("both", ["gate", "up"]))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"scheme": "int8"}, "scheme must be one of tensor, row, block, mxfp8; got 'int8'"),
        ({"schema": "row"}, "'schema' is no setting of f8sub's"),
        ({"weight_only": "yes"}, "weight_only must be true or false"),
        ({"ignore": ["re:("]}, "is not a valid regex"),
        ({"_type": "Nothing", "_data": {}}, "Nothing"),
    ],
)
def test_a_bad_request_names_its_cause(fields, cause):
    with pytest.raises(ValueError, match=f"the request: .*{cause}"):
        requested_config(JsonObject(fields, "the request"))
