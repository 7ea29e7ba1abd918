"""What `quantize_` did."""

import re
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class QuantizeReport:
    """Print it for a summary.

    Attributes:
        quantized: The names of the layers that were quantized.
        skipped: The reason for each layer that was not, by name.
        bytes_before: The size of the model's parameters and buffers on this rank; tied ones count once.
        bytes_after: The same, afterwards.
        empty: Those of `quantized` that are on the meta device, and so have no values yet.
    """

    quantized: list[str]
    skipped: dict[str, str]
    bytes_before: int
    bytes_after: int
    empty: tuple[str, ...] = field(default=(), compare=False)

    def __repr__(self) -> str:
        lines = [
            f"Quantized {len(self.quantized)} of {len(self.quantized) + len(self.skipped)} layers: "
            f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        ]
        lines += [f"  quantized {names}" for names in grouped_names(self.quantized)]
        if self.empty:
            lines.append(f"  {len(self.empty)} of them are on the meta device, and have no values until you load some")
        return "\n".join(lines + grouped_notes("skipped", self.skipped))


def grouped_notes(verb: str, notes: dict[str, str]) -> list[str]:
    """A report's lines for a note on each name. Names with the same note are grouped."""
    by_note = defaultdict(list)
    for name, note in notes.items():
        by_note[note].append(name)
    return [f"  {verb} {names}: {note}" for note, group in by_note.items() for names in grouped_names(group)]


# A number at the start or after a dot or an underscore, that ends a part. A regex that starts with a digit is quicker.
_INDEX = re.compile(r"\d(?<![^._]\d)\d*(?![^.])")


def grouped_names(names: list[str]) -> list[str]:
    """Names that differ only in their indices become one entry."""
    groups = defaultdict(list)
    for name in names:
        groups[_INDEX.sub("*", name)].append(name)
    return [group[0] if len(group) == 1 else f"{pattern} ({len(group)})" for pattern, group in groups.items()]


def format_bytes(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size * 0.99995:  # Never 1000.0 of the unit below.
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
