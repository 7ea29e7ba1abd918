"""Which backend runs what, on described cards. Nothing here needs a GPU."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support import GPUS, GRANULARITIES, assert_exact, quantized, relative_error, uneven

from f8sub import Float8MMConfig, Float8Tensor, PerBlock, PerRow, explain
from f8sub.core import hardware
from f8sub.kernels import Refused
from f8sub.ops import plans
from f8sub.ops.gemm import choose, gluon, reference
from f8sub.ops.gemm.description import Gemm, Operands
from f8sub.tensor.matmul import recipe_for

pytest.importorskip("triton")


@pytest.fixture
def explain_on(monkeypatch):
    """Meta tensors stand for the card's."""

    def explain_on(card, granularity, m, n=256, k=512, view=lambda w: w, weight_only=False, **mm):
        gpu = GPUS.get(card, card)
        monkeypatch.setattr(hardware, "describe", lambda device: gpu if device.type == "meta" else None)
        weight = quantized(torch.ones(n, k).bfloat16(), GRANULARITIES[granularity], mm_config=Float8MMConfig(**mm))
        weight = view(weight.to("meta"))
        if weight_only:
            weight = Float8Tensor(weight.qdata, weight.scale, weight.block_size, weight.dtype)
        return explain(torch.empty(m, weight.shape[1], dtype=weight.dtype, device="meta"), weight)

    return explain_on


@pytest.mark.parametrize(
    ("card", "granularity", "few", "many"),
    [
        ("H100", "row", "gluon", "gluon"),
        ("H100", "block", "gluon", "gluon"),
        ("H100", "tensor", "gluon", "scaled_mm"),
        ("L40S", "row", "triton", "scaled_mm"),
        ("L40S", "block", "triton", "triton"),
        ("B200", "tensor", "triton", "scaled_mm"),
        ("B200", "block", "triton", "triton"),
        ("MI300", "row", "triton", "scaled_mm"),
        ("MI300", "block", "triton", "triton"),
        ("MI355", "tensor", "triton", "scaled_mm"),
        ("A100", "row", None, None),
        ("MI250", "block", None, None),
    ],
)
def test_the_table_of_cards(explain_on, card, granularity, few, many):
    assert [explain_on(card, granularity, tokens).backend for tokens in (4, 500)] == [few, many]


def test_fast_accumulation_by_rows_goes_to_scaled_mm_for_many_tokens(explain_on):
    assert [explain_on("H100", "row", m, use_fast_accum=True).backend for m in (256, 512)] == ["gluon", "scaled_mm"]
    assert explain_on("H100", "row", 512, n=1000, use_fast_accum=True).backend == "gluon"


def test_float64_is_left_to_the_reference():
    """addmm with factors asks for a float32 product of float64 operands."""
    x, weight = torch.ones(4, 32).double(), Float8Tensor.from_hp(torch.ones(16, 32).double())
    product = Gemm(recipe_for(x, weight, torch.float32), Operands(x, None, weight.qdata, weight.scale), GPUS["H100"])
    assert [name for name, backend in choose.BACKENDS.items() if not backend.refusal(product)] == ["reference"]


def test_mi300_casts_to_fnuz(explain_on):
    assert "float8_e4m3fnuz" in explain_on("MI300", "block", 4).activations


def test_an_old_card_is_named_with_the_ways_out(explain_on):
    reason = explain_on("A100", "row", 4).passed_over["triton"]
    assert all(words in reason for words in ("NVIDIA A100", "8.9", "Float8WeightOnlyConfig", "emulate=True", "CPU"))
    assert explain_on("A100", "row", 4, emulate=True).backend == "reference"
    assert explain_on("A100", "row", 4, weight_only=True).backend == "triton"
    assert explain_on("MI250", "row", 4, weight_only=True).backend is None


@pytest.mark.parametrize(
    ("granularity", "shape", "reason"),
    [
        ("block", {"k": 576}, "silently wrong"),
        ("block", {"k": 640}, "silently wrong"),
        ("block", {"k": 768}, "silently wrong"),
        ("row", {"k": 200}, "K = 200 is no multiple of 16"),
        ("row", {"n": 1000}, "N = 1000 is no multiple of 16"),
        ("block", {"view": lambda w: w[64:]}, "scale grid"),
        ("row", {"view": lambda w: w[:, :256]}, "contiguous"),
        ("row", {"weight_only": True}, "float8 activations"),
    ],
)
def test_scaled_mm_gets_only_what_it_computes_correctly(explain_on, monkeypatch, granularity, shape, reason):
    monkeypatch.setattr(gluon, "refusal", lambda product: "as if it did not compile")
    explanation = explain_on("H100", granularity, 500, **shape)
    assert explanation.backend == "triton"
    assert reason in explanation.passed_over["scaled_mm"]


