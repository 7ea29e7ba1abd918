"""A name for a weight's settings: Dynamo guards a string by one pointer, and the settings field by field."""

import sys
from typing import NamedTuple

from ..core.grid import Grid
from ..core.specs import ActivationSpec, Float8MMConfig


class Settings(NamedTuple):
    """All that a recipe takes from its weight."""

    grid: Grid
    activation: ActivationSpec | None
    mm_config: Float8MMConfig
    activation_grid: Grid | None


_signed: dict[str, Settings] = {}


def sign(settings: Settings) -> str:
    signature = sys.intern(repr(settings))
    _signed[signature] = settings
    return signature


def settings_of(signature: str) -> Settings:
    return _signed[signature]
