"""What a result in JSON says of itself.

Tools wrap their answer in an envelope of status, counts and echoes of the request. Only the envelope is believed:
a record that describes a failed payment is a good answer.
"""

import re
from functools import lru_cache
from typing import Any

from msgspec import Struct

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
_MARKS = {"bad": FAILED, "cut": CUT}
_JOB_FIELDS = {"done": _SMALL, "running": _SMALL + 2}  # with more fields, it is a record that has such a mark


class Envelope(Struct, gc=False):
    """The facts that one pass over an object's fields gathers."""

    fields: dict[str, Any]
    says: int = 0  # the flags of its own status, code and marks
    payload: int = 0  # those of what it carries
    hollow: bool = False  # a place for an answer is blank
    filled: bool = False  # there is an answer
    foreign: bool = False  # it has a field that no envelope has
    vouched: bool = False  # it says that all is well
    unsuccessful: bool = False  # it says that not all is well
    complains: bool = False  # it has an error's text
    doubtful: bool = False  # it hints at a failure
    exit_code: int = 0

    def verdict(self) -> int:
        """FAILED, PENDING, EMPTY or 0. The first rule that holds decides."""
        inner, size = 0 if self.foreign else self.payload, len(self.fields)
        if (self.says | inner) & FAILED:
            return FAILED
        if self.complains and not self.vouched and (size <= _SMALL or not self.foreign):
            return FAILED
        if self.doubtful and not (self.vouched or self.filled):
            return FAILED
        if self.unsuccessful and not self.says & PENDING:  # a job that is still going has not succeeded either
            return FAILED
        if self.exit_code == _NOT_EXITED and (self.says | self.payload) & PENDING:
            return PENDING
        if self.exit_code and self._has_exited_badly():
            return FAILED
        if self.foreign and size > _FEW // 2:  # an order that is "pending" is a record, not a job
            return 0
        if (self.says | inner) & PENDING:
            return PENDING
        return EMPTY if self.hollow and not self.filled else 0

    def _has_exited_badly(self) -> bool:
        """grep, diff and test answer "no" with 1 and a silent stderr."""
        stderr = self.fields.get("stderr", self.exit_code != _NOT_EXITED)
        return bool(stderr) or self.exit_code not in (1, _NOT_EXITED)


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
    if len(fields) == 1:
        [(key, value)] = fields.items()
        if type(value) is dict and value and role_of(key) in ("", "echo"):
            return _read_wrapped(value, depth - 1)
    facts = _facts_of(fields, depth)
    return facts.verdict() | (facts.says | facts.payload) & (CUT | NOISY)


def _facts_of(fields: dict[str, Any], depth: int) -> Envelope:
    facts, coded = Envelope(fields, hollow=not fields), False
    for key, value in fields.items():
        role = role_of(key)
        if not role:
            if type(value) is dict and len(fields) <= _SMALL and len(value) <= _FEW // 2:  # a job, beside its log
                facts.says |= read_json(value.copy(), 1) & PENDING
            if value or value == 0:
                facts.filled = facts.foreign = True
            elif value == [] or len(fields) == 1:
                facts.hollow = True
        elif role == "payload":
            facts.payload |= (found := _read_payload(fields, key, depth - 1))
            facts.hollow |= found & EMPTY > 0
            facts.filled |= not found & EMPTY
        elif role == "noise":
            fields[key] = None
            facts.says |= NOISY
        elif role in ("code", "error code", "message"):
            coded = True
        elif role == "gloss" and value and not _has_code(fields):
            facts.filled = facts.foreign = True
        elif role in ("status", "header") and type(value) is dict:
            facts.says |= read_json(value.copy(), depth - 1) & FAILED if role == "header" or "code" in value else 0
        elif role == "status" and _is_error_status(value):
            facts.says |= FAILED
        elif role == "status" and type(value) is str and 0 < len(value) <= _STATUS_LENGTH:
            facts.says |= (said := _read_status(value)) & PENDING
            facts.doubtful |= said & FAILED > 0
            facts.hollow |= said & EMPTY > 0
        elif role == "good":
            facts.unsuccessful |= value is False or value == "false"
            facts.vouched |= value is True
        elif role == "error":
            if key != "errors" or len(fields) <= _SMALL:  # beside much else, "errors" are those of a few items
                facts.complains |= value is True or (type(value) is str and not denies_error(value))
            facts.doubtful |= type(value) in (dict, list) and bool(value) and not _is_no_error(value)
        elif role in _MARKS and value is True:
            facts.says |= _MARKS[role]
        elif role == "exit" and type(value) is int:
            facts.exit_code = value
        elif role in _JOB_FIELDS:
            facts.says |= PENDING if value is (role == "running") and len(fields) <= _JOB_FIELDS[role] else 0
            facts.filled = True
        elif role == "count":
            count = value.get("value") if type(value) is dict else value
            facts.filled |= type(count) is int and count > 0
    if coded:
        said = _read_code(fields, facts.filled)
        facts.says |= said & (PENDING | CUT) | (0 if facts.vouched else said & FAILED)
        facts.hollow |= said & EMPTY > 0
    return facts


def _has_code(fields: dict[str, Any]) -> bool:
    return any(role_of(key) in ("code", "error code") for key in fields)


def _is_error_status(value: Any) -> bool:
    return (type(value) is int and 400 <= value < 600) or (type(value) is str and plain(value) == "error")


def _read_wrapped(fields: dict[str, Any], depth: int) -> int:
    """An object under a name that we do not know may be a record, so a failure needs a code to be believed."""
    flags = read_json(fields, depth)
    wraps_another = len(fields) == 1 and not role_of(next(iter(fields)))
    has_list = any(value == [] for value in fields.values())
    return flags & ~NOISY if _has_code(fields) or wraps_another else flags & (EMPTY | PENDING if has_list else PENDING)


@lru_cache(maxsize=1024)
def _read_status(word: str) -> int:
    if _WAITING(plain(word)):
        return PENDING
    return FAILED if plain(word) == "fail" else read_text(word.strip().encode(errors="replace"))


def _is_no_error(error: Any) -> bool:
    """Some services always send an error, with the code 0 when there is none."""
    return type(error) is dict and error.get("code") in (0, "0", "ok") and not _read_code(error, answered=False)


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