@pytest.mark.parametrize(("granularity", "k", "padded"), [("row", 200, 208), ("block", 576, 1024)])
def test_pad_inner_dim_lets_scaled_mm_take_it(explain_on, granularity, k, padded):
    explanation = explain_on("H100", granularity, 500, k=k, pad_inner_dim=True, backend="scaled_mm")
    assert f"K padded to {padded}" in explanation.kernel


def test_scaled_mms_blocks_need_a_recent_cuda(explain_on):
    explanation = explain_on(dataclasses.replace(GPUS["H100"], runtime=(12, 8)), "block", 500)
    assert "CUDA 12.9" in explanation.passed_over["scaled_mm"]


def test_shards_stay_on_float8_tensor_cores_unless_the_grid_is_too_fine(explain_on):
    shard = explain_on("H100", "block", 4, view=lambda w: w[37:, 200:])
    assert (shard.backend, "float8 tensor cores" in shard.kernel) == ("triton", True)
    too_fine = explain_on("H100", "block", 4, view=lambda w: w.refine((128, 8)))
    assert "decoded" in too_fine.kernel
    assert "too fine along K" in str(too_fine)


@pytest.mark.parametrize("backend", ["scaled_mm", "gluon"])
def test_a_forced_backend_raises_instead_of_falling_back(backend):
    weight = quantized(uneven(16, 32), PerRow(), mm_config=Float8MMConfig(backend=backend))
    with pytest.raises(RuntimeError, match=f"(?s)No backend.*{backend}: it needs"):
        F.linear(uneven(2, 32), weight)


@pytest.mark.parametrize("good_calls", [0, 1])
def test_a_plan_that_is_refused_when_run_gives_way_to_the_next(monkeypatch, good_calls, without_plans):
    class Fickle:
        calls = 0
        refusal = staticmethod(lambda product: None)

        def plan(self, product):
            return reference.plan(product)._replace(run=self.run)

        def run(self, operands):
            self.calls += 1
            if self.calls <= good_calls:
                return expected
            raise Refused("not on this card after all")

    x, weight = uneven(3, 48), quantized(uneven(16, 48), PerBlock([128, 128]))
    expected = F.linear(x, weight)
    plans.forget()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setitem(choose.BACKENDS, "gluon", fickle := Fickle())
    monkeypatch.setitem(choose.BACKENDS, "triton", reference)
    for _ in range(2):
        assert_exact(F.linear(x, weight), expected)
    calls = fickle.calls
    assert_exact(F.linear(x, weight), expected)
    assert fickle.calls == calls
    assert explain(x, weight).passed_over["gluon"] == "not on this card after all"


def test_plans_do_not_pile_up(monkeypatch, without_plans):
    monkeypatch.setattr(plans, "MOST_PLANS", 4)
    weight = quantized(uneven(16, 32), PerRow())
    for tokens in range(1, 12):
        x = uneven(tokens, 32)
        assert relative_error(F.linear(x, weight), x @ weight.dequantize().T) < 0.06
    assert len(plans._entries) <= 4


@pytest.mark.skipif(
    torch.__version__ >= "2.14.1", reason="this torch's row kernel writes the dtype that it is asked for"
)
@pytest.mark.parametrize("gpu", [GPUS["L40S"], GPUS["B200"], dataclasses.replace(GPUS["H100"], runtime=(12, 8))])
def test_scaled_mm_gets_no_float16_rows_without_a_bias(gpu, monkeypatch):
    monkeypatch.setattr(hardware, "describe", lambda device: gpu if device.type == "meta" else None)
    weight = quantized(torch.ones(256, 512).half(), PerRow(), mm_config=Float8MMConfig(use_fast_accum=True)).to("meta")
    x, bias = torch.empty(512, 512, dtype=torch.half, device="meta"), torch.empty(256, dtype=torch.half, device="meta")
    assert "writes bfloat16" in explain(x, weight).passed_over["scaled_mm"]
    assert explain(x, weight, bias).backend == "scaled_mm"
