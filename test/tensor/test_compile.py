"""torch.compile and torch.export give what eager mode gives."""

import io

import pytest
import torch
import torch.nn.functional as F
from support import GPUS, assert_exact, each_granularity, quantized, relative_error, uneven
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from f8sub import Float8DynamicConfig, Float8Tensor, PerBlock, PerRow, quantize_
from f8sub.core import hardware


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def quantized_mlp(granularity, device="cpu"):
    model = nn.Sequential(nn.Linear(200, 512), nn.ReLU(), nn.Linear(512, 48)).to(device)
    quantize_(model, Float8DynamicConfig(granularity))
    return model


@pytest.mark.slow
@each_granularity
@torch.no_grad()
def test_two_graphs_serve_all_token_counts(device, granularity):
    model, counter = quantized_mlp(granularity, device), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for tokens in (1, 3, 16, 70, 301):
        x = torch.randn(1, tokens, 200, device=device)
        assert_exact(compiled(x), model(x))
    assert counter.frame_count == 2


@pytest.mark.slow
def test_dynamic_shapes_in_inference_mode():
    model = quantized_mlp(PerBlock([128, 128]))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with torch.inference_mode():
        for x in torch.randn(2, 5, 200), torch.randn(3, 9, 200):
            assert_exact(compiled(x), model(x))


@pytest.mark.slow
def test_gradients_and_autocast(device):
    model, x = quantized_mlp(PerRow(), device), torch.randn(7, 200, device=device, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True)
    assert relative_error(*(torch.autograd.grad(f(x).square().sum(), x)[0] for f in (compiled, model))) < 1e-5
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        assert_exact(compiled(x), model(x))


@pytest.mark.slow
def test_shards_of_one_shape_do_not_share_a_graph():
    weight, x = quantized(uneven(512, 512), PerBlock([128, 128])), uneven(4, 200)
    compiled = torch.compile(lambda x, shard: F.linear(x, shard), fullgraph=True)
    for start in (0, 16, 48):
        shard = weight[start : start + 200, start : start + 200].clone()
        assert_exact(compiled(x, shard), F.linear(x, shard))


@pytest.mark.parametrize("card", ["H100", "MI300"])
def test_a_graph_asks_for_the_cards_format(card, monkeypatch):
    def quantize(x):
        return Float8Tensor.empty(x.shape, device=x.device).qdata.dtype, x + 1

    monkeypatch.setattr(hardware, "describe", lambda device: GPUS[card])
    x = torch.ones(2, 8)
    assert torch.compile(quantize, fullgraph=True, backend="eager")(x)[0] == quantize(x)[0]


@pytest.mark.slow
def test_quantizing_inside_a_graph_is_bit_exact(device):
    def quantize(x):
        return Float8Tensor.from_hp(x, PerBlock([1, 128]))

    x = uneven(50, 300, device=device)
    assert_exact(torch.compile(quantize, fullgraph=True)(x), quantize(x))


@pytest.mark.gpu
@each_granularity
@torch.no_grad()
def test_reduce_overhead_replays_cuda_graphs(granularity):
    model = quantized_mlp(granularity, "cuda")
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for tokens in (1, 1, 1, 1, 80, 80, 80, 80):
        x = torch.randn(tokens, 200, device="cuda")
        assert_exact(compiled(x), model(x))
    assert torch._inductor.cudagraph_trees.get_container(0).tree_manager.current_node is not None


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The given buffer")  # torch's own.
def test_export_save_and_load(device, strict):
    model, x = quantized_mlp(PerBlock([128, 128]), device), torch.randn(70, 200, device=device, requires_grad=True)
    example = (torch.randn(5, 200, device=device),)
    program = torch.export.export(model, example, dynamic_shapes=({0: torch.export.Dim("tokens")},), strict=strict)
    for exported in program, program.run_decompositions():
        torch.export.save(exported, file := io.BytesIO())
        file.seek(0)
        loaded = torch.export.load(file).module()
        assert_exact(loaded(x), model(x))
        assert relative_error(*(torch.autograd.grad(f(x).square().sum(), x)[0] for f in (loaded, model))) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", [(), ("padding",), ("causal",), ("causal", "padding")], ids=str)
@torch.no_grad()
def test_torchs_fused_transformer_ops(norm_first, masks):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation=activation, batch_first=True, norm_first=norm_first).eval()
    quantize_(layer, Float8DynamicConfig(PerRow()))
    x = torch.randn(2, 6, 32)
    causal = torch.ones(6, 6, dtype=torch.bool).triu(1) if "causal" in masks else None
    padding = torch.arange(6) >= torch.tensor([[6], [4]]) if "padding" in masks else None

    def run():
        return layer(x, causal, padding), *layer.self_attn(x, x, x, padding, attn_mask=causal)

    assert max(map(relative_error, torch.compile(run, fullgraph=True, backend="aot_eager")(), run())) < 1e-5
