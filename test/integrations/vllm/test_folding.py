"""The compile pass, on graphs like vLLM's. These ops stand in for its norms, so that no vLLM is needed."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_exact
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from f8sub import Float8DynamicConfig, Float8Tensor, PerRow, ops
from f8sub.integrations.vllm.folding import fold_
from f8sub.tensor.matmul import recipe_for

WIDTH, EPS = 64, 1e-5


def _norm(x, weight, epsilon, variance_size=None):
    values = x.float()
    normalized = values * torch.rsqrt(values[..., :variance_size].square().mean(-1, keepdim=True) + epsilon)
    return (normalized.to(weight.dtype) * weight).to(x.dtype)


@pytest.fixture(scope="module")
def ir():
    library, settings = torch.library.Library("vllm_ir", "FRAGMENT"), "float epsilon, SymInt? variance_size=None"
    library.define(f"rms_norm(Tensor x, Tensor? weight, {settings}) -> Tensor")
    library.define(f"fused_add_rms_norm(Tensor x, Tensor residual, Tensor? weight, {settings}) -> (Tensor, Tensor)")
    library.impl("rms_norm", _norm, "CompositeExplicitAutograd")
    library.impl("fused_add_rms_norm", lambda x, r, *rest: (_norm(x + r, *rest), x + r), "CompositeExplicitAutograd")
    yield torch.ops.vllm_ir
    library._destroy()


class Linear:
    def __init__(self, outputs=WIDTH, config=Float8DynamicConfig(PerRow())):  # noqa: B008
        dense = torch.randn(outputs, WIDTH, dtype=torch.bfloat16) / 8
        weight = Float8Tensor.from_hp(dense, activation=config and config.activation)
        self.parts, self.recipe = (weight.qdata, weight.scale), recipe_for(None, weight, dense.dtype).to_text()

    def __call__(self, x):
        return ops.linear(x, None, *self.parts, None, None, self.recipe)


def inputs():
    return [torch.randn(*shape, dtype=torch.bfloat16) for shape in [(5, WIDTH), (5, WIDTH), (WIDTH,)]]


def folded(function):
    """What the pass folds in Inductor's graph of a function, whose results it must not change."""
    given = inputs()
    module = make_fx(function, select_decomp_table(), "fake", _allow_non_fake_inputs=True)(*given)
    counts = fold_(module.graph)
    module.recompile()
    for actual, expected in zip(module(*given), function(*given), strict=True):
        assert_exact(actual, expected)
    return dict(counts)


def gated(activation):
    return lambda x: activation(x[..., :WIDTH]) * x[..., WIDTH:]


@pytest.mark.parametrize("activation", [F.silu, lambda x: F.gelu(x, approximate="tanh")], ids=["silu", "gelu"])
@pytest.mark.parametrize("gain", [lambda w: w, lambda w: w.float() + 1.0], ids=["llama", "gemma"])
def test_a_decoder_layer_becomes_its_products(ir, gain, activation):
    o, gate_up, down, qkv, first = Linear(), Linear(2 * WIDTH), Linear(), Linear(), Linear()

    def layer(attended, residual, weight):
        hidden, residual = ir.fused_add_rms_norm(o(attended), residual, gain(weight), EPS)
        hidden, residual = ir.fused_add_rms_norm(down(gated(activation)(gate_up(hidden))), residual, gain(weight), EPS)
        return qkv(hidden), residual, first(ir.rms_norm(attended, gain(weight), EPS))

    assert folded(layer) == {"norms": 3, "residual adds": 2, "activations": 1}


def test_a_sum_stays_apart_from_a_product_that_has_another_reader(ir):
    o, qkv = Linear(), Linear()

    def layer(x, residual, weight):
        hidden, residual = ir.fused_add_rms_norm(branch := o(x), residual, weight, EPS)
        return qkv(hidden), residual, branch

    assert folded(layer) == {"norms": 1}


@pytest.mark.parametrize("is_read_later", [False, True])
def test_a_residual_is_overwritten_only_after_its_last_reader(ir, is_read_later):
    o, up, down, qkv = Linear(), Linear(), Linear(), Linear()

    def layer(x, residual, weight):
        hidden, middle = ir.fused_add_rms_norm(o(x), residual, weight, EPS)
        hidden, last = ir.fused_add_rms_norm(down(up(hidden)), middle, weight, EPS)
        return qkv(hidden), middle if is_read_later else last

    module = make_fx(layer, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs())
    fold_(module.graph)
    assert ("add_linear_" in str(module.graph)) != is_read_later
    assert folded(layer) == {"norms": 2, "residual adds": 2}


def test_the_last_sum_joins_its_product_though_its_norm_stays(ir):
    o, up, down = Linear(), Linear(), Linear()

    def last_layer(x, residual, weight):
        hidden, residual = ir.fused_add_rms_norm(o(x), residual, weight, EPS)
        return ir.fused_add_rms_norm(down(up(hidden)), residual, weight, EPS)[:1]

    assert folded(last_layer) == {"norms": 1, "residual adds": 2}


def wide(x):
    return torch.cat([x, x.flip(-1)], -1)


LOOK_ALIKES = {
    "a norm of some columns": lambda ir, x, w: ir.rms_norm(x, w, EPS, 32),
    "a gain in float32": lambda ir, x, w: ir.rms_norm(x, w.float(), EPS),
    "a gain plus two": lambda ir, x, w: ir.rms_norm(x, w.float() + 2.0, EPS),
    "the exact GELU": lambda ir, x, w: gated(F.gelu)(wide(x)),
    "a sigmoid alone": lambda ir, x, w: gated(torch.sigmoid)(wide(x)),
    "up before gate": lambda ir, x, w: F.silu((both := wide(x))[..., WIDTH:]) * both[..., :WIDTH],
    "interleaved": lambda ir, x, w: F.silu((both := wide(x))[..., ::2]) * both[..., 1::2],
    "another tensor's gate": lambda ir, x, w: F.silu(wide(x * w)[..., :WIDTH]) * wide(x)[..., WIDTH:],
}


@pytest.mark.parametrize("prologue", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_what_only_looks_alike_is_left(ir, prologue):
    linear = Linear()
    assert folded(lambda x, _, weight: [linear(prologue(ir, x, weight))]) == {}


def test_a_norm_is_left_if_it_has_no_cast_or_another_reader(ir):
    weight_only, linear = Linear(config=None), Linear()
    assert folded(lambda x, _, weight: [weight_only(ir.rms_norm(x, weight, EPS))]) == {}
    assert folded(lambda x, _, weight: [linear(hidden := ir.rms_norm(x, weight, EPS)), hidden]) == {}
