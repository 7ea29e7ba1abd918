"""What the layers above may ask of f8sub's own modules, without knowing their classes."""

from typing import ClassVar

from torch import nn

OWN_HOOK_ID = -1  # The key of f8sub's global module hooks, which read no tensor. torch counts its own from zero.


class ManagedLayer(nn.Module):
    """A layer class of f8sub's. `replaceable=True` says that the plain class computes the same in inference.

    No subclass inherits that, since it may have behaviour of its own.
    """

    is_replaceable: ClassVar[bool] = False

    def __init_subclass__(cls, replaceable: bool = False, **options: object) -> None:
        super().__init_subclass__(**options)
        cls.is_replaceable = replaceable

    def before_quantize_(self) -> None:
        """`quantize_` calls this before it replaces the weight."""

    def after_calibrate_(self) -> None:
        """`calibrate_` calls this once every scale is set."""
