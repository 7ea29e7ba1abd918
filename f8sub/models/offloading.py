"""Telling whether a library holds a model's weights somewhere else than in its modules."""

from collections.abc import Collection

from torch import nn


def check_not_offloaded(model: nn.Module, layers: Collection[nn.Module], action: str) -> None:
    """Such hooks put their own copy of each weight back, or look it up by the parameter that we would replace."""
    for name, module in model.named_modules():
        hook, is_grouped = vars(module).get("_hf_hook"), bool(layers) and _has_offloaded_group(module)
        if any(getattr(part, "offload", None) is True for part in getattr(hook, "hooks", [hook])):
            way_out = "call accelerate.hooks.remove_hook_from_submodules(model) first, or use F8subConfig while loading"
        elif is_grouped:
            way_out = "enable group offloading afterwards"
        else:
            continue
        if is_grouped or not set(layers).isdisjoint(module.modules()):
            where = name or "the model"
            raise ValueError(f"Cannot {action} {where}, which is offloaded; {way_out}. The model is unchanged.")


def check_not_on_disk(model: nn.Module) -> None:
    """accelerate leaves meta tensors behind. diffusers leaves uninitialized memory, which would pass for weights."""
    for name, module in model.named_modules():
        if _group_has(module, "offload_to_disk_path"):
            raise ValueError(
                f"Cannot save {name or 'the model'}, which is offloaded to disk; save before you enable group "
                "offloading, or load the model again. Nothing was written."
            )


def _has_offloaded_group(module: nn.Module) -> bool:
    """Without a stream or a disk, diffusers moves whichever parameters it finds."""
    return _group_has(module, "stream") or _group_has(module, "offload_to_disk_path")


def _group_has(module: nn.Module, setting: str) -> bool:
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
    group = getattr(hooks.get("group_offloading"), "group", None)
    return group is not None and getattr(group, setting) is not None
