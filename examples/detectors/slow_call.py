"""A tool call that takes over a minute, unless a person has marked such a finding about that tool wrong.

spanwatch serve --detector slow_call:SlowCall
"""

from spanwatch.detectors import Detector, Finding, Fleet, FleetDetector, Run, Step, Verdict, state


class Excused(FleetDetector):
    wrong: set[str] = state(set())  # the ids of findings

    def on_verdict(self, fleet: Fleet, verdict: Verdict) -> None:
        if verdict.right:
            self.wrong.discard(verdict.finding_id)
        else:
            self.wrong.add(verdict.finding_id)
        fleet.publish(bool(self.wrong))


class SlowCall(Detector):
    companions = (Excused,)

    def on_step(self, run: Run, step: Step) -> Finding | None:
        if step.kind == "tool" and step.end - step.start > 60 and not run.published(Excused, step.name):
            return Finding(f"{step.name} took over a minute.", tool=step.name)
        return None
