"""A pattern is matched once for all the experts that it cannot tell apart, and must still answer as `re` does."""

import fnmatch
import re
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from f8sub.checkpoint.budget import Budget
from f8sub.checkpoint.documents import JsonObject
from f8sub.checkpoint.patterns import Patterns, first_globs

SETTINGS = JsonObject({}, "config.json")
EXPERTS = "0", "1", "2", "10", "11", "12", "21", "112", ""
NAMES = [f"layers.{layer}.experts.{expert}.w{matrix}" for layer in (1, 2) for expert in EXPERTS for matrix in (1, 2)]
PIECES = [
    *("layers", "experts", "ts", "s", "t", "w", ".", r"\.", ".*", "*", "?", "+", "|", "$", "{2}", r"\b"),
    *("1", "2", r"\d", r"\d+", "[0-9]", "[01]", "[^1]", "(1|2)", "(.)", r"\1", "(?!1)", "(?<=1)", r"\x31"),
]


def matching(regex):
    patterns = Patterns([f"re:{regex}"], SETTINGS, "ignore", Budget(Path()))
    return [name for name in NAMES if patterns.regexes_matching(name)]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=5).map("".join))
def test_any_regex_matches_as_in_re(text):
    try:
        regex = re.compile(f".*(?:{text})")
    except re.error:
        assume(False)
    assert matching(regex.pattern) == list(filter(regex.match, NAMES))


@pytest.mark.parametrize(
    "regex",
    [
        *(r".*experts\.1\.", ".*experts.1", r".*s\.1\d", r".*s?\.2\.w", ".*x?1.w", r".*experts\.(1|10)\.", ".*[2].w"),
        *(r".*experts\.\d\.", r".*(\d)\1", r"layers\.1\..*w2", r".*(?<!1)\.w1", r".*experts\.[0-1]+\."),
    ],
)
def test_a_regex_that_tells_some_names_apart(regex):
    expected = [name for name in NAMES if re.match(regex, name)]
    assert matching(regex) == expected and 0 < len(expected) < len(NAMES)


def test_a_regex_that_cannot_tell_experts_apart_is_asked_about_one_of_each_length(monkeypatch):
    payments = []
    monkeypatch.setattr(Budget, "spend", lambda budget, seconds, what: payments.append(seconds))
    patterns = Patterns([r"re:layers\.1\.experts\.\d+\.w1"], SETTINGS, "ignore", Budget(Path()))
    payments.clear()
    assert all(patterns.regexes_matching(f"layers.1.experts.{expert}.w1") for expert in range(896))
    assert len(payments) == 3


GLOB = st.lists(st.sampled_from(["*", "?", ".", "1", "2", "experts", "s", "w", "[12]", "[!1]"]), max_size=5)


@settings(max_examples=200)
@given(st.lists(GLOB.map(lambda pieces: f"*{''.join(pieces)}*"), max_size=2))
def test_any_globs_match_as_in_fnmatch(globs):
    first = first_globs(globs, SETTINGS, Budget(Path())).of
    for name in NAMES:
        assert first(name) == next((glob for glob in globs if fnmatch.fnmatchcase(name, glob)), None)
