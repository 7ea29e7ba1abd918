"""Compiles float8 attention's kernels, without a GPU, for a described card. Prints one JSON line for each.

Usage: compile_prefill.py CARD BACKEND
"""

import json
import sys

import torch
import triton
from compile_for_target import DescribedDriver
from support import GPUS

from f8sub.core import hardware
from f8sub.kernels.launch import Launch
from f8sub.ops.attention import prefill


def main(card, backend):
    gpu = GPUS[card]
    triton.runtime.driver.set_active(DescribedDriver(gpu))
    hardware.describe = lambda device: gpu

    def compile_only(launch, *tensors):
        kernel = launch.compile(*tensors)  # It refuses a kernel that needs more shared memory than the card has.
        multiplies = [line for line in kernel.asm["ptx"].splitlines() if "mma" in line]
        in_float8 = any("e4m3" in line or "f8f6f4" in line for line in multiplies)
        print(json.dumps([kernel.name, in_float8]), flush=True)

    Launch._compile_and_run = compile_only
    query = torch.zeros(1, 4, 1000, 128, dtype=torch.bfloat16)
    tensors = query, query[:, :2], query[:, :2], torch.ones(1, 1, 1000, dtype=torch.bool)
    prefill.plan_kernels(backend, prefill.Problem.of(*tensors[:2], 0, 0.1), tensors).run(tensors)


if __name__ == "__main__":
    main(*sys.argv[1:])
