"""A session that starts the same failing job again and again, each time as a new run."""

from typing import Any

from xxhash import xxh3_64_hexdigest

from spanwatch.content.results.repeats import essence, result_essence
from spanwatch.detectors import Finding, Fleet, FleetDetector, Run, state
from spanwatch.detectors.builtin.loop.events import Invocation
from spanwatch.detectors.builtin.loop.settings import LoopSettings
from spanwatch.detectors.builtin.loop.wording import exemption
from spanwatch.detectors.wording import count

RUNS = 5


class LoopRequeue(FleetDetector):
    """One instance for each session and failure. The runs are over when it hears of them, so it only notifies."""

    resolve_after = 2 * 3600.0
    forget_after = 6 * 3600.0

    runs: int = state(0)

    def on_report(self, fleet: Fleet, value: Any) -> Finding | None:
        self.runs += 1
        if self.runs < RUNS:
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
