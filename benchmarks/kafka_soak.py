"""Whether the compacted topics and the workers' memory level off, and how soon history is back after a takeover:
python -m benchmarks.kafka_soak"""

import argparse
import asyncio
import itertools
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil
from aiokafka import AIOKafkaConsumer, TopicPartition

from benchmarks import loads, senders
from benchmarks.bench import Bench
from benchmarks.subjects import spanwatch_servers
from benchmarks.table import Table
from spanwatch.settings.sections import KafkaSettings
from tests.support.broker import Broker
from tests.support.server import Server
from tests.support.waiting import until

RUNS = 300_000
STEPS = 4
RUNS_A_REQUEST = 100
PARTS = 10
TOPICS = ("steps.state", "observations.state", "findings.state", "thresholds", "history")
HISTORY_BYTES_A_RUN = 300  # a cap that history reaches well before half way
WAIT_SECONDS = 1800
PARTITIONS = KafkaSettings().partitions


class CompactedTopic:
    def __init__(self, broker: Broker, name: str) -> None:
        self._broker, self._name = broker, name
        self._sizes: dict[tuple[int, bytes], int] = {}
        self._offsets: dict[TopicPartition, int] = defaultdict(int)
        self._live: dict[int, int] = defaultdict(int)  # by partition
        self._disk_peak = 0

    def look_at_disk(self) -> None:
        size = 0
        for segment in (self._broker.directory / "data").glob(f"{self._name}-*/*.log"):
            with suppress(FileNotFoundError):  # the cleaner has just taken it
                size += segment.stat().st_size
        self._disk_peak = max(self._disk_peak, size)

    def peaks(self) -> tuple[float, float]:
        """In MB, since the last call: live, and on disk. Live is each key's last value, uncompressed."""
        self.look_at_disk()
        disk, self._disk_peak = self._disk_peak, 0
        return asyncio.run(self._live_peak()) / 1e6, disk / 1e6

    async def _live_peak(self) -> int:
        """The sum of the partitions' peaks. A checkpoint's log rises and falls with each sweep."""
        peaks = self._live.copy()
        async with AIOKafkaConsumer(
            self._name, bootstrap_servers=self._broker.address, auto_offset_reset="earliest", fetch_max_wait_ms=10
        ) as consumer:
            for partition, end in (await consumer.end_offsets(list(consumer.assignment()))).items():
                consumer.seek(partition, self._offsets[partition])
                while self._offsets[partition] < end:
                    for record in (await consumer.getmany(partition, timeout_ms=100)).get(partition, ()):
                        number, size = record.partition, len(record.value or b"")
                        self._live[number] += size - self._sizes.get((number, record.key), 0)
                        self._sizes[number, record.key] = size
                        peaks[number] = max(peaks[number], self._live[number])
                    self._offsets[partition] = await consumer.position(partition)
        return sum(peaks.values())


def soak(bench: Bench) -> None:
    measure(bench.size(RUNS))


