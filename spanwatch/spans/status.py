"""Tells whether a result has a status in it, whatever its value. An agent may be waiting for that to change."""

import json
import re
from collections.abc import Iterator
from functools import cache

from spanwatch.spans.flags import SETTLED, STATUS
from spanwatch.spans.languages.tables import Tables, tables_for

_WHOLE = 1200  # bytes; in a longer text, only a label near either end counts
_EDGE = 400

# All patterns are for text in lower case.
# What may follow the word in a key: "status_code" and "stateName" are statuses, but "statement" is none.
_REST = rb"(?!ment|ful|less|ive|ion|[sdr]\b)[\w-]{0,24}+(?:[\x80-\xff]{3}){0,2}?"
_VALUE = rb"""(?=[\ *`'"]*+(?:\\+")?((?:[^\n\\,;.!|<"'*`)}\]]|\\+u){0,60}+))"""
_KEY = rb"""(?:\ \w{1,12}+)?\\*+["']\ ?:""" + _VALUE
_LABEL = rb"""(?: [*`]{0,2}\ ?(?::|\xef\xbc\x9a)(?![:=]) | =(?!=) | \ =\  | >(?=[^<]{0,200}+<) )""" + _VALUE
_HEADING = rb"""[*`]{0,2}(?:\ *+[|\t]|\ {2}|\ *+\n[-=])"""
_FIRST_ROW = re.compile(rb"[\w-]++(?:,[\w %()/-]++){1,30}+(?=\r?\n)").match
_NOT_DONE = re.compile(rb"""["'](?:is_?)?(?:done|ready|finished|completed?)\\*+["']: ?false""").search
_SOURCE = re.compile(
    rb"""^[\ \t\d:+|\xe2\x86\x92-]*+(?: [\w./-]++:\d++:
        | (?:async\ )?(?:def|func|fn|function)\ \w++[(<] | class\ \w++[(:{\ ] | import\ [\w{*]
        | from\ [\w.]++\ import | return\b | (?:const|let|var)\ [\w\[{] | (?:self|this)\.\w | (?:el)?if\ .*[:{]$ )""",
    re.VERBOSE | re.MULTILINE,
).search
_REPR = re.compile(rb"""[\[{(]{1,8}+\s*+["'{]|\[?[\w.]{1,80}+\(\w++=|<[?\w]""").match


def read_status(text: bytes, is_json: bool) -> int:
    """STATUS if the result has one, and SETTLED too if each says that all is done or well.

    >>> read_status(b'{"job":{"taskState":3}}', True) == STATUS, read_status(b"The state of the art: a survey", False)
    (True, 0)
    """
    structured = is_json or _REPR(text) is not None
    lower = (text if structured else _ends(text)).lower()
    if structured and b"false" in lower and _NOT_DONE(lower):
        return STATUS
    escaped = structured and b"\\u" in lower
    tables = tables_for("…" if escaped else lower)
    flags = 0
    for word in filter(lower.__contains__, _spellings(tables, "status_keys", escaped)):
        for value in _values(word, lower, is_json, structured):
            if value.strip() not in _settled(tables, escaped):
                return STATUS
            flags = STATUS | SETTLED
    return flags


def _values(word: bytes, lower: bytes, is_json: bool, structured: bool) -> Iterator[bytes]:
    """The value of each status that is named with this word. A table's heading has none."""
    key, label = _patterns(word)
    if structured:
        yield from (found[1] for found in key.finditer(lower))
    if is_json:  # a label may stand inside one of its texts
        lower = _ends(lower).replace(b"\\n", b"\n")
    labelled = label.findall(lower) if structured else label.findall(lower) + key.findall(lower)
    if labelled and not _SOURCE(lower):
        yield from labelled
    if (row := _FIRST_ROW(lower)) and word in row[0].split(b","):
        yield b""


def _ends(text: bytes) -> bytes:
    return text if len(text) <= _WHOLE else text[:_EDGE] + b"\n" + text[-_EDGE:]


@cache
def _spellings(tables: Tables, name: str, escaped: bool) -> tuple[bytes, ...]:
    """Each word of a list as it may be spelled once ASCII letters are in lower case."""
    words = [form for word in tables.keys(name) for form in (word, word.title(), word.upper())]
    if escaped:
        words += [json.dumps(word)[1:-1] for word in words]
    return tuple(dict.fromkeys(word.encode().lower() for word in words if word.isascii() or not tables.only_latin))


@cache
def _settled(tables: Tables, escaped: bool) -> frozenset[bytes]:
    return frozenset([*_spellings(tables, "settled", escaped), b"true", b"200", b"201", b"204", b"200 ok"])


@cache
def _patterns(word: bytes) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    start = re.escape(word) + _REST
    return re.compile(start + _KEY, re.X), re.compile(rb"%s(?:%s|%s)" % (start, _LABEL, _HEADING), re.X)
