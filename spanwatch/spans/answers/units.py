"""What a quantity comes to in other units."""

import re
from collections.abc import Iterator

from spanwatch.spans.answers.numerals import Reading
from spanwatch.spans.languages.tables import all_tables

_MEASURES = ("durations", "lengths", "weights", "data_sizes")
_UNIT = re.compile(r"[ -]?+[个個]?+(°|[^\W\d_]{1,12})").match
_DEGREES = ("°", "度", "℃", "℉", "degrees")
_FREEZING, _FAHRENHEIT = 32, 1.8


def conversions(reading: Reading, rest: str) -> Iterator[tuple[Reading, str]]:
    """The quantity in each other unit, with that unit's name. `rest` is the text that follows its number.

    >>> ((1.5, 1 / 60), "hour") in conversions((90, 1), " minutes")
    True
    """
    found = _UNIT(rest.lower())
    if found is None:
        return
    (value, step), unit = reading, found[1]
    if unit.startswith(_DEGREES):
        yield (value * _FAHRENHEIT + _FREEZING, step * _FAHRENHEIT), ""
        yield ((value - _FREEZING) / _FAHRENHEIT, step / _FAHRENHEIT), ""
    for sizes in map(all_tables().valued, _MEASURES):
        # The tables give stems, which also serves scripts without spaces.
        if own := max(filter(unit.startswith, sizes), key=len, default=""):
            for name, size in sizes.items():
                yield (value * sizes[own] / size, step * sizes[own] / size), name
