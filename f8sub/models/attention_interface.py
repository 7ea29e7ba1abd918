"""Float8 attention as one of transformers' attention implementations. It is SDPA for each call that it leaves dense."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from ..sdpa import note_dense, read_call
from . import attention_masks, attention_switch
from .attention import is_attention
from .reading import config_of
from .sdpa_readers import may_ask_for_sdpa
from .tables import PRETRAINED_MODEL

IMPLEMENTATION = "f8sub_sdpa"  # Saved models name it.

# What the kernels lack, by the attribute of a module that has it, and by the option of a call.
_SOFT_CAP, _SINKS, _BIAS = "it caps its scores", "it has sinks", "it adds a position bias to its scores"
_LACKING_ATTRIBUTES = {"attn_logit_softcapping": _SOFT_CAP, "sinks": _SINKS, "has_relative_attention_bias": _BIAS}
_LACKING_OPTIONS = {"softcap": _SOFT_CAP, "s_aux": _SINKS, "sinks": _SINKS, "position_bias": _BIAS}


def plain_name(implementation: str) -> str:
    return "sdpa" if implementation == IMPLEMENTATION else implementation


def min_tokens_of(attention: nn.Module) -> int | None:
    """None unless the module is switched, and `set_attn_implementation` has not chosen otherwise since."""
    min_tokens = attention_switch.min_tokens_of(attention)
    return min_tokens if min_tokens is not None and _implementation_of(attention) == IMPLEMENTATION else None


def attend(
    attention: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    is_causal: bool | None = None,
    dropout: float = 0.0,
    lacking: str | None = None,
) -> Tensor | None:
    """What transformers' SDPA gives, as [batch, tokens, heads, size]. None leaves the call to that."""
    if (min_tokens := min_tokens_of(attention)) is None:
        return None
    if (reason := attention_switch.why_left_alone(query, key, value, min_tokens) or lacking) is not None:
        note_dense(reason)
        return None
    queries, keys = query.shape[2], key.shape[2]
    if mask is None:
        diagonal = 0 if (getattr(attention, "is_causal", True) if is_causal is None else is_causal) else None
    else:
        mask, diagonal = attention_masks.parts_of(mask, queries, keys)
    if diagonal is not None and (end := queries + diagonal) < keys:  # The rest of a static cache is empty.
        key, value, mask = key[:, :, :end], value[:, :, :end], None if mask is None else mask[..., :end]
    call = read_call(query, key, value, mask, False, scale, enable_gqa=True)._replace(diagonal=diagonal)
    out = attention_switch.attend(call, dropout)
    return None if out is None else out.transpose(1, 2).contiguous()


def _attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: object,
) -> tuple[Tensor, Tensor | None]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    lacking = [reason for name, reason in _lacking_options() if options.get(name) is not None]
    if not is_sdpa_stock():
        lacking = ['another function is registered as transformers\' "sdpa"']
    out = attend(module, query, key, value, attention_mask, scaling, is_causal, dropout, *lacking[:1])
    if out is not None:
        return out, None
    options |= {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
    return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, attention_mask, **options)


def is_sdpa_stock() -> bool:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward


@torch.compiler.assume_constant_result
def _lacking_options() -> tuple[tuple[str, str], ...]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return _lacking_options_of(sdpa_attention_forward)


@functools.cache
def _lacking_options_of(sdpa: Callable[..., object]) -> tuple[tuple[str, str], ...]:
    """Each with its reason. A later release's SDPA may take one that we do not know."""
    named = {name: f"it has the option {name}" for name in inspect.signature(sdpa).parameters}
    return tuple((named | _LACKING_OPTIONS).items())


class Registration:
    """A module keeps one while its config names our implementation, so that unpickling it registers the name too."""

    def __init__(self) -> None:
        from transformers import AttentionInterface, AttentionMaskInterface

        AttentionInterface.register(IMPLEMENTATION, _attention_function)
        AttentionMaskInterface.register(IMPLEMENTATION, attention_masks.make_mask)

    def __reduce__(self) -> tuple[object, ...]:
        return Registration, ()


