"""The runs that a stage keeps: open ones, closed ones so that a late span still counts, and last only their keys."""

from collections import OrderedDict
from collections.abc import Callable

from spanwatch.common.maps import BoundedMap, Index
from spanwatch.engine.outages import Outages
from spanwatch.engine.run import RunState

KEPT_SECONDS = 86400.0


class KeptRuns:
    def __init__(self, outages: Outages, on_let_go: Callable[[RunState], None]) -> None:
        self.touched: dict[str, RunState | None] = {}  # what the next checkpoint must save or delete
        self.open: OrderedDict[str, RunState] = OrderedDict()
        self.closed: BoundedMap[str, RunState] = BoundedMap(
            weigh=RunState.weight,
            expires=lambda run: outages.deadline(run.heard, KEPT_SECONDS),
            expendable=lambda run: run.status == "finished",  # one that fell silent may well go on
            on_drop=self._let_go,
        )
        self.gone: BoundedMap[str, None] = BoundedMap(on_drop=self.touched.setdefault)
        self.by_trace: Index[str, str, RunState] = Index()  # only those that have an id of their own
        self._on_let_go = on_let_go

    def all(self) -> list[RunState]:
        return [*self.open.values(), *self.closed.values()]

    def of_trace(self, trace_id: str) -> list[RunState]:
        unmarked = self.open.get(trace_id) or self.closed.get(trace_id)
        return [*([unmarked] if unmarked else []), *self.by_trace.of(trace_id)]

    def _let_go(self, key: str, run: RunState) -> None:
        self._on_let_go(run)
        self.by_trace.remove(run.trace_id, key)
        self.touched.setdefault(key, None)
        # An idle run's key is not kept: better to watch its next steps afresh than not at all.
        if run.status == "finished":
            self.gone.put(key, None)
