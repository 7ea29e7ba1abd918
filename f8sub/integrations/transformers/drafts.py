"""Multi-token-prediction layers. Servers draft tokens with them, but transformers' models have no place for them."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...checkpoint.documents import CheckpointError
from ...checkpoint.layout import StoredModule, find_modules
from ...checkpoint.reader import Folder
from ...checkpoint.tensor_files import Stored

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_NAMED = re.compile(r"(^|\.)mtp(_[a-z]+)?\.")
_NUMBERED = re.compile(r"((model|language_model|backbone)\.)*layers\.(?P<index>\d{1,9})\.")
_COUNT = re.compile(r"num_nextn_predict_layers|num_mtp_(layers|modules)|mtp_num_(hidden_)?layers")


class Draft(NamedTuple):
    modules: dict[str, StoredModule]  # The quantized ones.
    dense: dict[str, Stored]


def is_draft(name: str, folder: Folder) -> bool:
    """A draft layer has a name of its own, or the config promises it and it is numbered on from the last layer."""
    settings, numbered = _text_settings(folder.config.fields), _NUMBERED.match(name)
    count = settings.get("num_hidden_layers")
    is_beyond = numbered and isinstance(count, int) and int(numbered["index"]) >= count
    return bool(_NAMED.search(name) or (is_beyond and promises(folder.config.fields | settings)))


def promises(settings: Mapping[str, object]) -> list[str]:
    """The fields of a config which say that the files hold draft layers."""
    return [key for key, value in settings.items() if value and _COUNT.fullmatch(key)]


def carried_over(model: "PreTrainedModel", origin: Path | None, settings: dict[str, Any]) -> Draft:
    """The draft layers of the model's origin. If there are none to be had, `settings` stop promising any."""
    draft, cause = Draft({}, {}), None
    try:
        draft = draft if origin is None else _draft_in(Folder(origin), model, settings)
    except CheckpointError as error:
        cause = str(error)
    if origin is None and model.name_or_path:
        cause = f"{model.name_or_path} cannot be read any more"
    has_own = any(_NAMED.search(name) for name, _ in model.named_parameters())
    if cause is not None and not has_own:
        for owner in settings, _text_settings(settings):
            for key in promises(owner):
                warnings.warn(f"Saving without the draft layers, and so with {key} = 0: {cause}", stacklevel=4)
                owner[key] = 0
    return draft


def _draft_in(folder: Folder, model: "PreTrainedModel", settings: dict[str, Any]) -> Draft:
    # The model may hold them after all. Under another prefix it is still the same tensor.
    own = {key.removeprefix(f"{model.base_model_prefix}.") for key in model.state_dict()}
    tensors = {
        name: stored
        for name, stored in folder.tensors.items()
        if is_draft(name, folder) and name.removeprefix(f"{model.base_model_prefix}.") not in own
    }
    if not tensors:
        return Draft({}, {})
    for key in "num_hidden_layers", "hidden_size", "vocab_size":
        theirs, ours = (_text_settings(config).get(key) for config in (folder.config.fields, settings))
        if None not in (theirs, ours) and theirs != ours:
            folder.config.fail(f"{key} is {theirs}, and the model's is {ours}")
    return Draft(*find_modules(tensors, folder.dialect, lambda name: None, folder.model_type))


def _text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return text if isinstance(text := settings.get("text_config"), dict) else settings
