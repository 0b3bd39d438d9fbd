"""From the end of the span that draws a kill to the agent having stopped: python -m benchmarks.kill_latency"""

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from ctypes import c_double
from pathlib import Path
from typing import NamedTuple

import uvloop
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Tracer

from benchmarks import loads, senders
from benchmarks.subjects import cpu_seconds
from benchmarks.table import Table, at_most
from spanwatch.agent import RunKilled, Watch, connect
from tests.support.broker import Broker
from tests.support.server import Server
from tests.support.waiting import until

TARGET_MS = {"embedded": 50, "Kafka, agent over HTTP": 150, "Kafka, agent over kafka://": 150}
LOOPERS = 4
LOOPER_MODEL_SECONDS = 0.03
WARM_UP = 8
BATCH = 256
CONNECTIONS = 300  # on which background spans come, where each has a request of its own
UNLIMITED = 10**9  # spans a second
MODEL = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 2000}


class Latency(NamedTuple):
    host: str
    p50_ms: float
    p99_ms: float
    max_ms: float
    kills: int
    background: float  # the spans a second that the server really took from another process
    size: int  # its spans a request


@contextmanager
def running_server(*flags: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        # Most of these runs loop, which would blow the fuse.
        server = Server(Path(folder), *flags, config="[fuse]\nenabled = false")
        try:
            yield server.start()
        finally:
            server.kill()


def measure(
    kafka: bool = False, kills: int = 400, others: int = 100, background: int = 0, size: int = BATCH
) -> list[Latency]:
    """`others` healthy runs go on in the agent's process, and another process sends `background` spans a second."""
    with either_server(kafka) as (server, urls):
        return [
            time_kills(host, url, server, kills, others, _loaded(server, background, size), size)
            for host, url in urls.items()
        ]


def full_load(kafka: bool, size: int, seconds: float) -> float:
    """The spans a second at which a server would use a whole core, from its CPU time under all that it will take."""
    with either_server(kafka) as (server, _), _loaded(server, UNLIMITED, size):
        time.sleep(seconds)  # until runs close as fast as they open
        spans, used = server.metric("spanwatch_spans_total"), cpu_seconds(server.process.pid)
        time.sleep(seconds)
        return (server.metric("spanwatch_spans_total") - spans) / (cpu_seconds(server.process.pid) - used)


@contextmanager
def either_server(kafka: bool) -> Iterator[tuple[Server, dict[str, str]]]:
    """It comes with each URL that an agent may connect to, under its row's name."""
    with ExitStack() as stack:
        if kafka:
            broker = stack.enter_context(Broker(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
            server = stack.enter_context(running_server("--kafka", broker.address))
            yield server, dict(zip(list(TARGET_MS)[1:], (server.url, f"kafka://{broker.address}"), strict=True))
        else:
            server = stack.enter_context(running_server())
            yield server, {"embedded": server.url}


def time_kills(
    host: str, url: str, server: Server, kills: int, others: int, load: AbstractContextManager[c_double], size: int
) -> Latency:
    provider = TracerProvider()
    with load as rate, connect(url, service="bench", provider=provider) as watch:
        watch.ready(60)
        ends: dict[str, float] = {}
        stops = asyncio.run(_agents(watch, provider.get_tracer("bench"), ends, WARM_UP + kills, others))[WARM_UP:]
    times = [(when - ends[_span_that_drew(server, stop)]) * 1e3 for stop, when in stops]
    cuts = statistics.quantiles(times, n=100, method="inclusive")
    return Latency(host, cuts[49], cuts[98], max(times), len(times), rate.value, size)


async def _agents(
    watch: Watch, tracer: Tracer, ends: dict[str, float], kills: int, others: int
) -> list[tuple[RunKilled, float]]:
    chance, stops = random.Random(1), []

    async def turn(seconds: float, subject: str) -> None:
        tool = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "search",
            "gen_ai.tool.call.arguments": json.dumps({"query": subject}),
            "gen_ai.tool.call.result": json.dumps([f"The warehouse has one {subject} in stock."]),
        }
        for name, attributes, wait in (("chat", MODEL, seconds), ("execute_tool search", tool, 0)):
            with tracer.start_as_current_span(name, attributes=attributes) as span:
                await asyncio.sleep(wait)
                ends[f"{span.get_span_context().span_id:016x}"] = time.perf_counter()

    async def healthy() -> None:
        while True:
            async with watch.run("healthy"):
                for _ in range(chance.randint(5, 15)):
                    await turn(chance.uniform(0.5, 1.5), "".join(chance.choices("ghijklmnopqrstuvwxyz", k=8)))

    async def looping() -> None:
        while len(stops) < kills:
            try:
                async with asyncio.timeout(60), watch.run("looping"):
                    while True:
                        await turn(chance.uniform(0.5, 1.5) * LOOPER_MODEL_SECONDS, "kettle")
            except RunKilled as stop:
                stops.append((stop, time.perf_counter()))

    async with asyncio.TaskGroup() as group:
        crowd = [group.create_task(healthy()) for _ in range(others)]
        await asyncio.gather(*(looping() for _ in range(LOOPERS)))
        for task in crowd:
            task.cancel()
    return stops[:kills]


def _span_that_drew(server: Server, stop: RunKilled) -> str:
    def stored() -> list[str]:
        answer = server.get(f"/api/runs/{stop.trace_id}")
        findings = answer.json()["findings"] if answer.status == 200 else []
        return [finding["span_id"] for finding in findings if finding["id"] == stop.signal_id]

    return until(stored, 600, "history to catch up")[0]


@contextmanager
def _loaded(server: Server, spans_a_second: int, size: int) -> Iterator[c_double]:
    spawn = multiprocessing.get_context("spawn")
    rate = spawn.RawValue(c_double, 0.0)
    if not spans_a_second:
        yield rate
        return
    sender = spawn.Process(target=_send_load, args=(server.http, spans_a_second, size, rate), daemon=True)
    sender.start()
    try:
        until(lambda: rate.value)
        yield rate
    finally:
        sender.terminate()
        sender.join()


def _send_load(address: str, spans_a_second: int, size: int, rate: c_double) -> None:
    """Healthy runs from other agents. Making spans costs more than taking them, so a few get new trace ids."""
    requests = list(loads.generated("background", BATCH, steps=8, open_runs=BATCH // 8).requests(size))
    templates = [(each.SerializeToString(), {span.trace_id for span in loads.spans_in(each)}) for each in requests]

    def bodies() -> Iterator[bytes]:
        while True:
            new_ids: dict[bytes, bytes] = defaultdict(lambda: random.randbytes(16))
            for body, traces in templates:
                for trace_id in traces:
                    body = body.replace(trace_id, new_ids[trace_id])
                yield body

    def progress(sent: int, seconds: float) -> None:
        rate.value = sent * size / seconds

    uvloop.run(senders.steadily(address, bodies(), spans_a_second / size, max(1, CONNECTIONS // size), progress))


def report(results: list[Latency]) -> None:
    table = Table(
        "Kill latency", "host", "kills", "background spans a second", "a request", "P50", "P99", "most", "P99's target"
    )
    for one in results:
        times = (f"{ms:.1f} ms" for ms in (one.p50_ms, one.p99_ms, one.max_ms))
        target = at_most(one.p99_ms, TARGET_MS[one.host], " ms")
        table.row(one.host, str(one.kills), f"{one.background:,.0f}", str(one.size), *times, target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kill_latency", description=__doc__)
    parser.add_argument("--host", choices=["embedded", "kafka"], help="by default both")
    parser.add_argument("--kills", type=int, default=400)
    parser.add_argument("--others", type=int, default=100, help="healthy runs going on beside them")
    parser.add_argument("--background", type=int, default=0, metavar="SPANS", help="more load, in spans a second")
    parser.add_argument("--size", type=int, default=BATCH, metavar="SPANS", help="that load's spans a request")
    options = parser.parse_args()
    hosts = [options.host] if options.host else ["embedded", "kafka"]
    report(
        [
            one
            for host in hosts
            for one in measure(host == "kafka", options.kills, options.others, options.background, options.size)
        ]
    )
