"""Each host behind the same few calls, for the contract tests."""

import time
import tomllib
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from spanwatch.control.records import FindingRecord
from spanwatch.control.signals import Signals
from spanwatch.detectors import Summary
from spanwatch.settings import Settings
from spanwatch.streams.replay import Replay
from spanwatch.testing import Simulation, Trace
from tests.support.server import Server
from tests.support.waiting import until


class Seen(Struct):
    """What a host says of a run."""

    status: str
    llm_calls: int
    tool_calls: int
    input_tokens: int
    killed: bool
    findings: list[FindingRecord]
    kills: list[str]  # their statuses


Condition = Callable[[Seen], object]


def _seen(run: Summary, findings: list[FindingRecord], kills: list[str]) -> Seen:
    own = [each for each in findings if each.trace_id == run.trace_id and each.detector == "probe"]
    return Seen(
        run.status, run.totals.llm_calls, run.totals.tool_calls, run.totals.input_tokens, run.killed, own, kills
    )


class Replayed:
    """It reads all that it has been sent, afresh for each question. Time passes only as other spans come."""

    def __init__(self, config: str) -> None:
        self._settings = Settings.model_validate(tomllib.loads(config))
        self._bodies: list[bytes] = []
        self._now = time.time()
        self._starts: dict[str, float] = {}

    def send(self, trace: Trace, spans: slice = slice(None)) -> None:
        start = self._starts.setdefault(trace.trace_id, self._now)
        self._bodies.append(trace.request(spans, start).SerializeToString())

    def settle(self) -> None:
        self._now += 60
        self.send(Trace("bystander").answer().end())

    def run_when(self, trace: Trace, condition: Condition) -> Seen:
        self.settle()
        replay = Replay(self._settings)
        results = list(replay.run(replay.intake.protobuf(body, None).steps for body in self._bodies))
        [run] = [each for each in results if isinstance(each, Summary) and each.trace_id == trace.trace_id]
        seen = _seen(run, [each for each in results if isinstance(each, FindingRecord)], [])
        assert condition(seen), seen
        return seen


class Simulated:
    def __init__(self, config: str) -> None:
        self._simulation = Simulation(config=config, live=True)

    def send(self, trace: Trace, spans: slice = slice(None)) -> None:
        simulation = self._simulation
        simulation.send(*simulation.engine.context.intake.protobuf(trace.protobuf(spans), None).steps)

    def settle(self) -> None:
        self._simulation.wait(1)

    def run_when(self, trace: Trace, condition: Condition) -> Seen:
        simulation = self._simulation
        for _ in range(10):
            runs = simulation.engine.runs
            run = runs.open.get(trace.trace_id) or runs.closed[trace.trace_id]
            kills = [kill.status for kill in simulation.kills(trace)]
            if condition(seen := _seen(run.summary(with_calls=False), simulation.findings, kills)):
                return seen
            simulation.wait(1)
        raise AssertionError(seen)

    def served(self, trace: Trace) -> str | None:
        signals = Signals(lambda: self._simulation.now)
        for record in self._simulation.records:
            signals.hear(record)
        signal = signals.strongest(trace.trace_id)
        return signal and signal.id

    def order(self, verb: Any, trace_id: str = "", **target: str) -> None:
        trace = Trace()
        trace.trace_id = trace_id
        self._simulation.order(verb, trace, **target)

    def confirm(self, trace: Trace, signal_id: str) -> None:
        self._simulation.confirm(trace)

    def review(self, finding: FindingRecord, right: bool) -> None:
        self._simulation.review(finding, right=right)

    def crash(self) -> None:
        self._simulation.restart()


class Served:
    def __init__(self, server: Server) -> None:
        self._server = server

    def send(self, trace: Trace, spans: slice = slice(None)) -> None:
        self._server.send(trace.protobuf(spans))

    def settle(self) -> None:
        """A run takes longer to close than what is on its way takes to arrive."""
        self.send(bystander := Trace("bystander").answer().end())
        self.run_when(bystander, lambda run: run.status == "finished")

    def run_when(self, trace: Trace, condition: Condition) -> Seen:
        def fits() -> Seen | None:
            answer = self._server.get(f"/api/runs/{trace.trace_id}")
            if answer.status != 200:
                return None
            detail = answer.json()
            findings = [each for each in detail["findings"] if each["detector"] == "probe"]
            kills = [kill["status"] for kill in detail["kills"]]
            seen = msgspec.convert(detail["run"] | {"findings": findings, "kills": kills}, Seen)
            if condition(seen):
                return seen
            time.sleep(0.1)
            return None

        return until(fits)

    def served(self, trace: Trace) -> str | None:
        signal = self._server.signal(trace.trace_id)
        return signal and signal["id"]

    def order(self, verb: str, **target: str) -> None:
        self._post("/api/commands", verb=verb, author="ops", reason="a test", **target)

    def confirm(self, trace: Trace, signal_id: str) -> None:
        self._post("/v1/receipts", signal_id=signal_id, trace_id=trace.trace_id)

    def review(self, finding: FindingRecord, right: bool) -> None:
        self._post("/api/verdicts", finding_id=finding.id, right=right, author="ops")

    def crash(self) -> None:
        self._server.kill()
        self._server.start()

    def _post(self, path: str, **body: object) -> None:
        answer = self._server.post(path, body)
        assert answer.status in (201, 204), answer


Driver = Replayed | Simulated | Served
