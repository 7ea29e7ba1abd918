"""`load_pretrained`: f8sub finds a checkpoint and its class, and `from_pretrained` loads it with our quantizer."""

import os
import warnings
from pathlib import Path
from types import EllipsisType
from typing import Any, NamedTuple

import torch

from ...checkpoint.documents import read_json
from ...checkpoint.folders import CODE_FILES, COMPANION_FILES, GENERATION_FILE, Access, PathOrId, locate
from ...checkpoint.reader import Folder
from ...checkpoint.tensor_files import Stored
from ...core.formats import DENSE_DTYPES, check_dense_dtype, dtype_name
from ...core.specs import Float8MMConfig, checked_mm_config
from ...quantization.config import Config, check_config
from .meta_model import MetaModel, import_transformers, refuse_missing
from .origins import note_origin_

Device = torch.device | str | int


def load_pretrained(
    path_or_id: PathOrId,
    config: Config | None = None,
    *,
    device: Device | None = None,
    device_map: Device | dict[str, Device] | None = None,
    max_memory: dict[int | str, int | str] | None = None,
    dtype: torch.dtype | str | None = None,
    mm_config: Float8MMConfig | None = None,
    attn_implementation: str | None = None,
    experts_implementation: str | None = None,
    subfolder: str = "",
    revision: str | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
    cache_dir: PathOrId | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """A model of transformers or diffusers, in eval mode, from a folder or huggingface.co. Float8 codes are kept.

    The arguments that are not listed here mean what they do in transformers' `from_pretrained`.

    Args:
        path_or_id: A checkpoint in a float8 format, or a dense one.
        config: Applied as by `quantize_`. Dense weights are quantized as they are read.
        device: Where the whole model goes; by default, the CPU. Unlike `device_map`, it needs no accelerate.
        dtype: Of the model's activations and dense weights. By default, or if "auto", the checkpoint's.
        mm_config: How the products of a float8 checkpoint are computed.
        trust_remote_code: Run the model code that the checkpoint brings.
    """
    if config is not None:
        check_config(config)
    if device is not None and device_map is not None:
        raise ValueError("Give device or device_map, not both")
    dtype, mm_config = checked_dtype(dtype), checked_mm_config(mm_config)
    target = torch.empty(0, device="cpu" if device is None else device).device if device_map is None else None
    # A model keeps no token, so what `save_pretrained` will copy is fetched now.
    extras = [GENERATION_FILE, *(CODE_FILES if trust_remote_code else ()), *(COMPANION_FILES if token else ())]
    folder = Folder(locate(path_or_id, revision, extras, Access(subfolder or "", token, local_files_only, cache_dir)))
    if (folder.path / "adapter_config.json").exists():
        warnings.warn(f"The adapter in {folder.path} is not applied; use peft.PeftModel.from_pretrained", stacklevel=2)
    dtype = dtype or folder.dtype
    meta_model = MetaModel(folder, dtype, trust_remote_code)

    from .from_pretrained import Prepared
    from .quantizer import F8subConfig

    settings = F8subConfig(config)
    settings.prepared = Prepared(meta_model, target, mm_config)
    kernels = {"attn_implementation": attn_implementation, "experts_implementation": experts_implementation}
    model, report = meta_model.model_class.from_pretrained(
        None,
        config=meta_model.config,
        state_dict={name: _Unread(stored) for name, stored in folder.tensors.items()},
        quantization_config=settings,
        dtype=dtype,
        device_map=device_map,
        max_memory=max_memory,
        generation_config=_generation_config(folder.path / GENERATION_FILE),
        output_loading_info=True,
        **{name: value for name, value in kernels.items() if value is not None},
    )
    refuse_missing(folder.path, list(report["missing_keys"]))
    vars(model.config).pop("quantization_config", None)  # Programs build dense models from this config.
    model.name_or_path = model.config.name_or_path = os.fspath(path_or_id)
    note_origin_(model, folder.path, may_download=not (token or local_files_only))
    return model


def checked_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    named: Any = next((dense for dense in DENSE_DTYPES if dtype == dtype_name(dense)), dtype)
    check_dense_dtype(named, "dtype")
    return named


class _Unread(NamedTuple):
    """transformers reads a tensor, when its turn comes, by indexing it with `...`."""

    stored: Stored

    def __getitem__(self, index: EllipsisType) -> torch.Tensor:  # type: ignore[override]
        return self.stored.read()[index]


def _generation_config(file: Path) -> object:
    if not file.exists():
        return None
    settings = read_json(file)
    try:
        return import_transformers().GenerationConfig.from_dict(settings.fields)
    except (TypeError, ValueError) as error:
        settings.fail(str(error))
