"""A Float8Tensor has no dense memory. Asking for some neither crashes nor gives wrong bytes."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fresh_python import ROOT, python_path
from support import assert_exact, uneven
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from f8sub import Float8Tensor, Float8WeightOnlyConfig, quantize_


@pytest.mark.slow
def test_no_method_or_export_crashes():
    command = [sys.executable, Path(__file__).with_name("every_method.py")]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": python_path(ROOT)}, capture_output=True, text=True)
    statements = result.stdout.splitlines()
    assert result.returncode == 0, (statements[-1:], result.stderr[-2000:])
    assert {"w.apply_(f)", "d.data = w", "d.set_(w.untyped_storage())", "bytes(w)"} <= set(statements)


@pytest.mark.parametrize(
    "expression",
    [
        *["w.apply_(abs)", "w.map_(d, max)", "d.map_(w, max)", "d.map2_(d, w, max)", "torch.to_dlpack(w)"],
        *["torch.utils.dlpack.to_dlpack(w[1:])", "ctypes.string_at(w.data_ptr(), 4)", "int(w.const_data_ptr())"],
    ],
)
def test_reading_the_memory_names_dequantize(expression):
    dense = uneven(4, 4)
    with pytest.raises((RuntimeError, ctypes.ArgumentError), match=r"dequantize\(\)"):
        eval(expression, {"w": Float8Tensor.from_hp(dense), "d": dense, "torch": torch, "ctypes": ctypes})


def test_dense_tensors_are_still_exported():
    dense = uneven(4, 4)
    assert torch.from_dlpack(torch.to_dlpack(dense)).data_ptr() == dense.data_ptr()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_dense_tensor_refuses_float8_data_and_other_subclasses_take_their_own(mode):
    with mode():
        dense, pair = torch.ones(4, 4), TwoTensor(torch.ones(2), torch.ones(2))
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            dense.data = Float8Tensor.from_hp(uneven(4, 4))
        pair.data = TwoTensor(torch.ones(3), torch.ones(3))
    assert_exact(dense, torch.ones(4, 4))
    assert pair.shape == (3,)


def test_data_ptr_tells_ties_moves_and_alignment(device):
    weight = Float8Tensor.from_hp(uneven(4, 32, device=device))
    address = weight.data_ptr()
    assert [address] == [weight.detach().data_ptr()] == [weight.qdata.data_ptr()] != [weight.clone().data_ptr()]
    assert {address: "tied"}[nn.Parameter(weight, requires_grad=False).data_ptr()] == "tied"
    assert address < weight[1:].data_ptr() == address + 32 and weight[2:].data_ptr() - address == 64
    assert address % 16 == 0 and address and not weight.to("meta").data_ptr()


SAVERS = {
    "safetensors.torch:save": lambda save, model, folder: save(model.state_dict()),
    "safetensors.torch:save_file": lambda save, model, folder: save(model.state_dict(), folder / "file"),
    "safetensors.torch:save_model": lambda save, model, folder: save(model, folder / "file"),
    "huggingface_hub:save_torch_model": lambda save, model, folder: save(model, folder),
    "accelerate.utils:save": lambda save, model, folder: save(model.state_dict(), folder / "file", False, True),
    "accelerate.utils:offload_state_dict": lambda save, model, folder: save(folder, model.state_dict()),
}


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("saver", SAVERS)
def test_a_saver_of_dense_memory_is_refused_with_the_way_out(saver, tmp_path):
    module, _, name = saver.partition(":")
    model = nn.Linear(32, 32, bias=False)
    quantize_(model, Float8WeightOnlyConfig())
    with pytest.raises(RuntimeError, match=r"dequantize\(\)"):
        SAVERS[saver](getattr(pytest.importorskip(module), name), model, tmp_path)
    assert not list(tmp_path.iterdir())
