"""`save_pretrained`: a model in memory, as a compressed-tensors folder."""

import copy
import json
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...checkpoint import folders
from ...checkpoint.documents import CheckpointError
from ...checkpoint.folders import PathOrId
from ...checkpoint.staging import checked_destination
from ...checkpoint.tensor_files import Pending
from ...checkpoint.writer import write_folder
from ...core.formats import E8M0, FORMATS, fits_twin, to_twin
from ...core.scheme import QuantParams
from ...models.slots import expert_slots, slots_of
from ...nn.quantizer import Float8Quantizer
from ...quantization import experts, parts
from ...quantization.sharded import is_dtensor
from ...tensor import Float8Tensor
from .expert_names import Stack, stacks_of
from .meta_model import import_transformers
from .module_info import describe

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SHARD_SIZE = "5GB"


def save_pretrained(
    model: nn.Module,
    path: PathOrId,
    *,
    tokenizer: Any = None,
    max_shard_size: int | str = SHARD_SIZE,
    overwrite: bool = False,
) -> None:
    """Write a transformers model as a compressed-tensors folder, which appears whole or not at all.

    Args:
        model: Quantized and, if it has static scales, calibrated.
        path: The folder.
        tokenizer: A tokenizer or processor. By default, the files of the one that the model was loaded with.
        max_shard_size: In bytes, or like "5GB".
        overwrite: Replace the model in a folder that is not empty. Other files there are kept.
    """
    model = _checked_model(model)
    checked_destination(path, overwrite)
    quantized = {name: _checked_parts(name, found) for name, m in model.named_modules() if (found := parts.parts_of(m))}
    groups = [list(_tensors_of(name, _codes_of(model, name, found), found)) for name, found in quantized.items()]
    has_all_ties, keeps_names = _has_all_ties(model), _keeps_names(model, quantized)
    dense = _dense_tensors(model, quantized, has_all_ties)
    dense = _under_original_names(model, dense) if keeps_names else dense
    stacks = {}
    for stack, name, codes, found in _expert_layers(model, keeps_names):
        stacks[name], quantized[name] = stack, _checked_parts(name, found)
        groups.append(list(_tensors_of(name, codes, found)))
    groups += [[Pending.of(name, tensor)] for name, tensor in dense.items()]
    specs = {name: {key: part.spec for key, part in found.items()} for name, found in quantized.items()}

    def add_files(folder: Path) -> None:
        if model.can_generate() and model.generation_config is not None:
            # Its own save_pretrained refuses settings that many published models have.
            model.generation_config.to_json_file(folder / folders.GENERATION_FILE, keys_to_pop=["compile_config"])
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        if model._auto_class is not None or model.is_remote_code():
            import_transformers().dynamic_module_utils.custom_object_save(model, folder)

    write_folder(
        path,
        _config_of(model, has_all_ties),
        describe(model, specs, {name: tensor.shape for name, tensor in dense.items()}, stacks),
        sorted(filter(None, groups), key=lambda group: group[0].name),
        copies=_companions_of(model, has_tokenizer=tokenizer is not None),
        add_files=add_files,
        overwrite=overwrite,
        max_shard_size=max_shard_size,
    )


def _checked_model(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)  # From torch.compile.
    is_adapted = hasattr(model, "peft_config") and any("lora_" in name for name, _ in model.named_parameters())
    if is_adapted or not isinstance(model, import_transformers().PreTrainedModel):
        advice = (
            "merge its adapter first, or save that alone" if is_adapted else "use torch.save(model.state_dict(), path)"
        )
        raise TypeError(f"save_pretrained takes a plain transformers model, not this {type(model).__name__}; {advice}")
    stacks = {id(slot.weight) for slot in expert_slots(model)}
    for name, parameter in model.named_parameters():
        if parameter.is_meta or is_dtensor(parameter):
            raise ValueError(f"{name} is offloaded, sharded or not loaded; save the model while it is whole")
        has_place = id(parameter) in stacks or (name.endswith(".weight") and parameter.dim() == 2)
        if isinstance(parameter, Float8Tensor) and not has_place:
            raise ValueError(f"compressed-tensors cannot hold {name} as float8; leave its layer out with ignore")
    return model


def _checked_parts(name: str, found: dict[str, QuantParams]) -> dict[str, QuantParams]:
    for key, (spec, stored, *_) in found.items():
        scale = None if stored is None else stored.float()
        if scale is not None and (key != "weight" or spec.actorder) and not scale.any():
            raise ValueError(f"The {key} of {name} is not calibrated; run f8sub.calibrate_(model, batches) first")
        if scale is not None and not (scale.isfinite() & (scale >= 0)).all():
            raise ValueError(f"The {key} of {name} has a negative or non-finite scale, which no reader would accept")
    return found


def _codes_of(model: nn.Module, name: str, found: dict[str, QuantParams]) -> torch.Tensor | None:
    module: Any = model.get_submodule(name)
    if "weight" not in found:
        return None
    return (module.codes if "weight" in parts.quantizers_of(module) else module.weight).qdata


