"""A checkpoint's transformers model without any weights, and how the files' names map onto it."""

import copy
import functools
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...checkpoint.counts import building_within
from ...checkpoint.dialects import CONFIG_KEYS
from ...checkpoint.documents import CheckpointError, shortened
from ...checkpoint.reader import Folder
from ...checkpoint.tensor_files import Stored
from ...core.quiet import quietly
from ...core.scheme import Float8Spec, axes_of, spec_of_blocks
from ...models.attention import is_attention
from ...models.slots import WeightSlot
from ...quantization.selection import Identity
from .expert_names import stacks_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightTransform

# The first two can name a kernel on the hub, which transformers would download and run.
_NOT_FROM_A_FILE = ("attn_implementation", "experts_implementation", *CONFIG_KEYS)
_NO_RULES: Any = (), ()


def import_transformers(user: str = "Loading or saving a model") -> Any:
    try:
        with quietly():  # It imports more of torchao, which warns.
            import transformers
            import transformers.modeling_utils
    except ImportError as error:
        raise ImportError(f"{user} needs transformers ({error}): pip install 'transformers>=5.17'") from error
    return transformers


def tied_copy(model: "PreTrainedModel") -> "PreTrainedModel":
    """`from_pretrained` ties weights only after it has loaded them, but ties decide which layers are quantized."""
    model = copy.deepcopy(model)
    model.tie_weights(recompute_mapping=False)
    return model


class MetaModel:
    def __init__(self, folder: Folder, dtype: torch.dtype, trust_remote_code: bool) -> None:
        self.folder = folder
        transformers = import_transformers()
        try:
            self.config, self.model_class = _config_and_class(transformers, folder, trust_remote_code)
            with torch.device("meta"), building_within(folder.config, folder.tensors.values()):
                self.model = self.model_class._from_config(copy.deepcopy(self.config), dtype=dtype)
        except CheckpointError:
            raise
        except Exception as error:  # A wrong field can fail in any way, deep inside a model's constructor.
            cause = " ".join(str(error).split())
            raise CheckpointError(f"{folder.config.where}: transformers cannot build this model: {cause}") from error

        from transformers.conversion_mapping import get_model_conversion_mapping

        self._index(get_model_conversion_mapping(self.model))

    @classmethod
    def like(cls, model: "PreTrainedModel", folder: Folder, rules: Sequence["WeightTransform"]) -> "MetaModel":
        """For a model that `from_pretrained` has built, and is about to load by these rules."""
        self = cls.__new__(cls)
        self.folder, self.config, self.model_class, self.model = folder, model.config, type(model), tied_copy(model)
        self._index(copy.deepcopy(rules))  # A rule remembers that it has matched, and is then used for saving.
        return self

    def _index(self, rules: Sequence["WeightTransform"]) -> None:
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self._rules: Any = [
            [rule for rule in rules if isinstance(rule, kind)] for kind in (WeightRenaming, WeightConverter)
        ]
        self.modules: dict[str, nn.Module] = dict(self.model.named_modules(remove_duplicate=False))
        self.state: dict[str, torch.Tensor] = self.model.state_dict(keep_vars=True)
        self._known = self.state | {f"{name}.k_scale": m for name, m in self.modules.items() if is_attention(m)}
        self.stacks = stacks_of(self.model)
        self.key_of = functools.cache(self._key_of)  # Each name is asked for several times, and meets every regex.

    def _key_of(self, name: str) -> tuple[str | None, bool]:
        """A file's tensor in the model, if it has a place; and whether it is merged or split on the way."""
        from transformers.core_model_loading import rename_source_key

        for rules in self._rules, _NO_RULES:
            key, converter = rename_source_key(name, *rules, self.model.base_model_prefix, self._known)
            if key in self._known:
                return key, converter is not None
        return None, False

    def converter_of(self, name: str) -> Any:
        """The rule that merges, splits or turns a file's tensor, if one does."""
        from transformers.core_model_loading import rename_source_key

        renamings, converters = self._rules if self.key_of(name)[1] else _NO_RULES
        return next((rule for rule in converters if rename_source_key(name, renamings, [rule])[1]), None)

    def own_name(self, name: str) -> str:
        """The model's name for a tensor, unless it has none for just that tensor."""
        key, is_converted = self.key_of(name)
        return name if key is None or is_converted else key

    def module_name(self, name: str) -> str | None:
        """The model's name for a layer or an attention module of the files."""
        keys = (self.key_of(f"{name}.{leaf}") for leaf in ("weight", "k_scale"))
        return next((key.rpartition(".")[0] for key, is_converted in keys if key and not is_converted), None)

    def layer_name(self, name: str) -> str | None:
        """As `module_name`, but experts, one or all, give the name of their stack."""
        keys = (self.key_of(tensor)[0] for tensor in (f"{name}.weight", name))
        return next((self.stacks[key].slot.name for key in keys if key in self.stacks), None) or self.module_name(name)

    def identify(self, name: str) -> Identity | None:
        own = self.module_name(name)
        return None if own is None else Identity.of(self.modules[own], own, name)

    def check_tensors(self, tensors: dict[str, Stored], already_found: Iterable[str] = ()) -> list[str]:
        """Check that each tensor has its shape. Returns the weights that would keep their random initial values."""
        found, converted = set(already_found), defaultdict(list)
        for name, stored in tensors.items():
            key, is_converted = self.key_of(name)
            if key not in self.state:
                continue
            if is_converted:
                converted[key].append(stored)
            elif stored.shape != (expected := tuple(self.state[key].shape)):
                stored.fail(f"has shape {list(stored.shape)}, but config.json means {list(expected)}")
            if self.state[key].is_floating_point() and not stored.dtype.is_floating_point:
                stored.fail(f"is {stored.dtype}, where the model has floats; f8sub reads float8 and dense weights")
            found.add(key)
        for key, sources in converted.items():
            found |= (targets := self._split_with(key))
            if sum(math.prod(s.shape) for s in sources) < sum(self.state[target].numel() for target in targets):
                sources[0].fail(f"and {len(sources) - 1} others are too few or too small to make up {key}")
        filled = {id(self.state[key]) for key in found}
        return [key for key, tensor in self.state.items() if id(tensor) not in filled and not self._is_optional(key)]

    def _split_with(self, key: str) -> set[str]:
        """All that one tensor becomes, where `key` is the first of its parts."""
        splits = (rule.target_patterns for rule in self._rules[1] if rule.target_patterns[0] in key)
        return ({key} | {key.replace(first, part) for first, *parts in splits for part in parts}) & self.state.keys()

    def _is_optional(self, key: str) -> bool:
        """A checkpoint may lack fixed tables, and buffers that the model says it can do without."""
        patterns = () if isinstance(self.state[key], nn.Parameter) else self.model._keys_to_ignore_on_load_missing or ()
        is_counter = key.endswith("num_batches_tracked")
        return (
            is_counter or key in (self.model._keys_to_ignore_on_save or ()) or any(re.search(p, key) for p in patterns)
        )

    def weights_of(self, slots: list[WeightSlot], tensors: dict[str, Stored]) -> dict[str, Stored]:
        """By the layer's name in the model, those weights that a file holds just as the layer does."""
        layers = (slot for slot in slots if slot.attribute == "weight" and slot.is_called and not slot.is_experts)
        wanted = {f"{slot.module_name}.weight" for slot in layers}
        by_key = {self.own_name(name): stored for name, stored in tensors.items() if not self.key_of(name)[1]}
        return {key.removesuffix(".weight"): stored for key, stored in by_key.items() if key in wanted}


