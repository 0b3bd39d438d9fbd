"""Reduces a tool's arguments and result to fingerprints and flags, so that the text itself can be dropped."""

import json
import re
from contextlib import suppress
from typing import Any
from zlib import crc32

import msgspec
from xxhash import xxh3_64_intdigest

from spanwatch.spans.envelopes import read_json
from spanwatch.spans.noise import mask
from spanwatch.spans.phrases import CUT, EMPTY, FAILED, NOISY, PENDING, is_passing, read_text
from spanwatch.spans.step import Content

_LARGE = 65_536  # JSON past this size is fingerprinted as it came, and only its small fields are parsed
_SMALL = 4096
_BRIEF = 300  # longer arguments are never compared by their likeness
_FEW_WORDS = 16
_NO_ARGUMENTS = frozenset([b"", b"{}", b"[]", b"null"])
_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256)).lower()
_NOT_JSON: Any = object()
_BAD_JSON = (ValueError, RecursionError)

_decode = msgspec.json.Decoder().decode
_outline = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw] | str).decode
_encode = msgspec.json.Encoder(order="sorted", enc_hook=str).encode
_OPENS_JSON = re.compile(rb'(?:\[\s*+){0,8}+\{\s*+"[^"\n]{0,200}+"\s*+:|\[\s*+"[^"\n]{0,200}+",').match
_FOREIGN = ("True", "False", "None", "'", "(", "<", "/", "#", "datetime", "Decimal", "array", "np.", "nan")
_WAITS = re.compile(rb'\bsleep[ "(:]{1,3}\d|(?:^|:")wait(?:$|["(]| \d)').search


def reduce_arguments(value: object) -> Content:
    """Reduce text or parsed JSON. `masked` leaves out digits too, so it is equal for calls on different ids."""
    text, _, cut = _parse(value)
    size = len(text)
    exact = xxh3_64_intdigest(text) >> 1
    if size > _BRIEF:
        return Content(size, exact, exact, cut=cut)
    shape = text.translate(None, b"0123456789")
    if size - len(shape) > 3:  # enough digits for a random id, whose letters must go too
        shape = mask(text).translate(None, b"0123456789")
    masked = exact if len(shape) == size else xxh3_64_intdigest(shape) >> 1
    if 32 not in text:
        return Content(size, exact, masked, text in _NO_ARGUMENTS, False, text.find(b"wait") >= 0 and _waits(text), cut)
    words = text.translate(_WORDS).split()
    sketch = bytes([crc32(word) & 255 for word in words]) if len(words) <= _FEW_WORDS else b""
    return Content(
        size, exact, masked, False, False, (b"sleep" in words or b"wait" in words) and _waits(text), cut, sketch
    )


def reduce_result(value: object, failed: bool = False) -> Content:
    """Reduce text or parsed JSON. `failed` says that the call is known to have failed, whatever its body says."""
    text, parsed, cut = _parse(value)
    quiet = text
    if parsed is _NOT_JSON:
        flags = read_text(text) | CUT if cut else read_text(text)
    else:
        flags = read_json(parsed)
        if flags & NOISY and len(text) < _LARGE:
            with suppress(*_BAD_JSON):
                quiet = _encode(parsed)
    quiet = mask(quiet)
    exact = xxh3_64_intdigest(text) >> 1
    masked = exact if quiet is text else xxh3_64_intdigest(quiet) >> 1
    if not (flags or failed):
        return Content(len(text), exact, masked)
    pending = is_passing(text) if failed or flags & FAILED else flags & PENDING > 0
    return Content(len(text), exact, masked, flags & EMPTY > 0, flags & FAILED > 0, pending, flags & CUT > 0)


def _waits(text: bytes) -> bool:
    return _WAITS(text) is not None


def _parse(value: object) -> tuple[bytes, Any, bool]:
    """The value as canonical text; a parsed copy of it, if it is JSON; and whether it is broken JSON."""
    if isinstance(value, str):
        text = value.strip().encode("utf-8", "replace")
    else:
        text = value.strip() if isinstance(value, bytes) else _serialise(value)
    if not text or text[0] not in b'{["':
        return text, _NOT_JSON, False
    try:
        parsed = _decode(text) if len(text) < _LARGE else _skim(text)
        if type(parsed) is str:  # JSON is often encoded twice; each level doubles the escapes, so this is shallow
            return _parse(parsed)
        return _encode(parsed) if len(text) < _LARGE else text, parsed, False
    except _BAD_JSON:
        parsed, cut = _parse_leniently(text)
    if parsed is not _NOT_JSON:
        with suppress(*_BAD_JSON):
            text = _encode(parsed)
    return text, parsed, cut


def _skim(text: bytes) -> Any:
    outline = _outline(text)
    if isinstance(outline, dict):
        return {key: _decode(raw) if len(raw) < _SMALL else ... for key, raw in outline.items()}
    return outline if isinstance(outline, str) else ...


def _parse_leniently(text: bytes) -> tuple[Any, bool]:
    if text.startswith((b"{'", b"[{'")) and len(text) < _SMALL:
        # Many frameworks record the repr of a Python value.
        for python, spelling in ((b"'", b'"'), (b" True", b" true"), (b" False", b" false"), (b" None", b" null")):
            text = text.replace(python, spelling)
        with suppress(*_BAD_JSON):
            return _decode(text), False
    elif _OPENS_JSON(text):
        if len(text) > _LARGE:
            return _NOT_JSON, not text.endswith((b"}", b"]"))
        try:  # the standard library also takes NaN, huge numbers, lone surrogates and raw line breaks
            return json.loads(text, strict=False), False
        except json.JSONDecodeError as error:
            return _NOT_JSON, error.msg != "Extra data" and not error.doc.startswith(_FOREIGN, error.pos)
        except _BAD_JSON:
            pass
    return _NOT_JSON, False


def _serialise(value: object) -> bytes:
    with suppress(TypeError, *_BAD_JSON):
        return _encode(value)
    with suppress(TypeError, *_BAD_JSON):  # keys that are not text, or lone surrogates
        return json.dumps(value, default=str).encode()
    return b"unreadable %d" % id(value)
