"""What a result in plain text says of itself.

Only its opening, or a short text as a whole, is believed: a document that talks of errors is no failure.
"""

import re

EMPTY, FAILED, PENDING, CUT = 1, 2, 4, 8

_SHORT = 600
_END = 200

_BLANK = frozenset([b"", b"[]", b"{}", b"()", b'""', b"''", b"null", b"None", b"nil", b"undefined", b"set()"])
_THINGS = rb"(?:results?|match(?:es)?|hits|rows|records|documents|items|entries|files|data|output|content)"
_NOTHING = re.compile(
    rb"[(\[<]?(?:(?:found|returned) )?(?:no|0|zero) (?:(?:search|matching|relevant) )?%s"
    rb"(?: (?:was |were )?(?:found|returned|available))?(?:[.!)\]>]*$| (?:for|matching) [^\n]*$)|nothing found\.?$"
    % _THINGS,
    re.IGNORECASE,
).match
_ERROR = re.compile(
    rb"""(?: \[?(?:tool\ |mcp\ |api\ )?(?:error|fatal|exception)\]? (?:\ -?\d{1,6}|\ code)? (?:[:!]|\ -\ |$)
      | \[error\] | <(?:tool_use_)?error> | traceback\ \(most\ recent
      | error\ (?:executing|calling|running|invoking|fetching|occurred|while|when|during)\b
      | an\ (?:unexpected\ )?(?:error|exception)\ (?:has\ )?occurred
      | (?-i:[\w.]{1,60}(?:Error|Exception))(?::\ |\() )""",
    re.IGNORECASE | re.VERBOSE,
).match
_REFUSAL = re.compile(
    rb"""(?: (?:failed|unable)\ to\ | failed[:.!] | could(?:\ not|n't)\ | (?:permission|access)\ denied
      | (?:command|request|connection|execution|operation|tool(?:\ call|\ execution)?)\ (?:failed|timed\ out|refused)
      | rate\ limit\ (?:exceeded|reached) | internal\ server\ error | service\ unavailable
      | (?:http[/\d.]{0,4}\ )?[45]\d\d:?\ (?:bad\ |unauthorized|forbidden|not\ found|too\ many|internal|service|gateway)
      | [\w/.-]{1,40}:\ [^\n]{0,200}(?:not\ found|no\ such\ file\ or\ directory|permission\ denied)$ )""",
    re.IGNORECASE | re.VERBOSE,
).match
_WAITING = re.compile(
    rb"""(?:^|status[:=]\ ?|state[:=]\ ?|\bis\ |\bstill\ )
    (?:running|pending|queued|in[ _-]progress|processing|building|waiting|starting|provisioning|deploying)
    (?:$|[.,;:\n]|\ [(\d-])
    | not\ (?:yet\ )?(?:ready|finished|done|completed?)\b""",
    re.VERBOSE,
).search
_HINTS_WAITING = re.compile(rb"ing\b|queued|progress|not ").search
_MARKER = re.compile(
    rb"""[\[(<]\.{0,3}\ ?(?:[\w,]{1,12}\ ){0,4}truncated\b(?![=_(]) | (?:\.\.\.|\xe2\x80\xa6)\ ?truncated\b
    | \b(?:output|content|response|results?|text)\ (?:was\ |is\ |has\ been\ )?truncated\b""",
    re.VERBOSE,
).search


def read_text(text: bytes) -> int:
    """The flags of a stripped text."""
    if len(text) > _SHORT:
        end = text[-_END:]
        waiting = b"still running" in end or b"no new output" in end
        return (FAILED if _ERROR(text) else PENDING if waiting else 0) | marked_cut(text)
    if text in _BLANK or _NOTHING(text):
        return EMPTY
    flags = marked_cut(text)
    if _ERROR(text) or _REFUSAL(text):
        return flags | FAILED
    lower = text.lower()
    if b"still running" in lower or b"no new output" in lower or (len(text) < _END and _WAITING(lower)):
        return flags | PENDING
    return flags


def marked_cut(text: bytes) -> int:
    """CUT if the text has a truncation marker where tools put one: at either end, or in the middle."""
    if len(text) > 4 * _END:
        middle = len(text) // 2
        text = text[:_END] + text[middle - _END : middle + _END] + text[-_END:]
    lower = text.lower()
    at = lower.rfind(b"truncated")
    return CUT if at >= 0 and _MARKER(lower, max(at - 60, 0), at + 10) else 0
