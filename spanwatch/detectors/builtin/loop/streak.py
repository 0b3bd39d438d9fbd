"""Adds up the turns since anything was new, and decides what they call for."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from spanwatch.detectors.builtin.loop.habits import Habit
from spanwatch.detectors.builtin.loop.settings import LoopSettings
from spanwatch.detectors.builtin.loop.signs import Sign
from spanwatch.detectors.finding import Action

Ground = Literal["", "proof", "habit", "patience", "wait", "setting"]

TURNS_FOR_A_POINT = 5  # a run that has done good work needs more points: one more for this many new turns
MOST_EXTRA_POINTS = 4
LEAST_POINTS = 0.2  # for a repeat before which spans seem to be missing
STEER_POLLS, KILL_POLLS = 2, 4  # times the `polls` setting
_POINTS = {
    Sign.LONG_RESULT: 2.0,
    Sign.SAME_MISS: 0.5,
    Sign.SAME_ANSWER: 0.5,
    Sign.UNKNOWN: 0.5,
    Sign.SAME_STATUS: 1 / 3,
}
_DUPLICATES: tuple[Action, ...] = ("notify", "steer", "kill")


class Turn(Struct, array_like=True, gc=False):
    """What a turn shows, by its best call."""

    sign: Sign
    tool: str
    start: float
    end: float
    certainty: float = 1.0  # below 1 when something that we cannot see may have happened before it
    identical: bool = True  # no argument and no exact result in it was new
    earlier_failures: int = 0  # the same failure of the same call, since the last new result
    size: int = 0  # of its result
    masked_arguments: bool = False  # they count as known, but only because a part is ignored
    masked_result: bool = False


class Streak(Struct, array_like=True, gc=False):
    """Where an agent stands after a turn."""

    sign: Sign = Sign.NEW_CALL  # of that turn
    new_turns: int = 0  # in the whole run, as are the next two
    duplicates: int = 0
    steered: bool = False
    points: float = 0.0  # towards a notification and a steer
    proof: float = 0.0  # towards a kill
    repeats: dict[str, int] = {}  # by tool
    identical: int = 0  # the latest turns, in which no argument and no exact result was new
    polls: int = 0
    waiting_since: float = 0.0
    excuse: Habit | None = None  # that of a tool in it with a kill marked wrong: it covers the tools in turn with it
    action: Action | None = None
    ground: Ground = ""  # for a kill

    def after_news(self, sign: Sign) -> "Streak":
        return Streak(sign, self.new_turns + 1, self.duplicates, self.steered)

    def after_repeat(self, turn: Turn, habit: Habit, settings: LoopSettings) -> "Streak":
        sign = turn.sign
        now = replace(self, sign=sign, identical=self.identical + 1 if turn.identical else 0, action=None, ground="")
        if sign is Sign.SECOND_LOOK:
            return now
        if habit.wrong_kills:
            now.excuse = habit
        habit = now.excuse or habit
        now.repeats = self.repeats | {turn.tool: self.repeats.get(turn.tool, 0) + 1}
        if sign in (Sign.WAITING, Sign.SAME_STATUS):
            now._wait(turn, habit, settings)
        elif sign is Sign.DUPLICATE:
            now._duplicate()
        elif sign.is_proof and sign.pattern not in habit.wrong_kills:
            now._prove(turn, self.sign, settings)
        else:
            now._doubt(turn, habit, settings)
        # The agent always gets a hint, and a turn to act on it.
        if now.action == "kill" and not self.steered:
            now.action = "steer"
        now.steered = self.steered or now.action == "steer"
        return now

    def _prove(self, turn: Turn, before: Sign, settings: LoopSettings) -> None:
        points = _POINTS.get(turn.sign, 1.0) * turn.certainty
        if before is Sign.NEW_FAILURE and turn.sign in (Sign.SAME_FAILURE, Sign.REFUSAL):
            points *= 2  # the first failure counts too
        self.proof += points
        if turn.certainty == 1:
            self.proof = max(self.proof, turn.earlier_failures)  # edits in between have fixed nothing
        self.points = max(self.points + points, self.proof)
        self._warn(settings)
        if self.proof >= settings.kill_at + self._extra_points():
            self.action, self.ground = "kill", "proof"
        elif self.identical - self.polls >= settings.patience:
            self.action, self.ground = "kill", "patience"

    def _doubt(self, turn: Turn, habit: Habit, settings: LoopSettings) -> None:
        repeats = self.repeats[turn.tool]
        if turn.sign.has_new_arguments or turn.sign.is_proof:
            self.proof = 0.0  # the agent has moved on, or a person has said that this is no proof
        if repeats <= habit.normal:
            return
        self._suspect(turn, settings)
        # In points too, so that turns which count for less get more room.
        far_beyond = repeats >= habit.limit and self.points >= habit.limit - habit.normal
        if turn.sign is Sign.UNKNOWN:
            self.action = self.action and "notify"
        elif habit.may_kill and not self.polls and far_beyond:
            self.action, self.ground = "kill", "habit"
        elif self.identical - self.polls >= settings.patience and repeats >= habit.limit:
            self.action, self.ground = "kill", "patience"

    def _wait(self, turn: Turn, habit: Habit, settings: LoopSettings) -> None:
        if not self.polls:
            self.waiting_since = turn.start
        self.polls += 1
        repeats = self.repeats[turn.tool]
        if repeats <= habit.normal:
            return
        if turn.sign is Sign.SAME_STATUS:
            self._suspect(turn, settings)
        if self.polls >= STEER_POLLS * settings.polls:
            self.action = "steer"
        elif self.polls >= settings.polls:
            self.action = self.action or "notify"
        long_enough = turn.end - self.waiting_since >= settings.wait_seconds
        often_enough = min(self.polls, self.identical) >= KILL_POLLS * settings.polls
        if long_enough and often_enough and (repeats >= habit.limit or not habit.normal):
            self.action, self.ground = "kill", "wait"

    def _duplicate(self) -> None:
        self.action, self.ground = _DUPLICATES[min(self.duplicates, len(_DUPLICATES) - 1)], "setting"
        self.duplicates += 1

    def _suspect(self, turn: Turn, settings: LoopSettings) -> None:
        self.points += min(_POINTS.get(turn.sign, 1.0), max(turn.certainty, LEAST_POINTS))
        self._warn(settings)

    def _warn(self, settings: LoopSettings) -> None:
        points = round(self.points, 2) - self._extra_points()
        if points >= settings.steer_at:
            self.action = "steer"
        elif points >= settings.notify_at:
            self.action = "notify"

    def _extra_points(self) -> int:
        return min(self.new_turns // TURNS_FOR_A_POINT, MOST_EXTRA_POINTS)
