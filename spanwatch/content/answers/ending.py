"""Tells how a reply that calls no tool leaves the task. Only its first and last sentences are read."""

# ruff: noqa: RUF001 (full-width punctuation is meant)
import re
from itertools import islice

from spanwatch.content.languages.notation import BREAK
from spanwatch.content.languages.tables import tables_for
from spanwatch.protocol.step import Ending

_END = 400  # characters at each end
_LONGEST_CALL = 4000
_LABEL = 15  # bytes of a label that asks for a value, such as "Your name:"
_SENTENCES = re.compile(r"(?:[^.!?\n。！？]++|[.!?](?=\w))++[.!?。！？]*+").finditer
_SENTENCES_BACKWARDS = re.compile(r"[.!?。！？]*+(?:[^.!?\n。！？]++|(?<=\w)[.!?])++").finditer
_CLAUSES = re.compile(r"[,;:，；：、—.!?。！？\n](?:(?<![.!?])|(?!\w))[\W_]*+").split
_QUOTED = re.compile(r'"[^"\n]*+"|“[^”\n]*+”|「[^」\n]*+」|`[^`\n]*+`')
_LIST_ITEM = re.compile(r"\s*+(?:[-*•>|]\s|\d++[.)、])").match
_THOUGHT = re.compile(r"<(think(?:ing)?)>.*?(?:</\1>|\Z)", re.DOTALL)
# Each choice begins with a rare character, so that the regex engine can skip to it.
_OPENS_CALL = re.compile(
    r"""<(?<!`<)(?:\w++:)?(?:tool[_-]?(?:call|use|code)|function[_-]?call|function=|invoke\ name=)
      | <[|｜](?:tool|python) | \[TOOL_(?:CALLS?|REQUEST)\] | ```tool_(?:code|call) | ✿FUNCTION✿
      | =(?<=\bto=)functions\.
      | "(?:name|tool|tool_name|function|action)":\s*+"(?![Ff]inal)[\w.-]++",\s*+
        "(?:arguments|parameters|args|action_input|tool_input)":(?!\s*+\{\s*+"type":\s*+"object")""",
    re.VERBOSE,
).search
_IS_CALL = re.compile(
    r'<tool_call>|\{\s*+"arguments":|\[?[a-z]++[_.][\w.]++\((?:\w++=|\{).*\)\]?$|functions\.\w++\(|Action Input:'
).match


def ending_of(reply: str) -> Ending:
    """
    >>> [ending_of(text) for text in ("Now I'll create the label:", "抱歉我无法完成这个任务。", "I found nothing.")]
    ['announces', 'gives_up', 'answers']
    """
    if "<think" in reply:
        reply = _THOUGHT.sub("", reply).strip()
    if not reply:
        return "blank"
    last_line = reply[-_LONGEST_CALL:].rpartition("\n")[2]
    if _IS_CALL(last_line) or (reply[-1] in ">}])`" and _OPENS_CALL(reply[-_LONGEST_CALL:])):
        return "writes_call"
    closing = [found[0][::-1] for found in islice(_SENTENCES_BACKWARDS(reply[: -_END - 1 : -1]), 2)][::-1]
    if not closing or reply[0] in "{[":
        return "answers"
    ending: Ending = "answers"
    if _announces(closing[-1].rstrip("* "), last_line):
        ending = "announces"
    elif _gives_up([found[0] for found in islice(_SENTENCES(reply, 0, _END), 2)], closing):
        ending, closing = "gives_up", [reply[:_END], reply[-_END:]]
    return "answers" if ending != "answers" and says("hands_on", "\n".join(closing)) else ending


def says(meaning: str, text: str) -> bool:
    """Whether the text, outside its quotations, has a phrase from that list of the language tables."""
    tables = tables_for(text)
    index = tables.index(meaning)
    if not index.candidates(tables.words(text)):
        return False
    clauses = f" {BREAK} ".join(filter(None, _CLAUSES(_QUOTED.sub(" x ", text))))
    return bool(index.within([BREAK, *tables.words(clauses)]))


def _announces(last: str, last_line: str) -> bool:
    if last.endswith((":", "：")):  # in any language, unless it leads to something that the client shows
        return len(last.encode()) > _LABEL and not says("presents", last)
    if last.endswith(("?", "？")) or not says("announces", last):
        return False
    return not (_LIST_ITEM(last_line) or says("promises", last))


def _gives_up(opening: list[str], closing: list[str]) -> bool:
    """Further on, "I could not" is most often a caveat to work that was done, unless it is about the whole task."""
    start = "\n".join(opening)
    ends = start if opening == closing else "\n".join(opening + closing)
    tables = tables_for(ends)
    if not tables.index("gives_up", "could_not").candidates(tables.words(ends)):
        return False
    if says("gives_up", ends):
        return not says("declines", ends)
    return says("could_not", start) and not (says("caveats", start) or says("declines", ends))
