"""A transformers cache that stores keys and values as float8."""

import sys
from typing import Any

import torch
from torch import nn

from ...nn.cache_scales import Quantizers, TakesScales, stored_quantizers, update_hook_
from .cached_states import CachedStates

_import_error = None
try:
    from transformers import Cache, PreTrainedConfig
    from transformers.cache_utils import get_layer_types_and_kwargs

    from .cache_layer import Float8Layer, is_in_graph
except ImportError as error:  # `from f8sub import *` must work without it.
    Cache, _import_error = object, error  # type: ignore[assignment, misc]

_WINDOWS = {"full_attention": None, "sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


class Float8KVCache(TakesScales, Cache):
    """Keys and values as e4m3 codes, which SDPA reads in place. Pass it to a model as `past_key_values`.

    Each head of each token gets its own scale, unless the model has stored ones, from `calibrate_` or a checkpoint.

    Args:
        config: The model's config.
        max_cache_len: The most tokens that it will hold. With this it is allocated once, and works under
            torch.compile and in CUDA graphs. Without it, it grows.
    """

    def __init__(self, config: Any, max_cache_len: int | None = None) -> None:
        if _import_error is not None:
            message = "Float8KVCache needs transformers 5.17 or later: pip install -U transformers"
            raise ImportError(message) from _import_error
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"Float8KVCache takes a model's config, as in model.config; got a {type(config).__name__}")
        if max_cache_len is not None and (type(max_cache_len) is not int or max_cache_len < 1):
            raise ValueError(f"max_cache_len must be a positive int, or None to let it grow; got {max_cache_len!r}")
        decoder = config.get_text_config(decoder=True)
        kinds, _ = get_layer_types_and_kwargs(decoder)
        if trouble := _trouble_with(config, decoder, kinds):
            raise ValueError(f"Float8KVCache cannot serve {trouble}. Use one of transformers' own caches.")
        windows = [getattr(decoder, setting) if (setting := _WINDOWS[kind]) else None for kind in kinds]
        super().__init__(layers=[Float8Layer(max_cache_len, window) for window in windows])
        self.offered = None
        self._is_read_by_other_layers = bool(getattr(decoder, "num_kv_shared_layers", None))

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[CachedStates, CachedStates]:
        if layer_idx >= len(self.layers):
            raise ValueError(
                f"This Float8KVCache has {len(self.layers)} layers, and the model more; pass its own config"
            )
        layer, offered, self.offered = self.layers[layer_idx], self.offered, None
        quantizers = offered[1] if offered is not None and offered[0] in (layer_idx, None) else {}
        if offered is None and not torch.compiler.is_compiling():
            quantizers = _adopt(sys._getframe(1).f_locals.get("self"))
        if self._is_read_by_other_layers:  # Their queries would be rounded with this layer's scale.
            quantizers = {part: quantizer for part, quantizer in quantizers.items() if part != "q"}
        if layer_idx == 0 and isinstance(length := layer.get_seq_length(), torch.Tensor):  # A graph cannot raise.
            message = "This Float8KVCache is full. Give it a larger max_cache_len, or call reset()."
            torch._assert_async(length + key_states.shape[2] <= layer.max_length, message)
        return layer.update(key_states, value_states, quantizers)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """A model asks before it runs its layers, and generate asks outside its compiled step."""
        if not is_in_graph(self.layers[0].length):
            first, last = self.layers[0].get_seq_length(), self.layers[-1].get_seq_length()
            if first != last:
                way_out = f"Call crop({last}) to undo it" if last else "Call reset()"
                raise RuntimeError(
                    f"This Float8KVCache holds {first} tokens in its first layer and {last} in its last, as after a "
                    f"call of the model that failed half way. {way_out}, or make a new cache from this model's config."
                )
            for layer in self.layers:
                layer.settle()
        return super().get_mask_sizes(query_length, layer_idx)

    def crop(self, tokens_to_remove: int) -> None:
        for layer in self.layers:  # If one layer refuses, none may have changed.
            layer.length_after_crop(int(tokens_to_remove))
        super().crop(tokens_to_remove)

    @property
    def nbytes(self) -> int:
        """The memory that its codes and scales take, empty slots included."""
        return sum(part.nbytes for layer in self.layers for part in layer.cache)


def _trouble_with(config: Any, decoder: Any, kinds: list[str]) -> str | None:
    if config.is_encoder_decoder:
        return "an encoder-decoder model"
    if getattr(decoder, "kv_lora_rank", None):
        return "latent attention, which caches no keys and values"
    if others := sorted(set(kinds) - _WINDOWS.keys()):
        return f"layers of type {', '.join(others)}; it serves {', '.join(_WINDOWS)}"
    return None


def _adopt(caller: object) -> Quantizers:
    """A model that release 0.1 pickled has scales and no hook, and unpickling gives no chance to add one."""
    if not isinstance(caller, nn.Module) or not stored_quantizers(caller):
        return {}
    update_hook_(caller)
    return stored_quantizers(caller)
