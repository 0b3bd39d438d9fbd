"""What a run's model calls have said, and whether they repeat themselves while no tool runs."""

from msgspec import Struct

from spanwatch.detectors.builtin.loop.events import Event
from spanwatch.detectors.builtin.loop.memory import Memory
from spanwatch.detectors.builtin.loop.rows import Mark, Row
from spanwatch.detectors.builtin.loop.signs import Sign
from spanwatch.protocol.step import Dialogue

BARE_TOKENS = 64  # a model call that only hands over writes no more than this
GROWTH_TOKENS = 16  # a conversation grows by at least this much between two replies


class Replies(Struct, array_like=True, gc=False):
    """The model calls since the last tool call."""

    count: int = 0
    said: Sign | None = None  # by the latest; None if it can have done nothing but hand over
    answered: bool = False  # it gave an answer that may be new, to a prompt that is unknown
    echoes: int = 0  # how many in a row have failed, or seemed to repeat themselves

    def mark_of(self, event: Event, dialogue: Dialogue, last: Event | None, memory: Memory) -> Mark | None:
        """`last` is the model call straight before this one, if any."""
        reply, prompt, tokens = dialogue.reply, dialogue.observation, event.input_tokens or 0
        earlier_tokens = None if reply is None else memory.swap(b"reply", reply, tokens)
        bare = event.output_tokens is not None and event.output_tokens <= BARE_TOKENS
        self.said = None if earlier_tokens is not None or (reply is None and bare) else Sign.TALKING_HANDOFF
        if self.said and reply is not None and not bare:
            self.said = Sign.NEW_RESULT
        self.answered = event.finish == "stop" and not dialogue.requests and prompt is None and earlier_tokens is None
        echoes, self.echoes = self.echoes + 1, 0
        if reply is not None and prompt is not None:
            before = memory.see(b"dialogue", reply, prompt)
            if last is None or 0 < before < memory.news:
                return None
            return Mark(Row.ANY_REPEAT, Sign.SAME_REPLY, event.name) if before else Mark(Row.NEW, Sign.NEW_CALL)
        echoing = False
        if last and earlier_tokens is not None:  # one conversation grows, and a task that is passed down does not
            passed_down = bool(dialogue.requests) and tokens == earlier_tokens and event.parent_id != last.parent_id
            echoing = passed_down or tokens >= earlier_tokens + GROWTH_TOKENS
        if not (echoing or event.finish == "error"):
            return None
        self.echoes = echoes
        return Mark(Row.UNCOUNTED, Sign.UNKNOWN if echoing else Sign.MODEL_FAILURE, event.name, times=echoes)
