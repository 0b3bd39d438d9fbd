"""Removes what changes on every call without telling anything new: ids, times and durations.

Counts and other plain numbers stay, because a falling count of failures is progress.
"""

import re
import string

_EDGE = 400  # tools put their timings at the ends, so a text with no noise there is searched no further
_MOST = 16_384  # and no text is searched further than this from either end

# The patterns run on a copy of the text in lower case with each digit as 0. They can then start with a literal,
# which the regex engine finds many times faster than a class. Each repeat is bounded or possessive.
_SHAPE = bytes.maketrans((string.digits + string.ascii_uppercase).encode(), b"0" * 10 + string.ascii_lowercase.encode())
_NUMBERS = re.compile(
    r"""0(?<!00)0*+(?=[-:.a-z\xe5-\xec]|\ [mnsu\xe6\xe7]|,\ in\ )(?:
        (?: -00-00[t\ ]00:00(?::00)? | :00:00 ) (?:[.,]0++)?                     # a time
      | (?:m0++)? (?:\.0++)? \ ? (?:[mnu]?s|secs?|(?:milli)?seconds?) \b         # a duration
      | (?:(?:时|時|点|시)\ ?0++)? (?:(?:分|분)\ ?0++)? (?:\.0++)? \ ? (?:毫秒|秒|초)  # either, in East Asia
      | ,\ in\ (?=[<\w]{1,80}+>?(?:\n|\\n))                                     # a line in a traceback
      | x[0a-f]{6,}+                                                             # an address
      | ( [0a-f]{0,7}+ (?:-[0a-f]{4}){3} -[0a-f]{12}                             # a UUID
        | [a-f][0a-f]{0,128}+ (?<=[0a-f]{8}) \b                                  # a hex id
        | [a-z]{1,32}+0[0a-z]{0,128}+ (?<=[0a-z]{16}) )                          # a random token
    )""".encode(),
    re.VERBOSE,
)
_LABELS = re.compile(
    rb"""id(?: (?<=\bpid) | (?<=(?:request|process|session)[-_\ ]id) | (?<=(?:trace|chunk)[-_\ ]id) | (?<=requestid) )
    ["':=\ ]{1,4}+ [\w-]{1,64}+""",
    re.VERBOSE,
)
_REFERENCE = r"""(?:["':=\#_\ ]|\uff1a){1,4}+ (?=[a-z-]{0,32}+\d) [\w-]{8,64}+"""  # after its label
# What differs each time that one failure is reported: its reference, and the name of the code that was run.
_OCCURRENCE = re.compile(
    rf"""(?: \b(?:req|rid|ref|reference|(?:error|log|ray|correlation|incident)[-_\ ]?id)
           | (?:请求|請求|追踪|追蹤|跟踪|链路|日志)\ ?(?:id|编号|編號) | 流水号 | 流水號 )
        {_REFERENCE}
      | /tmp[0-9a-z_]{{8}}\b | \bcell\ in\ ?\[\d++\] | <ipython-input-[\w-]{{1,32}}+>""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
# That pattern is slow, so it is tried only on a text whose lower case has one of these parts of it.
_REFERENCES = [re.compile(end + _REFERENCE, re.VERBOSE | re.ASCII) for end in ("id", "re(?:q|f|ference)", "号", "號")]
_CODE_NAMES = ("/tmp", "cell in", "<ipython")
_has_numbers, _has_labels = _NUMBERS.search, _LABELS.search
_LETTERS = string.ascii_letters.encode()


def mask(text: bytes, keep_ids: bool = False) -> bytes:
    """The text without its noise; the very same object if it has none.

    `keep_ids` spares the ids that no label shows to be a request's or a process's.
    """
    shape = (text if len(text) <= 2 * _EDGE else text[:_EDGE] + text[-_EDGE:]).translate(_SHAPE)
    if 48 not in shape or not (_has_numbers(shape) or _has_labels(shape)):
        return text
    if len(text) > 2 * _MOST:
        return _remove(text[:_MOST], keep_ids) + text[_MOST:-_MOST] + _remove(text[-_MOST:], keep_ids)
    return _remove(text, keep_ids)


def mask_failure(text: bytes) -> bytes:
    """A failure without its noise. It keeps any id that could be a job's, since the next job may fail too."""
    if len(text) <= _MOST:
        message = text.decode(errors="replace")
        lower = message.lower()
        if any(part.search(lower) for part in _REFERENCES) or any(name in lower for name in _CODE_NAMES):
            message = _OCCURRENCE.sub("", message)
        text = message.encode()
    return mask(text, keep_ids=True)


def _remove(text: bytes, keep_ids: bool) -> bytes:
    shape = text.translate(_SHAPE)
    for pattern in (_LABELS, _NUMBERS):
        kept, at = [], 0
        for found in pattern.finditer(shape):
            if keep_ids and found.lastindex:
                continue
            start, end = found.span()
            # An id is found by its first digit, so the letters before that are part of it.
            kept.append(text[at:start].rstrip(_LETTERS) if found.lastindex else text[at:start])
            at = end
        if at:
            text = b"".join(kept) + text[at:]
            shape = text.translate(_SHAPE)
    return text
