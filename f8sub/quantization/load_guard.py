"""Stops a `load_state_dict` that a float8 weight would refuse, before it has overwritten anything.

torch goes on past a tensor that it cannot copy, and raises only when it has loaded all the others.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from ..models.slots import local_part
from ..tensor import Float8Tensor
from ..tensor.writes import check_values, check_write
from . import torchao_tensors


def check_state_dict(
    module: nn.Module, state: dict[str, torch.Tensor], prefix: str, metadata: Mapping[str, object], *_: object
) -> None:
    """Saved models name this hook."""
    from_torchao = torchao_tensors.translate_(state, prefix)
    is_copied = not metadata.get("assign_to_params_buffers")
    for name, weight in float8_tensors(module):
        if not isinstance(source := state.get(prefix + name), torch.Tensor):
            continue
        try:
            check_values(source)
            if is_copied and isinstance(weight, Float8Tensor) and isinstance(source, Float8Tensor):
                check_write(weight, source)
        except ValueError as refusal:
            raise RuntimeError(f"Cannot load {prefix + name}. {refusal}") from refusal  # As torch's own errors are.
    torchao_tensors.adopt_(module, state, prefix, from_torchao)


def float8_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    named = itertools.chain(module.named_parameters(remove_duplicate=False), module.named_buffers())
    return ((name, tensor) for name, tensor in named if isinstance(local_part(tensor), Float8Tensor))


def update_load_guards_(model: nn.Module) -> None:
    """Any module above a float8 weight may be the one that is asked to load."""
    for module in model.modules():
        set_load_hook_(module, check_state_dict, any(True for _ in float8_tensors(module)))


def set_load_hook_(module: nn.Module, hook: Callable[..., None], is_needed: bool) -> None:
    hooks = module._load_state_dict_pre_hooks
    for key in [key for key, held in hooks.items() if getattr(held, "hook", None) is hook]:
        del hooks[key]
    if is_needed:
        module.register_load_state_dict_pre_hook(hook)
