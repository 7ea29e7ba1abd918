from types import SimpleNamespace

import pytest
import torch

from f8sub.core import hardware


@pytest.fixture
def cards(monkeypatch):
    present = []
    monkeypatch.setattr(torch.cuda, "get_device_properties", present.__getitem__)
    monkeypatch.setattr(hardware, "_describe_index", hardware._describe_index.__wrapped__)
    return present


def test_each_device_is_judged_by_itself(cards, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.9")
    for major, minor in (8, 0), (8, 9), (12, 0):
        sizes = {"multi_processor_count": 100, "shared_memory_per_block_optin": 101376}
        cards.append(SimpleNamespace(name="card", major=major, minor=minor, **sizes))
    described = [hardware.describe(torch.device("cuda", index)) for index in range(3)]
    assert [(gpu.arch, gpu.has_float8) for gpu in described] == [("sm_80", False), ("sm_89", True), ("sm_120", True)]
    assert described[0].runtime == (12, 9)
    assert hardware.describe(torch.device("cpu")) is None


def test_rocm_cards_go_by_their_architecture(cards, monkeypatch):
    """They report a compute capability too: 9.0 for the MI250, which has no float8."""
    monkeypatch.setattr(torch.version, "hip", "6.4.43482")
    for arch in "gfx90a:sramecc+:xnack-", "gfx942:sramecc+:xnack-", "gfx950":
        cards.append(SimpleNamespace(name="card", major=9, minor=0, gcnArchName=arch, multi_processor_count=304))
    described = [hardware.describe(torch.device("cuda", index)) for index in range(3)]
    assert [(gpu.has_float8, gpu.uses_fnuz) for gpu in described] == [(False, False), (True, True), (True, False)]
    assert not any(gpu.has_dependent_launch for gpu in described)
