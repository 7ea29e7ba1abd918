"""Which layers `quantize_` takes, and the reasons that it gives for the rest."""

import pytest
import torch
from models import decoder, expert_names, float8_names, mixture, token_ids
from support import assert_exact, relative_error
from torch import nn
from torch.nn.utils import parametrizations, prune
from transformers.models.moshi.modeling_moshi import MoshiConfig, MoshiGatingMLP

from f8sub import Float8DynamicConfig, PerRow, quantize_

ROWS = Float8DynamicConfig(PerRow())
ROUTER = "mixture-of-experts router"


def module_of(*linears, class_name="Block", **children):
    module = type(class_name, (nn.Module,), {})()
    for name, child in ({name: nn.Linear(8, 8) for name in linears} | children).items():
        setattr(module, name, child)
    return module


def skipped_by(model, filter_fn=None):
    report = quantize_(model, ROWS, filter_fn)
    assert float8_names(model) == set(report.quantized)
    return report.skipped


def test_a_head_is_known_by_name_and_never_by_position():
    model = module_of("lm_head", "not_lm_head", "head", "classifier", inner=module_of("lm_head"))
    assert skipped_by(model) == {"lm_head": "output head", "inner.lm_head": "output head"}


def test_a_head_is_known_from_get_output_embeddings_inside_a_wrapper():
    model = module_of("body", "vocabulary")
    model.get_output_embeddings = lambda: model.vocabulary
    assert skipped_by(module_of(wrapped=model)) == {"wrapped.vocabulary": "output head"}


@pytest.mark.parametrize("error", [NotImplementedError, AttributeError])
def test_a_model_may_deny_having_a_head(error):
    def get_output_embeddings():
        raise error

    assert skipped_by(module_of("body", get_output_embeddings=get_output_embeddings)) == {}


@pytest.mark.parametrize("tie", [lambda weight: weight, lambda weight: nn.Parameter(weight.data)], ids=["is", "memory"])
def test_tied_weights_are_left_alone(tie):
    model = module_of("first", "second", "third")
    model.second.weight = tie(model.first.weight)
    assert skipped_by(model) == {"first": "tied to second", "second": "tied to first"}
    assert model.first.weight.data_ptr() == model.second.weight.data_ptr()


def test_a_tie_to_a_transposed_view_is_a_tie():
    model = module_of("encode", "decode")
    model.decode.weight = nn.Parameter(model.encode.weight.data.t())
    assert skipped_by(model) == {"encode": "tied to decode", "decode": "tied to encode"}


def test_neighbours_in_one_buffer_are_not_tied():
    model = module_of("first", "second")
    model.first.weight, model.second.weight = map(nn.Parameter, torch.randn(2, 8, 8))
    assert skipped_by(model) == {}


def test_ties_are_seen_on_the_meta_device():
    with torch.device("meta"):
        model = module_of("first", "second", "third")
    model.second.weight = model.first.weight
    assert set(skipped_by(model)) == {"first", "second"}


def test_a_layer_that_is_used_twice_is_quantized_once():
    layer = nn.Linear(8, 8)
    assert quantize_(nn.Sequential(layer, layer), ROWS).quantized == ["0"]


def test_filter_fn_alone_decides():
    model = module_of("lm_head", "router", "body", norm=nn.LayerNorm(8), table=nn.Embedding(8, 8))
    asked = []

    def all_but_the_body(module, name):
        asked.append((name, module))
        return name != "body"

    assert skipped_by(model, all_but_the_body) == {"body": "refused by filter_fn"}
    assert asked == [(name, module) for name, module in model.named_children() if name != "norm"]


def test_filter_fn_keeps_a_tie_if_it_takes_both_ends():
    model, ids = decoder(tie_word_embeddings=True), token_ids(9)
    expected = model(ids).logits
    assert skipped_by(model, lambda module, name: True) == {}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert relative_error(model(ids).logits, expected) < 0.15


def test_filter_fn_unties_if_it_takes_one_end():
    model = decoder(tie_word_embeddings=True)
    table = model.model.embed_tokens.weight.clone()
    report = quantize_(model, ROWS, lambda module, name: name == "lm_head")
    assert_exact(model.model.embed_tokens.weight, table)
    assert report.bytes_after > report.bytes_before


def integer_linear():
    layer = nn.Linear(8, 8)
    layer.weight = nn.Parameter(torch.ones(8, 8, dtype=torch.int8), requires_grad=False)
    return layer


