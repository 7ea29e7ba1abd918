from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from generation.twins import shared, without_graphs

from f8sub.generation import caches, steps


@pytest.fixture
def exact_sums(monkeypatch):
    """A CPU's order of summation changes with the batch size. In float64 it does not show, so results can be equal."""

    def widen(owner, name):
        function = getattr(owner, name)

        def run(*args, out=None, **options):
            if not all(type(arg) in (torch.Tensor, torch.nn.Parameter) for arg in args[:2]):
                with mock.patch.object(owner, name, function):  # A subclass knows the function by its identity.
                    return function(*args, **options)
            wide = (arg.double() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args)
            result = function(*wide, **options).to(args[0].dtype)
            return result if out is None else out.copy_(result)

        monkeypatch.setattr(owner, name, run)

    widen(torch, "mm")
    widen(torch.Tensor, "__matmul__")
    widen(F, "linear")
    widen(F, "scaled_dot_product_attention")


@pytest.fixture(params=["cpu", "as a gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def loop_device(request):
    if request.param != "cuda":
        request.getfixturevalue("exact_sums")
    if request.param == "as a gpu":
        request.getfixturevalue("as_a_gpu")
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def as_a_gpu(monkeypatch):
    """The batch is padded and each step runs ahead, as they do for CUDA graphs."""
    monkeypatch.setattr(steps, "why_no_graphs", lambda *_: None)
    monkeypatch.setattr(steps.Steps, "warm_up", lambda *_: None)
    with without_graphs():
        yield


@pytest.fixture
def twins(loop_device):
    return shared(loop_device)


@pytest.fixture
def short_spans(monkeypatch):
    monkeypatch.setattr(caches, "_SHORTEST_SPAN", 2)


@pytest.fixture
def cpu(exact_sums):
    return torch.device("cpu")
