"""`F8subConfig`, and the `HfQuantizer` by which transformers loads and saves our models. Saved models name both."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...core.formats import MX_BLOCK, check_dense_dtype
from ...nn.parent import WeakModule
from ...quantization.config import Config, check_config
from ...quantization.quantize import dequantize_, model_bytes
from ...quantization.save_guard import is_quantized, update_guards_
from .conversions import Quantize
from .from_pretrained import Load, Prepared
from .norms import update_norm_hooks_
from .saving import restore_conversions_, state_to_save_

METHOD = "f8sub"


class F8subConfig(QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=)`, which then quantizes each weight as it is read.

    Args:
        config: Applied as by `quantize_`. None leaves the weights as the checkpoint has them.
        fuse: Also apply `fuse_`.
    """

    stored: dict[str, object] | None = None  # A float8 checkpoint's own settings.
    prepared: Prepared  # `load_pretrained` hands this to the quantizer.

    def __init__(self, config: Config | None, fuse: bool = False) -> None:
        if config is not None:
            check_config(config)
        if not isinstance(fuse, bool):
            raise TypeError(f"fuse must be True or False; got {fuse!r}")
        self.quant_method, self.config, self.fuse = METHOD, config, fuse

    def to_dict(self) -> dict[str, object]:
        """This is for reading. A saved folder describes its layers in compressed-tensors' terms."""
        return copy.deepcopy(self.stored) or {"quant_method": METHOD, "config": repr(self.config), "fuse": self.fuse}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, F8subConfig) and vars(self) == vars(other)


@register_quantizer(METHOD)
class F8subQuantizer(HfQuantizer):
    """Every quantized model has one as its `hf_quantizer`, however it came to be quantized."""

    is_trainable = is_compileable = True
    _load: Load | None = None

    def __init__(self, quantization_config: F8subConfig, **options: object) -> None:
        # Told that the files are quantized, transformers would read all of them at once, and keep their dtypes.
        super().__init__(quantization_config, pre_quantized=False)

    def validate_environment(
        self, device_map: Mapping[str, torch.device | str | int] | str | None, **others: object
    ) -> None:
        """This is the first call of a load. It comes again once a `device_map` like "auto" is worked out."""
        settings = self.quantization_config
        if self._load is None:
            self._load = Load(
                settings.config, settings.__dict__.pop("prepared", Prepared()), settings.stored is not None
            )
        if isinstance(device_map, Mapping):
            if on_disk := [name or "the model" for name, device in device_map.items() if device == "disk"]:
                raise ValueError(
                    f"The device_map puts {on_disk[0]} on disk, and f8sub offloads only to the CPU; allow more memory "
                    "with max_memory"
                )
            self._load.device_map = device_map

    def preprocess_model(
        self, model: PreTrainedModel, dtype: torch.dtype, checkpoint_files: Sequence[str] | None, **others: object
    ) -> None:
        """The model is not marked `is_quantized`, which would forbid `float()` and `half()`."""
        check_dense_dtype(dtype, "dtype")
        if self._load is not None:
            self._load.begin(model, dtype, checkpoint_files or ())

    def update_weight_conversions(self, rules: list[WeightTransform], *model: PreTrainedModel) -> list[WeightTransform]:
        return rules if self._load is None else self._load.rules(rules)

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: torch.Tensor) -> float:
        """A float8 element is one byte, and its share of the scales."""
        is_float8 = self._load is not None and param_name in self._load.float8_keys
        return 1 + 1 / MX_BLOCK if is_float8 else param.element_size()

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **others: object) -> bool:
        return self._load is not None and param_name in self._load.to_convert

    def get_quantize_ops(self) -> Quantize:
        return Quantize(self._load.to_convert, self.quantization_config.config)  # type: ignore[union-attr]

    def postprocess_model(self, model: PreTrainedModel, **others: object) -> None:
        load, self._load = cast(Load, self._load), None
        vars(model.config.get_text_config(decoder=True)).pop("quantization_config", None)
        model.config.quantization_config = self.quantization_config
        load.finish(self.quantization_config.fuse)
        update_guards_(model)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # transformers saves the adapter alone.
            return None, {}
        update_guards_(model)  # Its layers may have been dequantized one by one.
        return state_to_save_(model) if is_quantized(model) else None, {}

    def dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        dequantize_(model)
        return model if dtype is None else model.to(dtype)


def update_quantizer_(model: PreTrainedModel) -> None:
    """A model has our quantizer just while it is quantized, so that a dense one can be unpickled without f8sub."""
    present, is_wanted = getattr(model, "hf_quantizer", None), is_quantized(model)
    update_norm_hooks_(model, is_wanted)
    if is_wanted:
        model.hf_quantizer = present or F8subQuantizer(F8subConfig(None))
        model.get_memory_footprint = functools.partial(memory_footprint, WeakModule(model))
        return
    if getattr(vars(model).get("get_memory_footprint"), "func", None) is memory_footprint:
        del model.get_memory_footprint
    if isinstance(present, F8subQuantizer):
        del model.hf_quantizer
        vars(model.config).pop("quantization_config", None)
        restore_conversions_(model)


def memory_footprint(model: WeakModule, return_buffers: bool = True) -> int:
    """transformers has no hook for this, and would count a float8 weight at the size of its dense dtype."""
    return model_bytes(model.get()) - (0 if return_buffers else sum(buffer.nbytes for buffer in model.get().buffers()))
