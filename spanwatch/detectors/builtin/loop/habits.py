"""Learns, with no labels, how far an agent's finished runs repeat each tool."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from spanwatch.detectors import Fleet, FleetDetector, Run, Verdict, state
from spanwatch.detectors.builtin.loop.settings import LoopSettings
from spanwatch.detectors.builtin.peak import Peak
from spanwatch.detectors.wording import count

FAR_FACTOR, FAR_MARGIN = 2, 8  # "far beyond" is twice the usual repeats, and 8 more
KILLS_BEFORE_TRIAL = 3
ANNOUNCE_RUNS = 10  # each announcement is a Kafka record, so the count of runs moves in these steps
VERDICTS = 50


def far_beyond(repeats: int) -> int:
    return FAR_FACTOR * repeats + FAR_MARGIN


class Habit(Struct, frozen=True, omit_defaults=True):
    """What runs are told of one agent's use of one tool."""

    runs: int = 0
    known: bool = False  # enough runs have used the tool
    usual: int = 0  # the most repeats, with nothing new between them, in a run that finished
    trial: bool = False  # its kills kept coming, so runs may go on until one shows how it ends
    wrong_kills: dict[str, int] = {}  # by pattern: the most repeats at a kill that a person marked wrong

    @classmethod
    def of(cls, run: Run, tool: str) -> "Habit":
        return msgspec.convert(run.published(LoopHabits, tool) or {}, cls)

    @property
    def normal(self) -> int:
        """Repeats up to this many alert no one."""
        wrong = max(map(far_beyond, self.wrong_kills.values()), default=0)
        return max(self.usual if self.known else 0, wrong)

    @property
    def limit(self) -> int:
        """No repeat that lacks proof is killed before this many."""
        return far_beyond(max(self.usual, self.normal))

    @property
    def may_kill(self) -> bool:
        return self.known and not self.trial and not self.wrong_kills


class LoopHabits(LoopSettings, FleetDetector):
    """One instance for each agent and tool. Runs report the most repeats that they made, or a kill."""

    forget_after = 400 * 86400.0  # a person's verdict must outlast a tool's quiet season

    peak: Peak = state(Peak())
    kills: int = state(0)  # by this habit, since the last trial
    wrong_kills: dict[str, tuple[str, int]] = state({})  # by finding: its pattern and repeats
    announced: Habit = state(Habit())

    def on_report(self, fleet: Fleet, value: Any) -> None:
        repeats, ending = value
        on_trial = self.kills >= KILLS_BEFORE_TRIAL
        if ending == "killed by habit":
            self.kills += 1
        elif on_trial and repeats >= self.announced.limit:
            self.kills = 0  # this run was the trial, however it ended
        if ending == "finished":
            self.peak.add(repeats)
        self._announce(fleet)

    def on_verdict(self, fleet: Fleet, verdict: Verdict) -> None:
        pattern, repeats = verdict.evidence.get("pattern"), verdict.evidence.get("repeats", 0)
        self.wrong_kills.pop(verdict.finding_id, None)
        if not verdict.right and verdict.action == "kill" and isinstance(pattern, str) and isinstance(repeats, int):
            self.wrong_kills[verdict.finding_id] = pattern, repeats
            if len(self.wrong_kills) > VERDICTS:
                del self.wrong_kills[next(iter(self.wrong_kills))]
        self._announce(fleet)

    def _announce(self, fleet: Fleet) -> None:
        runs = self.peak.runs
        known = runs >= self.habit_runs
        habit = Habit(
            runs=self.habit_runs if known else runs - runs % ANNOUNCE_RUNS,
            known=known,
            usual=self.peak.highest,
            trial=self.kills >= KILLS_BEFORE_TRIAL,
            wrong_kills=dict(sorted(self.wrong_kills.values())) if self.wrong_kills else {},
        )
        if habit != self.announced:
            self.announced = habit
            fleet.publish(habit)

    @classmethod
    def explain(cls, subject: str, published: Any) -> str:
        return " ".join(_sentences(subject, msgspec.convert(published, Habit), cls.habit_runs))


def _sentences(tool: str, habit: Habit, needed: int) -> Iterator[str]:
    if not habit.known:
        yield f"The habit for {tool} needs up to {count(needed - habit.runs, 'more run')}."
    elif habit.usual:
        yield f"Finished runs repeat {tool} at most {count(habit.usual, 'time')}."
    else:
        yield f"Finished runs never repeat {tool}."
    if habit.wrong_kills:
        yield f"A kill was marked wrong, so {count(habit.normal, 'repeat')} are normal, and this habit kills no run."
    elif habit.trial:
        yield "Kills kept coming, so the next run that goes far beyond this may finish."
    elif habit.known:
        yield f"A run is killed at {count(habit.limit, 'repeat')}."
