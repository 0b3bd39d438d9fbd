"""Says where each specific of an answer came from. A source must hold the same detail, of the same kind."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice
from typing import Literal

from msgspec import Struct

from spanwatch.content.answers.dates import days, minutes
from spanwatch.content.answers.sources import Sources, TooMuchWork
from spanwatch.content.answers.specifics import Specific, each_specific, is_checkable
from spanwatch.content.answers.units import MEASURES, MONEY, Unit
from spanwatch.content.answers.working import work_out_date, work_out_figure
from spanwatch.content.languages.tables import all_tables

Standing = Literal["quoted", "derived", "example", "unsupported", "unchecked"]
Place = tuple[int, int]  # characters of the sources' text

MAX_SPECIFICS = 200  # of one answer; the rest are not looked at
_TELLING_DIGITS = 3  # a figure with as many is seldom in a prompt by chance
_CROWD = 60  # numbers, among which a short one with no label proves nothing
_LONGEST_MARK = 24  # characters of words such as "for example"
_COPIED = 8  # characters on each side
_ID_DIGITS, _PHONE_DIGITS = 4, 7
_YEARS = range(1990, 2100)
_FREEZING, _FAHRENHEIT = 32, 1.8


class Support(Struct, frozen=True):
    """A specific is quoted, derived, only an example of a format, unsupported, or too costly to check."""

    specific: Specific
    standing: Standing
    source: tuple[int, int, int] | None = None  # which of the sources holds it, from which character and up to which
    working: str = ""  # how it is derived


def find_support(answer: str, texts: Sequence[str], effort: int = 1) -> list[Support]:
    """Each specific of the answer, with a source that holds it. Earlier sources are preferred.

    >>> found = find_support("It is $48 a night, so 7 nights are $336. Quote RF-20417.", ["hi", '{"price": 48.0}'])
    >>> [(one.specific.value, one.standing, one.source) for one in found]
    [('48', 'quoted', (1, 10, 14)), ('336', 'derived', None), ('rf 20417', 'unsupported', None)]
    """
    every = each_specific(answer)
    stated = list(islice(every, 1))
    if not stated:
        return []
    sources = Sources(texts, effort)
    stated += islice(every, min(2 * MAX_SPECIFICS, sources.most_steps))
    specifics = list(filter(is_checkable, stated))[:MAX_SPECIFICS]
    found = {one.start: _look_up(one, answer, sources) for one in specifics}
    sources.allow_more_steps()
    for one in specifics:
        if found[one.start].standing == "unsupported":
            try:
                sources.step()
                sound = [other for other in stated if other.start not in found or _is_sound(found[other.start])]
                working = _working(one, answer, sorted(sound, key=lambda other: abs(other.start - one.start)), sources)
                found[one.start] = Support(one, "derived" if working else "unsupported", working=working)
            except TooMuchWork:
                found[one.start] = Support(one, "unchecked")
    return list(found.values())


def follows(marks: str, answer: str, start: int) -> bool:
    """Whether what starts here follows one of the words that the tables list as "examples" or as "hedges"."""
    return _mark_pattern(marks).search(answer, max(start - _LONGEST_MARK, 0), start) is not None


def _is_sound(support: Support) -> bool:
    return support.standing in ("quoted", "derived")


def _look_up(one: Specific, answer: str, sources: Sources) -> Support:
    finder = {"figure": _figure_places, "date": _date_places, "id": _id_places}.get(one.kind, _address_places)
    standing: Standing = "unsupported"
    try:
        for start, end in chain(finder(one, sources), _copied(one, answer, sources)):
            source, offset = sources.locate(start)
            return Support(one, "quoted", (source, offset, offset + end - start))
    except TooMuchWork:
        standing = "unchecked"
    return Support(one, "example" if follows("examples", answer, one.start) else standing)


def _copied(one: Specific, answer: str, sources: Sources) -> Iterator[Place]:
    """In a row such as A1,2341,234 it is unclear where a number begins, so the same text around it counts."""
    start = max(one.start - _COPIED, 0)
    passage = answer[start : one.end + _COPIED]
    if one.start and one.kind == "figure" and passage in sources.short_text:
        found = sources.text.find(passage) + one.start - start
        yield found, found + one.end - one.start


def _figure_places(figure: Specific, sources: Sources) -> Iterator[Place]:
    doubtful = False
    for value, step in figure.readings:
        telling = len(f"{value:.15g}".replace(".", "").strip("0")) >= _TELLING_DIGITS
        slack = step / 2 if telling or value % 1 or step > 1 else 0
        for other in _numbers_near(value, slack, sources):
            if other.kind != "figure":  # a year from a date, or the number from an id
                is_year = other.kind == "date" and value in _YEARS
                fits = figure.unit.measure not in MEASURES and (is_year or (other.kind == "id" and telling))
            elif not any(abs(reading - value) <= slack + 1e-9 for reading, _ in other.readings):
                continue
            elif figure.unit.measure not in MEASURES:
                fits = telling or not figure.unit.measure or other.unit.measure not in ("money", "percent")
            elif other.unit.measure in MEASURES:
                fits = other.unit == figure.unit
            else:
                fits = telling or (not other.unit.measure and sources.numbers < _CROWD)
                doubtful = doubtful or not other.unit.measure
            if fits:
                yield other.start, other.end
    if len(figure.value) >= _PHONE_DIGITS and figure.value.isdigit():
        yield from _id_places(figure, sources)
    if doubtful:
        raise TooMuchWork


def _numbers_near(value: float, slack: float, sources: Sources) -> Iterator[Specific]:
    yield from sources.between(value - slack, value + slack)
    if not sources.all_indexed:
        # The last three digits stand together however thousands are marked. Times and dates are passed by.
        whole = str(int(value))
        last, thousands = whole[-3:], whole[-4:-3]
        before = rf"(?<![0-9]{last})(?<![0-9][:./]{last})(?<!-[0-9]{{2}}-{last})"
        if thousands:
            before = rf"(?:(?<={whole})|(?<={thousands}\W{last}))"
        decimals = re.sub("^0", "", f"{value % 1:.6f}".rstrip("0."))[1:-1]
        after = rf"[.,]{decimals}" if value % 1 else r"(?![0-9:])" + r"(?!\.0?[1-9])" * (not slack)
        yield from sources.parsed(match.start() for match in sources.search(last + before + after))


def _date_places(date: Specific, sources: Sources) -> Iterator[Place]:
    for day in days(date.value):
        key = day.day or day.year or day.month
        pattern = rf"{key}(?![0-9])(?<![1-9]{key})"
        if day.day and day.month:
            pattern += _beside_month(key, day.month)
        for other in sources.parsed(match.start() for match in sources.search(pattern)):
            if other.kind == "date" and any(held.holds(day) for held in days(other.value)):
                yield other.start, other.end
    for time in minutes(date.value) if not days(date.value) else ():
        hour, minute = divmod(time, 60)
        rest = rf":{minute:02}| ?[AaPp]\.?[Mm]|[点點時시]| ?(?:[-~至到]|to|and) ?[0-9]{{1,2}}[^0-9-]"
        for key in dict.fromkeys((hour, (hour - 1) % 12 + 1)):
            for other in sources.parsed(match.start() for match in sources.search(rf"{key}(?<![1-9:]{key})(?:{rest})")):
                if other.kind == "date" and time in minutes(other.value):
                    yield other.start, other.end


def _beside_month(day: int, month: int) -> str:
    """Matches after a day's digits if its month stands before or after them, as a number or as a word."""
    names = [name for name, number in all_tables().valued("months").items() if number == month]
    firsts, lasts = ("|".join(sorted({name[part] for name in names})) for part in (slice(3), slice(-3, None)))
    before = "|".join(rf"(?<={name}\D{pad}{day})" for name in (month, f"(?i:{lasts})") for pad in ("", "[0 ]"))
    after = rf"[-/.]0?{month}(?![0-9])|[a-z.]{{0,2}}+ (?:of |de )?+(?i:{firsts})"
    return f"(?:{before}|{after})" if names else "(?!)"


