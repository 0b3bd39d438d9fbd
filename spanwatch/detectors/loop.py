"""Finds runs that have stopped making progress."""

from spanwatch.detectors.base import Detector, state
from spanwatch.detectors.finding import Finding
from spanwatch.detectors.run import Run
from spanwatch.spans.step import Step


class Loop(Detector):
    kinds = ("tool", "retrieval")

    seen: list[int] = state([])
    stale: int = state(0)

    def on_step(self, run: Run, step: Step) -> Finding | None:
        if step.arguments is None or not (step.result or step.failed) or (step.result and step.result.pending):
            return None
        key = step.arguments.exact ^ (step.result.masked if step.result else 0)
        if key not in self.seen:
            self.seen = [*self.seen[-63:], key]
            self.stale = 0
            return None
        self.stale += 1
        if self.stale < 3:
            return None
        summary = f"{self.stale} turns in a row brought nothing new"
        if self.stale == 4:
            return Finding(summary, "steer", tool=step.name, hint="You are repeating calls. Try another way.")
        return Finding(summary, "kill" if self.stale > 4 else "notify", tool=step.name)
