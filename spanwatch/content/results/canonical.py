"""Gives a value one spelling, so that key order and spacing do not change its fingerprint."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

LARGE = 65_536  # JSON past this size is fingerprinted as it came
HUGE = 1_000_000  # and past this size only its small fields are parsed
_SMALL = 4096
NOT_JSON: Any = object()
_BAD_JSON = (ValueError, RecursionError)

_decode = msgspec.json.Decoder().decode
_outline = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw] | str).decode
_encode = msgspec.json.Encoder(order="sorted", enc_hook=str).encode
_OPENS_JSON = re.compile(rb'(?:\[\s*+){0,8}+\{\s*+"[^"\n]{0,200}+"\s*+:|\[\s*+"[^"\n]{0,200}+",').match
_FOREIGN = ("True", "False", "None", "'", "(", "<", "/", "#", "datetime", "Decimal", "array", "np.", "nan")


def parse(value: object) -> tuple[bytes, Any, bool]:
    """The value as canonical text; a parsed copy of it, if it is JSON; and whether it is broken JSON."""
    if isinstance(value, str):
        text = value.strip().encode("utf-8", "replace")
    else:
        text = value.strip() if isinstance(value, bytes) else serialise(value)
    if not text or text[0] not in b'{["':
        return text, NOT_JSON, False
    try:
        parsed = _decode(text) if len(text) < HUGE else _skim(text)
        if type(parsed) is str:  # JSON is often encoded twice; each level doubles the escapes, so this is shallow
            return parse(parsed)
        return _encode(parsed) if len(text) < LARGE else text, parsed, False
    except _BAD_JSON:
        parsed, cut = _parse_leniently(text)
    return text if parsed is NOT_JSON else respell(parsed, text), parsed, cut


def respell(parsed: object, otherwise: bytes) -> bytes:
    try:
        return _encode(parsed)
    except _BAD_JSON:
        return otherwise


def _skim(text: bytes) -> Any:
    outline = _outline(text)
    if isinstance(outline, dict):
        return {key: _decode(raw) if len(raw) < _SMALL else _unread(raw) for key, raw in outline.items()}
    return outline if isinstance(outline, str) else [...]


def _unread(raw: msgspec.Raw) -> object:
    return [...] if memoryview(raw)[0] == ord("[") else ...


def _parse_leniently(text: bytes) -> tuple[Any, bool]:
    if text.startswith((b"{'", b"[{'")) and len(text) < _SMALL:
        # Many frameworks record the repr of a Python value.
        for python, spelling in ((b"'", b'"'), (b" True", b" true"), (b" False", b" false"), (b" None", b" null")):
            text = text.replace(python, spelling)
        with suppress(*_BAD_JSON):
            return _decode(text), False
    elif _OPENS_JSON(text):
        if len(text) > LARGE:
            return NOT_JSON, not text.endswith((b"}", b"]"))
        try:  # the standard library also takes NaN, huge numbers, lone surrogates and raw line breaks
            return json.loads(text, strict=False), False
        except json.JSONDecodeError as error:
            return NOT_JSON, error.msg != "Extra data" and not error.doc.startswith(_FOREIGN, error.pos)
        except _BAD_JSON:
            pass
    return NOT_JSON, False


def serialise(value: object) -> bytes:
    try:
        return _encode(value)
    except (TypeError, *_BAD_JSON):  # keys that are not text, or lone surrogates
        with suppress(TypeError, *_BAD_JSON):
            return json.dumps(value, default=str).encode()
    return b"unreadable %d" % id(value)
