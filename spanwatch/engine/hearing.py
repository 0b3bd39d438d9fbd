"""Finds the runs that an operator's order or an agent's receipt is about, and lets it take effect on them."""

from collections.abc import Mapping

from spanwatch.control.orders import covers
from spanwatch.control.records import AnyRecord, Command, Receipt
from spanwatch.engine.closed import Closed
from spanwatch.engine.run import RunState
from spanwatch.engine.signalling import Signalling


class Hearing:
    def __init__(self, open_runs: Mapping[str, RunState], closed: Closed, signalling: Signalling) -> None:
        self._open = open_runs
        self._closed = closed
        self._signalling = signalling
        self._keys: dict[str, dict[str, None]] = {}  # by trace, those of the runs that have an id of their own

    def add(self, run: RunState) -> None:
        if run.run_id:
            self._keys.setdefault(run.trace_id, {})[run.key] = None

    def remove(self, run: RunState) -> None:
        if keys := self._keys.get(run.trace_id):
            keys.pop(run.key, None)
            if not keys:
                del self._keys[run.trace_id]

    def hear(self, record: AnyRecord) -> list[RunState]:
        """Returns the runs that it has changed."""
        match record:
            case Command(verb="kill"):
                return self._kill(record)
            case Command(verb="spare"):
                return self._spare(record)
            case Receipt(status="stopped"):
                return [run for run in self.of_trace(record.trace_id) if self._signalling.confirm(run, record)]
        return []

    def _kill(self, order: Command) -> list[RunState]:
        runs = self._covered_by(order)
        if order.trace_id and not runs:
            self._signalling.obey_unseen(order, finished=order.trace_id + order.run_id in self._closed.gone)
        for run in runs:
            run.span_id = None
        # The runs of a trace share its signal, which is too late only if all of them have finished.
        going = [run for run in runs if not run.rooted]
        return [run for run in going or runs if self._signalling.obey(run)]

    def _spare(self, order: Command) -> list[RunState]:
        runs = self._covered_by(order)
        if order.trace_id and not runs:
            self._signalling.withdraw_unseen(order)
        return [run for run in runs if self._signalling.withdraw(run, order)]

    def _covered_by(self, order: Command) -> list[RunState]:
        """An order that names a trace reaches its closed runs too, and a spare every run that has had a kill."""
        if order.trace_id:
            runs = self.of_trace(order.trace_id)
        elif order.verb == "spare":
            runs = [run for run in (*self._open.values(), *self._closed.runs.values()) if run.kill and not run.rooted]
        else:
            runs = list(self._open.values())
        return [run for run in runs if run.detectors is not None and covers(order, run)]

    def of_trace(self, trace_id: str) -> list[RunState]:
        keys = [trace_id, *self._keys.get(trace_id, ())]
        return [run for key in keys if (run := self._open.get(key) or self._closed.runs.get(key))]
