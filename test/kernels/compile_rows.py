"""Compiles, without a GPU, row programs on bfloat16 inputs. Prints one JSON line for each.

Each argument is a JSON list of a card, a program, and its inputs' shapes and strides.
"""

import dataclasses
import json
import re
import sys

import torch
import triton
from compile_for_target import DescribedDriver, spilled_bytes
from support import GPUS

from f8sub.core import hardware
from f8sub.core.rows import program_from_text
from f8sub.kernels.cast.rows import cast_rows
from f8sub.kernels.launch import Launch
from f8sub.ops import rows


def compile_only(launch, *tensors):
    kernel = launch.compile(*tensors)
    narrow = len(re.findall(r"ld\.global\.(b16|b32|v2)", kernel.asm.get("ptx", "")))
    print(json.dumps({"spilled": spilled_bytes(kernel), "narrow_loads": narrow}), flush=True)


def compile_for(card, text, layouts):
    gpu, program = GPUS[card], program_from_text(text)
    triton.runtime.driver.set_active(DescribedDriver(gpu))
    cast_rows.device_caches.clear()  # It remembers the card before.
    hardware.describe = lambda device: gpu
    cast = dataclasses.replace(program.cast, dtype=hardware.native_dtype(program.cast.dtype, gpu))
    inputs = tuple(torch.empty_strided(*layout, dtype=torch.bfloat16) for layout in layouts)
    rows.plan_kernel(program._replace(cast=cast), inputs, rows.tile_for(program))(inputs)


if __name__ == "__main__":
    Launch._compile_and_run = compile_only
    for case in sys.argv[1:]:
        compile_for(*json.loads(case))
