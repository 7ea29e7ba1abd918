"""`load_pretrained`. transformers places the dense tensors; float8 ones go straight to their device."""

import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ...checkpoint.documents import read_json
from ...checkpoint.folders import CODE_FILES, GENERATION_FILE, PathOrId, is_hub_name, locate
from ...checkpoint.layout import StoredModule, StoredPart, plain_name
from ...checkpoint.reader import Folder
from ...checkpoint.tensor_files import Stored
from ...checkpoint.values import read_codes, read_parts
from ...core import hardware
from ...core.formats import check_dense_dtype
from ...core.scheme import Float8Spec, is_plain
from ...core.specs import Float8MMConfig, checked_mm_config, is_emulated
from ...models.attention import head_counts
from ...models.slots import WeightSlot, parameter_slots, slots_of
from ...nn import simulated
from ...quantization import parts, selection
from ...quantization.config import Config, check_config
from ...quantization.quantize import apply_, quantize_
from ...quantization.report import grouped_names
from ...quantization.save_guard import update_guards_
from .expert_loading import DenseExperts, Float8Experts, dense_experts, take_float8_experts
from .meta_model import MetaModel, as_stored, import_transformers, refuse_missing

Stacks = dict[str, Float8Experts | DenseExperts]  # By their keys in the state dict.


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
    if (folder.path / "adapter_config.json").exists():
        warnings.warn(f"The adapter in {folder.path} is not applied; use peft.PeftModel.from_pretrained", stacklevel=2)
    dtype = dtype or folder.dtype
    meta_model = MetaModel(folder, dtype, trust_remote_code)
    stored, dense = folder.modules(meta_model.identify)
    float8_experts = take_float8_experts(stored, dense, meta_model)
    weights = {f"{name}.weight": m.weight for name, m in stored.items() if m.weight}
    meta_model.check_tensors(dense | weights, already_found=float8_experts)
    modules = _placed(stored, meta_model)

    chosen, stacks = None, Stacks(float8_experts)
    if config is not None and not modules and not stacks:
        chosen = selection.select(meta_model.model, config)
        modules = _to_quantize(chosen, config, meta_model, dense)
        for key, found in dense_experts(chosen.slots, dense, meta_model, config).items():
            stacks[key] = found
            for name in found.tensors:
                del dense[name]
    schemes = [m.parts.keys() for m in modules.values()] + [found.part_names for found in stacks.values()]
    _check_device(device, schemes, mm_config if config is None else checked_mm_config(config.mm_config))
    model = _with_dense_tensors(meta_model, dtype, dense, modules, stacks)
    _fill_(model, modules, device, mm_config)
    _fill_experts_(model, stacks, device, mm_config)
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
    # For `save_pretrained`, which may run in another directory. On the hub, the folder is named after its commit.
    model._loaded_from = (
        (path_or_id, folder.path.name) if is_hub_name(path_or_id) else (str(folder.path.resolve()), None)
    )
    return model


def _placed(stored: dict[str, StoredModule], meta_model: MetaModel) -> dict[str, StoredModule]:
    """Key the stored modules by their names in the model, and check that they fit there."""
    modules, unused = {}, []
    for name, module in stored.items():
        if module.weight is not None and meta_model.key_of(f"{name}.weight")[1]:
            module.weight.fail("is merged or split by transformers, which f8sub does only for plain stacks of experts")
        if (own := meta_model.module_name(name)) is not None:
            _check_fit(module, meta_model.modules[own])
            modules[own] = module
        elif not any(re.search(p, f"{name}.weight") for p in meta_model.model._keys_to_ignore_on_load_unexpected or ()):
            unused.append(name)
    if unused:
        names = ", ".join(grouped_names(sorted(unused)))
        warnings.warn(f"The model of {meta_model.folder.config.where} has no place for {names}", stacklevel=3)
    return modules


def _check_fit(stored: StoredModule, module: nn.Module) -> None:
    is_layer = any(slot.attribute == "weight" and not slot.is_experts for slot in slots_of(module, ""))
    if stored.weight is not None and not is_layer:
        stored.weight.fail(f"is quantized, but belongs to a {type(module).__name__}, not to a linear layer")
    for part, heads in head_counts(module).items():
        spec, shape, scale, *_ = stored.parts.get(part, StoredPart(Float8Spec()))
        if scale is not None and spec.strategy == "attn_head" and shape[0] != heads:
            scale.fail(f"has shape {list(scale.shape)}, but the model's {heads} heads need {[heads, 1, 1]}")


def _to_quantize(
    chosen: selection.Selection, config: Config, meta_model: MetaModel, dense: dict[str, Stored]
) -> dict[str, StoredModule]:
    """The weights that can be quantized on their way in, by `read_parts`. `apply_` does the others."""
    spec = config._specs.get("weight")
    if spec is None or not is_plain(spec):
        return {}
    holders = _holders(meta_model.model)
    slots = {slot.module_name: slot for slot in chosen.slots if len(holders[id(slot.weight)]) == 1}
    weights = meta_model.weights_of([s for s in slots.values() if not (spec.mx_rule and s.is_transposed)], dense)
    return {
        name: StoredModule(weight, {"weight": StoredPart(as_stored(spec, slots[name]))})
        for name, weight in weights.items()
    }


