"""A run that goes quiet in the middle of its work."""

from typing import Annotated

from pydantic import Field

from spanwatch.detectors import Action, Detector, Finding, Run, Step, state


def explains_silence(run: Run, step: Step) -> bool:
    """Whether a run that sends nothing after this step may be over, or waiting for a person, and not hung."""
    kind = step.kind
    if step.paused or kind == "approval":
        return True
    # The agent library always sends a root. That of an agent which another service called may never come.
    if run.run_id:
        return False
    if kind == "model":
        return step.finish == "stop"
    return step.final if kind == "tool" else kind in ("agent", "workflow") and step.start <= run.start


class Stall(Detector):
    """A call that hangs sends no span, so silence is all there is to see of it."""

    kinds = ("workflow", "agent", "model", "tool", "retrieval", "handoff", "approval")

    seconds: Annotated[float, Field(gt=0)] = 300.0  # how long a run must be silent; keep it below `runs.idle_seconds`
    action: Action = "record"  # for a stalled run

    after: str = state("")  # the latest step, unless it explains the silence

    def on_step(self, run: Run, step: Step) -> None:
        if step.end >= run.end:
            self.after = "" if explains_silence(run, step) else step.name or step.kind

    def timer(self, run: Run) -> float | None:
        left = run.last_arrival + self.seconds - run.now
        return max(left, 0.001) if left > 0 else self.seconds

    def on_timer(self, run: Run) -> Finding | None:
        quiet = run.now - run.last_arrival
        if quiet < self.seconds or not self.after or run.rooted or run.killed:
            return None
        return Finding(
            f"The run has sent nothing for {quiet:,.0f} seconds, since a call to {self.after}.",
            self.action,
            advice="Look for a call that hangs or a process that died, and give tools and models a timeout.",
            evidence={"quiet_seconds": round(quiet, 1), "last_step": self.after},
        )
