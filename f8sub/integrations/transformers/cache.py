"""A transformers cache that stores keys and values as float8."""

import torch

from ... import _torch
from ...nn.quantizer import Quantizers, TakesScales
from .cached_states import CachedStates

_import_error = None
try:
    from transformers import Cache, PreTrainedConfig, cache_utils

    from .cache_layer import Float8Layer, is_in_graph
    from .hybrid_layer import Float8HybridLayer
except ImportError as error:  # `from f8sub import *` must work without it.
    Cache, _import_error = object, error  # type: ignore[assignment, misc]

# Each type of layer that has keys and values, and the setting that holds its window.
_WINDOWS = {"full_attention": None, "sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_WINDOWS |= {"hybrid": None, "hybrid_sliding": "sliding_window"}
_RECURRENT = ("linear_attention", "conv", "hybrid", "hybrid_sliding")
_STATELESS = ("dummy", "mlp", "moe")  # Such a layer reads another's keys and values, or has no attention.


class Float8KVCache(TakesScales, Cache):
    """Keys and values as e4m3 codes, which SDPA reads in place. Pass it to a model as `past_key_values`.

    Each head of each token gets its own scale, unless the model has stored ones, from `calibrate_` or a checkpoint.
    The recurrent layers of a hybrid model keep transformers' own state.

    Args:
        config: The model's config.
        max_cache_len: The most tokens that it will hold. With this it is allocated once, and works under
            torch.compile and in CUDA graphs. Without it, it grows.
    """

    def __init__(self, config: "PreTrainedConfig", max_cache_len: int | None = None) -> None:
        if _import_error is not None:
            message = "Float8KVCache needs transformers 5.17 or later: pip install -U transformers"
            raise ImportError(message) from _import_error
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"Float8KVCache takes a model's config, as in model.config; got a {type(config).__name__}")
        if max_cache_len is not None and (type(max_cache_len) is not int or max_cache_len < 1):
            raise ValueError(f"max_cache_len must be a positive int, or None to let it grow; got {max_cache_len!r}")
        decoder = config.get_text_config(decoder=True)
        kinds, _ = cache_utils.get_layer_types_and_kwargs(decoder)
        if reason := _why_unsupported(config, decoder, kinds):
            raise ValueError(f"Float8KVCache cannot serve {reason}. Use one of transformers' own caches.")
        super().__init__(layers=[_new_layer(decoder, index, kind, max_cache_len) for index, kind in enumerate(kinds)])
        modes = getattr(decoder, "kv_sharing_modes", None) or ()
        self._is_read_by_other_layers = "reuse" in modes or bool(getattr(decoder, "num_kv_shared_layers", None))

    def with_scales(self, layer_idx: int | None, quantizers: Quantizers) -> TakesScales:
        if self._is_read_by_other_layers:  # Their queries would be rounded with this layer's scale.
            quantizers = {part: quantizer for part, quantizer in quantizers.items() if part != "q"}
        return _ScaledCache(self, layer_idx, quantizers)

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: object,
        quantizers: Quantizers | None = None,
        **kwargs: object,
    ) -> tuple[CachedStates, CachedStates]:
        if layer_idx >= len(self.layers):
            raise ValueError(
                f"This Float8KVCache has {len(self.layers)} layers, and the model more; pass its own config"
            )
        layer = self.layers[layer_idx]
        if not isinstance(layer, Float8Layer):
            raise ValueError(f"Layer {layer_idx} of this Float8KVCache has no keys; make it from this model's config")
        # A graph cannot raise.
        if layer is self._first_layer and isinstance(length := layer.get_seq_length(), torch.Tensor):
            message = "This Float8KVCache is full. Give it a larger max_cache_len, or call reset()."
            _torch.assert_async(length + key_states.shape[2] <= (layer.max_length or 0), message)
        return layer.update(key_states, value_states, quantizers)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """A layer without keys and values goes by the first that has them."""
        has_keys = layer_idx >= len(self.layers) or isinstance(self.layers[layer_idx], Float8Layer)
        return super().get_seq_length(layer_idx) if has_keys else self._first_layer.get_seq_length()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """A model calls this before its layers run, and `generate` does so outside its compiled step."""
        layers = self._float8_layers
        if not is_in_graph(layers[0].length):
            first, last = layers[0].get_seq_length(), layers[-1].get_seq_length()
            if first != last:
                way_out = f"Call crop({last}) to undo it" if last and not self._recurrent_layers else "Call reset()"
                raise RuntimeError(
                    f"This Float8KVCache holds {first} tokens in its first layer and {last} in its last, as after a "
                    f"call of the model that failed half way. {way_out}, or make a new cache from this model's config."
                )
            for layer in layers:
                layer.settle()
        return super().get_mask_sizes(query_length, layer_idx)

    def crop(self, tokens_to_remove: int) -> None:
        for layer in self._float8_layers:  # If one layer refuses, none may have changed.
            layer.length_after_crop(int(tokens_to_remove))
        if not (recurrent := self._recurrent_layers):
            return super().crop(tokens_to_remove)
        removed = self.get_seq_length() - self._first_layer.length_after_crop(int(tokens_to_remove))
        if removed and not all(_can_roll_back(layer, removed) for layer in recurrent):
            raise RuntimeError(
                f"Cannot crop {removed} tokens: a recurrent layer has not kept its state from before them. Go back to "
                "a copy.deepcopy of the cache, or call reset()."
            )
        for layer in self.layers:
            if layer in recurrent and layer.record_past:
                layer.crop(-removed)
            elif isinstance(layer, Float8Layer):
                Float8Layer.crop(layer, -removed)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """transformers' recurrent layers have no such method, but they can be reordered to any size."""
        if self._first_layer.is_initialized:
            self.reorder_cache(torch.arange(self.batch_size, device="cpu")[torch.as_tensor(indices, device="cpu")])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._first_layer.is_initialized:
            self.reorder_cache(torch.arange(self.batch_size, device="cpu").repeat_interleave(repeats))

    @property
    def nbytes(self) -> int:
        """The memory that its codes and scales take, empty slots included. Recurrent states are not counted."""
        return sum(part.nbytes for layer in self._float8_layers for part in layer.cache)

    @property
    def _float8_layers(self) -> "list[Float8Layer]":
        return [layer for layer in self.layers if isinstance(layer, Float8Layer)]

    @property
    def _first_layer(self) -> "Float8Layer":
        return next(layer for layer in self.layers if isinstance(layer, Float8Layer))

    @property
    def _recurrent_layers(self) -> "list[cache_utils.LinearAttentionLayer]":
        """Those that hold a state. Older releases give the same class to a layer that is only an MLP."""
        layers = (layer for layer in self.layers if isinstance(layer, cache_utils.LinearAttentionLayer))
        return [layer for layer in layers if any(layer.has_previous_state.values())]