def measure(runs: int, history_megabytes: int | None = None, partitions: int = PARTITIONS) -> None:
    cap = history_megabytes or max(1, runs * HISTORY_BYTES_A_RUN // 2**20)
    config = f"[history]\nmax_megabytes = {cap}\n[kafka]\npartitions = {partitions}"
    with (
        tempfile.TemporaryDirectory() as folder,
        Broker(Path(folder)) as broker,
        spanwatch_servers(config, broker.address, workers=2) as workers,
    ):
        _soak(runs, broker, workers)
        _takeovers(runs, workers)


def _soak(runs: int, broker: Broker, workers: list[Server]) -> None:
    prefix = workers[0].env["SPANWATCH_KAFKA__PREFIX"]
    topics = {name: CompactedTopic(broker, f"{prefix}.{name}") for name in TOPICS}
    load = loads.generated("soak", runs * STEPS, steps=STEPS, open_runs=RUNS_A_REQUEST)
    bodies = (request.SerializeToString() for request in load.requests(STEPS * RUNS_A_REQUEST))
    title = "A soak on two Kafka workers. Each topic's peak in each tenth: live MB, and in brackets MB on disk"
    table = Table(title, "Runs", "Seconds", *(f"`.{name}`" for name in TOPICS), "Workers' memory, MB")
    start, state = time.monotonic(), []
    for sent in range(runs // PARTS, runs + 1, runs // PARTS):
        senders.by_kafka(broker.address, f"{prefix}.in", itertools.islice(bodies, runs // PARTS // RUNS_A_REQUEST))
        _wait_for(workers[0], sent, pause=2, watched=topics.values())
        peaks = {name: topic.peaks() for name, topic in topics.items()}
        state.append(sum(disk for name, (_, disk) in peaks.items() if name != "history"))
        sizes = (f"{live:.1f} ({disk:.0f})" for live, disk in peaks.values())
        memory = ", ".join(f"{psutil.Process(each.process.pid).memory_info().rss / 1e6:.0f}" for each in workers)
        table.row(f"{sent:,}", f"{time.monotonic() - start:.0f}", *sizes, memory)
    # Closed runs and their keys fill their limit in the first third. After that, the state rises and falls with sweeps.
    third = PARTS // 3
    growth = 100 * (max(state[-third:]) / max(state[-2 * third : -third]) - 1)
    print(f"\nOn disk, the state's peak in the last third is {growth:+.0f}% on the third before.")


def _takeovers(runs: int, workers: list[Server]) -> None:
    table = Table("Seconds from the takeover until history answers", "The worker has", "File, MB", "Totals", "All")
    other, control = sorted(workers, key=_last_in_control)
    time.sleep(15)  # for the last publication to reach the other worker
    size = (control.data_dir / "history.db").stat().st_size / 1e6
    control.kill()
    table.row("its copy", f"{size:.0f}", *_seconds_to_answer(other, runs))
    other.stop()
    shutil.rmtree(control.data_dir)
    table.row("an empty folder", f"{size:.0f}", *_seconds_to_answer(control.start(wait=False), runs))


def _last_in_control(worker: Server) -> str:
    """A line of its log, which begins with the time."""
    return max((line for line in worker.log.read_text().splitlines() if "this is the control" in line), default="")


def _seconds_to_answer(worker: Server, runs: int) -> tuple[str, str]:
    before = _last_in_control(worker)
    until(lambda: _last_in_control(worker) != before, WAIT_SECONDS)
    start = time.monotonic()
    _wait_for(worker, runs, pause=0.1)
    totals = time.monotonic() - start
    until(lambda: worker.get("/api/runs?limit=1").status == 200, WAIT_SECONDS)
    return f"{totals:.1f}", f"{time.monotonic() - start:.1f}"


def _wait_for(worker: Server, runs: int, pause: float, watched: Iterable[CompactedTopic] = ()) -> None:
    def counted() -> bool:
        for topic in watched:
            topic.look_at_disk()
        answer = worker.get("/api/costs?since=all")
        if answer.status == 200 and answer.json()["total"]["runs"] == runs:
            return True
        time.sleep(pause)
        return False

    until(counted, WAIT_SECONDS, f"{runs} runs in history")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kafka_soak", description=__doc__)
    parser.add_argument("--runs", type=int, default=RUNS)
    parser.add_argument("--history-megabytes", type=int, metavar="MB", help="by default, 300 bytes a run")
    parser.add_argument("--partitions", type=int, default=PARTITIONS)
    options = parser.parse_args()
    if options.runs < 1 or options.runs % (PARTS * RUNS_A_REQUEST):
        parser.error(f"--runs must be a multiple of {PARTS * RUNS_A_REQUEST:,}")
    measure(options.runs, options.history_megabytes, options.partitions)


if __name__ == "__main__":
    main()