def as_stored(spec: Float8Spec, slot: WeightSlot) -> Float8Spec:
    """A Conv1D weight is [K, N] in a file, so its blocks are transposed as well, and are then no MX blocks."""
    blocks = [axis.block for axis in axes_of(spec, "weight")]
    return spec_of_blocks(blocks[:: -1 if slot.is_transposed else 1], slot.weight.shape, spec.dtype, spec.mx_rule)


def refuse_missing(folder: Path, keys: list[str]) -> None:
    if keys:
        more = f" and {len(keys) - 1} more tensors" if len(keys) > 1 else ""
        raise CheckpointError(f"{folder} lacks {min(keys)}{more}, which the model of its config.json needs")


def _config_and_class(transformers: Any, folder: Folder, trust_remote_code: bool) -> tuple[Any, Any]:
    # transformers spells infinity, which Mamba's configs hold, as an object.
    settings = transformers.PreTrainedConfig._decode_special_floats(_cleaned(folder.config.fields))
    model_type = folder.config.get("model_type", str)
    remote = folder.config.child("auto_map")
    architecture = next(iter(folder.config.get("architectures", list, [])), "")
    if remote.fields and trust_remote_code:
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        models = [name for key, name in remote.fields.items() if key.startswith("AutoModel")]
        chosen = next((name for name in models if name.endswith(f".{architecture}")), None) or models[0]
        classes = [get_class_from_dynamic_module(n, folder.path) for n in (remote.get("AutoConfig", str), chosen)]
        return classes[0].from_dict(settings), classes[1]
    named: Any = getattr(transformers, str(architecture), None)
    is_built_in = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    if model_type not in transformers.CONFIG_MAPPING:
        if is_built_in:  # Kimi-K2 is a DeepSeek-V3. transformers finds a model's rules for loading by its type.
            if remote.fields:
                way = "For the code in its folder, pass trust_remote_code=True"
                warnings.warn(f"{folder.path} runs as transformers' own {architecture}. {way}", stacklevel=4)
            own = {key: value for key, value in settings.items() if key not in ("model_type", "auto_map")}
            return named.config_class.from_dict(own), named
        way_out = "to run the code in its folder, pass trust_remote_code=True" if remote.fields else "upgrade it"
        folder.config.fail(f"transformers does not know the model_type {shortened(model_type)}; {way_out}")
    config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
    if is_built_in:
        return config, named
    kinds = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING
    return config, next(mapping for mapping in kinds if type(config) in mapping)[type(config)]


def _cleaned(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return copy.deepcopy(settings)
    return {key: _cleaned(value) for key, value in settings.items() if not key.lstrip("_").startswith(_NOT_FROM_A_FILE)}
