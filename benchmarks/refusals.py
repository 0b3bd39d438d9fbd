"""What refusing before spending costs an agent: python -m benchmarks.refusals"""

import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from opentelemetry.sdk.trace import TracerProvider

from benchmarks.table import Table
from spanwatch.agent import RunKilled, Watch, connect
from spanwatch.testing import Trace
from tests.support.server import Server
from tests.support.waiting import until

SETTINGS = '[[detectors.budget.periods]]\nperiod = "month"\nper = "tenant"\nsteps = 1\n'
RUNS_A_REQUEST = 500
BLOCKS = 1000


class Cost(NamedTuple):
    spent: int  # tenants with nothing left
    list_ms: float  # CPU of a new connection until it has the list
    check_us: float  # CPU of the check alone, for a run with three dimensions that may start
    block_us: float  # CPU of that run's whole block, on the agent's thread
    refused_us: float  # and of a block that is refused


def measure(sizes: tuple[int, ...] = (0, 100, 100_000)) -> list[Cost]:
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder), config=SETTINGS).start()
        try:
            costs = []
            for before, size in zip((0, *sizes), sizes, strict=False):
                _use_up(server, range(before, size))
                costs.append(_measure(server, size))
            return costs
        finally:
            server.kill()


def _use_up(server: Server, tenants: range) -> None:
    for at in range(0, len(tenants), RUNS_A_REQUEST):
        runs = (Trace("bench", dimensions={"tenant": f"t{each}"}) for each in tenants[at : at + RUNS_A_REQUEST])
        body = b"".join(run.model().end().protobuf() for run in runs)
        headers = {"Content-Type": "application/x-protobuf"}
        until(lambda: server.request("POST", "/v1/traces", body, headers).status == 200)  # noqa: B023
    until(lambda: server.metric("spanwatch_open_runs") == 0, 600)


def _measure(server: Server, spent: int) -> Cost:
    start = time.process_time()
    with connect(server.url, service="bench", provider=TracerProvider(), wait=60) as watch:
        watch.link.informed().block()
        listed = time.process_time() - start
        if not all(watch.link.refusal("bench", {"tenant": f"t{each}"}) for each in range(spent)):
            raise RuntimeError("a tenant with nothing left is not refused")
        with watch.run(session="s", user="u", tenant="new") as run:
            check = _least(watch, lambda: run.admit(watch.resource))

        def enter(tenant: str) -> None:
            with suppress(RunKilled), watch.run(session="s", user="u", tenant=tenant):
                pass

        refused = _least(watch, lambda: enter("t0")) if spent else 0.0
        return Cost(spent, listed * 1e3, check, _least(watch, lambda: enter("new")), refused)


def _least(watch: Watch, work: Callable[[], None], repeats: int = 5) -> float:
    """Microseconds of this thread's CPU for one call."""
    times = []
    for _ in range(repeats):
        start = time.thread_time()
        for _ in range(BLOCKS):
            work()
        times.append(time.thread_time() - start)
        watch.flush(60)
    return min(times) * 1e6 / BLOCKS


def report(costs: list[Cost]) -> None:
    table = Table("Refusal before spending", "spent tenants", "getting the list", "the check", "a block", "refused")
    for cost in costs:
        refused = f"{cost.refused_us:.0f} µs" if cost.spent else ""
        figures = f"{cost.list_ms:.0f} ms", f"{cost.check_us:.1f} µs", f"{cost.block_us:.0f} µs", refused
        table.row(f"{cost.spent:,}", *figures)


if __name__ == "__main__":
    report(measure())
