"""Whole transformers models, built from small configs, on every device."""

import copy

import pytest
import torch
from models import decoder, float8_names, gpt2, t5, token_ids
from support import GRANULARITIES, assert_exact, each_granularity, relative_error
from torch import nn

from f8sub import Float8DynamicConfig, Float8WeightOnlyConfig, PerRow, quantize_

# A product's two operands are each rounded by about 2.7%, and a token passes through a few products in turn.
CLOSE = 0.15

pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def logits(model, ids):
    return model(ids, use_cache=False).logits


@pytest.mark.mostly_slow(quick=1)
@each_granularity
def test_gpt2_is_quantized_and_shrinks(granularity, device):
    model, ids = gpt2().to(device, torch.bfloat16), token_ids(33, device, batch=2)
    expected = logits(model, ids)
    report = quantize_(model, Float8DynamicConfig(granularity))
    layers = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    assert float8_names(model) == {f"transformer.h.{i}.{layer}" for i in range(2) for layer in layers}
    assert report.bytes_after < 0.65 * report.bytes_before
    assert relative_error(logits(model, ids), expected) < CLOSE


@each_granularity
def test_a_tied_head_is_left_alone_and_still_tied(granularity, device):
    model, ids = decoder(tie_word_embeddings=True).to(device, torch.bfloat16), token_ids(33, device)
    expected, table = logits(model, ids), model.lm_head.weight
    report = quantize_(model, Float8DynamicConfig(granularity))
    assert report.skipped["lm_head"] == "output head" and len(report.quantized) == 14
    assert model.lm_head.weight is model.model.embed_tokens.weight is table
    assert relative_error(logits(model, ids), expected) < CLOSE


@each_granularity
def test_torchs_encoder_layer_with_its_attention(granularity, device):
    layer = nn.TransformerEncoderLayer(192, 4, 320, batch_first=True).to(device, torch.bfloat16).eval()
    x = torch.randn(2, 17, 192).to(device, torch.bfloat16)
    expected = layer(x)
    quantize_(layer, Float8DynamicConfig(granularity))
    assert float8_names(layer) == {"self_attn.in_proj_weight", "self_attn.out_proj", "linear1", "linear2"}
    assert relative_error(layer(x), expected) < 0.05  # Most of the output is the residual.


@pytest.mark.mostly_slow(quick=1)
@each_granularity
def test_t5_in_fp16_with_its_fp32_wo(granularity, device, tmp_path):
    model = t5()
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path, dtype=torch.float16).to(device)
    inputs = {"input_ids": token_ids(19, device), "decoder_input_ids": token_ids(7, device)}
    expected = model(**inputs).logits
    quantize_(model, Float8DynamicConfig(granularity))
    name = "encoder.block.0.layer.1.DenseReluDense"
    block = model.get_submodule(name)
    assert {f"{name}.wo", f"{name}.wi_0"} <= float8_names(model)
    assert (block.wo.weight.dtype, block.wi_0.weight.dtype) == (torch.float32, torch.float16)
    assert relative_error(model(**inputs).logits, expected) < CLOSE


@pytest.mark.mostly_slow(quick=1)
@each_granularity
def test_generate_follows_the_dense_model(granularity, device):
    dense, prompts = decoder().to(device, torch.bfloat16), token_ids(5, device, batch=2)
    model = copy.deepcopy(dense)
    quantize_(model, Float8DynamicConfig(granularity))
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **options)
    assert relative_error(torch.stack(output.logits, 1), logits(dense, output.sequences)[:, 4:-1]) < CLOSE


def dense_and_mixed(device, dtype):
    """A Llama, and a copy that holds every kind of weight, so that one compilation covers them all."""
    dense = decoder().to(device, dtype)
    model = copy.deepcopy(dense)
    first, second = model.model.layers
    for part, granularity in zip((first.self_attn, first.mlp, second.mlp), GRANULARITIES.values(), strict=True):
        quantize_(part, Float8DynamicConfig(granularity))
    quantize_(second.self_attn, Float8WeightOnlyConfig(PerRow()))
    return dense, model


def assert_as_close_as_eager(actual, model, dense, ids):
    """Inductor rounds the dense ops in its own way, and each cast to float8 magnifies that."""
    expected = logits(dense, ids)
    eager_error = relative_error(logits(model, ids), expected)
    assert eager_error < CLOSE
    assert eager_error / 1.5 < relative_error(actual, expected) < eager_error * 1.5


@pytest.mark.slow
def test_inductor_with_dynamic_token_counts(device):
    dense, model = dense_and_mixed(device, torch.bfloat16)
    compiled = torch.compile(model, fullgraph=True)
    for count in 9, 2, 70, 300:
        ids = token_ids(count, device)
        torch._dynamo.mark_dynamic(ids, 1)
        may_compile = count == 9 or device.type == "cuda"  # There, torch's attention has guards of its own.
        with torch.compiler.set_stance("default" if may_compile else "fail_on_recompile"):
            actual = logits(compiled, ids)
        assert_as_close_as_eager(actual, model, dense, ids)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 70])
def test_reduce_overhead_replays_a_cuda_graph(count):
    dense, model = dense_and_mixed("cuda", torch.bfloat16)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    inputs = [token_ids(count, "cuda") for _ in range(4)]
    # The first call warms up, the second records, and the rest replay.
    outputs = [logits(compiled, ids).clone() for ids in [*inputs, inputs[0]]]
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
    assert_exact(outputs[-1], outputs[0])
    for ids, actual in zip(inputs, outputs, strict=False):
        assert_as_close_as_eager(actual, model, dense, ids)


@pytest.mark.slow
def test_export_gives_the_eager_numbers_for_any_token_count():
    _, model = dense_and_mixed("cpu", torch.float32)
    model.set_attn_implementation("eager")  # With SDPA, transformers picks another kernel when it is traced.
    shapes = {"input_ids": {1: torch.export.Dim.DYNAMIC}, "use_cache": None}
    program = torch.export.export(model, (token_ids(9),), {"use_cache": False}, dynamic_shapes=shapes)
    ids = token_ids(21)
    assert_exact(logits(program.module(), ids), logits(model, ids))
