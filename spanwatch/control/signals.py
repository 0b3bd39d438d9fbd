"""Holds the signals in force, and hands each to whoever is waiting for it."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

import msgspec
from msgspec.structs import asdict

from spanwatch.control.kills import SIGNAL_SECONDS, session_digest
from spanwatch.control.listeners import Audience, Subscriber, address
from spanwatch.control.records import AnyRecord, Command, Receipt, Signal
from spanwatch.detectors.finding import STRENGTH
from spanwatch.protocol.stream import MOST_SIGNALS


class Acknowledgement(msgspec.Struct):
    """What an agent says, over HTTP or on Kafka."""

    signal_id: Annotated[str, msgspec.Meta(min_length=1, max_length=64)]
    trace_id: Annotated[str, msgspec.Meta(pattern="^[0-9a-fA-F]{32}$")]
    status: Literal["stopped", "steered"] = "stopped"


def read_receipt(data: bytes, now: float) -> Receipt:
    """Raises msgspec.DecodeError."""
    said = msgspec.json.decode(data, type=Acknowledgement)
    return Receipt(signal_id=said.signal_id, trace_id=said.trace_id.lower(), status=said.status, time=now)


class Offer(Signal, kw_only=True, tag="signal"):
    """A signal as an agent gets it. The agent's clock may be hours from ours, so `ttl` gives the seconds left."""

    ttl: float


def _offer(signal: Signal, now: float) -> Signal:
    return Offer(**asdict(signal), ttl=signal.expires - now)


def _withdraws(spare: Command, signal: Signal) -> bool:
    return (
        signal.rank <= spare.rank
        and spare.trace_id in ("", signal.trace_id)
        and spare.run_id in ("", signal.run_id)
        and spare.agent in ("", signal.agent)
        and session_digest(spare.session) in ("", signal.session_digest)
    )


def _name(spare: Command) -> str:
    return spare.trace_id or session_digest(spare.session) or spare.agent


class Signals:
    """A spare withdraws the signals that were decided before it, whichever of the two is heard first."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.by_id: OrderedDict[str, Signal] = OrderedDict()
        self.touched: set[str] = set()  # since a host last saved them
        self.audience = Audience()
        self.listeners: set[Subscriber] = set()  # of flags too
        self.highest_rank = 0.0
        self._clock = clock
        self._by_trace: dict[str, dict[str, Signal]] = {}
        self._by_address: dict[str, dict[str, Signal]] = {}
        # Both are kept for as long as a signal lasts, even if the spare is lifted.
        self._spares: OrderedDict[str, list[Command]] = OrderedDict()  # by their target's name, the latest last
        self._withdrawn: OrderedDict[str, float] = OrderedDict()  # the ids of signals, and when they expire

    def hear(self, record: AnyRecord) -> None:
        if isinstance(record, Signal):
            self._add(record)
        elif isinstance(record, Command) and record.verb == "spare":
            self._withdraw(record)

    def knows(self, signal_id: str) -> bool:
        return signal_id in self.by_id or signal_id in self._withdrawn

    def withdrawn(self, signal: Signal) -> bool:
        names = signal.trace_id, signal.session_digest, signal.agent
        spares = (spare for name in names for spare in self._spares.get(name, ()))
        return signal.id in self._withdrawn or any(_withdraws(spare, signal) for spare in spares)

    def _add(self, signal: Signal) -> None:
        if signal.id in self.by_id or signal.expires <= self._clock():
            return
        if self.withdrawn(signal):
            self._withdrawn[signal.id] = signal.expires
            return
        self.by_id[signal.id] = self._by_trace.setdefault(signal.trace_id, {})[signal.id] = signal
        self._by_address.setdefault(address(signal), {})[signal.id] = signal
        self.touched.add(signal.id)
        self.highest_rank = max(self.highest_rank, signal.rank)
        if len(self.by_id) > MOST_SIGNALS:
            self._remove(next(iter(self.by_id.values())))
        self.audience.tell(_offer(signal, self._clock()))

    def _remove(self, signal: Signal) -> None:
        del self.by_id[signal.id]
        for index, key in ((self._by_trace, signal.trace_id), (self._by_address, address(signal))):
            del index[key][signal.id]
            if not index[key]:
                del index[key]
        self.touched.add(signal.id)

    def expire(self) -> None:
        now = self._clock()
        while self.by_id and (oldest := next(iter(self.by_id.values()))).expires <= now:
            self._remove(oldest)
        while self._withdrawn and next(iter(self._withdrawn.values())) <= now:
            self._withdrawn.popitem(last=False)
        while self._spares and next(iter(self._spares.values()))[-1].time + SIGNAL_SECONDS <= now:
            self._spares.popitem(last=False)

    def _withdraw(self, spare: Command) -> None:
        """An agent that has not heard its kill yet need never hear it."""
        earlier = self._spares.pop(_name(spare), [])
        self._spares[_name(spare)] = [*(each for each in earlier if each.time + SIGNAL_SECONDS > spare.time), spare]
        signals = self._by_trace.get(spare.trace_id, {}) if spare.trace_id else self.by_id
        for signal in [signal for signal in signals.values() if _withdraws(spare, signal)]:
            self._remove(signal)
            self._withdrawn[signal.id] = signal.expires

    def strongest(self, trace_id: str, run_id: str | None = None) -> Signal | None:
        signals = [s for s in self.matching((), [trace_id]) if run_id is None or s.run_id in ("", run_id)]
        return max(signals, key=lambda signal: STRENGTH[signal.action], default=None)

    def matching(self, services: Collection[str], traces: Collection[str]) -> list[Signal]:
        """With no filter, all. A signal that names no agent may be for any service."""
        if traces and not services:
            signals = [signal for trace_id in traces for signal in self._by_trace.get(trace_id, {}).values()]
        else:
            signals = [
                signal
                for signal in self.by_id.values()
                if not services or not signal.agent or signal.agent in services or signal.trace_id in traces
            ]
        return self._on_offer(signals)

    def addressed_to(self, id: str) -> list[Signal]:
        """Those for one run, or for a whole trace."""
        return self._on_offer(self._by_address.get(id, {}).values())

    def _on_offer(self, signals: Iterable[Signal]) -> list[Signal]:
        now = self._clock()
        return [_offer(signal, now) for signal in signals if signal.expires > now]

    @contextmanager
    def listener(self) -> Iterator[Subscriber]:
        """One that is counted, and that `close` ends."""
        self.listeners.add(listener := Subscriber())
        try:
            yield listener
        finally:
            self.listeners.remove(listener)

    def close(self) -> None:
        for listener in self.listeners:
            listener.close()

    @property
    def listening(self) -> int:
        return len(self.listeners)
