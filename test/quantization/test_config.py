import copy
import dataclasses
import math
import pickle

import pytest
import torch
from torchao import quantization as torchao
from torchao.core.config import AOBaseConfig

from f8sub import Float8DynamicConfig, Float8MMConfig, Float8WeightOnlyConfig, PerBlock, PerRow, PerTensor

TENSORS = (PerTensor(), PerTensor())
ROWS = (PerRow(), PerRow())
BLOCKS = (PerBlock([1, 128]), PerBlock([128, 128]))
each_config = pytest.mark.parametrize("config_class", [Float8DynamicConfig, Float8WeightOnlyConfig])


@pytest.mark.parametrize(
    "given, pair",
    [
        (None, TENSORS),
        (PerTensor(), TENSORS),
        (TENSORS, TENSORS),
        (list(TENSORS), TENSORS),
        (PerRow(), ROWS),
        (ROWS, ROWS),
        (list(ROWS), ROWS),
        (PerBlock([128, 128]), BLOCKS),
        (PerBlock((128, 128)), BLOCKS),
        (BLOCKS, BLOCKS),
        (list(BLOCKS), BLOCKS),
        ((PerBlock((1, 128)), PerBlock((128, 128))), BLOCKS),
        ([PerBlock([1, 128]), PerBlock((128, 128))], BLOCKS),
    ],
    ids=repr,
)
def test_granularity_becomes_a_pair(given, pair):
    assert Float8DynamicConfig(granularity=given).granularity == pair


@pytest.mark.parametrize(
    "given",
    [
        *("row", 128, PerRow, PerRow(0), torchao.PerGroup(0), torchao.PerAxis(0), torch.ones(2)),
        *map(PerBlock, ([1, 128], [64, 64], [128], [1, 128, 128], [128.0, 128.0], 128, None)),
        *((), (PerRow(),), (PerRow(),) * 3, (None, None), (PerRow(), None), {PerRow()}),
        *((PerRow(), PerTensor()), (PerTensor(), PerRow()), (PerRow(), BLOCKS[1])),
        *(BLOCKS[::-1], (BLOCKS[1], BLOCKS[1]), (PerBlock([True, 128]), BLOCKS[1])),
    ],
    ids=repr,
)
def test_any_other_granularity_lists_the_valid_forms(given):
    with pytest.raises(ValueError, match=r"valid forms.*PerTensor\(\).*PerRow\(\).*PerBlock\(\[1, 128\]\)"):
        Float8DynamicConfig(granularity=given)


@pytest.mark.parametrize(
    "given, stored",
    [(None, PerRow()), (PerRow(), PerRow()), (PerTensor(), PerTensor()), (PerBlock((3, 32)), PerBlock([3, 32]))],
)
def test_weight_only_takes_one_granularity(given, stored):
    config = Float8WeightOnlyConfig(given)
    assert config.granularity == stored
    assert config.activation is None


@pytest.mark.parametrize("given", [ROWS, "row", PerRow, PerRow(0), PerBlock([32]), PerBlock([0, 32])], ids=repr)
def test_weight_only_lists_its_valid_forms(given):
    with pytest.raises(ValueError, match=r"valid forms.*PerBlock\(\[rows, columns\]\)"):
        Float8WeightOnlyConfig(given)


def test_defaults():
    config = Float8DynamicConfig()
    assert config.activation_dtype == config.weight_dtype == torch.float8_e4m3fn
    assert config.mm_config == Float8MMConfig(emulate=False, use_fast_accum=False, pad_inner_dim=False)
    assert (config.activation.amax_lower, config.activation.amax_upper) == (0, math.inf)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float8_e8m0fnu, "e4m3fn", None, []], ids=repr)
@pytest.mark.parametrize(
    "config_class, field",
    [
        (Float8DynamicConfig, "activation_dtype"),
        (Float8DynamicConfig, "weight_dtype"),
        (Float8WeightOnlyConfig, "weight_dtype"),
    ],
)
def test_a_dtype_must_be_float8(config_class, field, dtype):
    with pytest.raises(ValueError, match=f"{field} must be one of torch.float8_e4m3fn"):
        config_class(**{field: dtype})


@pytest.mark.parametrize("lower, upper", [(0, None), (1e-12, 1200), (None, 0.5), (3, 3)])
def test_bounds_reach_the_activation_spec(lower, upper):
    spec = Float8DynamicConfig(activation_value_lb=lower, activation_value_ub=upper).activation
    assert (spec.amax_lower, spec.amax_upper) == (lower or 0, upper or math.inf)


@pytest.mark.parametrize("bound", [-1, math.nan, math.inf, 1e39, 10**400, "1", True, 1j], ids=lambda b: repr(b)[:8])
@pytest.mark.parametrize("field", ["activation_value_lb", "activation_value_ub"])
def test_a_bound_must_be_a_float32_number(field, bound):
    with pytest.raises(ValueError, match=f"{field} must be None or a finite"):
        Float8DynamicConfig(**{field: bound})


@pytest.mark.parametrize("lower, upper", [(2, 1), (None, 0), (0, 0.0)])
def test_the_upper_bound_must_leave_room(lower, upper):
    with pytest.raises(ValueError, match="activation_value_ub must be above 0"):
        Float8DynamicConfig(activation_value_lb=lower, activation_value_ub=upper)


@each_config
@pytest.mark.parametrize("mm_config", [True, {"emulate": True}, Float8MMConfig])
def test_mm_config_must_be_ours(config_class, mm_config):
    with pytest.raises(ValueError, match="f8sub.Float8MMConfig"):
        config_class(mm_config=mm_config)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"emulate": 1}, "emulate must be True or False"),
        ({"use_fast_accum": "no"}, "use_fast_accum must be True or False"),
        ({"pad_inner_dim": None}, "pad_inner_dim must be True or False"),
        ({"backend": "cublas"}, "reference, scaled_mm, triton"),
        ({"emulate": True, "backend": "triton"}, "runs the reference backend"),
    ],
)
def test_mm_config_checks_its_fields(options, message):
    with pytest.raises(ValueError, match=message):
        Float8MMConfig(**options)


@each_config
def test_a_config_is_a_frozen_value(config_class):
    block = [128, 128]
    config = config_class(PerBlock(block), mm_config=Float8MMConfig(emulate=True))
    block[0] = 1
    assert isinstance(config, AOBaseConfig)
    assert config == config_class(PerBlock((128, 128)), mm_config=Float8MMConfig(emulate=True))
    assert config == copy.deepcopy(config) == pickle.loads(pickle.dumps(config)) == dataclasses.replace(config)
    assert len({config, copy.deepcopy(config), config_class()}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.granularity = PerRow()
    with pytest.raises(ValueError, match="weight_dtype"):
        dataclasses.replace(config, weight_dtype=torch.int8)


def test_the_granularities_are_torchaos_own():
    assert (PerTensor, PerRow, PerBlock) == (torchao.PerTensor, torchao.PerRow, torchao.granularity.PerBlock)
