"""What a result in plain text says of itself.

Only its opening, or a short text as a whole, is believed: a document that talks of errors is no failure.
"""

# ruff: noqa: RUF001 (full-width punctuation is meant)
import re
from itertools import islice

from spanwatch.content.languages.notation import BREAK
from spanwatch.content.languages.tables import FAILURES, REMARKS, VERDICTS, WAITS, Tables, tables_for
from spanwatch.content.results.flags import CUT, EMPTY, FAILED, MISSING, PENDING, REFUSED
from spanwatch.content.results.glance import END, OPENING, REMARK, WAIT, WHOLE, excerpt, glance

SHORT = 600  # bytes; a longer text is a document unless it opens with a plain "Error:"
_MESSAGE = 240  # characters; a longer text has more to tell than "nothing found" or "please wait"
_FIRST_WORDS, _LAST_WORDS = 60, 320  # characters
_FIRST_CLAUSES = 4

_OPENINGS = ("lead_ins", "fine", *VERDICTS)
_ASIDES = ("none", "success", "trouble")
_REASONS = ("refused", "temporary", "missing", "still_running", "try_later")
_HINTS = ("refused_hints", "temporary_hints", "missing_hints")
_BLANK = frozenset([b"", b"[]", b"{}", b"()", b'""', b"''", b"null", b"None", b"nil", b"undefined", b"set()"])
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
# The look-behind comes after the opening mark, so that the regex engine can skip to that mark.
_QUOTED = re.compile("|".join(rf"{start}(?<![a-z].)[^{end}\n]*+{end}" for start, end in ('""', "''", "“”", "「」")))
_LABEL_MARKS = frozenset(":：!！-—]】>")
_MEASURE = re.compile(r"\s*+(?:[-+±]?\d++[.,]\d++|\d++ ?%)(?:\s*+$|[%\s,;])").match
_LIST_ITEM = re.compile(r"\n\s*+(?:[-*•]|\d++[.)、])").search
_SET_OFF = re.compile(
    r"(?:(?<![\w\])])[\[(<]|[（【]|\[(?=[^\]\n]* )|\.\.\.|…)([^\[\]()<>（）【】\n…=]{2,100}+)(?![=(])"
)
_TEST_NAME = re.compile(r"test_\w++")
_FLAG_OFF = re.compile(r'"\w{1,40}+":(?:false|null|0)\b')
_HUMPS = re.compile(r"([A-Z](?<=[a-z].)[a-z]*+)").split
_SENTENCES = re.compile(r'[.,;!"\n。，；！](?:(?<![.,])|(?!\w))[\s"]*+').split


def read_text(text: bytes, topics: int | None = None) -> int:
    """The flags of a stripped text. `topics` is its `glance`, if the caller has that."""
    if len(text) > SHORT:
        return _read_long(text, glance(text) if topics is None else topics)
    if text in _BLANK:
        return EMPTY
    if text.startswith(_TRACEBACK) or _EXCEPTION(text):
        return FAILED
    topics = glance(text) if topics is None else topics
    if not topics & (OPENING | WAIT | REMARK):
        return 0
    message = text.decode(errors="replace")
    tables = tables_for(message)
    remarks = _read_remarks(message, tables) if topics & REMARK else 0
    meanings = _opening(message, tables) if topics & OPENING else set()
    if "errors" in meanings:
        return FAILED | remarks & CUT
    if remarks:
        return remarks
    if "empty" in meanings and "missing" not in meanings:
        return EMPTY if _says_no_more(message, tables) else 0
    if meanings & FAILURES:
        return FAILED
    waits = _said(message, tables, WAIT) if topics & WAIT and len(message) <= _MESSAGE else set()
    if waits == {"try_later"}:
        return FAILED
    return PENDING if waits else 0


def read_failure(text: bytes) -> int:
    """Why a call failed: PENDING if the next try may work, MISSING, REFUSED, or none of them."""
    whole = len(text) <= SHORT
    reasons = _reasons(text if whole else text[:_MESSAGE] + b"\n" + text[-_MESSAGE:])
    if reasons & {"temporary", "still_running", "try_later"}:
        return PENDING
    if "missing" in reasons:
        return MISSING
    if "refused" not in reasons:
        return 0
    # A refusal is proof for a kill, so in a long output it must be the first or the last thing said.
    first, last = text[:_MESSAGE].partition(b"\n")[0], text[-_MESSAGE:].rpartition(b"\n")[2]
    return REFUSED if whole or "refused" in _reasons(first + b"\n" + last) else 0


