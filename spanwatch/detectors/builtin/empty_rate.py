"""A tool that has started to return nothing."""

from typing import Any

from spanwatch.detectors.base import FleetDetector, state
from spanwatch.detectors.builtin.drift import UNHEARD, Alarm, Proportion
from spanwatch.detectors.finding import Finding
from spanwatch.detectors.run import Fleet

SILENT_AFTER = 30  # runs in which a tool never returned anything, after which it counts as an action


class EmptyRate(FleetDetector):
    """One instance for each agent and tool. A sample is a run, and says whether the tool gave it nothing at all."""

    resolve_after = UNHEARD

    rate: Proportion = state(Proportion(Alarm()))
    silent_runs: int | None = state(0)  # None once the tool has returned something
    since: float = state(0.0)  # when the evidence began to gather

    def on_report(self, fleet: Fleet, value: Any) -> Finding | None:
        if self.silent_runs is not None:
            self._learn_silence(fleet, value)
        alarm, name = self.rate.alarm, fleet.subject
        was_firing = alarm.firing
        if value and not alarm.level:
            self.since = fleet.now
        self.rate.add(value)
        if was_firing and not alarm.firing:
            return Finding(f"{name} is no longer empty more often than usual.", subject=name, tool=name, resolved=True)
        if not (alarm.firing and value):
            return None
        return Finding(
            f"{name} returned nothing in {alarm.total:.0f} of the last {alarm.samples} runs that used it "
            f"({alarm.mean:.0%}), against a usual {self.rate.usual:.0%}.",
            subject=name,
            tool=name,
            advice="Check its index or data source, its permissions, and whether its arguments have changed.",
            evidence={"empty": int(alarm.total), "runs": alarm.samples, "usual_rate": round(self.rate.usual, 4)},
            since=self.since,
        )

    def _learn_silence(self, fleet: Fleet, empty: bool) -> None:
        runs = self.silent_runs or 0
        self.silent_runs = runs + 1 if empty else None
        if empty and runs + 1 == SILENT_AFTER:
            fleet.publish(True)
        elif not empty and runs >= SILENT_AFTER:
            fleet.publish(False)
