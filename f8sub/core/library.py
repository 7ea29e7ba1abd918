"""The one way to register an op in `torch.ops.f8sub`.

Exported programs name these ops, so none may go, and a schema may only gain optional arguments at its end.
"""

from collections.abc import Callable

import torch

_LIBRARY = torch.library.Library("f8sub", "DEF")
IMPLEMENTATIONS: dict[str, list[Callable[..., object]]] = {}  # A test holds their signatures to the schemas.


def define(
    schema: str,
    run: Callable[..., object] | None = None,
    fake: Callable[..., object] | None = None,
    backward: Callable[..., object] | None = None,
    save_for_backward: Callable[..., None] | None = None,
) -> Callable:
    """An op without `run` takes Float8Tensors, whose dispatch turns it into one on codes and scales."""
    name = _LIBRARY.define(schema)
    IMPLEMENTATIONS[name] = [function for function in (run, fake) if function is not None]
    if run is not None:
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"f8sub::{name}", fake or (lambda *arguments: None), lib=_LIBRARY)
    if backward is not None:
        torch.library.register_autograd(f"f8sub::{name}", backward, setup_context=save_for_backward, lib=_LIBRARY)
    return getattr(torch.ops.f8sub, name).default
