"""Two ranks hold the values of one, wherever their boundary falls."""

import numpy as np
import pytest
import torch
from served import BLOCKS, CONFIGS, PROMPTS, assert_same_logprobs, errors, mixed, saved, small, weights_of

from f8sub import Float8StaticConfig, Float8WeightOnlyConfig, PerTensor, load_pretrained, quantize_

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:f8sub can load")]


@pytest.fixture(autouse=True)
def two_devices():
    if torch.cuda.device_count() == 1:
        pytest.skip("two ranks of vLLM need two GPUs, or none")


def part_of(name, sections, rank, is_expert_parallel):
    if is_expert_parallel and ".experts." in name:
        return torch.cat(sections, -2).chunk(2)[rank]
    if name.endswith(("o_proj", "down_proj", "w2_")):
        return sections[0].chunk(2, -1)[rank]
    # Both ranks hold the one head of k and v.
    return torch.cat([rows if len(rows) == 64 else rows.chunk(2, -2)[rank] for rows in sections], -2)


def assert_exact_parts(answer, model, is_expert_parallel=False):
    for rank, held in enumerate(answer["ranks"]):
        assert len(held["weights"]) == 8
        for name, sections in weights_of(model, held["weights"]).items():
            expected = part_of(name, sections, rank, is_expert_parallel)
            np.testing.assert_array_equal(held["weights"][name], expected, err_msg=name)


# These configs cast x alike at any number of ranks.
@pytest.mark.parametrize(
    ("config", "is_expert_parallel"),
    [(Float8StaticConfig(BLOCKS), False), (CONFIGS["mx"], False), (Float8WeightOnlyConfig(PerTensor()), True)],
    ids=["static blocks", "mx", "tensor, expert parallel"],
)
def test_two_ranks_agree_with_one(vllm, config, is_expert_parallel, tmp_path):
    folder = saved(mixed(), tmp_path, config)
    answer = vllm(folder, PROMPTS, tensor_parallel_size=2, enable_expert_parallel=is_expert_parallel)
    assert_exact_parts(answer, model := load_pretrained(folder), is_expert_parallel)
    assert_same_logprobs(answer, model)


def test_a_dense_folder_gets_the_same_codes_at_two_ranks_that_cut_a_block(vllm, tmp_path):
    model, request = mixed(), {"quantization_config": {"quant_method": "f8sub", "scheme": "block"}}
    answer = vllm(saved(model, tmp_path), PROMPTS, tensor_parallel_size=2, hf_overrides=request)
    from_dense = errors(answer, model).mean()
    quantize_(model, CONFIGS["blocks"])
    assert_exact_parts(answer, model)
    assert answer["ranks"][1]["blocks"]["model.layers.0.mlp.down_proj"] == ((128, 128), (0, 64))
    # Each rank finds the scale of its own half of a cut group of x, so some of x rounds another way.
    assert errors(answer, model).mean() < from_dense


def test_two_pipeline_stages(first_vllm, tmp_path):
    folder = saved(small(), tmp_path, CONFIGS["rows"])
    assert_same_logprobs(first_vllm(folder, PROMPTS, pipeline_parallel_size=2), load_pretrained(folder))
