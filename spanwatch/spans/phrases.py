"""What a result in plain text says of itself.

Only its opening, or a short text as a whole, is believed: a document that talks of errors is no failure.
"""

# ruff: noqa: RUF001 (full-width punctuation is meant)
import re
from itertools import islice

from spanwatch.spans.flags import CUT, EMPTY, FAILED, MISSING, PENDING, REFUSED
from spanwatch.spans.languages.tables import Tables, ascii_words, tables_for

SHORT = 600  # bytes; a longer text is a document unless it opens with a plain "Error:"
_MESSAGE = 240  # characters; a longer text has more to tell than "nothing found" or "please wait"
_WINDOW = 160  # bytes read for remarks at each end and in the middle
_FIRST_CLAUSES = 4
_FEW_LINES = 4

_BLANK = frozenset([b"", b"[]", b"{}", b"()", b'""', b"''", b"null", b"None", b"nil", b"undefined", b"set()"])
_FAILURES = frozenset(["errors", "failed", "refused", "temporary", "missing"])
# What programs print in any language.
_TRACEBACK = b"Traceback (most recent"
_EXCEPTION = re.compile(rb"""[\w.]{6,80}+(?i:(?<=error)|(?<=exception))(?::\ |\(["'\d])""").match
_PROGRAM_COMPLAINS = re.compile(r"[a-z/.][\w/.@-]{0,40}+: (?!warning)(?:[^\n]{0,200}: )?([^\n:]++)$").match
_CLAUSES = re.compile(
    r"""((?: [^-.,:;!?()\[\]<>{}\n…—。，、：；！？（）【】"“「'‘]++
           | (?<=\w)['‘] | (?:"[^"\n]{0,120}+"|'[^'\n]{0,120}+'|“[^”\n]{0,120}+”|「[^」\n]{0,120}+」) | ["'“‘「]
           | (?<=\w)[.,](?=[0-9a-z]) | (?<!\ )- | -(?!\ ) | :(?=//)
        )++) (.?)""",
    re.VERBOSE | re.DOTALL,
)
_QUOTED = re.compile(r"""(?<![a-z])(?:"[^"\n]*+"|'[^'\n]*+'|“[^”\n]*+”|「[^」\n]*+」)""")
_LABEL_MARKS = frozenset(":：!！-—]】>")
_MEASURE = re.compile(r"\s*+(?:[-+±]?\d++[.,]\d++|\d++ ?%)(?:\s*+$|[%\s,;])").match
_LIST_ITEM = re.compile(r"\n\s*+(?:[-*•]|\d++[.)、])").search
_SET_OFF = re.compile(
    r"(?:(?<![\w\])])[\[(<]|[（【]|\[(?=[^\]\n]* )|\.\.\.|…)([^\[\]()<>（）【】\n…=]{2,100}+)(?![=(])"
)
_REMARK_LINES = re.compile(
    rb"\n(?:[\[(<]?(?:\.\.\.|\xe2\x80\xa6)|[\[(]\d|\xef\xbc\x88|\xe3\x80\x90)[^\n]{6,160}+$", re.M
)
_NOT_SAID = re.compile(r"""\btest_\w++|"\w{1,40}+":(?:false|null|0)\b""")  # a test's name, or a flag that is off
_HUMPS = re.compile(r"(?<=[a-z])(?=[A-Z])")
_PUNCTUATION = re.compile(r"""[.,;!\n。，；！]\s|["\n。，；！]""")


def read_text(text: bytes) -> int:
    """The flags of a stripped text."""
    if len(text) > SHORT:
        return _read_long(text)
    if text in _BLANK:
        return EMPTY
    if text.startswith(_TRACEBACK) or _EXCEPTION(text):
        return FAILED
    message = text.decode(errors="replace")
    tables = tables_for(message)
    words = tables.words(message)
    remarks = 0 if tables.remarks.clues.isdisjoint(words) else _read_remarks(message, tables)
    meanings = set() if tables.openings.clues.isdisjoint(words) else _opening(message, tables)
    if "errors" in meanings:
        return FAILED | remarks & CUT
    if remarks:
        return remarks
    if len(message) <= _MESSAGE and not tables.waits.clues.isdisjoint(words) and _waits(message, meanings, tables):
        return PENDING
    if "empty" in meanings and "missing" not in meanings:
        return EMPTY if _says_no_more(message, words, tables) else 0
    return FAILED if meanings & _FAILURES else 0


def read_failure(text: bytes) -> int:
    """Why a call failed: PENDING if the next try may work, MISSING, REFUSED, or none of them."""
    whole = len(text) <= SHORT
    reasons = _reasons(text if whole else text[:_MESSAGE] + b"\n" + text[-_MESSAGE:])
    if reasons & {"temporary", "still_running"}:
        return PENDING
    if reasons & {"missing", "empty"}:
        return MISSING
    if "refused" not in reasons:
        return 0
    # A refusal is proof for a kill, so in a long output it must be the first or the last thing said.
    first, last = text[:_MESSAGE].partition(b"\n")[0], text[-_MESSAGE:].rpartition(b"\n")[2]
    return REFUSED if whole or "refused" in _reasons(first + b"\n" + last) else 0


