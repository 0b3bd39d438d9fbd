"""The real intake and engine, on a clock that the test moves."""

import tomllib
from collections import defaultdict
from functools import cache
from operator import attrgetter
from typing import Any, NoReturn

from spanwatch.control.kills import KillState, Reason, transition
from spanwatch.control.records import AnyRecord, Command, FindingRecord, Receipt, Signal, Verb
from spanwatch.detectors.base import BaseDetector
from spanwatch.detectors.loading import load_detectors
from spanwatch.engine.engine import Engine, by_end
from spanwatch.protocol.step import Step
from spanwatch.settings import Settings
from spanwatch.testing.trace import Trace

EPOCH = 1_800_000_000.0  # 2027-01-15 08:00 UTC
INSTANT = 0.001  # sets an order apart from what comes before and after it
DAY = 86400.0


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
        self.records: list[AnyRecord] = []
        self.findings: list[FindingRecord] = []
        self._saved: dict[tuple[str, Any], bytes] = {}  # as in a server's checkpoints
        self._played: dict[str, tuple[float, int]] = {}  # by trace: when it started, and how many spans it has sent

    def _start(self, settings: Settings) -> Engine:
        engine = Engine(settings, (lambda: self.now) if self._live else None, self._detectors, checkpoints=True)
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
        self.engine.runs.close_all()
        return self._collect()

    def order(
        self, verb: Verb, trace: Trace | None = None, *, agent: str = "", session: str = "", seconds: float = 0.0
    ) -> list[FindingRecord]:
        """An operator kills, spares, pauses or resumes. A spare or a pause lasts for `seconds`, or else for a day."""
        if (orders := self.engine.context.orders) is None:
            raise TypeError("orders need Simulation(live=True)")
        self.now += INSTANT
        command = Command(
            id=f"{verb} {self.now}",
            verb=verb,
            author="tester",
            reason="a test",
            time=self.now,
            until=self.now + (seconds or (0 if verb == "kill" else DAY)),
            trace_id=trace.trace_id if trace else "",
            session=session,
            agent=agent,
        )
        command.turn = orders.turn_of_order(self.now, max((each.rank for each in self.signals), default=0.0))
        self._hear(command)
        self.now += INSTANT
        return self._collect()

    def confirm(self, trace: Trace) -> None:
        """The trace's agent says that it has stopped."""
        for signal in self.signals:
            if signal.trace_id == trace.trace_id and signal.action == "kill":
                self._hear(Receipt(signal_id=signal.id, trace_id=trace.trace_id, status="stopped", time=self.now))

    def kills(self, trace: Trace) -> list[KillState]:
        """What has become of each kill of the trace that was sent or withheld."""
        events: defaultdict[str, list[Reason]] = defaultdict(list)
        for record in self.records:
            match record:
                case FindingRecord(action="kill", trace_id=trace.trace_id) if record.withheld:
                    events[record.id].append(record.withheld)
                case Signal(action="kill", trace_id=trace.trace_id):
                    events[record.id].append("signalled" if record.expires > self.now else "lapsed")
                case Receipt(trace_id=trace.trace_id) if record.status != "steered":
                    events[record.signal_id].append(record.status)
        return [transition(*reasons) for reasons in events.values()]

    @property
    def signals(self) -> list[Signal]:
        """The steers and kills that have gone out."""
        return [record for record in self.records if isinstance(record, Signal)]

    def review(self, finding: FindingRecord, *, right: bool | None) -> list[FindingRecord]:
        """A person says whether the finding was right, as with `spanwatch review`. None takes that back."""
        self._hear(finding.verdict(right, "tester", self.now))
        return self._collect()

    def accept(self, finding: FindingRecord) -> list[FindingRecord]:
        """An operator accepts the change that the finding tells of as the new normal, as with `spanwatch accept`."""
        self._hear(finding.acceptance("tester", "a test", self.now))
        return self._collect()

    def restart(self, outage: float = 0.0) -> None:
        """Keep only what checkpoints hold, as after a crash. The server is away for `outage` seconds."""
        self._collect()
        self._save()
        before, self.engine = self.engine, self._start(self.engine.context.settings)
        for erasure in before.context.erasures.orders.values():
            self.engine.context.hear(erasure)
        if before.context.orders:
            for command in sorted(before.context.orders.commands(), key=attrgetter("rank")):
                self.engine.context.hear(command)
        states = self.engine.state()
        for (name, key), value in self._saved.items():
            states[name].restore(key, value)
        self.engine.excuse(self.now, self.now + outage)
        self.now += outage

    def _save(self) -> None:
        """Like a server, it saves only what the engine says has changed."""
        for name, state in self.engine.state().items():
            for key in state.changed():
                self._saved.pop((name, key), None)
                if (value := state.dump(key)) is not None:
                    self._saved[name, key] = value

    def _hear(self, record: AnyRecord) -> None:
        self.records.append(record)
        self.engine.hear(record)

    def _collect(self) -> list[FindingRecord]:
        records = self.engine.drain().records
        if self._live:
            self._save()
        self.records += records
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
