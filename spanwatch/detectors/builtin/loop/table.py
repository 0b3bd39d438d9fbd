"""The third step: counts the turns by the table, and says what the counts call for. The manual shows the table."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field

from spanwatch.common.figures import money
from spanwatch.detectors.base import BaseDetector
from spanwatch.detectors.builtin.loop.rows import FORBIDDEN, NEW, Mark, Row
from spanwatch.detectors.builtin.loop.signs import SIMILAR_CALL, Sign
from spanwatch.detectors.finding import Action, Finding
from spanwatch.detectors.wording import count
from spanwatch.spans.patterns import fits

Treatment = Literal["proof", "never"]
TOOLS = 100  # that one run teaches about


class LoopSettings(BaseDetector):
    notify_at: float = 3.0  # the points at which a run notifies
    steer_at: float = 4.0  # the points at which it gets a hint
    kill_at: Annotated[float, Field(gt=0)] = 15.0  # the stuck turns at which it is killed
    patience: Annotated[int, Field(ge=1)] = 500  # the repeats of any kind at which it is killed
    max_waste_usd: Annotated[float, Field(gt=0)] = 10.0  # repeats that cost this, and half of the run, kill
    habit_runs: Annotated[int, Field(ge=1)] = 50  # how many runs must use a tool before its habit counts
    polls: Annotated[int, Field(ge=1)] = 30  # the checks at which a wait notifies
    wait_seconds: Annotated[float, Field(ge=0)] = 1800.0  # the least time for which a run may wait
    tools: dict[str, Treatment] = {}  # by pattern: whether any repeat is a loop, or none is

    @classmethod
    def check_settings(cls) -> None:
        if not 0 < cls.notify_at <= cls.steer_at:
            raise ValueError("notify_at and steer_at must be above 0, and in that order")

    def treatment(self, tool: str) -> Treatment | None:
        """The tool's own entry in `tools`, or else that of the first pattern that it matches."""
        return self.tools.get(tool) or next((self.tools[each] for each in self.tools if fits(tool, each)), None)


class Habit(Struct, frozen=True, omit_defaults=True):
    """What runs are told of one agent's use of one tool."""

    runs: int = 0
    known: bool = False  # enough runs have used the tool
    usual: int = 0  # the most repeats in a good run, with nothing new between them
    never: bool = False  # good runs do not give it the same arguments twice
    leeway: int = 1  # the limits are this many times higher, because a kill was marked wrong


NO_HABIT = Habit()
Habits = Callable[[str], Habit]  # by tool


class Limit(NamedTuple):
    row: Row
    also: tuple[Row, ...]  # the other rows that it counts
    setting: str
    times: int
    standing: str  # for a finding
    turns: str  # for the manual

    def under(self, settings: LoopSettings) -> float:
        return self.times * float(getattr(settings, self.setting, 1))


TABLE = (
    Limit(Row.STUCK, (), "kill_at", 1, "has been stuck for {}",
          "The same failure. An identical result of 256 bytes or more, or from a search. "
          "A circle of handoffs in which nothing is said"),
    Limit(Row.PROBABLY_STUCK, (Row.STUCK,), "kill_at", 3, "has probably been stuck for {}",
          "As above, but the failure is known to be temporary, or the result has a status that spanwatch does not "
          "know. An identical short result from a tool that only reads"),
    Limit(Row.ANY_REPEAT, (Row.STUCK, Row.PROBABLY_STUCK), "patience", 1, "has done nothing new for {}",
          "Every other repeat, such as a robot's `ok`, a result with a fresh id, or an equal reply to an equal prompt"),
    Limit(Row.WAITING, (), "polls", 4, "has waited for {} with no change",
          "An identical check during a [wait](#waiting) that has lasted `wait_seconds`"),
    Limit(Row.FORBIDDEN, (), "", 3, 'has repeated a "proof" tool in {}',
          'A tool that you set to `"proof"` gets the same arguments again, at any time'),
)  # fmt: skip
LIMITS_OF = {row: [limit for limit in TABLE if row in (limit.row, *limit.also)] for row in Row}
PAID = (Row.STUCK, Row.PROBABLY_STUCK, Row.ANY_REPEAT)  # the rows whose cost counts against `max_waste_usd`
WASTED_SHARE = 0.5
LAST_WARNING = 0.8  # the share of a limit at which the agent gets a hint, whatever its habits

TURNS_FOR_A_POINT = 5  # a run that has done good work needs more points for an alert: one more for this many new turns
MOST_EXTRA_POINTS = 4
STEER_POLLS = 2  # times the `polls` setting
HARMFUL_CALLS = 3  # of an action that the agent never repeats: the second may be a retry


