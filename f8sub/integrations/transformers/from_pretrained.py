"""One call of `from_pretrained`, from the empty model to the quantized one."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform
from transformers.integrations.accelerate import get_device

from ...checkpoint import folders
from ...checkpoint.documents import CheckpointError
from ...checkpoint.reader import Folder
from ...checkpoint.tensor_files import INDEX_FILE, SINGLE_FILE
from ...core.specs import Float8MMConfig
from ...models.slots import WeightSlot
from ...quantization import parts, selection
from ...quantization.config import Config
from ...quantization.fuse import fuse_
from ...quantization.quantize import apply_, quantize_
from ...tensor import Float8Tensor
from .conversions import NOWHERE, StandIns, Withhold
from .filling import fill_
from .load_plan import LoadPlan, plan_for, separable
from .meta_model import MetaModel, refuse_missing, tied_copy
from .origins import note_origin_
from .placement import without_dispatch


class Prepared(NamedTuple):
    """What `load_pretrained` has already found out, and its arguments that `from_pretrained` does not have."""

    meta_model: MetaModel | None = None
    device: torch.device | None = None
    mm_config: Float8MMConfig = Float8MMConfig()


class Load:
    def __init__(self, config: Config | None, prepared: Prepared, is_float8: bool) -> None:
        self.config, self.prepared, self.is_float8 = config, prepared, is_float8
        self.device_map: Mapping[str, torch.device | str | int] | None = None
        self.plan = LoadPlan({}, {}, {}, None, set(), [], [])
        self.float8_keys: set[str] = set()
        self.to_convert: dict[str, WeightSlot] = {}  # Read by transformers, and quantized on their way in.
        self.withhold: Withhold | None = None

    def begin(self, model: PreTrainedModel, dtype: torch.dtype, files: Sequence[str]) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("f8sub does not load into transformers' tensor parallelism; load, then use f8sub.parallel")
        self.model, self.dtype, self.files = model, dtype, [Path(file) for file in files]
        self.shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}

    def rules(self, theirs: list[WeightTransform]) -> list[WeightTransform]:
        """Plan the load, now that the files' names can be mapped onto the model, and add our step."""
        meta_model = self.prepared.meta_model
        if meta_model is None and (folder := self._folder()) is not None:
            meta_model = MetaModel.like(self.model, folder, theirs)
        skeleton = tied_copy(self.model) if meta_model is None else meta_model.model
        if meta_model is not None:
            self.plan = plan_for(meta_model, self.config)
            if self.prepared.meta_model is not None:
                refuse_missing(meta_model.folder.path, self.plan.missing)
        elif self.config is not None:
            self.plan = self.plan._replace(chosen=selection.select(skeleton, self.config))
        if self.config is not None and self.plan.chosen is not None:
            slots = separable(self.plan.chosen, self.config, skeleton)
            simple = (slot for slot in slots if not parts.needs_quantizers(slot, self.config._specs))
            self.to_convert = {slot.key: self._own(slot) for slot in simple}
            for key in self.plan.weights:
                self.to_convert.pop(key, None)
        self.float8_keys = {*self.plan.weights, *self.to_convert}
        self.withhold = Withhold(self.plan, theirs, StandIns(self.plan.weights, self.dtype, self._device_of))
        self.ignored = self.model._keys_to_ignore_on_load_unexpected
        self.model._keys_to_ignore_on_load_unexpected = {*(self.ignored or ()), NOWHERE}
        return [self.withhold, *theirs]

    def finish(self, fuses: bool) -> None:
        model, config, plan = self.model, self.config, self.plan
        model._keys_to_ignore_on_load_unexpected = self.ignored
        if self.withhold is not None:
            self.withhold.names.clear()  # transformers loads an adapter by the same rules.
        self._check_shapes()
        # transformers saves by the rules that it used, and has not seen these experts one by one.
        unused = {repr(rule): rule for found in plan.stacks.values() if (rule := found.stack.converter)}
        used = repr(model._weight_conversions)
        model._weight_conversions += [rule for text, rule in unused.items() if text not in used]
        with without_dispatch(model):
            fill_(model, plan, config, self.prepared.mm_config, self.prepared.device)
            if self.prepared.device is not None:
                model.to(self.prepared.device)
            if config is not None and plan.chosen is not None:
                selection.warn_of_unused_patterns(model, config)
                slots = [self._own(slot) for slot in plan.chosen.slots]
                attention = {name: model.get_submodule(name) for name in plan.chosen.attention}
                apply_(model, config, plan.chosen._replace(slots=slots, attention=attention))
            elif config is not None:
                quantize_(model, config)
        if fuses and not any(isinstance(parameter, Float8Tensor) for parameter in model.parameters()):
            warnings.warn("fuse=True changed nothing, because the model has no Float8Tensor weights", stacklevel=2)
        elif fuses and not (report := fuse_(model)).fused:
            warnings.warn(f"fuse=True changed nothing. {report}", stacklevel=2)

    def _own(self, slot: WeightSlot) -> WeightSlot:
        return slot._replace(module=self.model.get_submodule(slot.module_name))

    def _device_of(self, key: str) -> torch.device:
        return torch.device(get_device(self.device_map, key, valid_torch_device=True))

    def _folder(self) -> Folder | None:
        """The folder, if the files that transformers has found are the ones that our reader takes from it."""
        path, folder = self.files[0].parent if self.files else None, None
        if path is not None and (path / folders.CONFIG_FILE).exists():
            note_origin_(self.model, path)
            is_single = (path / SINGLE_FILE).exists()
            is_sharded = self.files[0].suffix == ".safetensors" and (path / INDEX_FILE).exists()
            if self.files[0].name == SINGLE_FILE if is_single else is_sharded:
                folder = Folder(path)
        if folder is not None and {stored.file for stored in folder.tensors.values()} <= set(self.files):
            return folder
        if self.is_float8:
            raise CheckpointError(
                f"f8sub reads a float8 checkpoint from {SINGLE_FILE} or {INDEX_FILE}, beside its config.json; it takes "
                "no pickles, variant= or state_dict="
            )
        return None

    def _check_shapes(self) -> None:
        """With a quantizer, transformers takes a tensor of any shape."""
        for key, tensor in self.model.state_dict().items():
            if tensor.shape != self.shapes.get(key, tensor.shape):
                shapes = list(tensor.shape), list(self.shapes[key])
                raise CheckpointError(
                    f"{key} has shape {shapes[0]} in the checkpoint, but the config means {shapes[1]}"
                )
