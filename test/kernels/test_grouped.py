"""The grouped product equals one linear for each expert, on every backend."""

import pytest
import torch
import torch.nn.functional as F
from gemm_cases import GROUPED_CASES, LARGE_GROUPED_CASES, GroupedCase
from support import relative_error

from f8sub import Float8Tensor

BOUND = {torch.bfloat16: 2**-8 + 4e-4, torch.float16: 2**-11 + 4e-4, torch.float32: 4e-4}


def one_linear_each(case):
    x, weight, offsets = case.build("cpu", "reference")
    out, start = torch.zeros(len(x), weight.shape[1], dtype=x.dtype), 0
    for expert, end in enumerate(offsets.tolist()):
        out[start:end], start = F.linear(x[start:end], weight[expert]), end
    return out


def assert_conforms(case, device, backend):
    operands, expected = case.build(device, backend), one_linear_each(case)
    actual = case.call(*operands)
    assert actual.dtype == case.dtype and actual.is_contiguous()
    assert relative_error(actual, expected) < BOUND[case.dtype]
    worst_row = ((actual.cpu() - expected).double().norm(dim=1) / expected.double().norm(dim=1).clamp(min=1e-30)).max()
    assert worst_row < 2 * BOUND[case.dtype]
    assert torch.equal(case.call(*operands), actual)


@pytest.mark.parametrize("name", GROUPED_CASES)
def test_reference(name):
    assert_conforms(GROUPED_CASES[name], "cpu", "reference")


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("name", GROUPED_CASES)
def test_triton(name, kernel_device):
    assert_conforms(GROUPED_CASES[name], kernel_device, "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE_GROUPED_CASES)
def test_hopper(name, hopper):
    assert_conforms(LARGE_GROUPED_CASES[name], "cuda", "gluon")


@pytest.mark.parametrize("offsets", [[5, 3, 9], [-1, 3, 9], [2, 3, 10]], ids=str)
def test_bad_offsets_raise_on_a_cpu_and_give_nan_in_a_kernel(offsets, kernel_device):
    case, offsets = GroupedCase("tensor", [3, 3, 3], 32, 64), torch.tensor(offsets, dtype=torch.int32)
    with pytest.raises(ValueError, match="running totals"):
        case.call(*case.build("cpu", None)[:2], offsets)
    backend = None if kernel_device.type == "cuda" else "triton"
    assert case.call(*case.build(kernel_device, backend)[:2], offsets.to(kernel_device)).isnan().all()


def test_a_bad_number_stays_with_its_expert(kernel_device):
    case = GroupedCase("tensor", [3, 4, 2], 32, 64, spare=2)
    x, weight, offsets = case.build(kernel_device, None if kernel_device.type == "cuda" else "triton")
    x[4, 7] = x[-1, 0] = torch.inf
    assert case.call(x, weight, offsets).isnan().any(1).tolist() == [False] * 3 + [True] * 4 + [False] * 4


def test_bad_calls_say_what_is_wrong():
    x, weight, offsets = GroupedCase("row", [3, 3], 32, 64).build("cpu", None)
    for offs in None, offsets[:1], offsets.float():
        with pytest.raises(ValueError, match="each of the 2 experts"):
            torch._grouped_mm(x, weight.mT, offs)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch._grouped_mm(x, weight, offsets)
    with pytest.raises(RuntimeError, match="same dtype"):
        torch._grouped_mm(x.float(), weight.mT, offsets)
    with pytest.raises(NotImplementedError, match="dequantize"):
        torch._grouped_mm(Float8Tensor.from_hp(x), weight.dequantize().mT, offsets)


def test_no_rows(device):
    case = GroupedCase("row", [0, 0], 32, 64)
    assert case.call(*case.build(device, None)).shape == (0, 32)


@pytest.mark.parametrize("is_exported", [False, True])
def test_the_gradient_of_x_is_that_through_the_dequantized_experts(device, is_exported):
    case = GroupedCase("block", [5, 0, 11], 144, 256)
    x, weight, offsets = case.build(device, None)

    class Experts(torch.nn.Module):
        def forward(self, x, offsets):
            return case.call(x, self.weight, offsets)

    module, grad = Experts(), torch.randn(16, 144, dtype=x.dtype, device=device)
    module.weight = torch.nn.Parameter(weight, requires_grad=False)
    if is_exported:
        module = torch.export.export(module, (x, offsets)).run_decompositions().module()
    module(x.requires_grad_(), offsets).backward(grad)
    dense = weight.dequantize(torch.float32)
    assert relative_error(x.grad, torch.cat([grad[:5].float() @ dense[0], grad[5:].float() @ dense[2]])) < 2**-8


def test_one_compiled_graph_serves_every_routing(device):
    case = GroupedCase("row", [5, 0, 11], 32, 64)
    x, weight, _ = case.build(device, None)
    compiled = torch.compile(case.call, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, ends in enumerate(([5, 5, 16], [0, 9, 9])):
        operands = x[: ends[-1]].clone(), weight, torch.tensor(ends, dtype=torch.int32, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert torch.equal(compiled(*operands), case.call(*operands))


@pytest.mark.gpu
@pytest.mark.parametrize("granularity", ["tensor", "row", "block", "mx"])
def test_a_cuda_graph_follows_its_offsets(granularity):
    """A capture fails on any wait for the device."""
    case = GroupedCase(granularity, [100, 0, 200], 256, 256)
    x, weight, offsets = case.build("cuda", None)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = case.call(x, weight, offsets)
    offsets.copy_(torch.tensor([0, 171, 290]))
    graph.replay()
    assert torch.equal(out, case.call(x, weight, offsets))
    assert out[:290].any(1).all() and not out[290:].any()
