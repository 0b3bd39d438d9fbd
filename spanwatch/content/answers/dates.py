"""Finds and reads dates and times of day."""

import re
from functools import cache
from typing import NamedTuple

from spanwatch.content.languages.tables import all_tables

_DAY = r"[0-3]?[0-9](?:st|nd|rd|th|er|\.)?(?![0-9])"
_YEAR = r"(?:19|20)[0-9]{2}(?![0-9])"
_HALF = r" ?(?i:[ap]\.?m)(?![a-z])"
_OCLOCK = r"[点點時시](?![间間]|[0-9]*+[%折])(?:[0-5]?[0-9]分?)?"
_CLOCK = rf"[0-2]?[0-9](?:(?::[0-5][0-9]){{1,2}}(?:{_HALF})?|{_HALF}|{_OCLOCK})"
_find_clock = re.compile(rf"(?<![0-9]){_CLOCK}").search
_NUMBERS, _WORDS = re.compile(r"[0-9]++").findall, re.compile(r"[^\W\d_]++").findall
_NOON = 12


class Day(NamedTuple):
    """A part that is not given is 0."""

    year: int
    month: int
    day: int

    def holds(self, other: "Day") -> bool:
        """It has the other's month and day, and no other year."""
        same_year = not (self.year and other.year) or self.year == other.year
        return same_year and other.month in (0, self.month) and other.day in (0, self.day)


@cache
def date_pattern() -> str:
    month = rf"(?i:{'|'.join(all_tables().valued('months'))})(?![^\W\d_])\.?"
    forms = (
        rf"{_YEAR}[-/.][01]?[0-9][-/.][0-3]?[0-9](?:T[0-9:.]++Z?)?|{_YEAR}-[01][0-9](?!-)",
        rf"[0-3]?[0-9][-/.][0-3]?[0-9][-/.]{_YEAR}|(?:0?[1-9]|1[0-2])/[0-3][0-9](?:/[0-9]{{2}})?",
        rf"(?:{_YEAR} ?[年년] ?)?[01]?[0-9] ?[月월](?: ?[0-3]?[0-9] ?[日号號일]?)?",
        rf"{_DAY} (?:of |de )?{month}(?:,? (?:de )?{_YEAR})?",
        rf"(?=[^\W\d]{{3,9}}+\.? (?:de )?[0-9]){month} (?:(?:de )?{_YEAR}|{_DAY}(?:,? {_YEAR})?)",
        rf"{_CLOCK}|[1-3][0-9](?:st|nd|rd|th|[号號])",
    )
    return rf"(?:{'|'.join(forms)})(?![0-9])"


def days(written: str) -> list[Day]:
    """The days that a date may mean. A time of day has none.

    >>> [tuple(day) for day in days("03/04/2027") + days("17 de mayo") + days("2026年12月")]
    [(2027, 3, 4), (2027, 4, 3), (0, 5, 17), (2026, 12, 0)]
    """
    clock = _find_clock(written)
    numbers = [int(run) for run in _NUMBERS(written[: clock.start()] if clock else written)]
    year = next((number for number in numbers if number > 1000), 0)
    rest = [number for number in numbers if number != year]
    months = all_tables().valued("months")
    named = [int(months[word]) for word in _WORDS(written.lower()) if word in months]
    if not numbers:
        return []
    if len(named + rest) == 1 and not (named or year or written[-1] in "月월"):
        return [Day(0, 0, rest[0])]
    month, day = [*named, *rest, 0, 0][:2]
    is_ambiguous = not named and numbers[0] != year and written.isascii()
    return [Day(year, month, day), Day(year, day, month)] if is_ambiguous else [Day(year, month, day)]


def minutes(written: str) -> list[int]:
    """The minutes after midnight that a time may mean.

    >>> minutes("2:30 PM"), minutes("2027-03-14T14:30:00Z"), minutes("2点30分")
    ([870], [870], [150, 870])
    """
    clock = _find_clock(written)
    if clock is None:
        return []
    hour, minute = [*map(int, _NUMBERS(clock[0])), 0][:2]
    if clock[0][-1] in "mM":
        hours = [hour % _NOON + _NOON * ("p" in clock[0].lower())]
    else:
        hours = [hour] if hour >= _NOON or clock[0][0] == "0" else [hour, hour + _NOON]
    return [60 * hour + minute for hour in hours]
