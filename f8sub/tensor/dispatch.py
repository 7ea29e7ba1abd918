"""The two tables that route torch's calls on a Float8Tensor."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._torch import OpOverload, is_composite

aten = torch.ops.aten
Handler = TypeVar("Handler", bound=Callable[..., Any])

OPS: dict[Any, Callable[..., Any]] = {}  # __torch_dispatch__ finds every aten and c10d overload here.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}  # __torch_function__ looks here in eager mode, and for SDPA.


def _registrar(table: dict[Any, Callable[..., Any]], keys: tuple[Any, ...]) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(keys, handler))
        return handler

    return register


def implements(*ops: Any) -> Callable[[Handler], Handler]:
    """Register `handler(op, *args, **kwargs)`. Arguments that the schema allows by position arrive by position."""
    return _registrar(OPS, ops)


def intercepts(*functions: Any) -> Callable[[Handler], Handler]:
    """Register `handler(function, *args, **kwargs)`. Arguments arrive as the user wrote them."""
    return _registrar(FUNCTIONS, functions)


def unsupported(what: object) -> NotImplementedError:
    return NotImplementedError(f"{what} has no float8 meaning; call dequantize() on the Float8Tensor first")


def run_op(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    handler = OPS.get(op) or OPS.get(op.name())  # An op of a library that may not be imported yet goes by its name.
    return (handler or decompose)(op, *args, **kwargs)


def decompose(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run a composite op (narrow, chunk, matmul) as its parts. Autograd does that, except in inference mode."""
    if not is_composite(op.name()):
        raise unsupported(op)
    return op.decompose(*args, **kwargs)
