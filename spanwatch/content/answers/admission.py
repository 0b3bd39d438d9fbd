"""Tells whether an answer says that nothing was found."""

# ruff: noqa: RUF001 (full-width punctuation is meant)
import re
from collections.abc import Iterator
from functools import cache
from itertools import filterfalse

from spanwatch.content.languages.notation import LETTER
from spanwatch.content.languages.tables import ASCII_WORDS, Tables, tables_for
from spanwatch.content.results.own_phrases import Phrases

_HEAD, _TAIL = 500, 300  # characters; an answer that admits it does so at its start or at its end
_CLAUSES = re.compile(r"[^.,;:!?\n。，、；：！？]++").findall
_ASCII_CLAUSES = bytes(ord(".") if byte in b".,;:!?\n" else ASCII_WORDS[byte] for byte in range(256))


def admits(answer: str, phrases: Phrases) -> bool:
    """
    >>> [admits(text, Phrases()) for text in ("Sorry, I couldn't find it.", "抱歉没有查到", "There is no fee.")]
    [True, True, False]
    """
    ends = answer if len(answer) <= _HEAD + _TAIL else f"{answer[:_HEAD]}\n{answer[-_TAIL:]}"
    if phrases.is_admission(ends):
        return True
    tables = tables_for(ends)
    admissions = tables.index("admits", "no_admission")
    return any(admissions.within(words) == {"admits"} for words in _denying_clauses(ends, tables))


def _denying_clauses(text: str, tables: Tables) -> Iterator[list[str]]:
    """The words of each clause with a word such as "no". Every admission has one, and looking for those is quick."""
    if tables.only_latin:
        clauses = text.encode(errors="replace").translate(_ASCII_CLAUSES).decode().split(".")
        return filterfalse(_denials(tables).isdisjoint, map(str.split, clauses))
    denies = _denial_pattern(tables).search
    return (tables.words(clause) for clause in _CLAUSES(text) if denies(clause.lower()))


@cache
def _denials(tables: Tables) -> frozenset[str]:
    return frozenset(tables.keys("denials"))


@cache
def _denial_pattern(tables: Tables) -> re.Pattern[str]:
    spaced = sorted(word for word in _denials(tables) if re.match(LETTER, word))
    unspaced = sorted(_denials(tables).difference(spaced))
    return re.compile(f"[{''.join(unspaced)}]|(?<!{LETTER})(?={LETTER})(?:{'|'.join(spaced)})(?!{LETTER})")
