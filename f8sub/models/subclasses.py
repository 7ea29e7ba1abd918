"""Giving one module a subclass of its own class, so that its keys, children and `isinstance` stay as they were."""

import functools
from typing import ClassVar

from torch import nn


class Mixin(nn.Module):
    """The subclass has the name and the module of `own_class`, by which transformers and accelerate look it up."""

    own_class: ClassVar[type[nn.Module]]
    mixin: ClassVar[type["Mixin"]]

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return new_instance, (self.mixin, self.own_class), self.__getstate__()


def mix_in_(module: nn.Module, mixin: type[Mixin]) -> None:
    if not isinstance(module, mixin):
        module.__class__ = _subclass(mixin, type(module))  # type: ignore[arg-type]  # A class is hashable.


def new_instance(mixin: type[Mixin], own_class: type[nn.Module]) -> nn.Module:
    """Saved models name this function, and the mixins."""
    return object.__new__(_subclass(mixin, own_class))  # type: ignore[arg-type]


@functools.cache
def _subclass(mixin: type[Mixin], own_class: type[nn.Module]) -> type[nn.Module]:
    members = {name: getattr(own_class, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(own_class.__name__, (mixin, own_class), members | {"own_class": own_class, "mixin": mixin})
