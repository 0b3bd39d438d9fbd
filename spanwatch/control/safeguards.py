"""All that can keep a detector's signal from going out: shadow mode, a backlog, operators' orders and the fuse."""

from collections.abc import Callable, Mapping
from typing import Any

from spanwatch.control.fuse import Fuse
from spanwatch.control.orders import STALE_SECONDS, Orders
from spanwatch.control.records import Withheld
from spanwatch.detectors import Run
from spanwatch.detectors.plugin import Plugin


class Safeguards:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.orders = Orders(clock)
        self.plugins: list[Plugin] = []  # the fleet detectors that it needs run
        self.sent_already: Callable[[str], bool] = lambda signal_id: False  # for a host that replays its input
        self._shadow = self._fused = False

    def configure(self, shadow: bool, fuse: Mapping[str, Any]) -> None:
        self._shadow, self._fused = shadow, fuse["enabled"]
        self.plugins = [Plugin(Fuse, Fuse.name, fuse, "record", timed=False)] if self._fused else []

    def withheld(self, run: Run, detector: Plugin, signal_id: str) -> Withheld:
        """Why this detector's signal to this run may not go out, or "" if it may."""
        if self.sent_already(signal_id):  # before a crash: nothing that has happened since can undo that
            return ""
        if self._shadow:
            return "shadow"
        if abs(self.clock() - run.now) > STALE_SECONDS:
            return "stale"
        if hold := self.orders.hold_on(run):
            return "spared" if hold.verb == "spare" else "paused"
        return "fuse" if self.counts_kills_of(detector) and run.published(Fuse) else ""

    def counts_kills_of(self, detector: Plugin) -> bool:
        return self._fused and bool(detector.cls.fused)

    def count_kill(self, run: Run, others_going: int) -> None:
        """Each run is counted once, by this or by `count_healthy`, whether or not its signal goes out."""
        run.report(Fuse, "", others_going + 1)

    def count_healthy(self, run: Run) -> None:
        if self._fused:
            run.report(Fuse, "", 0)


def blown_fuses(published: Mapping[tuple[str, str, str], Any]) -> int:
    return sum(detector == Fuse.name and blown is True for (detector, _, _), blown in published.items())
