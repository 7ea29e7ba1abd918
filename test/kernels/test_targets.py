"""Every kernel compiles for each card that it claims, fits its shared memory, and uses its tensor cores.

The installed Triton is tested, and also the one in the folder that F8SUB_NEWEST_TRITON names. `make test` sets that.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import GPUS

HERE = Path(__file__).parent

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


@pytest.mark.parametrize("release", ["installed", "newest"])
@pytest.mark.parametrize(("card", "backend", "cases", "kernels"), TARGETS.values(), ids=TARGETS)
def test_kernels_compile(release, card, backend, cases, kernels):
    path = [HERE.parent / "helpers", HERE.parents[1], os.environ.get("PYTHONPATH", ".")]
    if not find_spec("triton"):
        pytest.skip("Triton is not installed")
    if release == "newest":
        folder = Path(os.environ.get("F8SUB_NEWEST_TRITON") or pytest.skip("F8SUB_NEWEST_TRITON is not set"))
        assert (folder / "triton").is_dir()
        path.insert(0, folder)
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, HERE / "compile_for_target.py", card, backend, *cases]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]

    compiled = [json.loads(line) for line in run.stdout.splitlines()]
    assert {kernel["kernel"] for kernel in compiled} == kernels
    assert {kernel["case"] for kernel in compiled if kernel["uses_mma"]} == set(cases)
    assert [kernel for kernel in compiled if kernel["shared"] > GPUS[card].shared_memory] == []
    assert [kernel["case"] for kernel in compiled if kernel["uses_mx"]] == ["mx-k496"] * (card == "B200")
    if backend == "gluon":
        # Quantizing the output needs a few more values than there are registers, once for each tile.
        assert [kernel for kernel in compiled if kernel["spilled"] > 16 * kernel["case"].startswith("out-")] == []
