"""A diffusers model from its folder, a tensor at a time."""

import os
from typing import TYPE_CHECKING

import torch
from torch import nn

from ...checkpoint.folders import Access, PathOrId, locate
from ...checkpoint.reader import Folder
from ...checkpoint.tensor_files import Stored
from ...core.specs import Float8MMConfig, checked_mm_config
from ...models.slots import WeightSlot
from ...quantization import selection
from ...quantization.config import Config
from ...quantization.quantize import apply_, quantize_, update_hooks_
from ..transformers.filling import check_device, quantize_layer_, read_layer_
from ..transformers.load_plan import separable
from ..transformers.loading import Device, checked_dtype
from .meta_model import dtype_of, meta_model_of

if TYPE_CHECKING:
    from diffusers import ModelMixin


def load_pretrained(
    path_or_id: PathOrId,
    config: Config | None,
    access: Access,
    *,
    revision: str | None = None,
    device: Device | None = None,
    device_map: object = None,
    dtype: torch.dtype | str | None = None,
    mm_config: Float8MMConfig | None = None,
    trust_remote_code: bool = False,
    **others: object,
) -> "ModelMixin":
    """Only diffusers' own classes are built, so `trust_remote_code` changes nothing."""
    if given := [name for name, value in others.items() if value is not None]:
        raise TypeError(f"{', '.join(given)} can only be given for a model of transformers, and this is of diffusers")
    target, mm_config, dtype = _device(device, device_map), checked_mm_config(mm_config), checked_dtype(dtype)
    folder = Folder(locate(path_or_id, revision, (), access))
    dtype = dtype or folder.dtype
    model, quantized, dense = meta_model_of(folder, dtype)

    chosen = None if config is None or quantized else selection.select(model, config)
    early = {slot: dense.pop(slot.key) for slot in separable(chosen, config, model)} if chosen and config else {}
    schemes = [module.parts.keys() for module in quantized.values()] + [["weight"] for _ in early]
    check_device(target, schemes, mm_config if config is None else checked_mm_config(config.mm_config))
    unquantized = {f"{name}.weight": m.weight for name, m in quantized.items() if m.weight and "weight" not in m.parts}
    for key, stored in (dense | unquantized).items():
        _read_dense_(model, key, stored, target, dtype_of(model, key, dtype))
    for name, module in quantized.items():
        slot = WeightSlot(name, model.get_submodule(name), "weight")
        if "weight" in module.parts:  # A layer that keeps its codes in buffers takes their device from its weight.
            stand_in = torch.empty((), dtype=slot.weight.dtype, device=target).expand(slot.shape)
            slot.module.weight = nn.Parameter(stand_in, requires_grad=False)
        read_layer_(slot, [slot], module, target, mm_config)
    if config is not None:
        for slot, stored in early.items():
            quantize_layer_(slot, stored, config, target)
    model.to(target)  # For the buffers that no file holds.

    if config is None:
        update_hooks_(model)
    elif chosen is None:
        quantize_(model, config)
    else:
        selection.warn_of_unused_patterns(model, config)
        apply_(model, config, chosen)
    model.register_to_config(_name_or_path=os.fspath(path_or_id))
    return model


def _device(device: Device | None, device_map: object) -> torch.device:
    if device is not None and device_map is not None:
        raise ValueError("Give device or device_map, not both")
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        device_map = device_map[""]
    if isinstance(device_map, dict) or device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        raise ValueError(
            f"A model of diffusers loads onto one device, and not by device_map={device_map!r}. If it does not fit, "
            "load it onto the CPU, and call enable_group_offload or a pipeline's enable_model_cpu_offload."
        )
    named = next((place for place in (device, device_map) if place is not None), "cpu")
    return torch.empty(0, device=named).device  # type: ignore[call-overload]


def _read_dense_(model: nn.Module, key: str, stored: Stored, device: torch.device, dtype: torch.dtype) -> None:
    name, _, attribute = key.rpartition(".")
    owner, tensor = model.get_submodule(name), stored.read()
    tensor, held = tensor.to(device, dtype if tensor.is_floating_point() else None), getattr(owner, attribute)
    setattr(owner, attribute, nn.Parameter(tensor, held.requires_grad) if isinstance(held, nn.Parameter) else tensor)
