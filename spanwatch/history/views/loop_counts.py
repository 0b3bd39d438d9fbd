"""What the loop detector makes of each turn of a stored run."""

from msgspec import Struct

from spanwatch.detectors.builtin.loop.rows import Row
from spanwatch.detectors.builtin.loop.table import Habit, LoopSettings
from spanwatch.detectors.builtin.loop.turns import Course, event_of
from spanwatch.protocol.step import Step


class LoopCount(Struct):
    row: str  # of the detector's table, or "new" or "uncounted"
    count: int  # the turns of that row since anything new


def loop_counts(steps: list[Step], duplicates: set[str], settings: LoopSettings) -> dict[str, LoopCount]:
    """By the last span of each turn. Habits change no row and no count, so none are needed."""

    def no_habit(tool: str) -> Habit:
        return Habit()

    course, counts = Course(), dict[str, LoopCount]()
    last_turn, last_span = None, ""
    for step in sorted(steps, key=lambda step: step.end):
        event = event_of(step, again=step.span_id in duplicates)
        if event and (turn := course.add(event, settings, no_habit)):
            if turn is last_turn and not event.call and not (event.dialogue and event.dialogue.exchanges):
                continue  # it has only ended
            if turn is last_turn or (last_turn and not last_turn.calls and turn.before is last_turn.before):
                del counts[last_span]  # the turn has gained a call
            row, now = turn.mark.row, turn.counts(no_habit)
            counts[step.span_id] = LoopCount(row.label, now.waits if row is Row.WAITING else now.turns.get(row, 0))
            last_turn, last_span = turn, step.span_id
    return counts