@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda: parametrizations.weight_norm(nn.Linear(8, 8)), "computed"),
        (lambda: prune.identity(nn.Linear(8, 8), "weight"), "computed"),
        (lambda: nn.LazyLinear(8), "UninitializedParameter"),
        (lambda: nn.Linear(8, 8, dtype=torch.complex64), "not a dense floating-point matrix"),
        (integer_linear, "not a dense floating-point matrix"),
        (lambda: nn.Embedding(8, 8, max_norm=1), "max_norm"),
    ],
)
def test_what_cannot_be_quantized_is_reported_whatever_the_filter_says(make, reason):
    assert reason in skipped_by(module_of("body", odd=make()), lambda module, name: True)["odd"]


ROUTERS = {
    **dict.fromkeys(("mixtral", "qwen3_moe", "olmoe", "deepseek_v3", "glm4_moe"), ("mlp.gate",)),
    **dict.fromkeys(("phimoe", "gpt_oss"), ("mlp.router",)),
    "qwen2_moe": ("mlp.gate", "mlp.shared_expert_gate"),
    "granitemoe": ("block_sparse_moe.router",),
    "llama4_text": ("feed_forward.router",),
    "jetmoe": ("mlp.router.layer", "self_attention.experts.router.layer"),
}


@pytest.mark.mostly_slow(quick=4)
@pytest.mark.parametrize(("model_type", "routers"), ROUTERS.items(), ids=ROUTERS)
def test_real_routers_are_left_alone_and_experts_are_not(model_type, routers):
    model, ids = mixture(model_type), token_ids(64)
    expected = model(ids).logits
    skipped = skipped_by(model)

    routers = {f"model.layers.0.{name}" for name in routers}
    assert {name for name, reason in skipped.items() if reason == ROUTER} == routers
    linears = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    assert expert_names(model) and float8_names(model) == (linears - routers - {"lm_head"}) | expert_names(model)
    # The median, because a token on the edge between two experts may change sides.
    errors = (model(ids).logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.1


@pytest.mark.parametrize(
    "make, routers",
    [
        (lambda: module_of("gate", "up", experts=nn.ModuleList([module_of("gate", "up")])), ["gate"]),
        (lambda: module_of("gate", "shared", class_name="SparseMoeBlock"), ["gate"]),
        (lambda: module_of("up", router=module_of("classifier")), ["router.classifier"]),
        (lambda: module_of("up", pick=module_of("layer", class_name="TopKGating")), ["pick.layer"]),
        (lambda: module_of("gate", "up", "down"), []),
        (lambda: module_of("in_proj", "out_proj", class_name="Qwen3_5MoeGatedDeltaNet"), []),
        (lambda: MoshiGatingMLP(MoshiConfig(ffn_dim=16)), []),
    ],
    ids=["beside experts", "in a MoE block", "in a router", "in a gating class", "gated MLP", "DeltaNet", "Moshi"],
)
def test_a_gate_is_a_router_only_where_it_routes(make, routers):
    assert skipped_by(make()) == dict.fromkeys(routers, ROUTER)


class Cube(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1 = nn.Parameter(torch.ones(2, 16, 16))


@pytest.mark.filterwarnings("ignore:Skipping the target")
@pytest.mark.parametrize("by", ["filter_fn", "targets", None])
def test_a_chosen_weight_of_unknown_layout_is_listed(by):
    model = nn.Sequential(nn.Conv2d(16, 16, 3), Cube(), nn.Conv1d(16, 16, 1), nn.Linear(16, 16))
    config = Float8DynamicConfig(targets=["0", "1", "3"] if by == "targets" else None)
    report = quantize_(model, config, (lambda module, name: name != "2") if by == "filter_fn" else None)
    listed = {name.removesuffix(".w1"): reason for name, reason in report.skipped.items()}
    assert listed == dict.fromkeys("01" if by else "", "it is no linear layer or embedding")
    assert report.quantized == ["3"]


def test_a_filter_for_linear_layers_may_fail_on_others():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Linear(16, 16))
    assert quantize_(model, Float8DynamicConfig(), lambda module, name: module.in_features > 8).quantized == ["1"]


def test_the_report_says_which_layers_have_no_values():
    report = quantize_(nn.Sequential(nn.Linear(16, 16, device="meta"), nn.Linear(16, 16)), Float8DynamicConfig())
    assert report.empty == ("0",) and "1 of them are on the meta device" in repr(report)
