"""A module's reference to one that holds it. Saved models name it."""

import weakref
from typing import Any

from torch import nn


class WeakModule:
    """A weak reference that follows copies and pickles. A strong one would keep a deleted model's memory."""

    def __init__(self, module: nn.Module | None) -> None:
        self._reference = None if module is None else weakref.ref(module)

    def get(self) -> Any:
        return None if self._reference is None else self._reference()

    def children(self) -> dict[str, Any]:
        module = self.get()
        return {} if module is None else module._modules

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakModule, (self.get(),)
