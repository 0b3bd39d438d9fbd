"""Holds the signals in force, and hands each to whoever is waiting for it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Annotated, Literal

import msgspec
from msgspec.structs import asdict

from spanwatch.common.formats import Format
from spanwatch.common.maps import BoundedMap, Index, SavedMap
from spanwatch.control.kills import SIGNAL_SECONDS, session_digest
from spanwatch.control.listeners import Audience, Subscriber, address, is_wanted
from spanwatch.control.records import AnyRecord, Command, Receipt, Signal
from spanwatch.detectors.finding import STRENGTH
from spanwatch.protocol.stream import MOST_SIGNALS

SIGNAL: Format[Signal] = Format("a signal", Signal)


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


class Signals:
    """A spare withdraws the signals that were decided before it, whichever of the two is heard first."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.by_id: SavedMap[str, Signal] = SavedMap(
            SIGNAL.pack, SIGNAL.unpack, MOST_SIGNALS, expires=attrgetter("expires"), on_drop=self._forget
        )
        self.audience = Audience()
        self.listeners: set[Subscriber] = set()  # of flags too
        self.highest_rank = 0.0
        self._clock = clock
        self._by_trace: Index[str, str, Signal] = Index()
        self._by_address: Index[str, str, Signal] = Index()
        # Both are kept for as long as a signal lasts, even if the spare is lifted.
        self._withdrawn: BoundedMap[str, float] = BoundedMap(expires=float)  # the ids of signals, and when they expire
        self._spares: BoundedMap[str, list[Command]] = BoundedMap(  # by their target's name, the latest last
            expires=lambda spares: spares[-1].time + SIGNAL_SECONDS
        )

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
            self._withdrawn.put(signal.id, signal.expires)
            return
        self.by_id.put(signal.id, signal)
        self._by_trace.add(signal.trace_id, signal.id, signal)
        self._by_address.add(address(signal), signal.id, signal)
        self.highest_rank = max(self.highest_rank, signal.rank)
        self.audience.tell(_offer(signal, self._clock()))

    def _forget(self, id: str, signal: Signal) -> None:
        self._by_trace.remove(signal.trace_id, id)
        self._by_address.remove(address(signal), id)

    def expire(self) -> None:
        for kept in self.by_id, self._withdrawn, self._spares:
            kept.expire(self._clock())

    def _withdraw(self, spare: Command) -> None:
        """An agent that has not heard its kill yet need never hear it."""
        name = spare.trace_id or session_digest(spare.session) or spare.agent
        earlier = [each for each in self._spares.get(name, ()) if each.time + SIGNAL_SECONDS > spare.time]
        self._spares.put(name, [*earlier, spare])
        for signal in self._by_trace.of(spare.trace_id) if spare.trace_id else list(self.by_id.values()):
            if _withdraws(spare, signal):
                self.by_id.drop(signal.id)
                self._withdrawn.put(signal.id, signal.expires)

    def strongest(self, trace_id: str, run_id: str | None = None) -> Signal | None:
        signals = [s for s in self.matching((), [trace_id]) if run_id is None or s.run_id in ("", run_id)]
        return max(signals, key=lambda signal: STRENGTH[signal.action], default=None)

    def matching(self, services: Collection[str], traces: Collection[str]) -> list[Signal]:
        if traces and not services:
            return self._on_offer(signal for trace_id in traces for signal in self._by_trace.of(trace_id))
        return self._on_offer(signal for signal in self.by_id.values() if is_wanted(signal, services, traces))

    def addressed_to(self, id: str) -> list[Signal]:
        """Those for one run, or for a whole trace."""
        return self._on_offer(self._by_address.of(id))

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
