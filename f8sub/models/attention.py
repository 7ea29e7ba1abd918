"""What f8sub knows of transformers' attention modules: how to tell one, and how to see its q, k and v."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..core.scheme import ATTENTION_PARTS
from ..nn.quantizer import quantizers_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

KEY_PROJECTIONS = ("k_proj", "v_proj", "qkv_proj", "kv_b_proj")
# These have the attributes of modules that call transformers' attention interface, but compute attention themselves.
# A class that took up the interface in a later release has the attribute that tells so.
LOOK_ALIKES = {"BarkSelfAttention": None, "DabDetrAttention": None, "FalconAttention": "scaling"}

_OBSERVING = "f8sub_observing_"
_awaited: set[nn.Module] = set()  # The modules under observation that have not yet called the attention function.


def is_attention(module: nn.Module) -> bool:
    """Whether it is named so, and has key projections or the attributes that transformers' attention functions need."""
    name = type(module).__name__
    if "attention" not in name.lower():
        return False
    if name in LOOK_ALIKES:
        return (marker := LOOK_ALIKES[name]) is not None and hasattr(module, marker)
    has_settings = hasattr(module, "config") and (hasattr(module, "is_causal") or hasattr(module, "scaling"))
    return has_settings or any(child in module._modules for child in KEY_PROJECTIONS)


def head_counts(attention: nn.Module) -> dict[str, int]:
    """The heads of q, k and v. The result is empty if the module has no config."""
    config = getattr(attention, "config", None)
    if config is not None and getattr(config, "is_heterogeneous", False) and hasattr(attention, "layer_idx"):
        config = config.per_layer_config[attention.layer_idx]
    queries = getattr(config, "num_attention_heads", None)
    shared = getattr(config, "num_key_value_heads", None) or queries
    return {"q": queries, "k": shared, "v": shared} if queries and shared else {}


def check_observable(name: str, attention: nn.Module) -> None:
    """Without a config, a module cannot choose an attention function. With one, only a call can tell if it does."""
    if not hasattr(getattr(attention, "config", None), "_attn_implementation_internal"):
        raise _unobservable(name)


def _unobservable(name: str) -> ValueError:
    return ValueError(
        f"{name} does not use transformers' attention interface, so q, k and v cannot be observed. Quantize the model "
        "without scales for this module. No scale was changed."
    )


@contextmanager
def observing_attention(modules: Mapping[str, nn.Module]) -> Iterator[None]:
    """Show the q, k and v of these modules to their quantizers, after RoPE and before heads are repeated."""
    with ExitStack() as stack:
        stack.callback(_awaited.difference_update, modules.values())
        _awaited.update(modules.values())
        for name, module in modules.items():
            check_observable(name, module)
            _observe_each_call(module, stack)
            stack.enter_context(module.register_forward_hook(functools.partial(_check_call, name)))
        yield


def _observe_each_call(module: nn.Module, stack: ExitStack) -> None:
    """The config names the observer only while the module runs, since a model also reads that name to make masks."""
    call = stack.enter_context(ExitStack())

    def enter(module: Any, args: tuple[object, ...]) -> None:
        if not str(chosen := module.config._attn_implementation_internal).startswith(_OBSERVING):
            call.enter_context(_implementation(module.config, _register_observer(chosen)))

    stack.enter_context(module.register_forward_pre_hook(enter))
    stack.enter_context(module.register_forward_hook(lambda *_: call.close(), always_call=True))


def _check_call(name: str, module: nn.Module, *_: object) -> None:
    if module in _awaited:
        raise _unobservable(name)


@contextmanager
def _implementation(config: "PreTrainedConfig", name: str | None) -> Iterator[None]:
    """Switch one config alone. `set_attn_implementation` would also switch others, such as a vision tower's."""
    before, config._attn_implementation_internal = config._attn_implementation_internal, name
    try:
        yield
    finally:
        config._attn_implementation_internal = before


def _register_observer(chosen: str | None) -> str:
    """Register an implementation that observes and then attends as the chosen one does."""
    from transformers import AttentionInterface

    name = f"{_OBSERVING}{chosen}"
    AttentionInterface.register(name, functools.partial(_observe_and_attend, chosen))
    return name


def _observe_and_attend(chosen: str | None, module: Any, *tensors: torch.Tensor, **options: object) -> object:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    _awaited.discard(module)
    quantizers = quantizers_of(module)
    for part, states in zip(ATTENTION_PARTS, tensors, strict=False):
        if part in quantizers and (observe := quantizers[part].observe) is not None:
            observe(states.transpose(0, 1).flatten(1))
    with _implementation(module.config, chosen):  # Flash attention picks its kernel by the name.
        return ALL_ATTENTION_FUNCTIONS.get_interface(chosen or "eager", _eager)(module, *tensors, **options)


def _eager(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    **options: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each model keeps its eager function out of transformers' table. This one has the features of them all."""
    key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    for bias in position_bias, attention_mask:
        scores = scores if bias is None else scores + bias
    sinks = options.get("sinks") if s_aux is None else s_aux.reshape(-1, 1, 1)
    if sinks is not None:  # A sink takes weight, and has no value.
        scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(value.dtype)
    return (weights @ value).transpose(1, 2).contiguous(), weights
