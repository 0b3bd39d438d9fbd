"""A tool or a model that fails across runs."""

from typing import Annotated, Any

from pydantic import Field

from spanwatch.detectors.base import Detector, FleetDetector, state
from spanwatch.detectors.builtin.drift import UNHEARD, Alarm, Proportion
from spanwatch.detectors.finding import Finding
from spanwatch.detectors.run import Fleet, Run
from spanwatch.spans.step import Step

EXCESS = 6.0  # failures beyond what the ceiling allows, at which it fires
FAILURES_A_RUN = 3  # of one tool: after these, the run has no more say
MAX_TOOLS = 64


class FailureRate(FleetDetector):
    """One instance for each agent and tool or model."""

    resolve_after = UNHEARD

    ceiling: Annotated[float, Field(gt=0, le=1)] = 0.5

    rate: Proportion = state(Proportion(Alarm()))
    excess: Alarm = state(Alarm())
    last_failure: float = state(0.0)
    since: float = state(0.0)  # when the evidence began to gather

    def on_report(self, fleet: Fleet, value: Any) -> Finding | None:
        rate, rise, excess = self.rate, self.rate.alarm, self.excess
        failed = bool(value)
        if not (failed or rise.level or excess.level):
            rate.samples += 1
            return None
        was_firing = rise.firing or excess.firing
        if was_firing and fleet.now - self.last_failure > self.resolve_after:
            rise.clear()
            excess.clear()
        if not (rise.level or excess.level):
            self.since = fleet.now
        span_id, error_type, repeat = value or ("", "", False)
        rate.add(failed, repeat)
        if not repeat:
            excess.add(failed, failed - self.ceiling, EXCESS)
        if failed:
            self.last_failure = fleet.now
        if rise.firing or excess.firing:
            return self._outage(fleet.subject, span_id, error_type) if failed else None
        if was_firing:
            name = fleet.subject
            return Finding(f"{name} no longer fails more than usual.", subject=name, tool=name, resolved=True)
        return None

    def _outage(self, name: str, span_id: str, error_type: str) -> Finding:
        if self.rate.alarm.firing:
            alarm, norm = self.rate.alarm, f"against a usual {self.rate.usual:.0%}"
        else:
            alarm, norm = self.excess, f"and its ceiling is {self.ceiling:.0%}"
        return Finding(
            f"{name} failed {alarm.total:.0f} of its last {alarm.samples} calls across runs "
            f"({alarm.mean:.0%}), {norm}.",
            subject=name,
            tool=name,
            advice="Check the service behind it, its credentials and quota, and what was deployed last.",
            evidence={
                "failures": int(alarm.total),
                "calls": alarm.samples,
                "rate": round(alarm.mean, 4),
                "usual_rate": round(self.rate.usual, 4),
                "ceiling": self.ceiling,
                "last_error_type": error_type or None,
            },
            span_ids=[span_id],
            since=self.since,
        )


class ToolFailureRate(Detector):
    """Passes calls on to the fleet, but not all: failures cluster inside runs, and one stuck run is no outage."""

    kinds = ("model", "embedding", "tool", "retrieval")
    companions = (FailureRate,)

    failures: dict[str, int] | None = state(None)  # by name; negative while the latest call is a failure

    def on_step(self, run: Run, step: Step) -> Finding | None:
        if step.paused or step.killed:
            return None
        if self.failures is None:
            if not step.failed:
                run.report(FailureRate, step.name, 0)
                return None
            self.failures = {}
        failures = self.failures.get(step.name, 0)
        if failures < 0:  # a retry says more about the run than about the tool
            if not step.failed:
                self.failures[step.name] = -failures
        elif failures < FAILURES_A_RUN:
            if not step.failed:
                run.report(FailureRate, step.name, 0)
            elif failures or len(self.failures) < MAX_TOOLS:
                self.failures[step.name] = -failures - 1
                run.report(FailureRate, step.name, (step.span_id, step.error_type, failures > 0))
        return None
