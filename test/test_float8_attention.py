"""`float8_attention` takes what SDPA takes. test/ops/ holds its op to the reference."""

import math

import pytest
import torch
import torch.nn.functional as F
from attending import BOUND, Seen, compiled, op_calls
from support import GPUS, assert_exact, relative_error
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from f8sub import Float8Tensor, explain, float8_attention, verify
from f8sub.core import hardware
from f8sub.ops.attention import prefill

QUERIES, KEYS, SIZE = 40, 56, 64


def operands(device="cpu", query=(2, 4), key=None, value=None, dtype=torch.bfloat16):
    key = query if key is None else key
    shapes = (*query, QUERIES, SIZE), (*key, KEYS, SIZE), (*(key if value is None else value), KEYS, SIZE)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def dense(query, key, value, attn_mask=None, is_causal=False, **options):
    """SDPA in float32, with a mask written out in full."""
    mask = torch.zeros(query.shape[-2], key.shape[-2])
    if is_causal:
        mask.masked_fill_(torch.ones_like(mask, dtype=torch.bool).triu(1), -math.inf)
    if attn_mask is not None:
        given = attn_mask.cpu()
        mask = torch.where(given, mask, -math.inf) if given.dtype == torch.bool else mask + given
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(*(t.cpu().float() for t in (query, key, value)), mask, **options)


def check_float8(*inputs, **options):
    with op_calls() as calls:
        out = float8_attention(*inputs, **options)
    assert len(calls) == 1 and out.dtype == inputs[0].dtype
    assert 0.01 < relative_error(out, dense(*inputs, **options)) <= BOUND
    assert explain(*inputs, **options).backend != "sdpa"
    return calls[0]


@pytest.mark.parametrize(
    ("query", "key", "value", "options"),
    [
        ((2, 4), None, None, {}),
        ((2, 4), None, None, {"is_causal": True, "scale": 0.07}),
        ((2, 4), (2, 2), None, {"enable_gqa": True}),
        ((2, 4), (2, 2), (2, 1), {"enable_gqa": True}),
        ((2, 4), (1, 1), None, {}),
        ((1, 1), (2, 4), None, {}),
        ((2, 4), (4,), (), {}),
        ((), None, None, {}),
        ((4,), (2,), None, {"enable_gqa": True}),
        ((2, 3, 4), (1, 3, 4), (2, 1, 4), {"is_causal": True}),
    ],
)
def test_ranks_broadcasts_and_groups(device, query, key, value, options):
    check_float8(*operands(device, query, key, value), **options)


def kept(*shape):
    return torch.rand(shape) > 0.4


KEY_MASKS = {
    "for all": lambda: kept(KEYS),
    "by sequence": lambda: kept(2, 1, 1, KEYS),
    "by head": lambda: kept(4, 1, KEYS),
    "additive": lambda: 2 * torch.randn(2, 1, 1, KEYS).bfloat16(),
    "additive in float32": lambda: torch.where(kept(2, 4, 1, KEYS), 0, -math.inf),
    "whole sequences": lambda: torch.tensor([True, False]).view(2, 1, 1, 1),
}


@pytest.mark.parametrize("kind", ["plain", "expanded", "causal"])
@pytest.mark.parametrize("name", KEY_MASKS)
def test_a_mask_of_keys_reaches_the_op(device, name, kind):
    mask = KEY_MASKS[name]().to(device)
    mask = mask.expand(2, 4, QUERIES, KEYS) if kind == "expanded" else mask
    seen = check_float8(*operands(device), attn_mask=mask, is_causal=kind == "causal")
    assert seen == Seen(QUERIES, KEYS, True, 0 if kind == "causal" else None)


@pytest.mark.parametrize(("query", "mask"), [((), (1,)), ((4,), (4, 1)), ((2, 3, 4), (3, 1, 1))])
def test_masks_of_other_ranks(query, mask):
    check_float8(*operands(query=query), attn_mask=kept(*mask, KEYS))


