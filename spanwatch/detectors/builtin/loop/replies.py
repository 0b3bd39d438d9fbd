"""A model that keeps giving the same reply while no tool runs."""

from msgspec import Struct

from spanwatch.detectors.builtin.loop.events import CourseEvent
from spanwatch.detectors.builtin.loop.signs import Sign
from spanwatch.detectors.builtin.loop.streak import Turn
from spanwatch.detectors.builtin.loop.track import Standards, Track
from spanwatch.spans.step import Dialogue

REPLIES = 16
GROWTH_TOKENS = 16  # a conversation grows by at least this much between two replies


class Replies(Struct, array_like=True, gc=False):
    track: Track
    inputs: dict[int, tuple[int | None, int]] = {}  # by reply: its prompt's observation and tokens
    last_end: float = 0.0
    last_parent: str = ""
    acted: bool = False  # a tool has run since the last model call
    returned: bool = False  # any other span has ended since then

    def add(self, event: CourseEvent, dialogue: Dialogue, reply: int, standards: Standards) -> Track | None:
        if event.start < self.last_end and reply in self.inputs:
            return None  # a second account of one call, or a fan-out
        sign = Sign.NEW_CALL if standards.treatment(event.name) == "never" else self._sign(event, dialogue, reply)
        self.inputs.pop(reply, None)
        self.inputs[reply] = dialogue.observation, event.input_tokens or 0
        if len(self.inputs) > REPLIES:
            del self.inputs[next(iter(self.inputs))]
        self.last_end, self.last_parent, self.acted, self.returned = event.end, event.parent_id, False, False
        self.track.add(Turn(sign, event.name, event.start, event.end), event.span_id, standards)
        return self.track

    def _sign(self, event: CourseEvent, dialogue: Dialogue, reply: int) -> Sign:
        """Equal replies to new inputs are bulk work, so a repeat needs a prompt that shows nothing new."""
        if self.acted or reply not in self.inputs:
            return Sign.NEW_RESULT
        observation, tokens = self.inputs[reply]
        if dialogue.observation is not None:
            return Sign.SAME_REPLY if dialogue.observation == observation else Sign.NEW_CALL
        # The prompt is unknown. One conversation grows, and a task that is passed down leaves its parents open.
        grows = (event.input_tokens or 0) >= tokens + GROWTH_TOKENS
        descends = bool(dialogue.requests) and event.parent_id != self.last_parent and not self.returned
        return Sign.UNKNOWN if grows or descends else Sign.NEW_CALL
