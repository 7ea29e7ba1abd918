"""Tells transformers which of its models are quantized, so that their own `save_pretrained` writes the right bytes."""

from collections.abc import Callable

from torch import nn

from ..models.tables import DIFFUSERS_MODEL, PRETRAINED_MODEL
from ..nn.parent import WeakModule
from ..nn.quantizer import Float8Quantizer
from ..tensor import Float8Tensor
from .load_guard import update_load_guards_

# The integration adds the function that gives a model its `hf_quantizer`, or takes that away. It is a higher layer.
LISTENERS: list[Callable[[nn.Module], None]] = []
DIFFUSERS_LISTENERS: list[Callable[[nn.Module], None]] = []


class SaveGuard:
    """Released pickles have this in place of `save_pretrained`. It makes way for the model's own method."""

    model: WeakModule

    def __call__(self, *args: object, **kwargs: object) -> object:
        update_guards_(model := self.model.get())
        return model.save_pretrained(*args, **kwargs)


def is_quantized(model: nn.Module) -> bool:
    has_quantizer = any(isinstance(module, Float8Quantizer) for module in model.modules())
    return has_quantizer or any(isinstance(parameter, Float8Tensor) for parameter in model.parameters())


def is_of_diffusers(model: object) -> bool:
    return any(
        base.__name__ == DIFFUSERS_MODEL and base.__module__.startswith("diffusers.") for base in type(model).__mro__
    )


def update_guards_(model: nn.Module) -> None:
    update_load_guards_(model)
    for module in model.modules():
        for listener in DIFFUSERS_LISTENERS if is_of_diffusers(module) else ():
            listener(module)
        bases = (base for base in type(module).__mro__ if base.__module__.startswith("transformers."))
        if any(base.__name__ == PRETRAINED_MODEL for base in bases):
            if isinstance(vars(module).get("save_pretrained"), SaveGuard):
                del module.save_pretrained
            for listener in LISTENERS:
                listener(module)