class _ScaledCache(TakesScales):
    """A Float8KVCache as one call of an attention module with static scales sees it."""

    def __init__(self, cache: Float8KVCache, layer_idx: int | None, quantizers: Quantizers) -> None:
        self._cache, self._layer_idx, self._quantizers = cache, layer_idx, quantizers

    def with_scales(self, layer_idx: int | None, quantizers: Quantizers) -> TakesScales:
        return self._cache.with_scales(layer_idx, quantizers)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: object, **kwargs: object
    ) -> tuple[CachedStates, CachedStates]:
        quantizers = self._quantizers if self._layer_idx in (layer_idx, None) else {}
        return self._cache.update(key_states, value_states, layer_idx, *args, quantizers=quantizers, **kwargs)

    def __getattr__(self, name: str) -> object:
        if name == "_cache":  # A copy is asked for attributes before it has any.
            raise AttributeError(name)
        return getattr(self._cache, name)


def _why_unsupported(config: "PreTrainedConfig", decoder: "PreTrainedConfig", kinds: list[str]) -> str | None:
    if config.is_encoder_decoder:
        return "an encoder-decoder model"
    if getattr(decoder, "kv_lora_rank", None):
        return "latent attention, which caches no keys and values"
    if others := sorted(set(kinds) - {*_WINDOWS, *_RECURRENT, *_STATELESS}):
        return f"layers of type {', '.join(others)}; it serves {', '.join(sorted({*_WINDOWS, *_RECURRENT}))}"
    if _WINDOWS.keys().isdisjoint(kinds):
        return "a model in which no layer has keys and values of its own"
    return None


def _new_layer(decoder: "PreTrainedConfig", index: int, kind: str, max_length: int | None) -> object:
    own = decoder.per_layer_config[index]
    states = getattr(own, "number_of_conv_states", 1)
    if kind not in _WINDOWS:
        return cache_utils.DYNAMIC_LAYER_TYPE_MAPPING[kind](number_of_states=states)
    window = getattr(own, setting) if (setting := _WINDOWS[kind]) else None
    return Float8HybridLayer(max_length, window, states) if kind in _RECURRENT else Float8Layer(max_length, window)


def _can_roll_back(layer: "cache_utils.LinearAttentionLayer", tokens: int) -> bool:
    """transformers' own `crop` would fail half way, or in older releases leave the recurrent state as it is."""
    history = getattr(layer, "recurrent_states_history", {})
    return layer.record_past and all(
        len(history.get(index, ())) >= tokens
        for index, is_held in layer.is_recurrent_states_initialized.items()
        if is_held
    )