def _id_places(one: Specific, sources: Sources) -> Iterator[Place]:
    """Case and separators do not matter. The digits of a phone number may be grouped in any way."""
    runs = one.value.split()
    if (digits := "".join(runs)).isdigit() and len(digits) >= _PHONE_DIGITS:
        pattern = r"[-. ()]{0,2}".join(digits[:-4]) + r"[-. ]?" + r"[-. ]?".join(digits[-4:])
        clue = rf"{digits[-2:]}(?![0-9])(?:(?<={digits[-4:]})|(?<={digits[-4:-2]}\W..)|(?<={digits[-4]}\W...))"
    else:
        pattern, clue = r"[\W_]{0,2}".join(runs), max(runs, key=lambda run: (run.isdigit(), len(run)))
    reach, whole = 3 * len(one.value), None
    for match in sources.search(clue):
        whole = whole or re.compile(rf"(?:(?<![a-z0-9])|(?<=\\[nrt])){pattern}(?![a-z0-9])", re.IGNORECASE)
        if found := whole.search(sources.text, max(match.start() - reach, 0), match.end() + reach):
            yield found.span()


def _address_places(one: Specific, sources: Sources) -> Iterator[Place]:
    pattern = r"[/\\]++".join(map(re.escape, one.value.split("/"))) + r"(?![a-z0-9])"
    for match in sources.search(pattern, any_case=True):
        before = match.string[max(match.start() - 2, 0) : match.start()]
        if one.kind != "email" or not before[-1:].isalnum() or before.startswith("\\") or not before.isascii():
            yield match.span()