def _check_device(device: torch.device, schemes: list[Collection[str]], mm_config: Float8MMConfig) -> None:
    """`schemes` names the quantized parts of each module."""
    gpu, needs_hardware = hardware.describe(device), schemes and not is_emulated(mm_config)
    only_decodes = not any("weight" in names and "input" in names for names in schemes)
    if gpu and needs_hardware and (refusal := hardware.float8_refusal(gpu, only_decodes=only_decodes)):
        raise ValueError(refusal)


class _Unread(NamedTuple):
    """transformers reads a tensor, when its turn comes, by indexing it with `...`."""

    stored: Stored

    def __getitem__(self, index: Any) -> torch.Tensor:  # type: ignore[override]
        return self.stored.read()[index]


def _with_dense_tensors(
    meta_model: MetaModel,
    dtype: torch.dtype,
    dense: dict[str, Stored],
    modules: dict[str, StoredModule],
    stacks: Stacks,
) -> Any:
    """In place of each weight that is to be float8, the model has one NaN, expanded."""
    state: dict[str, Any] = {name: _Unread(stored) for name, stored in dense.items()}

    def stand_in(shape: Sequence[int]) -> torch.Tensor:
        return torch.full((), math.nan, dtype=dtype, device="cpu").expand(shape)

    state |= {key: stand_in(found.stack.slot.shape) for key, found in stacks.items()}
    ties = meta_model.model.all_tied_weights_keys
    for name, module in modules.items():
        if module.weight is None:
            continue
        key = plain_name(module.weight.name)
        other_end = modules.get(ties.get(f"{name}.weight", "").removesuffix(".weight"))
        if "weight" not in module.parts:
            state[key] = _Unread(module.weight)
        elif other_end is None or not _are_equal(module, other_end):  # Else transformers restores the tie.
            state[key] = stand_in(module.weight.shape)

    options, file = {}, meta_model.folder.path / GENERATION_FILE
    if file.exists():
        settings = read_json(file)
        try:
            options["generation_config"] = import_transformers().GenerationConfig.from_dict(settings.fields)
        except (TypeError, ValueError) as error:
            settings.fail(str(error))
    model, report = meta_model.model_class.from_pretrained(
        None, config=meta_model.config, state_dict=state, dtype=dtype, output_loading_info=True, **options
    )
    refuse_missing(meta_model.folder.path, list(report["missing_keys"]))
    # transformers saves by the rules that it used, and has not seen these experts one by one.
    unused = {repr(found.stack.converter): found.stack.converter for found in stacks.values() if found.stack.converter}
    model._weight_conversions += [rule for text, rule in unused.items() if text not in repr(model._weight_conversions)]
    return model


def _are_equal(first: StoredModule, second: StoredModule) -> bool:
    """Whether two ends of a tie were written with the same float8 weight."""
    ours, theirs = (read_parts(module).get("weight") for module in (first, second))
    if ours is None or theirs is None or ours.spec != theirs.spec or not is_plain(ours.spec):
        return False
    codes = [read_codes(module.weight, ours).view(torch.uint8) for module in (first, second) if module.weight]
    return torch.equal(ours.scale, theirs.scale) and torch.equal(*codes)  # type: ignore[arg-type]


def _holders(model: nn.Module) -> dict[int, list[WeightSlot]]:
    holders = defaultdict(list)
    for name, module in model.named_modules():
        for slot in parameter_slots(module, name):
            holders[id(slot.weight)].append(slot)
    return holders


def _fill_experts_(model: nn.Module, stacks: Stacks, device: torch.device, mm_config: Float8MMConfig) -> None:
    holders = _holders(model)
    ties = {key: holders[id(model.get_parameter(key))] for key in stacks}
    for key, found in stacks.items():
        parameter = nn.Parameter(found.read(ties[key][0], device, mm_config), requires_grad=False)
        for end in ties[key]:
            setattr(end.module, end.attribute, parameter)


def _fill_(model: nn.Module, modules: dict[str, StoredModule], device: torch.device, mm_config: Float8MMConfig) -> None:
    holders = _holders(model)
    ties = {name: holders[id(model.get_submodule(name)._parameters.get("weight"))] for name in modules}
    # Of a tie's two ends, the linear layer has the input's scheme, so it comes last.
    for name in sorted(modules, key=lambda name: not isinstance(model.get_submodule(name), nn.Embedding)):
        stored, module = modules[name], model.get_submodule(name)
        found, slot = read_parts(stored), WeightSlot(name, module, "weight")
        if stored.weight is None:
            parts.set_attention_(module, found)
            continue
        specs = {part: value.spec for part, value in found.items()}
        if "weight" in found and is_plain(specs["weight"]):
            codes = read_codes(stored.weight, found["weight"]).to(device)
            weight = parts.float8_weight(codes, found["weight"], slot.weight.dtype, slot.is_transposed)
            parameter = nn.Parameter(parts.with_input(weight, found.get("input"), mm_config), requires_grad=False)
            for end in ties[name]:
                setattr(end.module, end.attribute, parameter)
        if parts.needs_quantizers(slot, specs) and not all(simulated.can_simulate(end.module) for end in ties[name]):
            stored.weight.fail("has a scheme that no Float8Tensor holds, which needs a plain nn.Linear or nn.Embedding")
        if "weight" in found and not is_plain(specs["weight"]):
            for end in ties[name]:
                parts.code_weight_(end, found["weight"], read_codes(stored.weight, found["weight"]))
        parts.set_activations_(slot, found)