def test_a_mask_that_is_expanded_over_grouped_heads():
    check_float8(*operands(key=(2, 2)), attn_mask=kept(2, 1, 1, KEYS).expand(-1, 4, QUERIES, -1), enable_gqa=True)


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, KEYS - QUERIES)])
def test_causal_biases(device, make, diagonal):
    inputs = operands(device)
    with op_calls() as calls:
        out = float8_attention(*inputs, make(QUERIES, KEYS))
    assert calls == [Seen(QUERIES, KEYS, False, diagonal)]
    assert relative_error(out, dense(*inputs, torch.ones(QUERIES, KEYS, dtype=torch.bool).tril(diagonal))) <= BOUND


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("key", "value", "mask", "reason"),
    [
        (None, None, (QUERIES, KEYS), "a row for each query"),
        ((2, 2), None, (4, 1, KEYS), "between heads that share their keys"),
        ((2, 2), (2, 4), None, "different numbers of heads"),
    ],
)
def test_any_other_call_is_dense_and_says_why(device, key, value, mask, reason, is_causal):
    inputs = operands(device, key=key, value=value, dtype=torch.float32)
    options = {"attn_mask": mask and torch.randn(mask).to(device), "is_causal": is_causal, "enable_gqa": True}
    assert relative_error(float8_attention(*inputs, **options), dense(*inputs, **options)) < 1e-5
    explanation = explain(*inputs, **options)
    assert (explanation.backend, explanation.activations) == ("sdpa", "left dense")
    assert reason in explanation.passed_over["float8"]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("query", "value", "mask"),
    [((), (4,), (QUERIES,)), ((4,), (2, 4), (4, QUERIES)), ((4,), (3, 2, 1), (QUERIES,)), ((2,), (2, 2, 1), (2, 1))],
)
def test_a_mask_with_values_of_a_higher_rank(device, query, value, mask, is_causal):
    inputs = operands(device, query, value=value)
    options = {"attn_mask": kept(*mask, KEYS).to(device), "is_causal": is_causal}
    out, expected = float8_attention(*inputs, **options), dense(*inputs, **options)
    is_dense = explain(*inputs, **options).backend == "sdpa"
    assert is_dense == (mask[-1] == QUERIES) and out.shape == expected.shape
    assert relative_error(out, expected) <= (0.01 if is_dense else BOUND)


def test_a_dense_mask_may_vary_where_only_the_values_do(device):
    """SDPA needs q expanded for that. A mask of keys does not, so one with a row for each query should not either."""
    query, key, value = operands(device, (4,), value=(2, 4), dtype=torch.float32)
    mask = torch.randn(2, 1, QUERIES, KEYS).to(device)
    expected = dense(query.expand(2, -1, -1, -1), key, value, mask)
    assert relative_error(float8_attention(query, key, value, mask), expected) < 1e-5


def test_explain_gives_the_reasons_of_the_backends():
    query, key, value = operands()
    assert explain(query, key, value).passed_over["triton"] == "it needs a GPU"
    explanation = explain(query, key, value[..., :32])
    assert (explanation.backend, explanation.activations) == ("sdpa", "left dense")
    assert "one head size" in explanation.passed_over["reference"]
    with pytest.raises(TypeError, match="for a dense query, key and value"):
        explain(query, Float8Tensor.from_hp(key[0, 0]), is_causal=True)


@pytest.mark.parametrize("card", ["A100", "MI250", "MI300"])
def test_a_card_without_e4m3_gets_advice_for_attention(card, monkeypatch):
    monkeypatch.setattr(hardware, "describe", lambda device: GPUS[card])
    explanation = explain(*operands("meta"))
    reason = explanation.passed_over["triton"]
    assert explanation.backend == "sdpa" and explanation.passed_over["gluon"] == reason
    assert all(words in reason for words in (GPUS[card].name, "8.9", "dense attention"))
    assert not any(words in reason for words in ("Config", "quantize", "CPU"))


@pytest.mark.parametrize("card", ["L40S", "MI355"])
def test_a_card_with_e4m3_is_not_refused(card, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(hardware, "describe", lambda device: GPUS[card])
    assert explain(*operands("meta")).backend == "triton"


@pytest.mark.parametrize(("queries", "keys"), [(0, KEYS), (QUERIES, 0)])
def test_empty_operands(queries, keys):
    query, key, value = operands()
    inputs = query[:, :, :queries], key[:, :, :keys], value[:, :, :keys]
    assert_exact(float8_attention(*inputs), F.scaled_dot_product_attention(*inputs))


def test_autocast(device):
    query, key, value = operands(device, dtype=torch.float32)
    mask = torch.randn(KEYS, device=device).half()
    with torch.autocast(device.type, torch.bfloat16):
        out = float8_attention(query, key.half(), value, mask)
    assert_exact(out, float8_attention(*(tensor.bfloat16() for tensor in (query, key.half(), value, mask))))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q: {"query": q.tolist()}, TypeError, "query must be a tensor"),
        (lambda q: {"key": None}, TypeError, "key must be a tensor"),
        (lambda q: {"key": Float8Tensor.from_hp(q)}, TypeError, "key is a Float8Tensor"),
        (lambda q: {"query": torch.nested.nested_tensor(list(q), layout=torch.jagged)}, TypeError, "nested"),
        (lambda q: {"query": q.half()}, TypeError, "one dtype"),
        (lambda q: dict.fromkeys(["query", "key", "value"], q.int()), TypeError, "one dtype"),
        (lambda q: {"query": q[0, 0, 0]}, ValueError, "Attention needs"),
        (lambda q: {"query": q[..., :32]}, ValueError, "Attention needs"),
        (lambda q: {"value": q}, ValueError, "Attention needs"),
        (lambda q: {"query": q.repeat(1, 2, 1, 1)}, ValueError, "enable_gqa=True"),
        (lambda q: {"query": q[:, :3], "enable_gqa": True}, ValueError, "must divide"),
        (lambda q: {"query": q.to("meta")}, RuntimeError, "cpu and meta"),
        (lambda q: {"attn_mask": kept(KEYS).long()}, TypeError, "attn_mask must be bool"),
        (lambda q: {"attn_mask": kept(3, 1, KEYS)}, ValueError, "does not broadcast"),
        (lambda q: {"attn_mask": causal_lower_right(8, 9)}, ValueError, "made for 8 queries"),
        (lambda q: {"attn_mask": causal_upper_left(QUERIES, KEYS), "is_causal": True}, ValueError, "not both"),
        (lambda q: {"scale": torch.tensor(0.1)}, TypeError, "scale must be a number"),
        (lambda q: {"dropout_p": 0.1}, NotImplementedError, "no dropout"),
        (lambda q: {"query": q.requires_grad_()}, NotImplementedError, "No gradient"),
        (lambda q: {"attn_mask": torch.zeros(KEYS, requires_grad=True)}, NotImplementedError, "No gradient"),
    ],
)
def test_bad_input(change, error, message):
    query, key, value = operands()
    with pytest.raises(error, match=message):
        float8_attention(**{"query": query, "key": key, "value": value} | change(query))


