"""Runs that have closed: first kept whole, so that a late span still counts, and then only as a key."""

from collections.abc import Callable

from spanwatch.common.maps import BoundedMap
from spanwatch.engine.run import RunState

KEPT_SECONDS = 86400.0

Touched = dict[str, RunState | None]  # the keys that the next checkpoint must save or delete


class Closed:
    def __init__(self, touched: Touched, retire: Callable[[RunState], None]) -> None:
        """`retire` hears of each run as it goes."""
        self._touched, self._retire = touched, retire
        self.runs: BoundedMap[str, RunState] = BoundedMap(
            weigh=RunState.weight,
            expires=lambda run: run.last_arrival + KEPT_SECONDS,
            expendable=lambda run: run.status == "finished",  # one that fell silent may well go on
            on_drop=self._let_go,
        )
        self.gone: BoundedMap[str, None] = BoundedMap(on_drop=touched.setdefault)

    def _let_go(self, key: str, run: RunState) -> None:
        self._retire(run)
        self._touched.setdefault(key, None)
        # An idle run's key is not kept: better to watch its next steps afresh than not at all.
        if run.status == "finished":
            self.gone.put(key, None)
