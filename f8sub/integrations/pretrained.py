"""`load_pretrained` and `save_pretrained`, which hand a model to the code for its library."""

import functools
import inspect
from typing import Any

from torch import nn

from ..checkpoint import folders
from ..checkpoint.folders import Access, PathOrId
from ..quantization.save_guard import is_of_diffusers
from ..quantization.torchao_configs import AOBaseConfig, checked_config
from .diffusers import loading as diffusers_loading
from .diffusers import saving as diffusers_saving
from .transformers import loading, saving


@functools.wraps(loading.load_pretrained, assigned=["__doc__"])
def load_pretrained(path_or_id: PathOrId, config: AOBaseConfig | None = None, **options: Any) -> Any:
    inspect.signature(loading.load_pretrained).bind(path_or_id, **options)  # A mistyped keyword needs no download.
    ours = None if config is None else checked_config(config)
    access = Access(**{name: value for name, value in options.items() if name in Access._fields and value is not None})
    if not folders.holds_diffusers_model(path_or_id, options.get("revision"), access):
        return loading.load_pretrained(path_or_id, ours, **options)
    others = {name: value for name, value in options.items() if name not in Access._fields}
    return diffusers_loading.load_pretrained(path_or_id, ours, access, **others)


def save_pretrained(
    model: nn.Module,
    path: PathOrId,
    *,
    tokenizer: object = None,
    max_shard_size: int | str = saving.SHARD_SIZE,
    overwrite: bool = False,
) -> None:
    """Write a model of transformers or diffusers as a compressed-tensors folder, which appears whole or not at all.

    Args:
        model: Quantized and, if it has static scales, calibrated.
        path: The folder.
        tokenizer: A tokenizer or processor. By default, the files of the one that the model was loaded with.
        max_shard_size: In bytes, or like "5GB".
        overwrite: Replace the model in a folder that is not empty. Other files there are kept.
    """
    inner = getattr(model, "_orig_mod", model)  # From torch.compile.
    if not isinstance(model, nn.Module) and hasattr(model, "components"):
        raise TypeError(
            f"save_pretrained takes one model, such as pipeline.transformer, not a {type(model).__name__}. To write "
            "all of a pipeline, call its own save_pretrained."
        )
    if not is_of_diffusers(inner):
        saving.save_pretrained(model, path, tokenizer=tokenizer, max_shard_size=max_shard_size, overwrite=overwrite)
    elif tokenizer is not None:
        raise TypeError("A model of diffusers has no tokenizer; a pipeline saves that in a folder of its own")
    else:
        diffusers_saving.save_pretrained(inner, path, max_shard_size=max_shard_size, overwrite=overwrite)
