"""A checkpoint's q, k and v scales, for vLLM's float8 cache."""

import re
import warnings

from torch import Tensor, nn
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from ...checkpoint.documents import CheckpointError
from ...checkpoint.layout import StoredModule
from ...checkpoint.values import read_parts
from ...core.scheme import ATTENTION_PARTS, is_plain

# vLLM knows the other spellings that `checkpoint.layout` does.
RENAMED_SCALES = {
    re.compile(r"\.([qkv])_proj\.output_scale$"): r".attn.\1_scale",
    re.compile(r"\.(?:q_proj|qkv_proj)\.q_scale$"): ".attn.q_scale",
    re.compile(r"\.prob_output_scale$"): ".attn.prob_scale",
}


class CacheScalesMethod(BaseKVCacheMethod):
    def create_weights(self, layer: nn.Module) -> None:
        super().create_weights(layer)
        for part in ATTENTION_PARTS:
            scale = layer.get_parameter(f"{part}_scale")
            scale.data = scale.data.float()  # vLLM makes it in the model's dtype, which would round the file's value.
            vars(scale)["weight_loader"] = _load_largest


def _load_largest(param: nn.Parameter, loaded_weight: Tensor) -> None:
    param.data.copy_(loaded_weight.float().max())


def check_scales(name: str, module: StoredModule) -> None:
    """Call this only for a float8 cache. Any other leaves the scales unused."""
    parts = read_parts(module)
    if not all(is_plain(part.spec) for part in parts.values()):
        raise CheckpointError(f"{name} has zero points, which vLLM's cache lacks; pass --kv-cache-dtype bfloat16")
    if any(part.scale is not None and part.scale.numel() > 1 for part in parts.values()):
        warnings.warn("The files have a cache scale for each head; all of a layer's take the largest", stacklevel=1)
