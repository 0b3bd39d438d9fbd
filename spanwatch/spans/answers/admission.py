"""Tells whether an answer says that nothing was found."""

# ruff: noqa: RUF001 (full-width punctuation is meant)
import re
from functools import cache

from spanwatch.spans.languages.notation import LETTER
from spanwatch.spans.languages.tables import Tables, ascii_words, tables_for
from spanwatch.spans.own_phrases import Phrases

_HEAD, _TAIL = 500, 300  # characters; an answer that admits it does so at its start or at its end
_CLAUSES = re.compile(r"[^.,;:!?\n。，、；：！？]++").findall


def admits(answer: str, phrases: Phrases) -> bool:
    """
    >>> [admits(text, Phrases()) for text in ("Sorry, I couldn't find it.", "抱歉没有查到", "There is no fee.")]
    [True, True, False]
    """
    ends = answer if len(answer) <= _HEAD + _TAIL else f"{answer[:_HEAD]}\n{answer[-_TAIL:]}"
    if phrases.is_admission(ends):
        return True
    tables = tables_for(ends)
    if not _denies(ends, tables):
        return False
    clauses = (clause for clause in _CLAUSES(ends) if _denies(clause, tables))
    return any(tables.admissions.within(tables.words(clause)) == {"admits"} for clause in clauses)


def _denies(text: str, tables: Tables) -> bool:
    """Every admission has a word such as "no", and looking for those is quick."""
    if tables.only_latin:
        return not _denials(tables).isdisjoint(ascii_words(text.encode(errors="replace")))
    return _denial_pattern(tables).search(text.lower()) is not None


@cache
def _denials(tables: Tables) -> frozenset[str]:
    return frozenset(tables.keys("denials"))


@cache
def _denial_pattern(tables: Tables) -> re.Pattern[str]:
    spaced = sorted(word for word in _denials(tables) if re.match(LETTER, word))
    unspaced = sorted(_denials(tables).difference(spaced))
    return re.compile(f"[{''.join(unspaced)}]|(?<!{LETTER})(?={LETTER})(?:{'|'.join(spaced)})(?!{LETTER})")
