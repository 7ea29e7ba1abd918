"""What needs a fresh interpreter: the example under torchrun, and a torch without torch.distributed."""

import os
import re
import socket
import subprocess
import sys

import pytest
from fresh_python import ROOT, python_path
from parallel_cases import QUANTIZATION_NOISE, loopback_only


def python(*arguments):
    environment = os.environ | loopback_only() | {"PYTHONPATH": python_path(ROOT), "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], env=environment, cwd=ROOT, **pipes) as process:
        try:
            out, errors = process.communicate(timeout=240)
        finally:
            process.terminate()  # On this signal torchrun ends its ranks too.
    assert process.returncode == 0, errors
    return out


@pytest.mark.slow
def test_torchrun_starts_the_example():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    place = "--nnodes=1", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    out = python("-m", "torch.distributed.run", *place, "examples/tensor_parallel.py")
    percents = dict(re.findall(r"(\S+) on 2 ranks .*: ([\d.]+)% from a single process", out))
    assert set(percents) == {"parallelize_module", "f8sub.parallel"}, out
    assert all(float(percent) < 100 * QUANTIZATION_NOISE for percent in percents.values()), out


WITHOUT_DISTRIBUTED = """
import sys, torch, torchao.quantization
from unittest import mock
torch.distributed.is_available = lambda: False
del torch.distributed.Work, torch.distributed.all_gather
with mock.patch.dict(sys.modules, {"torch.distributed.tensor": None, "torch.distributed.distributed_c10d": None}):
    import f8sub
layer = torch.nn.Linear(8, 8)
f8sub.quantize_(layer, f8sub.Float8DynamicConfig())
print(type(f8sub.parallel.shard(layer.weight, 0, 1, 2)).__name__)
try:
    f8sub.parallel.all_gather_matmul(torch.ones(2, 8), layer.weight)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.slow
def test_without_torch_distributed():
    assert python("-c", WITHOUT_DISTRIBUTED).startswith("Float8Tensor\nThere is no process group")
