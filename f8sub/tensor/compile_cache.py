"""Makes a DTensor's float8 shard part of the key of torch.compile's cache on disk.

torch keys a DTensor by its placements alone, but a graph has its shard's grid built in. A rank would silently run the
graph that another rank, or a model with another config, left in the cache. Other DTensors keep their keys.
"""

from torch.distributed.tensor import DTensor

from .float8_tensor import Float8Tensor

if hasattr(DTensor, "_stable_hash_for_caching"):  # Without it, torch pickles the DTensor, shard included.
    _torch_key = DTensor._stable_hash_for_caching

    def _key(tensor: DTensor) -> str:
        local = tensor._local_tensor
        return _torch_key(tensor) + (local._stable_hash_for_caching() if isinstance(local, Float8Tensor) else "")

    DTensor._stable_hash_for_caching = _key  # type: ignore[method-assign,assignment]
