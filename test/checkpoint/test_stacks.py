"""Float8 experts that a file holds as one 3-D tensor, as transformers, Qwen, ModelOpt and FBGEMM write them."""

import pytest
import torch
from folders import BLOCK, CHANNEL, TENSOR, Fixture
from models import mixture, token_ids
from support import assert_exact

from f8sub import load_pretrained, open_checkpoint, save_pretrained

pytestmark = [pytest.mark.usefixtures("without_gradients"), pytest.mark.filterwarnings("ignore:f8sub can load")]

BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}
ROWS = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
MODELOPT_BLOCKS = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}
INPUT_SCALES = torch.tensor([1, 2, 4, 8]) / 64


def same(scales):
    return scales


# The model, whether K comes first, the settings, the blocks, the scale's suffix, and how [E, N, K] scales are stored.
LAYOUTS = {
    "transformers' blocks": ("qwen3_moe", False, BLOCKS, BLOCK, "_scale_inv", same),
    "transformers' gate and up": ("qwen3_moe", False, STATIC, (192, TENSOR[1]), "_scale_inv", same),
    "K first, against the model": ("qwen3_moe", True, BLOCKS, BLOCK, "_scale_inv", lambda s: s.mT),
    "K last, against the model": ("llama4_text", False, BLOCKS, BLOCK, "_weight_scale_inv", same),
    "interleaved": ("gpt_oss", True, BLOCKS, BLOCK, "_scale_inv", lambda s: s.mT),
    "one scale an expert": ("llama4_text", True, STATIC, TENSOR, "_weight_scale", lambda s: s.flatten()),
    "rows as vectors": ("llama4_text", True, ROWS, CHANNEL, "_weight_scale", lambda s: s[..., 0]),
    "ModelOpt's blocks": (
        "qwen3_moe",
        False,
        MODELOPT_BLOCKS,
        BLOCK,
        "_weight_scale",
        lambda s: s[:, :, None, :, None],
    ),
    "FBGEMM": (
        *("llama4_text", True, {"quant_method": "fbgemm_fp8"}, CHANNEL, "_scale"),
        lambda s: s.mT if s.shape[1] == 384 else s,
    ),
}


def stacked(model_type, is_k_first, settings, block, suffix, stored):
    """Each down_proj is square, so its own shape cannot tell where K is. `weights` are [E, N, K]."""
    model = mixture(model_type).bfloat16()
    config = model.config.to_dict() | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    fixture = Fixture(config | {"quantization_config": settings}, dict(model.state_dict()))
    for name in [name for name, tensor in fixture.tensors.items() if tensor.dim() == 3]:
        one = Fixture({}, {f"{e}.weight": torch.empty(384 if "gate_up" in name else 192, 192) for e in range(4)})
        for expert in range(4):
            one.quantize(str(expert), block)
        codes, scales = (
            torch.stack([one.tensors[f"{e}.{leaf}"] for e in range(4)]) for leaf in ("weight", "weight_scale")
        )
        fixture.tensors |= {name: codes.mT if is_k_first else codes, name + suffix: stored(scales)}
        if settings is STATIC:
            fixture.tensors[f"{name}_activation_scale"] = INPUT_SCALES.clone()
        fixture.weights[name] = torch.stack(list(one.weights.values()))
    return fixture


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_stack_loads_exactly_and_survives_saving(layout, tmp_path):
    fixture, ids = stacked(*layout), token_ids(6)
    model = load_pretrained(fixture.write(tmp_path / "theirs", shards=2))
    save_pretrained(model, tmp_path / "ours")
    again = load_pretrained(tmp_path / "ours")
    for name, values in fixture.weights.items():
        for weight in model.get_parameter(name), again.get_parameter(name):
            assert_exact((weight if layout[0] == "qwen3_moe" else weight.mT).dequantize(torch.float32), values)
            if layout[2] is STATIC:
                assert_exact(weight.activation_scale.flatten(), INPUT_SCALES)
    assert_exact(again(ids).logits, model(ids).logits)


def test_one_scale_may_serve_all_experts(tmp_path):
    fixture = stacked(*LAYOUTS["one scale an expert"])
    fixture.tensors |= {name: torch.tensor(0.25) for name in fixture.tensors if name.endswith("_scale")}
    model = load_pretrained(fixture.write(tmp_path))
    for name in fixture.weights:
        assert_exact(model.get_parameter(name).dequantize(torch.float32), fixture.tensors[name].float() / 4)
        assert model.get_parameter(name).activation_scale.unique().tolist() == [0.25]


def test_a_ranks_part_of_one_expert_and_the_summary(tmp_path, run):
    fixture = stacked(*LAYOUTS["K first, against the model"])
    checkpoint = open_checkpoint(fixture.write(tmp_path))
    for dim in 0, 1:
        part = checkpoint.read("model.layers.0.mlp.experts.2.gate_up_proj.weight", dim=dim, rank=1, world_size=2)
        whole = fixture.weights["model.layers.0.mlp.experts.gate_up_proj"][2]
        assert_exact(part.dequantize(torch.float32), whole.chunk(2, dim)[1])
    float8, _, dense = run("inspect", tmp_path)[1].rpartition("\ndense\n")
    assert "experts.*.down_proj (4)" in float8 and "experts" not in dense


DOWN = "model.layers.0.mlp.experts.down_proj"
DAMAGE = {
    "needs .*weight_scale": lambda t: t.pop(f"{DOWN}_scale_inv"),
    "start with the 4 experts": lambda t: t.update({f"{DOWN}_scale_inv": torch.ones(3, 2, 2)}),
    r"has shape \[2, 3\]": lambda t: t.update({f"{DOWN}_scale_inv": torch.ones(4, 2, 3)}),
    "no .*down_proj fits": lambda t: t.update({DOWN: t[DOWN][:, :64]}),
    "has no place in its scheme": lambda t: t.update({f"{DOWN}_weight_scale_2": torch.ones(4)}),
    "also have": lambda t: t.update({"model.layers.0.mlp.experts.0.down_proj.weight": t[DOWN][0].clone()}),
    "only as gate_up_proj": lambda t: t.update({"model.layers.0.mlp.experts.w2": t[DOWN].clone()}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_what_cannot_be_read_is_refused_by_name(cause, tmp_path):
    fixture = stacked(*LAYOUTS["transformers' blocks"])
    DAMAGE[cause](fixture.tensors)
    with pytest.raises(ValueError, match=cause):
        open_checkpoint(fixture.write(tmp_path))
