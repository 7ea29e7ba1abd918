"""`quantize_` on the 3-D experts of transformers' models. Their files are in checkpoint/test_expert_files.py."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from models import expert_names, float8_names, mixture, token_ids
from support import LiveBytes, assert_exact, relative_error, uneven
from torch import nn
from torchao import quantization as torchao

from f8sub import (
    Float8DynamicConfig,
    Float8SchemeConfig,
    Float8Spec,
    Float8StaticConfig,
    Float8Tensor,
    Float8WeightOnlyConfig,
    MXFP8Config,
    PerBlock,
    PerRow,
    PerTensor,
    calibrate_,
    dequantize_,
    quantize_,
)

pytestmark = pytest.mark.usefixtures("without_gradients")

EXPERTS = "model.layers.0.mlp.experts"
GATE_UP, DOWN = f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"
ROWS, BLOCKS = Float8DynamicConfig(PerRow()), Float8DynamicConfig(PerBlock([128, 128]))
CONFIGS = {
    "tensor": Float8DynamicConfig(PerTensor()),
    "row": ROWS,
    "block": BLOCKS,
    "weight-only": Float8WeightOnlyConfig(PerBlock([48, 80])),
    "mx": MXFP8Config(),
    "static": Float8StaticConfig(PerRow()),
}
each_implementation = pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])


class Loop(nn.Module):
    """The reference: each expert is three nn.Linear layers, or two where gate and up share a scale."""

    def __init__(self, experts, is_joined=False):
        super().__init__()

        def linear(weight):
            layer = nn.Linear(*weight.shape[::-1], bias=False)
            layer.weight = nn.Parameter(weight.clone())
            return layer

        self.first = nn.ModuleList(nn.ModuleList(map(linear, w.chunk(2 - is_joined))) for w in experts.gate_up_proj)
        self.down = nn.ModuleList(map(linear, experts.down_proj))

    def forward(self, x, chosen, shares):
        out = torch.zeros_like(x)
        for expert, (first, down) in enumerate(zip(self.first, self.down, strict=True)):
            tokens, places = torch.where(chosen == expert)
            gate, up = torch.cat([layer(x[tokens]) for layer in first], -1).chunk(2, -1)
            out[tokens] += (down(F.silu(gate) * up) * shares[tokens, places, None]).to(x.dtype)
        return out


def routed(tokens, among=(0, 1, 2, 3), dtype=torch.float32, device="cpu"):
    """An input for experts: two of them for each token."""
    chosen = torch.tensor(among)[torch.rand(tokens, len(among)).topk(2).indices]
    shares = torch.rand(tokens, 2).to(device, dtype)
    return uneven(tokens, 192, dtype=dtype, device=device, block=4), chosen.to(device), shares


def experts_and_loop(name, implementation, dtype=torch.float32, device="cpu"):
    experts = mixture("mixtral", experts_implementation=implementation).get_submodule(EXPERTS).to(device, dtype)
    loop, batches = Loop(experts, name == "tensor"), [routed(24, dtype=dtype, device=device) for _ in range(2)]
    for module in experts, loop:
        quantize_(module, CONFIGS[name])
        if name == "static":
            calibrate_(module, batches)
    assert experts.config._experts_implementation == implementation
    return experts, loop


@pytest.mark.mostly_slow(quick=2)
@each_implementation
@pytest.mark.parametrize("name", CONFIGS)
def test_experts_are_the_linear_layers_that_they_stand_for(name, implementation):
    experts, loop = experts_and_loop(name, implementation)
    for index in range(4):
        assert_exact(experts.gate_up_proj[index], torch.cat([layer.weight.dequantize() for layer in loop.first[index]]))
        assert_exact(experts.down_proj[index], loop.down[index].weight)
    # One scale for a whole input depends on which tokens an implementation puts together.
    alone = [(uneven(1, 192), torch.tensor([[index]]), torch.ones(1, 1)) for index in (0, 3)]
    for inputs in alone if name == "tensor" else [*alone, routed(17, among=(0, 2, 3))]:
        assert relative_error(experts(*inputs), loop(*inputs)) < 1e-3  # Dense inputs would give 0.04.


@pytest.mark.gpu
@each_implementation
@pytest.mark.parametrize("name", ["row", "block", "mx", "static"])
def test_experts_on_a_gpu(name, implementation):
    experts, loop = experts_and_loop(name, implementation, torch.bfloat16, "cuda")
    inputs = routed(17, (0, 2, 3), torch.bfloat16, "cuda")
    assert relative_error(experts(*inputs), loop(*inputs)) < 0.02  # A bf16 rounding can tip a float8 one.


@pytest.mark.slow
@each_implementation
@pytest.mark.parametrize(("model_type", "config"), [("mixtral", ROWS), ("qwen3_moe", BLOCKS)], ids=["mixtral", "qwen3"])
def test_a_whole_model_matches_the_reference_eager_and_compiled(model_type, config, implementation):
    model, ids = mixture(model_type, vocab_size=64, experts_implementation=implementation), token_ids(12) % 64
    reference, dense = copy.deepcopy(model), model(ids).logits
    reference.set_submodule(EXPERTS, Loop(reference.get_submodule(EXPERTS)))
    report = quantize_(model, config)
    quantize_(reference, config)

    sizes = [(p.numel(), isinstance(p, Float8Tensor)) for p in model.parameters()]
    assert sum(size for size, is_float8 in sizes if is_float8) > 0.9 * sum(size for size, _ in sizes)
    assert {GATE_UP, DOWN} <= set(report.quantized) == float8_names(model)
    assert report.bytes_after < 0.31 * report.bytes_before
    expected = reference(ids).logits
    assert relative_error(model(ids).logits, expected) < 2e-3 < 0.01 < relative_error(dense, expected)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=implementation != "eager")
    assert relative_error(compiled(ids, use_cache=False).logits, expected) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm"])
def test_static_experts_compile(implementation):
    (experts, loop), inputs = experts_and_loop("static", implementation), routed(9)
    torch.compiler.reset()
    assert relative_error(torch.compile(experts, backend="aot_eager", fullgraph=True)(*inputs), loop(*inputs)) < 1e-3


@pytest.mark.slow
def test_inductor_runs_grouped_experts(device):
    experts, loop = experts_and_loop("block", "grouped_mm", torch.bfloat16, device)
    torch.compiler.reset()
    inputs = routed(9, dtype=torch.bfloat16, device=device)
    assert relative_error(torch.compile(experts, fullgraph=True)(*inputs), loop(*inputs)) < 0.03


@pytest.mark.mostly_slow(quick=2)
@each_implementation
def test_transposed_experts_with_biases_quantize_their_inputs(implementation):
    experts = mixture("gpt_oss", experts_implementation=implementation).get_submodule(EXPERTS)
    dense, (x, chosen, shares) = copy.deepcopy(experts), routed(5)
    assert quantize_(experts, ROWS).quantized == ["gate_up_proj", "down_proj"]
    assert experts.gate_up_proj.stride(1) == experts.down_proj.stride(1) == 1

    def project(x, name, index):
        weight = Float8Tensor.from_hp(getattr(dense, name)[index].t(), activation=ROWS.activation)
        return F.linear(x, weight, getattr(dense, f"{name}_bias")[index])

    each = torch.stack([project(dense._apply_gate(project(x, "gate_up_proj", i)), "down_proj", i) for i in range(4)], 1)
    expected = (each[torch.arange(5)[:, None], chosen] * shares[..., None]).sum(1)
    assert relative_error(experts(x, chosen, shares), expected) < 1e-3


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize("model_type", ["llama4_text", "jetmoe", "gpt_oss"])
@pytest.mark.parametrize("name", ["block", "mx", "static"])
def test_other_layouts_stay_close(model_type, name):
    model, ids = mixture(model_type), token_ids(32)
    expected = model(ids).logits
    assert expert_names(model) <= set(quantize_(model, CONFIGS[name]).quantized)
    if name == "static":
        calibrate_(model, [ids])
    assert ((model(ids).logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.1


@each_implementation
@pytest.mark.parametrize(("observer", "amax"), [("minmax", 8), ("moving_average", 5)])
def test_each_expert_is_calibrated_on_its_own_tokens(implementation, observer, amax):
    experts = mixture("mixtral", experts_implementation=implementation).get_submodule(EXPERTS)
    quantize_(experts, Float8StaticConfig())
    seen = (0, 2.0), (1, 1.0), (0, 8.0), (3, 0.5)
    batches = [(torch.full((1, 192), size), torch.tensor([[expert]]), torch.ones(1, 1)) for expert, size in seen]
    calibrate_(experts, batches, observer=observer, averaging_constant=0.5)
    # No token reached the third, so it has the widest range of the others.
    torch.testing.assert_close(
        experts.gate_up_proj.activation_scale.flatten(), torch.tensor([amax, 1, amax, 0.5]) / 448
    )


def test_every_batch_counts_where_transformers_picks_an_implementation_for_each(monkeypatch):
    from transformers.integrations import moe

    if "auto" not in moe.ALL_EXPERTS_FUNCTIONS:  # An older release gets a stand-in that also gathers small batches.
        monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "auto", moe.batched_mm_experts_forward)
    else:
        monkeypatch.setitem(moe._DEVICE_STRATEGIES, "cpu", lambda device: (3e12, True))  # As on an H100.
    experts = mixture("mixtral").get_submodule(EXPERTS)
    experts.config._experts_implementation = "auto"
    quantize_(experts, Float8StaticConfig())
    sizes = (1, 8.0), (300, 1.0)
    calibrate_(experts, [(torch.full((n, 192), size), torch.zeros(n, 1).long(), torch.ones(n, 1)) for n, size in sizes])
    torch.testing.assert_close(experts.gate_up_proj.activation_scale.flatten(), torch.full([4], 8 / 448))
    assert experts.config._experts_implementation == "auto"


@pytest.mark.parametrize(
    ("options", "filter_fn", "taken"),
    [
        ({"ignore": EXPERTS}, None, set()),
        ({"ignore": "model.layers.0.mlp"}, None, set()),
        ({"ignore": DOWN}, None, {GATE_UP}),
        ({"ignore": "re:.*down_proj"}, None, {GATE_UP}),
        ({"targets": "MixtralExperts"}, None, {GATE_UP, DOWN}),
        ({"targets": "re:.*experts"}, None, {GATE_UP, DOWN}),
        ({"targets": DOWN}, None, {DOWN}),
        ({"targets": "Linear"}, None, set()),
        ({}, lambda module, name: name == EXPERTS, {GATE_UP, DOWN}),
        ({}, lambda module, name: isinstance(module, nn.Linear), set()),
        ({}, lambda module, name: module.weight.numel() > 0, set()),
    ],
)
@pytest.mark.filterwarnings("error")
def test_choosing_experts(options, filter_fn, taken):
    model = mixture("mixtral")
    report = quantize_(model, Float8DynamicConfig(**options), filter_fn)
    assert float8_names(model) & {GATE_UP, DOWN} == taken == {GATE_UP, DOWN} - report.skipped.keys()


def test_a_filters_own_mistake_is_not_hidden():
    with pytest.raises(AttributeError, match="str"):
        quantize_(mixture("mixtral").get_submodule(EXPERTS), ROWS, lambda module, name: name.weight)


@pytest.mark.parametrize("specs", [{"weight": Float8Spec(symmetric=False)}, {"output": Float8Spec(dynamic=True)}])
def test_a_scheme_that_needs_quantizers_leaves_experts(specs):
    assert (
        "only schemes that a Float8Tensor holds"
        in quantize_(mixture("mixtral"), Float8SchemeConfig(**specs)).skipped[DOWN]
    )


def test_only_stacks_of_a_known_layout_are_taken():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.up_proj = nn.Parameter(torch.randn(2, 8, 8))

    model = nn.ModuleDict({"unknown": Experts(), "told": Experts(), "conv": nn.Conv1d(4, 4, 3)})
    model.told.is_transposed = False
    report = quantize_(model, ROWS)
    assert report.quantized == ["told.up_proj"]
    assert report.skipped == {"unknown.up_proj": "experts whose layout f8sub does not know"}


def test_a_bad_expert_is_named_and_nothing_changes():
    model = mixture("mixtral")
    model.get_parameter(DOWN)[3, 5, 7] = torch.inf
    with pytest.raises(ValueError, match=f"{DOWN}: its weight holds NaN or infinity"):
        quantize_(model, ROWS)
    assert not float8_names(model)


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4_text"])
@pytest.mark.parametrize("name", ["tensor", "block", "mx", "static"])
def test_a_state_dict_fills_a_meta_model_and_dequantizes(model_type, name, tmp_path):
    model, ids = mixture(model_type), token_ids(8)
    empty = copy.deepcopy(model).to("meta")
    for each in model, empty:
        quantize_(each, CONFIGS[name])
    if name == "static":
        calibrate_(model, [ids])
    torch.save(model.state_dict(), tmp_path / "state.pt")
    empty.to_empty(device="cpu").load_state_dict(torch.load(tmp_path / "state.pt"))
    empty.model.rotary_emb = model.model.rotary_emb
    assert_exact(empty(ids).logits, model(ids).logits)

    dequantize_(empty)
    for stack in expert_names(model):
        assert type(empty.get_parameter(stack)) is nn.Parameter and empty.get_parameter(stack).is_contiguous()
        assert_exact(empty.get_parameter(stack).data, model.get_parameter(stack))


def test_quantizing_again_keeps_the_codes():
    model = mixture("mixtral")
    quantize_(model, ROWS)
    codes = model.get_parameter(DOWN).qdata
    assert quantize_(model, BLOCKS).skipped[DOWN] == "already quantized"
    quantize_(model, Float8StaticConfig())
    assert model.get_parameter(DOWN).qdata.data_ptr() == codes.data_ptr()
    assert len(model.get_parameter(DOWN).activation_scale) == 4


def test_torchaos_filter_can_take_experts():
    model = mixture("mixtral")
    torchao.quantize_(model, ROWS, filter_fn=lambda module, name: name == EXPERTS)
    assert float8_names(model) == {GATE_UP, DOWN}


def test_peak_memory_is_the_codes_and_one_experts_temporaries():
    experts = nn.Module()
    experts.down_proj, experts.is_transposed = nn.Parameter(torch.randn(64, 64, 64)), True
    with LiveBytes(experts) as live:
        quantize_(experts, ROWS)
    assert live.peak < live.at_start * (1 + 1 / 4 + 6 / 64)


@pytest.mark.parametrize("kind", [Float8StaticConfig, Float8DynamicConfig])
def test_a_state_dict_with_dense_experts_runs_as_it_was_saved(kind):
    saved, model, ids = mixture("mixtral"), mixture("mixtral"), token_ids(16)
    dense_state = saved.state_dict()
    quantize_(saved, kind(ignore="MixtralExperts"))
    if kind is Float8StaticConfig:
        calibrate_(saved, [ids])
    quantize_(model, kind())
    model = pickle.loads(pickle.dumps(model))
    model.load_state_dict(dense_state)  # Calibration may yet follow.
    assert {GATE_UP, DOWN} <= float8_names(model)

    with pytest.warns(UserWarning, match="gate_up_proj.*stay dense"):
        model.load_state_dict(saved.state_dict())
    assert float8_names(model) == float8_names(saved)
    assert_exact(model(ids).logits, saved(ids).logits)
    dequantize_(model)
    assert b"f8sub" not in pickle.dumps(model)
