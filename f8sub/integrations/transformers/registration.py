"""`register_with_transformers`: float8 folders open with f8sub, in any tool that calls `from_pretrained`."""

import json
import re
import warnings
from typing import TYPE_CHECKING, NamedTuple

from ...checkpoint.dialects import _BY_METHOD
from ...checkpoint.documents import CheckpointError, JsonObject
from .meta_model import import_transformers

if TYPE_CHECKING:
    from transformers.utils.quantization_config import QuantizationConfigMixin

# torchao describes its tensors in the safetensors' headers, which transformers has not fetched when it asks.
_TORCHAO_FLOAT8, _TORCHAO_OTHER = re.compile(r"[Ff]loat8"), re.compile(r"Int[48x]|float4_|FP4")


def register_with_transformers(*, fuse: bool = False) -> None:
    """From now on, transformers' `from_pretrained` opens float8 checkpoints with f8sub, and others as before.

    Args:
        fuse: Also apply `fuse_` to each such model. The latest call decides.
    """
    import_transformers("register_with_transformers")
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING as configs

    from .quantizer import F8subConfig

    F8subConfig(fuse=fuse)  # It checks the argument.
    # `register_quantization_config` refuses a name that is taken, as most of these are.
    for method in _BY_METHOD:
        former = configs.get(method)
        configs[method] = _Chooser(method, former.former if isinstance(former, _Chooser) else former, fuse)


class _Chooser(NamedTuple):
    """Stands for a config class, of which transformers calls only `from_dict`."""

    method: str
    former: "type[QuantizationConfigMixin] | None"
    fuse: bool

    def from_dict(self, settings: dict[str, object]) -> "QuantizationConfigMixin":
        from .quantizer import F8subConfig

        try:
            self._check(JsonObject(settings, "config.json, quantization_config"))
        except CheckpointError as error:
            if self.former is None:
                raise
            warnings.warn(f"f8sub leaves this checkpoint to transformers. {error}", stacklevel=2)
            return self.former.from_dict(settings)
        config = F8subConfig(fuse=self.fuse)
        config.stored = settings
        return config

    def _check(self, settings: JsonObject) -> None:
        _BY_METHOD[self.method](settings, {})
        if self.method == "torchao":
            text = json.dumps(settings.fields.get("quant_type"), default=str)
            if not _TORCHAO_FLOAT8.search(text) or _TORCHAO_OTHER.search(text):
                settings.fail("its quant_type is not float8")
