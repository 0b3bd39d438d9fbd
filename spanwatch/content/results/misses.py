"""Tells a search that found nothing from a record that happens to have an empty list."""

import re
from typing import Any

from spanwatch.content.results.canonical import NOT_JSON
from spanwatch.content.results.fields import plain, role_of
from spanwatch.content.results.phrases import asides

_HITS = "results|matches|hits|organic|points|chunks|passages"
_ITEMS = "documents|docs|records|objects|nodes|ids|items|rows|data|value"  # a record may have these too
_NAMES_HITS, _NAMES_ITEMS = re.compile(f"(?:{_HITS})$").search, re.compile(f"(?:{_ITEMS})$").search
_ABOUT_THE_SEARCH = re.compile(
    "search|quer|request|param|filter|namespace|index|collection|usage|cost|credit|time|meta|page|start|max|threshold"
    "|included|context|exhaustive|model|version|kind|type|outof|exact|timing"
).search
_ANSWERS = re.compile("answer|summary|abstract").search
_ECHOES = 2  # other values beside a list of hits, which may repeat the request, as a city does
_MOST_ECHOES = 10  # beside a count of 0
_LONGEST = 2000  # bytes
_EMPTY_LIST = re.compile(r"([^\n\[{]{1,120}?)[:\uff1a]\s*+\[\]").fullmatch
_ZERO = (0, "0")
# How Python prints the reply of a client library.
_prints_nothing = re.compile(
    rf"(?:\w++\()?(?:{_HITS}|{_ITEMS})(?:=|: )\[(?:\[\]|'\[\]')?\](?!.*\[[^\]])".encode()
    + rb"|\(\[\], None\)$|Empty DataFrame\n"
).match


def is_miss(text: bytes, parsed: Any) -> bool:
    """An empty list of errors is good news, and no miss.

    >>> is_miss(b"Orders for Ann: []", NOT_JSON), is_miss(b"Validation errors: []", NOT_JSON)
    (True, False)
    """
    if len(text) > _LONGEST or (b"[]" not in text and b'Results":"0"' not in text):
        return False
    if parsed is not NOT_JSON:
        return _found_nothing(parsed)
    if _prints_nothing(text):
        return True
    label = found[1] if (found := _EMPTY_LIST(text.decode(errors="replace"))) else ""
    return bool(label) and "trouble" not in asides(label) and role_of(label.split(" ")[-1]) not in ("error", "remark")


def _found_nothing(fields: Any, depth: int = 6) -> bool:
    """Its list of hits is empty or its count is 0, and all else only tells of the search."""
    if type(fields) is list and len(fields) == 1:  # one block of an MCP result
        fields = fields[0].get("text") if type(fields[0]) is dict else None
    if type(fields) is not dict or not depth:
        return False
    counts_zero = is_empty = False
    echoes = allowed = 0
    for key, value in fields.items():
        role, name = role_of(key), plain(key)
        if role == "count":
            if (value.get("value") if type(value) is dict else value) not in _ZERO:
                return False
            counts_zero = True
        elif value in ([], [[]]):
            is_empty = is_empty or bool(_NAMES_HITS(name) or _NAMES_ITEMS(name))
            allowed = _ECHOES if _NAMES_HITS(name) else allowed
        elif not role and type(value) is dict and (_totals_zero(value) or _found_nothing(value, depth - 1)):
            is_empty = True
        elif role == "payload" and value:
            if not _found_nothing(value, depth - 1):
                return False
            is_empty = True
        elif not role and value and not _ABOUT_THE_SEARCH(name):
            if type(value) in (dict, list) or _ANSWERS(name):
                return False
            echoes += 1
    return (counts_zero and [] in fields.values() and echoes <= _MOST_ECHOES) or (is_empty and echoes <= allowed)


def _totals_zero(fields: dict[str, Any]) -> bool:
    """Google leaves out the list."""
    return fields.get("totalResults") == "0"
