"""Follows each kill until its receipt comes, and calls it unheard if none does."""

from collections import deque
from collections.abc import Iterator
from itertools import permutations

from msgspec import Struct

from spanwatch.alerts import metrics
from spanwatch.alerts.store import Store
from spanwatch.control.kills import SIGNAL_SECONDS, Reason, transition
from spanwatch.control.records import FindingRecord, Receipt, Signal

MOST_TRACES = 50_000
_MOST_IN_A_TRACE = 20


class KillWatch(Struct):
    """What alerts know of a kill. Its finding, signal and receipts may come in any order."""

    run_id: str | None = None
    case: str = ""
    found: FindingRecord | None = None  # an operator's, which joins an incident only if the kill goes wrong
    signalled: bool = False
    status: Reason = ""  # from its receipts
    steered: bool = False  # the signal is a hint, and the agent has taken it

    def move(self, event: Reason) -> bool:
        """Returns whether the event changes where the kill stands."""
        before, self.status = self.status, transition(self.status, event).reason
        return self.status != before


class TraceKills(Struct):
    since: float
    kills: dict[str, KillWatch] = {}

    def expiry(self) -> float:
        return self.since + 2 * SIGNAL_SECONDS


class KillWatches:
    def __init__(self, store: Store) -> None:
        self._traces = store.table("kill", TraceKills, limit=MOST_TRACES, expires=TraceKills.expiry)
        self.listening_since = 0.0
        self._waiting: deque[tuple[float, str, str]] = deque(maxlen=MOST_TRACES)

    def start(self, now: float) -> None:
        """Agents could not answer while we were away, so each wait starts again."""
        for trace_id, trace in sorted(self._traces.items(), key=lambda pair: pair[1].since):
            self._traces.move_to_end(trace_id)
            self._waiting += [(now, trace_id, key) for key, kill in trace.kills.items() if kill.signalled]

    def get(self, trace_id: str, signal_id: str, now: float) -> KillWatch:
        """The kill with this id, marked as changed."""
        if trace_id not in self._traces and self._traces.put(trace_id, TraceKills(now)):
            metrics.LIMITS.labels("kills").inc()
        kills = self._traces[trace_id].kills
        if signal_id not in kills and len(kills) >= _MOST_IN_A_TRACE:
            del kills[min(kills, key=lambda key: kills[key].signalled and not kills[key].status)]
        self._traces.touch(trace_id)
        return kills.setdefault(signal_id, KillWatch())

    def signal(self, signal: Signal, now: float) -> list[KillWatch]:
        kill = self.get(signal.trace_id, signal.id, now)
        kill.run_id = signal.run_id
        if signal.agent and not kill.signalled:
            kill.signalled = True
            self._waiting.append((now, signal.trace_id, signal.id))
        return self.spread(signal.trace_id)

    def receipt(self, receipt: Receipt, now: float) -> list[KillWatch]:
        """Returns the kills whose status has changed."""
        kill = self.get(receipt.trace_id, receipt.signal_id, now)
        if receipt.status == "steered":
            kill.steered = True
            return [kill]
        return [kill, *self.spread(receipt.trace_id)] if kill.move(receipt.status) else []

    def overdue(self, patience: float, now: float) -> Iterator[Receipt]:
        self._traces.expire(now)
        while self._waiting and max(self._waiting[0][0], self.listening_since) + patience <= now:
            _, trace_id, signal_id = self._waiting.popleft()
            trace = self._traces.get(trace_id)
            if trace and (kill := trace.kills.get(signal_id)) and not kill.status:
                yield Receipt(signal_id=signal_id, trace_id=trace_id, status="unheard", time=now)

    def spread(self, trace_id: str) -> list[KillWatch]:
        """A run that several detectors would kill gets one signal, and stops once. Returns those that change."""
        kills = [kill for kill in self._traces[trace_id].kills.values() if kill.run_id is not None]
        latest = {kill.run_id: kill for kill in kills if kill.signalled}
        changed = []
        for source, kill in permutations(kills, 2):
            stands_in = not kill.signalled and source is latest.get(source.run_id, source)
            shared = source.run_id in ("", kill.run_id) and (source.status == "stopped" or stands_in)
            if shared and kill.move(source.status):
                changed.append(kill)
        return changed
