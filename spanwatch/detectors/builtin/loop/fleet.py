"""What the loop detector learns across runs: how good runs repeat each tool, and jobs that fail again and again."""

from typing import Any

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from spanwatch.content.results.repeats import essence, result_essence
from spanwatch.detectors import Finding, Fleet, FleetDetector, Run, Verdict, state
from spanwatch.detectors.base import DAY, HOUR
from spanwatch.detectors.builtin.loop.signs import exemption
from spanwatch.detectors.builtin.loop.table import NO_HABIT, Habit, LoopSettings
from spanwatch.detectors.invocation import Invocation
from spanwatch.detectors.usual import BLOCK_RUNS, Peak
from spanwatch.detectors.wording import count

EXCEPTIONS = 3  # it takes this many recent runs to make a habit of repeating an action: one may be an accident
ANNOUNCE_RUNS = 10  # each announcement is a Kafka record, so the count of runs moves in these steps
VERDICTS = 50
REQUEUED_RUNS = 5


class WrongKill(Struct, array_like=True):
    pattern: str
    repeats: int
    leeway: int = 1  # under which it was made: ten kills at one limit double it once


class LoopHabits(LoopSettings, FleetDetector):
    """One instance for each agent and tool. A run reports its most repeats, and whether it repeated any arguments."""

    forget_after = 400 * DAY  # a person's verdict must outlast a tool's quiet season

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
            facts = [verdict.evidence.get(name, 1) for name in WrongKill.__struct_fields__]
            self.wrong_kills[verdict.finding_id] = msgspec.convert(facts, WrongKill)
            self.wrong_kills = dict(list(self.wrong_kills.items())[-VERDICTS:])
        self._announce(fleet)

    def _announce(self, fleet: Fleet) -> None:
        if (habit := self._habit()) != self.announced:
            self.announced = habit
            fleet.publish(habit)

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


def habit_of(run: Run, tool: str) -> Habit:
    return msgspec.convert(published, Habit) if (published := run.published(LoopHabits, tool)) else NO_HABIT


class LoopRequeue(FleetDetector):
    """One instance for each session and failure. The runs are over when it hears of them, so it only notifies."""

    resolve_after = 2 * HOUR
    forget_after = 6 * HOUR

    runs: int = state(0)

    def on_report(self, fleet: Fleet, value: Any) -> Finding | None:
        self.runs += 1
        if self.runs < REQUEUED_RUNS:
            return None
        return Finding(
            f"{count(self.runs, 'run')} of one session ended on the same call to {value}, and it failed each time.",
            subject=value,
            advice=f"Find what starts the job again, and limit its retries. {exemption(value)}",
            evidence={"pattern": "requeued_job", "runs": self.runs},
            tool=value,
        )


def report_failure(run: Run, calls: list[Invocation], settings: LoopSettings) -> None:
    """Tell of the run's last failure that the same tool did not make good, or of its last call if the run failed."""
    last_of_each_tool = {call.tool: call for call in calls}.values()
    failed = [call for call in last_of_each_tool if call.failed]
    suspects = calls if run.failed and not failed else failed
    if not suspects:
        return
    call = suspects[-1]
    if call.arguments and not call.arguments.cut and settings.treatment(call.tool) != "never":
        result = call.result and result_essence(call.result)
        job = run.dimensions["session"], call.tool, essence(call.arguments), result
        # A digest, so that erasing the session leaves nothing of it here.
        run.report(LoopRequeue, xxh3_64_hexdigest(repr(job).encode()), call.tool)
