"""The cache's kernels compile for each card, fit its shared memory, and use its tensor cores."""

import pytest
from fresh_python import compiled_kernels


@pytest.mark.slow
@pytest.mark.usefixtures("each_triton")
@pytest.mark.parametrize("card", ["A100", "L40S", "H100", "B200", "MI300"])
def test_kernels_compile(card):
    compiled = set(map(tuple, compiled_kernels("compile_attention.py", card)))
    assert compiled == {("decode", True), ("combine", False)} | (set() if card == "A100" else {("append", False)})
