"""Searches what a model was shown. Only the text around a likely place is parsed, and the work has a limit."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, islice

from spanwatch.content.answers.numerals import in_words, number_pattern, readings
from spanwatch.content.answers.specifics import Specific, each_specific, narrow
from spanwatch.content.answers.units import UNKNOWN, labelled_unit, stated_unit

# Work is counted, and not timed, so that a replay gives the same result.
_CHARACTERS, _STEPS = 5_500_000, 64  # that may be searched; searches begun and places parsed
_LARGE = 100_000  # characters; a smaller text is soon searched, which leaves time for more steps
_MOST_PLACES = 24  # that are parsed for one search
_INDEXED_CHARACTERS, _INDEXED_NUMBERS = 24_000, 600
_SHORT = 1500  # characters of the shortest sources: the question, the arguments and small results
_AROUND = 48  # characters
_CELLS = re.compile(r"(?<![0-9.])[1-9][0-9]{1,14}+(?:\.[0-9]++)?(?!,[0-9]{3}\b)(?<!,[0-9]{3})").finditer
_WIDE = re.compile("[\uff0d\uff0e\uff10-\uff19\uff21-\uff3a\uff41-\uff5a]")


class TooMuchWork(Exception):
    """The search was given up, so it has shown nothing."""


class Sources:
    """The sources as one text, in their order. `effort` multiplies the limits on work."""

    def __init__(self, sources: Sequence[str], effort: int = 1) -> None:
        self.text = "\n".join([one if one.isascii() else _WIDE.sub(_narrowed, one) for one in sources])
        self.starts = [0, *accumulate(len(one) + 1 for one in sources)]
        self._shortest_first = sorted(range(len(sources)), key=lambda place: len(sources[place]))
        self.most_steps = effort * (_STEPS if len(self.text) > _LARGE else 8 * _STEPS)
        self._characters, self._steps = effort * _CHARACTERS, self.most_steps
        self._parsed: dict[int, Specific | None] = {}
        self.all_indexed = False

    def step(self) -> None:
        self._steps -= 1
        if self._steps < 0:
            raise TooMuchWork

    def allow_more_steps(self) -> None:
        self._steps = self.most_steps // 4

    def locate(self, start: int) -> tuple[int, int]:
        """Which source has this character, and where in it."""
        place = bisect_right(self.starts, start) - 1
        return place, start - self.starts[place]

    def search(self, pattern: str, any_case: bool = False) -> Iterator[re.Match[str]]:
        """The pattern should start with plain characters, which are found many times faster."""
        text, at = self._lowered if any_case else self.text, 0
        self.step()
        search = re.compile(pattern).search
        for _ in range(_MOST_PLACES):
            if len(text) - at > self._characters:
                raise TooMuchWork
            match = search(text, at)
            self._characters -= (match.end() if match else len(text)) - at
            if match is None:
                return
            at = match.end()
            yield match
        raise TooMuchWork

    def parsed(self, places: Iterable[int]) -> Iterator[Specific]:
        """The specifics that these characters belong to."""
        for count, place in enumerate(places):
            if count == _MOST_PLACES:
                raise TooMuchWork
            if place not in self._parsed:
                self.step()
                self._parsed[place] = self._parse(place)
            if found := self._parsed[place]:
                yield found

    def between(self, low: float, high: float) -> Iterator[Specific]:
        """The specifics that have such a number, however it is written. It reaches only as far as the index."""
        index = self._index
        within = index[bisect_left(index, (low - 1e-9, 0)) : bisect_left(index, (high + 1e-9, 0))]
        return self.parsed(sorted({place for _, place in within}))

    @property
    def numbers(self) -> int:
        return len(self._index)

    @cached_property
    def short(self) -> list[Specific]:
        """Those of the shortest sources, which an answer most likely builds on."""
        found = (one for start, end in self._stretches(_SHORT) for one in each_specific(self.text, start, end))
        return [self._with_label(one) for one in (*islice(found, _MOST_PLACES), *self._spelled)]

    @cached_property
    def short_text(self) -> str:
        return "\n".join(self.text[start:end] for start, end in self._stretches(_SHORT))

    @cached_property
    def _spelled(self) -> list[Specific]:
        found = (one for stretch in self._stretches(4 * _SHORT) for one in in_words(self.text, *stretch))
        return [self._figure(value, *place) for value, place in found]

    def _figure(self, value: float, start: int, end: int) -> Specific:
        return Specific("figure", f"{value:.15g}", start, end, stated_unit(self.text, start, end), ((value, 1),))

    @cached_property
    def _index(self) -> list[tuple[float, int]]:
        """Each number of the shorter sources, with its place."""
        stretches = self._stretches(_INDEXED_CHARACTERS)
        every = (match for stretch in stretches for match in number_pattern().finditer(self.text, *stretch))
        matches = list(islice(every, _INDEXED_NUMBERS))
        self.all_indexed = len(matches) < _INDEXED_NUMBERS and len(self.text) <= _INDEXED_CHARACTERS
        index = [(value, match.start()) for match in matches for value, _ in readings(match[0])]
        # 17,25 may be two cells of a table.
        cells = (cell for match in matches if "," in match[0] for cell in _CELLS(self.text, *match.span()))
        for one in [self._figure(float(cell[0]), *cell.span()) for cell in cells] + self._spelled:
            self._parsed[one.end - 1] = one
            index.append((one.readings[0][0], one.end - 1))
        return sorted(index)

    def _stretches(self, characters: int) -> Iterator[tuple[int, int]]:
        for place in self._shortest_first:
            start, end = self.starts[place], self.starts[place + 1] - 1
            yield start, min(end, start + characters)
            if (characters := characters - (end - start)) <= 0:
                return

    def _parse(self, place: int) -> Specific | None:
        start = max(place - _AROUND, self.starts[self.locate(place)[0]])
        found = next((one for one in each_specific(self.text, start, place + _AROUND) if one.end > place), None)
        return self._with_label(found) if found and found.start <= place else None

    def _with_label(self, one: Specific) -> Specific:
        if one.kind == "figure" and one.unit == UNKNOWN:
            one.unit = labelled_unit(self.text, one.start)
        return one

    @cached_property
    def _lowered(self) -> str:
        """One character for one, so that positions stay true."""
        return self.text.replace("İ", "i").lower()


def _narrowed(match: re.Match[str]) -> str:
    return narrow(match[0])
