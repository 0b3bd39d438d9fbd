"""From the end of the span that draws a kill to the agent having stopped: python -m benchmarks.kill_latency"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import random
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_double
from pathlib import Path
from typing import NamedTuple

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Tracer

from benchmarks import loads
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
MODEL = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 2000}


class Latency(NamedTuple):
    host: str
    p50_ms: float
    p99_ms: float
    max_ms: float
    kills: int
    background: float  # the spans a second that the server really took from another process


@contextmanager
def running_server(*flags: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        # Most of these runs loop, which would blow the fuse.
        server = Server(Path(folder), *flags, config="[fuse]\nenabled = false")
        try:
            yield server.start()
        finally:
            server.kill()


def measure(kafka: bool = False, kills: int = 400, others: int = 100, background: int = 0) -> list[Latency]:
    """`others` healthy runs go on in the agent's process, and another process sends `background` spans a second."""
    with ExitStack() as stack:
        if not kafka:
            server = stack.enter_context(running_server())
            return [_measure("embedded", server.url, server, kills, others, background)]
        broker = stack.enter_context(Broker(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        server = stack.enter_context(running_server("--kafka", broker.address))
        urls = zip(list(TARGET_MS)[1:], (server.url, f"kafka://{broker.address}"), strict=True)
        return [_measure(host, url, server, kills, others, background) for host, url in urls]


def _measure(host: str, url: str, server: Server, kills: int, others: int, background: int) -> Latency:
    provider = TracerProvider()
    with _loaded(server, background) as rate, connect(url, service="bench", provider=provider) as watch:
        watch.ready(60)
        ends: dict[str, float] = {}
        stops = asyncio.run(_agents(watch, provider.get_tracer("bench"), ends, WARM_UP + kills, others))[WARM_UP:]
    times = [(when - ends[_span_that_drew(server, stop)]) * 1e3 for stop, when in stops]
    cuts = statistics.quantiles(times, n=100, method="inclusive")
    return Latency(host, cuts[49], cuts[98], max(times), len(times), rate.value)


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

    return until(stored)[0]


@contextmanager
def _loaded(server: Server, spans_a_second: int) -> Iterator[c_double]:
    spawn = multiprocessing.get_context("spawn")
    rate = spawn.RawValue(c_double, 0.0)
    if not spans_a_second:
        yield rate
        return
    sender = spawn.Process(target=_send_load, args=(server.url, spans_a_second, rate), daemon=True)
    sender.start()
    try:
        until(lambda: rate.value)
        yield rate
    finally:
        sender.terminate()
        sender.join()


def _send_load(url: str, spans_a_second: int, rate: c_double) -> None:
    """Healthy runs from other agents. Making spans costs more than taking them, so one request gets new trace ids."""
    request = next(loads.generated("background", BATCH, steps=8, open_runs=BATCH // 8).requests(BATCH))
    body, traces = request.SerializeToString(), {span.trace_id for span in loads.spans_in(request)}
    start = time.monotonic()
    for sent in itertools.count(1):
        fresh = body
        for trace_id in traces:
            fresh = fresh.replace(trace_id, random.randbytes(16))
        post = urllib.request.Request(f"{url}/v1/traces", fresh, {"Content-Type": "application/x-protobuf"})
        urllib.request.urlopen(post).close()
        time.sleep(max(0.0, start + sent * BATCH / spans_a_second - time.monotonic()))
        rate.value = sent * BATCH / (time.monotonic() - start)


def report(results: list[Latency]) -> None:
    table = Table("Kill latency", "host", "kills", "background spans a second", "P50", "P99", "most", "P99's target")
    for one in results:
        times = (f"{ms:.1f} ms" for ms in (one.p50_ms, one.p99_ms, one.max_ms))
        target = at_most(one.p99_ms, TARGET_MS[one.host], " ms")
        table.row(one.host, str(one.kills), f"{one.background:,.0f}", *times, target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kill_latency", description=__doc__)
    parser.add_argument("--host", choices=["embedded", "kafka"], help="by default both")
    parser.add_argument("--kills", type=int, default=400)
    parser.add_argument("--others", type=int, default=100, help="healthy runs going on beside them")
    parser.add_argument("--background", type=int, default=0, metavar="SPANS", help="more load, in spans a second")
    options = parser.parse_args()
    hosts = [options.host] if options.host else ["embedded", "kafka"]
    report(
        [one for host in hosts for one in measure(host == "kafka", options.kills, options.others, options.background)]
    )
