"""Lets operators' orders take effect on runs, and records what agents have done about them and about budgets."""

from collections.abc import Callable, Iterable

from spanwatch.control.orders import covers
from spanwatch.control.records import AnyRecord, Command, FindingRecord, Receipt
from spanwatch.engine.kept import KeptRuns
from spanwatch.engine.reports import about, finding_id, plain_record
from spanwatch.engine.run import RunState
from spanwatch.engine.signalling import Signalling
from spanwatch.engine.stage import Output
from spanwatch.protocol.refusals import BUDGET, OPERATOR, signal_id


class Hearing:
    def __init__(self, kept: KeptRuns, output: Output, signalling: Signalling) -> None:
        self._kept, self._output, self._signalling = kept, output, signalling
        self._orders = signalling.safeguards.orders

    def hear(self, record: AnyRecord) -> list[RunState]:
        """Returns the runs that it has changed."""
        match record:
            case Command(verb="kill"):
                return self._kill(record)
            case Command(verb="spare"):
                return self._spare(record)
            case Receipt(status="stopped"):
                kills = ((run, kill) for run in self._kept.of_trace(record.trace_id) for kill in run.kills)
                return [
                    run for run, kill in kills if kill.signal_id == record.signal_id and run.move_kill(kill, "stopped")
                ]
        return []

    def _kill(self, order: Command) -> list[RunState]:
        runs = self._covered_by(order, self._kept.open.values)
        if order.trace_id and not runs:  # none of its spans has come yet, or it has long finished
            finding = _finding(order, _signal_id(order, None), order.time, "")
            self._output.records.append(finding)
            self._signalling.send(finding, None, order=order)
            if order.trace_id + order.run_id in self._kept.gone:
                self._signalling.receipt(finding.id, order.trace_id, "finished", order.time)
        for run in runs:
            run.span_id = None
        # The runs of a trace share its signal, which is too late only if all of them have finished.
        going = [run for run in runs if not run.rooted]
        return [run for run in going or runs if self.obey(run)]

    def obey(self, run: RunState) -> bool:
        """Kill the run on each operator's order that it has not had yet. Returns whether there was one."""
        known = len(run.kills)
        for order in self._orders.kills_of(run, run.began):
            id = _signal_id(order, run)
            # Only an order given since its latest kill is meant for a run that has been killed already.
            had = any(kill.signal_id == id or (kill.holds and kill.rank >= order.rank) for kill in run.kills)
            if not had and (order.trace_id or not run.rooted):
                finding = about(_finding(order, id, max(order.time, run.now), run.agent), run)
                if not run.rooted:
                    run.reported = (run.reported or {}) | {f"{OPERATOR}/": "kill"}
                self._output.records.append(finding)
                self._signalling.send(finding, run, order=order)
        return len(run.kills) > known

    def _spare(self, spare: Command) -> list[RunState]:
        runs = self._covered_by(spare, lambda: [run for run in self._kept.all() if run.kill and not run.rooted])
        for order in self._orders.just_lifted if spare.trace_id and not runs else ():
            self._signalling.receipt(_signal_id(order, None), order.trace_id, "withdrawn", spare.time)
        kills = [(run, kill) for run in runs for kill in run.kills if kill.rank <= spare.rank and kill.holds]
        for run, kill in kills:
            self._signalling.settle(run, kill, "withdrawn", spare.time)
        return list(dict.fromkeys(run for run, _ in kills))

    def _covered_by(self, order: Command, among: Callable[[], Iterable[RunState]]) -> list[RunState]:
        """An order that names a trace reaches all of its runs, closed ones too."""
        runs = self._kept.of_trace(order.trace_id) if order.trace_id else among()
        return [run for run in runs if run.detectors is not None and covers(order, run)]


def record_refusal(run: RunState, cause: str, reason: str, output: Output, signalling: Signalling | None) -> None:
    """The agent refused to start the run. That has happened already, so no policy or safeguard has a say."""
    detector, _, source = cause.partition("/")  # the source is a budget's name or an order's id
    key = f"{detector}/refused"
    if detector not in (BUDGET, OPERATOR) or key in (run.reported or ()):
        return
    run.reported = (run.reported or {}) | {key: "kill"}
    # It shows as a run although it made no call, but tells baselines and the fuse nothing about its agent.
    run.real = run.learned = run.judged = True
    finding = plain_record(signal_id(run.trace_id, run.run_id), detector, "kill", run.agent, run.now, summary=reason)
    finding.subject = source if detector == BUDGET else ""  # so that it joins the incident of its budget
    finding.evidence = {"refused": True}
    output.records.append(about(finding, run))
    if signalling:
        signal = signalling.send(finding, None, order=signalling.safeguards.orders.kills.get(source))
        signal.expires = signal.time  # nobody need hear it
        signalling.add_kill(run, signal, "stopped")


def _signal_id(order: Command, run: RunState | None) -> str:
    """An order about a trace has one signal, whichever of its runs have been seen."""
    return finding_id(run.key if run and not order.trace_id else order.run_id, order.id)


def _finding(order: Command, id: str, time: float, agent: str) -> FindingRecord:
    finding = plain_record(id, OPERATOR, "kill", agent, time, summary=order.reason, evidence={"author": order.author})
    finding.trace_id, finding.run_id = order.trace_id, order.run_id
    return finding
