"""The kernel of row programs, against their definition in plain torch."""

import json

import pytest
import torch
from fresh_python import compiled_kernels
from row_cases import WORK, inputs_of, program_of
from support import GRANULARITIES, assert_exact

from f8sub import Float8DynamicConfig
from f8sub.core import numerics
from f8sub.core.rows import OPS, RowProgram, Step, evaluate
from f8sub.ops import rows

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
BY_ROW = Float8DynamicConfig(GRANULARITIES["row"]).activation


def run_kernel(program, inputs):
    run = rows.plan_kernel(program, inputs, rows.tile_for(program))
    results = run(inputs)
    return run(inputs) if inputs[0].is_cuda else results  # A second launch takes the direct path.


def check(program, inputs):
    """The kernel also keeps the parts of its row. They must be close to torch's, and their cast must be exact."""
    expected, *expected_kept = evaluate(program, inputs)
    codes, scales, *kept = run_kernel(program._replace(kept=program.kept + program.parts), inputs)
    for actual, wanted in zip(kept, expected_kept, strict=False):
        assert_exact(actual, wanted)
    values = torch.cat(kept[len(program.kept) :], -1).view(expected.shape)
    precision = max(torch.finfo(values.dtype).eps, 4e-6)
    assert (values.double() - expected).abs().max() <= 2 * precision * expected.abs().max()
    assert values.dtype == torch.float32 or (values != expected).float().mean() < 0.01
    exact = numerics.quantize(values, program.axes, program.cast.dtype, program.cast.rule)
    for results in (codes, scales), run_kernel(program, inputs):
        assert_exact(results[0].view(torch.uint8), exact[0].view(torch.uint8))
        assert_exact(results[1], exact[1])


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize(("work", "dtype"), [*((work, "bf16") for work in WORK), ("flux", "fp16"), ("vit", "fp32")])
def test_folded_work_on_ragged_rows(kernel_device, work, dtype):
    check(*program_of(WORK[work], inputs_of(2, 2, 600, DTYPES[dtype], kernel_device)))


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize(("work", "width"), [("flux", 600), ("joined", 512)])
def test_groups(kernel_device, work, width):
    config = Float8DynamicConfig(GRANULARITIES["block"])
    check(*program_of(WORK[work], inputs_of(1, 3, width, device=kernel_device), config))


@pytest.mark.gpu
@pytest.mark.parametrize("granularity", ["row", "block"])
@pytest.mark.parametrize(
    ("work", "batch", "width"),
    [
        ("flux", 1, 3072),
        ("joined", 1, 12288),
        ("vit", 5, 1024),
        ("gelu", 5, 4096),
        ("wan", 2, 1536),
        ("swiglu", 1, 28672),
    ],
)
def test_real_widths(work, batch, width, granularity):
    config = Float8DynamicConfig(GRANULARITIES[granularity])
    check(*program_of(WORK[work], inputs_of(batch, 197, width, device="cuda"), config))


def one_step(op, x):
    steps = Step("input", x.dtype, x.shape[-1]), Step(op, x.dtype, x.shape[-1], (0,))
    return RowProgram(steps, (1,), (1,), BY_ROW)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("op", ["gelu", "gelu_tanh", "silu", "sigmoid", "relu"])
def test_activations_over_their_range(kernel_device, op):
    sizes = torch.cat([torch.linspace(0, 12, 400), torch.logspace(-30, 30, 100)])
    x = torch.stack([sizes, -sizes]).to(kernel_device)
    error = (run_kernel(one_step(op, x), (x,))[2] - OPS[op](x.double())).abs()
    # A GPU's reciprocal square root is right to about 2e-7, which the exact GELU's series magnifies nearly four times.
    assert (error <= (2e-6 if x.is_cuda else 1e-6) * (1 if op == "sigmoid" else x.abs())).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("op", ["convert", "relu", "gelu"])
def test_a_bad_number_spoils_only_its_row(kernel_device, op):
    x = torch.randn(4, 300, dtype=torch.bfloat16, device=kernel_device)
    x[0, 299], x[1, 7], x[2] = torch.nan, torch.inf, 0
    codes, scales, _ = run_kernel(one_step(op, x), (x,))
    assert scales.flatten().isnan().tolist() == [True, True, False, False]
    assert codes.float().any(1).tolist() == [False, False, False, True]


def test_inputs_of_any_layout(kernel_device):
    x = torch.randn(3, 2, 5, 41, device=kernel_device)
    inputs = x.transpose(0, 2)[..., 1:], x[:, 0, 0, :40], x[0, 0, :, None, None, 3:4], x[0, 0, 0, 0]
    steps = [Step("input", x.dtype, width, number=index) for index, width in enumerate([40, 40, 1, 1])]
    steps += [Step(op, x.dtype, 40, of) for op, of in [("add", (0, 1)), ("mul", (2, 4)), ("sub", (5, 3))]]
    check(RowProgram(tuple(steps), (6,), (4,), BY_ROW), inputs)


def described(card, work, width, granularity):
    config = Float8DynamicConfig(GRANULARITIES[granularity])
    program, inputs = program_of(WORK[work], inputs_of(2, 3, width), config)
    return json.dumps([card, program.to_text(), [(given.shape, given.stride()) for given in inputs]])


@pytest.mark.slow
@pytest.mark.usefixtures("each_triton")
def test_it_compiles_to_whole_words_in_registers():
    cases = [("H100", "joined", 12288, "row"), ("MI300", "vit", 512, "block")]
    compiled = compiled_kernels("compile_rows.py", *(described(*case) for case in cases))
    assert compiled == [{"spilled": 0, "narrow_loads": 0}] * len(cases)
