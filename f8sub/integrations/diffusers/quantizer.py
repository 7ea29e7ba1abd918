"""The hook through which a diffusers model's own `save_pretrained` writes our folder. Saved models name it."""

import torch
from diffusers import ModelMixin
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer

from ...checkpoint.tensor_files import Pending
from ...checkpoint.writer import quantization_config
from ...core.formats import dtype_name
from ...nn.parent import WeakModule
from ...quantization.quantize import dequantize_
from ...quantization.save_guard import is_quantized
from .meta_model import DTYPE_KEY
from .saving import contents_of


class F8subQuantizer(DiffusersQuantizer):
    """diffusers asks `is_serializable`, writes the config, and then asks for the tensors.

    Only in between does the model's config describe float8, since programs build dense models from it.
    """

    is_trainable = False
    is_compileable = True

    def __init__(self, model: ModelMixin) -> None:
        super().__init__(None)
        self._model = WeakModule(model)

    @property
    def is_serializable(self) -> bool:
        """What cannot be saved raises here, with its cause, before any file is touched."""
        model = self._model.get()
        settings = {"quantization_config": quantization_config(contents_of(model)[0])}
        model.register_to_config(**settings, **{DTYPE_KEY: dtype_name(model.dtype)})
        return True

    def get_state_dict_and_metadata(
        self, state_dict: object, safe_serialization: bool = False
    ) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        _restore_config_(model := self._model.get())
        if not safe_serialization:
            raise ValueError("f8sub reads only safetensors files; leave safe_serialization on")
        return {tensor.name: _whole(tensor) for group in contents_of(model)[1] for tensor in group}, {}

    def dequantize(self, model: ModelMixin) -> ModelMixin:
        dequantize_(model)
        return model

    def _process_model_before_weight_loading(self, model: ModelMixin, **options: object) -> None:
        """diffusers' loader never meets this class."""

    _process_model_after_weight_loading = _process_model_before_weight_loading


def update_quantizer_(model: ModelMixin) -> None:
    """Leave the model with our quantizer if it is float8, and else without it. Another tool's stays."""
    present = getattr(model, "hf_quantizer", None)
    if present is None and is_quantized(model):
        model.hf_quantizer = F8subQuantizer(model)
    elif isinstance(present, F8subQuantizer) and not is_quantized(model):
        _restore_config_(model)
        del model.hf_quantizer


def _restore_config_(model: ModelMixin) -> None:
    """diffusers has no call that takes a key out of a config."""
    if "quantization_config" in getattr(model, "_internal_dict", {}):
        kept = {key: value for key, value in model.config.items() if key not in ("quantization_config", DTYPE_KEY)}
        model._internal_dict = FrozenDict(kept)


def _whole(tensor: Pending) -> torch.Tensor:
    (whole,) = tensor.pieces()
    return whole
