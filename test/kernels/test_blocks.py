"""The kernels of a fused layer that are no product, against plain torch."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_exact, relative_error
from torch.nn.attention import SDPBackend, sdpa_kernel

from f8sub.core.specs import Prologue
from f8sub.kernels.attention.operands import Heads, RotaryInputs, Slots, StaticScales, StepSettings, step_header
from f8sub.ops import experts, plans
from f8sub.ops.attention.reference import encoded
from f8sub.ops.attention.rotary import ROTATE, Destination, split_heads
from f8sub.ops.attention.step import STEP, StepCache
from f8sub.ops.prologues import PROLOGUE

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
# A sum in another order, or another exp, can tip one rounding of an element.
ROUNDING = {BF16: 2**-8, FP16: 2**-11, FP32: 2**-20}


@pytest.fixture
def device(kernel_device, monkeypatch, without_plans):
    if kernel_device.type == "cpu":
        monkeypatch.setattr(plans, "kernel_refusal", lambda *_, **__: None)
    return kernel_device


def by_kernel(operation, settings, *tensors):
    assert plans.explain(operation, settings, tensors, "").backend == "triton"
    return operation(settings, *tensors)


def random(*shape, dtype=BF16, device="cpu"):
    return torch.randn(*shape).to(device, dtype)


@pytest.mark.parametrize("kind", ["rms_norm", "rms_norm_float32", "rms_norm_plus_one", "silu_mul", "gelu_mul"])
@pytest.mark.parametrize(("tokens", "width", "dtype"), [(1, 200, BF16), (70, 1040, FP16)])
@pytest.mark.mostly_slow(quick=2)
def test_a_prologue_on_its_own(kind, tokens, width, dtype, device):
    prologue = Prologue(kind, 1e-5)
    x = random(1, tokens, width * (1 + prologue.is_gate), dtype=dtype, device=device) * 3
    weight = None if prologue.is_gate else random(width, dtype=dtype, device=device)
    for residual in None, random(1, tokens, width, dtype=dtype, device=device):
        actual, expected = (
            by_kernel(PROLOGUE, prologue, x, weight, residual),
            PROLOGUE.reference(prologue, x, weight, residual),
        )
        assert relative_error(actual, expected) < ROUNDING[dtype] / 8


HEADS = {
    "llama": (Heads(8, 2, 64), 64),
    "partial": (Heads(10, 10, 48), 36),
    "interleaved": (Heads(4, 1, 32, is_interleaved=True), 16),
    "head-norm": (Heads(6, 2, 80, Prologue("rms_norm_plus_one", 1e-6)), 80),
    "whole-norm": (Heads(34, 1, 64, Prologue("rms_norm_float32", 1e-6), True), 64),
    "no-rope": (Heads(2, 2, 256), 0),
}


def rotary_operands(name, batch, tokens, dtype, device):
    heads, rotated = HEADS[name]
    qkv = random(batch, tokens, (heads.queries + 2 * heads.keys) * heads.size, dtype=dtype, device=device)
    angles = (torch.rand(batch * tokens, rotated // 2) * 6).repeat(1, 2).to(device)
    cos, sin = (part.to(FP32 if heads.is_norm_over_heads else dtype) for part in (angles.cos(), angles.sin()))
    widths = [heads.size * (count if heads.is_norm_over_heads else 1) for count in heads[:2]]
    weights = [random(width, dtype=dtype, device=device) if heads.norm else None for width in widths]
    factor = 1 + random(batch * tokens, 1, dtype=dtype, device=device) / 8 if name == "partial" else None
    return heads, qkv, RotaryInputs(*((cos, sin) if rotated else (None, None)), factor, *weights)


def destination(heads, qkv):
    batch, tokens, width = qkv.shape
    return Destination(
        qkv.new_zeros(batch, tokens + 2, width), *qkv.new_zeros(2, batch, heads.keys, tokens + 4, heads.size)
    )


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.mostly_slow(quick=1)
def test_norms_and_rope(name, device):
    heads, qkv, inputs = rotary_operands(name, 2, 3, BF16, device)
    actual, expected = by_kernel(ROTATE, heads, qkv, inputs, None), ROTATE.reference(heads, qkv, inputs, None)
    assert relative_error(actual, expected) < ROUNDING[BF16] / 8

    into = destination(heads, qkv)
    assert by_kernel(ROTATE, heads, qkv, inputs, into) is into.out
    assert_exact(into.out, F.pad(actual, (0, 0, 0, 2)))
    assert_exact(list(into[1:]), [F.pad(part, (0, 0, 0, 4)) for part in split_heads(actual, heads)[1:]])


def step_cache(heads, batch, capacity, length, origin, stored, mask, device):
    """Slots that hold no token are NaN, and tokens differ in size, so that a wrong slot or scale shows."""
    parts = [
        torch.randn(batch, heads.keys, capacity, heads.size) * 2 ** (torch.rand(capacity, 1) * 2 - 1) for _ in "kv"
    ]
    for part in parts:
        part[:, :, length - origin :] = math.nan
    if stored == E4M3:
        (keys, key_scales), (values, value_scales) = (encoded(part, None, E4M3) for part in parts)
        slots = Slots(*(part.to(device) for part in (keys, values, key_scales, value_scales)))
    else:
        slots = Slots(*(part.to(device, stored) for part in parts))
    table = torch.tensor([step_header(length, batch, mask), slots.address(origin)], device=device)
    return StepCache(*table, slots, mask)


STEPS = {  # Heads, dtype, the cache's dtype, batch, padded batch, capacity, length, origin, window, soft cap.
    "short": ("llama", BF16, BF16, 1, 1, 16, 5, 0, None, None),
    "empty": ("llama", BF16, BF16, 1, 1, 16, 0, 0, None, None),
    "long": ("llama", BF16, BF16, 1, 1, 1500, 1333, 0, None, None),
    "padded-batch": ("llama", BF16, BF16, 3, 4, 200, 150, 0, None, None),
    "one-split": ("partial", FP16, FP16, 7, 7, 90, 70, 0, None, None),
    "window": ("interleaved", BF16, BF16, 2, 2, 120, 1000, 900, 101, None),
    "soft-cap": ("head-norm", FP32, FP32, 2, 2, 80, 79, 0, 30, 2.0),
    "wide-group": ("whole-norm", BF16, BF16, 1, 1, 64, 40, 0, None, None),
    "wide-head": ("no-rope", BF16, BF16, 2, 2, 100, 99, 0, None, None),
    "float8": ("llama", BF16, E4M3, 3, 4, 200, 150, 0, None, None),
    "float8-ring": ("head-norm", FP16, E4M3, 2, 2, 100, 777, 0, 100, 5.0),
    "float8-static": ("llama", BF16, E4M3, 2, 2, 100, 60, 0, None, None),
}


@pytest.mark.parametrize("case", STEPS)
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.mostly_slow(quick=2)
def test_a_decoding_step(case, is_masked, device):
    name, dtype, stored, batch, padded, capacity, length, origin, window, soft_cap = STEPS[case]
    heads, qkv, inputs = rotary_operands(name, padded, 1, dtype, device)
    for part in qkv, *inputs[:3]:
        if part is not None:
            part[batch:] = part[batch - 1]
    mask = (torch.rand(batch, max(1, length - 3)) < 0.6).to(device, torch.int32) if is_masked and length else None
    static = StaticScales()
    if case == "float8-static":
        static = StaticScales(
            *((torch.rand(count) / 100 + 0.01).to(device) for count in (heads.queries, 1, heads.keys))
        )
    settings, caches = StepSettings(heads, heads.size**-0.5, soft_cap, window), []
    for _ in range(2):
        torch.manual_seed(1)
        caches.append(step_cache(heads, batch, capacity, length, origin, stored, mask, device))

    actual = by_kernel(STEP, settings, qkv, inputs, static, caches[0])
    with sdpa_kernel(SDPBackend.MATH):  # cuDNN reads past a mask of odd length, which would stop compute-sanitizer.
        expected = STEP.reference(settings, qkv, inputs, static, caches[1])
    assert relative_error(actual, expected) < 2 * ROUNDING[BF16 if stored == E4M3 else dtype]
    assert_exact(actual[batch:], actual[batch - 1].expand_as(actual[batch:]))
    slot = (length - origin) % capacity
    for ours, theirs in zip(*(cache.slots for cache in caches), strict=True):
        if ours is not None:
            ours, theirs = ours.float().nan_to_num(7), theirs.float().nan_to_num(7)
            assert relative_error(ours[:, :, slot], theirs[:, :, slot]) < ROUNDING[dtype]
            ours[:, :, slot] = theirs[:, :, slot]
            assert_exact(ours, theirs)


@pytest.mark.parametrize(("count", "top_k", "normalizes"), [(8, 2, True), (100, 6, False)])
def test_choosing_experts(count, top_k, normalizes, device):
    routing, logits = experts.Routing(top_k, normalizes, FP32), random(9, count, dtype=FP32, device=device)
    (weights, choices), expected = by_kernel(experts.CHOOSE, routing, logits), experts.CHOOSE.reference(routing, logits)
    assert_exact(choices, expected[1])
    assert relative_error(weights, expected[0]) < ROUNDING[FP32]
    weights, choices = by_kernel(experts.CHOOSE, routing, logits.fill_(math.nan))
    assert weights.isnan().all() and choices.tolist() == [list(range(top_k))] * 9


@pytest.mark.parametrize(("tokens", "top_k", "count", "width"), [(1, 2, 4, 1100), (150, 3, 5, 40), (700, 6, 2, 8)])
@pytest.mark.mostly_slow(quick=1)
def test_tokens_go_to_their_experts_and_back(tokens, top_k, count, width, device):
    if tokens > 500 and device.type == "cpu":
        pytest.skip("it is too slow for the interpreter")
    x, choices = random(tokens, width, device=device), torch.randint(count + 1, (tokens, top_k)).to(device)
    rows, places, _ = spread = by_kernel(experts.SPREAD, count, x, choices)
    assert_exact(spread, experts.SPREAD.reference(count, x, choices))
    rows = rows + torch.randn_like(rows)
    for dtype, residual in (BF16, x), (FP32, None):
        operands = None, rows, places, random(tokens, top_k, dtype=dtype, device=device), residual
        assert relative_error(by_kernel(experts.SUM, *operands), experts.SUM.reference(*operands)) < ROUNDING[BF16] / 8
