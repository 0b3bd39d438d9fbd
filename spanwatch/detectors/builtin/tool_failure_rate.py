"""A tool or a model that fails across runs."""

from typing import Annotated

from pydantic import Field

from spanwatch.detectors import Detector, Finding, Fleet, Run, Step, state
from spanwatch.detectors.base import DAY
from spanwatch.detectors.outcome import failed
from spanwatch.detectors.trends import Change, Details, Reading, Sign, TrendDetector
from spanwatch.detectors.trends.samples import Tally

EXCESS = 6.0  # failures beyond what the ceiling allows, at which it fires
FORGIVEN_A_DAY = 3.0  # of those: a tool that a model misuses a few times a day is not down
FAILURES_A_RUN = 3  # of one tool: after these, the run has no more say
MAX_TOOLS = 64
CLUSTERS_KNOWN = 200  # calls, after which it is known whether failures come together in runs

FAILURES = Sign(
    name="failures",
    label="Failures of {subject}",
    title="{subject} is failing in {agent}",
    advice="Check the service behind it, its credentials and quota, and what was deployed last.",
    least=0.25,
    sample="call",
    outage=True,
)
_SUCCESS: list[Reading] = [(FAILURES, 0.0, 0.0)]

# 0 for a call that succeeded. For one that failed: its span, its error's class, and whether its run had one before.
CallReport = int | tuple[str, str, bool]


class FailureRate(TrendDetector):
    """One instance for each agent and tool or model."""

    version = 2
    signs = {FAILURES.name: FAILURES}

    ceiling: Annotated[float, Field(gt=0, le=1)] = 0.5  # a failure rate above this is not normal

    failures: int = state(0)
    repeats: int = state(0)  # failures in a run that had one before
    span_id: str = state("")
    excess: float = state(0.0)  # failures beyond the ceiling
    counted_at: float = state(0.0)
    accepted: bool = state(False)  # a rate above the ceiling has become the new normal
    stuck: Tally | None = state(None)  # the calls since that was zero

    def on_report(self, fleet: Fleet, value: CallReport | bool) -> list[Finding] | None:
        """A run that has had a failure says at its end, with a boolean, whether it never got past that."""
        if isinstance(value, bool):
            return self._against_ceiling(fleet, value)
        if isinstance(value, int):
            if self.excess:
                self._against_ceiling(fleet, False)
            return self.watch(fleet, _SUCCESS, fleet.versions)
        self.span_id, error, repeat = value
        self.note_error(error)
        weight = self._independence() if repeat else 1.0
        if not self.monitor.is_uneasy(FAILURES):  # an outage repeats, too
            self.failures, self.repeats = self.failures + 1, self.repeats + repeat
        return self.watch(fleet, [(FAILURES, 1, 1)], fleet.versions, weight)

    def _independence(self) -> float:
        """A run's further failures are news only as far as history shows that they do not cluster inside runs."""
        return max(0.0, 1 - 3 * self.repeats / (self.failures + 1)) * min(1.0, self.monitor.samples / CLUSTERS_KNOWN)

    def _against_ceiling(self, fleet: Fleet, stuck: bool) -> list[Finding] | None:
        forgiven = FORGIVEN_A_DAY * max(fleet.now - self.counted_at, 0.0) / DAY
        self.excess = min(max(max(self.excess - forgiven, 0.0) + stuck - self.ceiling, 0.0), EXCESS)
        self.counted_at = fleet.now
        self.accepted &= self.excess > 0
        if not self.excess or self.monitor.changes:
            self.excess, self.stuck = 0.0, None
            return None
        calls = self.stuck = self.stuck or Tally(fleet.now)
        calls.add(fleet.now, stuck, stuck, 1.0)
        if round(self.excess, 1) < EXCESS or self.accepted:
            return None
        return [self.finding(fleet, self.monitor.past_bound(FAILURES, fleet.now, self.ceiling, calls))]

    def details(self, fleet: Fleet, change: Change) -> Details:
        (usual, rate), failures = change.averages(FAILURES), round(change.after[FAILURES.name].amount)
        error = self.usual_error(failures)
        evidence = {"failures": failures, "calls": change.samples, "rate": round(rate, 4)}
        evidence |= {"usual_rate": round(usual, 4), "ceiling": self.ceiling}
        return Details({**evidence, "last_error_type": error.evidence.get("error_type")}, error.sentence)

    def finding(self, fleet: Fleet, change: Change) -> Finding:
        finding = super().finding(fleet, change)
        finding.span_ids = [self.span_id]
        if change.ending:
            self.accepted = change.ending != "recovered" and change.after[change.sign].average > self.ceiling
            self.excess = EXCESS * self.accepted
        return finding


class ToolFailureRate(Detector):
    """Passes calls on to the fleet, but not all: failures cluster inside runs, and one stuck run is no outage."""

    kinds = ("model", "embedding", "tool", "retrieval")
    companions = (FailureRate,)

    failures: dict[str, int] | None = state(None)  # by name; negative while the latest call is a failure

    def on_step(self, run: Run, step: Step) -> None:
        if step.paused or step.killed:
            return
        failures = self.failures.get(step.name, 0) if self.failures else 0
        if failures < 0:  # a retry says more about the run than about the tool
            if self.failures and not step.failed:
                self.failures[step.name] = -failures
        elif failures < FAILURES_A_RUN and not step.failed:
            run.report(FailureRate, step.name, 0)
        elif step.failed and (failures or len(self.failures or ()) < MAX_TOOLS):
            self.failures = (self.failures or {}) | {step.name: -failures - 1}
            if failures < FAILURES_A_RUN:
                run.report(FailureRate, step.name, (step.span_id, step.error_type, failures > 0))

    def on_close(self, run: Run) -> None:
        if self.failures:
            succeeded = "outcome" in run.dimensions and not failed(run)
            for name, failures in self.failures.items():
                run.report(FailureRate, name, failures < 0 and not succeeded)
            self.failures = None