def _expert_layers(
    model: "PreTrainedModel", keeps_names: bool
) -> Iterator[tuple[Stack, str, torch.Tensor, dict[str, QuantParams]]]:
    """Each section of each float8 expert: its stack, its name in the files, its codes and its parts."""
    for stack in (stack for stack in stacks_of(model).values() if stack.slot.is_quantized):
        prefix = stack.slot.module_name
        if keeps_names:
            ending = f"{stack.names('')[0][0]}.weight"
            (original,) = _under_original_names(model, {prefix + ending: torch.empty(0, 0, device="meta")})
            prefix = original.removesuffix(ending) if original.endswith(ending) else prefix
        for names, sections in zip(stack.names(prefix), experts.layers_of(stack.slot, len(stack.leaves)), strict=True):
            yield from ((stack, name, *section) for name, section in zip(names, sections, strict=True))


def _tensors_of(name: str, codes: torch.Tensor | None, found: dict[str, QuantParams]) -> Iterator[Pending]:
    if codes is not None:
        part = found["weight"]
        if (
            FORMATS[codes.dtype].is_fnuz and part.spec.symmetric and fits_twin(codes, part.scale)
        ):  # As an MI300 holds them.
            codes, twin_scale = to_twin(codes, part.scale)  # type: ignore[arg-type]
            found["weight"] = part._replace(spec=replace(part.spec, dtype=codes.dtype), scale=twin_scale)
        yield Pending.of(f"{name}.weight", codes)
    for key, (spec, scale, zero_point, g_idx) in found.items():
        if zero_point is not None and torch.equal(zero_point.to(spec.dtype).float(), zero_point):
            zero_point = zero_point.to(spec.dtype)
        for leaf, tensor in ("scale", scale), ("zero_point", zero_point), ("g_idx", g_idx):
            if tensor is not None:
                yield Pending.of(f"{name}.{key}_{leaf}", tensor.view(torch.uint8) if tensor.dtype == E8M0 else tensor)


def _has_all_ties(model: "PreTrainedModel") -> bool:
    """Quantizing one end of a tie parts it. A config has only one switch for them all."""
    state = model.state_dict(keep_vars=True)
    return all(end in state and state[end] is state.get(other) for end, other in model.all_tied_weights_keys.items())


def _dense_tensors(
    model: "PreTrainedModel", quantized: Mapping[str, object], has_all_ties: bool
) -> dict[str, torch.Tensor]:
    left_out = {*(model._keys_to_ignore_on_save or ()), *(model.all_tied_weights_keys if has_all_ties else ())}
    modules, dense = dict(model.named_modules(remove_duplicate=False)), {}
    for key, tensor in model.state_dict().items():
        owner, _, leaf = key.rpartition(".")
        is_ours = isinstance(modules.get(owner), Float8Quantizer) or (owner in quantized and leaf == "pending")
        if not is_ours and not isinstance(tensor, Float8Tensor) and key not in left_out:
            dense[key] = tensor
    return dense


def _keeps_names(model: "PreTrainedModel", quantized: Mapping[str, object]) -> bool:
    """Whether tensors get the names of the model's original files: not if a quantized module has another one there.

    transformers does not convert the dtype of a scale that it renames, and then cannot run float32 ones.
    """
    slots = [slot for name in quantized for slot in slots_of(model.get_submodule(name), name)]
    markers = {f"{slot.module_name}.weight": torch.empty(slot.shape, device="meta") for slot in slots}
    return _under_original_names(model, markers).keys() == markers.keys()


def _under_original_names(model: "PreTrainedModel", tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, dict(tensors))


def _config_of(model: "PreTrainedModel", has_all_ties: bool) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if not has_all_ties:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    settings = json.loads(config.to_json_string())
    if not has_all_ties and type(config).from_dict(copy.deepcopy(settings)).tie_word_embeddings:
        message = "f8sub can load this checkpoint, but transformers may not: it ties weights that quantizing has parted"
        warnings.warn(message, stacklevel=3)
    return settings


def _companions_of(model: "PreTrainedModel", has_tokenizer: bool) -> dict[str, Path]:
    """The files beside the weights that the model was loaded from."""
    source, revision = getattr(model, "_loaded_from", (model.name_or_path, getattr(model.config, "_commit_hash", None)))
    patterns = folders.OTHER_COMPANIONS if has_tokenizer else folders.COMPANION_FILES
    if not source:
        return {}
    try:
        is_remote = folders.is_hub_name(source)
        if is_remote and revision is None and (revision := _only_cached_revision(source)) is None and not has_tokenizer:
            warnings.warn(
                f"transformers does not record which revision of {source} it loaded, so the tokenizer and chat "
                "template are those of main. For another revision's, pass tokenizer=, or use f8sub.load_pretrained.",
                stacklevel=3,
            )
        folder = folders.download(source, revision, patterns) if is_remote else folders.local_folder(source)
    except CheckpointError as error:
        if not has_tokenizer:
            warnings.warn(f"Saving without a tokenizer; pass tokenizer=. {error}", stacklevel=3)
        return {}
    return folders.files_matching(folder, patterns)


def _only_cached_revision(name: str) -> str | None:
    """A model's weights pass through the hub's cache, so if only one revision has weights there, it is the model's."""
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    commits = {file.parent.name for pattern in ("*/*.safetensors", "*/*.bin") for file in snapshots.glob(pattern)}
    return commits.pop() if len(commits) == 1 else None
