"""What it takes to stop the runs of many agent processes with one order, and what their reconnection then costs."""

import asyncio
import logging
import multiprocessing
import os
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial
from multiprocessing.synchronize import Semaphore
from pathlib import Path
from typing import NamedTuple

from opentelemetry.sdk.trace import TracerProvider

import spanwatch.agent.streaming  # noqa: F401 (before the fork, so that the agents share it)
from benchmarks import agents, fleet, subjects
from benchmarks.bench import Bench
from benchmarks.table import Table
from spanwatch.agent import RunKilled, connect
from tests.support.broker import Broker
from tests.support.programs import require
from tests.support.runs import stopped_kill
from tests.support.server import Server
from tests.support.waiting import until

SIZES = (200, 1000, 2000)
AGENT = "shop"
MODEL_CALL = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o"}
PATIENCE = 600.0
SETTLE_SECONDS = 5.0  # until the killed runs are closed and stored
WORKING = -1  # an agent's count is this while its run goes on, and then the time at which it stopped


class Cost(NamedTuple):
    seconds: float  # from the order until the last run has stopped
    cpu: float  # of the server, for each kill
    sent: float  # bytes from the server, likewise


def mass_kill(bench: Bench) -> None:
    with fleet.empty_handler() as handler:
        _, empty = fleet.measure(bench, handler, "OTLP/HTTP")
    table = Table(
        f"One order stops every agent's run. An empty request costs {empty * 1e6:,.0f} µs",
        *("Server", "Agents", "Seconds until all have stopped", "µs a kill", "Empty requests a kill"),
        *("Bytes a kill", "Bytes a reconnection"),
    )

    def rows(name: str, kafka: str | None) -> None:
        for size in dict.fromkeys(map(bench.size, SIZES)):
            (seconds, cpu, sent), again = measure(size, kafka, 0 if bench.quick else SETTLE_SECONDS)
            cells = f"{seconds:.2f}", f"{cpu * 1e6:,.0f}", f"{cpu / empty:.1f}", f"{sent:,.0f}", f"{again:,.0f}"
            table.row(name, f"{size:,}", *cells)

    rows("spanwatch", None)
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder)) as broker:
        rows("spanwatch on Kafka", broker.address)


def measure(size: int, kafka: str | None, settle: float) -> tuple[Cost, float]:
    """The cost of a second order, since the first warms the processes up, and the bytes of each reconnection."""
    begin = multiprocessing.get_context("spawn").Semaphore(0)
    with (
        subjects.spanwatch_servers("", kafka) as [server],
        agents.forked(partial(_agent, server.url, begin), size) as counts,
    ):

        def begin_runs() -> None:
            until(lambda: server.metric("spanwatch_signal_listeners") == size, PATIENCE, "the agents to connect")
            for _ in range(size):
                begin.release()
            until(lambda: max(counts) == WORKING, PATIENCE, "the runs to begin")
            until(lambda: server.metric("spanwatch_open_runs") == size, PATIENCE, "the server to see them")
            time.sleep(settle)

        for _ in range(2):
            begin_runs()
            cost = _kill_all(server, counts, settle)
            until(lambda: not server.metric("spanwatch_open_runs"), PATIENCE, "the runs to close")
            for run in server.get("/api/runs?only=killed").json()["runs"]:  # the latest page of them
                stopped_kill(server, run)
        begin_runs()
        server.stop()
        server.start()
        until(lambda: server.metric("spanwatch_signal_listeners") == size, PATIENCE, "the agents to come back")
        time.sleep(settle / 5)
        return cost, _bytes_sent(server) / size


def _kill_all(server: Server, counts: agents.Counts, settle: float) -> Cost:
    sent, used, ordered = _bytes_sent(server), subjects.cpu_seconds(server.process.pid), time.monotonic_ns()
    answer = server.post("/api/commands", {"verb": "kill", "agent": AGENT, "author": "bench", "reason": "All stop."})
    assert answer.status == 201, answer
    until(lambda: min(counts) > 0, PATIENCE, "the runs to stop")
    time.sleep(settle)
    used, sent = subjects.cpu_seconds(server.process.pid) - used, _bytes_sent(server) - sent
    return Cost((max(counts) - ordered) / 1e9, max(subjects.TICK, used) / len(counts), sent / len(counts))


def _bytes_sent(server: Server) -> int:
    """On the connections that are open, by the kernel's count."""
    command = [require("ss"), "-Htin", "state", "established", "src", server.http]
    return sum(map(int, re.findall(r"bytes_acked:(\d+)", subprocess.check_output(command, text=True))))


def _agent(url: str, begin: Semaphore, counts: agents.Counts, parent: int, number: int) -> None:
    logging.getLogger("spanwatch").setLevel(logging.ERROR)  # the server's restart is no news
    provider = TracerProvider()
    watch, tracer = connect(url, service=AGENT, provider=provider), provider.get_tracer("bench")

    async def run() -> None:
        """A model call that ends, and then one that only a kill can end."""
        async with watch.run():
            tracer.start_span("chat", attributes=MODEL_CALL).end()
            with tracer.start_as_current_span("chat", attributes=MODEL_CALL):
                counts[number] = WORKING
                await asyncio.sleep(PATIENCE)

    with asyncio.Runner() as runner:
        while os.getppid() == parent:
            if begin.acquire(timeout=60):
                with suppress(RunKilled):
                    runner.run(run())
                counts[number] = time.monotonic_ns()
