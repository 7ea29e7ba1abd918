"""What torch.compile needs of a Float8Tensor, beyond the class's own protocol."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch

from .._torch import is_written_view
from ..core.grid import Grid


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
    if is_written_view(codes):
        raise NotImplementedError(
            "A compiled function cannot return a view of a Float8Tensor that it also writes to. Take the view "
            "outside the function, or return its clone()."
        )
