"""The host for files: span time is arrival time, and nothing is sent."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from spanwatch.detectors.base import BaseDetector
from spanwatch.detectors.run import Summary
from spanwatch.engine.engine import Engine, by_end
from spanwatch.engine.run import RunState
from spanwatch.intake.files.reading import read_files
from spanwatch.records import FindingRecord
from spanwatch.settings import Settings
from spanwatch.spans.step import Step
from spanwatch.streams.file_clock import FileClock


class Replay:
    def __init__(
        self, settings: Settings, detectors: Iterable[type[BaseDetector]] = (), with_calls: bool = True
    ) -> None:
        self.engine = Engine(settings, detectors=detectors)
        self.intake = self.engine.context.intake
        self._with_calls = with_calls
        self._summaries: list[Summary] = []
        # A run is told once, when no late span can change it any more.
        self.engine.runs.closed.retire = self._retire

    def _retire(self, run: RunState) -> None:
        if run.real:
            self._summaries.append(run.summary(self._with_calls))

    def run(self, batches: Iterable[Iterable[Step]]) -> Iterator[FindingRecord | Summary]:
        """Each finding as it is made, and one summary a run."""
        engine, clock = self.engine, FileClock()
        for steps in batches:
            ordered = sorted(steps, key=by_end)
            clock.stamp(ordered)
            engine.runs.add(ordered, engine.advance)
            if engine.records or self._summaries or len(engine.runs.touched) > 1000:
                yield from self._output()
        engine.finish()
        engine.runs.closed.shed(0)
        yield from self._output()

    def _output(self) -> list[FindingRecord | Summary]:
        self.engine.runs.touched.clear()
        self.engine.fleets.touched.clear()
        findings = [record for record in self.engine.take_records() if isinstance(record, FindingRecord)]
        summaries, self._summaries = self._summaries, []
        return [*findings, *summaries]

    def read(
        self, paths: Sequence[Path], warn: Callable[[str], None] | None = None, progress: bool = False
    ) -> Iterator[list[Step]]:
        """The steps in the files. `warn` hears of those that could not be read."""
        for decoded in read_files(paths, self.intake, progress):
            if warn and decoded.reason:
                warn(decoded.reason)
            yield decoded.steps

    def files(
        self, paths: Sequence[Path], warn: Callable[[str], None] | None = None, progress: bool = False
    ) -> Iterator[FindingRecord | Summary]:
        return self.run(self.read(paths, warn, progress))
