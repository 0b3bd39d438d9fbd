"""Sends a live run its signals, and follows each kill for as long as the run shows what comes of it."""

from spanwatch.common.maps import Index
from spanwatch.control.kills import SIGNAL_SECONDS, Kill, session_digest
from spanwatch.control.records import Command, Fate, FindingRecord, Receipt, Signal
from spanwatch.control.safeguards import Safeguards
from spanwatch.detectors.plugin import Plugin
from spanwatch.engine.reports import recurrences
from spanwatch.engine.run import RunState
from spanwatch.engine.stage import Output
from spanwatch.protocol.step import Step

REACTION_SECONDS = 1.0
IGNORED_AFTER_CALLS = 3


class Signalling:
    def __init__(self, safeguards: Safeguards, output: Output, share: float) -> None:
        self.safeguards = safeguards
        self._output = output
        self._share = share
        self._going: Index[str | None, str, None] = Index()  # by agent, the open runs that the fuse has yet to count

    def opened(self, run: RunState) -> None:
        if not run.judged and run.going_as is None:
            run.going_as = run.agent
            self._going.add(run.agent, run.key, None)

    def closed(self, run: RunState) -> None:
        self._output.records += recurrences(run, ended=True)
        self._no_longer_going(run)
        if run.real and not run.judged:
            run.judged = True
            self.safeguards.count_healthy(run)

    def drew_kill(self, run: RunState, detector: Plugin) -> None:
        if not run.judged and self.safeguards.counts_kills_of(detector):
            run.judged = True
            self._no_longer_going(run)
            # Traces are spread evenly over the partitions, so this one's share stands for them all.
            self.safeguards.count_kill(run, round(len(self._going.get(run.agent, ())) / self._share))

    def _no_longer_going(self, run: RunState) -> None:
        self._going.remove(run.going_as, run.key)
        run.going_as = None

    def send(
        self, finding: FindingRecord, run: RunState | None, hint: str = "", order: Command | None = None
    ) -> Signal:
        """It takes its times from the finding, so that a replay of the input makes the same one."""
        signal = Signal(
            id=finding.id,
            action="kill" if finding.action == "kill" else "steer",
            trace_id=finding.trace_id or "",
            run_id=order.run_id if order and order.trace_id else finding.run_id,
            detector=finding.detector,
            reason=finding.summary,
            expires=finding.time + SIGNAL_SECONDS,
            agent=finding.agent,
            time=finding.time,
            hint=hint,
            author=order.author if order else "",
            session_digest=session_digest(finding.dimensions.get("session", "")),
            turn=self.safeguards.orders.turn_of_signal(),
        )
        self._output.records.append(signal)
        if run and signal.action == "kill":
            self.add_kill(run, signal, "finished" if run.rooted else None)
        return signal

    def add_kill(self, run: RunState, signal: Signal, fate: Fate | None) -> None:
        kill = Kill(signal.id, self.safeguards.clock(), run.end, decided=signal.time, turn=signal.turn or 0)
        run.earlier_kills, run.kill = run.kills, kill
        run.kill_revision += 1
        if fate:
            self.settle(run, kill, fate)

    def follow(self, run: RunState, step: Step, is_call: bool, is_root: bool) -> None:
        """See what a step says of the run's kills."""
        for kill in run.kills:
            if step.killed:
                run.move_kill(kill, "stopped")
            elif is_root and run.rooted and not step.failed:
                self.settle(run, kill, "finished", step.arrival)
            if is_call and kill.reason != "withdrawn":
                self._call_after(run, kill, step)

    def _call_after(self, run: RunState, kill: Kill, step: Step) -> None:
        """Calls that began well after the signal, on both clocks, show that the agent ignores it."""
        if not kill.lapsed and step.arrival > kill.sent + SIGNAL_SECONDS:
            kill.lapsed = True
            run.allow_another_kill()
        if step.killed or step.arrival < kill.sent + REACTION_SECONDS:
            kill.run_end = max(kill.run_end, step.end)
        elif step.start > kill.run_end:
            # The library marks its runs, and confirms each kill that it hears: until then it may be reconnecting.
            if not (run.run_id and kill.reason == "signalled"):
                kill.later_calls += 1
                if kill.later_calls == IGNORED_AFTER_CALLS:
                    # Said even of a kill that was confirmed, because the console shows that more calls came first.
                    run.move_kill(kill, "ignored")
                    self.receipt(kill.signal_id, run.trace_id, "ignored", step.arrival)
            is_overdue = step.arrival > kill.sent + run.context.settings.alerts.unheard_seconds
            if kill.reason == "ignored" or (kill.reason == "signalled" and is_overdue):
                self._output.records += recurrences(run, ended=False)

    def settle(self, run: RunState, kill: Kill, fate: Fate, time: float = 0.0) -> None:
        if run.move_kill(kill, fate):
            self.receipt(kill.signal_id, run.trace_id, fate, max(time, kill.decided))

    def receipt(self, signal_id: str, trace_id: str, fate: Fate, time: float) -> None:
        self._output.records.append(Receipt(signal_id=signal_id, trace_id=trace_id, status=fate, time=time))
