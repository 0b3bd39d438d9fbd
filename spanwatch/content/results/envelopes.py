"""What a result in JSON says of itself.

Tools wrap their answer in an envelope of status, counts and echoes of the request. Only the envelope is believed:
a record that describes a failed payment is a good answer.
"""

import re
from functools import lru_cache
from typing import Any

from spanwatch.content.results.canonical import NOT_JSON, parse
from spanwatch.content.results.fields import plain, role_of
from spanwatch.content.results.flags import CUT, EMPTY, FAILED, NOISY, PENDING
from spanwatch.content.results.phrases import SHORT, asides, denies_error, read_failure, read_text

_WAITING = re.compile(
    "running|pending|queued|inprogress|processing|waiting|start(ed|ing)|building|submitted|provisioning|creating"
    "|deploying|working|notready"
).fullmatch
_SUCCESS = re.compile(r"0*|2\d\d|ok|success|none|null|false", re.IGNORECASE).fullmatch
_HTTP_ERROR = re.compile(r"[45]\d\d").fullmatch
_NUMBER = re.compile(r"-?\d{1,10}").fullmatch
_GOOD_TO_SOME = re.compile(r"\d|1000|[12]0000").fullmatch
_CODES = ("code", "error code", "status")
_NOT_EXITED = -1
DEPTH = 16
_FEW = 12  # an envelope has few fields, and a result set with nothing in it few items
_SMALL = 4  # fields of an envelope that holds little but its verdict
_STATUS_LENGTH = 40


def read_json(value: Any, depth: int = DEPTH) -> int:
    """The flags of a parsed value. NOISY says that it has blanked fields of the value, as noise."""
    if type(value) is dict:
        return _read_object(value, depth) if depth and len(value) <= 4 * _FEW else 0
    if type(value) is not list:
        return EMPTY if value is None or (type(value) is str and not value.strip()) else 0
    if not depth or len(value) > _FEW:
        return 0
    if len(value) == 1 and type(value[0]) is str and len(value[0]) <= SHORT:  # such as ["No results."]
        return read_text(value[0].strip().encode(errors="replace")) & EMPTY
    # Items are data unless there is one, or all say the same: a search may well find a page that starts "Error:".
    flags, noisy = EMPTY | FAILED | PENDING | CUT if value else EMPTY, 0
    for item in value:
        found = read_json(item, depth - 1)
        flags &= found
        noisy |= found & NOISY
        if not (flags or noisy):
            break
    return flags | noisy


def _read_payload(fields: dict[str, Any], key: str, depth: int) -> int:
    if type(fields[key]) is not str:
        return read_json(fields[key], depth)
    text, parsed, cut = parse(fields[key])
    if parsed is NOT_JSON:
        return read_text(text) | (CUT if cut else 0)
    fields[key] = parsed  # so that its noise is blanked with the rest
    return read_json(parsed, depth)


