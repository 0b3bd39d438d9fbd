"""What an envelope's code and message say, as in {"code": 500, "msg": "..."}.

Services do not agree on codes: 1 is success to some and failure to others. So the message has the last word.
"""

import re
from typing import Any

from spanwatch.content.results.fields import role_of
from spanwatch.content.results.flags import CUT, EMPTY, FAILED, PENDING
from spanwatch.content.results.phrases import SHORT, asides, read_failure, read_text

_SUCCESS = re.compile(r"0*|2\d\d|ok|success|none|null|false", re.IGNORECASE).fullmatch
_HTTP_ERROR = re.compile(r"[45]\d\d").fullmatch
_NUMBER = re.compile(r"-?\d{1,10}").fullmatch
_GOOD_TO_SOME = re.compile(r"\d|1000|[12]0000").fullmatch
_CODES = ("code", "error code", "status")


def read_code(fields: dict[str, Any], answered: bool) -> int:
    """`answered` says that the envelope holds something besides its code and message.

    >>> read_code({"code": 500, "msg": "busy"}, False) == FAILED, read_code({"code": 500, "city": "Pune"}, True)
    (True, 0)
    """
    roles = {key: role_of(key) for key in fields}
    codes = {key: str(fields[key]) for key, role in roles.items() if role in _CODES and _is_code(fields[key], role)}
    wordy = ("message", "gloss") if any(map(_NUMBER, codes.values())) else ("message",)
    messages = [fields[key].strip() for key, role in roles.items() if role in wordy and type(fields[key]) is str]
    message = ": ".join(filter(None, messages))[:SHORT]
    said = read_text(message.encode(errors="replace")) if message else 0
    bad = {key: code for key, code in codes.items() if not _SUCCESS(code)}
    if not bad:
        is_record = answered or ("id" in fields and not codes)
        return said & CUT if is_record else said
    if said & (PENDING | EMPTY) and not any(map(_HTTP_ERROR, bad.values())):
        return said & PENDING if answered else said
    is_numbered = any(roles[key] == "error code" or _NUMBER(code) for key, code in bad.items())
    words = asides(f"{message} {' '.join(bad.values())}")
    if said & FAILED or ("trouble" in words and "none" not in words) or read_failure(message.encode(errors="replace")):
        data_fields = sum(not role for role in roles.values())
        return FAILED if message and data_fields <= is_numbered else 0
    if answered or "success" in words:
        return 0
    has_message = bool(message) and "message" in roles.values()
    return FAILED if any(_speaks_for_itself(roles[key], code, has_message) for key, code in bad.items()) else 0


def _is_code(value: Any, role: str) -> bool:
    if type(value) is int:
        return abs(value) < 10**10
    return type(value) is str and len(value) < 60 and (role != "status" or _NUMBER(value) is not None)


def _speaks_for_itself(role: str, code: str, has_message: bool) -> bool:
    """The code means a failure though its message is in no table."""
    if role == "error code":
        return True
    if role == "status" or not _NUMBER(code):
        return _HTTP_ERROR(code) is not None
    return has_message and not _GOOD_TO_SOME(code)
