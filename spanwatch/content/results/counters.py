"""Removes counts of attempts, which rise with every repeat and tell nothing new."""

# ruff: noqa: RUF001 (full-width punctuation is meant)
import re
from functools import cache

from spanwatch.content.languages.tables import Tables, tables_for
from spanwatch.content.results.glance import END, ends

_NOTE = re.compile(rb"\s(?<=\S\s)\s*+(?:\[[^\[\]]++\]|\([^()]++\)|<([\w-]++)>[^<]++</\1>|(?<=\n\n)[^\n]++)\Z").search
_GAP = r"""[ _-]?"""
_BEFORE_NUMBER = r"""(?:\\?["'])?[ :=#：№]{0,3}"?"""
_NUMBER = r"\d{1,6}+(?:st|nd|rd|th)?(?: ?(?:/|of|de|sur|von|из) ?\d{1,6}+)?(?![.,]?\w\b(?<=\d)|\.[a-z])"


def without_counters(text: bytes) -> bytes:
    """The very same object if it has none. It is slow, so a `glance` should come first.

    >>> without_counters(b"2 tests failed (attempt 3 of 10)")
    b'2 tests failed ()'
    """
    seen = ends(text)  # tools and harnesses put them there
    if seen is not text and _remove(seen) is seen:
        return text
    return _remove(text)


def without_warning(text: bytes) -> bytes:
    """The text without the notes that a harness appends to a repeated call; the very same object if there is none."""
    end = len(text)
    while (note := _NOTE(text, max(end - END, 0), end)) and _is_warning(note[0].decode(errors="ignore")):
        end = note.start()
    return text if end == len(text) else text[:end]


def _is_warning(note: str) -> bool:
    tables = tables_for(note)
    return bool(tables.index("repeats").within(tables.words(note)))


def _remove(text: bytes) -> bytes:
    left = decoded = text.decode(errors="surrogateescape")
    counters = _counters(tables_for(text))
    for clue in filter(decoded.lower().__contains__, counters):
        left = counters[clue].sub("", left)
    return text if len(left) == len(decoded) else left.encode(errors="surrogateescape")


@cache
def _counters(tables: Tables) -> dict[str, re.Pattern[str]]:
    """The tables' counters, by a word that each has."""
    by_clue: dict[str, list[str]] = {}
    for counter in sorted(tables.keys("counters"), key=len, reverse=True):
        clue = max(counter.replace("#", " ").split(), key=len)
        before, after = (_GAP.join(map(re.escape, part.split())) for part in counter.split("#"))
        opening = rf"(?<![a-z])(?<!max.){before}{_BEFORE_NUMBER}" if before else r"(?<![\w.])"
        by_clue.setdefault(clue, []).append(opening + _NUMBER + (rf" ?{after}(?![a-z])" if after else ""))
    return {clue: re.compile("|".join(patterns), re.IGNORECASE) for clue, patterns in by_clue.items()}
