"""Switching a model's attention to float8, and back."""

from dataclasses import dataclass

from torch import nn

from ..models import attention_interface, attention_processors
from ..models.attention_switch import set_min_tokens_
from ..models.slots import check_model
from .report import grouped_names, grouped_notes

MIN_TOKENS = 4096  # With fewer queries or keys, the casts cost more than float8 gains.

_LIBRARIES = attention_interface, attention_processors
_NO_HOOK = "it uses neither transformers' attention interface nor a processor of diffusers; call float8_attention in it"


@dataclass(frozen=True, repr=False)
class AttentionReport:
    """Print it for a summary.

    Attributes:
        switched: The names of the attention modules whose long calls now run in float8.
        skipped: The reason for each other attention module, by name.
        min_tokens: How many queries, and how many keys, make a call long.
    """

    switched: list[str]
    skipped: dict[str, str]
    min_tokens: int

    def __repr__(self) -> str:
        lines = [
            f"Switched {len(self.switched)} of {len(self.switched) + len(self.skipped)} attention modules to float8, "
            f"from {self.min_tokens} queries and keys"
        ]
        lines += [f"  switched {names}" for names in grouped_names(self.switched)]
        return "\n".join(lines + grouped_notes("skipped", self.skipped))


def quantize_attention_(model: nn.Module, min_tokens: int = MIN_TOKENS, *, enabled: bool = True) -> AttentionReport:
    """Switch, in place, the attention of a transformers or diffusers model to `float8_attention`. No weight changes.

    A call with fewer than `min_tokens` queries or keys stays dense, and so does one that the kernels cannot compute.
    `enabled=False` switches back.
    """
    check_model(model)
    if not isinstance(min_tokens, int) or isinstance(min_tokens, bool) or min_tokens < 0:
        raise ValueError(f"min_tokens must be an int ≥ 0; got {min_tokens!r}. To switch back, pass enabled=False.")
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False; got {enabled!r}")
    if not enabled:
        restore_attention_(model)
        return AttentionReport([], {}, min_tokens)
    reasons = {module: why for library in _LIBRARIES for module, why in library.switch_(model, min_tokens).items()}
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    reasons |= {module: _NO_HOOK for module in names if _is_other_attention(module, reasons)}
    switched = [name for module, name in names.items() if module in reasons and reasons[module] is None]
    skipped = {name: why for module, name in names.items() if (why := reasons.get(module)) is not None}
    return AttentionReport(switched, skipped, min_tokens)


def restore_attention_(model: nn.Module) -> None:
    for module in model.modules():
        set_min_tokens_(module, None)
    for library in _LIBRARIES:
        library.restore_(model)


def _is_other_attention(module: nn.Module, known: dict[nn.Module, str | None]) -> bool:
    """Whether its name says so, and it is not merely around an attention module."""

    def is_named_so(part: nn.Module) -> bool:
        return type(part).__name__.endswith(("Attention", "AttentionBlock", "AttnBlock"))

    inner = (part for part in module.modules() if part is not module)
    return is_named_so(module) and module not in known and not any(part in known or is_named_so(part) for part in inner)
