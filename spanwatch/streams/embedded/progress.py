"""Chooses the open runs whose summaries history is given next."""

import time
from collections import OrderedDict

from spanwatch.common import clock
from spanwatch.detectors.run import Summary
from spanwatch.engine.runs import Runs

RUNS_A_SECOND = 1000
RUNS_AT_ONCE = 2000  # a kill waits while their summaries are made


class Progress:
    """To store a summary costs more than a span does. So where very many runs are going, they take turns.

    A run with a finding or a kill does not wait for its turn, and nor does one that closes.
    """

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        # A former process may have ended before the turn of any that it saved.
        self.waiting = OrderedDict.fromkeys(key for key, run in runs.open.items() if run.real)
        self._flagged: dict[str, None] = {}
        self._noted_at = 0.0
        self._allowance, self._taken_at = float(RUNS_AT_ONCE), time.monotonic()

    def note(self, saving: bool) -> set[str]:
        """Returns the agents whose spans have come since the last call.

        `saving` says that a checkpoint follows, after which the engine no longer knows which runs had changed.
        """
        since, self._noted_at, agents = self._noted_at, clock.now(), set()
        for run in self._runs.changed_runs():
            if run.reported or run.kill_revision:
                self._flagged[run.key] = None
            if saving or run.last_arrival >= since:
                self.waiting[run.key] = None
            if run.last_arrival >= since:
                agents.add(run.agent)
        return agents

    def take(self, everything: bool = False) -> list[Summary]:
        now, open_runs = time.monotonic(), self._runs.open
        self._allowance = min(RUNS_AT_ONCE, self._allowance + (now - self._taken_at) * RUNS_A_SECOND)
        keys, self._flagged, self._taken_at = self._flagged, {}, now
        while self.waiting and (everything or self._allowance >= 1):
            key, _ = self.waiting.popitem(last=False)
            if key in open_runs:
                keys[key] = None
                self._allowance -= 1
        return [open_runs[key].summary(with_calls=False) for key in keys if key in open_runs]
