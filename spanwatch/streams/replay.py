"""The host for files: span time is arrival time, and nothing is sent."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

from spanwatch.control.records import FindingRecord
from spanwatch.detectors.run import Summary
from spanwatch.engine.engine import Engine, by_end
from spanwatch.intake.files.reading import read_files
from spanwatch.protocol.step import Step
from spanwatch.recording.recorder import Recorder
from spanwatch.settings import Settings

if TYPE_CHECKING:
    from spanwatch.streams.rehearsal import Rehearsal

FAR_SECONDS = 180 * 86400
MOST_VOTES = 1000


class FileClock:
    """A span arrives as it ends, unless its clock is years from that of the spans around it. Then it arrives with
    them, or it would close every run and age every baseline. When such spans outnumber the rest, time has moved."""

    def __init__(self) -> None:
        self._now = 0.0
        self._votes = 0

    def stamp(self, steps: list[Step]) -> None:
        """`steps` are in order of their end."""
        if steps and self._now - FAR_SECONDS < steps[0].arrival and steps[-1].arrival < self._now + FAR_SECONDS:
            self._now, self._votes = steps[-1].arrival, min(self._votes + len(steps), MOST_VOTES)
            return
        if len(steps) > self._votes:
            self._now, self._votes = steps[len(steps) // 2].arrival, len(steps)
        for step in steps:
            if abs(step.arrival - self._now) < FAR_SECONDS:
                self._now, self._votes = step.arrival, min(self._votes + 1, MOST_VOTES)
            elif self._votes:
                step.arrival, self._votes = self._now, self._votes - 1
            else:
                self._now = step.arrival


class Replay:
    def __init__(self, settings: Settings, with_calls: bool = True) -> None:
        self._engine = Engine(settings, with_calls=with_calls)
        self._clock = FileClock()
        self.context = self._engine.context
        self.intake = self.context.intake
        self.recorder: Recorder | None = None
        self.rehearsal: Rehearsal | None = None

    def keep_content(self) -> None:
        """From now on `recorder` holds the content of every run that is read."""
        self.recorder = Recorder(self.context.settings.recording.masking(), most_bytes=inf)
        self.intake.tap = self.recorder.take

    def rehearse(self) -> "Rehearsal":
        """Once `run` is over, the rehearsal has the messages that it would have drawn."""
        from spanwatch.streams.rehearsal import Rehearsal  # alerts are slow to import

        self.rehearsal = Rehearsal(self.context.settings)
        return self.rehearsal

    def run(self, batches: Iterable[Iterable[Step]]) -> Iterator[FindingRecord | Summary]:
        """Each finding as it is made, and one summary a run."""
        for steps in batches:
            yield from self._take(steps)
        self._engine.finish()
        yield from self._output()

    def learn_from(self, batches: Iterable[list[Step]]) -> Iterator[Step]:
        """Pass the steps on. Once they are used up, `context.published` holds what the detectors learned."""
        for steps in batches:
            yield from steps
            self._take(steps)
        self._engine.finish()

    def _take(self, steps: Iterable[Step]) -> list[FindingRecord | Summary]:
        ordered = sorted(steps, key=by_end)
        self._clock.stamp(ordered)
        self._engine.take(ordered)
        return self._output(ordered)

    def _output(self, steps: Sequence[Step] = ()) -> list[FindingRecord | Summary]:
        output = self._engine.drain()
        if self.rehearsal:
            self.rehearsal.hear(steps, output.records)
        return [*(record for record in output.records if isinstance(record, FindingRecord)), *output.summaries]

    def read(
        self, paths: Sequence[Path], warn: Callable[[str], None] | None = None, progress: bool = False
    ) -> Iterator[list[Step]]:
        """The steps in the files. `warn` hears of those that could not be read."""
        for decoded in read_files(paths, self.intake, progress):
            if warn and decoded.reason:
                warn(decoded.reason)
            yield decoded.steps
