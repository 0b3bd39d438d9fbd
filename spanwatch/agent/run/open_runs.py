"""The runs whose blocks are open in this process, by the ids that a signal may name."""

import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spanwatch.agent.run.run import Run


class OpenRuns:
    """Any thread may change it. Reading takes no lock."""

    def __init__(self, shared: bool) -> None:
        self.shared = shared  # runs or traces that began elsewhere have come here, and may have been killed there
        self._began: dict[Run, float] = {}
        self._by_id: dict[str, set[Run]] = {}
        self._changing = threading.RLock()

    def __iter__(self) -> Iterator["Run"]:
        return iter(self._began.copy())

    def add(self, run: "Run") -> None:
        with self._changing:
            self._began[run] = time.time()
            for id in (run.trace_id, run.run_id):
                self._by_id.setdefault(id, set()).add(run)

    def remove(self, run: "Run") -> None:
        with self._changing:
            if self._began.pop(run, None) is None:
                return
            for id in {run.trace_id, run.run_id}:
                self._by_id[id].remove(run)
                if not self._by_id[id]:
                    del self._by_id[id]

    def under(self, id: str) -> tuple["Run", ...]:
        """Those with this trace id or run id."""
        return tuple(self._by_id.get(id, ()))

    def earliest(self) -> float | None:
        """When the oldest began, in Unix seconds."""
        return min(self._began.copy().values(), default=None)

    def forked(self) -> None:
        self._changing = threading.RLock()
        for run in self:
            run.flights = {}
