"""A layer of a Float8KVCache that also has a recurrent state, as in Falcon-H1 and Zamba2."""

import torch
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from .cache_layer import Float8Layer


class Float8HybridLayer(Float8Layer, LinearAttentionLayer):
    """Keys and values are float8. The recurrent state is transformers' own."""

    device: torch.device = None  # type: ignore[assignment]  # The recurrent half sets it, so it is no property here.

    def __init__(self, max_length: int | None, window: int | None, number_of_states: int) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)
        Float8Layer.__init__(self, max_length, window)

    def lazy_initialization(self, *keys_and_values: torch.Tensor, **states: object) -> None:  # type: ignore[override]
        """Both halves call this: attention by position, and the recurrent state by keyword."""
        if keys_and_values:
            self.device = keys_and_values[0].device
            Float8Layer.lazy_initialization(self, *keys_and_values)
        else:
            LinearAttentionLayer.lazy_initialization(self, **states)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        Float8Layer.reset(self)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        Float8Layer.reorder_cache(self, beam_idx)

    def activate_past_recording(self, **options: int) -> None:  # type: ignore[override]
        LinearAttentionLayer.activate_past_recording(self, **options)
        Float8Layer.activate_past_recording(self)

    @property
    def is_croppable(self) -> bool:  # type: ignore[override]
        return super(CacheLayerMixin, self).is_croppable  # As the recurrent half says.

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        Float8Layer.crop(self, tokens_to_remove)
