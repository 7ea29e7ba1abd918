"""The arithmetic of `numerics.apply_prologue` and of a row program's activations, element by element, in float32."""

import triton
import triton.language as tl


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return values.to(DTYPE).to(tl.float32)


@triton.jit
def _reciprocal(positive: tl.tensor) -> tl.tensor:
    """This takes two instructions. A division takes more, to handle subnormal numbers."""
    root = tl.rsqrt(positive)
    return root * root


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return _reciprocal(1.0 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    return x * _reciprocal(1.0 + tl.exp2(x * tl.fma(x * x, -0.10294323958002349, -2.302208198144325)))


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, which is right to 1e-7."""
    t = _reciprocal(tl.fma(tl.abs(x), 0.23164188826636045, 1.0))
    series = tl.fma(
        tl.fma(tl.fma(tl.fma(t, 0.5307027145, -0.7265760135), t, 0.7107068705), t, -0.142248368), t, 0.127414796
    )
    tail = series * t * tl.exp2(x * x * -0.7213475204444817)
    return x * tl.where(x < 0, tail, 1.0 - tail)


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
