"""Learns, with no labels, how an agent's good runs repeat each tool. That moves alerts, and never a kill."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from spanwatch.detectors import Fleet, FleetDetector, Run, Verdict, state
from spanwatch.detectors.builtin.loop.settings import LoopSettings
from spanwatch.detectors.builtin.peak import BLOCK_RUNS, Peak
from spanwatch.detectors.wording import count

TOOLS = 100  # that one run teaches about
EXCEPTIONS = 3  # it takes this many recent runs to make a habit of repeating an action: one may be an accident
ANNOUNCE_RUNS = 10  # each announcement is a Kafka record, so the count of runs moves in these steps
VERDICTS = 50


class Habit(Struct, frozen=True, omit_defaults=True):
    """What runs are told of one agent's use of one tool."""

    runs: int = 0
    known: bool = False  # enough runs have used the tool
    usual: int = 0  # the most repeats in a good run, with nothing new between them
    never: bool = False  # good runs do not give it the same arguments twice
    leeway: int = 1  # the limits are this many times higher, because a kill was marked wrong

    @classmethod
    def of(cls, run: Run, tool: str) -> "Habit":
        return msgspec.convert(run.published(LoopHabits, tool) or {}, cls)


Habits = Callable[[str], Habit]  # by tool


class WrongKill(Struct, array_like=True):
    pattern: str
    repeats: int
    leeway: int = 1  # under which it was made: ten kills at one limit double it once


class LoopHabits(LoopSettings, FleetDetector):
    """One instance for each agent and tool. A run reports its most repeats, and whether it repeated any arguments."""

    forget_after = 400 * 86400.0  # a person's verdict must outlast a tool's quiet season

    peak: Peak = state(Peak())
    watched: int = state(0)  # runs that told whether they repeated any arguments
    duplicators: list[int] = state([])  # the numbers of the latest that did
    wrong_kills: dict[str, WrongKill] = state({})  # by finding
    announced: Habit = state(Habit())

    def on_report(self, fleet: Fleet, value: Any) -> None:
        repeats, duplicated = value
        self.peak.add(repeats)
        self.watched += 1
        if duplicated is True:
            self.duplicators = [*self.duplicators[1 - EXCEPTIONS :], self.watched]
        self._announce(fleet)

    def on_verdict(self, fleet: Fleet, verdict: Verdict) -> None:
        self.wrong_kills.pop(verdict.finding_id, None)
        if not verdict.right and verdict.action == "kill":
            self.wrong_kills[verdict.finding_id] = msgspec.convert(
                [verdict.evidence.get(name, 1) for name in WrongKill.__struct_fields__], WrongKill
            )
            self.wrong_kills = dict(list(self.wrong_kills.items())[-VERDICTS:])
        self._announce(fleet)

    def _announce(self, fleet: Fleet) -> None:
        if (habit := self._habit()) != self.announced:
            self.announced = habit
            fleet.publish(habit)

    def _published_at_restore(self, saved: Any) -> Any:
        return saved and msgspec.to_builtins(self._habit())

    def _habit(self) -> Habit:
        runs = self.peak.runs
        leeway = 2 * max(kill.leeway for kill in self.wrong_kills.values()) if self.wrong_kills else 1
        if runs < self.habit_runs:
            return Habit(runs - runs % ANNOUNCE_RUNS, leeway=leeway)
        repeats_it = len(self.duplicators) == EXCEPTIONS and self.watched - self.duplicators[0] < 2 * BLOCK_RUNS
        never = self.watched >= self.habit_runs and not repeats_it
        return Habit(self.habit_runs, True, self.peak.highest, never, leeway)

    @classmethod
    def explain(cls, subject: str, published: Any) -> str:
        habit = msgspec.convert(published, Habit)
        learned = f"Good runs repeat {subject} at most {count(habit.usual, 'time')}."
        if not habit.known:
            learned = f"The habit for {subject} needs up to {count(cls.habit_runs - habit.runs, 'more run')}."
        elif not habit.usual:
            learned = f"Good runs never repeat {subject}."
        wrong = f" A kill was marked wrong, so its limits are {habit.leeway} times as high."
        return learned + wrong if habit.leeway > 1 else learned
