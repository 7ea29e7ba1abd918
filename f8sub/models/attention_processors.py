"""Float8 attention in diffusers' modules.

diffusers' list of attention backends is closed, and half of its processors call SDPA without it. Pipelines replace
processors, and tell them by their class. So the module keeps its processor, and a torch function mode takes its SDPA.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _torch
from ..sdpa import note_dense, read_call
from . import attention_switch
from .subclasses import Mixin, mix_in_

# A processor computes attention without SDPA if its name has one of these parts, or is one of the older ones below.
_WITHOUT_SDPA = "XFormers", "Sliced", "LinearAttn", "Multiscale", "Natten"
_BEFORE_SDPA = "AttnProcessor", "AttnAddedKVProcessor", "CustomDiffusionAttnProcessor", "IPAdapterAttnProcessor"
_SDPA_BACKENDS = "native", "_native_cudnn", "_native_efficient", "_native_flash", "_native_math"


class SwitchedAttention(Mixin):
    """Saved models name this class."""

    def forward(self, *args: object, **options: object) -> object:
        if (min_tokens := attention_switch.min_tokens_of(self)) is None:
            return super().forward(*args, **options)
        mode = _TakingSdpa(min_tokens)
        with mode:
            out = super().forward(*args, **options)
        if not mode.has_met_sdpa:
            note_dense("its processor or attention backend does not call SDPA")
        return out


class _TakingSdpa(TorchFunctionMode):
    def __init__(self, min_tokens: int) -> None:
        super().__init__()
        self.min_tokens, self.has_met_sdpa = min_tokens, False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is F.scaled_dot_product_attention:
            self.has_met_sdpa = True
            if (out := _attend(self.min_tokens, *args, **(kwargs or {}))) is not None:  # type: ignore[arg-type]
                return out
        if func is Tensor.unflatten and torch.compiler.is_compiling():  # Dynamo cannot trace this method in a mode.
            func = torch.unflatten
        return func(*args, **(kwargs or {}))


def _attend(
    min_tokens: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    reason = attention_switch.why_left_alone(query, key, value, min_tokens)
    if reason is None and not all(type(m).__module__.startswith(("torch.", "f8sub.")) for m in _torch.function_modes()):
        reason = "another torch function mode, such as that of skip-layer guidance, waits for its SDPA"
    if reason is not None:
        note_dense(reason)
        return None
    return attention_switch.attend(read_call(query, key, value, attn_mask, is_causal, scale, enable_gqa), dropout_p)


def switch_(model: nn.Module, min_tokens: int) -> dict[nn.Module, str | None]:
    """For each attention module of diffusers' kind, None if it is now switched, and else why it is not."""
    reasons = {module: _refusal(module) for module in model.modules() if _has_processor(module)}
    for module, reason in reasons.items():
        attention_switch.set_min_tokens_(module, min_tokens if reason is None else None)
        if reason is None:
            _drop_leftover_forward_(module)
            mix_in_(module, SwitchedAttention)
    return reasons


def restore_(model: nn.Module) -> None:
    """A hook or a subclass that came later calls our forward, so it stays under those, and passes each call on."""
    for module in model.modules():
        if isinstance(module, SwitchedAttention) and not _is_wrapped(module) and "mixin" in vars(type(module)):
            _drop_leftover_forward_(module)
            module.__class__ = module.own_class  # type: ignore[assignment]


def _has_processor(module: nn.Module) -> bool:
    is_of_diffusers = any(base.__module__.startswith("diffusers.") for base in type(module).__mro__)
    return is_of_diffusers and callable(getattr(module, "processor", None))


def uses_sdpa(processor: type) -> bool:
    """A processor from elsewhere is taken to do so. If it does not, `verify` says that."""
    name = processor.__name__
    is_known = name in _BEFORE_SDPA or any(part in name for part in _WITHOUT_SDPA)
    return not (is_known and processor.__module__.startswith("diffusers."))


def _refusal(module: nn.Module) -> str | None:
    backend = getattr(module.processor, "_attention_backend", None)
    if not uses_sdpa(type(module.processor)):
        return f"its processor, {type(module.processor).__name__}, does not call SDPA"
    if backend is not None and backend not in _SDPA_BACKENDS:
        return f"its attention backend is {getattr(backend, 'value', backend)!r}; call reset_attention_backend() first"
    if _is_wrapped(module) and not isinstance(module, SwitchedAttention):
        return "a hook has replaced its forward; call quantize_attention_ before you enable offloading or caching"
    return None


def _is_wrapped(module: nn.Module) -> bool:
    return "forward" in vars(module) and getattr(module.forward, "__func__", None) is not type(module).forward


def _drop_leftover_forward_(module: nn.Module) -> None:
    """A hook that was removed leaves the bound method behind, which would hide the forward of another class."""
    if not _is_wrapped(module):
        vars(module).pop("forward", None)
