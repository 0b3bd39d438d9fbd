"""Traces each figure, id, date and address in an agent's answers to the message that it came from."""

from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct

from spanwatch.content.answers.support import MAX_SPECIFICS, Standing, find_support, follows
from spanwatch.recording.masking import PLACEHOLDER
from spanwatch.recording.transcript import RecordedMessage
from spanwatch.spans.messages.dialogue import is_final_tool

MOST_ANSWERS = 20  # of one run, the latest
MOST_SEARCHED = 2_000_000  # characters of sources, after which only the last answer is traced
_EFFORT = 20  # a reader can wait longer than a stream of spans
_PREFERRED = ("result", "user", "system", "model", "call")


class Citation(Struct):
    """Characters of an answer, and where they came from."""

    message: int
    start: int
    end: int
    standing: Standing
    source: int | None = None  # the place of the message that it is quoted from
    source_range: tuple[int, int] | None = None  # its characters there
    partial: bool = False  # part of what the model was shown is not recorded, so a source may be missing
    working: str = ""  # how it is derived


def answers_in(messages: Sequence[RecordedMessage]) -> list[int]:
    """The places of the model's words that lead to no call, and of calls that only hand over an answer."""
    found = []
    for place, message in enumerate(messages):
        goes_on = place + 1 < len(messages) and messages[place + 1].role == "call"
        speaks = message.role == "model" and not goes_on and not message.failed
        if message.text and (speaks or (message.role == "call" and is_final_tool(message.tool))):
            found.append(place)
    return found


def cite(messages: Sequence[RecordedMessage]) -> list[Citation]:
    """An answer of an earlier turn is not traced, since a prompt's history may have dropped its sources."""
    answers = [place for place in answers_in(messages) if not messages[place].earlier][-MOST_ANSWERS:]
    found: list[Citation] = []
    searched = 0
    for place in reversed(answers):
        sources = _sources(messages[:place])
        searched += sum(len(messages[source].text or "") for source in sources)
        if searched > MOST_SEARCHED and place != answers[-1]:
            break
        found[:0] = _trace(messages, place, sources)
    return found


def _sources(shown: Sequence[RecordedMessage]) -> list[int]:
    """The first place of each text, the best first. What the model has said in this run is no source."""
    firsts: dict[tuple[str, str], int] = {}
    for place, message in enumerate(shown):
        if message.text and message.role in _PREFERRED and (message.role != "model" or message.earlier):
            firsts.setdefault((message.role, message.text), place)
    return sorted(firsts.values(), key=lambda place: (_PREFERRED.index(shown[place].role), -place))


def _trace(messages: Sequence[RecordedMessage], answer: int, sources: list[int]) -> list[Citation]:
    shown = messages[:answer]
    partial = not any(message.role == "user" for message in shown) or any(map(_is_incomplete, shown))
    found = []
    words, *texts = (_without_placeholders(messages[place]) for place in (answer, *sources))
    for support in find_support(words, texts, _EFFORT):
        start, end = support.specific.start, support.specific.end
        citation = Citation(answer, start, end, support.standing, partial=partial, working=support.working)
        if support.source:
            citation.source, citation.source_range = sources[support.source[0]], support.source[1:]
        found.append(citation)
    found += _trace_masked(messages, answer, sources, partial)
    return sorted(found, key=lambda citation: citation.start)[:MAX_SPECIFICS]


def _trace_masked(
    messages: Sequence[RecordedMessage], answer: int, sources: list[int], partial: bool
) -> Iterator[Citation]:
    """A placeholder is one detail, and its source is a message with the same placeholder."""
    words = messages[answer].text or ""
    for masked in islice(PLACEHOLDER.finditer(words), MAX_SPECIFICS):
        standing: Standing = "example" if follows("examples", words, masked.start()) else "unsupported"
        citation = Citation(answer, *masked.span(), standing, partial=partial)
        for place in sources:
            if (start := (messages[place].text or "").find(masked[0])) >= 0:
                citation.standing, citation.source = "quoted", place
                citation.source_range = start, start + len(masked[0])
                break
        yield citation


def _without_placeholders(message: RecordedMessage) -> str:
    """Their digits are a hash, and no figure. Each other character keeps its place."""
    return PLACEHOLDER.sub(lambda masked: " " * len(masked[0]), message.text or "")


def _is_incomplete(message: RecordedMessage) -> bool:
    return message.role not in ("model", "call") and (message.cut or message.text is None)
