"""Compiles, without a GPU, every launch that the Triton backend would make on a described card.

Usage: compile_for_target.py CARD [CASE ...]. Prints one JSON line for each kernel.
"""

import json
import sys

import torch.nn.functional as F
import triton
from product_cases import CASES
from support import GPUS
from triton.backends.compiler import GPUTarget

from f8sub import hardware
from f8sub.kernels.launch import Launch


class DescribedDriver:
    def __init__(self, gpu):
        self.target = GPUTarget("hip", gpu.arch, 64) if gpu.is_amd else GPUTarget("cuda", gpu.capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main(card, *names):
    gpu = GPUS[card]
    triton.runtime.driver.set_active(DescribedDriver(gpu))
    hardware.describe = lambda device: gpu

    def compile_only(launch, device, *tensors):
        kernel = launch.compile(*tensors)
        assembly = kernel.asm["amdgcn" if gpu.is_amd else "ptx"]
        facts = {"case": name, "kernel": kernel.name, "shared": kernel.metadata.shared}
        print(json.dumps(facts | {"mma": "mma" in assembly or "mfma" in assembly}), flush=True)

    Launch.__call__ = compile_only
    for name in names or CASES:
        F.linear(*CASES[name].build("cpu", "triton"))


if __name__ == "__main__":
    main(*sys.argv[1:])
