"""Signals from the server, and the exceptions that a kill turns into."""

import time
from collections import OrderedDict
from math import inf

from msgspec import Struct, json

from spanwatch.protocol.stream import MOST_SIGNALS

# What the agent's own users may be shown. A signal's `reason` names tools and costs, and is for operators.
STOPPED_MESSAGE = "This request was stopped before it could finish."
LIMIT_MESSAGE = "This request was stopped because a usage limit was reached."


class Signal(Struct, frozen=True):
    id: str
    action: str  # "steer" or "kill"; a newer server may send others
    trace_id: str
    run_id: str | None = None  # none means every run of the trace
    detector: str = ""
    reason: str = ""
    expires: float = 0.0
    hint: str = ""
    time: float = 0.0  # when it was sent, on the server's clock, as `expires` is
    ttl: float | None = None  # the seconds that it had left as it was handed to us. A topic cannot say

    @property
    def message(self) -> str:
        """The kill in words that are fit to show a customer."""
        return LIMIT_MESSAGE if self.detector == "budget" else STOPPED_MESSAGE

    def covers(self, trace_id: str, run_id: str) -> bool:
        return self.run_id == run_id if self.run_id else self.trace_id == trace_id

    def receipt(self) -> bytes:
        status = "steered" if self.action == "steer" else "stopped"
        return json.encode({"type": "receipt", "signal_id": self.id, "trace_id": self.trace_id, "status": status})


class _Kill(BaseException):
    """`str()` and `repr()` give only `message`, since frameworks send those to clients and save them."""

    def __init__(self, signal: Signal, note: str) -> None:
        super().__init__(signal)  # as the only argument, so that a process pool can hand the exception back
        self.message = signal.message
        self.add_note(note)

    def __str__(self) -> str:
        return self.message

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.message!r})"


class RunKilled(_Kill, Exception):
    """Leaves the `watch.run()` block of a run that spanwatch has stopped.

    `message` is fit to show a customer. `reason` is for you, and a traceback shows it too.
    """

    def __init__(self, signal: Signal) -> None:
        super().__init__(signal, f"Stopped by {signal.detector}: {signal.reason}")
        self.signal_id = signal.id
        self.reason = signal.reason
        self.detector = signal.detector
        self.trace_id = signal.trace_id
        self.run_id = signal.run_id or ""


class Stop(_Kill):
    """Unwinds a killed run as far as its block. Frameworks, and the SDK itself, would swallow an `Exception`."""

    def __init__(self, signal: Signal) -> None:
        super().__init__(signal, f"spanwatch killed this run: {signal.reason}")


class RecentSignals:
    """Signals for a sub-agent, or a request to a gateway, that has yet to come. One thread adds; any may read."""

    def __init__(self) -> None:
        self._signals: OrderedDict[str, tuple[Signal, float]] = OrderedDict()  # with when each was sent, by our clock

    def add(self, signal: Signal) -> None:
        age = 0.0 if signal.ttl is None else signal.expires - signal.time - signal.ttl
        key, signals = signal.run_id or signal.trace_id, self._signals
        signals[key] = signal, time.monotonic() - age
        signals.move_to_end(key)
        while signals and (len(signals) > MOST_SIGNALS or not self._in_force(next(iter(signals)), inf)):
            signals.popitem(last=False)

    def find(self, trace_id: str, run_id: str, within: float = inf) -> Signal | None:
        """One that is in force, and was sent within so many seconds."""
        return self._in_force(run_id, within) or self._in_force(trace_id, within)

    def _in_force(self, key: str, within: float) -> Signal | None:
        signal, sent = self._signals.get(key, (None, 0.0))
        return signal if signal and time.monotonic() - sent < min(within, signal.expires - signal.time) else None
