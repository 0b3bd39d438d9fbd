"""Finds what a text states that can be checked: figures, dates, ids, URLs, e-mail addresses and paths."""

import re
from collections.abc import Iterator
from functools import cache
from string import ascii_letters
from typing import Literal

from msgspec import Struct

from spanwatch.content.answers.dates import date_pattern, days
from spanwatch.content.answers.numerals import HAN_NUMBER, Reading, number_pattern, readings
from spanwatch.content.answers.units import UNKNOWN, Unit, stated_unit

SpecificKind = Literal["figure", "date", "id", "url", "email", "path"]

# One character for one, so that positions stay true. The full-width comma and colon stay, as they end clauses.
_NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F) if code not in (0xFF0C, 0xFF1A)}
_NARROW |= dict.fromkeys((0x2010, 0x2011), ord("-"))
_START = r"(?:(?<![A-Za-z0-9_])|(?<=\\[nrt]))"  # also after a line break in JSON
_NAME = r"[A-Za-z0-9_.@+%~-]"
_URL_REST = r"[!#-&*-;=?-Z_a-z~]*+"
_DOMAINS = "com|org|net|gov|edu|io|ai|dev|cn|jp|kr|ru|de|fr|es|br|uk"
_FILES = "pdf|docx?|xlsx?|pptx?|csv|txt|md|json|ya?ml|toml|xml|html|log|py|sh|sql|zip|png|jpe?g|ini|conf|cfg"
_PATTERNS = {
    "url": rf"(?i:https?|ftp)://{_URL_REST}"
    rf"|(?<!{_NAME})(?:[a-z0-9-]{{1,63}}+\.){{1,5}}(?:{_DOMAINS})(?![A-Za-z0-9@-]|\.[a-z])(?:/{_URL_REST})?",
    "email": rf"(?<!{_NAME})[A-Za-z0-9_.+%-]{{1,64}}+@[A-Za-z0-9-]++(?:\.[A-Za-z0-9-]++)++",
    "path": rf"(?<![/\\<])(?<!{_NAME})(?:(?:~|\.\.?|[A-Za-z]:)(?:[/\\]++{_NAME}++)++|(?:/{_NAME}++){{2,}}+"
    rf"|/?(?:{_NAME}{{1,100}}+/){{1,20}}+{_NAME}{{1,100}}\.[a-z]{{1,5}}(?![A-Za-z0-9])"
    rf"|/?{_NAME}{{1,100}}\.(?:{_FILES})(?![A-Za-z0-9]))",
    "numbering": r"(?m:^)[ \t>#*-]{0,12}+\(?[0-9]{1,3}(?:\.[0-9]{1,2}){0,3}(?:[.)](?![0-9])|、)|\[\^?[0-9]{1,3}\]"
    rf"|{_START}(?:24/7|24 ?[x\u00d7*] ?7|7 ?[x\u00d7*] ?24)(?![0-9])",
}
_CODE = rf"{_START}[A-Za-z0-9]++(?:[-_.][A-Za-z0-9]++)*+"
_PHONE = r"(?:\+[0-9]{1,3}[ -]?|1-(?=[0-9-]{12}))?(?:\([0-9]{2,4}\) ?|[0-9]{1,4}-)[0-9]{3,4}-[0-9]{3,4}"
_PHONE += r"|0[0-9]{2,3}-[0-9]{7,8}"
_PHONE += r"|\+[0-9]{1,3}(?:[ -][0-9]{1,4}){3,5}|[0-9]{3,4} [0-9]{3,4} [0-9]{4}"
# A number with its unit, a range of them, or a word such as "base64".
_NO_ID = re.compile(r"(?:[0-9.]++[A-Za-z]{0,6}+(?:-|$))++[A-Za-z-]*+|[A-Za-z][a-z]++[0-9]{1,3}|[a-z-]++-[0-9]{1,3}")
_VERSION = re.compile(r"(?![0-9]{1,3}(?:\.[0-9]{3})++$)[0-9]++(?:\.[0-9]++){2,}").fullmatch
_JOINS_DAYS = re.compile(r" ?(?:[-\u2013~至到和]|to|and|or|through) ?").fullmatch
_YEARS = re.compile(r"(?:19|20)[0-9]{2}").fullmatch
_LAST_DAY = 31
# Every specific has one of these, and looking for them is far quicker than trying all patterns at each character.
_SIGN = re.compile(r"[0-9十百千万萬亿億@/\\]|\.[a-z]").search
_NAME_CHARACTERS = ascii_letters + "_.+%~-:"
_LONGEST_NAME, _MONTH_NAME = 100, 14  # characters
_CLOSING = ".,;:!?*_"
_RUNS = re.compile(r"[0-9]++|[a-z]++").findall
_digits_in = re.compile(r"[0-9]").findall


