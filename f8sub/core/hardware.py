"""What a GPU can do with float8. Everything else asks this description, so tests can describe any card."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from .formats import FORMATS


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str  # "sm_90", "gfx942"
    processors: int
    shared_memory: int  # Bytes that one thread block may use.
    runtime: tuple[int, int]  # The CUDA or ROCm version that torch was built with.

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, times ten; 0 on AMD."""
        return 0 if self.is_amd else int(self.arch.removeprefix("sm_"))

    @property
    def has_float8(self) -> bool:
        return self.capability >= 89 or self.arch.startswith(("gfx94", "gfx95", "gfx12"))

    @property
    def has_mx(self) -> bool:
        """Whether Triton has a block-scaled float8 MMA for it."""
        return self.capability // 10 == 10

    @property
    def uses_fnuz(self) -> bool:
        return self.arch.startswith("gfx94")

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})"


def describe(device: torch.device) -> Gpu | None:
    """The GPU behind `device`, or None if it is no CUDA or ROCm device."""
    if device.type != "cuda":
        return None
    return _describe_index(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _describe_index(index: int) -> Gpu:
    card: Any = torch.cuda.get_device_properties(index)
    major, minor = (torch.version.hip or torch.version.cuda or "0.0").split(".")[:2]
    if torch.version.hip:
        arch, shared_memory = card.gcnArchName.split(":")[0], getattr(card, "shared_memory_per_block", 64 * 1024)
    else:
        arch, shared_memory = f"sm_{card.major}{card.minor}", card.shared_memory_per_block_optin
    return Gpu(card.name, arch, card.multi_processor_count, shared_memory, (int(major), int(minor)))


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether a CUDA graph is being captured, so that the tensor's values cannot be read."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def native_dtype(dtype: torch.dtype, gpu: Gpu | None) -> torch.dtype:
    """`dtype` or its twin, whichever `gpu` computes in."""
    if gpu is None or not gpu.has_float8 or FORMATS[dtype].is_fnuz == gpu.uses_fnuz:
        return dtype
    return FORMATS[dtype].twin


@torch.compiler.assume_constant_result  # Dynamo can trace neither the description nor its use.
def dtype_on(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    return native_dtype(dtype, describe(device))


def float8_refusal(gpu: Gpu, *dtypes: torch.dtype, only_decodes: bool = False) -> str | None:
    """Why `gpu` cannot multiply codes of `dtypes`, with the ways out; None if it can.

    A weight-only product `only_decodes` its codes, which Ampere can do without float8 arithmetic.
    """
    ways_out = "set mm_config=Float8MMConfig(emulate=True) to compute in float32, run on the CPU, or call dequantize_"
    can_decode = gpu.capability >= 80
    if not gpu.has_float8 and not (only_decodes and can_decode):
        ways_out = f"use Float8WeightOnlyConfig, {ways_out}" if can_decode else ways_out
        return f"{gpu} has no float8 arithmetic, which needs compute capability 8.9 or MI300 and later: {ways_out}"
    for dtype in dtypes:
        if FORMATS[dtype].is_fnuz != gpu.uses_fnuz:
            return f"{gpu} has no arithmetic for {dtype}: quantize to {FORMATS[dtype].twin}, {ways_out}"
    return None
