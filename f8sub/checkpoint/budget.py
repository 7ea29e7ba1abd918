"""The time that checking a folder may take, which many things within their own limits could add up to pass."""

import contextlib
import os
from collections import defaultdict
from pathlib import Path

from . import limits
from .documents import CheckpointError, JsonObject, count_bytes, count_values, parse_json, read_utf8, shortened

LISTING = "the list of its tensors"
_BLOCK_BYTES = 512
_VARIABLE = "F8SUB_CHECKING_SECONDS"


class Budget:
    """Work is paid for before it is done, at the prices in `limits`, so the same folders pass on every machine.

    Only the matching of patterns is timed, as nothing else can tell what it will take.
    """

    def __init__(self, folder: Path, is_loading: bool = True) -> None:
        self._folder, self._is_loading = folder, is_loading
        self._seconds = self.seconds_left = _allowed_seconds()
        self._spent: dict[str, float] = defaultdict(float)

    def allow_for(self, weights: Path) -> None:
        """Weights take far longer to load than to check. A sparse file's holes do not count, as they cost nothing."""
        if self._is_loading:
            seconds = getattr(weights.stat(), "st_blocks", 0) * _BLOCK_BYTES * limits.LOADING_PER_BYTE
            self._seconds, self.seconds_left = self._seconds + seconds, self.seconds_left + seconds

    def spend(self, seconds: float, what: str) -> None:
        self._spent[what] += seconds
        self.seconds_left -= seconds
        if self.seconds_left < 0:
            raise CheckpointError(
                f"{self._folder} is past the limit on time for checking a model's files, {self._seconds:.3g} s, most "
                f"of all for {max(self._spent, key=self._spent.__getitem__)}. If you trust it, set {_VARIABLE} higher"
            )

    def spend_on_listing(self, text: bytes) -> None:
        """The text is a header or an index. One wide character makes Python give four bytes to each in its string."""
        escapes = count_bytes(text, b"\\") if b"\\" in text else 0
        is_wide = not text.isascii() or (escapes and b"\\u" in text)
        seconds = len(text) * (limits.PER_WIDE_BYTE if is_wide else limits.PER_BYTE) + escapes * limits.PER_ESCAPE
        self.spend(seconds, LISTING)

    def covers_parsing(self, text: bytes, where: str) -> bool:
        return _parsing_seconds(text, where) <= self.seconds_left

    def parse_settings(self, text: bytes, where: str) -> JsonObject:
        self.spend(_parsing_seconds(text, where), "its settings")
        return parse_json(text, where)

    def read_settings(self, file: Path) -> JsonObject:
        return self.parse_settings(read_utf8(file), str(file))


def _parsing_seconds(text: bytes, where: str) -> float:
    return limits.PER_DOCUMENT + len(text) * limits.PER_SETTINGS_BYTE + count_values(text, where) * limits.PER_SETTING


def _allowed_seconds() -> float:
    text = os.environ.get(_VARIABLE) or str(limits.CHECKING_SECONDS)
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ValueError(f"{_VARIABLE} must be a number of seconds above 0, such as 10; got {shortened(text)}")
