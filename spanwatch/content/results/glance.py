"""One quick pass over a text's words, which tells what is worth reading closely. For most results, nothing is."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from itertools import islice

from spanwatch.content.languages.notation import LETTER, is_unspaced, with_pairs
from spanwatch.content.languages.tables import REMARKS, VERDICTS, WAITS, Tables, ascii_words, tables_for

# What a text may hold, as bits.
OPENING, WAIT, REMARK, WARNING, COUNTER, LABEL = 1, 2, 4, 8, 16, 32

WHOLE = 1000  # bytes; of a longer text, only the places where tools put their own remarks are read
END = 240
_HEAD = 480
_MIDDLE = 120
_FEW_LINES = 4
_NEWLINE = ord("\n")  # one byte is found many times faster than a pattern
# A line that opens with an ellipsis, or is in brackets and has a number.
_SET_OFF_LINES = re.compile(
    rb"\n(?=[\[(<.\xe2\xe3\xef])(?:[\[(<]?(?:\.\.\.|\xe2\x80\xa6)|(?:[\[(<]|\xef\xbc\x88|\xe3\x80\x90)[^\n\d=]{0,60}+\d)"
    rb"[^\n]{4,160}+(?=\n)"
).finditer
_OTHER_ALPHABET = re.compile("[\u00c0-\u07ff]").search
_SPACED_WORDS = re.compile(f"{LETTER}++").findall
# Names such as "currentStage" are English, and have no space to show where the word starts.
_STATUS_STEMS = ("status", "state", "stage", "phase", "progress")


def glance(text: bytes) -> int:
    window = text if len(text) <= WHOLE else excerpt(text)
    tables = tables_for(window)
    words = ascii_words(window) if tables.only_latin else _telling_words(window, tables)
    clues, topic_of = _clues(tables)
    topics = 0
    for clue in clues.intersection(words):
        topics |= topic_of[clue]
    if tables.only_latin:  # all the words are at hand, so a phrase that lacks any is ruled out
        if topics & REMARK and not tables.index(*REMARKS).candidates(words):
            topics ^= REMARK
        if topics & OPENING and len(text) <= END and not tables.index(*VERDICTS).candidates(words):
            topics ^= OPENING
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
    set_off = [line[0] for line in islice(_SET_OFF_LINES(text), _FEW_LINES)] if _NEWLINE in text else []
    return b"\n".join([text[:_HEAD], text[middle : middle + _MIDDLE], *set_off, text[-END:]])


def _telling_words(window: bytes, tables: Tables) -> list[str]:
    """Its words in alphabets, and only those characters and pairs of other scripts that may be clues."""
    text = window.decode(errors="ignore")
    if _OTHER_ALPHABET(text):
        text = tables.spell(text)
        words = _SPACED_WORDS(text)
    else:
        words = ascii_words(window)
    for first, second in _unspaced_clues(tables)(text):
        words.append(first)
        if second:
            words.append(tables.spell(first + second))
    return words


@cache
def _unspaced_clues(tables: Tables) -> Callable[[str], list[tuple[str, str]]]:
    """Finds each character that is a clue alone, or may be one together with the next."""
    clues = [clue for clue in _clues(tables)[0] if is_unspaced(clue)]
    firsts = "".join({clue[0] for clue in clues})
    seconds = "".join({clue[1] for clue in clues if len(clue) == 2})
    alone = "".join(clue for clue in clues if len(clue) == 1)
    return re.compile(rf"([{firsts}])(?:(?=[\W_]*+([{seconds}]))|(?<=[{alone}]))").findall


@cache
def _clues(tables: Tables) -> tuple[frozenset[str], dict[str, int]]:
    def telling(*meanings: str) -> set[str]:
        return {clue for meaning in meanings for phrase in tables.phrases(meaning) for clue in phrase.telling_clues}

    words = {
        OPENING: telling(*VERDICTS),
        WAIT: telling(*WAITS),
        REMARK: telling(*REMARKS),
        WARNING: telling("repeats"),
        COUNTER: {clue for counter in tables.keys("counters") for clue in _clues_of(counter, tables)},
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
    common = tables.listed("common")
    telling = [word for part in phrase.split("#") for word in with_pairs(tables.words(part))]
    return max(reversed(telling), key=lambda word: (word not in common, len(word))), "".join(tables.words(phrase))
