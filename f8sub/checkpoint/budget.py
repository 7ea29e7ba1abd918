"""The time that checking a folder may take, which many things within their own limits could add up to pass."""

from collections import defaultdict
from pathlib import Path

from . import limits
from .documents import CheckpointError, JsonObject, count_bytes, count_values, parse_json, read_utf8


class Budget:
    """Work is paid for before it is done, at the prices in `limits`, so a slow or busy machine refuses no more."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.seconds_left = folder, limits.CHECKING_SECONDS
        self._spent: dict[str, float] = defaultdict(float)

    def spend(self, seconds: float, what: str) -> None:
        self._spent[what] += seconds
        self.seconds_left -= seconds
        if self.seconds_left < 0:
            shares = [f"{share / limits.CHECKING_SECONDS:.0%} for {what}" for what, share in self._largest_shares()]
            raise CheckpointError(
                f"{self._folder} is past the limit on time for checking a model's files. It needs at least "
                f"{', '.join(shares)}; have fewer of those, or save the model in parts"
            )

    def _largest_shares(self) -> list[tuple[str, float]]:
        ranked = sorted(self._spent.items(), key=lambda item: -item[1])
        return [(what, share) for what, share in ranked if share > limits.CHECKING_SECONDS / 100]

    def spend_on_listing(self, text: bytes, where: str) -> None:
        """The text is a header or an index. One wide character makes Python give four bytes to each in its string."""
        escapes = count_bytes(text, b"\\") if b"\\" in text else 0
        is_wide = not text.isascii() or (escapes and b"\\u" in text)
        seconds = len(text) * (limits.PER_WIDE_BYTE if is_wide else limits.PER_BYTE) + escapes * limits.PER_ESCAPE
        self.spend(seconds + count_values(text, where) * limits.PER_LISTED_VALUE, "the list of its tensors")

    def parse_settings(self, text: bytes, where: str) -> JsonObject:
        seconds = limits.PER_DOCUMENT + len(text) * limits.PER_SETTINGS_BYTE
        self.spend(seconds + count_values(text, where) * limits.PER_SETTING, "its settings")
        return parse_json(text, where)

    def read_settings(self, file: Path) -> JsonObject:
        return self.parse_settings(read_utf8(file), str(file))
