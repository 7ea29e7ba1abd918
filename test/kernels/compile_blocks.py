"""Compiles a fused layer's own kernels, without a GPU, for a described card. Prints one JSON line for each.

Usage: compile_blocks.py CARD
"""

import json
import re
import sys

import torch
import triton
from compile_for_target import DescribedDriver, spilled_bytes
from support import GPUS
from test_blocks import BF16, E4M3, FP16, FP32, destination, random, rotary_operands, step_cache

from f8sub.core import hardware
from f8sub.core.specs import Prologue
from f8sub.kernels.attention.operands import StaticScales, StepSettings
from f8sub.kernels.launch import Launch
from f8sub.ops import experts
from f8sub.ops.attention.rotary import ROTATE
from f8sub.ops.attention.step import STEP
from f8sub.ops.prologues import PROLOGUE


def main(card):
    gpu = GPUS[card]
    triton.runtime.driver.set_active(DescribedDriver(gpu))
    hardware.describe = lambda device: gpu

    def compile_only(launch, *tensors):
        kernel = launch.compile(*tensors)  # It refuses a kernel that needs more shared memory than the card has.
        code = kernel.asm["amdgcn" if gpu.is_amd else "ptx"]
        facts = {"kernel": kernel.name, "uses_mma": re.search(r"mma\.|v_mfma", code) is not None}
        facts |= {"copies_vectors": re.search(r"cp\.async\.cg", code) is not None, "spilled": spilled_bytes(kernel)}
        print(json.dumps(facts), flush=True)

    Launch._compile_and_run = compile_only
    x = random(3, 256)
    PROLOGUE(Prologue("rms_norm_plus_one", 1e-6), x, x[0], x)
    PROLOGUE(Prologue("gelu_mul"), x, None, None)
    for name in "whole-norm", "interleaved":
        heads, qkv, inputs = rotary_operands(name, 1, 3, BF16, "cpu")
        ROTATE(heads, qkv, inputs, None if heads.norm else destination(heads, qkv))
    steps = [("llama", BF16, BF16), ("no-rope", BF16, BF16)] + [("head-norm", FP16, E4M3)] * gpu.has_float8
    for name, dtype, stored in steps:
        heads, qkv, inputs = rotary_operands(name, 1, 1, dtype, "cpu")
        cache = step_cache(heads, 1, 16, 3, 0, stored, None, "cpu")
        if stored == E4M3:
            cache = cache._replace(
                slots=cache.slots._replace(keys=cache.slots.keys.view(hardware.native_dtype(E4M3, gpu)))
            )
        static = StaticScales(torch.ones(1), torch.ones(2)) if stored == E4M3 else StaticScales()
        STEP(StepSettings(heads, 0.1, 30.0 if stored == E4M3 else None, None), qkv, inputs, static, cache)
    weights, choices = experts.CHOOSE(experts.Routing(6, True, FP32), x)
    rows, places, _ = experts.SPREAD(256, x, choices)
    experts.SUM(None, rows, places, weights, x)


if __name__ == "__main__":
    main(*sys.argv[1:])
