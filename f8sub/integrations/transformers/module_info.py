"""A transformers model's modules, as the writer needs to know them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...checkpoint.other_readers import ModuleInfo
from ...core.scheme import Float8Spec
from ...models.attention import is_attention
from ...models.slots import slots_of
from .expert_names import Stack, stacks_of


def describe(
    model: Any,
    specs: Mapping[str, Mapping[str, Float8Spec]],
    dense_shapes: Mapping[str, Sequence[int]],
    experts: Mapping[str, Stack],
) -> list[ModuleInfo]:
    """`specs` are by module, and `dense_shapes` by the names of the other tensors in the files.

    `experts` has the stack of each layer that is a part of one. Such a layer is in `specs` too, by its name there.
    """
    described = {}
    for name, module in model.named_modules():
        if is_attention(module):
            trouble = _trouble_with_attention(module, model.config)
            described[name] = ModuleInfo(name, type(module).__name__, specs.get(name, {}), refusal=trouble)
        for slot in slots_of(module, name):
            if slot.attribute == "weight" and not slot.is_experts:
                kind = "Embedding" if slot.is_embedding else "Conv1D" if slot.is_transposed else "Linear"
                trouble = "gives wrong results for Conv1D layers" if slot.is_transposed else None
                described[name] = ModuleInfo(name, kind, specs.get(name, {}), slot.shape, trouble)
    for name, stack in experts.items():
        described[name] = ModuleInfo(
            name, "Linear", specs[name], stack.layer_shape, _trouble_with_experts(stack, specs[name]["weight"])
        )
    # To a server, routers and dense experts are linear layers too, and it must be told to leave them.
    for key, shape in sorted(dense_shapes.items()):
        name = key.removesuffix(".weight")
        if name != key and len(shape) == 2 and "embed" not in name:
            described.setdefault(name, ModuleInfo(name, "Linear", {}, shape))
    float8_stacks = {stack.key for stack in experts.values()}
    for key, stack in stacks_of(model).items():
        if stack.converter is None and key not in float8_stacks:  # The files hold it whole, and a server asks for one.
            for name in stack.names(stack.slot.module_name)[0]:
                described.setdefault(name, ModuleInfo(name, "Linear", {}, stack.layer_shape))
    return list(described.values())


def _trouble_with_experts(stack: Stack, weight: Float8Spec) -> str | None:
    """transformers dequantizes experts by a plain multiplication, on their way into a stack."""
    if stack.converter is None:
        return "in transformers cannot load this model's experts one by one"
    return None if weight.strategy in ("tensor", "channel") else "in transformers cannot load experts in blocks"


def _trouble_with_attention(attention: Any, config: Any) -> str | None:
    """compressed-tensors applies k and v scales to what a decoder caches. Latent attention caches something else."""
    is_plain = hasattr(attention, "k_proj") or hasattr(attention, "qkv_proj")
    if is_plain and not config.is_encoder_decoder:
        return None
    return "cannot apply q, k and v scales to this kind of attention"
