"""Reduces a tool's arguments and result to fingerprints and flags, so that the text itself can be dropped."""

import re

import msgspec
from xxhash import xxh3_64_intdigest

from spanwatch.spans.noise import mask
from spanwatch.spans.step import Content

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder(order="sorted", enc_hook=str).encode
_BLANK = {b"", b"[]", b"{}", b"null", b"None", b'""', b"()"}
_FAILED = re.compile(rb"(?i)error\b|traceback \(most").match
_PENDING = re.compile(rb'(?i)"(?:status|state)":"(?:running|pending|queued|in.progress)"').search


def _canonical(value: object) -> bytes:
    if isinstance(value, str):
        text = value.strip().encode(errors="replace")
        if text[:1] not in b'{["':
            return text
        try:
            value = _decode(text)
        except (ValueError, RecursionError):
            return text
        if isinstance(value, str):
            return value.strip().encode()
    try:
        return _encode(value)
    except (ValueError, TypeError, RecursionError):
        return b"?"


def reduce_arguments(value: object) -> Content:
    text = _canonical(value)
    exact = xxh3_64_intdigest(text) >> 1
    return Content(len(text), exact, exact, text in _BLANK)


def reduce_result(value: object) -> Content:
    text = _canonical(value)
    failed = bool(_FAILED(text)) or b'"success":false' in text
    exact, masked = xxh3_64_intdigest(text) >> 1, xxh3_64_intdigest(mask(text)) >> 1
    return Content(len(text), exact, masked, text in _BLANK, failed, bool(_PENDING(text, 0, 500)))
