"""Stops a quantized transformers model's own `save_pretrained` before it has overwritten anything."""

from typing import Any

from torch import nn

from ..models.tables import PRETRAINED_MODEL
from ..nn.parent import WeakModule
from ..nn.quantizer import Float8Quantizer
from ..tensor import Float8Tensor
from .load_guard import update_load_guards_


class SaveGuard:
    """Stands for the method on one model. Saved models name it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = WeakModule(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, state = self.model.get(), kwargs.get("state_dict")
        has_float8 = is_quantized(model) if state is None else any(isinstance(t, Float8Tensor) for t in state.values())
        if has_float8 and not getattr(model, "_hf_peft_config_loaded", False):  # With an adapter, it saves that alone.
            raise RuntimeError(
                "transformers cannot save float8 weights. Use f8sub.save_pretrained(model, folder), or call "
                "dequantize_(model) first. Nothing was written."
            )
        return type(model).save_pretrained(model, *args, **kwargs)


def is_quantized(model: nn.Module) -> bool:
    has_quantizer = any(isinstance(module, Float8Quantizer) for module in model.modules())
    return has_quantizer or any(isinstance(parameter, Float8Tensor) for parameter in model.parameters())


def update_guards_(model: nn.Module) -> None:
    update_load_guards_(model)
    for module in model.modules():
        if any(base.__name__ == PRETRAINED_MODEL for base in type(module).__mro__):
            if is_quantized(module):
                vars(module).setdefault("save_pretrained", SaveGuard(module))
            elif isinstance(vars(module).get("save_pretrained"), SaveGuard):
                del module.save_pretrained