def asides(text: str) -> set[str]:
    """Which of "success", "trouble", "repeats" and the other small lists have a phrase in this text."""
    tables = tables_for(text)
    return tables.asides.within(tables.words(_HUMPS.sub(" ", text[:_MESSAGE])))


def denies_error(value: str) -> bool:
    """The value of an "error" field says that there is none."""
    if len(value) > _WINDOW:
        return False
    tables = tables_for(value)
    words = tables.words(value)
    return not value.strip(" \n-") or bool(tables.asides.whole(words) & {"none", "success"})


def _read_long(text: bytes) -> int:
    """Tools put their own remarks at either end, or where they cut."""
    middle = (len(text) - _WINDOW) // 2
    head, tail = text[:_WINDOW], text[-_WINDOW:]
    set_off = (line[0] for line in islice(_REMARK_LINES.finditer(text), _FEW_LINES))
    windows = b"\n".join([head, text[middle : middle + _WINDOW], *set_off, tail])
    tables = tables_for(windows)
    flags = 0
    words = ascii_words(windows) if windows.isascii() else tables.words(windows.decode(errors="ignore"))
    if not tables.remarks.clues.isdisjoint(words):
        flags = _read_remarks(windows.decode(errors="ignore"), tables) & CUT
        flags |= _read_remarks(text[-_MESSAGE:].decode(errors="ignore"), tables)
    if text.startswith(_TRACEBACK):
        return FAILED | flags & CUT
    if tables.openings.clues.isdisjoint(words[: _FIRST_CLAUSES * 4]):
        return flags
    return FAILED | flags & CUT if "errors" in _opening(head.decode(errors="ignore"), tables) else flags


def _opening(message: str, tables: Tables) -> set[str]:
    """The meanings of the first clause that is more than a lead-in, such as "Sorry"."""
    for clause in islice(_CLAUSES.finditer(message), _FIRST_CLAUSES):
        words, rest = tables.words(_QUOTED.sub(" x ", clause[1])), message[clause.end() :]
        is_label = clause[2] in _LABEL_MARKS
        meanings = tables.openings.whole(words, ":" if is_label or clause[1] == message else ".")
        if "fine" in meanings or (meanings & _FAILURES and is_label and _is_nothing(rest, tables)):
            return set()
        if meanings - {"lead_ins"}:
            return meanings
        if words and not meanings:
            break
    complaint = _PROGRAM_COMPLAINS(message)
    return tables.openings.whole(tables.words(complaint[1])) & _FAILURES - {"errors"} if complaint else set()


def _is_nothing(value: str, tables: Tables) -> bool:
    """What follows "Error:" is "none", or a measured amount."""
    clause = _CLAUSES.search(value)
    return bool(_MEASURE(value) or (clause and "none" in tables.asides.whole(tables.words(clause[1]))))


def _says_no_more(message: str, words: list[str], tables: Tables) -> bool:
    """Advice may follow "nothing found", but no answer."""
    if "however" in tables.asides.within(tables.words(_QUOTED.sub("", message))):
        return False
    return len(message) <= _MESSAGE and not _LIST_ITEM(message)


def _waits(message: str, opening: set[str], tables: Tables) -> bool:
    if opening & _FAILURES:
        return False
    return any(tables.waits.whole(tables.words(clause)) for clause, _ in _CLAUSES.findall(message))


def _read_remarks(text: str, tables: Tables) -> int:
    remarks = tables.remarks
    said = {meaning for clause, _ in _CLAUSES.findall(text) for meaning in remarks.whole(tables.words(clause))}
    if "cut" in said or ("cut_marks" in said and _is_marked(text, tables)):
        return CUT | PENDING if "still_running" in said else CUT
    return PENDING if "still_running" in said else 0


def _is_marked(text: str, tables: Tables) -> bool:
    """A bare "truncated" marks a cut only in brackets or after an ellipsis."""
    clauses = (clause for remark in _SET_OFF.findall(text) for clause, _ in _CLAUSES.findall(remark))
    return any("cut_marks" in tables.remarks.whole(tables.words(clause)) for clause in clauses)


def _reasons(failure: bytes) -> set[str]:
    text = _HUMPS.sub(" ", _NOT_SAID.sub("", failure.replace(b"\\n", b"\n").decode(errors="ignore")))
    tables = tables_for(text)
    words = [word for sentence in _PUNCTUATION.split(text) for word in (*tables.words(sentence), ".")]
    return {meaning.removesuffix("_hints") for meaning in tables.reasons.within(words)}
