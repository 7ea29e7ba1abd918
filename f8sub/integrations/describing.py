"""A transformers model's modules, as the writer needs to know them."""

from collections.abc import Mapping, Sequence
from typing import Any

from .. import layers
from ..checkpoint.writer import Described
from ..scheme import Float8Spec


def describe(
    model: Any, specs: Mapping[str, Mapping[str, Float8Spec]], dense_shapes: Mapping[str, Sequence[int]]
) -> list[Described]:
    """`specs` are by module, and `dense_shapes` by the names of the other tensors in the files."""
    described = {}
    for name, module in model.named_modules():
        if layers.is_attention(module):
            trouble = _trouble_with_attention(module, model.config)
            described[name] = Described(name, type(module).__name__, specs.get(name, {}), trouble=trouble)
        for slot in layers.slots_of(module, name):
            if slot.attribute == "weight":
                kind = "Embedding" if slot.is_embedding else "Conv1D" if slot.is_transposed else "Linear"
                trouble = "gives wrong results for Conv1D layers" if slot.is_transposed else None
                described[name] = Described(name, kind, specs.get(name, {}), slot.shape, trouble)
    # To a server, routers and experts are linear layers too, and it must be told that they are dense.
    for key, shape in sorted(dense_shapes.items()):
        name = key.removesuffix(".weight")
        if name != key and len(shape) == 2 and "embed" not in name:
            described.setdefault(name, Described(name, "Linear", {}, shape))
    return list(described.values())


def _trouble_with_attention(attention: Any, config: Any) -> str | None:
    """compressed-tensors applies k and v scales to what a decoder caches. Latent attention caches something else."""
    is_plain = hasattr(attention, "k_proj") or hasattr(attention, "qkv_proj")
    if is_plain and not config.is_encoder_decoder:
        return None
    return "cannot apply q, k and v scales to this kind of attention"
