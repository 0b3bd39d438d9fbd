"""Restarts, outages of any length, reloads and agents that resend change no finding and no total, on either server."""

import asyncio
import random
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from msgspec.structs import astuple, replace

from spanwatch.control.records import FindingRecord
from spanwatch.detectors import Summary
from spanwatch.detectors.plugin import faults
from spanwatch.engine import packing
from spanwatch.history import History
from spanwatch.history.store import records, runs
from spanwatch.settings import Settings
from spanwatch.streams.embedded.host import Embedded
from spanwatch.streams.kafka import outgoing
from spanwatch.testing import Trace
from tests.hosts.crashes import START, Clock, Day
from tests.support.memory_cluster import MemoryCluster
from tests.support.samples import healthy, looping

OUTAGES = [0.5, 8, 45, 700, 3600, 7 * 86400]
RETRY_SECONDS = 2  # the longest that the agent library waits
BUDGET_ADDED_BY = 20  # seconds, well before it is due
LAST_TIMER = 150  # seconds that the server must listen, after the last span, for every run to close


class Span(NamedTuple):
    end: float
    request: bytes


def settings(folder: Path, with_budget: bool, noise: int = 0) -> Settings:
    budgets = {"quick": {"seconds": 15}, "spring": {"tokens": 25_000}, "greedy": {"steps": 8}}
    return Settings.model_validate(
        {
            "server": {"data_dir": folder},
            "kafka": {"partitions": 2},
            "runs": {"grace_seconds": 2, "idle_seconds": 80},
            "detectors": {
                "stall": {"seconds": 30},
                "budget": {"agents": budgets | ({"hung": {"seconds": 60}} if with_budget else {})},
                "cost_spike": {"warm_up": 100 + noise},
            },
        }
    )


def trace_of(kind: str, **options: Any) -> Trace:
    if kind == "looping":
        return looping(kind, turns=16, **options).end()
    trace = healthy(kind, **options) if kind == "quick" else Trace(kind, **options)
    for number in range(1, {"quick": 0, "hung": 2, "stalled": 2}.get(kind, 20) + 1):
        if kind == "spring":  # its spans have running sums
            trace.model(input_tokens=1000 * number, output_tokens=10 * number)
        else:
            trace.turn("read", {"page": number}, f"page {number}")
    return trace.answer().end() if kind in ("spring", "greedy") else trace


def spans_of_a_day(rng: random.Random) -> list[Span]:
    """Agents go on with their work whether or not the server is there."""
    spans = []
    for kind in ["quick"] * 6 + ["spring", "greedy", "looping", "hung", "hung", "stalled", "rootless"]:
        trace = trace_of(kind, seed=rng.random(), start=START + rng.uniform(1, 25))
        for number in range(len(trace.spans)):
            request = trace.request(slice(number, number + 1))
            [group] = request.resource_spans[0].scope_spans
            if kind == "spring":
                group.scope.name = "org.springframework.boot"
            spans.append(Span(group.spans[0].end_time_unix_nano / 1e9, request.SerializeToString()))
    return sorted(spans, key=lambda span: span.end)


class OneServer:
    """The real embedded host, on its real files."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    async def start(self, settings: Settings) -> None:
        self._host, started = Embedded(settings, watchdog=None), asyncio.Event()
        self._work = asyncio.create_task(self._host.run(started.set))
        await started.wait()

    async def stop(self, crash: bool) -> None:
        async def nothing() -> None:
            pass

        if crash:  # whatever it was in the middle of is abandoned too
            self._host._save = self._host._follower.catch_up = nothing
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others if crash else [self._work]:
            task.cancel()
        await asyncio.wait(others)

    async def send(self, request: bytes) -> None:
        await self._host.submit(self._host.context.intake.protobuf(request, self._clock.now).steps)
        self._host.flush()

    async def tick(self, save: bool) -> None:
        self._host._advance()
        if save:
            await self._host._save()

    def reload(self, settings: Settings) -> None:
        self._host.configure(settings)

    def result(self) -> tuple[list[Summary], list[Any]]:
        with closing(History(self._host.history.path, self._host.settings.history)) as history, history.read() as db:
            return [run.summary for run in runs.load(db, "1")], records.load(db, "1")


class Cluster:
    """Two real workers on a log in memory."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._day = clock, None

    async def start(self, settings: Settings) -> None:
        if self._day is None:
            self._day = Day(MemoryCluster(settings, workers=2), self._clock)
        else:
            self._day.cluster.settings = settings
            await self._day.cluster.restart()
        for worker in self._day.cluster.workers:
            self._day.append(worker.host._worker._outage())

    async def stop(self, crash: bool) -> None:
        if not crash:
            await self._day.cluster.settle()
        for worker in self._day.cluster.workers:
            await worker.crash()

    async def send(self, request: bytes) -> None:
        self._day.now = self._clock.now
        self._day.send(request)

    async def tick(self, save: bool) -> None:
        topics = self._day.topics
        self._day.append([outgoing.tick(topics, number, self._clock.now) for number in range(topics.partitions)])
        await self._day.cluster.settle(save)

    def reload(self, settings: Settings) -> None:
        for worker in self._day.cluster.workers:
            worker.host.configure(settings)

    def result(self) -> tuple[list[Summary], list[Any]]:
        summaries = {(run.trace_id, run.first_arrival): run for run in self._day.summaries()}
        return list(summaries.values()), self._day.records(FindingRecord)


