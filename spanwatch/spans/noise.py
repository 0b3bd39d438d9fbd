"""Removes what changes on every call without telling anything new: ids, times and durations.

Counts and other plain numbers stay, because a falling count of failures is progress.
"""

import re

_NOISE = re.compile(
    rb"""(?xi)
    \d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:[.,]\d{1,9})?)? | \b\d\d?:\d\d:\d\d(?:[.,]\d{1,9})?
    | \b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12} | \b0x[0-9a-f]{6,16}
    | \b\d{1,9}(?:\.\d{1,20})?\ ?(?:ms|s|secs?|seconds?)\b
    | (?:pid|duration\w{0,9}|elapsed\w{0,9}|timestamp|request_?id)"?[:= ]\ ?"?[\w.-]{1,64}
    """
)


def mask(text: bytes) -> bytes:
    """The text without its noise; the very same object if it has none."""
    return _NOISE.sub(b"", text)
