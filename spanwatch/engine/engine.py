"""The run stage and the fleet stage in one process."""

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter

from spanwatch.control.records import AnyRecord, Judgement, Verdict
from spanwatch.detectors.base import BaseDetector
from spanwatch.engine.context import Context
from spanwatch.engine.fleet import Fleets
from spanwatch.engine.observation import observations_of
from spanwatch.engine.runs import Runs
from spanwatch.engine.stage import Output, Stage, State
from spanwatch.protocol.step import Step
from spanwatch.settings import Settings

LONGEST_STEPPED_GAP = 86400.0

by_end = attrgetter("end")


class Engine(Stage[Step]):
    def __init__(
        self,
        settings: Settings,
        clock: Callable[[], float] | None = None,
        detectors: Iterable[type[BaseDetector]] = (),
        *,
        checkpoints: bool = False,
        with_calls: bool = True,
    ) -> None:
        """With a `clock` the engine is live, and issues signals. `detectors` join those that the settings name.

        `checkpoints` says that its host saves its state, and `with_calls` that a closed run's summary lists its calls.
        """
        self.context = Context(settings, clock, detectors)
        self._checkpoints = checkpoints
        output = Output()
        self.fleets = Fleets(self.context, output=output, publish=self.context.publish)
        self.runs = Runs(self.context, output=output, observe=self.fleets.observe, with_calls=with_calls)
        self._state = {**self.runs.state(), **self.fleets.state()}

    def take(self, batch: Iterable[Step]) -> None:
        """Exporters group a batch by scope, so it is put back in the order in which its spans ended."""
        self.runs.take(sorted(batch, key=by_end), self.advance)

    def hear(self, record: AnyRecord) -> None:
        self.context.hear(record)
        self.runs.hear(record)
        self.fleets.hear(record)
        if isinstance(record, Verdict | Judgement):
            self.fleets.take(observations_of(record, self.context))

    def advance(self, now: float) -> None:
        if not self.context.live:  # a server's timers would have fired during a gap in a file
            stepped_until = self.fleets.due + LONGEST_STEPPED_GAP
            while (due := self.fleets.due) < min(now, stepped_until):
                self.runs.advance(due)
                self.fleets.advance(due)
        self.runs.advance(now)
        self.fleets.advance(now)

    def excuse(self, since: float, until: float) -> None:
        since = since or max(self.runs.outages.latest, self.fleets.outages.latest)
        self.runs.excuse(since, until)
        self.fleets.excuse(since, until)

    def drain(self) -> Output:
        output = self.runs.drain()
        if not self._checkpoints:  # nobody else asks, and the keys would pile up
            for state in self._state.values():
                state.changed()
        return output

    def state(self) -> Mapping[str, State]:
        return self._state

    def needs_saving(self) -> bool:
        return self.runs.needs_saving()

    def adopt_settings(self) -> None:
        self.runs.adopt_settings()
        self.fleets.adopt_settings()

    def configure(self, settings: Settings) -> None:
        """Raises UserError, and changes nothing, if the settings do not fit."""
        self.context.configure(settings)
        self.adopt_settings()

    def finish(self) -> None:
        """The input has ended, so no late span can come."""
        self.runs.close_all()
        self.runs.closed.shed(0)
