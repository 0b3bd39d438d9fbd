"""A real server's memory with many open runs, and over a long soak: python -m benchmarks.memory"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks import loads, senders
from benchmarks.bench import BATCH
from benchmarks.subjects import spanwatch_servers
from benchmarks.table import Table, at_most
from tests.support.broker import Broker
from tests.support.server import Server
from tests.support.waiting import until

OPEN_STEPS = 9
SOAK_STEPS = 4
PARTS = 10


def open_runs(count: int, kafka: str | None) -> None:
    """Runs with content that are nine steps in, and whose roots have not come."""
    load = loads.generated("open", count * (OPEN_STEPS + 1), steps=OPEN_STEPS + 1, open_runs=count)
    with spanwatch_servers("[runs]\nidle_seconds = 3600", kafka) as [server]:
        empty, peak = _megabytes(server), _send(server, load.requests(BATCH, limit=count * OPEN_STEPS))
        until(lambda: server.metric("spanwatch_open_runs") == count, 600, f"{count} open runs")
        # Checkpoints follow behind, and take memory of their own.
        for _ in range(min(100, count // 100)):
            time.sleep(0.1)
            peak = max(peak, _megabytes(server))
    table = Table("Memory with open runs", "Open runs", "At the start, MB", "Peak, MB", "kB a run", "Target")
    each = 1000 * (peak - empty) / count
    table.row(f"{count:,}", f"{empty:.0f}", f"{peak:.0f}", f"{each:.1f}", at_most(peak, 1000, " MB"))


def soak(count: int, kafka: str | None) -> None:
    load = loads.generated("soak", count * SOAK_STEPS, steps=SOAK_STEPS, open_runs=max(1, count // 1000))
    requests, peaks = load.requests(SOAK_STEPS * 100), []
    table = Table("Memory over a soak", "Runs sent", "Seconds", "Open runs", "Peak in this tenth, MB")
    with spanwatch_servers("", kafka) as [server]:
        start = time.monotonic()
        for part in range(1, PARTS + 1):
            peaks.append(_send(server, itertools.islice(requests, count // 100 // PARTS)))
            held = server.metric("spanwatch_open_runs")
            table.row(
                f"{count * part // PARTS:,}", f"{time.monotonic() - start:.0f}", f"{held:,.0f}", f"{peaks[-1]:.0f}"
            )
        until(lambda: server.metric("spanwatch_runs_total") == count, 600, f"{count} closed runs")
    growth = 100 * (max(peaks[PARTS // 2 :]) / max(peaks[: PARTS // 2]) - 1)
    print(f"\nThe second half's peak is {growth:+.0f}% on the first's; flat is {at_most(growth, 10, '%')}.")


def _send(server: Server, requests: Iterable[loads.Request]) -> float:
    """The most memory that the server had meanwhile."""
    seen = [_megabytes(server)]

    def bodies() -> Iterable[bytes]:
        for request in requests:
            yield request.SerializeToString()
            seen.append(_megabytes(server))

    senders.by_http(server.url, bodies())
    return max(seen)


def _megabytes(server: Server) -> float:
    return psutil.Process(server.process.pid).memory_info().rss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--open", type=int, default=100_000, metavar="RUNS", help="0 skips this part")
    parser.add_argument("--soak", type=int, default=1_000_000, metavar="RUNS", help="0 skips this part")
    parser.add_argument("--kafka", action="store_true", help="one Kafka worker, in place of the embedded server")
    options = parser.parse_args()
    if options.soak % 1000 or min(options.soak, options.open) < 0:
        parser.error("--soak must be a multiple of 1,000, and neither count may be negative")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        kafka = stack.enter_context(Broker(Path(folder))).address if options.kafka else None
        if options.open:
            open_runs(options.open, kafka)
        if options.soak:
            soak(options.soak, kafka)


if __name__ == "__main__":
    main()
