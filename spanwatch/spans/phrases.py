"""What a result in plain text says of itself.

Only its opening, or a short text as a whole, is believed: a document that talks of errors is no failure.
"""

import re

EMPTY, FAILED, PENDING, CUT, NOISY = 1, 2, 4, 8, 16

_SHORT = 600
_END = 240

_BLANK = frozenset([b"", b"[]", b"{}", b"()", b'""', b"''", b"null", b"None", b"nil", b"undefined", b"set()"])
# All patterns are for text in lower case.
_OPENING = re.compile(
    rb"""(?P<error>
        \[?(?:tool\ |mcp\ |api\ )?(?:error|fatal|exception)\]? (?:\ -?\d{1,6}|\ code)? (?:[:!]|\ -\ |$)
      | \[error\] | <(?:tool_use_)?error> | traceback\ \(most\ recent
      | error\ (?:executing|calling|running|invoking|fetching|occurred|while|when|during)\b
      | an\ (?:unexpected\ )?(?:error|exception)\ (?:has\ )?occurred
    ) | (?P<refusal>
        [\w.]{6,80}+ (?:(?<=error)|(?<=exception)) (?::\ |\(["'\d])
      | (?:failed|unable)\ to\  | failed[:.!] | could(?:\ not|n't)\  | (?:permission|access)\ denied
      | (?:command|request|connection|execution|operation|tool(?:\ call|\ execution)?)\ (?:failed|timed\ out|refused)
      | rate\ limit\ (?:exceeded|reached) | internal\ server\ error | service\ unavailable
      | (?:http[/\d.]{0,4}\ )?[45]\d\d:?\ (?:bad\ |unauthorized|forbidden|not\ found|too\ many|internal|service|gateway)
      | [\w/.-]{1,40}+:\ [^\n]{0,200}+ (?:(?<=command\ not\ found)|(?<=no\ such\ file\ or\ directory)) $
    ) | (?P<nothing>
        [(\[<]?(?:found\ |returned\ )?(?:no|0|zero)\ (?:search\ |matching\ |relevant\ )?
        (?:results?|match(?:es)?|hits|rows|records|documents|items|entries|files|data|output|content)
        (?:(?:\ was|\ were)?\ (?:found|returned|available))? (?:[.!)\]>]*|\ (?:for|matching)\ [^\n]*) $
      | nothing\ found\.?$ | (?:command\ )?exit(?:ed\ with)?\ (?:code|status):?\ [01]\.?$
    )""",
    re.VERBOSE,
).match
_WAITING = re.compile(
    rb"""(?:^|status[:=]\ ?|state[:=]\ ?|\bis\ |\bstill\ )
    (?:running|pending|queued|in[ _-]progress|processing|building|waiting|starting|provisioning|deploying)
    (?:$|[.,;\n]|\ \()
    | \bstill\ (?:running|in\ progress) | \bnot\ (?:yet\ )?(?:ready|finished|done|completed?)\b | \bno\ new\ output""",
    re.VERBOSE,
).search
_MARKER = re.compile(
    rb"""[\[(<]\.{0,3}\ ?(?:[\w,]{1,12}\ ){0,4}truncated\b(?![=_(]) | (?:\.\.\.|\xe2\x80\xa6)\ ?truncated\b
    | \b(?:output|content|response|results?|text)\ (?:was\ |is\ |has\ been\ )?truncated\b""",
    re.VERBOSE,
).search
# One quick search tells whether the two above are worth theirs. It stops only at g, u and o, which are rare.
_CLUE = re.compile(rb"g(?:(?<=ing)\b|(?<=prog)ress)|u(?:eued|ncated)|o(?:(?<=no)t |(?<=no) new)").search
_PASSING = re.compile(
    rb"timed? ?out|rate.?limit|too many requests|try again (?:later|in )|temporar|unavailable|overloaded"
    rb"|connection (?:reset|refused|error)|internal server|gateway|\b(?:429|50[0234])\b"
).search


def read_text(text: bytes) -> int:
    """The flags of a stripped text."""
    if len(text) > _END:
        return _read_long(text)
    if text in _BLANK:
        return EMPTY
    lower = text.lower()
    opening = _OPENING(lower)
    if opening:
        return EMPTY if opening.lastgroup == "nothing" else FAILED
    if not _CLUE(lower):
        return 0
    return _marked_cut(lower) or (PENDING if _WAITING(lower) else 0)


def _read_long(text: bytes) -> int:
    """Tools put their own remarks at either end, and mark a cut there or in the middle."""
    head, tail, middle = text[:_END].lower(), text[-_END:].lower(), len(text) // 2
    flags = _marked_cut(head + text[middle - _END // 2 : middle + _END // 2].lower() + tail)
    opening = _OPENING(head)
    if opening and (opening.lastgroup == "error" or (opening.lastgroup == "refusal" and len(text) <= _SHORT)):
        return flags | FAILED
    return flags | PENDING if tail.find(b"still running") >= 0 or tail.find(b"no new output") >= 0 else flags


def _marked_cut(lower: bytes) -> int:
    at = lower.rfind(b"truncated")
    return CUT if at >= 0 and _MARKER(lower, max(at - 60, 0), at + 10) else 0


def is_passing(failure: bytes) -> bool:
    """The failure is of a kind that may be gone at the next try."""
    return _PASSING(failure[:_END].lower()) is not None
