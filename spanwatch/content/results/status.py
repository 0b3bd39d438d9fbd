"""Tells whether a result has a status in it, whatever its value. An agent may be waiting for that to change."""

import re
from functools import cache, lru_cache

from spanwatch.content.languages.tables import Tables, tables_for
from spanwatch.content.results.flags import SETTLED, STATUS
from spanwatch.content.results.glance import LABEL, ends
from spanwatch.content.values import Memo

_TINY = 100  # bytes; JSON this small has no room for a status in a field and another in a text
_APOSTROPHE = ord("'")  # one byte is found many times faster than two
_FEW_NAMES = 8  # with more kinds of status, their values are not read
_JSON_NAMES = re.compile(rb'"((?:[^"\\]{1,60}+|\\++u){1,12}+)\\*+" ?:').findall
_ANY_NAMES = re.compile(rb"""["']((?:[^"'\\]{1,60}+|\\++u){1,12}+)\\*+["'] ?:""").findall
_ESCAPE = re.compile(rb"\\++u([0-9a-fA-F]{4})")

# What may follow the word in a key: "status_code" and "stateName" are statuses, but "statement" is none.
_REST = rb"(?!ment|ful|less|ive|ion|[sdr]\b)[\w-]{0,24}+(?:[\x80-\xff]{3}){0,2}?"
_VALUE = rb"""(?=[\ *`'"]*+(?:\\+")?((?:[^\n\\,;.!|<"'*`)}\]]|\\+u){0,60}+))"""
_LABEL = rb"""(?: [*`]{0,2}\ ?(?::|\xef\xbc\x9a)(?![:=]) | =(?!=) | \ =\  | >(?=[^<]{0,200}+<) )""" + _VALUE
_HEADING = rb"""[*`]{0,2}(?:\ *+[|\t]|\ {2}|\ *+\n[-=])"""
_FIRST_ROW = re.compile(rb"[\w-]++(?:,[\w %()/-]++){1,30}+(?=\r?\n)").match
_DONE = re.compile(rb"(?:is_?)?(?:done|ready|finished|completed?)").fullmatch
_SUCCESSES = (b"true", b"200", b"201", b"204", b"200 ok")
_SOURCE_LINES = re.compile(
    rb"""^[\ \t\d:+|\xe2\x86\x92-]*+(?:                                     # after a line number, or a diff's mark
          [\w/-]++\.[a-z]{1,4}:\d++:                                        # a line that grep found
        | (?:async\ )?(?:def|func|fn|function)\ \w++[(<] | class\ \w++[(:{] | (?:el)?if\ .*[:{]$
        | import\ (?:[\w.]++$|.*\ from\ ) | from\ [\w.]++\ import | (?<=[\ \t])return\b(?!\ code)
        | (?:const|let|var)\ \w++\ ?[=:] | (?:self|this)\.\w | \w++:\ (?:str|int|bool|string|number);?$
    )""",
    re.VERBOSE | re.MULTILINE,
).findall
_REPR = re.compile(rb"""[\[{(]{1,8}+\s*+["'{]|\[?[\w.]{1,80}+\(\w++=|<[?\w]""").match


def read_status(text: bytes, is_json: bool, topics: int) -> int:
    """STATUS if the result has one, and SETTLED too if each says that all is done or well.

    >>> read_status(b'{"job":{"taskState":3}}', True, 0) == STATUS, read_status(b"The state of a bill", False, LABEL)
    (True, 0)
    """
    flags = 0
    for value in _values(text, is_json, topics):
        if not _is_settled[value]:
            return STATUS
        flags = STATUS | SETTLED
    return flags


def _values(text: bytes, is_json: bool, topics: int) -> list[bytes]:
    """The value of each status. A table's heading has none."""
    values = []
    if is_json or _REPR(text):
        has_python = not is_json or (_APOSTROPHE in text and b"':" in text)
        names = _ANY_NAMES(text) if has_python else _JSON_NAMES(text)
        statuses = list(filter(_is_status.__getitem__, set(names)))
        if len(statuses) > _FEW_NAMES:
            return [b""]
        for name in statuses:
            values += _value_of(name).findall(text)
    if topics & LABEL and not (values and len(text) <= _TINY):
        values += _labelled(text, is_json)
    return values


def _labelled(text: bytes, is_json: bool) -> list[bytes]:
    lower = ends(text).lower()
    if is_json:  # a label may stand inside one of its texts
        lower = lower.replace(b"\\n", b"\n")
    words = list(filter(lower.__contains__, _spellings(tables_for(lower), "status_keys")))
    values = [value for word in words for value in _label(word, quoted=not is_json).findall(lower)]
    if (row := _FIRST_ROW(lower)) and set(words) & set(row[0].split(b",")):
        values.append(b"")
    return values if values and len(_SOURCE_LINES(lower)) < 2 else []


def _read_name(name: bytes) -> bool:
    lower = _unescaped(name).lower()
    return bool(_DONE(lower) or _status_name(tables_for(lower)).search(lower))


@cache
def _status_name(tables: Tables) -> re.Pattern[bytes]:
    words = b"|".join(map(re.escape, _spellings(tables, "status_keys")))
    return re.compile(rb"(?:%s)%s(?: \w{1,12}+)?$" % (words, _REST))


@lru_cache(maxsize=256)
def _value_of(name: bytes) -> re.Pattern[bytes]:
    value = rb" ?([fF]alse)" if _DONE(name.lower()) else _VALUE  # "ready" is a status only while it is false
    return re.compile(re.escape(name) + rb"""\\*+["'] ?:""" + value)


def _read_value(value: bytes) -> bool:
    lower = _unescaped(value).strip().lower()
    return lower in _SUCCESSES or lower in _spellings(tables_for(lower), "settled")


def _unescaped(text: bytes) -> bytes:
    return _ESCAPE.sub(lambda code: chr(int(code[1], 16)).encode(errors="replace"), text)


_is_status = Memo(_read_name, 1_000_000)
_is_settled = Memo(_read_value, 200_000)


@cache
def _spellings(tables: Tables, name: str) -> tuple[bytes, ...]:
    """Each word of a list as it may be spelled once ASCII letters are in lower case."""
    words = [form for word in tables.keys(name) for form in (word, word.title(), word.upper())]
    return tuple(dict.fromkeys(word.encode().lower() for word in words if word.isascii() or not tables.only_latin))


@cache
def _label(word: bytes, quoted: bool) -> re.Pattern[bytes]:
    quote = b"""["']?""" if quoted else b""
    return re.compile(re.escape(word) + _REST + quote + rb"(?:%s|%s)" % (_LABEL, _HEADING), re.VERBOSE)
