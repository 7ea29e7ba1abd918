"""A row program: the dense work before a cast, in which no row depends on another. `evaluate` defines its numbers."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .formats import dtype_name, dtype_named
from .grid import Axis
from .specs import ActivationSpec

OPS: dict[str, Callable[..., torch.Tensor]] = {
    "convert": lambda x: x,
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "rsqrt": torch.rsqrt,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "mean": functools.partial(torch.mean, dim=-1, keepdim=True),
}


class Step(NamedTuple):
    """It computes in float32 and rounds to `dtype`, as one of torch's eager ops does."""

    op: str  # One of `OPS`, "input" or "constant".
    dtype: torch.dtype
    width: int  # A width of 1 broadcasts along the row.
    operands: tuple[int, ...] = ()  # Earlier steps.
    number: float = 0  # Which input it is, or the constant.


class RowProgram(NamedTuple):
    """Its inputs broadcast against each other in all but their last dimension."""

    steps: tuple[Step, ...]
    parts: tuple[int, ...]  # The steps that lie side by side in the row which is cast.
    kept: tuple[int, ...]  # The steps that are also stored, for other readers.
    cast: ActivationSpec  # Dynamic, with float32 scales, and in the format of the device.

    @property
    def part_widths(self) -> list[int]:
        return [self.steps[part].width for part in self.parts]

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return Axis(self.cast.token_block), Axis(self.cast.k_block)

    def to_text(self) -> str:
        steps = [(op, dtype_name(dtype), *others) for op, dtype, *others in self.steps]
        return json.dumps({"steps": steps, "parts": self.parts, "kept": self.kept, "cast": self.cast.to_plain()})


@functools.lru_cache(maxsize=1024)
def program_from_text(text: str) -> RowProgram:
    plain = json.loads(text)
    steps = (Step(op, dtype_named(dtype), width, tuple(of), number) for op, dtype, width, of, number in plain["steps"])
    cast = ActivationSpec.from_plain(plain["cast"])
    return RowProgram(tuple(steps), tuple(plain["parts"]), tuple(plain["kept"]), cast)


def token_shape(inputs: Sequence[torch.Tensor]) -> torch.Size:
    return torch.broadcast_shapes(*(given.shape[:-1] for given in inputs))


def evaluate(program: RowProgram, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The matrix that is cast, and then the kept values."""
    values: list[torch.Tensor] = []
    for op, dtype, _, operands, number in program.steps:
        if op == "input":
            values.append(inputs[int(number)])
        elif op == "constant":
            values.append(torch.tensor(number, dtype=dtype, device="cpu"))
        else:
            values.append(OPS[op](*(values[operand].float() for operand in operands)).to(dtype))
    parts = [values[part] for part in program.parts]
    row = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
    return [row.reshape(-1, row.shape[-1]), *(values[step] for step in program.kept)]