def test_tangents_are_refused_and_no_grad_is_the_way_out():
    query, key, value = operands()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="No gradient"):
        float8_attention(forward_ad.make_dual(query, query), key, value)
    expected = float8_attention(query, key, value)
    with torch.no_grad():
        assert_exact(float8_attention(query.requires_grad_(), key, value), expected)


def masked_attention(query, key, value, mask):
    return float8_attention(query, key, value, mask.expand(-1, 4, query.shape[2], -1), is_causal=True, enable_gqa=True)


@pytest.mark.slow
def test_one_compiled_graph_serves_all_lengths(device):
    function = compiled(masked_attention, "inductor" if device.type == "cuda" else "aot_eager", dynamic=True)
    for length, stance in (70, "default"), (90, "fail_on_recompile"):
        query = torch.randn(3, length, 4, SIZE).to(device, torch.bfloat16).transpose(1, 2)
        key, value = (torch.randn(3, 2, 2 * length + 1, SIZE).to(query) for _ in "kv")
        inputs = query, key, value, kept(3, 1, 1, 2 * length + 1).to(device)
        with torch.compiler.set_stance(stance):
            assert_exact(function(*inputs), masked_attention(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("make", [causal_lower_right, kept])
def test_a_causal_bias_and_a_dense_call_compile(make):
    inputs = *operands(), make(QUERIES, KEYS)
    assert_exact(compiled(float8_attention)(*inputs), float8_attention(*inputs))


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_values_and_a_new_mask():
    def new_inputs():
        return *operands("cuda", key=(2, 2)), kept(2, 1, 1, KEYS).cuda()

    static, graph = new_inputs(), torch.cuda.CUDAGraph()
    masked_attention(*static)
    with torch.cuda.graph(graph):
        out = masked_attention(*static)
    for inputs in new_inputs(), new_inputs():
        for tensor, values in zip(static, inputs, strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_exact(out, masked_attention(*inputs))


def test_verify_measures_it_against_both(device):
    inputs, mask = operands(device, key=(2, 2)), kept(2, 1, 1, KEYS).to(device)
    with verify() as rounding, verify(against="bf16") as cost:
        out = masked_attention(*inputs, mask)
    assert [(layer.name, layer.tokens) for layer in rounding.layers + cost.layers] == [("attention", 2 * QUERIES)] * 2
    assert rounding.layers[0].typical <= (0.01 if out.is_cuda else 0)
    assert 0.01 < cost.layers[0].typical <= BOUND and not cost.dense_attention


def test_verify_finds_a_wrong_kernel(monkeypatch):
    def without_the_mask(name, attend, settings):
        return prefill.Plan(name, lambda tensors: attend(*tensors[:3], None, *settings))

    monkeypatch.setattr(prefill, "_in_torch", without_the_mask)
    with pytest.raises(RuntimeError, match="attention has an error"), verify(tolerance=0.05):
        float8_attention(*operands(), kept(KEYS))


def test_verify_shows_what_stayed_dense(device):
    query, key, value = operands(device)
    with pytest.warns(RuntimeWarning, match="No float8 product"), verify() as report:
        float8_attention(query, key, value, kept(QUERIES, KEYS).to(device))
        float8_attention(query, key, value[..., :32])
    (_, by_mask), (_, by_size) = report.dense_attention
    assert "a row for each query" in by_mask and "one head size" in by_size
    assert f"Left dense: attention, because {by_size}" in repr(report)
