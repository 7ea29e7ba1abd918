import io
import math
import pickle
from pathlib import Path

import pytest
import torch
from support import assert_exact, each_granularity, quantized, uneven
from torch import nn

from f8sub import Float8DynamicConfig, Float8MMConfig, Float8Tensor, PerBlock, quantize_
from f8sub.core.formats import FORMATS
from f8sub.core.specs import ActivationSpec
from f8sub.tensor import pickling

BLOCKS = PerBlock([128, 128])
VERSION_1 = Path(__file__).with_name("saved") / "version_1.pt"  # Stands for users' files: never write it again.
VERSION_2 = VERSION_1.with_name("version_2.pt")  # Nor these.
VERSION_3 = VERSION_1.with_name("version_3.pt")


def reloaded(value, weights_only=True, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only, **options)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_version_1_file_opens(mmap):
    saved = torch.load(VERSION_1, weights_only=True, mmap=mmap)
    parameter, shard, stepped, rows = (saved[name] for name in ("parameter", "shard", "stepped", "rows"))

    assert parameter.dequantize().tolist() == [
        [0.5, 1, 6, 8],
        [-2.5, 3, 14, 16],
        [36, 40, -112, 0.125],
        [48, 52, 3.5, 3.75],
    ]
    assert isinstance(parameter, nn.Parameter) and not parameter.requires_grad and parameter.output_dim == 0
    assert (parameter.dtype, parameter.qdata.dtype) == (torch.bfloat16, torch.float8_e4m3fn)
    assert parameter.activation == ActivationSpec(torch.float8_e5m2, 1, 128, amax_lower=0.125, amax_upper=math.inf)
    assert parameter.mm_config == Float8MMConfig(use_fast_accum=True)

    assert shard.dequantize().tolist() == [[3, 40, 52], [14, -112, 3.5], [16, 0.125, 3.75]]
    assert (shard.block_size, shard.block_offset, shard.stride()) == ((2, 2), (1, 1), (1, 4))
    assert [axis.is_k for axis in shard._grid.axes] == [True, False] and not isinstance(shard, nn.Parameter)
    assert stepped.dequantize().tolist() == [[0.5, 1, 6, 8], [48, 52, 3.5, 3.75]]
    for view in (shard, stepped):
        with pytest.raises(ValueError, match="shares a scale"):
            view.fill_(1e6)

    assert rows.dequantize().tolist() == [[8, -16], [1.5, 2]]
    assert (rows.qdata.dtype, rows.block_size, rows.activation) == (torch.float8_e5m2fnuz, (1, 2), None)


def test_a_version_2_file_opens():
    saved = torch.load(VERSION_2, weights_only=True)
    static, shard, powers = (saved[name] for name in ("static", "shard", "powers"))
    assert static.dequantize().tolist() == [[0.5, 1, 1.5, 2], [10, 12, 14, 16]]
    assert static.activation == ActivationSpec(torch.float8_e4m3fn, 0, 2, is_static=True)
    assert (static.activation_scale.tolist(), shard.activation_scale.tolist()) == ([0.25, 4], [4])
    assert shard._activation_grid.axes[0].offset == 1 and shard._activation_grid.shares_all
    assert powers.activation.rounds_up and powers.activation_scale is None


def test_a_version_3_file_opens():
    saved = torch.load(VERSION_3, weights_only=True)
    mx, shard, experts = (saved[name] for name in ("mx", "shard", "experts"))
    assert mx.dequantize().tolist() == [[0.5, 1, 3 * 2.0**-127, 4 * 2.0**-127], [40, 48, 7, 8]]
    assert (mx.scale.dtype, mx.mx_rule, mx.activation.mx_rule) == (torch.float8_e8m0fnu, "floor", "ceil")
    assert_exact(shard, mx[:, 1:])
    assert experts.dequantize().tolist() == [[[0.5, 1, 1.5, 2]], [[10, 12, 14, 16]]]
    assert experts.activation_scale.tolist() == [[0.25], [4]] and experts.mx_rule is None


def test_the_saved_form_changes_only_with_its_version(monkeypatch):
    tensors = torch.load(VERSION_3, weights_only=True)
    monkeypatch.setattr(pickling, "rebuild", lambda saved: saved)
    for name, stored in torch.load(VERSION_3, weights_only=False).items():
        today = pickling.saved_form(tensors[name])
        for part in ("codes", "scale"):
            assert_exact(today.pop(part), stored.pop(part))
        if stored["static"]:
            assert_exact(today["static"].pop("scale"), stored["static"].pop("scale"))
        assert today == stored


def test_an_unknown_version_is_refused(monkeypatch):
    monkeypatch.setattr(pickling, "saved_form", lambda tensor: {"version": 99, "anything": "else"})
    with pytest.raises(ValueError, match="format version 99.*upgrade f8sub"):
        reloaded(Float8Tensor.empty((2, 2)))


def test_parts_that_do_not_fit_are_refused():
    weight = Float8Tensor.empty((4, 4))
    weight.scale = weight.scale[:2]
    with pytest.raises(ValueError, match="need a scale of shape"):
        reloaded(weight)


@each_granularity
@torch.no_grad()
def test_a_state_dict_and_a_whole_model_reload(granularity):
    model, x = nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 200)), uneven(3, 200)
    quantize_(model, Float8DynamicConfig(granularity))
    model[1].weight = model[0].weight
    expected, state = model(x), reloaded(model.state_dict())

    whole = reloaded(model, weights_only=False)
    assert isinstance(whole[0].weight, nn.Parameter) and whole[0].weight is whole[1].weight
    assert_exact(whole(x), expected)
    model.to_empty(device="cpu").load_state_dict(state)
    assert_exact(model(x), expected)


@pytest.mark.parametrize("float8_dtype", FORMATS)
def test_plain_pickle_carries_every_format(float8_dtype):
    shard = Float8Tensor.from_hp(uneven(300, 200), BLOCKS, float8_dtype=float8_dtype)[70::3].requires_grad_()
    copied = pickle.loads(pickle.dumps(shard))
    assert (copied.qdata.dtype, copied._grid, copied.requires_grad) == (float8_dtype, shard._grid, True)
    assert_exact(copied, shard)


def test_map_location(device):
    weight = quantized(uneven(300, 200), BLOCKS)[70:]
    moved = reloaded(weight, map_location=device)
    assert moved.device.type == moved.qdata.device.type == moved.scale.device.type == device.type
    assert_exact(reloaded(moved, map_location="cpu"), weight)
    assert reloaded(reloaded(weight, map_location="meta")).scale.is_meta


def test_views_saved_together_still_alias():
    weight = Float8Tensor.from_hp(uneven(8, 8))
    parent, view = reloaded([weight, weight[2:]])
    assert_exact(parent.fill_(7)[2:], view)
