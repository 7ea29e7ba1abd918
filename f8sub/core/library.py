"""The one way to register an op in `torch.ops.f8sub`.

Exported programs name these ops, so none may go, and a schema may only gain optional arguments at its end.
"""

from collections.abc import Callable

import torch

_LIBRARY = torch.library.Library("f8sub", "DEF")


def define(
    schema: str,
    run: Callable[..., object] | None = None,
    fake: Callable[..., object] = lambda *arguments: None,
    gradient: tuple[Callable[..., None], Callable[..., object]] | None = None,
) -> Callable:
    """Register `run`, whose parameters are the schema's. `gradient` is autograd's set-up and backward.

    An op without `run` takes Float8Tensors, whose dispatch turns it into one on codes and scales.
    """
    name = _LIBRARY.define(schema)
    if run is not None:
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"f8sub::{name}", fake, lib=_LIBRARY)
    if gradient is not None:
        torch.library.register_autograd(f"f8sub::{name}", gradient[1], setup_context=gradient[0], lib=_LIBRARY)
    return getattr(torch.ops.f8sub, name).default
