"""Tells whether a result has a status in it, whatever its value. An agent may be waiting for that to change."""

import json
import re
from functools import cache

from spanwatch.spans.languages.tables import Tables, tables_for

_WHOLE = 1200  # bytes; in a longer text, only a label near either end counts
_EDGE = 400

# What may follow the word in a key: "status_code" and "stateName" are statuses, but "statement" is none.
_REST = rb"(?!ment|ful|less|ive|ion|[sdr]\b)[\w-]{0,24}+(?:[\x80-\xff]{3}){0,2}?"
_KEY = rb"""(?:\ \w{1,12}+)?\\*+["']\ ?:"""
_LABEL = rb"""[*`]{0,2}\ ?(?::|\xef\xbc\x9a)(?![:=]) | =(?!=) | \ =\ """
_TAG = rb">[^<]{0,200}+<"
_HEADING = rb"""[*`]{0,2}(?:\ *+[|\t]|\ {2}|\ *+\n[-=])"""
_FIRST_ROW = re.compile(rb"[\w-]++(?:(?:,|\ *+\t|\ ++)[\w%()/-]++){1,30}+\r?\n").match
_SOURCE = re.compile(
    rb"""^[\ \t\d:+|-]*+(?: (?:async\ )?(?:def|func|fn|function)\ \w++[(<] | class\ \w++[(:{\ ] | import\ [\w{*]
        | from\ [\w.]++\ import | return\b | (?:const|let|var)\ [\w\[{] | (?:self|this)\.\w | (?:el)?if\ .*[:{]$ )""",
    re.VERBOSE | re.MULTILINE,
).search
_REPR = re.compile(rb"""[\[{(]++["'{]|\[?[\w.]++\(\w++=|<[?\w]""").match


def has_status(text: bytes, is_json: bool) -> bool:
    """
    >>> has_status(b'{"job":{"taskState":3}}', True), has_status(b"The state of the art: a survey", False)
    (True, False)
    """
    structured = is_json or _REPR(text) is not None
    if len(text) > _WHOLE and not structured:
        text = text[:_EDGE] + b"\n" + text[-_EDGE:]
    lower = text.lower()
    escaped = structured and b"\\u" in lower
    for word in _words(tables_for("…" if escaped else text), escaped):
        if word in lower and _is_status(word, lower, is_json, structured):
            return True
    return False


def _is_status(word: bytes, lower: bytes, is_json: bool, structured: bool) -> bool:
    key, label = _patterns(word)
    if structured and key.search(lower):
        return True
    if is_json:  # a label inside one of its texts
        lower = lower.replace(b"\\n", b"\n")
        if len(lower) > _WHOLE:
            lower = lower[:_EDGE] + b"\n" + lower[-_EDGE:]
    if label.search(lower) or (not structured and key.search(lower)):
        return not _SOURCE(lower)
    row = _FIRST_ROW(lower)
    return row is not None and b"," in row[0] and word in row[0].rstrip().split(b",")


@cache
def _words(tables: Tables, escaped: bool) -> tuple[bytes, ...]:
    """Each word as it may be spelled once ASCII letters are in lower case."""
    words = [form for word in tables.keys("status_keys") for form in (word, word.title(), word.upper())]
    if escaped:
        words += [json.dumps(word)[1:-1] for word in words]
    return tuple(dict.fromkeys(word.encode().lower() for word in words))


@cache
def _patterns(word: bytes) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    start = re.escape(word) + _REST
    return re.compile(start + _KEY, re.X), re.compile(rb"%s(?:%s|%s|%s)" % (start, _LABEL, _TAG, _HEADING), re.X)
