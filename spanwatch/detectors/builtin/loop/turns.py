"""Groups one agent's calls into turns. A turn is the calls that one model call asked for."""

from msgspec import Struct

from spanwatch.detectors.builtin.loop.invocation import Invocation
from spanwatch.detectors.builtin.loop.memory import Memory
from spanwatch.detectors.builtin.loop.rules import judge
from spanwatch.detectors.builtin.loop.signs import Sign
from spanwatch.detectors.builtin.loop.streak import Turn
from spanwatch.detectors.builtin.loop.track import Standards, Track

OVERLAP_SECONDS = 0.002  # some exporters round to milliseconds
THINKING_SECONDS = 0.5  # a model call fits in such a gap, even if its span has not come
HOLE_SECONDS = 0.25  # and a tool call in this one
PAUSE_SECONDS = 60.0
TURNS_OF_A_WAIT = 2  # repeats that follow a wait this closely are part of it


class Attempt(Struct, array_like=True, gc=False):
    """A call in its place in the run."""

    call: Invocation
    span_id: str
    start: float
    end: float
    opened: float  # the start of the widest span that wraps it
    models: int  # the run's model calls before it
    thought: float  # and the seconds that they took
    observations: int  # the new things that their prompts showed
    unasked: bool = False  # the model call that asked for it is missing


def same_turn(one: Attempt, other: Attempt) -> bool:
    """One model call asked for both. Frameworks run such calls at once, or one straight after another."""
    if other.opened < one.end - OVERLAP_SECONDS and one.opened < other.end - OVERLAP_SECONDS:
        return True
    return 0 < one.models == other.models and -OVERLAP_SECONDS <= other.start - one.end < THINKING_SECONDS


class Participant(Struct, array_like=True, gc=False):
    """One agent or sub-agent."""

    last: Attempt
    memory: Memory
    track: Track
    overhead: float = 1e9  # the least time between two turns that no span accounts for
    turns_since_wait: int = TURNS_OF_A_WAIT
    certainty: float = 1.0  # of this turn, as are the next two
    resting: bool = False
    observed: bool = False

    def add(self, attempt: Attempt, standards: Standards) -> None:
        last, self.last = self.last, attempt
        begins = not (self.track.turns and same_turn(last, attempt))
        if begins and self.track.turns:
            self._begin_turn(last, attempt)
        turn = self._judge(attempt, standards)
        if attempt.call.waits():
            self.turns_since_wait = -1
        self.track.add(turn, attempt.span_id, standards, begins)

    def _begin_turn(self, last: Attempt, attempt: Attempt) -> None:
        hole = attempt.start - last.end - (attempt.thought - last.thought)
        self.overhead = min(self.overhead, max(hole, 0.0))
        self.certainty = self._certainty(last, attempt, hole)
        if self.certainty < 1:
            self.memory.readings = 0  # what we cannot see may have changed something
        self.turns_since_wait += 1
        self.resting = self.turns_since_wait < TURNS_OF_A_WAIT or hole >= PAUSE_SECONDS
        self.observed = attempt.observations > last.observations

    def _certainty(self, last: Attempt, attempt: Attempt, hole: float) -> float:
        """One model call lies between two turns, and little else. Otherwise spans are missing, or a user spoke."""
        models = attempt.models - last.models
        if attempt.unasked or (attempt.models and not models):
            return 0.0
        if models > 1:
            return 0.0 if hole >= HOLE_SECONDS else 0.5
        if attempt.end < last.end:
            return 0.5  # it came too late to be put in its place
        whole_turn = max(HOLE_SECONDS, attempt.thought / max(attempt.models, 1) / 2)  # the least that one would take
        return 0.25 if hole >= self.overhead + whole_turn else 1.0

    def _judge(self, attempt: Attempt, standards: Standards) -> Turn:
        call = attempt.call
        sign, seen = judge(call, self.memory)
        treatment = standards.treatment(call.tool)
        if treatment == "never":
            sign = min(sign, Sign.NEW_CALL)
        elif treatment == "proof" and seen.same_arguments and call.arguments and not call.arguments.cut:
            sign = Sign.DUPLICATE
        elif self.observed:
            sign, self.memory.without_result = Sign.NEW_RESULT, 0
        elif sign > Sign.UNKNOWN and (call.waits() or self.resting):
            sign = Sign.WAITING
        return Turn(
            sign,
            call.tool,
            attempt.start,
            attempt.end,
            self.certainty,
            identical=seen.same_arguments and seen.exact_result,
            earlier_failures=seen.times if sign is Sign.SAME_FAILURE else 0,
            size=call.result.size if call.result else 0,
            masked_arguments=seen.same_arguments and not seen.exact_arguments,
            masked_result=(seen.same_result or seen.failure_with_new_id) and not seen.exact_result,
        )
