"""The real intake and engine, on a clock that the test moves."""

import tomllib
from functools import cache
from typing import Any, NoReturn

from spanwatch.detectors.base import BaseDetector
from spanwatch.detectors.loading import load_detectors
from spanwatch.engine.engine import Engine, by_end
from spanwatch.records import FindingRecord, Signal
from spanwatch.settings import Settings
from spanwatch.spans.step import Step
from spanwatch.testing.trace import Trace

EPOCH = 1_800_000_000.0  # 2027-01-15 08:00 UTC


class Simulation:
    """Runs one detector with these `settings`, or without one every default detector. `config` is a settings file.

    A detector that raises fails the test. With `live` it is a server, which sends signals, and else it is a replay.
    """

    def __init__(
        self, detector: type[BaseDetector] | None = None, /, config: str = "", live: bool = False, **settings: Any
    ) -> None:
        values = tomllib.loads(config)
        tables = values.setdefault("detectors", {})
        if detector:
            others = _default_names() - {detector.name}
            tables.update({name: {"enabled": False} for name in others - tables.keys()})
            tables.setdefault(detector.name, {}).update(settings)
        elif settings:
            raise TypeError("settings need a detector; for the default ones, use `config`")
        self.now = EPOCH
        self._detectors = [detector] if detector else []
        self._live = live
        self.engine = self._start(Settings.model_validate(values))
        self.signals: list[Signal] = []
        self.findings: list[FindingRecord] = []
        self._played: dict[str, tuple[float, int]] = {}  # by trace: when it started, and how many spans it has sent

    def _start(self, settings: Settings) -> Engine:
        engine = Engine(settings, (lambda: self.now) if self._live else None, self._detectors)
        for plugin in engine.context.plugins:
            plugin.fault = _fail  # type: ignore[method-assign]
        return engine

    def play(self, *traces: Trace, together: bool = False) -> list[FindingRecord]:
        """Send the traces one after another, or side by side, and return the findings that this brings.

        Each span arrives as it ends. A trace that was played before sends only the spans that it has gained.
        """
        known = len(self.findings)
        for group in [traces] if together else [(trace,) for trace in traces]:
            self.send(*sorted((step for trace in group for step in self.steps(trace)), key=by_end))
        return self.findings[known:]

    def steps(self, trace: Trace) -> list[Step]:
        """What intake makes of the trace's unsent spans, for a test that sends them in an order of its own."""
        start, sent = self._played.get(trace.trace_id, (self.now, 0))
        self._played[trace.trace_id] = start, len(trace.spans)
        request = trace.request(slice(sent, None), start)
        return self.engine.context.intake.protobuf(request.SerializeToString(), None).steps

    def send(self, *steps: Step) -> list[FindingRecord]:
        """The steps arrive in this order, and none before its end."""
        for step in steps:
            step.arrival = self.now = max(self.now, step.end)
            self.engine.advance(self.now)
            self.engine.take([step])
        return self._collect()

    def wait(self, seconds: float) -> list[FindingRecord]:
        """Let time pass: timers fire, and runs close after their root or when idle."""
        until = self.now + seconds
        tick = max(1.0, seconds / 1000)
        while self.now < until:
            self.now = min(until, self.now + tick)
            self.engine.advance(self.now)
        return self._collect()

    def finish(self) -> list[FindingRecord]:
        """Close every open run now."""
        self.engine.close_runs()
        return self._collect()

    def review(self, finding: FindingRecord, *, right: bool) -> list[FindingRecord]:
        """A person says whether the finding was right, as with `spanwatch review`."""
        self.engine.hear(finding.verdict(right, "tester", self.now))
        return self._collect()

    def restart(self) -> None:
        """Keep only what a checkpoint holds, as after a crash."""
        before, self.engine = self.engine, self._start(self.engine.context.settings)
        for old, new in zip(before.state().values(), self.engine.state().values(), strict=True):
            for key in old.keys():  # noqa: SIM118 (not a dict)
                new.restore(key, old.dump(key) or b"")

    def _collect(self) -> list[FindingRecord]:
        records = self.engine.drain().records
        self.signals += [record for record in records if isinstance(record, Signal)]
        fresh = [record for record in records if isinstance(record, FindingRecord)]
        self.findings += fresh
        return fresh


def detect(detector: type[BaseDetector] | None, /, *traces: Trace, **settings: Any) -> list[FindingRecord]:
    """All that the detector finds in these runs, played one after another and then closed."""
    simulation = Simulation(detector, **settings)
    simulation.play(*traces)
    simulation.finish()
    return simulation.findings


@cache
def _default_names() -> set[str]:
    return {plugin.name for plugin in load_detectors([], {})}


def _fail(kind: str, message: str) -> NoReturn:
    raise AssertionError(f"the detector is at fault: {message}")