def _working(one: Specific, answer: str, stated: list[Specific], sources: Sources) -> str:
    if one.kind == "figure":
        restated = next(_restatements(one, follows("hedges", answer, one.start), sources), "")
        is_tail = one.end - one.start == _ID_DIGITS and one.value.isdigit() and one.unit.measure not in MEASURES
        if is_tail and re.search(rf"{one.value}(?<=[0-9]{{{_PHONE_DIGITS}}})(?![0-9])", sources.short_text):
            return "the end of a longer number"
        return restated or work_out_figure(one, stated, sources.short)
    if one.kind == "date":
        return work_out_date(one, stated + sources.short, answer + sources.short_text)
    if one.kind == "id":  # the user's 48213 as ORD-48213
        numbers = [run for run in one.value.split() if run.isdigit()]
        given = [other.value for other in sources.short if other.unit.measure not in MEASURES]
        is_known = len(numbers) == 1 and len(numbers[0]) >= _ID_DIGITS and numbers[0] in given
        return f"{numbers[0]} with a prefix" if is_known and int(numbers[0]) not in _YEARS else ""
    folder, _, name = one.value.rpartition("/")
    if one.kind == "path" and folder:
        parts = (Specific("path", part, 0, 0) for part in (folder, name))
        return f"{folder} + {name}" if all(any(_address_places(part, sources)) for part in parts) else ""
    return ""


def _restatements(figure: Specific, hedged: bool, sources: Sources) -> Iterator[str]:
    """The same amount in another unit, or rounded where the answer says that it is."""
    (value, step), unit = figure.readings[0], figure.unit
    ways: list[tuple[float, float, tuple[Unit, ...], str]] = []  # a source's value and slack, its units, the working
    if unit.measure == "money" and value % 1:
        ways.append((100 * value, 0, (MONEY, Unit("")), "{} cents"))
    if unit.measure == "percent":
        ways.append((value / 100, step / 200, (Unit(""), Unit("count")), "{} \u00d7 100"))
    elif unit.measure == "degrees":
        ways.append((value * _FAHRENHEIT + _FREEZING, step * _FAHRENHEIT / 2, (unit,), "{} °F"))
        ways.append(((value - _FREEZING) / _FAHRENHEIT, step / _FAHRENHEIT / 2, (unit,), "{} °C"))
    for size in dict.fromkeys(all_tables().valued(unit.measure).values()):
        if size != unit.size:
            ratio, other_unit = unit.size / size, Unit(unit.measure, size)
            ways.append((value * ratio, step * ratio / 2, (other_unit,), f"{{}} \u00d7 {1 / ratio:.6g}"))
    if hedged and value >= 1:
        whole = f"{value:.0f}"
        roundness = 10 ** min(len(whole) - len(whole.rstrip("0")), max(len(whole) - 2, 0))
        ways.append((value, roundness / 2, (unit, Unit("")), "{}, rounded"))
    for middle, slack, units, working in ways:
        for other in sources.between(middle - slack, middle + slack):
            if other.kind == "figure" and other.unit in units:
                yield working.format(other.value)


@cache
def _mark_pattern(name: str) -> re.Pattern[str]:
    marks = "|".join(re.escape(mark).replace("_", " ") for mark in all_tables().keys(name))
    return re.compile(rf"(?<![a-z])(?:{marks})\W{{0,5}}\Z", re.IGNORECASE)
