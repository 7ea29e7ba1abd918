"""A refused `load_state_dict` leaves the model as it was."""

import copy
from contextlib import contextmanager

import pytest
import torch
from models import decoder, mixture
from support import assert_exact
from torch import nn

from f8sub import (
    Float8DynamicConfig,
    Float8SchemeConfig,
    Float8Spec,
    Float8StaticConfig,
    Float8Tensor,
    MXFP8Config,
    PerRow,
    dequantize_,
    load_pretrained,
    quantize_,
    save_pretrained,
)

ROWS = Float8DynamicConfig(PerRow())


def layers(config):
    model = nn.Sequential(nn.Linear(32, 32), nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)))
    quantize_(model, config)
    return model


@contextmanager
def unchanged(model, match):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=match):
        yield
    for name, tensor in model.state_dict().items():
        assert type(tensor) is type(before[name])
        assert_exact(tensor, before[name])


def with_bare_codes_last(state):
    last = [name for name, tensor in state.items() if isinstance(tensor, Float8Tensor)][-1]
    return state | {last: state[last].qdata}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("part", ["", "1", "1.1"])
@pytest.mark.parametrize(
    "config", [ROWS, MXFP8Config(), Float8SchemeConfig(Float8Spec(symmetric=False))], ids=["rows", "mx", "coded"]
)
def test_bare_codes_are_refused(config, part, assign):
    model, other = (layers(config) for _ in range(2))
    with unchanged(model, "Cannot load .*load_pretrained"):
        model.get_submodule(part).load_state_dict(
            with_bare_codes_last(other.get_submodule(part).state_dict()), assign=assign
        )


def test_bare_codes_are_not_taken_for_dense_experts():
    model = mixture("mixtral")
    quantize_(model, ROWS)
    state = model.state_dict()
    with unchanged(model, "experts.down_proj"):
        model.load_state_dict(
            state | {name: tensor.qdata for name, tensor in state.items() if name.endswith("experts.down_proj")}
        )


def test_the_tensors_of_a_saved_folder_are_refused(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    saved = decoder()
    quantize_(saved, ROWS)
    save_pretrained(saved, tmp_path)
    model = load_pretrained(tmp_path)
    nn.init.zeros_(model.model.norm.weight)
    with unchanged(model, "load_pretrained"):
        model.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"), strict=False)


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        (Float8DynamicConfig(), ROWS, "several scales"),
        (ROWS, Float8DynamicConfig(PerRow(), weight_dtype=torch.float8_e5m2), "cannot hold"),
        (Float8StaticConfig(), Float8StaticConfig(activation_dtype=torch.float8_e5m2), "static activation scale"),
    ],
)
def test_weights_that_do_not_fit_are_refused_unless_they_are_assigned(ours, theirs, cause):
    model, other = layers(ours), layers(theirs)
    with unchanged(model, cause):
        model.load_state_dict(other.state_dict())
    model.load_state_dict(other.state_dict(), assign=True)
    assert_exact(model[0].weight, other[0].weight)


def test_the_hooks_do_not_pile_up_and_leave_with_the_weights():
    model = layers(ROWS)
    quantize_(model, Float8StaticConfig())
    assert {len(module._load_state_dict_pre_hooks) for module in model.modules()} == {1}
    dequantize_(model)
    assert not any(module._load_state_dict_pre_hooks for module in model.modules())
