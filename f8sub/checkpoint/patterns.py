"""The patterns in a checkpoint's config, matched within a budget, since a regex can backtrack for years."""

import fnmatch
import math
import re
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Generic, NoReturn, TypeVar

from ..quantization.config import checked_patterns
from ..quantization.selection import Identity
from . import limits
from .budget import Budget
from .documents import JsonObject, shortened, without_collecting

_Answer = TypeVar("_Answer")

_EXPERT = re.compile(r"experts\.[0-9]")
_DIGIT = r"(?:[0-9]|\\d|\[(?:[0-9](?:-[0-9])?)+\])[?*+]?"
# A regex is blind to the number after `experts.` in a name, but for its length, if it has only these pieces.
_BLIND_PIECE = re.compile(
    rf"""
    (?:[a-z_] | (?:[a-rt-z]|[a-su-z]s)\\?\.)            # A number is fine after a letter, as in w1, and
    (?:{_DIGIT} | \((?:\?:)?(?:{_DIGIT}|\|)+\))+        # after a word that cannot be experts, as in layers.1.
    | \[\^?(?:[a-z]-[a-z] | [A-Z]-[A-Z] | 0-9 | [A-Za-z_.] | \\[.dw])+\]
    | \((?:\?(?:[:=!>]|<[=!]) | (?!\?))
    | \{{[0-9]*,?[0-9]*\}}
    | \\[.dwbAZ-] | [-A-Za-z_.*+?|)^$]
    """,
    re.VERBOSE,
)


def without_expert(name: str) -> Hashable:
    """The same for names that differ only in an expert's number, if that has as many digits."""
    before, _, after = name.partition("experts.")
    return before, after.lstrip("0123456789"), len(name)


def names_an_expert(names: Iterable[str]) -> bool:
    return any(map(_EXPERT.search, names))


class Answers(Generic[_Answer]):
    """What some regexes say of each name. Those that cannot tell one expert from the next are asked about only one."""

    def __init__(self, regexes: Iterable[str], ask: Callable[[str], _Answer], budget: Budget) -> None:
        self.tell_experts_apart = any(_BLIND_PIECE.sub("", regex) for regex in regexes)
        self._ask, self._budget = ask, budget
        self._known: dict[Hashable, _Answer] = {}

    def of(self, name: str) -> _Answer:
        if (key := name if self.tell_experts_apart else without_expert(name)) not in self._known:
            started = time.thread_time()
            try:
                with without_collecting():  # The collector's time would count as that of the regexes.
                    self._known[key] = self._ask(name)
            finally:
                self._budget.spend(time.thread_time() - started + limits.PER_MATCHED_NAME, "its patterns")
        return self._known[key]


class Patterns:
    """Names, `re:` and a regex, and classes, as `selection.best_match` reads them. A large model lists thousands."""

    def __init__(self, patterns: Iterable[str], settings: JsonObject, role: str, budget: Budget) -> None:
        if len(given := list(patterns)) > limits.MOST_PATTERNS:
            settings.fail(f"{role} has {len(given):,} patterns, past the limit of {limits.MOST_PATTERNS:,}")
        budget.spend(len(given) * limits.PER_PATTERN, "its patterns")
        self._settings, self._role, self._budget = settings, role, budget
        self.names = {p for p in given if not p.startswith("re:")}
        self._classes = list(filter(str.isidentifier, self.names))
        others = sorted({p for p in given if p not in self.names})
        _pay_to_compile((_written_out(p, settings, role) for p in others), settings, f"the regexes in {role}", budget)
        self._regexes = {}
        for pattern in settings.checked(checked_patterns, others, role):
            import regex  # Unlike `re`, it can be stopped.

            try:
                self._regexes[pattern] = regex.compile(pattern[3:], cache_pattern=False)
            except (regex.error, RecursionError, ValueError) as error:
                settings.fail(f"{shortened(pattern)} in {role} is not a valid regex: {error}")
        answers = Answers([p[3:] for p in others], lambda name: tuple(self._matching_in_time(name)), budget)
        self.regexes_matching: Callable[[str], tuple[str, ...]] = answers.of if others else lambda name: ()
        self.tell_experts_apart = answers.tell_experts_apart or names_an_expert(self.names)

    def matching(self, module: Identity) -> list[str]:
        """Names come first, then regexes and then classes, both in sorted order."""
        names = [name for name in module.names if name in self.names]
        regexes = {pattern for name in module.names for pattern in self.regexes_matching(name)}
        return names + sorted(regexes) + sorted(self._classes_of(module))

    def _classes_of(self, module: Identity) -> list[str]:
        if isinstance(module.classes, Collection):
            return [name for name in module.classes if name in self.names]
        self._budget.spend(len(self._classes) * limits.PER_CLASS, "its patterns")
        return [name for name in self._classes if name in module.classes]

    def _matching_in_time(self, name: str) -> Iterator[str]:
        deadline = time.thread_time() + min(self._budget.seconds_left, limits.MATCHING_SECONDS)
        for pattern, compiled in self._regexes.items():
            try:
                if compiled.match(name, timeout=max(deadline - time.thread_time(), 0)):
                    yield pattern
            except (TimeoutError, MemoryError):
                self._too_slow(pattern)

    def _too_slow(self, pattern: str) -> NoReturn:
        what = f"matching {shortened(pattern)} in {self._role}"
        self._settings.fail(f"{what} is past the limit on time; write fewer or plainer ones")


def first_globs(globs: list[str], settings: JsonObject, budget: Budget) -> Answers[str | None]:
    """For each name, the first glob that matches it. No glob backtracks for long, so none is stopped."""
    _pay_to_compile(map(_compiled_length, globs), settings, "its globs", budget)
    regexes = [glob.replace("?", ".").replace("*", ".*") for glob in globs]
    compiled = {glob: re.compile(fnmatch.translate(glob)) for glob in globs}
    return Answers(regexes, lambda name: next((g for g, regex in compiled.items() if regex.match(name)), None), budget)


def _pay_to_compile(sizes: Iterable[int], settings: JsonObject, what: str, budget: Budget) -> None:
    total = 0
    for size in sizes:
        if (total := total + size) > limits.MOST_REGEX_CHARACTERS:
            settings.fail(f"{what} are past the limit of {limits.MOST_REGEX_CHARACTERS} characters")
    budget.spend(total * limits.PER_REGEX_CHARACTER, "its patterns")


def _compiled_length(pattern: str) -> int:
    """`re` goes through every character of a range, which can be thousands once it leaves ASCII."""
    return len(pattern) + limits.WIDE_RANGE * len(re.findall(r"-(\\[uUN]|[^\0-\x7f])", pattern))


def _written_out(pattern: str, settings: JsonObject, role: str) -> int:
    """This bounds the compiled size. Only a repeat of a group can multiply other repeats."""
    if len(pattern) > limits.MOST_REGEX_CHARACTERS:
        return len(pattern)
    repeats = [(bool(group), int(count[:9])) for group, count in re.findall(r"(\))?\{0*(\d+)", pattern)]
    if "{" in pattern and re.search(r"\(\?[a-zA-Z]*[x#]", pattern):
        # Spaces can hide what is repeated, and comments also how often.
        if "#" in pattern:
            settings.fail(f"{shortened(pattern)} in {role} has both comments and counted repeats; remove the comments")
        repeats = [(True, int(count[:9])) for count in re.findall(r"\d+", "".join(pattern.split()))]
    flat = _compiled_length(pattern) + sum(count for is_group, count in repeats if not is_group)
    return flat * math.prod(count + 1 for is_group, count in repeats if is_group)
