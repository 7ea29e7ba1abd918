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
from ...checkpoint.folders import PathOrId
from ...checkpoint.layout import StoredModule
from ...checkpoint.other_readers import ModuleInfo
from ...checkpoint.staging import checked_destination
from ...checkpoint.tensor_files import Pending
from ...checkpoint.values import read_parts
from ...checkpoint.writer import quantization_config, warn_of_readers, write_folder
from ...core.formats import E8M0, FORMATS, fits_twin, to_twin
from ...core.scheme import QuantParams
from ...models.offloading import check_not_on_disk
from ...models.slots import expert_slots, slots_of
from ...nn.quantizer import Float8Quantizer
from ...quantization import experts, parts
from ...quantization.save_guard import is_quantized
from ...quantization.sharded import is_dtensor
from ...tensor import Float8Tensor
from . import drafts
from .expert_names import Stack, stacks_of
from .meta_model import import_transformers
from .module_info import describe
from .origins import origin_of
from .streaming import copied

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

SHARD_SIZE = "5GB"
_SET_ASIDE = "_weight_conversions_set_aside"


def save_pretrained(
    model: nn.Module,
    path: PathOrId,
    *,
    tokenizer: Any = None,
    max_shard_size: int | str = SHARD_SIZE,
    overwrite: bool = False,
) -> None:
    """The public `save_pretrained`, for a model of transformers."""
    model = _checked_model(model)
    checked_destination(path, overwrite)
    origin = origin_of(model, wants_tokenizer=tokenizer is None)
    patterns = folders.COMPANION_FILES if tokenizer is None else folders.OTHER_COMPANIONS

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
        *_contents(model, origin),
        copies={} if origin is None else folders.files_matching(origin, patterns),
        add_files=add_files,
        overwrite=overwrite,
        max_shard_size=max_shard_size,
    )


def state_to_save_(model: "PreTrainedModel") -> dict[str, torch.Tensor]:
    """The tensors of our folder, for the model's own `save_pretrained`. The model's config comes to describe them."""
    origin = origin_of(_checked_model(model), wants_tokenizer=False, may_download=False)
    settings, modules, groups = _contents(model, origin)
    quantization = quantization_config(modules)
    warn_of_readers(modules)
    state, storages = {}, set()
    for pending in (pending for group in groups for pending in group):
        first, *others = pending.pieces()
        tensor = torch.cat([first, *others]) if others else first
        # Fused layers and experts share memory, which transformers would take for a tie.
        storage = tensor.untyped_storage().data_ptr()
        state[pending.name] = tensor.to("cpu", copy=True) if storage in storages else tensor
        storages.add(storage)
    model.config.quantization_config = quantization
    if not _has_all_ties(model):
        _untie_(model.config)
    for config, saved in (model.config, settings), (model.config.get_text_config(), settings.get("text_config", {})):
        config.update({key: saved[key] for key in drafts.promises(vars(config)) if key in saved})
    # The names are final, and transformers would turn them back a second time.
    vars(model).setdefault(_SET_ASIDE, getattr(model, "_weight_conversions", None))
    model._weight_conversions = []
    return state


def restore_conversions_(model: "PreTrainedModel") -> None:
    """Give transformers its rules for the files' names again, once it is to save the model itself."""
    if _SET_ASIDE in vars(model):
        model._weight_conversions = vars(model).pop(_SET_ASIDE)


def _contents(
    model: "PreTrainedModel", origin: Path | None
) -> tuple[dict[str, Any], list[ModuleInfo], list[list[Pending]]]:
    """A folder's config, its modules, and its tensors, layer by layer."""
    quantized = {name: checked_parts(name, found) for name, m in model.named_modules() if (found := parts.parts_of(m))}
    groups = [list(tensors_of(name, codes_of(model, name, found), found)) for name, found in quantized.items()]
    has_all_ties, keeps_names = _has_all_ties(model), _keeps_names(model, quantized)
    dense = _dense_tensors(model, quantized, has_all_ties)
    dense = _under_original_names(model, dense) if keeps_names else dense
    stacks = {}
    for stack, name, codes, found in _expert_layers(model, keeps_names):
        stacks[name], quantized[name] = stack, checked_parts(name, found)
        groups.append(list(tensors_of(name, codes, found)))
    groups += [[Pending.of(name, tensor)] for name, tensor in dense.items()]
    specs = {name: {key: part.spec for key, part in found.items()} for name, found in quantized.items()}
    settings, shapes = _config_of(model, has_all_ties), {name: tensor.shape for name, tensor in dense.items()}
    draft = drafts.carried_over(model, origin, settings)
    groups += [copied(name, stored) for name, stored in draft.dense.items()]
    modules = describe(model, specs, shapes | {name: stored.shape for name, stored in draft.dense.items()}, stacks)
    has_cache_scales = any(module.specs for module in modules if not module.shape)
    for name, stored in draft.modules.items():
        if stored.weight is None and not has_cache_scales:  # The config could not declare them for the draft alone.
            continue
        group, info = _draft_layer(name, stored)
        groups.append(group)
        modules.append(info)
    return settings, modules, sorted(filter(None, groups), key=lambda group: group[0].name)