class Specific(Struct):
    kind: SpecificKind
    value: str  # normalised, so that two spellings of one thing are equal. A date is as it was written
    start: int  # `text[start:end]` is the specific as it was written
    end: int
    unit: Unit = UNKNOWN  # of a figure
    readings: tuple[Reading, ...] = ()


def each_specific(text: str, start: int = 0, end: int | None = None) -> Iterator[Specific]:
    """The specifics of a text or of a stretch of it, in order. The numbering of a list is none.

    >>> [(one.kind, one.value) for one in each_specific("1. Order RF-20417 cost $1,234.50, or 1.2万 yen.")]
    [('id', 'rf 20417'), ('figure', '1234.5'), ('figure', '12000')]
    """
    before = None
    for one in _parse(narrow(text[start:end])):
        one.start, one.end = one.start + start, one.end + start
        if before and _JOINS_DAYS(text, before.end, one.start):
            _share_date(before, one)
            _share_date(one, before)
        if before:
            yield before
        before = one
    if before:
        yield before


def _share_date(date: Specific, figure: Specific) -> None:
    """In "March 14 to 16" and "2 to 4 PM", the bare number is a day or an hour too."""
    is_small = figure.kind == "figure" and figure.value.isdigit() and int(figure.value) <= _LAST_DAY
    if date.kind == "date" and is_small and figure.unit.measure not in ("money", "percent"):
        figure.kind, figure.value = "date", figure.value if days(date.value) else f"{figure.value}:00"


def is_checkable(one: Specific) -> bool:
    """A single digit is in any prompt, and is most often a count that the model made itself."""
    is_bare_digit = one.kind == "figure" and len(one.value) == 1 and one.unit.measure in ("", "count")
    return one.end - one.start > 1 and not is_bare_digit


def _parse(text: str) -> Iterator[Specific]:
    at = 0
    while (sign := _SIGN(text, at)) and (match := _pattern().search(text, _before(text, at, sign.start()))):
        kind, start, at = match.lastgroup, match.start(), match.end()
        if kind == "figure" or (kind == "code" and not _is_id(match[0])):
            for number in _numbers(text, start, at):
                at = max(at, number.end())
                if meant := readings(number[0]):
                    unit = stated_unit(text, *number.span())
                    unit = UNKNOWN if unit.measure == "durations" and _YEARS(number[0]) else unit
                    yield Specific("figure", f"{meant[0][0]:.15g}", *number.span(), unit, tuple(meant))
        elif kind != "numbering":
            yield _specific(kind, match[0].rstrip(_CLOSING), start)


def _before(text: str, at: int, sign: int) -> int:
    """Where a specific with this sign may begin: at the start of its word, or at a month's name before that."""
    start = max(sign - _LONGEST_NAME, at)
    return max(start + len(text[start:sign].rstrip(_NAME_CHARACTERS)) - _MONTH_NAME, at)


def narrow(text: str) -> str:
    return text if text.isascii() else text.translate(_NARROW)


def as_address(text: str) -> str:
    """A URL, an e-mail address or a path in one spelling."""
    return re.sub("//+", "/", text.lower().replace("\\", "/"))


def as_runs(text: str) -> str:
    """Its runs of letters and of digits, so that RF-20417 and rf20417 are one id."""
    return " ".join(_RUNS(text.lower()))


@cache
def _pattern() -> re.Pattern[str]:
    patterns = _PATTERNS | {
        "date": _START + date_pattern(),
        "id": rf"{_START}(?:{_PHONE})(?![0-9])",
        "code": rf"(?!(?<=\\)[nrt])(?=[A-Za-z_.-]{{0,60}}+[0-9]){_CODE}",
        "figure": HAN_NUMBER,
    }
    return re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in patterns.items()))


def _is_id(code: str) -> bool:
    if code.isdigit():
        return len(code) > 15  # more than a float holds
    return bool(_VERSION(code)) or (len(_digits_in(code)) > 1 and not _NO_ID.fullmatch(code))


def _numbers(text: str, start: int, end: int) -> Iterator[re.Match[str]]:
    """Those that start in this stretch, unless it is a word. The last may go on past it, as 1,234 does."""
    if text[start].isascii() and text[start].isalpha():
        return
    while start < end:
        number = number_pattern().match(text, start)
        start = number.end() if number else start + 1
        if number:
            yield number


def _specific(kind: str | None, written: str, start: int) -> Specific:
    end = start + len(written)
    match kind:
        case "url":
            address = re.sub(r"^(?:\w++://)?(?:www\.)?", "", written.lower())
            return Specific("url", as_address(address).rstrip("/"), start, end)
        case "email" | "path":
            return Specific(kind, as_address(written).removeprefix("./"), start, end)
        case "date":
            return Specific("date", written, start, end)
    return Specific("id", as_runs(written), start, end)
