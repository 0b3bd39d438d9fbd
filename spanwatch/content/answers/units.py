"""Tells what a figure measures, from the unit beside it or else from its label."""

# ruff: noqa: RUF001 (full-width punctuation is meant)
import re
from functools import cache, lru_cache
from typing import NamedTuple

from spanwatch.content.languages.tables import all_tables

MEASURES = ("money", "percent", "durations", "lengths", "weights", "data_sizes", "degrees")
_NEARBY = 40  # characters
_LONGEST_ENDING = 2  # letters after a unit's stem
_UNSPACED = "\u3000"  # scripts from here on do not mark the end of a word
_CURRENCY = re.compile(r"(?:[$€£¥￥₩₽₹]|\b(?:USD|EUR|GBP|CNY|RMB|JPY)|人民币)[ *]{0,3}\Z").search
_NEXT_WORD = re.compile(
    r"(?: ?(?:[-–~至到]|to) ?[0-9]++)?[ *\u00a0\u202f-]{0,3}+(?:[个個]|(?:business|working|calendar) )?+"
    r"([%$€£₽°℃℉]|[^\W\d_]{1,12})"
).match
_LABEL = re.compile(r"""([^\d,.;:=，。；：\n"'{}\[\]()|]++)["']?(\s?[:=：])?[\s"'*-]{0,4}\Z""").search
_WORDS = re.compile(r"[A-Z]?[^\W\dA-Z_]++|[A-Z]++").findall


class Unit(NamedTuple):
    measure: str  # one of MEASURES, "count" for a number of anything else, or "" if nothing says
    size: float = 1.0


UNKNOWN, COUNT, MONEY = Unit(""), Unit("count"), Unit("money")


def stated_unit(text: str, start: int, end: int) -> Unit:
    """
    >>> stated_unit("in 10 business days", 3, 5), stated_unit("12 kettles", 0, 2).measure
    (Unit(measure='durations', size=86400.0), 'count')
    """
    if _CURRENCY(text, max(start - 6, 0), start):
        return MONEY
    word = _NEXT_WORD(text, end)
    if word is None or word[1].lower() in all_tables().keys("connectives"):
        return UNKNOWN
    counts = word[1] < _UNSPACED or word[0][0] in "个個" or word[1][0] in all_tables().keys("classifiers")
    return _named(word[1].lower()) or (COUNT if counts else UNKNOWN)


def labelled_unit(text: str, start: int) -> Unit:
    """
    >>> [labelled_unit(label, len(label)).measure for label in ('"refundDays": ', "It costs ", "Room ", '"x": ')]
    ['durations', 'money', 'count', '']
    """
    label = _LABEL(text, max(start - _NEARBY, 0), start)
    words = [word.lower() for word in _WORDS(label[1])][-3:] if label else []
    for word in reversed(words):
        if unit := _by_label(word):
            return unit
    # A field may hold anything, but a sentence would name its currency or its unit.
    return COUNT if words and label and not label[2] else UNKNOWN


@lru_cache(maxsize=4096)
def _named(word: str) -> Unit | None:
    ending = _LONGEST_ENDING if word < _UNSPACED else len(word)
    stems = (word[:length] for length in range(len(word), max(len(word) - ending, 1) - 1, -1))
    return next((_units()[stem] for stem in stems if stem in _units()), None)


@lru_cache(maxsize=4096)
def _by_label(word: str) -> Unit | None:
    for name, unit in (("count_labels", COUNT), ("money_labels", MONEY)):
        labels = all_tables().keys(name)
        unspaced = (label for label in labels if label >= _UNSPACED)
        if word in labels or word.removesuffix("s") in labels or any(label in word for label in unspaced):
            return unit
    return _named(word) if word.isascii() and word not in ("min", "second") else None


@cache
def _units() -> dict[str, Unit]:
    tables = all_tables()
    listed = ((measure, *pair) for measure in MEASURES for pair in tables.valued(measure).items())
    return {form: Unit(measure, size) for measure, stem, size in listed for form in tables.spellings(stem)}
