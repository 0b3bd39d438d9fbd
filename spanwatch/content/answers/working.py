"""Looks for one step of arithmetic that gives a figure or a date.

Enough operands give any small number. So steps are tried from the likeliest on, and only until they have given a few
of the values that a figure of that length can have.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, timedelta
from itertools import combinations, islice, product
from math import floor, log10

from spanwatch.content.answers.dates import Day, days, minutes
from spanwatch.content.answers.specifics import Specific
from spanwatch.content.answers.units import Unit
from spanwatch.content.languages.tables import all_tables

Worked = tuple[float, str]  # a result, and its working

_CHANCE = 0.01  # the share of all values that the steps may give
_SHOWN = 3  # values that they may give in any case, if the answer itself states the operands
_MOST_OPERANDS = 6
_DAYS_TRIED, _TIMES_TRIED = 4, 2
_MINUTE, _HOUR, _DAY, _MONTH = 60, 3600, 86400, 2592000
_UNIX_TIMES = range(10**9, 4 * 10**9)


def work_out_figure(figure: Specific, stated: list[Specific], given: list[Specific]) -> str:
    """`stated` are in the answer, nearest first, and `given` in its sources. "" if no step gives the figure."""
    value, step = figure.readings[0]
    if value <= 0:
        return ""
    step = step if value % 1 else max(step, 1)  # 96.00 has no more to it than 96
    magnitude = floor(log10(value))
    allowed = _CHANCE * 9 * 10**magnitude / step
    # Only a longer figure or a percentage is taken for a rounded result.
    slack = step / 2 if allowed > 1 or figure.unit.measure == "percent" else 0
    tried: set[int] = set()
    for operands, most in ((stated, max(allowed, _SHOWN)), (stated[:2] + given, max(allowed, 1))):
        for result, working in _steps(figure, operands):
            if len(tried) >= most:
                break
            if abs(result - value) <= slack + 1e-9:
                return working
            nearest = round(result / step)
            if result > 0 and floor(log10(result)) == magnitude and abs(nearest * step - result) <= slack + 1e-9:
                tried.add(nearest)
    return ""


def _steps(figure: Specific, operands: list[Specific]) -> Iterator[Worked]:
    measure = figure.unit.measure
    numbers = [one for one in operands if one.kind == "figure" and one.readings[0][0] not in (0, 1)]
    alike = _distinct([one for one in numbers if _is_alike(one.unit, figure.unit)])
    shares = _distinct([one for one in numbers if one.unit.measure == "percent"])
    factors = _distinct([one for one in numbers if one.unit.measure not in ("money", "percent")])
    if measure == "percent":
        for a, b in combinations(_distinct([one for one in numbers if one.unit.measure != "percent"]), 2):
            low, high = sorted((a, b))
            yield 100 * low / high, f"{low:.15g} ÷ {high:.15g}"
            yield 100 * (high - low) / high, f"({high:.15g} - {low:.15g}) ÷ {high:.15g}"
            yield 100 * (high - low) / low, f"({high:.15g} - {low:.15g}) ÷ {low:.15g}"
        shares = factors = []
    if figure.unit == Unit("durations", _DAY):
        for first, last in combinations(sorted(_dates(operands)[:3]), 2):
            yield (last - first).days, f"{first} to {last}"
    if figure.unit == Unit("durations", _MINUTE):
        times = [(minutes(one.value)[0], one.value) for one in operands if one.kind == "date" and minutes(one.value)]
        for (start, since), (end, until) in combinations(sorted(times[:3]), 2):
            yield from ((length, f"{since} to {until}") for length in (end - start, (end - start) % 60))
    if len(alike) > 2:
        yield sum(alike), " + ".join(f"{one:.15g}" for one in reversed(alike))
    # Each further operand is tried with all the nearer ones, before the next is.
    for reach in range(_MOST_OPERANDS):
        for a, b in _pairs(alike, factors, reach):
            if a != b:
                yield a * b, f"{a:.15g} \u00d7 {b:.15g}"
        for a, b in _pairs(alike, shares, reach):
            yield a * b / 100, f"{b:.15g}% of {a:.15g}"
            yield a * (1 - b / 100), f"{a:.15g} - {b:.15g}%"
            yield a * (1 + b / 100), f"{a:.15g} + {b:.15g}%"
        for a, b in product(alike[reach : reach + 1], alike[:reach]):
            yield a + b, f"{a:.15g} + {b:.15g}"
            yield abs(a - b), f"{max(a, b):.15g} - {min(a, b):.15g}"
        for a, b in _pairs(alike, factors, reach):
            yield a / b, f"{a:.15g} ÷ {b:.15g}"


def _is_alike(unit: Unit, wanted: Unit) -> bool:
    if wanted.measure in ("", "count"):
        return unit.measure != "percent"
    return unit == wanted or not unit.measure


def _distinct(figures: list[Specific]) -> list[float]:
    return list(dict.fromkeys(one.readings[0][0] for one in figures))[:_MOST_OPERANDS]


def _pairs(left: list[float], right: list[float], reach: int) -> list[tuple[float, float]]:
    return [*product(left[reach : reach + 1], right[: reach + 1]), *product(left[:reach], right[reach : reach + 1])]


def work_out_date(wanted: Specific, operands: list[Specific], words: str) -> str:
    """A known date or time, moved by a known duration or by a word such as "tomorrow" among `words`."""
    durations = [one for one in operands if one.kind == "figure" and one.unit.measure == "durations"]
    if meant := days(wanted.value):
        for day, working in islice(_moved_days(operands, durations, words.lower()), _DAYS_TRIED):
            if any(one.day and Day(day.year, day.month, day.day).holds(one) for one in meant):
                return working
        return ""
    lengths = [one.readings[0][0] * one.unit.size / _MINUTE for one in durations if one.unit.size in (_MINUTE, _HOUR)]
    starts = [(one.value, minutes(one.value)) for one in operands if one.kind == "date" and not days(one.value)]
    for (written, times), length in list(product(starts, lengths or [_HOUR / _MINUTE]))[:_TIMES_TRIED]:
        if any(time + length in minutes(wanted.value) for time in times):
            return f"{written} + {length:g} minutes"
    return ""


def _moved_days(operands: list[Specific], durations: list[Specific], words: str) -> Iterator[tuple[date, str]]:
    for one in operands:
        if one.kind == "figure" and (seconds := int(one.readings[0][0])) in _UNIX_TIMES:
            yield date(1970, 1, 1) + timedelta(seconds=seconds), f"Unix time {seconds}"
    shifts = [(int(shift), "days") for word, shift in all_tables().valued("relative_days").items() if word in words]
    for sign, one in product((1, -1), durations):
        unit, size = ("months", _MONTH) if one.unit.size >= _MONTH else ("days", _DAY)
        if count := int(one.readings[0][0] * one.unit.size / size):
            shifts.append((sign * count, unit))
    for (count, unit), start in product(dict.fromkeys(shifts), _dates(operands)[:3]):
        with suppress(ValueError, OverflowError):
            years, month = divmod(start.month - 1 + count, 12)
            day = start + timedelta(count) if unit == "days" else start.replace(start.year + years, month + 1)
            yield day, f"{start} {'+' if count > 0 else '-'} {abs(count)} {unit[:-1] if abs(count) == 1 else unit}"


def _dates(operands: Sequence[Specific]) -> list[date]:
    """Those without a year take that of another."""
    meant = [day for one in operands if one.kind == "date" for day in days(one.value)]
    year, found = max((day.year for day in meant), default=0), []
    for day in meant:
        with suppress(ValueError):
            found.append(date(day.year or year, day.month, day.day))
    return list(dict.fromkeys(found))
