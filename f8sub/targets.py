"""Choosing modules as compressed-tensors does: by exact name, by `re:` and a regex, or by the name of a class."""

import re
from collections.abc import Collection, Container, Iterable
from typing import Any, NamedTuple

from torch import nn


class Identity(NamedTuple):
    """What a pattern can match."""

    names: Collection[str]  # Several, where a checkpoint and its model spell a name differently.
    classes: Container[str]

    @classmethod
    def of(cls, module: nn.Module, *names: str) -> "Identity":
        return cls(names, [base.__name__ for base in type(module).__mro__])


def checked_patterns(patterns: object, role: str) -> tuple[str, ...]:
    """A class stands for its name, and one pattern for a list of it."""
    given: Any = patterns if isinstance(patterns, list | tuple) else [patterns]
    checked = tuple(pattern.__name__ if isinstance(pattern, type) else pattern for pattern in given)
    for pattern in checked:
        if not isinstance(pattern, str):
            raise ValueError(f'{role} must be module names, "re:" and a regex, or classes; got {pattern!r}')
        try:
            re.compile(pattern[3:] if pattern.startswith("re:") else "")
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"{pattern!r} in {role} is not a valid regex: {error}") from error
    return checked


def best_match(patterns: Iterable[str], module: Identity) -> str | None:
    """A name comes before a regex, which is anchored at the start only, and a regex before a class."""
    ranked = []
    for pattern in patterns:
        if pattern in module.names:
            return pattern
        if pattern.startswith("re:") and any(re.match(pattern[3:], name) for name in module.names):
            ranked.append((0, pattern))
        elif pattern in module.classes:
            ranked.append((1, pattern))
    return min(ranked)[1] if ranked else None


def matches(patterns: Iterable[str], module: Identity) -> bool:
    return best_match(patterns, module) is not None
