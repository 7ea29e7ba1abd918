"""`register_with_transformers`: float8 folders open with f8sub, in any tool that calls `from_pretrained`."""

import functools
import json
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from ...checkpoint.budget import Budget
from ...checkpoint.dialects import _BY_METHOD, CONFIG_KEYS
from ...checkpoint.documents import CheckpointError, JsonObject, read_json
from ...checkpoint.folders import MODELOPT_FILE, Access, PathOrId
from .meta_model import import_transformers

if TYPE_CHECKING:
    from transformers.utils.quantization_config import QuantizationConfigMixin

Settings = dict[str, object]

# torchao describes its tensors in the safetensors' headers, which transformers has not fetched when it asks.
_TORCHAO_FLOAT8, _TORCHAO_OTHER = re.compile(r"[Ff]loat8"), re.compile(r"Int[48xX]|float4_|FP4")


def register_with_transformers(*, fuse: bool = False) -> None:
    """From now on, transformers' `from_pretrained` opens float8 checkpoints with f8sub, and others as before.

    Args:
        fuse: Also apply `fuse_` to each such model. The latest call decides.
    """
    base = import_transformers("register_with_transformers").PreTrainedConfig
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING as configs

    from .quantizer import F8subConfig

    F8subConfig(None, fuse)  # It checks the argument.
    # `register_quantization_config` refuses a name that is taken, as most of these are.
    for method in _BY_METHOD:
        former = configs.get(method)
        configs[method] = _Chooser(method, former.former if isinstance(former, _Chooser) else former, fuse)
    if getattr(read := base.get_config_dict.__func__, "func", None) is not _read_config:
        base.get_config_dict = classmethod(functools.update_wrapper(functools.partial(_read_config, read), read))


def config_class() -> Callable[..., object]:
    """`F8subConfig`. `from f8sub import *` must work without transformers, so then only calling it raises."""
    try:
        import_transformers("F8subConfig")
        from .quantizer import F8subConfig
    except ImportError as error:
        cause = error

        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise ImportError("F8subConfig needs transformers 5.17 or later: pip install 'f8sub[hf]'") from cause

        return refuse
    return F8subConfig


class _Chooser(NamedTuple):
    """Stands for a config class, of which transformers calls only `from_dict`."""

    method: str
    former: "type[QuantizationConfigMixin] | None"
    fuse: bool

    def from_dict(self, settings: Settings) -> "QuantizationConfigMixin":
        from .quantizer import F8subConfig

        if (refusal := _refusal(self.method, settings)) is None:
            config = F8subConfig(None, self.fuse)
            config.stored = settings
            return config
        if self.former is None:
            raise refusal  # transformers would take the codes for values.
        warnings.warn(f"f8sub leaves this checkpoint to transformers. {refusal}", stacklevel=2)
        return self.former.from_dict(settings)


def _refusal(method: str, fields: Settings) -> CheckpointError | None:
    settings, kinds = JsonObject(fields, "config.json, quantization_config"), fields.get("quant_type")
    try:
        _BY_METHOD[method](settings, {}, Budget(Path("config.json")))
        if method == "torchao" and kinds is not None:
            text = json.dumps(kinds, default=str)
            if not _TORCHAO_FLOAT8.search(text) or _TORCHAO_OTHER.search(text):
                settings.fail("its quant_type is not float8")
    except CheckpointError as error:
        return error
    return None


def _read_config(
    read: Callable[..., tuple[Settings, Settings]],
    cls: type,
    pretrained_model_name_or_path: PathOrId,
    **options: object,
) -> tuple[Settings, Settings]:
    """transformers asks a quantizer only if `quantization_config` names a method, and older tools wrote no such field.

    It has no hook for them, so this wraps its reading of a config, and adds that field.
    """
    config, unused = read(cls, pretrained_model_name_or_path, **options)
    owners = [owner for owner in (config, config.get("text_config")) if isinstance(owner, dict)]
    found: Settings = next((owner[key] for owner in owners for key in CONFIG_KEYS if owner.get(key)), {})
    if not config or not isinstance(found, dict):
        return config, unused
    if str(found.get("quant_method") or "modelopt").startswith("modelopt"):
        found = _side_file(pretrained_model_name_or_path, options) or found
    implied = "modelopt" if "quant_algo" in found else "compressed-tensors" if "config_groups" in found else None
    method = str(found.get("quant_method") or implied).lower()
    if method in _BY_METHOD and _refusal(method, found) is None:
        config["quantization_config"] = found | {"quant_method": method}
    return config, unused


def _side_file(name: PathOrId, options: Settings) -> Settings | None:
    """ModelOpt's own file, which transformers does not download."""
    place = {key: options[key] for key in ("revision", *Access._fields) if key in options}
    try:
        file = import_transformers().utils.cached_file(name, MODELOPT_FILE, **place)
    except (OSError, ValueError):  # There is none, or `name` is the config's own file.
        return None
    return None if file is None else read_json(Path(file)).child("quantization").fields
