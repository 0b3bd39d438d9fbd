"""Removes counts of attempts, which rise with every repeat and tell nothing new."""

# ruff: noqa: RUF001 (full-width punctuation is meant)
import re
from functools import cache

from spanwatch.spans.languages.tables import Tables, tables_for
from spanwatch.spans.phrases import asides

_EDGE = 300
_NOTE = re.compile(rb"\s(?:\[[^\[\]]++\]|\([^()]++\)|<([\w-]++)>[^<]++</\1>|(?<=\n)[^\n]++)$").search
_GAP = r"""[ _-]?"""
_BEFORE_NUMBER = r"""(?:\\?["'])?[ :=#：№]{0,3}"?"""
_NUMBER = r"\d{1,6}+(?:st|nd|rd|th)?(?: ?(?:/|of|de|sur|von|из) ?\d{1,6}+)?(?![.,]?\w\b(?<=\d)|\.[a-z])"
_DIGITS = b"0123456789"


def without_counters(text: bytes) -> bytes:
    """The very same object if it has none. They are sought at the ends, where tools and harnesses put them.

    >>> without_counters(b"2 tests failed (attempt 3 of 10)")
    b'2 tests failed ()'
    """
    if len(text) <= 2 * _EDGE:
        return _remove(text)
    head, tail = text[:_EDGE], text[-_EDGE:]
    if _remove(head) is head and _remove(tail) is tail:
        return text
    return _remove(text, whole=True)


def without_warning(text: bytes) -> bytes:
    """The text without the note that a harness appends to a repeated call; the very same object if there is none."""
    start = max(len(text) - _EDGE, 0)
    note = _NOTE(text, start)
    if note and "repeats" in asides(note[0].decode(errors="ignore")):
        return text[: note.start()].rstrip()
    return text


def _remove(text: bytes, whole: bool = False) -> bytes:
    if len(text.translate(None, _DIGITS)) == len(text):
        return text
    decoded = text.decode(errors="surrogateescape")
    lower = decoded.lower()
    left = decoded
    for clue, patterns in _counters(tables_for(text)).items():
        if clue in lower:
            left = patterns.sub("", left)
    return text if len(left) == len(decoded) else left.encode(errors="surrogateescape")


@cache
def _counters(tables: Tables) -> dict[str, re.Pattern[str]]:
    """The tables' counters, by a word that each has."""
    by_clue: dict[str, list[str]] = {}
    for counter in sorted(tables.counters(), key=len, reverse=True):
        clue = max(counter.replace("#", " ").split(), key=len)
        before, after = (_GAP.join(map(re.escape, part.split())) for part in counter.split("#"))
        opening = rf"(?<![a-z_]){before}{_BEFORE_NUMBER}" if before else r"(?<![\w.])"
        by_clue.setdefault(clue, []).append(opening + _NUMBER + (rf" ?{after}s?(?![a-z])" if after else ""))
    return {clue: re.compile("|".join(patterns), re.IGNORECASE) for clue, patterns in by_clue.items()}
