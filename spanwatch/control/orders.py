"""Operators' standing orders: kills, and the pauses and spares that hold detectors' signals back."""

from collections.abc import Callable, Iterator
from heapq import heappop, heappush

from spanwatch.control.erasures import Erasures, digest_of, same
from spanwatch.control.kills import SIGNAL_SECONDS
from spanwatch.detectors import Run
from spanwatch.records import AnyRecord, Command, Erasure

STALE_SECONDS = 300.0  # a run that we hear of this late may be long over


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
        self._by_name: dict[str, dict[str, Command]] = {}  # each step asks
        self._ends: list[tuple[float, str]] = []  # a heap

    def hear(self, record: AnyRecord) -> None:
        if isinstance(record, Erasure):
            self._erase(record)
        if not isinstance(record, Command):
            return
        self.just_lifted = self.lifted_by(record)
        for order in self.just_lifted:
            self._remove(order.id)
        if record.verb != "resume":
            is_kill = record.verb == "kill"
            self._keep(record)
            # A run that had begun by a kill's `until` may not have sent a span yet.
            heappush(self._ends, (record.until + SIGNAL_SECONDS if is_kill else record.until, record.id))
        self.on_change()

    def _keep(self, order: Command) -> None:
        order = self.erasures.command(order)
        (self.kills if order.verb == "kill" else self.holds)[order.id] = order
        self._by_name.setdefault(_name(order), {})[order.id] = order

    def _erase(self, erasure: Erasure) -> None:
        if erasure.id not in self.erasures.orders:
            self.erasures.add(erasure)
            for order in list(self.commands()):
                self._keep(order)
            self.on_change()

    def _remove(self, order_id: str) -> None:
        if order := self.kills.pop(order_id, None) or self.holds.pop(order_id, None):
            named = self._by_name[_name(order)]
            del named[order_id]
            if not named:
                del self._by_name[_name(order)]

    def lifted_by(self, command: Command) -> list[Command]:
        """A resume lifts the order that it names, or else all earlier ones with its target. A spare lifts kills."""
        verbs = {"resume": ("kill", "spare", "pause"), "spare": ("kill",)}.get(command.verb)
        if verbs is None:
            return []
        return [
            order
            for order in self._by_name.get(_name(command), {}).values()
            if order.verb in verbs and _target(order) == _target(command) and order.time <= command.time
            if command.order_id in ("", order.id)
        ]

    def expire(self) -> None:
        now = self.clock()
        while self._ends and self._ends[0][0] <= now:
            self._remove(heappop(self._ends)[1])

    def commands(self) -> Iterator[Command]:
        yield from self.holds.values()
        yield from self.kills.values()

    def kills_of(self, run: Run, began: float) -> list[Command]:
        """The orders to kill this run, but for those that a later one spares it from."""
        kills = [order for order in self._on(run) if order.verb == "kill" and (order.trace_id or began <= order.until)]
        if not kills:
            return kills
        spared = max((hold.time for hold in self._holds_on(run) if hold.verb == "spare"), default=0.0)
        return [kill for kill in kills if kill.time >= spared]

    def hold_on(self, run: Run) -> Command | None:
        return next(self._holds_on(run), None)

    def _holds_on(self, run: Run) -> Iterator[Command]:
        return (order for order in self._on(run) if order.verb != "kill" and order.until > self.clock())

    def _on(self, run: Run) -> Iterator[Command]:
        for name in dict.fromkeys((run.trace_id, _session(run.dimensions.get("session", "")), run.agent, "")):
            if named := self._by_name.get(name):
                yield from (order for order in named.values() if covers(order, run))
