"""Every kernel compiles for each card that it claims, fits its shared memory, and uses its tensor cores."""

import pytest
from fresh_python import compiled_kernels
from support import GPUS

WEIGHT_ONLY = ["row-weight-only-few", "block-weight-only-many", "e5m2-weight-only", "mx-weight-only-few"]
PORTABLE = [
    "row-one-token+rms_norm",
    "block-few-tokens+silu_mul",
    "tensor-many-tokens+residual",
    "block-k-shard-many",
    "large-tiles-block",
    "large-tiles-weight-only",
    "block-transposed-weight",
    "e5m2-both",
    "static-one-token",
    "too-fine-for-64-tokens",
    "row-weight-only-few",
    "mx-k496",
    "grouped-tensor-few",
    "out-128-stochastic-row",
]
HOPPER = [
    "row-folded",
    "row-folded+residual",
    "row-fast-tiles+residual",
    "block-weight-only-tiles+residual",
    "block-long-k",
    "block-weight-only-one-token",
    "row-several-tiles-each",
    "row-tiles-of-192",
    "row-fast-tiles",
    "block-fast-tiles",
    "block-tiles-of-128",
    "row-tail",
    "block-more-steps-than-lanes",
    "block-tall-stream",
    "row-decoding-tiles-of-64",
    "block-weight-only-tiles",
    "block-decoding-tiles-of-192",
    "block-decoding-tiles-of-256",
    "mx-folded",
    "mx-aligned-tiles-of-256",
    "given-mx-codes",
    "routed-row",
    "routed-block",
    "routed-mx",
    "out-16-row-3",
    "out-32-mx-mx-600",
    "out-128-stochastic-block-300",
]
TARGETS = {
    "sm_80": ("A100", "triton", WEIGHT_ONLY, {"portable_gemm"}),
    **{
        GPUS[card].arch: (
            card,
            "triton",
            PORTABLE,
            {"cast", "find_amax", "portable_gemm", "route", "spread_expert_scales"},
        )
        for card in ("L40S", "H100", "B200", "MI300")
    },
    "sm_90-gluon": (
        "H100",
        "gluon",
        HOPPER,
        {"cast", "decode_mx", "route", "small_m_gemm", "large_m_gemm", "weight_only_gemm"},
    ),
}
SAMPLE = pytest.param("H100", "gluon", ["row-one-token"], {"cast", "small_m_gemm"}, id="sample")
EVERY_TARGET = [pytest.param(*target, id=name, marks=pytest.mark.slow) for name, target in TARGETS.items()]


@pytest.mark.usefixtures("each_triton")
@pytest.mark.parametrize(("card", "backend", "cases", "kernels"), [SAMPLE, *EVERY_TARGET])
def test_kernels_compile(card, backend, cases, kernels):
    compiled = compiled_kernels("compile_for_target.py", card, backend, *cases)
    assert {kernel["kernel"] for kernel in compiled} == kernels
    assert {kernel["case"] for kernel in compiled if kernel["uses_mma"]} == set(cases)
    assert [kernel for kernel in compiled if kernel["shared"] > GPUS[card].shared_memory] == []
    assert [kernel["case"] for kernel in compiled if kernel["uses_mx"]] == ["mx-k496"] * (card == "B200")
    if backend == "gluon":
        # Quantizing the output needs a few more values than there are registers, once for each tile.
        assert [kernel for kernel in compiled if kernel["spilled"] > 16 * kernel["case"].startswith("out-")] == []
