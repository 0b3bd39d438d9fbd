"""A tool call that takes far longer than that tool's P99.

spanwatch serve --detector slow_tool:SlowTool
"""

from statistics import quantiles

from spanwatch.detectors import Finding, Fleet, FleetDetector, Run, Step, state


class SlowTool(FleetDetector):
    kinds = {"tool"}

    multiple: float = 3.0
    min_seconds: float = 1.0

    latest: list[float] = state([])
    p99: float | None = state(None)

    @classmethod
    def step_subject(cls, run: Run, step: Step) -> str | None:
        return None if step.paused else step.name  # one instance for each tool; waiting for a person is not slowness

    def on_step(self, fleet: Fleet, step: Step) -> Finding | None:
        seconds, p99 = step.end - step.start, self.p99
        self.latest.append(seconds)
        if len(self.latest) % 100 == 0:
            self.p99 = quantiles(self.latest, n=100, method="inclusive")[98]
            del self.latest[:-900]
        if p99 is None or seconds <= max(self.multiple * p99, self.min_seconds):
            return None
        return Finding(
            f"{step.name} took {seconds:.1f} s, and its P99 is {p99:.1f} s.",
            advice="Check the service behind it, and give the call a timeout.",
            evidence={"seconds": seconds, "p99_seconds": p99},
            span_ids=[step.span_id],
            tool=step.name,
        )
