"""What a fused layer needs to have Dynamo record its products on codes and scales, with no wrapper among the inputs.

F.linear cannot do this, because Dynamo does not trace the `__torch_function__` of a wrapper.

torch does not know that a wrapper aliases its parts, so it would not order a write to one and a read of the other. A
graph that writes to any Float8Tensor therefore keeps its wrappers. If it has already taken parts, it is traced again.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _torch
from ..core.specs import Prologue, PrologueKind
from ..ops.gemm.description import make_recipe, recipe_from_text
from .float8_tensor import Float8Tensor
from .signatures import settings_of


@dataclass
class _Compilation:
    has_taken_parts: bool = False
    writes: bool = False


_compilations: weakref.WeakKeyDictionary[object, _Compilation] = weakref.WeakKeyDictionary()


def _compilation() -> _Compilation | None:
    current = _torch.current_compilation()
    return None if current is None else _compilations.setdefault(current, _Compilation())


def note_write(codes: Tensor) -> None:
    """Every write calls this, first as Dynamo records it and then as AOTAutograd traces the graph."""
    if type(codes) is not Tensor and (compilation := _compilation()):
        compilation.writes = True
        if _torch.is_functional(codes):  # Dynamo would report a restart from inside an op as that op's error.
            _retrace_if_mixed(compilation)


def _retrace_if_mixed(compilation: _Compilation) -> None:
    if compilation.writes and compilation.has_taken_parts:
        compilation.has_taken_parts = False
        _torch.trace_again("The graph writes to a Float8Tensor, so its products must take wrappers")


@torch.compiler.assume_constant_result
def _recipe(signature: str, dtype: torch.dtype, kind: PrologueKind | None, eps: float) -> str:
    if (compilation := _compilation()) is None:
        return ""
    _retrace_if_mixed(compilation)
    if compilation.writes or _torch.is_transformed():
        return ""
    compilation.has_taken_parts = True
    grid, activation, mm_config, static_grid = settings_of(signature)
    prologue = Prologue(kind, eps) if kind else None
    return make_recipe(grid.axes, None, activation, mm_config, dtype, static_grid, prologue).to_text()


@torch.compiler.assume_constant_result
def has_cast(recipe: str) -> bool:
    return recipe_from_text(recipe).cast is not None


@torch.compiler.assume_constant_result
def is_static(recipe: str) -> bool:
    return recipe_from_text(recipe).is_static


def recipes(
    x: Tensor, weights: Sequence[Float8Tensor], kind: PrologueKind | None = None, eps: float = 0.0
) -> list[str]:
    """The text of each weight's recipe, or nothing if the graph must take the wrappers.

    An exported program must, because its weights are those of the state dict.
    """
    if not torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return []
    if type(x) not in (Tensor, torch.nn.Parameter):
        return []
    signatures = [weight._signature for weight in weights]
    if "" in signatures:
        return []
    texts = [_recipe(signature, x.dtype, kind, eps) for signature in signatures]
    return [] if "" in texts else texts


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
