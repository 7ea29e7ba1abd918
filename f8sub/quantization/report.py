"""What `quantize_` did."""

import re
from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class QuantizeReport:
    """Print it for a summary.

    Attributes:
        quantized: The names of the layers that were quantized.
        skipped: The reason for each layer that was not, by name.
        bytes_before: The size of the model's parameters and buffers on this rank; tied ones count once.
        bytes_after: The same, afterwards.
    """

    quantized: list[str]
    skipped: dict[str, str]
    bytes_before: int
    bytes_after: int

    def __repr__(self) -> str:
        lines = [
            f"Quantized {len(self.quantized)} of {len(self.quantized) + len(self.skipped)} layers: "
            f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        ]
        lines += [f"  quantized {names}" for names in grouped_names(self.quantized)]
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        lines += [f"  skipped {names}: {reason}" for reason, left in by_reason.items() for names in grouped_names(left)]
        return "\n".join(lines)


def grouped_names(names: list[str]) -> list[str]:
    """One entry for names that differ only in their indices."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"(?<![^._])\d+(?![^.])", "*", name)].append(name)
    return [group[0] if len(group) == 1 else f"{pattern} ({len(group)})" for pattern, group in groups.items()]


def format_bytes(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size * 0.99995:  # Never 1000.0 of the unit below.
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
