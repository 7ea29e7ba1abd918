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


def _has_offloaded_group(module: nn.Module) -> bool:
    """Without a stream or a disk, diffusers moves whichever parameters it finds."""
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
    group = getattr(hooks.get("group_offloading"), "group", None)
    return group is not None and (group.stream is not None or group.offload_to_disk_path is not None)
