"""Finds what matters in a tool's arguments or result: what must differ before a repeat is something new."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any
from urllib.parse import quote_plus

from spanwatch.content.languages.tables import tables_for
from spanwatch.content.results.canonical import HUGE, NOT_JSON, parse, respell
from spanwatch.content.results.counters import without_counters
from spanwatch.content.results.fields import plain
from spanwatch.content.results.glance import COUNTER, glance
from spanwatch.content.results.listings import ITEMS, spell_items, take_items, text_items
from spanwatch.content.results.noise import mask, mask_failure
from spanwatch.content.values import Memo

_BRIEF = 300
_FEW_VALUES = 16
_MOST_SEARCHED = 16_384
# Fields that say all of what to do, so that a description beside one only labels the call.
_INSTRUCTION = re.compile(
    "commands?|cmd|commandline|code|script|sql|(search)?query|q|keywords?|pattern|regex|expression|selector"
    "|url|(file)?path|targetfile|filename"
).fullmatch
_has_digit = re.compile(rb"\d").search
_COUNTER = re.compile("(current)?(attempts?|retry|retries|try|tries)(number|no|num|count|attempt|index)?").fullmatch


def gist_of_arguments(text: bytes, parsed: Any) -> bytes:
    """The arguments without their label and counters; the very same object if they have neither.

    >>> gist_of_arguments(*parse({"command": "ls", "description": "Look again", "attempt": 2})[:2])
    b'{"command":"ls"}'
    """
    if type(parsed) is dict and len(text) < HUGE and (spare := _spare_fields[tuple(parsed)]):
        kept = {key: value for key, value in parsed.items() if key not in spare or type(value) in (dict, list)}
        if any(value not in (None, "") for value in kept.values()):
            text = respell(kept, text)
    return without_counters(text) if len(text) <= _BRIEF and _may_count(text) else text


def gist_of_answer(quiet: bytes, parsed: Any, topics: int, noisy: bool) -> tuple[list[bytes], bytes | None]:
    """What matters in an answer, in parts whose order does not, and its items if it is a list.

    `quiet` is its masked text, and `noisy` says that masking changed it. `parsed` is taken apart.
    """
    items = None if parsed is NOT_JSON else take_items(parsed)
    listed = spell_items(items) if items and len(quiet) < HUGE else None
    if listed is not None:
        quiet = respell(parsed, b"") + ITEMS + listed
        quiet = mask(quiet) if noisy else quiet
    if topics & COUNTER:
        quiet = without_counters(quiet)
    if parsed is NOT_JSON:
        parts, is_list = text_items(quiet)
        return parts, b"" if is_list else None
    return [quiet] if listed is None else quiet.split(ITEMS), None if items is None else listed or b""


def gist_of_miss(text: bytes, arguments: object, topics: int, failed: bool) -> bytes:
    """What matters in an empty result or a failure.

    Noise goes first, or "attempt 2" and "took 2 s" would be taken for quotes of the argument 2.
    """

    def quieten(part: bytes) -> bytes:
        part = without_counters(part) if topics & COUNTER else part
        return mask_failure(part) if failed else mask(part)

    quiet = quieten(text)
    return without_query(quiet, arguments) if quiet == text else without_query(quiet, arguments, quieten)


def without_query(text: bytes, arguments: object, quieten: Callable[[bytes], bytes] = bytes) -> bytes:
    """The text with a mark for each value that it quotes from the call's arguments.

    Each value has a mark of its own, so two answers to one call stay as different as they were.
    `quieten` does to a value what has been done to the text.
    """
    if arguments is None or not len("[]") < len(text) <= _MOST_SEARCHED:
        return text
    whole, parsed, _ = parse(arguments)
    values = [whole.decode(errors="ignore")] if parsed is NOT_JSON else islice(_values(parsed, 3), _FEW_VALUES)
    for place, value in sorted(enumerate(values), key=lambda each: -len(each[1])):
        if 0 < len(value) <= len(text):
            spelled = respell(value, b"")[1:-1]  # as JSON quotes it
            in_address = quote_plus(spelled).encode() if b"?" in text and len(value) <= _BRIEF else spelled
            for quoted in dict.fromkeys([value.encode(errors="ignore"), spelled, spelled.lower(), in_address]):
                text = _replace_whole(text, quieten(quoted), bytes([1, 14 + place, 1]))
    return text


def _may_count(text: bytes) -> bool:
    return _has_digit(text) is not None and (32 in text or not text.isascii()) and glance(text) & COUNTER > 0


def _find_spare_fields(keys: tuple[str, ...]) -> frozenset[str]:
    tables = tables_for("".join(keys))
    names = {key: plain(key) for key in keys}
    spare = tables.keys("thought_keys") + tables.keys("counter_keys")
    if any(map(_INSTRUCTION, names.values())):
        spare += tables.keys("label_keys")
    return frozenset(key for key, name in names.items() if name in spare or _COUNTER(name))


_spare_fields = Memo(_find_spare_fields, 500_000)


def _values(value: Any, depth: int) -> Iterator[str]:
    if type(value) in (str, int, float):
        yield str(value).strip()
    elif depth and type(value) in (dict, list):
        for inner in (value[key] for key in sorted(value)) if type(value) is dict else value:
            yield from _values(inner, depth - 1)


def _replace_whole(text: bytes, old: bytes, new: bytes) -> bytes:
    """Replaces `old` where it is not a part of a longer word or number."""
    if not old or old not in text:
        return text
    first, *parts = text.split(old)
    joined, before = [first], first
    for part in parts:
        inside = _run_together(before, old) or _run_together(old, part)
        joined += (old if inside else new, part)
        before = part
    return b"".join(joined)


def _run_together(left: bytes, right: bytes) -> bool:
    return left[-1:].isalnum() and right[:1].isalnum()
