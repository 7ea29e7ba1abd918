"""An attention module that `quantize_attention_` switched: its long calls run in float8, and the others as before."""

from torch import Tensor, nn

from ..sdpa import Call, check_inference, in_float8, is_plain, note_dense, why_dense

_MIN_TOKENS = "f8sub_min_tokens"  # Saved models name this attribute.


def min_tokens_of(module: nn.Module) -> int | None:
    """None unless the module is switched."""
    return getattr(module, _MIN_TOKENS, None)


def set_min_tokens_(module: nn.Module, min_tokens: int | None) -> None:
    if min_tokens is None:
        vars(module).pop(_MIN_TOKENS, None)
    else:
        vars(module)[_MIN_TOKENS] = min_tokens


def why_too_short(queries: int, keys: int, min_tokens: int) -> str | None:
    """The casts take time for each token, and float8 gains for each pair of a query and a key. So both must be many."""
    if queries == 1:
        return "it has a single query"
    return "it has fewer than min_tokens queries or keys" if queries < min_tokens or keys < min_tokens else None


def why_left_alone(query: Tensor, key: Tensor, value: Tensor, min_tokens: int) -> str | None:
    """Why a model's call is not even read."""
    if not (is_plain(query) and is_plain(key) and is_plain(value)) or query.is_nested:
        return "its operands are in a float8 cache, sharded, nested, or another library's kind of tensor"
    return why_too_short(query.shape[-2], key.shape[-2], min_tokens)


def attend(call: Call, dropout_p: float) -> Tensor | None:
    """None leaves the call to the model's own attention."""
    if (reason := why_dense(call)) is not None:
        note_dense(reason)
        return None
    check_inference(call, dropout_p)
    return in_float8(call)
