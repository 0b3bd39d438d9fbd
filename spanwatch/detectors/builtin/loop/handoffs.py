"""Agents that hand over in a circle."""

from msgspec import Struct

from spanwatch.detectors.builtin.loop.events import CourseEvent
from spanwatch.detectors.builtin.loop.invocation import Invocation
from spanwatch.detectors.builtin.loop.rules import LONG_ARGUMENTS
from spanwatch.detectors.builtin.loop.signs import Sign
from spanwatch.detectors.builtin.loop.streak import Turn
from spanwatch.detectors.builtin.loop.track import Standards, Track
from spanwatch.spans.repeats import essence

HANDOFFS = 16
BARE_TOKENS = 64  # a model call that only hands over writes no more than this

Handoff = tuple[str, str, int]  # who gives, the name, and the fingerprint of the arguments


class Handoffs(Struct, array_like=True, gc=False):
    track: Track
    circle: list[Handoff] = []  # those since the last work
    models: int = 0  # model calls since the last handoff
    spoke: bool = False  # one of them may have said something new
    last_end: float = 0.0

    def note_work(self) -> None:
        if self.circle:
            self.circle = []

    def note_model(self, event: CourseEvent, new_reply: bool | None) -> None:
        """`new_reply` is None if the reply is unknown."""
        self.models += 1
        bare = event.output_tokens is not None and event.output_tokens <= BARE_TOKENS
        if new_reply and not bare:
            self.note_work()
        self.spoke = self.spoke or (not bare if new_reply is None else new_reply)

    def add(self, event: CourseEvent, call: Invocation, run_has_models: bool, standards: Standards) -> Track | None:
        handoff = call.actor, call.tool, essence(call.arguments) if call.arguments else 0
        if self.circle[-1:] == [handoff] and not self.models and event.call and event.start <= self.last_end:
            return None  # a second account of the same one
        like = self._reworded(handoff, call)
        self.spoke = self.spoke or like is not None
        sign = Sign.NEW_CALL if standards.treatment(call.tool) == "never" else self._sign(like or handoff)
        if self.models > 1:
            self.circle = []
        self.circle = [*self.circle[1 - HANDOFFS :], handoff]
        certainty = 0.0 if run_has_models and not self.models else 1.0
        turn = Turn(sign, call.tool, event.start, event.end, certainty, identical=not self.spoke)
        self.models, self.spoke, self.last_end = 0, False, event.end
        self.track.add(turn, event.span_id, standards)
        return self.track

    def _reworded(self, handoff: Handoff, call: Invocation) -> Handoff | None:
        """An earlier handoff from which this one may differ only in a short note to the next agent."""
        if handoff in self.circle or not call.arguments or call.arguments.size > LONG_ARGUMENTS:
            return None
        return next((each for each in reversed(self.circle) if each[:2] == handoff[:2]), None)

    def _sign(self, handoff: Handoff) -> Sign:
        # After a second model call, someone has answered or used a tool whose span has not come.
        if self.models > 1 or handoff not in self.circle:
            return Sign.NEW_CALL
        giver, previous_giver = handoff[0], self.circle[-1][0]
        comes_back = giver != previous_giver if giver else handoff != self.circle[-1]
        if not comes_back:
            return Sign.UNKNOWN  # one router may be sending out many requests
        return Sign.TALKING_HANDOFF if self.spoke else Sign.HANDOFF_CIRCLE
