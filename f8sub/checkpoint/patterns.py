"""The patterns in a checkpoint's config, matched within a budget, since a regex can backtrack for years."""

import math
import re
import time
from collections.abc import Iterable, Iterator

from ..quantization.config import checked_patterns
from ..quantization.selection import Identity
from .documents import JsonObject, shortened
from .limits import MATCHING_SECONDS, MATCHING_SECONDS_PER_NAME, MOST_PATTERNS, MOST_REGEX_CHARACTERS

_FEW_CLASSES = 64  # These take less time than a look at the clock.


class Patterns:
    """Names, `re:` and a regex, and classes, as `selection.best_match` reads them. A large model lists thousands."""

    def __init__(self, patterns: Iterable[str], settings: JsonObject, role: str) -> None:
        if len(given := list(patterns)) > MOST_PATTERNS:
            settings.fail(f"{role} has {len(given):,} patterns, past the limit of {MOST_PATTERNS:,}")
        self._settings, self._role, self._seconds_left = settings, role, MATCHING_SECONDS
        self._names = {p for p in given if not p.startswith("re:")}
        self._classes = sorted(name for name in self._names if name.isidentifier())
        others = [p for p in given if p not in self._names]
        size = 0
        for pattern in others:
            if (size := size + _written_out(pattern)) > MOST_REGEX_CHARACTERS:
                settings.fail(f"the regexes in {role} are past the limit of {MOST_REGEX_CHARACTERS} characters")
        self._regexes = {}
        for pattern in settings.checked(checked_patterns, others, role):
            import regex  # Unlike `re`, it can be stopped.

            try:
                self._regexes[pattern] = regex.compile(pattern[3:], cache_pattern=False)
            except (regex.error, RecursionError, ValueError) as error:
                settings.fail(f"{shortened(pattern)} in {role} is not a valid regex: {error}")

    def matching(self, module: Identity) -> list[str]:
        """Names come first, then regexes in their given order, and then classes."""
        self._seconds_left += MATCHING_SECONDS_PER_NAME
        found = [name for name in module.names if name in self._names]
        if self._regexes or len(self._classes) > _FEW_CLASSES:
            return found + list(self._matching_in_time(module))
        return found + [name for name in self._classes if name in module.classes]

    def _matching_in_time(self, module: Identity) -> Iterator[str]:
        deadline = time.thread_time() + self._seconds_left
        for pattern, compiled in self._regexes.items():
            try:
                allowed = max(deadline - time.thread_time(), 0)
                if any(compiled.match(name, timeout=allowed) for name in module.names):
                    yield pattern
            except (TimeoutError, MemoryError):
                self._too_slow(shortened(pattern))
        yield from (name for name in self._classes if name in module.classes)
        self._seconds_left = deadline - time.thread_time()
        if self._seconds_left < 0:
            self._too_slow("the patterns")

    def _too_slow(self, what: str) -> None:
        self._settings.fail(f"matching {what} in {self._role} is past the limit on time; write fewer or plainer ones")


def _written_out(pattern: str) -> int:
    """This bounds the compiled size. Only a repeat of a group can multiply other repeats."""
    if len(pattern) > MOST_REGEX_CHARACTERS:
        return len(pattern)
    repeats = [(bool(group), int(count[:9])) for group, count in re.findall(r"(\))?\{0*(\d+)", pattern)]
    if re.search(r"\(\?[a-zA-Z]*[x#]", pattern):  # Spaces and comments can hide what is repeated, and how often.
        repeats = [(True, int(count[:9])) for count in re.findall(r"\d+", re.sub(r"(#.*)?\s", "", pattern))]
    flat = len(pattern) + sum(count for is_group, count in repeats if not is_group)
    return flat * math.prod(count + 1 for is_group, count in repeats if is_group)
