"""Which of a checkpoint's tensors f8sub reads itself, and what they become. transformers reads the others."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import nn

from ...checkpoint.layout import StoredModule, StoredPart
from ...checkpoint.tensor_files import Stored
from ...checkpoint.values import read_codes, read_parts
from ...core.scheme import Float8Spec, is_plain
from ...models.attention import head_counts
from ...models.slots import WeightSlot, parameter_slots, slots_of
from ...quantization import selection
from ...quantization.config import Config
from ...quantization.report import grouped_names
from .drafts import is_draft
from .expert_loading import DenseExperts, Float8Experts, dense_experts, take_float8_experts
from .meta_model import MetaModel


class LoadPlan(NamedTuple):
    """Modules go by their names in the model, and weights by their keys in its state dict."""

    modules: dict[str, StoredModule]  # Quantized in the files.
    stacks: dict[str, Float8Experts | DenseExperts]
    dense_layers: dict[str, Stored]  # To be quantized as they are read.
    chosen: selection.Selection | None  # What the config takes, unless the files are already quantized.
    withheld: set[str]  # The files' names for all that transformers must not read.
    weights: list[str]  # Those that f8sub provides.
    missing: list[str]

    @property
    def schemes(self) -> list[Collection[str]]:
        """The quantized parts of each module that comes as float8."""
        stored = [module.parts.keys() for module in self.modules.values()]
        return stored + [found.part_names for found in self.stacks.values()] + [["weight"] for _ in self.dense_layers]


def plan_for(meta_model: MetaModel, config: Config | None) -> LoadPlan:
    """All that the headers can show to be wrong is refused here."""
    folder = meta_model.folder
    stored, dense = folder.modules(meta_model.identify)
    stacks: dict[str, Float8Experts | DenseExperts] = dict(take_float8_experts(stored, dense, meta_model))
    codes = {f"{name}.weight": module.weight for name, module in stored.items() if module.weight}
    missing = meta_model.check_tensors(dense | codes, already_found=stacks)
    modules, chosen, layers = _placed(stored, meta_model), None, {}
    if config is not None and not modules and not stacks:
        chosen = selection.select(meta_model.model, config)
        layers = meta_model.weights_of(separable(chosen, config, meta_model.model), dense)
        for key, found in dense_experts(chosen.slots, dense, meta_model, config).items():
            stacks[key] = found
            for name in found.tensors:
                del dense[name]
    theirs = {tensor.name for name, tensor in dense.items() if meta_model.key_of(name)[0] or not is_draft(name, folder)}
    theirs |= {module.weight.name for module in modules.values() if module.weight and "weight" not in module.parts}
    theirs -= {tensor.name for tensor in layers.values()}
    own = [
        name for name, module in modules.items() if "weight" in module.parts and not _is_tied(name, modules, meta_model)
    ]
    weights = [*stacks, *(f"{name}.weight" for name in (*own, *layers))]
    return LoadPlan(modules, stacks, layers, chosen, folder.tensors.keys() - theirs, weights, missing)


def separable(chosen: selection.Selection, config: Config, model: nn.Module) -> list[WeightSlot]:
    """The weights that can be quantized one by one on their way in. The others wait until the model is whole."""
    spec, holders = config._specs.get("weight"), holders_of(model)
    if spec is None or not is_plain(spec):
        return []
    return [slot for slot in chosen.slots if len(holders[id(slot.weight)]) == 1]


def holders_of(model: nn.Module) -> dict[int, list[WeightSlot]]:
    """By a parameter's id, each place that holds it."""
    holders = defaultdict(list)
    for name, module in model.named_modules():
        for slot in parameter_slots(module, name):
            holders[id(slot.weight)].append(slot)
    return holders


def _placed(stored: dict[str, StoredModule], meta_model: MetaModel) -> dict[str, StoredModule]:
    """Key the stored modules by their names in the model, and check that they fit there."""
    modules, unused, expected = {}, [], meta_model.model._keys_to_ignore_on_load_unexpected or ()
    for name, module in stored.items():
        if module.weight is not None and meta_model.key_of(f"{name}.weight")[1]:
            module.weight.fail("is merged or split by transformers, which f8sub does only for plain stacks of experts")
        if (own := meta_model.module_name(name)) is not None:
            _check_fit(module, meta_model.modules[own])
            modules[own] = module
        elif not is_draft(name, meta_model.folder) and not any(re.search(p, f"{name}.weight") for p in expected):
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


def _is_tied(name: str, modules: dict[str, StoredModule], meta_model: MetaModel) -> bool:
    """Whether the files repeat the float8 weight of the tie's other end, so that transformers may restore the tie."""
    other_end = modules.get(meta_model.model.all_tied_weights_keys.get(f"{name}.weight", "").removesuffix(".weight"))
    return other_end is not None and _are_equal(modules[name], other_end)


def _are_equal(first: StoredModule, second: StoredModule) -> bool:
    ours, theirs = (read_parts(module).get("weight") for module in (first, second))
    if ours is None or theirs is None or ours.spec != theirs.spec or not is_plain(ours.spec):
        return False
    codes = [read_codes(module.weight, ours).view(torch.uint8) for module in (first, second) if module.weight]
    return torch.equal(ours.scale, theirs.scale) and torch.equal(*codes)  # type: ignore[arg-type]
