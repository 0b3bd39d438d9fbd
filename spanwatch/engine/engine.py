"""Both stages in one process. The engine does no I/O, and time is whatever its caller says."""

from collections.abc import Callable, Iterable
from operator import attrgetter

from spanwatch.detectors.base import BaseDetector
from spanwatch.engine.context import Context
from spanwatch.engine.fleet import Fleets
from spanwatch.engine.runs import Runs
from spanwatch.records import AnyRecord
from spanwatch.settings import Settings
from spanwatch.spans.step import Step

by_end = attrgetter("end")


class Engine:
    def __init__(
        self, settings: Settings, clock: Callable[[], float] | None = None, detectors: Iterable[type[BaseDetector]] = ()
    ) -> None:
        """With a `clock` the engine is live, and issues signals. `detectors` join those that the settings name."""
        self.context = Context(settings, clock, detectors)
        self.records: list[AnyRecord] = []
        self.fleets = Fleets(self.context, self.context.publish, self.records)
        self.runs = Runs(self.context, self.fleets.observe, self.records)

    def add(self, steps: Iterable[Step]) -> None:
        """Exporters group a batch by scope, so it is put back in the order in which its spans ended."""
        self.runs.add(sorted(steps, key=by_end), self.advance)

    def advance(self, now: float) -> None:
        self.runs.advance(now)
        self.fleets.advance(now)

    def finish(self) -> None:
        """The input has ended: close every run."""
        self.runs.finish()

    def configure(self, settings: Settings) -> None:
        self.context.configure(settings)
        self.runs.adopt_settings()
        self.fleets.adopt_settings()

    def take_records(self) -> list[AnyRecord]:
        records = self.records.copy()
        self.records.clear()
        return records
