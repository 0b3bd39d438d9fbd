"""One quick pass over a text's words, which tells what is worth reading closely. For most results, nothing is."""

import re
from collections import defaultdict
from functools import cache
from itertools import islice

from spanwatch.spans.languages.tables import VERDICTS, Tables, all_tables, ascii_words, has_ascii_letters, latin_tables

# What a text may hold, as bits.
OPENING, WAIT, REMARK, WARNING, COUNTER, LABEL = 1, 2, 4, 8, 16, 32

WHOLE = 1000  # bytes; of a longer text, only the places where tools put their own remarks are read
END = 240
_HEAD = 480
_MIDDLE = 120
_FEW_LINES = 4
# A line that opens with an ellipsis, or is in brackets and has a number.
_SET_OFF_LINES = re.compile(
    rb"\n(?=[\[(<.\xe2\xe3\xef])(?:[\[(<]?(?:\.\.\.|\xe2\x80\xa6)|(?:[\[(<]|\xef\xbc\x88|\xe3\x80\x90)[^\n\d=]{0,60}+\d)"
    rb"[^\n]{4,160}+(?=\n)"
).finditer
# Names such as "currentStage" are English, and have no space to show where the word starts.
_STATUS_STEMS = ("status", "state", "stage", "phase", "progress")


def glance(text: bytes) -> int:
    window = text if len(text) <= WHOLE else excerpt(text)
    if has_ascii_letters(window):
        tables, words = latin_tables(), ascii_words(window)
    else:
        tables = all_tables()
        words = tables.loose_words(window)
    clues, topic_of = _clues(tables)
    topics = 0
    for clue in clues.intersection(words):
        topics |= topic_of[clue]
    if topics & REMARK and tables.only_latin and not tables.remarks.candidates(words):
        topics ^= REMARK
    lower = window.lower().decode("latin-1")
    for stem in _STATUS_STEMS:
        if stem in lower:
            return topics | LABEL
    return topics


def ends(text: bytes) -> bytes:
    return text if len(text) <= WHOLE else text[:_HEAD] + b"\n" + text[-END:]


def excerpt(text: bytes) -> bytes:
    """Both ends of a long text, its middle, and the first few lines that are set off like a remark."""
    middle = (len(text) - _MIDDLE) // 2
    set_off = [line[0] for line in islice(_SET_OFF_LINES(text), _FEW_LINES)]
    return b"\n".join([text[:_HEAD], text[middle : middle + _MIDDLE], *set_off, text[-END:]])


@cache
def _clues(tables: Tables) -> tuple[frozenset[str], dict[str, int]]:
    words = {
        OPENING: {clue for meaning in VERDICTS for phrase in tables.phrases(meaning) for clue in phrase.clues},
        WAIT: tables.waits.clues,
        REMARK: tables.remarks.clues,
        WARNING: tables.warnings.clues,
        COUNTER: {clue for counter in tables.counters() for clue in _clues_of(counter, tables)},
        LABEL: {clue for key in tables.keys("status_keys") for clue in _clues_of(key, tables)},
    }
    topic_of: dict[str, int] = defaultdict(int)
    for topic, clues in words.items():
        for clue in clues:
            for spelling in tables.spellings(clue):
                topic_of[spelling] |= topic
    return frozenset(topic_of), topic_of


def _clues_of(phrase: str, tables: Tables) -> tuple[str, str]:
    """Its most telling word; and all its words as one, as in "retryCount"."""
    words = tables.words(phrase)
    common = tables.listed("common")
    return max(reversed(words), key=lambda word: (word not in common, len(word))), "".join(words)