async def live(kind: Callable, folder: Path, clock: Clock, spans: list[Span], rng: random.Random | None) -> Any:
    """With `rng` the server is disturbed. Returns each run's totals, and the findings about runs."""
    clock.now, server = START, kind(clock)
    budget_at = rng.randrange(BUDGET_ADDED_BY) if rng else -1
    await server.start(settings(folder, budget_at < 0))
    sent, retry_at, listened, quiet = 0, 0.0, 0, 0
    while quiet < LAST_TIMER:
        clock.now, listened, quiet = clock.now + 1, listened + 1, quiet + 1
        while clock.now >= retry_at and sent < len(spans) and spans[sent].end <= clock.now:
            await server.send(spans[sent].request)
            sent, quiet = sent + 1, 0
        await server.tick(save=bool(rng) and rng.random() < 0.2)
        if rng and (listened == budget_at + 1 or rng.random() < 0.05):
            server.reload(settings(folder, listened > budget_at, noise=rng.randrange(3)))
        if rng and rng.random() < (0.12 if sent < len(spans) else 0.02) and clock.now > retry_at:
            await server.stop(crash=rng.random() < 0.5)
            # The short ones are the likelier, so that several fall within one run.
            clock.now += (outage := min(rng.choices(OUTAGES, k=2)))
            await server.start(settings(folder, listened > budget_at, noise=rng.randrange(3)))
            sent, quiet = max(0, sent - rng.randrange(8)), 0  # their answers were lost
            retry_at = clock.now + rng.uniform(0, min(outage, RETRY_SECONDS))
    await server.stop(crash=False)
    summaries, said = server.result()
    totals = [
        (run.trace_id, run.status, astuple(replace(run.totals, cost_usd=round(run.totals.cost_usd, 9))))
        for run in summaries
    ]
    about_runs = [each for each in said if isinstance(each, FindingRecord) and each.scope == "run"]
    # A signal that an outage kept from its run goes out again, with the same verdict.
    first = {}
    for each in sorted(about_runs, key=lambda each: each.time):
        first.setdefault((each.trace_id, each.detector, each.subject, each.action), each)
    return sorted(totals), {(each.agent, each.detector, each.action, each.span_id, each.id) for each in first.values()}


@pytest.mark.parametrize("kind", [OneServer, Cluster])
@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 30))])
def test_findings_and_totals_are_those_of_an_undisturbed_run(seed, kind, tmp_path, monkeypatch):
    monkeypatch.setattr("spanwatch.common.clock.now", clock := Clock())
    faults.clear()
    spans = spans_of_a_day(rng := random.Random(seed))
    calm = asyncio.run(live(kind, tmp_path / "calm", clock, spans, None))
    expected = {("hung", "budget"), ("greedy", "budget"), ("stalled", "stall"), ("looping", "loop")}
    assert {finding[:2] for finding in calm[1]} >= expected
    monkeypatch.setattr(packing, "UNPACKED_SPANS", 10**6 * (seed % 2))
    assert asyncio.run(live(kind, tmp_path / "disturbed", clock, spans, rng)) == calm
    assert not faults
