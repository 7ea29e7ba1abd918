"""The cache's kernels compile for each card, fit its shared memory, and use its tensor cores."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TARGETS = [(card, "installed") for card in ("A100", "L40S", "H100", "B200", "MI300")] + [("H100", "newest")]


@pytest.mark.parametrize(("card", "release"), TARGETS)
def test_kernels_compile(card, release):
    pytest.importorskip("triton")
    path = [HERE.parent / "helpers", HERE.parents[1], os.environ.get("PYTHONPATH", ".")]
    if release == "newest":
        path.insert(0, os.environ.get("F8SUB_NEWEST_TRITON") or pytest.skip("F8SUB_NEWEST_TRITON is not set"))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, HERE / "compile_attention.py", card]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    compiled = {tuple(json.loads(line)) for line in run.stdout.splitlines()}
    assert compiled == {("decode", True), ("combine", False)} | (set() if card == "A100" else {("append", False)})
