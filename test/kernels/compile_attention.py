"""Compiles the cache's kernels, without a GPU, for a described card. Prints one JSON line for each.

Usage: compile_attention.py CARD
"""

import json
import re
import sys

import torch
import triton
from compile_for_target import DescribedDriver
from support import GPUS

from f8sub import ops
from f8sub.core import hardware
from f8sub.kernels.launch import Launch


def main(card):
    gpu = GPUS[card]
    triton.runtime.driver.set_active(DescribedDriver(gpu))
    hardware.describe = lambda device: gpu

    def compile_only(launch, *tensors):
        kernel = launch.compile(*tensors)  # It refuses a kernel that needs more shared memory than the card has.
        uses_mma = re.search(r"mma\.|v_mfma", kernel.asm["amdgcn" if gpu.is_amd else "ptx"]) is not None
        print(json.dumps([kernel.name, uses_mma]), flush=True)

    Launch._compile_and_run = compile_only
    for head_size, mask in (128, torch.ones(1, 1, 1, 65536, dtype=torch.bool)), (256, None):
        query = torch.zeros(1, 8, 1, head_size, dtype=torch.bfloat16)
        codes = torch.zeros(1, 2, 65536, head_size, dtype=hardware.native_dtype(torch.float8_e4m3fn, gpu))
        cache = [codes, torch.zeros(1, 2, 65536, 1)] * 2
        ops.decode(query, *cache, mask, 0.1)
    ops.append(query[:, :2], query[:, :2], torch.ones(2), None, torch.tensor([0]), *cache)


if __name__ == "__main__":
    main(*sys.argv[1:])
