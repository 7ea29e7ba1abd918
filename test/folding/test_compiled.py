"""The pass inside torch.compile: when it runs, and what it leaves as it was."""

import pytest
import torch
import torch.nn.functional as F
from row_cases import modulated
from support import GRANULARITIES, relative_error
from torch import nn

import f8sub
from f8sub import Float8DynamicConfig, Float8StaticConfig, MXFP8Config, PerRow
from f8sub.ops import plans
from f8sub.ops.rows import ROW_CAST

WIDTH, MANY = 128, 70


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Block(nn.Module):
    """Shaped like Flux's single block, with a sum in the place of attention."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.mlp = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.out = nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x, y, sample):
        gate, scale, shift = sample[:, None].chunk(3, -1)
        hidden = modulated(x := x + gate * y, scale, shift)
        mixed = self.q(hidden) + self.k(hidden)
        return x, self.out(torch.cat([mixed, F.gelu(self.mlp(hidden), approximate="tanh")], -1))


def block(config=Float8DynamicConfig(PerRow()), device="cpu", dtype=torch.bfloat16):  # noqa: B008
    model = Block().to(device, dtype).requires_grad_(False)
    f8sub.quantize_(model, config)
    return model


def inputs(tokens=MANY, device="cpu", dtype=torch.bfloat16):
    shapes = (2, tokens, WIDTH), (2, tokens, WIDTH), (2, 3 * WIDTH)
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def shared_casts(model, compiled, given):
    """How many a call runs. Its results must be eager mode's, but for a rare code."""
    seen = []
    with plans.watching(lambda operation, *others: seen.append(operation)):
        results = compiled(*given)
    assert max(map(relative_error, results, model(*given))) < 5e-3
    return seen.count(ROW_CAST)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:f8sub falls back")
@pytest.mark.parametrize("granularity", ["row", "block"])
def test_one_graph_folds_for_every_token_count(device, granularity):
    model = block(Float8DynamicConfig(GRANULARITIES[granularity]), device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    assert shared_casts(model, compiled, inputs(MANY, device)) == 2
    with torch.compiler.set_stance("fail_on_recompile"):
        assert [shared_casts(model, compiled, inputs(tokens, device)) for tokens in (3, 1201)] == [2, 2]


@pytest.mark.gpu
def test_it_replays_in_cuda_graphs():
    model = block(device="cuda")
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for given in (inputs(device="cuda") for _ in range(4)):
        assert max(map(relative_error, compiled(*given), model(*given))) < 5e-3


@pytest.mark.slow
def test_verify_checks_the_cast_with_each_product(device):
    model, given = block(device=device), inputs(device=device)
    compiled = torch.compile(model, fullgraph=True)
    assert shared_casts(model, compiled, given) == 2
    errors = []
    for call in compiled, model:
        with f8sub.verify(model, against="bf16") as report:
            call(*given)
        errors.append({layer.name: layer.typical for layer in report.layers})
    assert errors[0].pop("values that a folded cast stores") < 5e-3
    assert errors[0] == pytest.approx(errors[1], rel=0.02) and min(errors[0].values()) > 0.01
    with f8sub.verify(model) as report:
        compiled(*given)
    assert len(report.layers) == 5 and max(layer.typical for layer in report.layers) < 5e-3


@pytest.mark.slow
def test_gradients_flow_through_folded_work():
    model, given = block(dtype=torch.float32), [x.requires_grad_() for x in inputs(dtype=torch.float32)]
    compiled = torch.compile(model, fullgraph=True)
    assert shared_casts(model, compiled, given) == 2
    actual, expected = (torch.autograd.grad(call(*given)[1].square().sum(), given) for call in (compiled, model))
    assert max(map(relative_error, actual, expected)) < 5e-3


class Seen(Exception):
    pass


def ops_before_and_after(model, given, **options):
    """Our ops as a user's own two passes see them. No code is generated."""
    seen = []

    def look(graph):
        seen.append([node.target._opname for node in graph.nodes if getattr(node.target, "namespace", "") == "f8sub"])
        if len(seen) == 2:
            raise Seen

    options |= {"post_grad_custom_pre_pass": look, "post_grad_custom_post_pass": look}
    with pytest.raises(Exception, match="Seen"):
        torch.compile(model, fullgraph=True, options=options)(*given)
    return seen


@pytest.mark.slow
def test_a_users_own_passes_run_around_it():
    before, after = ops_before_and_after(block(), inputs())
    assert before == ["linear"] * 4 and after == ["cast_rows", *["linear"] * 3, "cast_rows", "linear"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "tokens", "options"),
    [
        (Float8DynamicConfig(PerRow()), 32, {}),
        (Float8DynamicConfig(PerRow()), MANY, {"pattern_matcher": False}),
        (Float8StaticConfig(), MANY, {}),
        (MXFP8Config(), MANY, {}),
    ],
    ids=["few tokens", "turned off", "static", "MX"],
)
def test_graphs_that_it_leaves_alone(config, tokens, options):
    assert ops_before_and_after(block(config), inputs(tokens), **options) == [["linear"] * 4] * 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_exported_program_has_no_mark():
    code = torch.export.export(block(), tuple(inputs())).run_decompositions().graph_module.code
    assert code.count("f8sub.linear") == 4 and "may_fold" not in code
