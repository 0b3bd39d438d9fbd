"""Fingerprints what a prompt shows a model, without the clock and the counters that agents print at every turn.

Ids stay. Two prompts that differ only in an order number are two pieces of work, and must not look like a loop.
"""

import re
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

from spanwatch.content.values import Recent

Seen = list[int | None]  # a fingerprint of each part, or None for one that is unknown

_EDGE = 1000  # clocks and counters stand near the ends of a text, and its middle is not searched
_texts: Recent[int, int] = Recent()  # instructions and tasks come again in every prompt

_has_digit, _has_clock = re.compile(r"[0-9]").search, re.compile(r":[0-9][0-9]").search
_TIMES = (
    re.compile(r"(?:[0-9]{4}[-/]\d\d[-/]\d\d[T ])?\d?\d:\d\d:\d\d(?:[.,]\d{1,9})?"),
    # A time without seconds may be an appointment, unless it is said to be the present one.
    re.compile(r"(?:(?:[Cc]urrent(?:ly)?|[Nn]ow|[Tt]oday|[Ii]t is)\b|当前|现在)[^\n]{0,40}?\d?\d:\d\d"),
)
_OF_TOTAL = r"[ :=#]{0,3}\d{1,9} ?(?:/|of|out of) ?\d{1,9}"
_ALONE = r"""(?:[_ ]?(?:number|count))?["' :=#]{0,4}\d{1,9}(?=[:,)\]}\n]|\.\s|\.?$)"""


def _after(word: str, rest: str) -> list[tuple[str, str]]:
    """Each pattern starts with a literal, which is found many times faster than a choice of letters."""
    first = f"[{word[0]}{word[0].upper()}]"
    return [(end, f"{end}(?<={first}{end})(?<![A-Za-z].{end})(?:{rest})") for end in (word[1:], word[1:].upper())]


# Each pattern is tried only on a text that has the word beside it.
_COUNTERS = [
    (word, re.compile(pattern))
    for word, pattern in (
        *(pair for word in ("step", "attempt", "retry", "iteration") for pair in _after(word, f"{_OF_TOTAL}|{_ALONE}")),
        *(pair for word in ("turn", "round") for pair in _after(word, _OF_TOTAL)),
        *_after("elapsed", r"\D{0,12}[\d.]{1,20}"),
        *((word, rf"\d{{1,9}} (?:step|attempt|retrie|trie|iteration|turn)s?{word}") for word in (" left", " remain")),
        ("第", r"第 ?\d{1,9} ?(?:/ ?\d{1,9} ?)?(?:步|轮|次[尝重]试)"),
        *((word, rf"{word}(?:次数)?[ :\uff1a]{{0,2}}[\d./]{{1,20}}") for word in ("步骤", "尝试", "重试", "耗时")),
    )
]


def see(shown: Iterable[str | bytes | None]) -> Seen:
    return [None if part is None else _see(part) for part in shown]


def observation(seen: Seen) -> int | None:
    """None if any part is unknown, because what is left out may be just what has changed."""
    return None if None in seen else xxh3_64_intdigest(repr(seen).encode()) >> 1


def _see(part: str | bytes) -> int:
    if isinstance(part, bytes):
        return xxh3_64_intdigest(part)
    key = xxh3_64_intdigest(part.encode(errors="replace"))
    return _texts.get(key) or _texts.keep(key, xxh3_64_intdigest(_masked(part).encode(errors="replace")))


def _masked(text: str) -> str:
    if len(text) > 2 * _EDGE:
        return _masked(text[:_EDGE]) + text[_EDGE:-_EDGE] + _masked(text[-_EDGE:])
    if not _has_digit(text):
        return text
    for pattern in _TIMES:
        text = pattern.sub("", text) if _has_clock(text) else text
    for word, pattern in _COUNTERS:
        if word in text:
            text = pattern.sub("", text)
    return text
