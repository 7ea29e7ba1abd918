import pytest
import torch
from generation.twins import shared, without_graphs

from f8sub.generation import caches, steps


@pytest.fixture(params=["cpu", "as a gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def loop_device(request):
    if request.param == "as a gpu":
        request.getfixturevalue("as_a_gpu")
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def as_a_gpu(monkeypatch):
    """The batch is padded and each step runs ahead, as they do for CUDA graphs."""
    monkeypatch.setattr(steps, "why_no_graphs", lambda *_: None)
    monkeypatch.setattr(steps.Steps, "compile_ahead", lambda *_: None)
    with without_graphs():
        yield


@pytest.fixture
def twins(loop_device):
    return shared(loop_device)


@pytest.fixture
def short_spans(monkeypatch):
    monkeypatch.setattr(caches, "_SHORTEST_SPAN", 2)
