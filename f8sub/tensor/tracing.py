"""What torch.compile needs of a Float8Tensor, beyond the class's own protocol."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._subclasses.functional_tensor import FunctionalTensor

from ..core.grid import Grid


def never_compile(*functions: Any) -> None:
    """Where Dynamo gives up on a function, such as transformers' loop over experts, it goes on to compile each function
    that this one calls. Those of an eager op are not written to be traced."""
    for function in functions:
        set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def plain_grid(grid: Grid) -> tuple[list[tuple[Any, ...]], bool]:
    return [tuple(axis) for axis in grid.axes], grid.shares_all


def spec_fields(spec: Any) -> list[tuple[str, Any]]:
    return [] if spec is None else [(name, getattr(spec, name)) for name in spec.__dataclass_fields__]


def constant(value: Any) -> Any:
    """dynamic=True makes even a block size symbolic, and a symbol must not outlive its trace in a returned tensor."""
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value


@functools.cache
def source_digest() -> bytes:
    """A cached graph holds what the op tables did when it was traced, so it must not outlive them."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()


def refuse_written_view(codes: torch.Tensor) -> None:
    """torch rebuilds a returned view at the offset of the graph's output, which Inductor loses after a write."""
    if type(codes) is not FunctionalTensor or torch._is_functional_tensor_base(codes.elem):
        return
    if torch._functionalize_has_data_mutation(codes.elem):  # type: ignore[attr-defined]
        raise NotImplementedError(
            "A compiled function cannot return a view of a Float8Tensor that it also writes to. Take the view "
            "outside the function, or return its clone()."
        )
