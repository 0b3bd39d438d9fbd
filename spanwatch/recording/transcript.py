"""A recorded run as people read it: one conversation, made of what its spans told, with each message once.

A tool call is told of up to three times: in the model's output, on the tool's span and in the next prompt. A second
instrumentor doubles that. A call that the agent really made again must still show again.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from spanwatch.recording.parts import Excerpt, Note, RecordingPart, Speaker, judge_reason

_NEAR = 256  # two accounts of one thing find each other among this many calls or spans


class RecordedMessage(Struct):
    role: Speaker
    text: str | None  # of a call, its arguments; None where the spans do not say
    span_id: str  # of the tool's span for a call or a result that has one, else of the model call that told of it
    time: float  # Unix seconds on the agent's clock
    actor: str = ""  # the sub-agent, where the span says
    tool: str = ""
    call: int | None = None  # of a result: the place of its call among the messages
    failed: bool = False  # the text is then the error
    cut: bool = False  # the recorder kept only the start of the text
    truncated: bool = False  # the model's output hit its limit
    earlier: bool = False  # it is known only from the history in a prompt, such as an earlier turn of the session
    asked_in: str = ""  # of a call: the span of the model call that asked for it


class Transcript(Struct):
    trace_id: str
    run_id: str
    agent: str
    messages: list[RecordedMessage]
    judge_reason: str = ""


def assemble(parts: Sequence[RecordingPart]) -> Transcript:
    """`parts` are all of one run, and there is at least one."""
    conversation = _Conversation()
    moments = []
    for excerpt in _without_twins(in_order(excerpt for part in parts for excerpt in part.excerpts)):
        moments.append((excerpt.start, conversation.begin, excerpt))
        if excerpt.kind == "tool":  # its result follows all that a sub-agent did inside it
            moments.append((max(excerpt.start, excerpt.end), conversation.end_tool, excerpt))
    for _, happen, excerpt in sorted(moments, key=lambda moment: moment[0]):
        happen(excerpt)
    return Transcript(parts[0].trace_id, parts[0].run_id, parts[0].agent, conversation.messages, judge_reason(parts))


def in_order(excerpts: Iterable[Excerpt]) -> list[Excerpt]:
    """One for each span. A span that was sent again has less that is new, so the fuller account stays."""
    by_span = {excerpt.span_id: excerpt for excerpt in sorted(excerpts, key=lambda excerpt: len(excerpt.notes))}
    return sorted(by_span.values(), key=_rank)


def _rank(excerpt: Excerpt) -> tuple[float, bool, float, int, str]:
    """Log records may have no time of their own. Then the longer prompt is the later one."""
    prompt_length = max((note.place or 0 for note in excerpt.notes), default=0)
    return excerpt.start, excerpt.kind == "tool", -excerpt.end, prompt_length, excerpt.span_id


def _without_twins(excerpts: list[Excerpt]) -> list[Excerpt]:
    """The first span of each model call takes over what only the others have."""
    kept: list[Excerpt] = []
    recent: deque[tuple[Excerpt, Excerpt]] = deque(maxlen=_NEAR)  # each model span, and the one that stands for it
    for excerpt in excerpts:
        if excerpt.kind == "tool":
            kept.append(excerpt)
            continue
        first = next((first for other, first in reversed(recent) if _are_twins(other, excerpt)), None)
        if first:
            told = set(map(_gist, first.notes))
            first.notes = sorted([*first.notes, *(n for n in excerpt.notes if _gist(n) not in told)], key=_section)
            first.actor, first.truncated = first.actor or excerpt.actor, first.truncated or excerpt.truncated
            first.after_gap = first.after_gap or excerpt.after_gap
        else:
            kept.append(first := replace(excerpt))
        recent.append((excerpt, first))
    return kept


def _section(note: Note) -> tuple[bool, ...]:
    """Instructions, history, the rest of the prompt, failed attempts, and then the output."""
    is_output = note.place is None
    return (
        is_output,
        note.role != "system",
        not note.earlier,
        is_output and not note.failed,
        is_output and note.role == "call",
    )


class _ToolUse(Struct):
    """One call of a tool, and who has told of it so far."""

    place: int  # of its message
    call: RecordedMessage
    call_id: str
    asked_by: Excerpt | None = None
    run_by: Excerpt | None = None
    result: RecordedMessage | None = None
    shown_at: int | None = None  # the place in a prompt that has held its result

    @property
    def shown(self) -> bool:
        return self.shown_at is not None


class _Conversation:
    def __init__(self) -> None:
        self.messages: list[RecordedMessage] = []
        self._uses: deque[_ToolUse] = deque(maxlen=_NEAR)
        self._running: dict[str, _ToolUse] = {}  # by the id of the tool's span
        self._said: set[object] = set()

    def begin(self, excerpt: Excerpt) -> None:
        if excerpt.after_gap:
            self.messages.append(RecordedMessage("gap", None, excerpt.span_id, excerpt.start))
            self._uses.clear()
        if excerpt.kind == "tool":
            for note in excerpt.notes:
                if note.role == "call":
                    self._begin_tool(excerpt, note)
            return
        for note in excerpt.notes:
            if note.place is None:
                self._add_output(excerpt, note)
            else:
                self._add_from_prompt(excerpt, note)

    def _add_output(self, excerpt: Excerpt, note: Note) -> None:
        if note.role == "call":
            # With a stream, a tool may start before the model's span does.
            use = self._latest(lambda use: not use.asked_by and bool(note.call_id) and use.call_id == note.call_id)
            use = use or self._add_call(excerpt, note)
            use.asked_by, message = excerpt, use.call
            message.asked_in = excerpt.span_id
        else:
            self._said.add((note.role, note.text, None))
            message = self._add(excerpt, note)
        message.time, message.truncated = excerpt.end, excerpt.truncated and note is excerpt.notes[-1]

    def _add_from_prompt(self, excerpt: Excerpt, note: Note) -> None:
        if note.role == "call":
            use = self._latest(lambda use: _is_same_call(use, note) or _is_renamed(use, excerpt, note))
            if use is None or (use.shown_at is not None and use.shown_at < (note.place or 0)):
                self._add_call(excerpt, note).asked_by = excerpt
        elif note.role == "result":
            self._add_shown_result(excerpt, note)
        elif self._is_new((note.role, note.text, note.place if note.role in ("user", "gap") else None)):
            self._add(excerpt, note)

    def _add_shown_result(self, excerpt: Excerpt, note: Note) -> None:
        is_new = self._is_new((note.role, note.text, note.place, note.call_id))
        if note.earlier and not is_new:
            return  # another worker's first prompt repeats it
        waiting = [use for use in self._uses if not use.shown and note.tool in ("", use.call.tool)]
        same_id = [use for use in self._uses if note.call_id and use.call_id == note.call_id]
        if same_id:
            use = _first_of_last_turn([use for use in same_id if not use.shown]) or same_id[-1]
        elif is_new and (unnamed := _first_of_last_turn(waiting)):
            use = unnamed
        else:
            if is_new and not self._latest(lambda use: use.result is not None and use.result.text == note.text):
                self._add(excerpt, note)
            return
        use.shown_at = note.place if use.shown_at is None else use.shown_at
        self._add_result(use, excerpt, note)

    def _begin_tool(self, excerpt: Excerpt, note: Note) -> None:
        use = self._latest(lambda use: _is_twin_tool(use, excerpt, note))
        if use is None:
            use = self._asked_for(note) or self._add_call(excerpt, note)
            use.run_by, use.call.span_id, use.call.earlier = excerpt, excerpt.span_id, False
            use.call.actor = use.call.actor or excerpt.actor
        if use.call.text is None:
            use.call.text, use.call.cut = note.text, note.cut
        self._running[excerpt.span_id] = use

    def _asked_for(self, note: Note) -> _ToolUse | None:
        """The model's call that a tool's span answers. Frameworks may give it another id, or other arguments."""
        asked = [use for use in self._uses if not use.run_by and _is_same_tool(use.call.tool, note.tool)]
        waiting = [use for use in asked if not use.shown]
        same_id = [use for use in asked if note.call_id and use.call_id == note.call_id]
        same_arguments = [use for use in waiting if use.call.text == note.text]
        return _first_of_last_turn(same_id or same_arguments or waiting)

    def end_tool(self, excerpt: Excerpt) -> None:
        use = self._running.pop(excerpt.span_id, None)
        for note in excerpt.notes:
            if use and note.role == "result":
                result = self._add_result(use, excerpt, note)
                result.span_id, result.time, result.earlier = use.call.span_id, excerpt.end, False

    def _add_result(self, use: _ToolUse, excerpt: Excerpt, note: Note) -> RecordedMessage:
        result = use.result = use.result or self._add(excerpt, note)
        result.tool, result.call, result.actor = use.call.tool, use.place, use.call.actor
        result.failed = result.failed or note.failed
        if result.text is None:
            result.text, result.cut = note.text, note.cut
        return result

    def _add_call(self, excerpt: Excerpt, note: Note) -> _ToolUse:
        use = _ToolUse(len(self.messages), self._add(excerpt, note), note.call_id)
        self._uses.append(use)
        return use

    def _add(self, excerpt: Excerpt, note: Note) -> RecordedMessage:
        message = RecordedMessage(note.role, note.text, excerpt.span_id, excerpt.start, excerpt.actor, note.tool)
        message.failed, message.cut, message.earlier = note.failed, note.cut, note.earlier
        self.messages.append(message)
        return message

    def _latest(self, fits: Callable[[_ToolUse], bool]) -> _ToolUse | None:
        return next(filter(fits, reversed(self._uses)), None)

    def _is_new(self, said: object) -> bool:
        is_new = said not in self._said
        self._said.add(said)
        return is_new


def _first_of_last_turn(uses: list[_ToolUse]) -> _ToolUse | None:
    return next((use for use in uses if use.asked_by is uses[-1].asked_by), None)


def _gist(note: Note) -> object:
    """What two instrumentors agree on. They may number a prompt, and write arguments, in different ways."""
    return note.role, note.place is None, note.tool if note.role == "call" else note.text


def _are_twins(one: Excerpt, other: Excerpt) -> bool:
    """Whether two spans tell of one call: one is inside the other, or two instrumentors saw it at the same time."""
    if one.span_id == other.parent_id or other.span_id == one.parent_id:
        return True
    shared = min(one.end, other.end) - max(one.start, other.start)
    return one.source != other.source and shared >= min(one.end - one.start, other.end - other.start) / 2


def _is_twin_tool(use: _ToolUse, excerpt: Excerpt, note: Note) -> bool:
    if use.run_by is None or not (_are_twins(use.run_by, excerpt) and _is_same_tool(use.call.tool, note.tool)):
        return False
    return excerpt.parent_id == use.run_by.span_id or _is_same_call(use, note)


def _is_same_call(use: _ToolUse, note: Note) -> bool:
    if use.call_id and use.call_id == note.call_id:
        return True
    return not (use.call_id and note.call_id) and use.call.tool == note.tool and use.call.text == note.text


def _is_renamed(use: _ToolUse, excerpt: Excerpt, note: Note) -> bool:
    """A gateway or a framework may give a call another id between the model's output and the next prompt."""
    return not use.shown and use.asked_by is not excerpt and (use.call.tool, use.call.text) == (note.tool, note.text)


def _is_same_tool(one: str, other: str) -> bool:
    """MCP clients put the server's name before a tool's."""
    return one.endswith(other) or other.endswith(one)
