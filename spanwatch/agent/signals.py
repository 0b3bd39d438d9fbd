"""Signals from the server, and the exceptions that a kill turns into."""

import time
from collections import OrderedDict

from msgspec import Struct

REMEMBERED = 10_000


class Signal(Struct, frozen=True):
    id: str
    action: str  # "steer" or "kill"; a newer server may send others
    trace_id: str
    run_id: str | None = None  # none means every run of the trace
    detector: str = ""
    reason: str = ""
    expires: float = 0.0
    hint: str = ""

    def covers(self, trace_id: str, run_id: str) -> bool:
        return self.run_id == run_id if self.run_id else self.trace_id == trace_id


class RunKilled(Exception):
    """Leaves the `watch.run()` block of a run that spanwatch has stopped."""

    def __init__(self, signal: Signal) -> None:
        super().__init__(signal)  # as the only argument, so that a process pool can hand the exception back
        self.signal_id = signal.id
        self.reason = signal.reason
        self.detector = signal.detector
        self.trace_id = signal.trace_id
        self.run_id = signal.run_id or ""

    def __str__(self) -> str:
        return self.reason


class Stop(BaseException):
    """Unwinds a killed run as far as its block. Frameworks, and the SDK itself, would swallow an `Exception`."""

    def __init__(self, signal: Signal) -> None:
        super().__init__(signal)

    def __str__(self) -> str:
        return f"spanwatch killed this run: {self.args[0].reason}"


class RecentKills:
    """Kills that may concern a sub-agent which has yet to start here. One thread adds; any may read."""

    def __init__(self) -> None:
        self._kills: OrderedDict[str, Signal] = OrderedDict()

    def add(self, kill: Signal) -> None:
        self._kills[kill.run_id or kill.trace_id] = kill
        if len(self._kills) > REMEMBERED:
            self._kills.popitem(last=False)

    def find(self, trace_id: str, run_id: str) -> Signal | None:
        kill = self._kills.get(run_id) or self._kills.get(trace_id)
        return kill if kill and kill.expires > time.time() else None
