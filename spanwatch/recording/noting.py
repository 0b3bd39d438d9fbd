"""Notes what is new in a span's content. Nothing is masked yet, and nothing is parsed that has been noted before."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from spanwatch.content.messages.formats import Prompt
from spanwatch.content.messages.message import ChatMessage
from spanwatch.content.messages.parts import add_content
from spanwatch.content.values import label, plain_name
from spanwatch.recording.parts import LONGEST_TEXT, Note
from spanwatch.spans.messages.dialogue import UNREADABLE, own_words
from spanwatch.spans.messages.exchanges import is_known, tool_name

# More is held than will be kept, so that a secret which lies across the final cut is still seen whole.
LONGEST_HELD = 2 * LONGEST_TEXT
MOST_MESSAGES = 300  # of a prompt's history, of what is new in it, and of an output
SPAN_ROOM = 200_000  # characters; past it, a span's older texts are cut short
SHORT_TEXT = 2000
ATTACHMENT = "[a picture or a file]"
_APART = -1  # the place of instructions that are not among the messages

IsNew = Callable[[Note], bool]


def tool_notes(tool: str, call_id: str, arguments: Any, result: Any, failed: bool) -> list[Note]:
    return [_note("call", arguments, None, tool, call_id), _note("result", result, None, tool, call_id, failed)]


def failure_note(error: str | None) -> Note:
    return _note("model", error or None, None, failed=True)


def prompt_notes(prompts: Iterable[Prompt], is_new: IsNew, last_reply: bool) -> list[Note]:
    """From the first of a span's forms of its prompt that can be read. With `last_reply`, that is noted in any case."""
    for prompt in prompts:
        with suppress(*UNREADABLE):
            news, history = _read_back(prompt, is_new, last_reply)
            opening = [note for note in _instructions(prompt) if is_new(note)]
            return [*opening, *history, *news]
    return []


def output_notes(outputs: Iterable[list[ChatMessage]], calls_tools: bool, is_new: IsNew) -> list[Note]:
    """From the first of a span's forms of its output that is complete. Some leave out the tool calls."""
    best: list[Note] = []
    for messages in outputs:
        notes = [note for message in messages for note in _notes(message, None)][:MOST_MESSAGES]
        if any(note.role == "call" for note in notes) or (notes and not calls_tools):
            best = notes
            break
        best = best or notes
    for note in best:
        is_new(note)
    return best


def within_room(notes: list[Note]) -> list[Note]:
    room = SPAN_ROOM
    for note in reversed(notes):
        if note.text and room < 0 and len(note.text) > SHORT_TEXT and note.role != "system":
            note.text, note.cut = note.text[:SHORT_TEXT], True
        room -= len(note.text or "")
    return notes


def _read_back(prompt: Prompt, is_new: IsNew, last_reply: bool) -> tuple[list[Note], list[Note]]:
    """What follows the model's last reply, and the history before it as far back as a reply that has been noted."""
    news: list[Note] = []
    history: list[Note] = []
    replied, noted, room = False, False, SPAN_ROOM
    for place in reversed(range(len(prompt.messages))):
        message = prompt.message(place)
        if place == 0 and message.role == "system":
            break  # it counts among the instructions
        if noted and message.role != "assistant":
            break
        replied = replied or message.role == "assistant"
        notes = list(_notes(message, place))
        new = [note for note in notes if note.role == "result" or is_new(note)]
        if not replied:
            news += reversed(new)
            continue
        last_reply = last_reply and message.role == "assistant"
        for note in reversed(notes if last_reply else new):
            note.earlier = True
            room -= len(note.text or "")
            history.append(note)
        # A reply's words may be the same at each turn, so its calls decide where it has any.
        noted = message.role == "assistant" and bool(notes) and not (new and new[-1] is notes[-1])
        if noted and not last_reply:
            break
        if place and (room < 0 or len(history) > MOST_MESSAGES):
            history.append(Note("gap", place=place, earlier=True))
            break
    return _latest(news), _latest(history)


def _latest(newest_first: list[Note]) -> list[Note]:
    gap = [Note("gap", None, place=note.place, earlier=note.earlier) for note in newest_first[MOST_MESSAGES:][:1]]
    return [*gap, *reversed(newest_first[:MOST_MESSAGES])]


def _instructions(prompt: Prompt) -> Iterator[Note]:
    if given := prompt.instructions:
        apart = ChatMessage("system")
        add_content(apart, given.get("parts", given) if type(given) is dict else given)
        yield from _notes(apart, _APART)
    if (first := prompt.message(0)).role == "system":
        yield from _notes(first, 0)


def _notes(message: ChatMessage, place: int | None) -> Iterator[Note]:
    parts = map(own_words, message.shown) if message.role == "assistant" else message.shown
    shown = [part if isinstance(part, str) else ATTACHMENT for part in parts if part]
    # Some formats put a call and its result in one message, and words after results.
    words = [_note(_ROLES[message.role], "\n\n".join(shown), place)] if shown else []
    if message.role == "assistant":
        yield from words
    for call in message.calls:
        yield _note("call", call.arguments, place, tool_name(call), call.id)
    for result in message.results:
        yield _note("result", result.value, place, plain_name(result.tool), result.id, result.failed)
    if message.role != "assistant":
        yield from words


_ROLES = {"system": "system", "user": "user", "assistant": "model", "tool": "user"}


def _note(role: Any, value: Any, place: int | None, tool: str = "", call_id: str = "", failed: bool = False) -> Note:
    note = Note(role, None, tool, label(call_id), place, failed=failed)
    if is_known(value):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
        note.text, note.cut = text[:LONGEST_HELD], len(text) > LONGEST_HELD
    return note
