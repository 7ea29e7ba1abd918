"""`load_pretrained`. transformers places the dense tensors; float8 ones go straight to their device."""

import math
import os
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import hardware, layers, parts, selection
from ..checkpoint.documents import read_json
from ..checkpoint.folders import CODE_FILES, GENERATION_FILE, PathOrId, locate
from ..checkpoint.layout import StoredModule, StoredPart
from ..checkpoint.reader import Folder
from ..checkpoint.tensor_files import Stored
from ..checkpoint.values import read_codes, read_parts
from ..config import Config, check_config
from ..formats import check_dense_dtype
from ..layers import Slot
from ..quantize import apply_, quantize_
from ..quantizer import CODED_CLASSES
from ..save_guard import update_guards_
from ..scheme import is_plain
from ..specs import Float8MMConfig, checked_mm_config
from .blueprint import Blueprint, as_stored, import_transformers, refuse_missing


def load_pretrained(
    path_or_id: PathOrId,
    config: Config | None = None,
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    mm_config: Float8MMConfig | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """A transformers model, in eval mode, from a folder or from huggingface.co. Float8 codes are kept as they are.

    Args:
        path_or_id: A checkpoint in a float8 format, or a dense one.
        config: Applied as by `quantize_`. Dense weights are quantized as they are read.
        device: Where the model goes.
        dtype: Of the model's activations and dense weights. By default, the checkpoint's.
        mm_config: How the products of a float8 checkpoint are computed.
        revision: A branch, tag or commit on huggingface.co.
        trust_remote_code: Run the model code that the checkpoint brings.
    """
    if config is not None:
        check_config(config)
    if dtype is not None:
        check_dense_dtype(dtype, "dtype")
    device, mm_config = torch.empty(0, device=device).device, checked_mm_config(mm_config)
    folder = Folder(locate(path_or_id, revision, [GENERATION_FILE, *(CODE_FILES if trust_remote_code else ())]))
    dtype = dtype or folder.dtype
    blueprint = Blueprint(folder, dtype, trust_remote_code)
    stored, dense = folder.modules(blueprint.identify)
    blueprint.check_tensors(dense | {f"{name}.weight": m.weight for name, m in stored.items() if m.weight})
    modules = _placed(stored, blueprint)

    chosen = None
    if config is not None and not modules:
        chosen = selection.select(blueprint.model, config)
        modules = _to_quantize(chosen, config, blueprint, dense)
    _check_device(device, modules, mm_config if config is None else checked_mm_config(config.mm_config))
    model = _with_dense_tensors(blueprint, dtype, dense, modules)
    _fill_(model, modules, device, mm_config)
    model.to(device)
    if config is not None and chosen is not None:
        selection.warn_of_unused_patterns(model, config)
        slots = [slot._replace(module=model.get_submodule(slot.module_name)) for slot in chosen.slots]
        apply_(
            model, config, chosen._replace(slots=slots, attention={n: model.get_submodule(n) for n in chosen.attention})
        )
    elif config is not None:
        quantize_(model, config)
    update_guards_(model)
    model.name_or_path = model.config.name_or_path = os.fspath(path_or_id)
    model._checkpoint_revision = revision
    return model


def _placed(stored: dict[str, StoredModule], blueprint: Blueprint) -> dict[str, StoredModule]:
    """By their names in the model. Those that it has no use for, such as DeepSeek's prediction layer, are left."""
    modules = {}
    for name, module in stored.items():
        own = blueprint.module_name(name)
        if module.weight is not None and blueprint.key_of(f"{name}.weight")[1]:
            module.weight.fail(
                "is merged or split by transformers, as experts are, which is not supported yet for float8"
            )
        if own is None:
            continue
        modules[own] = module
        if module.weight is not None and [slot.attribute for slot in layers.slots_of(blueprint.modules[own], own)] != [
            "weight"
        ]:
            module.weight.fail(
                f"is quantized, but belongs to a {type(blueprint.modules[own]).__name__}, not a linear layer"
            )
        for part, (spec, shape, scale, *_) in module.parts.items():
            heads = layers.head_counts(blueprint.modules[own]).get(part) if spec.strategy == "attn_head" else None
            if scale is not None and heads not in (None, shape[:1] and shape[0]):
                scale.fail(f"has shape {list(scale.shape)}, but the model's {heads} heads need {[heads, 1, 1]}")
    return modules


def _to_quantize(
    chosen: selection.Selection, config: Config, blueprint: Blueprint, dense: dict[str, Stored]
) -> dict[str, StoredModule]:
    """The weights that can be quantized on their way in, by `read_parts`. `apply_` does the others."""
    spec = config._specs.get("weight")
    if spec is None or not is_plain(spec):
        return {}
    holders = _holders(blueprint.model)
    slots = {slot.module_name: slot for slot in chosen.slots if len(holders[id(slot.weight)]) == 1}
    weights = blueprint.weights_of(list(slots.values()), dense)
    return {
        name: StoredModule(weight, {"weight": StoredPart(as_stored(spec, slots[name]))})
        for name, weight in weights.items()
    }


def _check_device(device: torch.device, modules: dict[str, StoredModule], mm_config: Float8MMConfig) -> None:
    gpu, is_emulated = hardware.describe(device), mm_config.emulate or mm_config.backend == "reference"
    only_decodes = not any(module.parts.keys() >= {"weight", "input"} for module in modules.values())
    if gpu and modules and not is_emulated and (refusal := hardware.float8_refusal(gpu, only_decodes=only_decodes)):
        raise ValueError(refusal)


class _Unread(NamedTuple):
    """transformers reads a tensor, when its turn comes, by indexing it with `...`."""

    stored: Stored

    def __getitem__(self, index: Any) -> torch.Tensor:  # type: ignore[override]
        return self.stored.read()[index]


def _with_dense_tensors(
    blueprint: Blueprint, dtype: torch.dtype, dense: dict[str, Stored], modules: dict[str, StoredModule]
) -> Any:
    """Each weight that is to be float8 is one NaN, expanded."""
    weights = {name: module for name, module in modules.items() if module.weight is not None}
    replaced = {module.weight for module in weights.values() if "weight" in module.parts}
    state: dict[str, Any] = {name: _Unread(stored) for name, stored in dense.items() if stored not in replaced}
    for name, module in weights.items():
        weight: Any = module.weight
        twin = weights.get(blueprint.model.all_tied_weights_keys.get(f"{name}.weight", "").removesuffix(".weight"))
        if twin is None or not _are_equal(module, twin):
            stand_in = torch.full((), math.nan, dtype=dtype, device="cpu").expand(weight.shape)
            state[weight.name.replace("._weight_qdata", ".weight")] = (
                stand_in if weight in replaced else _Unread(weight)
            )

    options, file = {}, blueprint.folder.path / GENERATION_FILE
    if file.exists():
        settings = read_json(file)
        try:
            options["generation_config"] = import_transformers().GenerationConfig.from_dict(settings.fields)
        except (TypeError, ValueError) as error:
            settings.fail(str(error))
    model, report = blueprint.model_class.from_pretrained(
        None, config=blueprint.config, state_dict=state, dtype=dtype, output_loading_info=True, **options
    )
    refuse_missing(blueprint.folder.path, list(report["missing_keys"]))
    return model


def _are_equal(first: Any, second: Any) -> bool:
    """Whether two ends of a tie were written with the same float8 weight."""
    ours, theirs = (read_parts(module).get("weight") for module in (first, second))
    if ours is None or theirs is None or ours.spec != theirs.spec or not is_plain(ours.spec):
        return False
    codes = [read_codes(module.weight, ours).view(torch.uint8) for module in (first, second)]
    return torch.equal(ours.scale, theirs.scale) and torch.equal(*codes)  # type: ignore[arg-type]


def _holders(model: nn.Module) -> dict[int, list[Slot]]:
    holders = defaultdict(list)
    for name, module in model.named_modules():
        for attribute, parameter in module._parameters.items():
            holders[id(parameter)].append(Slot(name, module, attribute))
    return holders


def _fill_(model: nn.Module, modules: dict[str, StoredModule], device: torch.device, mm_config: Float8MMConfig) -> None:
    holders = _holders(model)
    ties = {name: holders[id(model.get_submodule(name)._parameters.get("weight"))] for name in modules}
    # Of a tie's two ends, the linear layer has the input's scheme, so it comes last.
    for name in sorted(modules, key=lambda name: not isinstance(model.get_submodule(name), nn.Embedding)):
        stored, module = modules[name], model.get_submodule(name)
        found, slot = read_parts(stored), Slot(name, module, "weight")
        if stored.weight is None:
            parts.set_attention_(module, found)
            continue
        if "weight" in found and is_plain(found["weight"].spec):
            codes = read_codes(stored.weight, found["weight"]).to(device)
            weight = parts.float8_weight(codes, found["weight"], slot.weight.dtype, slot.is_transposed)
            parameter = nn.Parameter(parts.with_input(weight, found.get("input"), mm_config), requires_grad=False)
            for holder in ties[name]:
                setattr(holder.module, holder.attribute, parameter)
        elif "weight" in found:
            for holder in ties[name]:
                if type(holder.module) not in CODED_CLASSES:
                    stored.weight.fail(
                        "has zero points or a column order, which need a plain nn.Linear or nn.Embedding"
                    )
                parts.code_weight_(holder.module, found["weight"], read_codes(stored.weight, found["weight"]))
        parts.set_activations_(slot, found)
