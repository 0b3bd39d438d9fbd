"""Reduces a tool's arguments and result to fingerprints and flags, so that the text itself can be dropped."""

import re
from zlib import crc32

from xxhash import xxh3_64_intdigest

from spanwatch.spans.canonical import LARGE, NOT_JSON, parse, respell
from spanwatch.spans.envelopes import read_json
from spanwatch.spans.noise import mask
from spanwatch.spans.phrases import CUT, EMPTY, FAILED, NOISY, PENDING, is_passing, read_text
from spanwatch.spans.step import Content

_BRIEF = 300  # longer arguments are never compared by their likeness
_FEW_WORDS = 16
_NO_ARGUMENTS = frozenset([b"", b"{}", b"[]", b"null"])
_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256)).lower()
_WAITS = re.compile(rb'\bsleep[ "(:]{1,3}\d|(?:^|:")wait(?:$|["(]| \d)').search


def reduce_arguments(value: object) -> Content:
    """Reduce text or parsed JSON. `masked` leaves out digits too, so it is equal for calls on different ids."""
    text, _, cut = parse(value)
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