def asides(text: str) -> set[str]:
    """Which of "success", "trouble" and the other small lists have a phrase in this text."""
    tables = tables_for(text)
    return tables.index(*_ASIDES).within(tables.words(_unjoined(text[:_MESSAGE])))


def denies_error(value: str) -> bool:
    """The value of an "error" field says that there is none."""
    if len(value) > _FIRST_WORDS:
        return False
    tables = tables_for(value)
    words = tables.words(value)
    return not value.strip(" \n-") or bool(tables.index("none", "success").whole(words))


def _read_long(text: bytes, topics: int) -> int:
    flags = 0
    if topics & REMARK:
        window = (text if len(text) <= WHOLE else excerpt(text)).decode(errors="ignore")
        flags = _read_remarks(window, tables_for(window))
        if flags & PENDING:  # a process is said to be running at the end of its output
            flags = flags & CUT | _read_remarks(text[-_LAST_WORDS:].decode(errors="ignore"), tables_for(window))
    if text.startswith(_TRACEBACK):
        return FAILED | flags & CUT
    if not topics & OPENING:
        return flags
    head = text[:END].decode(errors="ignore")
    tables = tables_for(head)
    is_error = tables.index("errors").candidates(tables.words(head)) and "errors" in _opening(head, tables)
    return FAILED | flags & CUT if is_error else flags


def _opening(message: str, tables: Tables) -> set[str]:
    """The meanings of the first clause that is more than a lead-in, such as "Sorry"."""
    for clause in islice(_CLAUSES.finditer(message), _FIRST_CLAUSES):
        words, rest = tables.words(_QUOTED.sub(" x ", clause[1])), message[clause.end() :]
        is_label = clause[2] in _LABEL_MARKS
        meanings = tables.index(*_OPENINGS).whole(words, ":" if is_label or clause[1] == message else BREAK)
        if "fine" in meanings or (meanings & FAILURES and is_label and _is_nothing(rest, tables)):
            return set()
        if meanings - {"lead_ins"}:
            return meanings
        if words and not meanings:
            break
    complaint = _PROGRAM_COMPLAINS(message)
    return tables.index(*_OPENINGS).whole(tables.words(complaint[1])) & FAILURES - {"errors"} if complaint else set()


def _is_nothing(value: str, tables: Tables) -> bool:
    """What follows "Error:" is "none", or a measured amount."""
    clause = _CLAUSES.search(value)
    return bool(_MEASURE(value) or (clause and tables.index("none").whole(tables.words(clause[1]))))


def _says_no_more(message: str, tables: Tables) -> bool:
    """Advice may follow "nothing found", but no answer."""
    if tables.index("however").within(tables.words(_QUOTED.sub("", message))):
        return False
    return len(message) <= _MESSAGE and not _LIST_ITEM(message)


def _read_remarks(text: str, tables: Tables) -> int:
    said = _said(text, tables, REMARK)
    flags = PENDING if "still_running" in said else 0
    if "cut_marks" in said and "cut" not in said:  # a bare "truncated" counts only in brackets or after an ellipsis
        said = _said("\n".join(_SET_OFF.findall(text)), tables, REMARK)
    return flags | CUT if said & {"cut", "cut_marks"} else flags


def _said(text: str, tables: Tables, topic: int) -> set[str]:
    """The meanings of the phrases, of a WAIT or a REMARK, that make up any one clause of the text."""
    index = tables.index(*WAITS if topic == WAIT else REMARKS)
    lines = [line for line in text.split("\n") if glance(line.encode()) & topic]
    clauses = _CLAUSES.findall("\n".join(lines))
    return {meaning for clause, _ in clauses for meaning in index.whole(tables.words(clause))}


def _reasons(failure: bytes) -> set[str]:
    text = _TEST_NAME.sub("", failure.replace(b"\\n", b"\n").decode(errors="ignore"))
    if '":' in text:
        text = _FLAG_OFF.sub("", text).replace('":true', " true")
    tables = tables_for(text)
    words = tables.words(f" {BREAK} ".join(_SENTENCES(_unjoined(text))))
    return {meaning.removesuffix("_hints") for meaning in tables.index(*_REASONS, *_HINTS).within(words)}


def _unjoined(text: str) -> str:
    """Puts spaces into names such as "AccessDenied"."""
    return " ".join(_HUMPS(text))
