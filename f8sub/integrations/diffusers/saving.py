"""A diffusers model as a folder with diffusers' file names, and the config and tensors of compressed-tensors."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import nn

from ...checkpoint import folders
from ...checkpoint.documents import CheckpointError
from ...checkpoint.folders import PathOrId
from ...checkpoint.reader import Folder
from ...checkpoint.tensor_files import Pending
from ...checkpoint.values import QuantizedWeight
from ...checkpoint.writer import ModuleInfo, write_folder
from ...core.formats import dtype_name
from ...core.scheme import Float8Spec
from ...models.offloading import check_not_on_disk
from ...models.slots import slots_of
from ...nn.quantizer import Float8Quantizer
from ...quantization import parts, selection
from ...quantization.config import Config
from ...quantization.sharded import is_dtensor
from ...tensor import Float8Tensor
from ..transformers.meta_model import as_stored
from ..transformers.saving import checked_parts, codes_of, tensors_of
from ..transformers.streaming import copied, quantized_tensors
from .meta_model import DTYPE_KEY, MetaModel

if TYPE_CHECKING:
    from diffusers import ModelMixin


def save_pretrained(model: "ModelMixin", path: PathOrId, *, max_shard_size: int | str, overwrite: bool) -> None:
    modules, groups = contents_of(model)
    config = json.loads(model.to_json_string())
    if any(module.specs for module in modules):
        config[DTYPE_KEY] = dtype_name(model.dtype)
    options = {"overwrite": overwrite, "max_shard_size": max_shard_size}
    write_folder(path, config, modules, groups, copies={}, add_files=lambda folder: None, **options)  # type: ignore[arg-type]


def contents_of(model: nn.Module) -> tuple[list[ModuleInfo], list[list[Pending]]]:
    """A folder's modules, and its tensors, layer by layer."""
    _check_model(model)
    owners = dict(model.named_modules(remove_duplicate=False))
    quantized = {name: checked_parts(name, found) for name, m in owners.items() if (found := parts.parts_of(m))}
    groups = [list(tensors_of(name, codes_of(model, name, found), found)) for name, found in quantized.items()]
    for key, tensor in model.state_dict().items():
        name, _, leaf = key.rpartition(".")
        is_ours = isinstance(owners.get(name), Float8Quantizer) or (name in quantized and leaf == "pending")
        if not is_ours and not isinstance(tensor, Float8Tensor):
            groups.append([Pending.of(key, tensor)])
    specs = {name: {key: part.spec for key, part in found.items()} for name, found in quantized.items()}
    return _described(model, specs), _in_order(groups)


def convert(
    folder: Folder, meta_model: MetaModel, path: PathOrId, config: Config, *, overwrite: bool, max_shard_size: int | str
) -> selection.Selection:
    """Write what `load_pretrained` and `save_pretrained` would, a few rows at a time. `config` has no static scales."""
    chosen, dense, spec = selection.select(meta_model.model, config), dict(meta_model.dense), config._specs["weight"]
    if not chosen.slots:
        raise CheckpointError(f"{folder.path} has no layer left to quantize")
    weights = {s.name: QuantizedWeight(dense.pop(s.key), as_stored(spec, s), spec.mx_rule) for s in chosen.slots}
    groups = [copied(key, stored) for key, stored in dense.items()]
    write_folder(
        path,
        folder.config.fields | {DTYPE_KEY: dtype_name(folder.dtype)},
        _described(meta_model.model, {name: config._specs | {"weight": w.spec} for name, w in weights.items()}),
        _in_order(groups + [quantized_tensors(name, weight) for name, weight in weights.items()]),
        copies=folders.files_matching(folder.path, folders.OTHER_COMPANIONS),
        add_files=lambda folder: None,
        overwrite=overwrite,
        max_shard_size=max_shard_size,
    )
    return chosen


def _check_model(model: nn.Module) -> None:
    """The folder must load into the model that its config builds."""
    check_not_on_disk(model)
    for name, module in model.named_modules():
        if hasattr(module, "base_layer"):
            raise ValueError(
                f"{name} has an adapter. Unload it, after fusing it if you wish; or save it alone, with "
                "save_lora_adapter. Nothing was written."
            )
        if "_orig_mod" in module._modules:
            raise ValueError(f"{name} is wrapped by torch.compile; use compile_repeated_blocks, or save it before")
    for name, parameter in model.named_parameters():
        if parameter.is_meta or is_dtensor(parameter):
            raise ValueError(f"{name} is offloaded, sharded or not loaded; save the model while it is whole")
        if isinstance(parameter, Float8Tensor) and not (name.endswith(".weight") and parameter.dim() == 2):
            raise ValueError(f"compressed-tensors cannot hold {name} as float8; leave its layer out with ignore")


def _described(model: nn.Module, specs: Mapping[str, Mapping[str, Float8Spec]]) -> list[ModuleInfo]:
    slots = (slot for name, module in model.named_modules(remove_duplicate=False) for slot in slots_of(module, name))
    return [
        ModuleInfo(slot.name, "Embedding" if slot.is_embedding else "Linear", specs.get(slot.name, {}), slot.shape)
        for slot in slots
        if slot.attribute == "weight"
    ]


def _in_order(groups: list[list[Pending]]) -> list[list[Pending]]:
    return sorted(filter(None, groups), key=lambda group: group[0].name)
