"""Reduces a tool's arguments and result to fingerprints and flags, so that the text itself can be dropped."""

import re
from zlib import crc32

from xxhash import xxh3_64_intdigest

from spanwatch.spans.canonical import LARGE, NOT_JSON, parse, respell
from spanwatch.spans.envelopes import read_json
from spanwatch.spans.noise import mask
from spanwatch.spans.phrases import CUT, EMPTY, FAILED, NOISY, PENDING, is_passing, read_text
from spanwatch.spans.step import Content

MOVES = ("scroll", "swipe", "press", "keypress", "keys", "click", "next")

_BRIEF = 300  # longer arguments are never compared by their likeness
_FEW_WORDS = 16
_NO_ARGUMENTS = frozenset([b"", b"{}", b"[]", b"null"])
_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256)).lower()
_WAITS = re.compile(rb'\bsleep[ "(:]{1,3}\d|(?:^|:")wait(?:$|["(]| \d)').search
# The verb opens the text, or is the first key or value: keys are sorted, so "action" leads.
_MOVES = re.compile(
    rb'(?:\{"(?:\w++":")?)?(?:\w++\.)?(?i:%s|(?<=:")key(?="))(?![a-z])' % "|".join(MOVES).encode()
).match


def reduce_arguments(value: object) -> Content:
    """Reduce text or parsed JSON. `masked` leaves out digits too, so it is equal for calls on different ids."""
    text, _, cut = parse(value)
    size = len(text)
    exact = xxh3_64_intdigest(text) >> 1
    if size > _BRIEF:
        return Content(size, exact, exact, cut=cut)
    shape = text.translate(None, b"0123456789")
    if size - len(shape) > 3 and (quiet := mask(text)) is not text:  # a random id's letters must go too
        shape = quiet.translate(None, b"0123456789")
    masked = exact if len(shape) == size else xxh3_64_intdigest(shape) >> 1
    moves = _MOVES(text) is not None
    if 32 not in text:
        waits = text.find(b"wait") >= 0 and _waits(text)
        return Content(size, exact, masked, text in _NO_ARGUMENTS, False, waits, cut, b"", moves)
    words = text.translate(_WORDS).split()
    sketch = bytes([crc32(word) & 255 for word in words]) if len(words) <= _FEW_WORDS else b""
    waits = (b"sleep" in words or b"wait" in words) and _waits(text)
    return Content(size, exact, masked, False, False, waits, cut, sketch, moves)


def reduce_result(value: object, failed: bool = False) -> Content:
    """Reduce text or parsed JSON. `failed` says that the call is known to have failed, whatever its body says."""
    text, parsed, cut = parse(value)
    quiet = text
    if parsed is NOT_JSON:
        flags = read_text(text) | CUT if cut else read_text(text)
    else:
        flags = read_json(parsed)
        if flags & NOISY and len(text) < LARGE:
            quiet = respell(parsed, text)
    quiet = mask(quiet)
    exact = xxh3_64_intdigest(text) >> 1
    masked = exact if quiet is text else xxh3_64_intdigest(quiet) >> 1
    if not (flags or failed):
        return Content(len(text), exact, masked)
    pending = is_passing(text) if failed or flags & FAILED else flags & PENDING > 0
    return Content(len(text), exact, masked, flags & EMPTY > 0, flags & FAILED > 0, pending, flags & CUT > 0)


def _waits(text: bytes) -> bool:
    return _WAITS(text) is not None
