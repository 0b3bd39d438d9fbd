"""One agent's turns, summed into a single level: stale turns raise it, and progress lowers it."""

from msgspec import Struct

from spanwatch.detectors.loop_calls import (
    HUNCH,
    MISS,
    PROGRESS,
    REFUSAL,
    REREAD,
    SETBACK,
    WAIT,
    WORK,
    Attempt,
    judge,
)

CREDIT = 0.2  # what a good turn earns
MOST_CREDIT = 4.0
FORGIVEN = 3.0  # of the stale turns just before progress: they led somewhere
WEAK = 0.6  # a stale turn that may have an innocent cause
MOST_SETBACK = 2.0  # a changing error is no loop, but it leaves less benefit of the doubt

OVERLAP_SECONDS = 0.002  # some exporters round to milliseconds
THINKING_SECONDS = 0.5  # a model call fits in such a gap, even if its span has not come
PAUSE_SECONDS = 60.0
EVIDENCE = 5


def same_turn(one: Attempt, other: Attempt) -> bool:
    """One model call asked for both. Frameworks run such calls at once, or one straight after another."""
    gap = max(other.start - one.end, one.start - other.end)
    return gap < -OVERLAP_SECONDS or (0 < one.model_calls == other.model_calls and gap < THINKING_SECONDS)


class Standing(Struct, array_like=True, gc=False):
    """Where an agent stands after a turn."""

    verdict: int = WORK
    level: float = 0.0
    owed: float = 0.0  # the part of the level since the last progress
    firm: bool = False  # only a new result forgives it: other work has not changed what came back
    stale: int = 0  # turns, since the level was last at zero
    polls: int = 0  # since the last progress


class Track(Struct, array_like=True, gc=False):
    last: Attempt
    seen: bytearray
    before: Standing
    now: Standing
    turns: int = 0
    calls: int = 0  # in this turn
    earlier_calls: int = 0  # in the one before
    latest: float = 0.0
    late: bool = False  # this turn came after a later one, so what lay between them is unknown
    prompted: bool = False  # the model spoke between the turns, as it does to a user who asks again
    resting: bool = False  # this turn follows a wait
    steered: int = 0  # the turn of a steer, unless there was progress after it
    waiting_since: float = 0.0
    span_ids: list[str] = []  # of the latest stale turns

    def add(self, call: Attempt, ceiling: float) -> None:
        last = self.last
        verdict = judge(call, last, self.seen)
        if self.turns and same_turn(last, call):
            self.calls += 1
            verdict = min(verdict, self.now.verdict)
        else:
            if self.now.verdict == PROGRESS:
                self.steered = 0
            self.turns += 1
            self.earlier_calls, self.calls = self.calls, 1
            self.before = self.now
            self.late = call.end < self.latest
            self.prompted = call.model_calls - last.model_calls > 1
            self.resting = verdict >= HUNCH and (last.waits or call.start - last.end >= PAUSE_SECONDS)
        if call.end > self.latest:
            self.latest = call.end
        self.last = call
        if verdict >= HUNCH and (self.resting or call.waits):
            verdict = WAIT
        self.now = self._recover(verdict) if verdict <= WORK else self._slip(verdict, call, last, ceiling)

    def _recover(self, verdict: int) -> Standing:
        before = self.before
        level, owed = before.level, before.owed
        # The first turn earns nothing, because a loop's first call is new too.
        if self.turns > 1 and (verdict == PROGRESS or not before.firm):
            level, owed = level - CREDIT - (owed and min(owed, FORGIVEN)), 0.0
            if level < -MOST_CREDIT:
                level = -MOST_CREDIT
        stale = before.stale if level > 0 or owed else 0
        return Standing(verdict, level, owed, before.firm and owed > 0, stale, before.polls if verdict else 0)

    def _slip(self, verdict: int, call: Attempt, last: Attempt, ceiling: float) -> Standing:
        before = self.before
        if self.calls == 1 and verdict != SETBACK:
            self.span_ids = (
                [*self.span_ids[1 - EVIDENCE :], call.span_id] if before.stale or before.polls else [call.span_id]
            )
        if verdict == WAIT:
            if not before.polls:
                self.waiting_since = call.start
            return Standing(WAIT, before.level, before.owed, before.firm, before.stale, before.polls + 1)
        if verdict == SETBACK:
            weight, ceiling = 1.0, MOST_SETBACK
        elif verdict <= MISS or self.late or self.prompted:
            weight = WEAK
        elif verdict >= REFUSAL and (before.verdict >= MISS or (not call.failed and call.arguments == last.arguments)):
            weight = 2.0  # nothing has happened since that could have changed the answer
        else:
            weight = 1.0
        weight = max(0.0, min(weight, ceiling - before.level))
        firm, stale = before.firm or verdict == REREAD, before.stale + (verdict != SETBACK)
        return Standing(verdict, round(before.level + weight, 2), before.owed + weight, firm, stale, before.polls)
