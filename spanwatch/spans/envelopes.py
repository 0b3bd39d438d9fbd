"""What a result in JSON says of itself.

Tools wrap their answer in an envelope of status, counts and echoes of the request. Only the envelope is believed:
a record that describes a failed payment is a good answer.
"""

import re
from functools import lru_cache
from typing import Any

from spanwatch.spans.canonical import NOT_JSON, parse
from spanwatch.spans.flags import CUT, EMPTY, FAILED, NOISY, PENDING
from spanwatch.spans.phrases import read_text

_ROLES = {
    word: role
    for role, words in {
        "payload": "result results output outputs response data content contents structuredcontent text value body "
        "items hits matches documents docs rows records entries stdout markdown html pagecontent rawcontent chunks",
        "error": "error errors err errormessage exception",
        "bad": "iserror failed timedout",
        "good": "ok success succeeded successful",
        "status": "status state phase jobstatus statuscode httpstatus",
        "exit": "exitcode returncode exitstatus",
        "done": "done ready finished completed complete",
        "cut": "truncated istruncated outputtruncated",
        "count": "count total totalcount totalresults totalhits numresults resultcount rowcount numfound nbhits",
        "remark": "message msg reason detail details code stderr warnings hint",
        "echo": "url query q type id jobid taskid tool title source page pages perpage pagesize limit offset next "
        "cursor nextcursor nextpagetoken hasmore meta metadata annotations mimetype contenttype columns maxscore "
        "relation shards object jsonrpc",
        "noise": "pid ts time timestamp now took requestid reqid traceid spanid correlationid callid toolcallid "
        "tooluseid chunkid executionid invocationid nonce etag startedat finishedat endedat completedat checkedat "
        "fetchedat retrievedat generatedat starttime endtime",
    }.items()
    for word in words.split()
}
_TIMINGS = ("duration", "elapsed", "latency", "uptime", "walltime", "executiontime", "responsetime", "took", "timems")
_WAITING = re.compile(
    "running|pending|queued|inprogress|processing|waiting|start(ed|ing)|building|submitted|provisioning|creating"
    "|deploying|working|notready"
).fullmatch
_NO_ERROR = frozenset(["", "none", "null", "ok", "noerror", "false", "0", "success"])
_DEPTH = 5
_FEW = 12  # an envelope has few fields, and a result set with nothing in it few items


@lru_cache(maxsize=4096)
def role_of(key: str) -> str:
    word = plain(key)
    return _ROLES.get(word) or ("noise" if word.startswith(_TIMINGS) else "")


def plain(word: str) -> str:
    return word[:40].lower().replace("_", "").replace("-", "").replace(" ", "")


def read_json(value: Any, depth: int = _DEPTH) -> int:
    """The flags of a parsed value. NOISY says that it has blanked fields of the value, as noise."""
    if type(value) is dict:
        return _read_object(value, depth) if depth and len(value) <= 4 * _FEW else 0
    if type(value) is not list:
        return EMPTY if value is None or (type(value) is str and not value.strip()) else 0
    if not depth or len(value) > _FEW:
        return 0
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
    flags = inner = 0
    hollow = not fields  # a place for an answer is blank
    filled = foreign = doubtful = vouched = False
    for key, value in fields.items():
        role = role_of(key) if len(key) < 40 else ""
        if not role:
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
        elif role == "status":
            word = plain(value) if type(value) is str else ""
            if word == "error" or (type(value) is int and 400 <= value < 600):
                flags |= FAILED
            elif _WAITING(word):
                flags |= PENDING
            doubtful = doubtful or word in ("failed", "failure", "fail", "timeout")
        elif role == "good":
            flags |= FAILED if value is False else 0
            vouched = value is True
        elif role == "error":
            if value is True or (type(value) is str and plain(value) not in _NO_ERROR):
                inner |= FAILED if key != "errors" and not vouched else 0
                flags |= FAILED if len(fields) <= 4 and not vouched else 0
            elif value and type(value) in (dict, list):
                doubtful = True
        elif role == "bad":
            flags |= FAILED if value is True else 0
        elif role == "exit":
            # grep, diff and test answer "no" with 1, and say nothing on stderr.
            if type(value) is int and value and (value != 1 or fields.get("stderr", True)):
                flags |= FAILED
        elif role == "done":
            flags |= PENDING if value is False and len(fields) <= 4 else 0
            filled = True
        elif role == "cut":
            flags |= CUT if value is True else 0
        elif role == "count":
            filled = filled or (type(value) is int and value > 0)
    if filled and not (flags or inner):
        return 0
    if not foreign:
        flags |= inner & ~EMPTY
        if doubtful and not filled and not vouched:
            flags |= FAILED
    if len(fields) > _FEW // 2 and foreign:
        flags &= ~PENDING  # an order that is "pending" is a record, not a job
    flags |= inner & (CUT | NOISY)
    if flags & FAILED:
        return flags & ~PENDING
    return flags | EMPTY if hollow and not filled and not flags & PENDING else flags
