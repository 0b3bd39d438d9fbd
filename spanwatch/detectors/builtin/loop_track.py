"""One agent's turns, summed into a single level: stale turns raise it, and progress lowers it."""

from msgspec import Struct

from spanwatch.detectors.builtin.loop_calls import (
    HUNCH,
    MISS,
    MOVE,
    PROGRESS,
    REREAD,
    SETBACK,
    WAIT,
    WORK,
    ToolCall,
    judge,
)

CREDIT = 0.2  # what a good turn earns
MOST_CREDIT = 4.0
FORGIVEN = 3.0  # of the stale turns just before progress: they led somewhere
WEAK = 0.6  # a stale turn that may have an innocent cause
FAINT = 0.2  # one before which spans seem to be missing
STRIDE = 0.4  # a repeated scroll, key or click
MOST_SETBACK = 2.0  # a changing error is no loop, but a run with no credit gets less benefit of the doubt

OVERLAP_SECONDS = 0.002  # some exporters round to milliseconds
THINKING_SECONDS = 0.5  # a model call fits in such a gap, even if its span has not come
HOLE_SECONDS = 0.25
PAUSE_SECONDS = 60.0
EVIDENCE = 5


class Attempt(Struct, array_like=True, gc=False):
    """A call in its place in the run."""

    call: ToolCall
    span_id: str
    start: float
    end: float
    opened: float  # the start of the widest span that wraps it
    models: int  # the run's model calls before it
    thought: float  # and the seconds that they took


def same_turn(one: Attempt, other: Attempt) -> bool:
    """One model call asked for both. Frameworks run such calls at once, or one straight after another."""
    if other.opened < one.end - OVERLAP_SECONDS and one.opened < other.end - OVERLAP_SECONDS:
        return True
    return 0 < one.models == other.models and -OVERLAP_SECONDS <= other.start - one.end < THINKING_SECONDS


class Standing(Struct, array_like=True, gc=False):
    """Where an agent stands after a turn."""

    verdict: int = WORK
    level: float = 0.0
    owed: float = 0.0  # the part of the level since the last progress
    firm: bool = False  # only a new result forgives it: other work has not changed what came back
    stale: int = 0  # turns, since the level was last at zero
    polls: int = 0  # since the last new call or result


def _idle(before: Standing, call: ToolCall, last: ToolCall) -> bool:
    """Nothing has happened that could have changed the answer. A failure is worth two more tries even so."""
    if call.failed:
        return before.verdict >= MOVE and before.stale > 1
    return before.verdict >= MOVE or call.arguments == last.arguments


class Track(Struct, array_like=True, gc=False):
    last: Attempt
    seen: bytearray
    before: Standing
    now: Standing
    turns: int = 0
    calls: int = 0  # in this turn
    earlier_calls: int = 0  # in the one before
    trust: float = 1.0  # below 1, the most that this turn can weigh
    overhead: float = 1e9  # the least time between two turns that no span accounts for
    resting: bool = False  # this turn follows a wait
    steered: int = 0  # the turn of a steer, unless there was progress after it
    waiting_since: float = 0.0
    span_ids: list[str] = []  # of the latest stale turns

    def add(self, attempt: Attempt, ceiling: float) -> None:
        last, self.last = self.last, attempt
        verdict = judge(attempt.call, last.call, self.seen)
        if self.turns and same_turn(last, attempt):
            self.calls += 1
            verdict = min(verdict, self.now.verdict)
        else:
            if self.now.verdict == PROGRESS:
                self.steered = 0
            self.trust = self._trust(last, attempt) if self.turns else 1.0
            self.turns += 1
            self.earlier_calls, self.calls = self.calls, 1
            self.before = self.now
            self.resting = verdict >= HUNCH and (last.call.waits() or attempt.start - last.end >= PAUSE_SECONDS)
        if verdict >= HUNCH and (self.resting or attempt.call.waits()):
            verdict = WAIT
        self.now = self._recover(verdict) if verdict <= WORK else self._slip(verdict, attempt, last.call, ceiling)

    def _trust(self, last: Attempt, attempt: Attempt) -> float:
        """One model call lies between two turns, and little else. Otherwise spans are missing, or a user spoke."""
        models, gap = attempt.models - last.models, attempt.start - last.end
        if attempt.end < last.end:
            return WEAK  # it came too late to be put in its place
        hole = gap - (attempt.thought - last.thought)
        if hole < self.overhead:
            self.overhead = hole if hole > 0 else 0.0
        if models > 1:
            return FAINT if hole >= HOLE_SECONDS else WEAK
        if not models and attempt.models:
            return FAINT
        return WEAK if hole >= self.overhead + HOLE_SECONDS else 1.0

    def _recover(self, verdict: int) -> Standing:
        before = self.before
        level, owed = before.level, before.owed
        if owed and (verdict == PROGRESS or not before.firm):
            level, owed = level - min(owed, FORGIVEN), 0.0
        # A loop's first call is new too, and so is each edit between two runs of a failing test.
        if level > -MOST_CREDIT and self.turns > 1 and (verdict == PROGRESS or before.verdict != REREAD):
            level = round(level - CREDIT, 1)
        stale = before.stale if level > 0 or owed else 0
        return Standing(verdict, level, owed, before.firm and owed > 0, stale)

    def _slip(self, verdict: int, attempt: Attempt, last: ToolCall, ceiling: float) -> Standing:
        before, call = self.before, attempt.call
        if self.calls == 1 and verdict != SETBACK:
            earlier = self.span_ids[1 - EVIDENCE :] if before.stale or before.polls else []
            self.span_ids = [*earlier, attempt.span_id]
        if verdict == WAIT:
            if not before.polls:
                self.waiting_since = attempt.start
            return Standing(WAIT, before.level, before.owed, before.firm, before.stale, before.polls + 1)
        if verdict == SETBACK:
            weight, ceiling = float(before.level >= 0), MOST_SETBACK
        elif verdict <= MISS or self.trust < 1:
            weight = min(STRIDE if verdict == MOVE else WEAK, self.trust)
        elif verdict == REREAD and _idle(before, call, last):
            weight = 2.0
        else:
            weight = 1.0
        weight = max(0.0, min(weight, ceiling - before.level))
        firm, stale = before.firm or verdict == REREAD, before.stale + (verdict != SETBACK)
        return Standing(verdict, round(before.level + weight, 1), before.owed + weight, firm, stale, before.polls)
