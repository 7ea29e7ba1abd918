"""One adapter for each contender.

An adapter takes bf16 activations, a dense weight and a granularity's name. It returns `(call, make_weight, bytes per
weight element)`, where `call(make_weight())` runs the linear. It returns None where the contender cannot run.
"""

import functools
from importlib.util import find_spec

import torch
import torch.nn.functional as F

import f8sub
from f8sub import Float8Tensor, PerBlock, PerRow, PerTensor

GRANULARITIES = {
    "PerTensor": (PerTensor(), PerTensor()),
    "PerRow": (PerRow(), PerRow()),
    "blocks": (PerBlock([1, 128]), PerBlock([128, 128])),
}


def quantized_weight(dense, config, quantize_=f8sub.quantize_):
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.out_features, layer.in_features = dense.shape
    layer.weight = torch.nn.Parameter(dense, requires_grad=False)
    quantize_(layer, config)
    return layer.weight.detach()


def bf16(x, dense, granularity):
    return lambda weight: F.linear(x, weight), dense.clone, 2


def ours(x, dense, granularity, mm_config=None):
    if granularity == "weight-only":
        config = f8sub.Float8WeightOnlyConfig(mm_config=mm_config)
    elif granularity == "MXFP8":
        config = f8sub.MXFP8Config(mm_config=mm_config)
    else:
        config = f8sub.Float8DynamicConfig(GRANULARITIES[granularity], mm_config=mm_config)
    return lambda weight: F.linear(x, weight), quantized_weight(dense, config).clone, 1


def ours_static(x, dense, granularity):
    if granularity != "PerTensor":
        return None
    weight = quantized_weight(dense, f8sub.Float8StaticConfig())
    weight.activation_scale.copy_(x.abs().max().float() / 448)
    return lambda weight: F.linear(x, weight), weight.clone, 1


def torchao(x, dense, granularity, compiled=True):
    """With its defaults: fast accumulation for PerTensor and PerRow, and Inductor's coordinate descent."""
    from torchao import quantization

    if granularity == "MXFP8":  # It has kernels for that only on Blackwell.
        return None
    if granularity == "weight-only":
        config = quantization.Float8WeightOnlyConfig()
    else:
        config = quantization.Float8DynamicActivationFloat8WeightConfig(granularity=GRANULARITIES[granularity])
    torch._dynamo.config.recompile_limit = 256

    def linear(x, weight):
        return F.linear(x, weight)

    run = torch.compile(linear, fullgraph=True, dynamic=False) if compiled else linear
    return lambda weight: run(x, weight), lambda: quantized_weight(dense, config, quantization.quantize_), 1


def ours_fast(x, dense, granularity):
    """Block scales are always applied in float32, so they have no fast mode."""
    if granularity not in ("PerTensor", "PerRow"):
        return None
    return ours(x, dense, granularity, f8sub.Float8MMConfig(use_fast_accum=True))


def _cast_beforehand(x, dense, granularity):
    """Both operands, with x's block scales column-major and aligned, as every block kernel wants them."""
    x, weight = map(Float8Tensor.from_hp, (x, dense), GRANULARITIES[granularity])
    if granularity == "blocks":
        scale = x.scale.new_empty_strided(x.scale.shape, (1, len(x) + -len(x) % 4)).copy_(x.scale)
        x = Float8Tensor(x.qdata, scale, x.block_size, x.dtype)
    return x, weight


def our_product(x, dense, granularity):
    if granularity != "blocks":
        return None
    x, weight = _cast_beforehand(x, dense, granularity)
    return lambda weight: F.linear(x, weight), weight.clone, 1


def bare_scaled_mm(x, dense, granularity):
    """The product alone, with precise accumulation."""
    if granularity not in GRANULARITIES or (granularity == "blocks" and len(x) % 4):
        return None
    x, weight = _cast_beforehand(x, dense, granularity)

    def call(codes):
        return torch._scaled_mm(x.qdata, codes.t(), x.scale, weight.scale.t(), out_dtype=torch.bfloat16)

    return call, weight.qdata.clone, 1


def deep_gemm(x, dense, granularity):
    """The product alone. Needs sgl-deep-gemm==0.1.4.post1, apache-tvm-ffi==0.1.11 and CUDA_HOME."""
    if granularity != "blocks" or not find_spec("deep_gemm"):
        return None
    from deep_gemm import fp8_gemm_nt

    x, weight = _cast_beforehand(x, dense, granularity)

    def call(weight):
        out = dense.new_empty(len(x), len(dense))
        fp8_gemm_nt((x.qdata, x.scale), (weight.qdata, weight.scale), out, compiled_dims="nk")
        return out

    return call, weight.clone, 1


def gemlite(x, dense, granularity):
    if granularity != "weight-only" or len(x) not in (1, 16) or not find_spec("gemlite"):
        return None
    from gemlite.helper import A16W8_FP8

    weight = Float8Tensor.from_hp(dense, PerRow())

    def make_layer():
        return A16W8_FP8(dtype=dense.dtype).from_weights(weight.qdata.clone(), scales=weight.scale.to(dense.dtype))

    return lambda layer: layer(x), make_layer, 1


def ready_calls(adapters):
    """Each adapter's call with one weight bound, by position."""
    return {place: functools.partial(call, make_weight()) for place, (call, make_weight, _) in enumerate(adapters)}
