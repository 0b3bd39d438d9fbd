"""Reads numbers as people write them: with either decimal mark, with a word for their scale, or in words."""

import re
from collections.abc import Iterator
from functools import cache

from spanwatch.content.languages.tables import all_tables

_HAN_DIGITS = dict(zip("零〇一二两兩三四五六七八九", (0, 0, 1, 2, 2, 2, 3, 4, 5, 6, 7, 8, 9), strict=True))
_HAN_SCALES = {"十": 10, "百": 100, "千": 1000, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
_HAN_SCALES |= {"백": 100, "천": 1000, "만": 10**4, "억": 10**8}
_MYRIAD = 10**4
_DIGIT, _SCALE = f"[{''.join(_HAN_DIGITS)}]", f"[{''.join(_HAN_SCALES)}]"
_FIRST = f"[0-9十{''.join(_HAN_DIGITS)}]"
_HAN_PARTS = re.compile(rf"[0-9]++(?:\.[0-9]++)?|{_DIGIT}|{_SCALE}").findall
_GROUP_MARKS = str.maketrans("", "", " \u00a0\u202f',")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:(?:,[0-9]{2})*,[0-9]{3})+(?:\.[0-9]+)?").fullmatch
_CONTINENTAL = re.compile(r"(?:[1-9][0-9]{0,2}(?:[. \u00a0\u202f'][0-9]{3})+|[0-9]+)(?:,[0-9]+)?").fullmatch
_PLAIN = re.compile(r"[0-9]+(?:[ \u00a0\u202f'][0-9]{3})*(?:\.[0-9]+)?").fullmatch
_DECIMAL = re.compile(r"[0-9]++\.(?:[0-9]{4,}+|[0-9]{1,2}+)").fullmatch  # three digits may be thousands
_WORD = re.compile(r"[^\W\d_]++")
_LONGEST = 30  # characters; more digits than these make an id

DIGITS = r"[0-9]{1,3}+(?:[ \u00a0\u202f'][0-9]{3}(?![0-9])){1,5}+(?:[.,][0-9]++)?|[0-9]++(?:[.,][0-9]++)*+"
# A scale alone is no number: 十分 is "very", and 万一 is "in case". Before 克, 米 or 瓦, 千 is "kilo".
HAN_NUMBER = (
    rf"(?:(?:[0-9]{{1,12}}+(?:\.[0-9]{{1,6}}+)? ?|{_DIGIT}){_SCALE}{{1,2}}+(?![克米瓦])"
    rf"(?:[零〇]|(?<=[만억]) (?=[0-9]++[백천만]))?){{1,6}}+"
    rf"(?:[0-9]{{1,4}}+|{_DIGIT})?|十{_DIGIT}"
)

Reading = tuple[float, float]  # a value, and the worth of the last digit that was written


@cache
def number_pattern() -> re.Pattern[str]:
    """Matches a number with any word such as "million" after it."""
    scales = "|".join(sorted(all_tables().valued("scales"), key=len, reverse=True))
    return re.compile(rf"(?={_FIRST})(?:{HAN_NUMBER}|(?:{DIGITS})(?: ?(?i:{scales})(?![^\W\d_]))?)")


def readings(written: str) -> list[Reading]:
    """What a number may mean, the likeliest first. 1.234 is more than a thousand in half of the world.

    >>> [value for value, _ in readings("1,234.50") + readings("1.2万") + readings("1.234")]
    [1234.5, 12000.0, 1.234, 1234.0]
    """
    if len(written) > _LONGEST:
        return []
    if written.isascii() and written.isdigit():
        return [(float(written), 1.0)]
    if _DECIMAL(written):
        return [_reading(written)]
    if not _HAN_SCALES.keys().isdisjoint(written):
        return [_read_han(written)]
    digits = re.match(DIGITS, written)
    if digits is None:
        return []
    found = [_reading(plain) for plain in dict.fromkeys(_plain_forms(digits[0]))]
    scale = all_tables().valued("scales").get(written[digits.end() :].strip().lower())
    return [(value * scale, step * scale) for value, step in found] + found if scale else found


def in_words(text: str, start: int, end: int) -> Iterator[tuple[float, tuple[int, int]]]:
    """The numbers up to ninety-nine that are spelled out in this stretch, each with its place."""
    values = all_tables().valued("numbers")
    if values.keys().isdisjoint(_WORD.findall(text[start:end].lower())):
        return
    tens, place = 0.0, (0, 0)
    for word in _WORD.finditer(text, start, end):
        if value := values.get(word[0].lower()):
            yield value, word.span()
            if tens % 10 == 0 and value < 10 and 0 < word.start() - place[1] <= len(" and "):
                yield tens + value, (place[0], word.end())
            tens, place = value, word.span()


def _plain_forms(digits: str) -> Iterator[str]:
    if _GROUPED(digits) or _PLAIN(digits):
        yield digits.translate(_GROUP_MARKS)
    if _CONTINENTAL(digits):
        yield digits.replace(".", "").replace(",", ".").translate(_GROUP_MARKS)


def _reading(plain: str) -> Reading:
    return float(plain), 10.0 ** -len(plain.partition(".")[2])


def _read_han(written: str) -> Reading:
    total = group = digit = 0.0
    step = 1.0
    for part in _HAN_PARTS(written):
        scale = _HAN_SCALES.get(part)
        if scale is None:
            digit, step = (_HAN_DIGITS[part], 1.0) if part in _HAN_DIGITS else _reading(part)
            continue
        if scale < _MYRIAD:
            group += (digit or 1) * scale
        elif group or digit:
            total, group = total + (group + digit) * scale, 0.0
        else:
            total *= scale
        digit = 0.0
        step *= scale if "." in written else 1  # 1.2万 is rounded, and 四十 is not
    return round(total + group + digit, 6), step