class Counts(Struct, array_like=True, gc=False):
    """Where a run stands after a turn. Its dicts are replaced, never changed."""

    # For the kill, since anything new.
    turns: dict[Row, int] = {}  # by the row of each limit
    waits: int = 0  # identical or not
    waiting_since: float = 0.0
    leeway: int = 1  # the greatest of any tool in these turns
    # For the alerts, since anything new that worked.
    points: float = 0.0
    repeats: dict[str, int] = {}  # by tool
    # In the whole run.
    good_turns: int = 0
    wasted_turns: int = 0
    wasted_usd: float = 0.0

    def after(self, mark: Mark, start: float, usd: float, habits: Habits) -> "Counts":
        now = replace(self)
        if mark.row is NEW:
            now.turns = {FORBIDDEN: self.turns[FORBIDDEN]} if FORBIDDEN in self.turns else {}
            now.waits, now.waiting_since, now.leeway = 0, 0.0, 1
        elif mark.row is not Row.UNCOUNTED:
            now._count(mark, start, usd)
            now.leeway = max(self.leeway, habits(mark.tool).leeway)
        if mark.sign <= SIMILAR_CALL:
            now.points, now.repeats = 0.0, {}
            now.good_turns += mark.sign is not SIMILAR_CALL
        elif mark.sign is not Sign.SECOND_LOOK:
            now._score(mark, habits(mark.tool))
        return now

    def _count(self, mark: Mark, start: float, usd: float) -> None:
        self.turns = self.turns | {limit.row: self.turns.get(limit.row, 0) + 1 for limit in LIMITS_OF[mark.row]}
        if mark.row in PAID:
            self.wasted_turns += 1
            self.wasted_usd += usd
        elif mark.row is Row.WAITING:
            self.waiting_since = self.waiting_since if self.waits else start
            self.waits += 1
            if not mark.identical:
                self.turns[Row.WAITING] = 0

    def _score(self, mark: Mark, habit: Habit) -> None:
        adds = mark.row is not Row.UNCOUNTED
        repeats = max(self.repeats.get(mark.tool, 0) + adds, mark.times)
        self.repeats = (self.repeats if len(self.repeats) < TOOLS else {}) | {mark.tool: repeats}
        if repeats > habit.usual:
            points = mark.sign.points
            self.points = max(self.points + points * adds, points * (mark.times - habit.usual))


def decide(counts: Counts, mark: Mark, end: float, total_usd: float, habit: Habit, settings: LoopSettings) -> Finding:
    """Its summary is only the grounds for a kill. The turn ended at `end`, when the run had cost `total_usd`."""
    action, grounds, urgent = _alert(counts, mark, habit, settings), "", mark.row is FORBIDDEN
    for limit in LIMITS_OF[mark.row]:
        turns, most = counts.turns.get(limit.row, 0), limit.under(settings) * counts.leeway
        seconds = settings.wait_seconds * counts.leeway if limit.row is Row.WAITING else 0
        standing = f"The run {limit.standing.format(count(turns, 'turn'))}, and the limit is {most:g}."
        if turns >= most and end - counts.waiting_since >= seconds:
            return Finding(standing, "kill", urgent=urgent)
        if turns >= min(LAST_WARNING * most, most - 1) and end - counts.waiting_since >= LAST_WARNING * seconds:
            action = "steer"
        grounds = grounds or standing
    most_usd = max(settings.max_waste_usd * counts.leeway, WASTED_SHARE * total_usd)
    share = min(counts.wasted_usd / most_usd, counts.wasted_turns / (settings.kill_at * counts.leeway))
    if mark.row in PAID and share >= LAST_WARNING:
        action = "kill" if share >= 1 else "steer"
        grounds = f"Its {counts.wasted_turns} repeats have cost {money(counts.wasted_usd)} of {money(total_usd)}."
    return Finding(grounds, action, urgent=urgent)


def decide_duplicate(duplicate: Mark, habit: Habit) -> Finding:
    urgent = habit.never and duplicate.times >= HARMFUL_CALLS
    action: Action = "notify" if urgent else "record"
    if duplicate.sign is Sign.COPIES and duplicate.times > habit.usual + 1:
        action = "steer"
    return Finding("This agent's good runs never repeat it." if urgent else "", action, urgent=urgent)


def _alert(counts: Counts, mark: Mark, habit: Habit, settings: LoopSettings) -> Action:
    if mark.row is FORBIDDEN:
        return "notify"
    if counts.repeats.get(mark.tool, 0) <= habit.usual or mark.sign is Sign.SECOND_LOOK:
        return "record"
    extra = min(counts.good_turns // TURNS_FOR_A_POINT, MOST_EXTRA_POINTS)
    level, notify_at, steer_at = round(counts.points, 2) - extra, settings.notify_at, settings.steer_at
    if mark.row is Row.WAITING:
        level, notify_at, steer_at = counts.waits, settings.polls, STEER_POLLS * settings.polls
    if level >= steer_at and mark.sign.remedy[1]:
        return "steer"
    return "notify" if level >= notify_at else "record"
