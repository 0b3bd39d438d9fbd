"""Runs that have closed: first kept whole, so that a late span still counts, and then only as a key."""

from collections import OrderedDict
from collections.abc import Callable
from math import inf

from spanwatch.engine.run import RunState

KEPT_SECONDS = 86400.0


class Closed:
    def __init__(self, touched: dict[str, RunState | None], retire: Callable[[RunState], None]) -> None:
        """`retire` hears of each run as it goes."""
        self.runs: OrderedDict[str, RunState] = OrderedDict()
        self.gone: OrderedDict[str, None] = OrderedDict()
        self._retire = retire
        self._touched = touched
        self._weight = 0
        self._most_gone = inf  # until the first run closes
        # Runs that fell silent may well go on, so those that finished make room first.
        self._finished: OrderedDict[str, None] = OrderedDict()

    def keep(self, run: RunState, limit: float) -> None:
        """`limit` bounds both the spans of the runs that are kept whole, and the keys."""
        self.runs[run.key] = run
        self._weight += run.weight()
        self._most_gone = limit
        if run.status == "finished":
            self._finished[run.key] = None
        self.shed(limit)

    def take(self, key: str) -> RunState:
        run = self.runs.pop(key)
        self._finished.pop(key, None)
        self._weight -= run.weight()
        return run

    def shed(self, down_to: float) -> None:
        while self._weight > down_to:
            plenty_finished = 2 * len(self._finished) >= len(self.runs)
            self.let_go(next(iter(self._finished if plenty_finished else self.runs)))

    @property
    def due(self) -> float:
        """When the next expires."""
        return next((run.last_arrival + KEPT_SECONDS for run in self.runs.values()), inf)

    def expire(self, now: float) -> None:
        """On a quiet server they go by age."""
        while self.runs and (oldest := next(iter(self.runs.values()))).last_arrival < now - KEPT_SECONDS:
            self.let_go(oldest.key)

    def let_go(self, key: str) -> None:
        run = self.take(key)
        self._retire(run)
        # An idle run's key is not kept: better to watch its next steps afresh than not at all.
        if run.status == "finished":
            self.remember(key)
        self._touched.setdefault(key, None)

    def remember(self, key: str) -> None:
        self.gone[key] = None
        self._touched.setdefault(key, None)
        if len(self.gone) > self._most_gone:
            self._touched.setdefault(self.gone.popitem(last=False)[0], None)
