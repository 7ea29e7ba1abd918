"""Compiles, without a GPU, the training casts for a described card. Prints one JSON line for each kernel."""

import json
import re
import sys

import torch
import triton
from compile_for_target import DescribedDriver, spilled_bytes
from support import GPUS

from f8sub.core import hardware
from f8sub.kernels.launch import Launch
from f8sub.training import casts
from f8sub.training.recipe import SCALINGS


def main(card):
    gpu = GPUS[card]
    triton.runtime.driver.set_active(DescribedDriver(gpu))
    hardware.describe = lambda device: gpu

    def compile_only(launch, *tensors):
        kernel = launch.compile(*tensors)
        wide = {kind: len(re.findall(rf"{kind}\.global\.v4\.b32", kernel.asm.get("ptx", ""))) for kind in ("ld", "st")}
        print(json.dumps({"kernel": kernel.name, "spilled": spilled_bytes(kernel)} | wide), flush=True)

    Launch._compile_and_run = compile_only
    x = torch.zeros(250, 512, dtype=torch.bfloat16)
    for name, scaling in SCALINGS.items():
        amax, _ = casts.find_amax(x, name, sums=True)
        seed = torch.zeros(1, dtype=torch.int64) if name == "tensorwise" else None
        casts.cast_both(x, amax, name, scaling.gradient_dtype, seed=seed)


if __name__ == "__main__":
    main(*sys.argv[1:])
