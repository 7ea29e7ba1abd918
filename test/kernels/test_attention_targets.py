"""The kernels of attention and of a fused layer compile for each card, and fit its shared memory."""

import pytest
from fresh_python import compiled_kernels

CASTS = dict.fromkeys(["cast_values", "cast_keys", "cast_queries"], False)


@pytest.mark.slow
@pytest.mark.usefixtures("each_triton")
@pytest.mark.parametrize("card", ["A100", "L40S", "H100", "B200", "MI300"])
def test_kernels_compile(card):
    compiled = set(map(tuple, compiled_kernels("compile_attention.py", card)))
    assert compiled == {("decode", True), ("combine", False)} | (set() if card == "A100" else {("append", False)})


@pytest.mark.slow
@pytest.mark.usefixtures("each_triton")
@pytest.mark.parametrize("card", ["A100", "H100", "MI300"])
def test_a_fused_layers_kernels_compile(card):
    kernels = compiled_kernels("compile_blocks.py", card)
    assert {kernel["kernel"] for kernel in kernels} == {
        *("apply_prologue", "rotate", "attend_step", "combine"),
        *("choose_experts", "sort_choices", "spread_tokens", "sum_experts"),
    }
    for kernel in kernels:
        assert not kernel["spilled"], kernel
        assert not kernel["has_narrow_fma"] or card == "A100", kernel  # Ampere has no other way to multiply bf16.
        if kernel["kernel"] == "attend_step":
            assert kernel["uses_mma"] and (kernel["copies_vectors"] or card == "MI300")


@pytest.mark.slow
@pytest.mark.usefixtures("each_triton")
def test_float8_attention_compiles_for_hopper():
    assert dict(compiled_kernels("compile_prefill.py", "H100", "gluon")) == CASTS | {"hopper_attention": True}


@pytest.mark.slow
@pytest.mark.parametrize("card", ["L40S", "B200"])
def test_portable_float8_attention_compiles(card):
    pytest.importorskip("triton")
    assert dict(compiled_kernels("compile_prefill.py", card, "triton")) == CASTS | {"portable_attention": True}
