"""The arithmetic of `numerics.apply_prologue`, element by element, in float32 values that DTYPE can hold."""

import triton
import triton.language as tl


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return values.to(DTYPE).to(tl.float32)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """GELU's tanh form is also x times a sigmoid, since 1 + tanh(u) = 2 sigmoid(2u)."""
    logit = gate if KIND == "silu_mul" else 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    return rounded(rounded(gate / (1.0 + tl.exp(-logit)), DTYPE) * up.to(tl.float32), DTYPE)


@triton.jit
def normalized(
    values: tl.tensor, weight: tl.tensor, variance: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """`variance` includes the epsilon."""
    values, gain = values * tl.rsqrt(variance), weight.to(tl.float32)
    if KIND == "rms_norm":
        values = rounded(values, DTYPE)
    elif KIND == "rms_norm_plus_one":
        gain += 1.0
    return rounded(values * gain, DTYPE)
