"""The model that a diffusers folder describes, without its weights, and checked against the folder's tensors."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from ...checkpoint.counts import building_within
from ...checkpoint.dialects import CONFIG_KEYS
from ...checkpoint.documents import CheckpointError, shortened
from ...checkpoint.layout import StoredModule
from ...checkpoint.reader import Folder
from ...checkpoint.tensor_files import Stored
from ...core.quiet import quietly
from ...models.slots import slots_of
from ...quantization.report import grouped_names
from ...quantization.selection import Identity

if TYPE_CHECKING:
    from diffusers import ModelMixin

DTYPE_KEY = "dtype"  # diffusers records none, and in a float8 folder too few dense tensors may be left to tell it.


class MetaModel(NamedTuple):
    """Its parameters are on the meta device, in their final dtypes. Its buffers are real."""

    model: "ModelMixin"
    quantized: dict[str, StoredModule]
    dense: dict[str, Stored]  # By their keys in the state dict.


def meta_model_of(folder: Folder, dtype: torch.dtype) -> MetaModel:
    model = _built(folder, dtype)
    layers = {name: module for name, module in model.named_modules() if slots_of(module, name)}
    quantized, dense = folder.modules(lambda name: Identity.of(layers[name], name) if name in layers else None)
    state = model.state_dict()
    for name, module in quantized.items():
        if module.weight is None:
            raise CheckpointError(f"{folder.path} has q, k or v scales for {name}, which diffusers cannot apply")
        if name not in layers and f"{name}.weight" in state:
            module.weight.fail(f"is quantized, but is no linear layer of a {type(model).__name__}")
    _check_tensors(folder, model, state, dense | {f"{n}.weight": m.weight for n, m in quantized.items() if m.weight})
    quantized = {name: module for name, module in quantized.items() if name in layers}
    return MetaModel(model, quantized, {name: stored for name, stored in dense.items() if name in state})


def dtype_of(model: "ModelMixin", key: str, dtype: torch.dtype) -> torch.dtype:
    """A model's class names the modules that stay in float32 whatever the dtype of the others."""
    return dtype if set(key.split(".")).isdisjoint(model._keep_in_fp32_modules or ()) else torch.float32


def _built(folder: Folder, dtype: torch.dtype) -> "ModelMixin":
    try:
        with quietly():  # It imports more of torchao, which warns.
            import diffusers.models.modeling_utils
            from accelerate import init_empty_weights
    except ImportError as error:
        message = f"{folder.path} holds a model of diffusers ({error}): pip install 'f8sub[diffusers]'"
        raise ImportError(message) from error
    name = folder.config.get("_class_name", str)
    kind = getattr(diffusers, name, None)
    if not isinstance(kind, type) or not issubclass(kind, diffusers.ModelMixin):
        folder.config.fail(
            f"diffusers {diffusers.__version__} has no model {shortened(name)}. Upgrade it; or build the model "
            "yourself, and use quantize_ and save_model."
        )
    settings = {key: value for key, value in folder.config.fields.items() if key not in (*CONFIG_KEYS, DTYPE_KEY)}
    try:
        with building_within(folder.config, folder.tensors.values()), init_empty_weights(False), _by_default(dtype):
            model = kind.from_config(settings)  # type: ignore[attr-defined]
    except CheckpointError:
        raise
    except Exception as error:  # A constructor checks few of its arguments, and fails in any way.
        folder.config.fail(f"diffusers cannot build a {name} from it: {type(error).__name__}: {error}")
    for key, parameter in model.named_parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype_of(model, key, dtype))
    return model.eval()


@contextmanager
def _by_default(dtype: torch.dtype) -> Iterator[None]:
    """diffusers builds a model under this default, and a buffer that no file holds may follow it."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _check_tensors(folder: Folder, model: nn.Module, state: dict[str, torch.Tensor], found: dict[str, Stored]) -> None:
    kind = type(model).__name__
    if missing := [key for key in state if key not in found]:
        raise CheckpointError(f"{folder.path} lacks what a {kind} needs: {', '.join(grouped_names(missing)[:5])}")
    for key, tensor in state.items():
        if found[key].shape != tensor.shape:
            found[key].fail(f"has shape {list(found[key].shape)}, but its {kind} needs {list(tensor.shape)}")
        if tensor.is_floating_point() and not found[key].dtype.is_floating_point:
            found[key].fail(f"is {found[key].dtype}, but its {kind} needs floating-point values")
    expected = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    if unused := [key for key in found if key not in state and not any(re.search(p, key) for p in expected)]:
        warnings.warn(f"A {kind} has no place for {', '.join(grouped_names(unused))} of {folder.path}", stacklevel=5)
