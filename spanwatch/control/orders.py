"""Operators' standing orders: kills, and the pauses and spares that hold detectors' signals back."""

from collections.abc import Callable, Iterator
from heapq import heappop, heappush

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from spanwatch.common.maps import Index
from spanwatch.control.erasures import Erasures, digest_of, same
from spanwatch.control.kills import SIGNAL_SECONDS
from spanwatch.control.records import AnyRecord, Command, Erasure
from spanwatch.detectors import Run

STALE_SECONDS = 300.0  # a run that we hear of this late may be long over
SKEW_SECONDS = 2.0  # between the clocks of two workers
TURN_SECONDS = 0.001  # between the ranks of two orders


def covers(order: Command, run: Run) -> bool:
    return (
        order.trace_id in ("", run.trace_id)
        and order.run_id in ("", run.run_id)
        and order.agent in ("", run.agent)
        and (not order.session or same("session", order.session, run.dimensions.get("session", "")))
    )


def _session(session: str) -> str:
    """The same before and after the session is erased."""
    return session and digest_of("session", session)


def _target(order: Command) -> tuple[str, str, str, str]:
    return order.trace_id, order.run_id, order.agent, _session(order.session)


def _name(order: Command) -> str:
    """The narrowest part of its target, or "" for a pause of all agents."""
    return order.trace_id or _session(order.session) or order.agent


class Orders:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.holds: dict[str, Command] = {}  # pauses and spares, by id
        self.kills: dict[str, Command] = {}
        self.erasures = Erasures()
        self.just_lifted: list[Command] = []  # by the latest order
        self.on_change: Callable[[], None] = lambda: None
        self._by_name: Index[str, str, Command] = Index()  # each step asks
        self._ends: list[tuple[float, str]] = []  # a heap
        self._highest_rank = 0.0
        self._latest = 0.0  # the clock's last reading, or the time of an order if that is later

    def turn_of_order(self, now: float, signals_rank: float) -> float | UnsetType:
        """A new order comes after all orders and signals, even those from a clock that was ahead."""
        highest = max(self._highest_rank, signals_rank)
        return highest + TURN_SECONDS if highest > now else UNSET

    def turn_of_signal(self) -> float | UnsetType:
        """A new signal comes after the orders that seem to lie ahead, and before the next."""
        return self._highest_rank + TURN_SECONDS / 2 if self._highest_rank > self.clock() else UNSET

    def hear(self, record: AnyRecord) -> None:
        if isinstance(record, Erasure):
            self._erase(record)
        if not isinstance(record, Command):
            return
        self.just_lifted = self.lifted_by(record)
        for order in self.just_lifted:
            self._remove(order.id)
        self._highest_rank = max(self._highest_rank, record.rank)
        if record.verb != "resume" and record.id not in self.kills and record.id not in self.holds:
            self._latest = max(self._latest, record.time)
            self._begin(record)
        self.on_change()

    def _begin(self, order: Command) -> None:
        self._keep(order)
        # A run that had begun by a kill's `until` may not have sent a span yet.
        heappush(self._ends, (order.until + SIGNAL_SECONDS if order.verb == "kill" else order.until, order.id))

    def _follow_clock(self) -> float:
        """Orders go back with it. Else a kill of an agent's runs would cover all that begin until it has caught up."""
        now, latest = self.clock(), self._latest
        self._latest = now
        if latest > now + SKEW_SECONDS:
            for order in [order for order in self.commands() if order.time > now]:
                time = order.time - (latest - now)
                self._begin(replace(order, time=time, until=time + (order.until - order.time), turn=order.rank))
                self.on_change()
        return now

    def _keep(self, order: Command) -> None:
        order = self.erasures.command(order)
        (self.kills if order.verb == "kill" else self.holds)[order.id] = order
        self._by_name.add(_name(order), order.id, order)

    def _erase(self, erasure: Erasure) -> None:
        if erasure.id not in self.erasures.orders:
            self.erasures.add(erasure)
            for order in list(self.commands()):
                self._keep(order)
            self.on_change()

    def _remove(self, order_id: str) -> None:
        if order := self.kills.pop(order_id, None) or self.holds.pop(order_id, None):
            self._by_name.remove(_name(order), order_id)

    def lifted_by(self, command: Command) -> list[Command]:
        """A resume lifts the order that it names, or else all earlier ones with its target. A spare lifts kills."""
        verbs = {"resume": ("kill", "spare", "pause"), "spare": ("kill",)}.get(command.verb)
        if verbs is None:
            return []
        return [
            order
            for order in self._by_name.of(_name(command))
            if order.verb in verbs and _target(order) == _target(command) and order.rank <= command.rank
            if command.order_id in ("", order.id)
        ]

    def expire(self) -> None:
        now = self._follow_clock()
        while self._ends and self._ends[0][0] <= now:
            self._remove(heappop(self._ends)[1])

    def commands(self) -> Iterator[Command]:
        yield from self.holds.values()
        yield from self.kills.values()

    def kills_of(self, run: Run, began: float) -> list[Command]:
        """The orders to kill this run, but for those that a later one spares it from."""
        self._follow_clock()
        kills = [order for order in self._on(run) if order.verb == "kill" and (order.trace_id or began <= order.until)]
        if not kills:
            return kills
        spared = max((hold.rank for hold in self._holds_on(run) if hold.verb == "spare"), default=0.0)
        return [kill for kill in kills if kill.rank >= spared]

    def hold_on(self, run: Run) -> Command | None:
        return next(self._holds_on(run), None)

    def _holds_on(self, run: Run) -> Iterator[Command]:
        return (order for order in self._on(run) if order.verb != "kill" and order.until > self.clock())

    def _on(self, run: Run) -> Iterator[Command]:
        for name in dict.fromkeys((run.trace_id, _session(run.dimensions.get("session", "")), run.agent, "")):
            if named := self._by_name.get(name):
                yield from (order for order in named.values() if covers(order, run))
