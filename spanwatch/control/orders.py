"""Operators' standing orders, and everything else that can keep a signal from going out."""

from collections.abc import Callable, Iterator

from spanwatch.detectors import Run
from spanwatch.records import AnyRecord, Command, Withheld

SIGNAL_SECONDS = 3600.0
STALE_SECONDS = 300.0


def covers(command: Command, run: Run) -> bool:
    return (
        command.trace_id in ("", run.trace_id)
        and command.run_id in ("", run.run_id)
        and command.agent in ("", run.agent)
        and command.session in ("", run.dimensions.get("session"))
    )


def _target(command: Command) -> tuple[str, str, str, str]:
    return command.trace_id, command.run_id, command.agent, command.session


class Orders:
    def __init__(self, clock: Callable[[], float], shadow: bool = False) -> None:
        self.clock = clock
        self.shadow = shadow
        self.holds: dict[str, Command] = {}  # pauses and spares
        self.kills: dict[str, Command] = {}
        self._kills_by_target: dict[str, list[Command]] = {}  # each step asks

    def hear(self, command: AnyRecord) -> None:
        if not isinstance(command, Command):
            return
        for order in self.lifted_by(command):
            del (self.kills if order.verb == "kill" else self.holds)[order.id]
        if command.verb != "resume":
            (self.kills if command.verb == "kill" else self.holds)[command.id] = command
        self._index()

    def _index(self) -> None:
        self._kills_by_target = {}
        for kill in self.kills.values():
            self._kills_by_target.setdefault(kill.trace_id or kill.session or kill.agent, []).append(kill)

    def lifted_by(self, command: Command) -> list[Command]:
        """A resume lifts every earlier order with the same target, and a spare the kills."""
        orders = {"resume": self.commands(), "spare": self.kills.values()}.get(command.verb, ())
        return [order for order in orders if _target(order) == _target(command) and order.time <= command.time]

    def expire(self) -> None:
        now = self.clock()
        self.holds = {key: hold for key, hold in self.holds.items() if hold.until > now}
        # A run that had begun by `until` may not have sent a span yet.
        self.kills = {key: kill for key, kill in self.kills.items() if kill.until + SIGNAL_SECONDS > now}
        self._index()

    def commands(self) -> Iterator[Command]:
        yield from self.holds.values()
        yield from self.kills.values()

    def kill_order(self, run: Run, began: float) -> Command | None:
        """An operator's order to kill this run, unless a later one spares it."""
        targets = run.trace_id, run.dimensions.get("session", ""), run.agent
        for kill in (kill for target in targets for kill in self._kills_by_target.get(target, ())):
            if covers(kill, run) and (kill.trace_id or began <= kill.until):
                spares = (hold for hold in self._holds_on(run) if hold.verb == "spare")
                if not any(spare.time > kill.time for spare in spares):
                    return kill
        return None

    def withheld(self, run: Run, fuse_blown: bool) -> Withheld:
        """Why a detector's signal to this run may not go out, or "" if it may."""
        if self.shadow:
            return "shadow"
        if self.clock() - run.now > STALE_SECONDS:
            return "stale"
        for hold in self._holds_on(run):
            return "spared" if hold.verb == "spare" else "paused"
        return "fuse" if fuse_blown else ""

    def _holds_on(self, run: Run) -> Iterator[Command]:
        return (hold for hold in self.holds.values() if hold.until > self.clock() and covers(hold, run))
