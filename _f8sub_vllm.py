"""The entry point that every vLLM process calls. It lies outside the package, whose import takes seconds.

Nothing of f8sub's is imported until a user names it. The plug-in itself is in f8sub/integrations/vllm.
"""

import contextlib
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from f8sub.integrations.vllm.config import VllmQuantization

NAME = "f8sub"
OLDEST_VLLM = 0, 26


def register() -> None:
    # An error here would stop vLLM for those who never asked for f8sub. Whoever does ask hears that it is unknown.
    with contextlib.suppress(Exception):
        from vllm.model_executor.layers.quantization import register_quantization_config
        from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

        register_quantization_config(NAME)(type("F8sub", (_Named, QuantizationConfig), {}))


class _Named:
    """vLLM asks these of the class. Each way to make an instance gives one of the real class."""

    def __new__(cls) -> "VllmQuantization":  # type: ignore[misc]
        return _real_class()()

    @classmethod
    def override_quantization_method(cls, settings: object, user_quant: str | None, **others: object) -> str | None:
        return NAME if user_quant == NAME else None

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, object]) -> "VllmQuantization":
        return _real_class().from_config(config)

    @classmethod
    def from_config_dict_json(cls, text: str) -> "VllmQuantization":
        return _real_class().from_config_dict_json(text)

    @classmethod
    def from_config_file(cls, file: str) -> "VllmQuantization":
        return _real_class().from_config_file(file)


def _real_class() -> "type[VllmQuantization]":
    from vllm import __version__ as version

    # A build from an untagged source calls itself 0.1.dev, or dev.
    if "dev" not in version and tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_VLLM:
        oldest = ".".join(map(str, OLDEST_VLLM))
        raise RuntimeError(f"f8sub needs vLLM {oldest} or later, and this is {version}; upgrade it")
    from f8sub.integrations.vllm.config import VllmQuantization

    return VllmQuantization
