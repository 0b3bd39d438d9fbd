"""What it takes to stop the runs of many agent processes with one order, and what their reconnection then costs."""

import asyncio
import logging
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.synchronize import Semaphore
from pathlib import Path
from typing import NamedTuple

import psutil
from opentelemetry.sdk.trace import TracerProvider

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
PROCESS_BYTES = 14 * 2**20  # of memory that a forked process does not share, with two agents in it
PATIENCE = 600.0
WAVE = 50  # agents that connect, or begin their runs, at once
SETTLE_SECONDS = 5.0  # until the killed runs are closed and stored
KILL_BYTES = 250  # a signal has more, and a heartbeat with a lease has less
SWITCH_SECONDS = 5.0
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
        *("Server", "Agents", "Seconds until delivered", "Seconds until stopped", "µs a kill", "Empty requests a kill"),
        *("Bytes a kill", "Bytes a reconnection"),
    )

    def rows(name: str, kafka: str | None) -> None:
        for size in [bench.size(SIZES[-1])] if bench.quick else SIZES:
            needed = min(size, agents.MOST_PROCESSES) * PROCESS_BYTES
            if needed > psutil.virtual_memory().available:
                print(f"\nLeft out: {size:,} agents, which need {needed / 2**30:.0f} GiB of free memory.")
                return
            delivered, (stopped, cpu, sent), again = measure(size, kafka, 0 if bench.quick else SETTLE_SECONDS)
            costs = f"{cpu * 1e6:,.0f}", f"{cpu / empty:.1f}", f"{sent:,.0f}", f"{again:,.0f}"
            table.row(name, f"{size:,}", f"{delivered:.2f}", f"{stopped:.2f}", *costs)

    rows("spanwatch", None)
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder)) as broker:
        rows("spanwatch on Kafka", broker.address)


def measure(size: int, kafka: str | None, settle: float) -> tuple[float, Cost, float]:
    """The seconds to deliver one order's kills, the whole cost of a second order, and the bytes of a reconnection."""
    start, begin = (multiprocessing.get_context("spawn").Semaphore(0) for _ in range(2))
    with (
        subjects.spanwatch_servers("", kafka) as [server],
        agents.forked(partial(_agent, server.url, start, begin), size) as counts,
    ):

        def in_waves(gate: Semaphore, done: Callable[[], float]) -> None:
            for first in range(0, size, WAVE):
                last = min(size, first + WAVE)
                for _ in range(first, last):
                    gate.release()
                until(lambda last=last: done() >= last, PATIENCE, "a wave of agents")

        def begin_runs() -> None:
            in_waves(begin, lambda: list(counts).count(WORKING))
            until(lambda: server.metric("spanwatch_open_runs") == size, PATIENCE, "the server to see the runs")
            time.sleep(settle)

        in_waves(start, partial(server.metric, "spanwatch_signal_listeners"))

        def end_runs() -> None:
            until(lambda: not server.metric("spanwatch_open_runs"), PATIENCE, "the runs to stop and close")
            for run in server.get("/api/runs?only=killed").json()["runs"]:  # the latest page of them
                stopped_kill(server, run)

        begin_runs()
        delivered = _deliver(server, size)
        end_runs()
        begin_runs()
        cost = _kill_all(server, counts, settle)
        end_runs()
        begin_runs()
        server.stop()
        server.start()
        until(lambda: server.metric("spanwatch_signal_listeners") == size, PATIENCE, "the agents to come back")
        time.sleep(settle / 5)
        return delivered, cost, sum(_bytes_sent(server).values()) / size


def _order(server: Server) -> None:
    answer = server.post("/api/commands", {"verb": "kill", "agent": AGENT, "author": "bench", "reason": "All stop."})
    assert answer.status == 201, answer


def _deliver(server: Server, size: int) -> float:
    """Until every agent's socket has its kill. The agents are frozen, or they would take the server's cores."""
    forked = [agent for child in psutil.Process().children() for agent in child.children()]
    try:
        for agent in forked:
            agent.suspend()
        before, ordered = _bytes_sent(server), time.monotonic()

        def reached() -> int:
            return sum(sent - before.get(peer, sent) >= KILL_BYTES for peer, sent in _bytes_sent(server).items())

        with ThreadPoolExecutor() as operator:  # the answer waits until the order is saved, and the kills do not
            answer = operator.submit(_order, server)
            until(lambda: reached() >= size, PATIENCE, "the kills to be delivered")
            seconds = time.monotonic() - ordered
        answer.result()
        return seconds
    finally:
        for agent in forked:
            agent.resume()


def _kill_all(server: Server, counts: agents.Counts, settle: float) -> Cost:
    sent, used = sum(_bytes_sent(server).values()), subjects.cpu_seconds(server.process.pid)
    ordered = time.monotonic_ns()
    _order(server)
    until(lambda: min(counts) > 0, PATIENCE, "the runs to stop")
    time.sleep(settle)
    used, sent = subjects.cpu_seconds(server.process.pid) - used, sum(_bytes_sent(server).values()) - sent
    return Cost((max(counts) - ordered) / 1e9, max(subjects.TICK, used) / len(counts), sent / len(counts))


def _bytes_sent(server: Server) -> dict[str, int]:
    """By the kernel's count, for each peer whose connection is open."""
    listed = subprocess.check_output([require("ss"), "-HtinO", "state", "established", "src", server.http], text=True)
    return {peer: int(sent) for peer, sent in re.findall(r"\S+:\d+ +(\S+:\d+) .*bytes_acked:(\d+)", listed)}


def _agent(url: str, start: Semaphore, begin: Semaphore, counts: agents.Counts, parent: int, number: int) -> None:
    # Real agents do not share a few cores with the server and with thousands of others. Here each thread that waits
    # for its process's GIL would wake every 5 ms, and those wake-ups alone would take all the CPU.
    os.nice(19)
    sys.setswitchinterval(SWITCH_SECONDS)
    if not start.acquire(timeout=PATIENCE):
        return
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
