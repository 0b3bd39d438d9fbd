"""Says where each specific of an answer came from."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate, combinations
from typing import Literal

from msgspec import Struct

from spanwatch.spans.answers.numerals import Reading, in_words, readings
from spanwatch.spans.answers.specifics import (
    Specific,
    as_address,
    as_runs,
    date_pattern,
    find_specifics,
    narrow,
    number_pattern,
)
from spanwatch.spans.answers.units import conversions
from spanwatch.spans.canonical import parse
from spanwatch.spans.languages.tables import all_tables

Standing = Literal["quoted", "derived", "example", "unsupported"]

MAX_SPECIFICS = 200  # of one answer; the rest are not looked at
_MOST_OPERANDS = 8  # among more numbers than these, some two would give almost any figure
_SHORT = 2000  # characters; numbers in words are looked for in a question, and not in a document
_NEARBY = 80  # characters
_LONGEST_MARK = 24  # of an example, in characters
_PHONE_DIGITS = 7
_YEARS = range(1990, 2100)
_SHIFTS = (100, 1000)  # cents, per cent, and the metric prefixes
_ESCAPED_SPACE = re.compile(r"\\[nrt]")
_DIGIT_RUNS = re.compile(r"[0-9]++").findall
_LONE_DIGITS = re.compile(r"(?<![\w.,])[2-9](?![0-9]|[.,)][0-9 ])", re.ASCII).findall
_WORDS = re.compile(r"[^\W\d_]++").findall


class Support(Struct, frozen=True):
    """A specific is quoted from its sources, derived from them, only an example of a format, or unsupported."""

    specific: Specific
    standing: Standing
    sources: tuple[int, ...] = ()  # the places, among the sources given, of those that hold it


def find_support(answer: str, sources: Sequence[object]) -> list[Support]:
    """Each specific of the answer, with the sources that hold it. A source is text or parsed JSON.

    >>> found = find_support("It is $48 a night, so 7 nights are $336. Quote RF-20417.", ["hi", {"price": 48.0}])
    >>> [(one.specific.value, one.standing, one.sources) for one in found]
    [('48', 'quoted', (1,)), ('336', 'derived', ()), ('rf 20417', 'unsupported', ())]
    """
    specifics = find_specifics(answer)[:MAX_SPECIFICS]
    if not specifics:
        return []
    answer, texts = narrow(answer).rstrip(), [_SourceText(source) for source in sources]
    holders = {one: tuple(place for place, text in enumerate(texts) if text.holds(one, answer)) for one in specifics}
    quoted = {one: float(one.value) for one in specifics if one.kind == "figure" and holders[one]}
    found = []
    for one in specifics:
        standing: Standing = "unsupported"
        if holders[one]:
            standing = "quoted"
        elif is_example(answer, one.start):
            standing = "example"
        elif _is_derived(one, answer, quoted, texts):
            standing = "derived"
            if one.kind == "figure":
                quoted[one] = float(one.value)  # the next step of a sum may build on it
        found.append(Support(one, standing, holders[one]))
    return found


def is_example(answer: str, start: int) -> bool:
    """Whether what starts here follows words such as "for example"."""
    return _example_pattern().search(answer, max(start - _LONGEST_MARK, 0), start) is not None


class _SourceText:
    """A source, in the forms that specifics are looked for in. Each is made when it is first needed."""

    def __init__(self, source: object) -> None:
        self._text = narrow(parse(source)[0].decode(errors="replace"))

    def holds(self, specific: Specific, answer: str) -> bool:
        written = answer[specific.start : specific.end]
        if specific.kind == "figure":
            known = any(map(self.has_number, readings(written))) or self._has_phone(written)
            return known or self._has_verbatim(specific, answer)
        if specific.kind == "date":
            return self._has_date(written)
        if specific.kind == "id":
            return self.has_runs(specific.value) or self._has_phone(specific.value)
        return specific.value in self.addresses

    def has_runs(self, runs: str) -> bool:
        return all(run in self.addresses for run in runs.split()) and f" {runs} " in self._runs

    def has_number(self, reading: Reading) -> bool:
        return _rounds_from(reading, self.numbers)

    def _has_verbatim(self, specific: Specific, answer: str) -> bool:
        """In a row such as A1,2341,234 it is unclear where a number begins, so the same text around it counts."""
        if specific.start == 0:
            return False
        with_neighbours = answer[specific.start - 1 : specific.end + 1]
        return self._text.endswith(with_neighbours) if specific.end == len(answer) else with_neighbours in self._text

    def _has_date(self, written: str) -> bool:
        numbers = [float(run) for run in _DIGIT_RUNS(written)]
        return self.is_dated and all(self.has_number((number, 0)) for number in numbers if number)

    def _has_phone(self, written: str) -> bool:
        digits = re.sub(r"[ -]", "", written)
        return len(digits) >= _PHONE_DIGITS and digits.isdigit() and digits in self._without_spaces

    @cached_property
    def addresses(self) -> str:
        return as_address(self._text)

    @cached_property
    def _runs(self) -> str:
        return f" {as_runs(_ESCAPED_SPACE.sub(' ', self._text))} "

    @cached_property
    def _without_spaces(self) -> str:
        return self._runs.replace(" ", "")

    @cached_property
    def is_dated(self) -> bool:
        return date_pattern().search(self._text) is not None

    @cached_property
    def stated(self) -> set[float]:
        found = {value for written in set(number_pattern().findall(self._text)) for value, _ in readings(written)}
        return found | in_words(_WORDS(self._text.lower())) if len(self._text) <= _SHORT else found

    @cached_property
    def numbers(self) -> list[float]:
        """In order. Each run of digits counts too, since 17,25 may be two cells of a table."""
        return sorted(self.stated.union(map(float, set(_DIGIT_RUNS(self._text)))))


def _is_derived(specific: Specific, answer: str, known: dict[Specific, float], texts: list[_SourceText]) -> bool:
    if specific.kind == "date":  # "tomorrow", another time zone, or the end of a term
        return any(text.is_dated for text in texts)
    if specific.kind == "id":  # the user's 48213 as ORD-48213
        runs = [run for run in specific.value.split() if run.isdigit()]
        return len(runs) == 1 and len(runs[0]) > 2 and any(text.has_runs(runs[0]) for text in texts)
    if specific.kind == "path":  # a folder from one place, and a file from another
        parts = specific.value.rpartition("/")[::2]
        return all(any(part in text.addresses for text in texts) for part in parts)
    if specific.kind != "figure":
        return False
    meant = readings(answer[specific.start : specific.end])
    texts = [text for text in texts if text.numbers]
    if any(text.has_number(other) for other in _restated(*meant[0]) for text in texts):
        return True
    for other, unit in conversions(meant[0], answer[specific.end : specific.end + _NEARBY]):
        if any(text.has_number(other) and unit in text.addresses for text in texts):
            return True
    results = sorted(_worked_out(specific, answer, known, texts))
    return any(_rounds_from(reading, results) for reading in meant)


def _restated(value: float, step: float) -> Iterator[Reading]:
    """What a source may say where the answer has moved the decimal point, rounded, or is a year off."""
    for shift in _SHIFTS:
        yield from ((value * shift, 0), (value / shift, step / shift))
    if value in _YEARS:
        yield value, 2
    figures = f"{value:.0f}".rstrip("0")
    if value.is_integer() and len(figures) > 1:
        yield value, value / int(figures)


def _worked_out(
    specific: Specific, answer: str, known: dict[Specific, float], texts: list[_SourceText]
) -> Iterator[float]:
    """What one step of arithmetic gives, from the supported figures near this one and those of short sources."""
    yield from accumulate(value for one, value in known.items() if one.start < specific.start)
    nearest = sorted(known, key=lambda one: abs(one.start - specific.start))[:_MOST_OPERANDS]
    operands = {known[one] for one in nearest}
    for text in reversed(texts):
        if len(text.stated) <= _MOST_OPERANDS and len(operands | text.stated) <= _MOST_OPERANDS:
            operands |= text.stated
    operands -= {0, 1}
    counts = set(map(float, _LONE_DIGITS(answer[max(specific.start - _NEARBY, 0) : specific.end + _NEARBY])))
    yield sum(operands)
    for value in operands:
        for count in counts:
            yield from (value * count, value / count)
    yield from _of_pairs(combinations(sorted(operands), 2))


def _of_pairs(pairs: Iterable[tuple[float, float]]) -> Iterator[float]:
    for low, high in pairs:
        share = low * high / 100
        yield from (high + low, high - low, high * low, high / low, (high + low) / 2)
        yield from (share, high + share, high - share, low + share)
        yield from (100 * low / high, 100 * (high - low) / high, 100 * (high - low) / low)


def _rounds_from(reading: Reading, numbers: list[float]) -> bool:
    """Whether one of these numbers, which are in order, may be written so."""
    value, step = reading
    slack = step / 2 + 1e-9
    at = bisect_left(numbers, value - slack)
    return at < len(numbers) and numbers[at] <= value + slack


@cache
def _example_pattern() -> re.Pattern[str]:
    """Matches a text that ends with words such as "for example"."""
    marks = "|".join(re.escape(mark).replace("_", " ") for mark in all_tables().keys("examples"))
    return re.compile(rf"(?<![a-z])(?:{marks})\W{{0,5}}\Z", re.IGNORECASE)
