"""Lets torchao's own `quantize_` take f8sub's configs."""

from torch import nn
from torchao.quantization.transform_module import register_quantize_module_handler

from ..models.slots import ALREADY_QUANTIZED, slots_of, why_impossible
from ..quantization import selection
from ..quantization.config import CONFIGS, Config
from ..quantization.quantize import apply_


def _quantize_for_torchao(module: nn.Module, config: Config, *, parameter_name: str | None = None) -> nn.Module:
    """torchao's `quantize_` calls this for each module that its filter takes, and looks no further inside."""
    slots = slots_of(module, "")
    if config.targets is not None or config.ignore or getattr(config, "attention", None):
        raise ValueError(
            "torchao's quantize_ shows one layer at a time; for targets, ignore and attention, use f8sub's"
        )
    if not slots:
        raise ValueError(f"f8sub cannot quantize a {type(module).__name__}; leave it out with filter_fn")
    if parameter_name is not None:  # A pattern in a FqnToConfig also matches biases, which stay dense.
        slots = [slot for slot in slots if slot.attribute == parameter_name]
    elif isinstance(module, nn.MultiheadAttention):
        slots += slots_of(module.out_proj, "out_proj")
    for slot in slots:
        if (reason := why_impossible(slot)) not in (None, ALREADY_QUANTIZED):
            raise ValueError(f"f8sub cannot quantize {slot.name}: {reason}; leave it out with filter_fn")
    slots = [slot for slot in slots if not slot.is_quantized or selection.applies_again(config, slot)]
    apply_(module, config, selection.Selection(slots, {}, None, {}))
    return module


for _config in CONFIGS:
    register_quantize_module_handler(_config)(_quantize_for_torchao)
