"""Writing compressed-tensors: from a model in memory, or straight from a dense checkpoint."""

import copy
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import layers, parts, selection
from ..checkpoint import folders
from ..checkpoint.documents import CheckpointError, read_json
from ..checkpoint.folders import PathOrId
from ..checkpoint.staging import checked_destination
from ..checkpoint.tensor_files import Pending, Stored, write_json
from ..checkpoint.values import QuantizedWeight, row_pieces
from ..checkpoint.writer import Described, write_folder
from ..config import Config
from ..formats import FORMATS, fits_twin, to_twin
from ..quantizer import Float8Quantizer
from ..scheme import Float8Spec, Part, stored_shape
from ..sharded import is_dtensor
from ..tensor import Float8Tensor
from .blueprint import Blueprint, as_stored, import_transformers

SHARD_SIZE = "5GB"
COMPANION_FILES = (*folders.TOKENIZER_FILES, *folders.LICENCE_FILES)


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
    file_names = _file_names(model, quantized)
    groups = [list(_tensors_of(model.get_submodule(n), file_names[n], found)) for n, found in quantized.items()]
    dense = _dense_tensors(model, quantized)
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
        _config_of(model),
        _described(model, specs, file_names, {name: tensor.shape for name, tensor in dense.items()}),
        sorted(filter(None, groups), key=lambda group: group[0].name),
        copies=_companions_of(model, has_tokenizer=tokenizer is not None),
        add_files=add_files,
        overwrite=overwrite,
        max_shard_size=max_shard_size,
    )


def convert(
    blueprint: Blueprint, path: PathOrId, config: Config, *, overwrite: bool, max_shard_size: int | str, with_code: bool
) -> selection.Selection:
    """What `quantize_` and `save_pretrained` would write, a few rows at a time. `config` has no static activations."""
    folder, chosen = blueprint.folder, selection.select(blueprint.model, config)
    _, dense = folder.modules(blueprint.identify)
    blueprint.check_tensors(dense)
    weights = blueprint.weights_of(chosen.slots, dense)
    slots = [slot for slot in chosen.slots if slot.name in weights]
    skipped = chosen.skipped | {
        s.name: "no tensor of the files is just its weight" for s in chosen.slots if s not in slots
    }
    if not slots:
        raise CheckpointError(f"{folder.path} has no layer left to quantize")
    specs = {slot.name: config._specs | {"weight": as_stored(config._specs["weight"], slot)} for slot in slots}
    quantizing = {weights[name].name: layer["weight"] for name, layer in specs.items()}
    file_names = {name: weight.name.removesuffix(".weight") for name, weight in weights.items()}
    left = {name: stored.shape for name, stored in dense.items() if name not in quantizing}
    copies = folders.files_matching(folder.path, [*COMPANION_FILES, *(folders.CODE_FILES if with_code else ())])

    def add_files(stage: Path) -> None:
        if (file := folder.path / folders.GENERATION_FILE).exists():
            write_json(stage / file.name, read_json(file).fields)  # Without a BOM, which transformers cannot read.

    write_folder(
        path,
        folder.config.fields,
        _described(blueprint.model, specs, file_names, left),
        [_streamed(dense[name], quantizing.get(name)) for name in sorted(dense)],
        copies=copies,
        add_files=add_files,
        overwrite=overwrite,
        max_shard_size=max_shard_size,
    )
    return chosen._replace(slots=slots, skipped=skipped)


def _streamed(stored: Stored, spec: Float8Spec | None) -> list[Pending]:
    if spec is None:
        return [Pending(stored.name, stored.dtype, stored.shape, lambda: (piece for _, piece in row_pieces(stored)))]
    weight, scale_shape = QuantizedWeight(stored, spec), stored_shape(spec, "weight", stored.shape)
    return [
        Pending(stored.name, spec.dtype, stored.shape, weight.codes),
        Pending(f"{stored.name}_scale", torch.float32, scale_shape, lambda: [weight.take_scale()]),
    ]


def _checked_model(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)  # From torch.compile.
    is_adapted = hasattr(model, "peft_config") and any("lora_" in name for name, _ in model.named_parameters())
    if is_adapted or not isinstance(model, import_transformers().PreTrainedModel):
        advice = (
            "merge its adapter first, or save that alone" if is_adapted else "use torch.save(model.state_dict(), path)"
        )
        raise TypeError(f"save_pretrained takes a plain transformers model, not this {type(model).__name__}; {advice}")
    for name, parameter in model.named_parameters():
        if parameter.is_meta or is_dtensor(parameter):
            raise ValueError(f"{name} is offloaded, sharded or not loaded; save the model while it is whole")
        if isinstance(parameter, Float8Tensor) and (not name.endswith(".weight") or parameter.dim() != 2):
            raise ValueError(f"compressed-tensors cannot hold {name} as float8; leave its layer out with ignore")
    return model


