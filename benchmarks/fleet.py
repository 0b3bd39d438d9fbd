"""What a span costs a server when each of many agents sends one a second, and what an idle server costs."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import agents, subjects
from benchmarks.bench import Bench
from benchmarks.table import Table
from tests.support.broker import Broker
from tests.support.waiting import until

AGENTS = 300
WARM_UP_SECONDS = 12  # until runs close as fast as they open
SECONDS = 20
WAYS = {"agent library": agents.with_library, "OTLP/HTTP": agents.by_http, "OTLP/gRPC": agents.by_grpc}


class Listening(NamedTuple):
    pid: int
    url: str
    grpc: str = ""


Start = Callable[[], AbstractContextManager[Listening]]


def fleet(bench: Bench) -> None:
    columns = ("Server", "Way in", "Spans a second", "µs a span", "Times the empty handler", "Idle, % of a core")
    table = Table(f"{bench.size(AGENTS)} agents that each send a span a second", *columns)
    empty = 0.0
    for name, start, ways in _servers():
        for way in ways:
            with start() as server:
                idle = f"{100 * idle_share(bench, server.pid):.2f}" if way == ways[0] else ""
                rate, seconds = measure(bench, server, way)
            empty = empty or seconds
            table.row(name, way, f"{rate:,.0f}", f"{seconds * 1e6:,.0f}", f"{seconds / empty:.2f}", idle)


def _servers() -> Iterator[tuple[str, Start, list[str]]]:
    yield "empty aiohttp handler", empty_handler, ["OTLP/HTTP"]
    yield "Collector's tail sampler", collector, ["OTLP/HTTP"]
    yield "spanwatch", spanwatch, list(WAYS)
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder)) as broker:
        yield "spanwatch on Kafka", partial(spanwatch, broker.address), list(WAYS)


@contextmanager
def empty_handler() -> Iterator[Listening]:
    with subjects.empty_handler() as (pid, url):
        yield Listening(pid, url)


@contextmanager
def collector() -> Iterator[Listening]:
    with subjects.sampling_collector() as (process, _):
        yield Listening(process.pid, process.url)


@contextmanager
def spanwatch(kafka: str | None = None) -> Iterator[Listening]:
    with subjects.spanwatch_servers("", kafka) as [server]:
        yield Listening(server.process.pid, server.url, server.grpc)
        # The library fails open, so it would not say that its spans go nowhere.
        if not server.metric("spanwatch_spans_total") or server.metric("spanwatch_dead_letters_total"):
            raise RuntimeError(f"the server did not take the spans:\n{server.log.read_text()}")


def measure(bench: Bench, server: Listening, way: str) -> tuple[float, float]:
    """The spans a second, and the CPU seconds a span of all the server's threads."""
    warm_up, window = (0, 1.6) if bench.quick else (WARM_UP_SECONDS, SECONDS)
    address = server.grpc if WAYS[way] is agents.by_grpc else server.url
    with agents.running(WAYS[way], address, bench.size(AGENTS)) as counts:
        until(lambda: all(counts), 300, "every agent to send")
        time.sleep(warm_up)
        spans, used = sum(counts), subjects.cpu_seconds(server.pid)
        time.sleep(window)
        spans, used = sum(counts) - spans, subjects.cpu_seconds(server.pid) - used
    return spans / window, max(subjects.TICK, used) / spans


def idle_share(bench: Bench, pid: int) -> float:
    """Of one core, once it has finished starting."""
    settle, window = (0, 0.1) if bench.quick else (5, SECONDS)
    time.sleep(settle)
    used = subjects.cpu_seconds(pid)
    time.sleep(window)
    return (subjects.cpu_seconds(pid) - used) / window