def _read_object(fields: dict[str, Any], depth: int) -> int:
    flags = inner = 0  # what the envelope says, and what its payload says
    hollow = not fields  # a place for an answer is blank
    filled = foreign = False  # there is an answer; there is a field that no envelope has
    doubtful = vouched = False  # it hints at a failure; it says that all is well
    coded = unsuccessful = False
    exit_code = 0
    for key, value in fields.items():
        role = role_of(key)
        if len(fields) == 1 and type(value) is dict and value and role in ("", "echo"):
            return _read_wrapped(value, depth - 1)
        if not role:
            if type(value) is dict and len(fields) <= _SMALL and len(value) <= _FEW // 2:  # a job, beside its log
                flags |= read_json(value.copy(), 1) & PENDING
            if value or value == 0:
                filled = foreign = True
            elif value == [] or len(fields) == 1:
                hollow = True
        elif role == "payload":
            found = _read_payload(fields, key, depth - 1)
            inner |= found
            hollow, filled = (True, filled) if found & EMPTY else (hollow, True)
        elif role == "noise":
            fields[key] = None
            flags |= NOISY
        elif role in ("code", "error code", "message"):
            coded = True
        elif role == "gloss":
            if value and not any(role_of(other) in ("code", "error code") for other in fields):
                filled = foreign = True
        elif role in ("status", "header") and type(value) is dict:
            flags |= read_json(value.copy(), depth - 1) & FAILED if role == "header" or "code" in value else 0
        elif role == "status":
            if (type(value) is int and 400 <= value < 600) or (type(value) is str and plain(value) == "error"):
                flags |= FAILED
            elif type(value) is str and 0 < len(value) <= _STATUS_LENGTH:
                said = _read_status(value)
                flags |= said & PENDING
                doubtful, hollow = doubtful or said & FAILED > 0, hollow or said & EMPTY > 0
        elif role == "good":
            unsuccessful = unsuccessful or value is False or value == "false"
            vouched = value is True
        elif role == "error":
            if value is True or (type(value) is str and not denies_error(value)):
                inner |= FAILED if key != "errors" and not vouched else 0
                flags |= FAILED if len(fields) <= _SMALL and not vouched else 0
            elif value and type(value) in (dict, list):
                doubtful = doubtful or not _is_no_error(value)
        elif role == "bad":
            flags |= FAILED if value is True else 0
        elif role == "exit":
            exit_code = value if type(value) is int else 0
        elif role in ("done", "running"):
            flags |= PENDING if value is (role == "running") and len(fields) <= _SMALL + 2 * (role == "running") else 0
            filled = True
        elif role == "cut":
            flags |= CUT if value is True else 0
        elif role == "count":
            count = value.get("value") if type(value) is dict else value
            filled = filled or (type(count) is int and count > 0)
    if coded:
        said = _read_code(fields, filled)
        flags |= said & (PENDING | CUT) | (0 if vouched else said & FAILED)
        hollow = hollow or said & EMPTY > 0
    if unsuccessful and not flags & PENDING:  # a job that is still going has not succeeded either
        flags |= FAILED
    if exit_code:
        flags = _with_exit_code(flags | inner & PENDING, exit_code, fields)
    if filled and not (flags or inner):
        return 0
    if not foreign:
        flags |= inner & ~EMPTY
        if doubtful and not filled and not vouched:
            flags |= FAILED
    if len(fields) > _FEW // 2 and foreign and not exit_code:
        flags &= ~PENDING  # an order that is "pending" is a record, not a job
    flags |= inner & (CUT | NOISY)
    if flags & FAILED:
        return flags & ~PENDING
    if hollow and not flags & PENDING and not filled:
        return flags | EMPTY
    return flags


def _read_wrapped(fields: dict[str, Any], depth: int) -> int:
    """An object under a name that we do not know may be a record, so a failure needs a code to be believed."""
    flags = read_json(fields, depth)
    is_envelope = any(role_of(key) in ("code", "error code") for key in fields)
    wraps_another = len(fields) == 1 and not role_of(next(iter(fields)))
    has_list = any(value == [] for value in fields.values())
    return flags & ~NOISY if is_envelope or wraps_another else flags & (EMPTY | PENDING if has_list else PENDING)


@lru_cache(maxsize=1024)
def _read_status(word: str) -> int:
    if _WAITING(plain(word)):
        return PENDING
    return FAILED if plain(word) == "fail" else read_text(word.strip().encode(errors="replace"))


def _is_no_error(error: Any) -> bool:
    """Some services always send an error, with the code 0 when there is none."""
    return type(error) is dict and error.get("code") in (0, "0", "ok") and not _read_code(error, answered=False)


def _with_exit_code(flags: int, code: int, fields: dict[str, Any]) -> int:
    """A process that has not exited has not failed. And grep, diff and test answer "no" with 1 and a silent stderr."""
    if code == _NOT_EXITED:
        return flags | FAILED if fields.get("stderr") and not flags & PENDING else flags
    return flags | FAILED if code != 1 or fields.get("stderr", True) else flags


def _read_code(fields: dict[str, Any], answered: bool) -> int:
    """What the code and the message say. Services do not agree on codes, so the message has the last word.

    `answered` says that the envelope holds something besides its code and message.

    >>> _read_code({"code": 500, "msg": "busy"}, False) == FAILED, _read_code({"code": 500, "city": "Pune"}, True)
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