def switch_(model: nn.Module, min_tokens: int) -> dict[nn.Module, str | None]:
    """For each attention module of transformers' kind, None if it is now switched, and else why it is not."""
    owners = dict(_attentions(model, None))
    readers = _configs_that_are_asked(model) if owners else set()
    reasons = {module: _refusal(module, owner, readers, min_tokens) for module, owner in owners.items()}
    for module, reason in reasons.items():
        attention_switch.set_min_tokens_(module, min_tokens if reason is None else None)
    switched = [module for module, reason in reasons.items() if reason is None]
    holders = [holder for module in switched for holder in (module, owners[module]) if holder is not None]
    _rename_(model, [holder for holder in holders if id(holder.config) not in readers], "sdpa", IMPLEMENTATION)
    return reasons


def restore_(model: nn.Module) -> None:
    """A part of a model keeps the name, which it shares with the other parts. It means plain SDPA there."""
    parts = [part for module in model.modules() if _is_pretrained(module) for part in module.modules()]
    _rename_(model, [part for part in parts if _implementation_of(part)], IMPLEMENTATION, "sdpa")


def _attentions(module: nn.Module, owner: nn.Module | None) -> Iterator[tuple[nn.Module, nn.Module | None]]:
    """Each innermost attention module, with the nearest of transformers' models around it, which makes its masks."""
    owner = module if _is_pretrained(module) else owner
    inner = [found for child in module.children() for found in _attentions(child, owner)]
    yield from inner
    if not inner and is_attention(module) and hasattr(vars(module).get("config"), "_attn_implementation"):
        yield module, owner


def _is_pretrained(module: nn.Module) -> bool:
    return any(base.__name__ == PRETRAINED_MODEL for base in type(module).__mro__)


def _implementation_of(module: nn.Module) -> str | None:
    return getattr(vars(module).get("config"), "_attn_implementation", None)


def _configs_that_are_asked(model: nn.Module) -> set[int]:
    """The ids of those in and below each module whose code may ask for "sdpa"."""
    parts = (part for module in model.modules() if may_ask_for_sdpa(module) for part in module.modules())
    return {id(part.config) for part in parts if _implementation_of(part)}


def _refusal(attention: nn.Module, owner: nn.Module | None, readers: Collection[int], min_tokens: int) -> str | None:
    settings, implementation = vars(attention) | attention._parameters, _implementation_of(attention)
    if owner is None and implementation != IMPLEMENTATION:
        return "the model that makes its masks was not given; pass the whole model"
    if owner is not None and not owner._can_set_attn_implementation():  # type: ignore[operator]
        return "its model does not use transformers' attention interface"
    for name, reason in _LACKING_ATTRIBUTES.items():
        if settings.get(name) is not None:
            return f"{reason}, which the kernels cannot"
    if implementation not in ("sdpa", IMPLEMENTATION):
        return f'its implementation is {implementation!r}; call model.set_attn_implementation("sdpa") first'
    if id(attention.config) in readers:
        return 'the code of its model asks for "sdpa" by name, or has no source that shows otherwise'
    if isinstance(window := _window_of(attention), int) and 0 < window < min_tokens:
        return f"its sliding window of {window} tokens is shorter than min_tokens"
    return None


def _window_of(attention: nn.Module) -> object:
    """Only the report depends on this. What a call sees is always decided by its mask."""
    config = vars(attention.config)
    return vars(attention).get("sliding_window", None if config.get("layer_types") else config.get("sliding_window"))


def _rename_(model: nn.Module, holders: Collection[nn.Module], old: str, new: str) -> None:
    """Change the implementation in these modules' configs. Other models may share those, so this one gets copies."""
    holders = [holder for holder in holders if _implementation_of(holder) == old]
    if holders:
        _copy_configs_(model)
    for holder in holders:
        config_of(holder)._attn_implementation_internal = new  # The public setter would also switch a vision tower.
    for module in model.modules():
        if _implementation_of(module) == IMPLEMENTATION:
            vars(module)["f8sub_registration"] = Registration()
        else:
            vars(module).pop("f8sub_registration", None)


def _copy_configs_(model: nn.Module) -> None:
    from transformers import PreTrainedConfig

    held = [(vars(module), key, value) for module in model.modules() for key, value in vars(module).items()]
    held = [place for place in held if isinstance(place[2], PreTrainedConfig)]
    kept = (vars(config).get("quantization_config") for _, _, config in held)  # The model's quantizer holds it too.
    copies: dict[int, object] = {id(value): value for value in kept}
    for attributes, key, config in held:
        attributes[key] = copy.deepcopy(config, copies)
