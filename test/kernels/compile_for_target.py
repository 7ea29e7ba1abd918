"""Compiles, without a GPU, the launches that a backend would make on a described card.

Usage: compile_for_target.py CARD BACKEND CASE...  Prints one JSON line for each kernel.
"""

import dataclasses
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from gemm_cases import ALL_CASES
from support import GPUS
from triton.backends.compiler import GPUTarget

from f8sub.core.formats import FORMATS
from f8sub.core.hardware import native_dtype
from f8sub.core.specs import Prologue
from f8sub.kernels.launch import Launch
from f8sub.kernels.operands import PrologueInputs
from f8sub.ops.gemm.choose import BACKENDS
from f8sub.ops.gemm.description import Gemm
from f8sub.ops.plans import watching


class DescribedDriver:
    def __init__(self, gpu):
        self.target = GPUTarget("hip", gpu.arch, 64) if gpu.is_amd else GPUTarget("cuda", gpu.capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def spilled_bytes(kernel):
    if "cubin" not in kernel.asm:
        return int(re.search(r"ScratchSize: (\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def product_of(name, gpu):
    """A case's name may end in +residual, or in + and a prologue."""
    name, _, extra = name.partition("+")
    prologue = extra if extra != "residual" else None
    case, seen = ALL_CASES[name], []
    with watching(lambda *product: seen.append(product)):
        case.call(*case.build("cpu", None))
    ((_, recipe, operands, out),) = seen
    x, weight = (t.view(native_dtype(t.dtype, gpu)) if t.dtype in FORMATS else t for t in (operands.x, operands.weight))
    operands = operands._replace(
        x=torch.cat([x, x], 1) if prologue == "silu_mul" else x,
        weight=weight,
        prologue=PrologueInputs(x[0].clone() if prologue == "rms_norm" else None),
        epilogue=operands.epilogue._replace(residual=out if extra == "residual" else None),
    )
    output = recipe.output and dataclasses.replace(recipe.output, dtype=native_dtype(recipe.output.dtype, gpu))
    return Gemm(recipe._replace(prologue=Prologue(prologue, 1e-5) if prologue else None, output=output), operands, gpu)


def main(card, backend, *names):
    gpu = GPUS[card]
    triton.runtime.driver.set_active(DescribedDriver(gpu))

    def compile_only(launch, *tensors):
        kernel = launch.compile(*tensors)
        code = kernel.asm["amdgcn" if gpu.is_amd else "ptx"]
        uses_mma = re.search(r"mma\.|v_mfma", code) is not None
        facts = {"case": name, "kernel": kernel.name, "shared": kernel.metadata.shared, "uses_mma": uses_mma}
        print(json.dumps(facts | {"uses_mx": "block_scale" in code, "spilled": spilled_bytes(kernel)}), flush=True)

    Launch._compile_and_run = compile_only
    for name in names:
        product = product_of(name, gpu)
        if refusal := BACKENDS[backend].refusal(product):
            sys.exit(f"{name}: {refusal}")
        BACKENDS[backend].plan(product).run(product.operands)


if __name__ == "__main__":
    main(*sys.argv[1:])