def _checked_parts(name: str, found: dict[str, Part]) -> dict[str, Part]:
    for key, (spec, scale, *_) in found.items():
        if scale is not None and (key != "weight" or spec.actorder) and not scale.any():
            raise ValueError(f"The {key} of {name} is not calibrated; run f8sub.calibrate_(model, batches) first")
        if scale is not None and not (scale.isfinite() & (scale >= 0)).all():
            raise ValueError(f"The {key} of {name} has a negative or non-finite scale, which no reader would accept")
    return found


def _tensors_of(module: Any, file_name: str, found: dict[str, Part]) -> Iterator[Pending]:
    if "weight" in found:
        part = found["weight"]
        codes = module.codes.view(part.spec.dtype) if "weight" in parts.quantizers_of(module) else module.weight.qdata
        if FORMATS[codes.dtype].is_fnuz and part.spec.symmetric and fits_twin(codes):  # As an MI300 holds them.
            codes, twin_scale = to_twin(codes, part.scale)  # type: ignore[arg-type]
            found["weight"] = part._replace(spec=replace(part.spec, dtype=codes.dtype), scale=twin_scale)
        yield Pending.of(f"{file_name}.weight", codes)
    for key, (spec, scale, zero_point, g_idx) in found.items():
        if zero_point is not None and torch.equal(zero_point.to(spec.dtype).float(), zero_point):
            zero_point = zero_point.to(spec.dtype)
        for leaf, tensor in ("scale", scale), ("zero_point", zero_point), ("g_idx", g_idx):
            if tensor is not None:
                yield Pending.of(f"{file_name}.{key}_{leaf}", tensor)


def _in_file_format(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def _file_names(model: Any, quantized: Mapping[str, object]) -> dict[str, str]:
    """transformers renames some modules on their way to a file. One that it would merge or split keeps its name."""
    markers = {}
    for name in quantized:
        slots = layers.slots_of(model.get_submodule(name), name)
        markers[f"{name}.{'weight' if slots else 'k_scale'}"] = torch.empty(
            slots[0].shape if slots else 1, device="meta"
        )
    renamed = {id(marker): key for key, marker in _in_file_format(model, dict(markers)).items()}
    return {key.rpartition(".")[0]: renamed.get(id(marker), key).rpartition(".")[0] for key, marker in markers.items()}


def _dense_tensors(model: Any, quantized: Mapping[str, Mapping[str, Part]]) -> dict[str, torch.Tensor]:
    state, modules = model.state_dict(keep_vars=True), dict(model.named_modules(remove_duplicate=False))
    dense = {}
    for key, tensor in state.items():
        owner, _, leaf = key.rpartition(".")
        is_ours = isinstance(modules.get(owner), Float8Quantizer) or (leaf == "codes" and owner in quantized)
        is_second_end = state.get(model.all_tied_weights_keys.get(key)) is tensor
        if not (
            is_ours or is_second_end or isinstance(tensor, Float8Tensor) or key in (model._keys_to_ignore_on_save or ())
        ):
            dense[key] = tensor.detach()
    return _in_file_format(model, dense)


def _described(
    model: Any,
    specs: Mapping[str, Mapping[str, Float8Spec]],
    file_names: Mapping[str, str],
    dense_shapes: Mapping[str, Sequence[int]],
) -> list[Described]:
    described = []
    for name, module in model.named_modules():
        names = list(dict.fromkeys([name, file_names.get(name, name)]))
        slots = [slot for slot in layers.slots_of(module, name) if slot.attribute == "weight"]
        if layers.is_attention(module):
            described.append(Described(names, type(module).__name__, specs.get(name, {})))
        for slot in slots:
            kind = "Embedding" if slot.is_embedding else "Conv1D" if slot.is_transposed else "Linear"
            described.append(Described(names, kind, specs.get(name, {}), slot.shape))
    # To a server, routers and experts are linear layers too, and it must be told that they are dense.
    known = tuple(name for module in described for name in module.names)
    others = {key[:-7]: shape for key, shape in dense_shapes.items() if key.endswith(".weight") and len(shape) == 2}
    return described + [
        Described([name], "Linear", {}, others[name]) for name in sorted(others.keys() - known) if "embed" not in name
    ]


def _config_of(model: Any) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    state = model.state_dict(keep_vars=True)
    if any(
        state.get(end) is None or state[end] is not state.get(other)
        for end, other in model.all_tied_weights_keys.items()
    ):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False  # Quantizing parted them.
    return json.loads(config.to_json_string())


def _companions_of(model: Any, has_tokenizer: bool) -> dict[str, Path]:
    """The files beside the weights that the model was loaded from."""
    source, patterns = model.name_or_path, folders.LICENCE_FILES if has_tokenizer else COMPANION_FILES
    try:
        if not source or (has_tokenizer and folders.is_hub_name(source)):
            return {}
        revision = getattr(model, "_checkpoint_revision", None) or getattr(model.config, "_commit_hash", None)
        is_remote = folders.is_hub_name(source)
        folder = folders.download(source, revision, patterns) if is_remote else folders.local_folder(source)
    except CheckpointError as error:
        if not has_tokenizer:
            warnings.warn(f"Saving without a tokenizer; pass tokenizer=. {error}", stacklevel=3)
        return {}
    return folders.files_matching(folder, patterns)
