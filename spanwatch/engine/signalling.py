"""Sends a live run its signals, and follows each kill for as long as the run shows what comes of it."""

from collections import Counter

from spanwatch.control.kills import SIGNAL_SECONDS, Kill, Reason, session_digest, transition
from spanwatch.control.records import Command, Fate, FindingRecord, Receipt, Signal
from spanwatch.control.safeguards import Safeguards
from spanwatch.detectors.plugin import Plugin
from spanwatch.engine import recurrences
from spanwatch.engine.reports import about, finding_id
from spanwatch.engine.run import RunState
from spanwatch.engine.stage import Output
from spanwatch.protocol.refusals import OPERATOR
from spanwatch.protocol.step import Step

REACTION_SECONDS = 1.0
IGNORED_AFTER_CALLS = 3


class Signalling:
    def __init__(self, safeguards: Safeguards, output: Output, share: float) -> None:
        self.safeguards = safeguards
        self._output = output
        self._share = share
        self._going: Counter[str] = Counter()  # by agent, the open runs that the safeguards have yet to count

    def opened(self, run: RunState) -> None:
        if not run.judged and run.going_as is None:
            run.going_as = run.agent
            self._going[run.agent] += 1

    def closed(self, run: RunState) -> None:
        self._no_longer_going(run)
        if run.real and not run.judged:
            run.judged = True
            self.safeguards.count_healthy(run)

    def drew_kill(self, run: RunState, detector: Plugin) -> None:
        if not run.judged and self.safeguards.counts_kills_of(detector):
            run.judged = True
            self._no_longer_going(run)
            # Traces are spread evenly over the partitions, so this one's share stands for them all.
            self.safeguards.count_kill(run, round(self._going[run.agent] / self._share))

    def _no_longer_going(self, run: RunState) -> None:
        if (agent := run.going_as) is not None:
            run.going_as = None
            self._going[agent] -= 1
            if not self._going[agent]:
                del self._going[agent]

    def send(self, finding: FindingRecord, run: RunState | None, hint: str = "", order: Command | None = None) -> None:
        signal = _signal(finding, hint, order)
        signal.turn = self.safeguards.orders.turn_of_signal()
        self._output.records.append(signal)
        if run and signal.action == "kill":
            run.add_kill(Kill(signal.id, self.safeguards.clock(), run.end, decided=signal.time, turn=signal.turn or 0))
            if run.rooted:
                self._settle(run, run.kills[-1], "finished")

    def refused(self, finding: FindingRecord, run: RunState, order_id: str) -> None:
        """Record a kill that the agent has carried out already. Its signal has expired, since nobody need hear it."""
        signal = _signal(finding, "", self.safeguards.orders.kills.get(order_id))
        signal.expires = signal.time
        self._output.records.append(signal)
        run.add_kill(kill := Kill(signal.id, self.safeguards.clock(), run.end, decided=signal.time))
        self._settle(run, kill, "stopped")

    def obey(self, run: RunState) -> bool:
        """Kill the run on each operator's order that it has not had yet. Returns whether there was one."""
        known = len(run.kills)
        for order in self.safeguards.orders.kills_of(run, run.began):
            signal_id = _signal_id(order, run)
            # Only an order given since its latest kill is meant for a run that has been killed already.
            had = any(kill.signal_id == signal_id or (kill.holds and kill.rank >= order.rank) for kill in run.kills)
            if not had and (order.trace_id or not run.rooted):
                finding = about(_finding(order, signal_id, max(order.time, run.now), run.agent), run)
                if not run.rooted:
                    run.reported = (run.reported or {}) | {f"{OPERATOR}/": "kill"}
                self._output.records.append(finding)
                self.send(finding, run, order=order)
        return len(run.kills) > known

    def obey_unseen(self, order: Command, finished: bool) -> None:
        """Kill a trace of which there is no run: none of its spans has come yet, or it has long finished."""
        finding = _finding(order, _signal_id(order, None), order.time, "")
        self._output.records.append(finding)
        self.send(finding, None, order=order)
        if finished:
            self._receipt(finding.id, order.trace_id, "finished", order.time)

    def withdraw(self, run: RunState, spare: Command) -> bool:
        """Returns whether the run had a kill that the spare calls back."""
        kills = [kill for kill in run.kills if kill.rank <= spare.rank and kill.holds]
        for kill in kills:
            self._settle(run, kill, "withdrawn", spare.time)
        return bool(kills)

    def withdraw_unseen(self, spare: Command) -> None:
        for order in self.safeguards.orders.just_lifted:
            self._receipt(_signal_id(order, None), order.trace_id, "withdrawn", spare.time)

    def confirm(self, run: RunState, receipt: Receipt) -> bool:
        """Returns whether that is news."""
        before = run.kill_revision
        for kill in run.kills:
            if kill.signal_id == receipt.signal_id:
                _move(run, kill, "stopped")
        return run.kill_revision != before

    def follow(self, run: RunState, step: Step, is_call: bool, is_root: bool) -> None:
        """See what a step says of the run's kills."""
        for kill in run.kills:
            if step.killed:
                _move(run, kill, "stopped")
            elif is_root and run.rooted and not step.failed:
                self._settle(run, kill, "finished", step.arrival)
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
                    _move(run, kill, "ignored")
                    self._receipt(kill.signal_id, run.trace_id, "ignored", step.arrival)
            is_overdue = step.arrival > kill.sent + run.context.settings.alerts.unheard_seconds
            if kill.reason == "ignored" or (kill.reason == "signalled" and is_overdue):
                self._output.records += recurrences.of_unheeded_kills(run)

    def _settle(self, run: RunState, kill: Kill, fate: Fate, time: float = 0.0) -> None:
        if _move(run, kill, fate):
            self._receipt(kill.signal_id, run.trace_id, fate, max(time, kill.decided))

    def _receipt(self, signal_id: str, trace_id: str, fate: Fate, time: float) -> None:
        self._output.records.append(Receipt(signal_id=signal_id, trace_id=trace_id, status=fate, time=time))


def _signal(finding: FindingRecord, hint: str, order: Command | None) -> Signal:
    """It takes its times from the finding, so that a replay of the input makes the same one."""
    return Signal(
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
    )


def _move(run: RunState, kill: Kill, event: Reason) -> bool:
    """Returns whether the event changes where the kill stands."""
    before, kill.reason = kill.reason, transition(kill.reason, event).reason
    if kill.reason == before:
        return False
    run.kill_revision += 1
    if kill.reason == "withdrawn":
        run.allow_another_kill()
    return True


def _signal_id(order: Command, run: RunState | None) -> str:
    """An order about a trace has one signal, whichever of its runs have been seen."""
    return finding_id(run.key if run and not order.trace_id else order.run_id, order.id)


def _finding(order: Command, signal_id: str, time: float, agent: str) -> FindingRecord:
    return FindingRecord(
        id=signal_id,
        detector=OPERATOR,
        scope="run",
        action="kill",
        agent=agent,
        trace_id=order.trace_id,
        span_id=None,
        summary=order.reason,
        time=time,
        run_id=order.run_id,
        severity="critical",
        evidence={"author": order.author},
    )
