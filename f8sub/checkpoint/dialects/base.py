"""What a dialect is asked, and the answers for a checkpoint that is not quantized."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from ...core.formats import MX_BLOCK
from ...core.scheme import Float8Spec
from ...quantization.selection import Identity
from ..budget import Budget
from ..documents import JsonObject
from ..tensor_files import Stored

Specs = dict[str, Float8Spec]  # By part.

TENSOR, CHANNEL, TOKEN = Float8Spec("tensor"), Float8Spec("channel"), Float8Spec("token", dynamic=True)
MX_WEIGHT = Float8Spec("group", group_size=MX_BLOCK, mx_rule="ceil")
MX: Specs = {"weight": MX_WEIGHT, "input": replace(MX_WEIGHT, dynamic=True)}


class StoredLayer(NamedTuple):
    name: str
    identity: Identity
    weight: Stored
    scale: Stored | None
    is_guessed: bool  # There is no model to tell its class.


class Dialect:
    name: str
    needs_attention_scales = False  # Else they are used where the files have them.
    has_blocks = True  # False if the settings rule them out.
    is_uniform = False  # True if no name or class changes a float8 layer's scheme, so that like layers ask only once.
    tells_experts_apart = True  # False if no choice depends on the number after `experts.` in a name.
    has_dense_schemes = False  # True if `dense_layer` can have an answer.

    def __init__(self, settings: JsonObject, metadata: dict[str, str], budget: Budget) -> None:
        self.settings, self.metadata, self.budget = settings, metadata, budget
        self.parse()

    def parse(self) -> None:
        """Check the settings, and refuse all that is not float8."""

    def float8_layer(self, layer: StoredLayer) -> Specs:
        """The layer has float8 codes. Lists of skipped layers are not consulted: tools match them differently."""
        return {}

    def dense_layer(self, layer: StoredLayer) -> Specs:
        return {}

    def float8_choice(self, name: str) -> Hashable:
        """All that a float8 layer's scheme owes to its name. Like layers with equal choices are asked about once."""
        return name

    def dense_choice(self, name: str) -> Hashable:
        return name

    def is_swizzled(self, layer: StoredLayer) -> bool:
        """Tell whether a float8 layer's scales are laid out for cuBLAS."""
        return False

    def attention(self, module: Identity) -> Specs:
        return {}

    def is_ignored(self, module: Identity) -> bool:
        return False

    def spec(self, strategy: str, **options: object) -> Float8Spec:
        return self.settings.checked(Float8Spec, strategy, **options)


class Dense(Dialect):
    name = "dense"
    is_uniform = True
