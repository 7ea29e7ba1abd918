"""`F.scaled_dot_product_attention` on Float8Tensors means what it does on their values."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from f8sub import Float8Tensor, PerBlock, PerRow, PerTensor
from f8sub.tensor.sdpa import decode_operands

sdpa = F.scaled_dot_product_attention


def operands(tokens, device="cpu", granularity=None, shape=(2, 2, 24, 32)):
    states = [torch.randn(shape, device=device) * 2 ** torch.randn(*shape[:-1], 1, device=device) / 2 for _ in "kv"]
    query = torch.randn(*shape[:-3], 4, tokens, shape[-1], device=device)
    return query, *(Float8Tensor.from_hp(part, granularity or PerRow()) for part in states)


def assert_as_dense(query, keys, values, function=sdpa, **options):
    expected = sdpa(query, keys.dequantize(), values.dequantize(), enable_gqa=True, **options)
    out = function(query, keys, values, enable_gqa=True, **options)
    tolerance = 5e-3 if query.is_cuda else 1e-5  # The kernel rounds the query and the weights to float16.
    torch.testing.assert_close(out, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("tokens", [0, 1, 5])
@pytest.mark.parametrize(
    "granularity", [PerRow(), PerTensor(), PerBlock((1, 1, 16, 32)), PerBlock((1, 1, 1, 16))], ids=str
)
def test_every_grid_and_mask(tokens, granularity):
    given = operands(tokens, granularity=granularity)
    assert_as_dense(*given)
    assert_as_dense(*given, is_causal=True, scale=0.3)
    assert_as_dense(*given, attn_mask=torch.rand(tokens, 24) < 0.7)
    assert_as_dense(*given, attn_mask=torch.randn(2, 4, tokens, 24))
    assert_as_dense(given[0], *(part[:, :, 3:21:2] for part in given[1:]))


def test_other_layouts_and_operands(device):
    query, keys, values = operands(1, device)
    assert_as_dense(query, keys, values[..., :16])
    assert_as_dense(query, keys[:1], values[:1])
    assert_as_dense(query[..., 1:], keys[..., 1:], values[..., 1:])
    assert_as_dense(*operands(1, device, shape=(2, 24, 32)))
    assert_as_dense(query, *(part.transpose(1, 2).contiguous().transpose(1, 2) for part in (keys, values)))
    mixed = sdpa(query=query, key=keys, value=values.dequantize(), enable_gqa=True)
    torch.testing.assert_close(mixed, sdpa(query, keys.dequantize(), values.dequantize(), enable_gqa=True))


def test_a_prompt_ignores_nan_in_slots_that_it_cannot_see():
    query, keys, values = operands(5)
    mask = torch.arange(24) < 5
    expected = [sdpa(query, keys, values, enable_gqa=True, **o) for o in ({"attn_mask": mask}, {"is_causal": True})]
    keys.scale[:, :, 5:] = values.scale[:, :, 5:] = math.nan
    assert torch.equal(sdpa(query, keys, values, mask, enable_gqa=True), expected[0])
    assert torch.equal(sdpa(query, keys, values, is_causal=True, enable_gqa=True), expected[1])


def test_a_prompt_keeps_the_fused_causal_kernel(device):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "attention" in str(func):
                calls.append(args)
            return func(*args, **kwargs or {})

    calls, given = [], [part.bfloat16() for part in operands(8, device)]
    with Recorder():
        sdpa(*given, is_causal=True, enable_gqa=True)
    ((_, keys, _, *settings),) = calls
    assert keys.shape[1:3] == (2, 8) and any(setting is True for setting in settings)
    assert not any(isinstance(setting, torch.Tensor) for setting in settings)


def test_the_query_gets_its_gradient():
    query, keys, values = operands(1)
    query.requires_grad_()
    gradients = [
        torch.autograd.grad(sdpa(query, *states, enable_gqa=True).sum(), query)
        for states in ((keys, values), (keys.dequantize(), values.dequantize()))
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("tokens", [1, 5])
def test_compiled(tokens, device):
    torch.compiler.reset()
    compiled = torch.compile(lambda *args, **options: sdpa(*args, **options), fullgraph=True, backend="aot_eager")
    assert_as_dense(*operands(tokens, device), compiled, attn_mask=torch.arange(24, device=device)[None] > 3)


@pytest.mark.parametrize("tokens", [1, 5])
def test_autocast(tokens):
    query, keys, values = operands(tokens)
    with torch.autocast("cpu", torch.bfloat16):
        out = sdpa(query, keys, values, enable_gqa=True)
    assert torch.equal(out, sdpa(query.bfloat16(), keys.bfloat16(), values.bfloat16(), enable_gqa=True))


def test_bad_input():
    query, keys, values = operands(1)
    with pytest.raises(ValueError, match=r"\(1, 23\) does not broadcast"):
        sdpa(query, keys, values, torch.ones(1, 23), enable_gqa=True)
    with pytest.raises(TypeError, match="attn_mask must be bool"):
        sdpa(query, keys, values, torch.ones(1, 24, dtype=torch.int64), enable_gqa=True)
    with pytest.raises(ValueError, match="not both"):
        sdpa(query, keys, values, torch.ones(1, 24), is_causal=True, enable_gqa=True)
    with pytest.raises(RuntimeError, match="one device"):
        sdpa(query, keys, values, torch.ones(1, 24, device="meta"), enable_gqa=True)
    with pytest.raises(RuntimeError, match="must match"):
        sdpa(query, keys, values)
    with pytest.raises(RuntimeError, match="same dtype"):
        sdpa(query.half(), keys, values, enable_gqa=True)


@pytest.mark.parametrize("granularity", [PerRow(), PerTensor()], ids=str)
def test_decode_operands_are_what_the_op_takes(granularity):
    query, keys, values = operands(1, granularity=granularity)
    given, cache, mask = decode_operands(query, keys, values)
    assert given is query and mask is None and cache[0] is keys.qdata and cache[2] is values.qdata
    out = torch.ops.f8sub.decode(given, *cache, mask, 0.3)
    assert torch.equal(out, sdpa(query, keys, values, scale=0.3, enable_gqa=True))


def test_decode_operands_refuses_what_the_op_would_not_get():
    query, keys, values = operands(1)
    for given in (
        operands(2),
        operands(1, granularity=PerBlock((1, 1, 1, 16))),
        (query, keys, values.dequantize()),
        (query[0], keys, values),
        (query[:, :3], keys, values),
        (query.half(), keys, values),
    ):
        with pytest.raises(ValueError, match="A decoding step needs"):
            decode_operands(*given)
