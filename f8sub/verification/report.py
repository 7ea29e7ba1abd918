"""How errors are measured, and the table that shows them."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from ..quantization.report import grouped_names
from .weights import Layer

# A feature is judged as if at least this many tokens had run. With fewer, the worst of thousands would be mere chance.
_FEWEST_TOKENS = 16


@dataclass(frozen=True)
class LayerError:
    """Errors are relative: 0.01 is 1%.

    Attributes:
        name: The layer's name.
        error: The error of the worst token or output feature. It is infinite for an unexpected NaN or infinity.
        typical: The root mean square of the tokens' errors.
        tokens: How many rows of output were checked.
        non_finite: How many of them had NaN or infinity, expected or not.
        weight: What the expected values came from: "codes", "original" or "dequantized".
    """

    name: str
    error: float
    typical: float
    tokens: int
    non_finite: int
    weight: str


@dataclass(repr=False)
class VerifyReport:
    """Print it for a table.

    Attributes:
        against: "reference" or "bf16".
        layers: The layers, worst first.
        unchecked: Why the check was incomplete, if it was.
        dense_attention: The name and the reason wherever a call of float8 attention stayed dense.
    """

    against: str
    layers: list[LayerError] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    dense_attention: tuple[tuple[str, str], ...] = ()

    def __repr__(self) -> str:
        if not self.layers:
            return "\n".join(self._dense_lines() + self.unchecked) or "The report is filled when its block ends."
        lines = [f"Error against {self.against}, worst first", "    error   typical   tokens  weight       layer"]
        for layer in self.layers:
            numbers = f"{_percent(layer.error)} {_percent(layer.typical)} {layer.tokens:8}"
            note = f" (NaN or infinity in {layer.non_finite} tokens)" if layer.non_finite else ""
            lines.append(f"{numbers}  {layer.weight:<11}  {layer.name}{note}")
        return "\n".join(lines + self._dense_lines() + self.unchecked)

    def _dense_lines(self) -> list[str]:
        reasons = dict.fromkeys(why for _, why in self.dense_attention)
        groups = {why: [name for name, other in self.dense_attention if other == why] for why in reasons}
        return [f"Left dense: {names}, because {why}" for why in reasons for names in grouped_names(groups[why])]


def _percent(error: float) -> str:
    return f"{error:9.2%}" if error < 100 else f"{error * 100:8.1e}%"


class Tally:
    """One layer's errors so far.

    One norm over a whole output would hide a wrong token, or a wrong row of the weight, among thousands of right ones.
    It would also see only the few tokens of a language model whose activations are a thousand times the others'.
    """

    def __init__(self) -> None:
        self._tokens = self._non_finite = 0
        self._worst_token = self._sum_of_squares = 0.0
        self._features: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}  # Squared errors and values.

    def add(self, actual: torch.Tensor, expected: torch.Tensor, view: Hashable) -> None:
        """Both are [tokens, features]. Outputs of the same `view` of the weight have the same features."""
        actual, expected = actual.double(), expected.double()
        is_bad = ~actual.isfinite()
        agrees = (actual == expected) | (is_bad & expected.isnan())
        errors = (actual - expected).square_().nan_to_num_(math.inf, math.inf).masked_fill_(agrees, 0)
        values = expected.nan_to_num(0, 0, 0).square_()
        of_token = values.sum(1, keepdim=True)
        errors, values = (torch.where(part == 0, 0, part / of_token) for part in (errors, values))

        by_token = errors.sum(1)
        self._tokens += len(actual)
        self._non_finite += int(is_bad.any(1).sum())
        self._worst_token = max(self._worst_token, by_token.max().item())
        self._sum_of_squares += by_token.sum().item()
        earlier_errors, earlier_values = self._features.get(view, (0, 0))
        self._features[view] = earlier_errors + errors.sum(0), earlier_values + values.sum(0)

    def result(self, layer: Layer, against: str) -> LayerError:
        worst = self._worst_token
        for errors, values in self._features.values():
            average = max(values.sum().item(), _FEWEST_TOKENS) / len(values)  # Each token's values sum to one.
            worst = max(worst, (errors / values.clamp(min=average)).max().item())
        weight = "codes" if against == "reference" else "original" if layer.has_original else "dequantized"
        typical = math.sqrt(self._sum_of_squares / self._tokens)
        return LayerError(layer.name, math.sqrt(worst), typical, self._tokens, self._non_finite, weight)