def _draft_layer(name: str, stored: StoredModule) -> tuple[list[Pending], ModuleInfo]:
    """A quantized module of another tool's files, in the form of ours. The codes are copied as they are."""
    found, weight = read_parts(stored), stored.weight
    group = [*(copied(f"{name}.weight", weight) if weight else ()), *tensors_of(name, None, found)]
    specs = {key: part.spec for key, part in found.items()}
    return group, ModuleInfo(name, "Linear" if weight else "Attention", specs, weight.shape if weight else ())


def _checked_model(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)  # From torch.compile.
    is_adapted = hasattr(model, "peft_config") and any("lora_" in name for name, _ in model.named_parameters())
    if is_adapted or not isinstance(model, import_transformers().PreTrainedModel):
        advice = "merge its adapter first, or save that alone" if is_adapted else "use f8sub.save_model(model, file)"
        raise TypeError(f"save_pretrained takes a plain transformers model, not this {type(model).__name__}; {advice}")
    check_not_on_disk(model)
    stacks = {id(slot.weight) for slot in expert_slots(model)}
    for name, parameter in model.named_parameters():
        if parameter.is_meta or is_dtensor(parameter):
            raise ValueError(f"{name} is offloaded, sharded or not loaded; save the model while it is whole")
        has_place = id(parameter) in stacks or (name.endswith(".weight") and parameter.dim() == 2)
        if isinstance(parameter, Float8Tensor) and not has_place:
            raise ValueError(f"compressed-tensors cannot hold {name} as float8; leave its layer out with ignore")
    _check_shared_layers(model)
    return model


def _check_shared_layers(model: "PreTrainedModel") -> None:
    """A quantized layer is written under its first name, so the model that the config builds must share it too."""
    firsts = {module: name for name, module in model.named_modules()}
    repeats = {
        name: firsts[module]
        for name, module in model.named_modules(remove_duplicate=False)
        if name != firsts[module] and is_quantized(module)
    }
    if not repeats:
        return
    with torch.device("meta"):
        built = dict(type(model)(copy.deepcopy(model.config)).named_modules(remove_duplicate=False))
    for name, first in repeats.items():
        if name not in built or built[name] is not built.get(first):
            raise ValueError(
                f"{name} is the same module as {first}, which a config cannot say. Put a copy.deepcopy of it there, or "
                "use f8sub.save_model(model, file). Nothing was written."
            )


def checked_parts(name: str, found: dict[str, QuantParams]) -> dict[str, QuantParams]:
    for key, (spec, stored, *_) in found.items():
        scale = None if stored is None else stored.float()
        if scale is not None and (key != "weight" or spec.actorder) and not scale.any():
            raise ValueError(f"The {key} of {name} is not calibrated; run f8sub.calibrate_(model, batches) first")
        if scale is not None and not (scale.isfinite() & (scale >= 0)).all():
            raise ValueError(f"The {key} of {name} has a negative or non-finite scale, which no reader would accept")
    return found


def codes_of(model: nn.Module, name: str, found: dict[str, QuantParams]) -> torch.Tensor | None:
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


def tensors_of(name: str, codes: torch.Tensor | None, found: dict[str, QuantParams]) -> Iterator[Pending]:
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

    restore_conversions_(model)
    return revert_weight_conversion(model, dict(tensors))


def _config_of(model: "PreTrainedModel", has_all_ties: bool) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if not has_all_ties:
        _untie_(config)
    for owner in config, config.get_text_config():
        vars(owner).pop("quantization_config", None)
    settings = json.loads(config.to_json_string())
    if not has_all_ties and type(config).from_dict(copy.deepcopy(settings)).tie_word_embeddings:
        message = "f8sub can load this checkpoint, but transformers may not: it ties weights that quantizing has parted"
        warnings.warn(message, stacklevel=3)
    return settings


def _untie_(config: "PreTrainedConfig") -> None:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
