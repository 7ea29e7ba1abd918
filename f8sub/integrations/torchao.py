"""Lets torchao's `quantize_` and `config_from_dict` take f8sub's configs, and `copy_` take torchao's tensors."""

from collections.abc import Callable

import torch
from torch import nn
from torchao.core.config import ALLOWED_AO_MODULES
from torchao.quantization.transform_module import register_quantize_module_handler

from ..core import specs
from ..core.scheme import Float8Spec
from ..models.slots import ALREADY_QUANTIZED, slots_of, why_impossible
from ..quantization import config as configs
from ..quantization import selection
from ..quantization.config import CONFIGS, Config, F8subPair
from ..quantization.quantize import apply_
from ..quantization.torchao_tensors import as_ours
from ..tensor.dispatch import intercepts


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


@intercepts(torch.Tensor.copy_, torch.Tensor.module_load)
def _copy_(
    function: Callable[..., torch.Tensor], target: torch.Tensor, other: torch.Tensor, *args: bool, **options: bool
) -> torch.Tensor:
    """The dispatcher would offer this call to torchao's class, which copies only between its own tensors."""
    return function(target, as_ours(other), *args, **options)


for _config in CONFIGS:
    register_quantize_module_handler(_config)(_quantize_for_torchao)

# torchao writes a class's bare `__name__`, and looks it up in an unordered set of modules, where it has classes of
# these two names itself. So this module must not import them by name. Pickles and reprs go by `__qualname__`.
configs.Float8WeightOnlyConfig.__name__, specs.Float8MMConfig.__name__ = "F8subWeightOnlyConfig", "F8subMMConfig"
ALLOWED_AO_MODULES.add(__name__)


def __getattr__(name: str) -> type:
    """`config_from_dict` finds our classes here."""
    for kind in *CONFIGS, specs.Float8MMConfig, Float8Spec, F8subPair:
        if kind.__name__ == name:
            return kind
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
